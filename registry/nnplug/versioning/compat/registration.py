"""Checks of how a plugin registers: its entry point, its hook and its declaration."""

import ast
import contextlib

from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.implementation import parameters_of
from nnplug.versioning.compat.origins import guard_of, keywords_of, origin
from nnplug.versioning.compat.scopes import (
    CONTRACT,
    Assigned,
    Function,
    Module,
    Scope,
    Site,
    last_name,
)
from nnplug.versioning.compat.values import ApiSymbol, Class, External, Instance, ModuleRef, Value
from nnplug.versioning.signatures import call_mismatch
from nnplug.versioning.snapshot import HOOK_PREFIX
from nnplug_spec import BackendVersion, Error
from nnplug_spec.errors import did_you_mean

_DECLARE = "Define nnplug_backends under @hookimpl, or `backend = ArrayBackend()`."


class RegistrationChecker(Checker):
    """Checks what the host does as it loads the plugin."""

    def check(self, site: Site) -> None:
        """Check one site."""
        if isinstance(site.node, Function):
            self._hook(site, site.scope.module.definitions[site.node], site.node)
        elif isinstance(site.node, ast.Call) and (
            self.inference.api_class(site.node.func, site.scope) == "BackendDeclaration"
        ):
            given = keywords_of(self.inference, site.node, site.scope)
            self._version(site, given)
            if "create" in given:
                self._create(site, given["create"])

    def check_entry_point(self) -> None:
        """Check that the entry point leads to a hook or to one `ArrayBackend`."""
        plugin = self.program.plugin
        module = self.program.modules.get(plugin.module)
        if module is None:
            return
        wanted = plugin.source.target.partition(":")[2].partition("[")[0].strip()
        target: Value = ModuleRef(module.name)
        for name in filter(None, wanted.split(".")):
            target = self.inference.attribute(target, name)
        hooks, is_defined = self.snapshot.hooks, wanted.partition(".")[0] in self._names(module)
        match target:
            case ModuleRef() if target.module in self.program.modules:
                self._module(self.program.modules[target.module])
            case Class() | Scope():
                fix = "Name the module, or an instance that has the hook."
                self._reject(module, f'the entry point\'s "{wanted}" is a class or a function', fix)
            case _ if not is_defined and self._is_static(module):
                self._reject(module, f'the entry point\'s "{wanted}" is not defined here', _DECLARE)
            case Instance() if any(map(self.inference.mro_of(target).defines, hooks)):
                pass
            case _ if not self._is_short_form(target):
                self._nothing_found(module, is_sure=self._is_fully_known(target))

    def _module(self, module: Module) -> None:
        values = {name: self.inference.in_module(module.name, name) for name in self._names(module)}
        functions = (value for value in values.values() if isinstance(value, Scope))
        is_marked = any(ApiSymbol("hookimpl") in self.inference.decorators(f) for f in functions)
        if values.keys() & self.snapshot.hooks.keys():
            return
        backends = [name for name, value in values.items() if self._is_short_form(value)]
        if not backends and not is_marked:
            is_sure = self._is_static(module) and all(map(self._is_fully_known, values.values()))
            self._nothing_found(module, is_sure=is_sure)
        made = {
            origin(self.inference, ast.Name(name), module.scope).value: name
            for name in backends
            if name in module.scope.names
        }
        if len(names := [name for node, name in made.items() if isinstance(node, ast.Call)]) > 1:
            problem = f"the entry point's module holds several ArrayBackends: {', '.join(names)}"
            self._reject(module, problem, f'Name one in it: "{module.name}:{names[0]}".')

    def _names(self, module: Module) -> list[str]:
        starred = map(self.program.modules.get, self.program.starred(module))
        return [name for each in (module, *starred) if each for name in each.scope.names]

    def _is_static(self, module: Module) -> bool:
        """Whether the module can have no names but those found in the source."""
        stars = set(self.program.starred(module)) - {CONTRACT}
        return stars <= self.program.modules.keys() and "__getattr__" not in module.scope.names

    def _is_short_form(self, value: Value) -> bool:
        return isinstance(value, Instance) and (
            "ArrayBackend" in self.inference.mro_of(value).contract
        )

    def _is_fully_known(self, value: Value) -> bool:
        """Whether enough is known of the value to rule out a hidden `ArrayBackend`."""
        if isinstance(value, Instance):
            return not self.inference.mro_of(value).incomplete
        is_module = isinstance(value, External) and "." not in value.path
        return is_module or isinstance(value, Class | ApiSymbol | ModuleRef | Scope)

    def _nothing_found(self, module: Module, *, is_sure: bool) -> None:
        problem = "no hook and no ArrayBackend was found at the entry point"
        severity = Severity.ERROR if is_sure else Severity.UNSEEN
        self.findings.append(Finding(severity, "missing-hook", problem, _DECLARE, module.file, 1))

    def _reject(self, module: Module, problem: str, fix: str) -> None:
        self.findings.append(Finding(Severity.ERROR, "entry-point", problem, fix, module.file, 1))

    def _hook(self, site: Site, function: Scope, node: Function) -> None:
        hooks, name = self.snapshot.hooks, function.name
        decorators = self.inference.decorators(function)
        if ApiSymbol("hookimpl") not in decorators:
            if not decorators:
                self._unmarked(site, function)
            return
        marker = node.decorator_list[decorators.index(ApiSymbol("hookimpl"))]
        for keyword in getattr(marker, "keywords", ()):
            if keyword.arg == "specname" and isinstance(keyword.value, ast.Constant):
                name = str(keyword.value.value)
        if name not in hooks:
            fix = did_you_mean(name, hooks).strip() or f"The hooks are: {', '.join(hooks)}."
            message = f"{name} is not a hook in {self.api}"
            self.report(site, "unknown-hook", message, fix, symbol=HOOK_PREFIX + name)
            return
        self.note_use(site, HOOK_PREFIX + name)
        offered = [parameter.name for parameter in hooks[name].parameters or ()]
        for own in parameters_of(node)[int(function.outside.is_class) :]:
            if not own.takes_position or (own.is_required and own.name not in offered):
                message = f'the hook {name} takes "{own.name}", which {self.api} does not pass'
                fix = f"Take any of ({', '.join(offered)}), as plain arguments."
                self.report(site, "wrong-signature", message, fix, symbol=HOOK_PREFIX + name)

    def _unmarked(self, site: Site, function: Scope) -> None:
        """A function that the entry point does not expose may be a helper, or be marked later."""
        hooks, name, entry = self.snapshot.hooks, function.name, self.program.plugin.module
        if not name.startswith("nnplug_") or not (hint := did_you_mean(name, hooks)):
            return
        if function.outside.is_class or self.inference.in_module(entry, name) is function:
            severity, hint = (Severity.ERROR, "") if name in hooks else (Severity.WARNING, hint)
            message = f"{name} lacks @hookimpl, so it is never called"
            fix = f"Decorate it with nnplug_spec.hookimpl.{hint}"
            self.report(site, "unmarked-hook", message, fix, severity=severity)

    def _version(self, site: Site, given: dict[str, Assigned]) -> None:
        """The host refuses a declaration whose version is not that of the entry point."""
        source, fix = self.program.plugin.source, "Pass on the hook's own api_version argument."
        if "api_version" not in given or (promised := source.api_version) is None:
            return
        written = given["api_version"]
        line = written.value.lineno if written.scope.module is site.scope.module else None
        version = origin(self.inference, written.value, written.scope)
        if last_name(version.value) == "API_VERSION":
            message = "API_VERSION is the host's version, which rises when the host is upgraded"
            self.report(site, "declared-version", message, fix, line=line)
        elif "id" in given and (declared := self._literal_version(version)) not in (None, promised):
            name = origin(self.inference, given["id"].value, given["id"].scope).value
            is_this = last_name(name) == "backend_id" or getattr(name, "value", None) == source.id
            if declared and is_this and not guard_of(self.inference, site):
                message = (
                    f"it declares {declared.dotted}, but its entry point says {promised.dotted}"
                )
                self.report(site, "declared-version", message, fix, line=line)

    def _literal_version(self, version: Assigned) -> BackendVersion | None:
        if not isinstance(call := version.value, ast.Call):
            return None
        called = self.inference.value(call.func, version.scope)
        with contextlib.suppress(Error, TypeError, ValueError):
            arguments = [ast.literal_eval(argument) for argument in call.args]
            keywords = {str(k.arg): ast.literal_eval(k.value) for k in call.keywords}
            if called == ApiSymbol("BackendVersion.parse"):
                return BackendVersion.parse(*map(str, arguments), **keywords)
            if called == Class("BackendVersion"):
                return BackendVersion(*arguments, **keywords)
        return None

    def _create(self, site: Site, create: Assigned) -> None:
        cls = self.inference.value(create.value, create.scope)
        if not isinstance(cls, Class) or (mro := self.inference.mro_of(cls)).incomplete:
            return
        for owner in (owner for owner in mro.own if owner not in mro.shadowed):
            match owner.names.get("__init__"):
                case [Scope(node=ast.FunctionDef(decorator_list=[]) as constructor)]:
                    if mismatch := call_mismatch(parameters_of(constructor), 2, ()):
                        message = f"{owner.name}.__init__ {mismatch}: the host passes only setup"
                        fix = "Write `def __init__(self, setup)`. Settings come in setup.options."
                        symbol = "IBackendInternal.__init__"
                        self.report(site, "wrong-signature", message, fix, symbol=symbol)
                case None if not self.inference.decorators(owner):  # `dataclass` writes one.
                    continue
            return
