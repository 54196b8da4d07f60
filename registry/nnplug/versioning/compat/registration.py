"""The way from the entry point to a backend: the hook, and the declaration that it returns."""

import ast

from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.implementation import parameters_of
from nnplug.versioning.compat.inspection import Inspection
from nnplug.versioning.compat.modules import CONTRACT, Module
from nnplug.versioning.compat.origins import guard_of, keywords_of, origin
from nnplug.versioning.compat.scopes import Assigned, Function, Scope, Site, last_name
from nnplug.versioning.compat.values import Class, Foreign, Instance, Named, Namespace, Value
from nnplug.versioning.signatures import call_mismatch
from nnplug.versioning.snapshot import HOOK_PREFIX
from nnplug_spec import BackendVersion, Error
from nnplug_spec.errors import did_you_mean

_DECLARE = "Define nnplug_backends under @hookimpl, or `backend = ArrayBackend()`."


class Registration(Inspection):
    """Checks what the host does as it loads the plugin."""

    def check(self, site: Site) -> None:
        """Check one site."""
        if isinstance(site.node, Function):
            self._hook(site, site.scope.module.definitions[site.node], site.node)
        elif isinstance(site.node, ast.Call) and (
            self.inference.value(site.node.func, site.scope) == Class("BackendDeclaration")
        ):
            given = keywords_of(self.inference, site.node, site.scope)
            self._version(site, given)
            if "create" in given:
                self._create(site, given["create"])

    def check_entry_point(self) -> None:
        """Check that the entry point leads to a hook or to one `ArrayBackend`."""
        offer = self.program.offer
        module = self.program.modules.get(offer.module)
        if module is None:
            return
        wanted = offer.source.target.partition(":")[2].partition("[")[0].strip()
        target: Value = Namespace(module.name)
        for name in filter(None, wanted.split(".")):
            target = self.inference.attribute(target, name)
        match target:
            case Namespace() if target.module in self.program.modules:
                self._module(self.program.modules[target.module])
            case Class() | Scope():
                fix = "Name the module, or an instance that has the hook."
                self._refuse(module, f'the entry point\'s "{wanted}" is a class or a function', fix)
            case _ if wanted.partition(".")[0] not in self._names(module) and self._is_closed(
                module
            ):
                self._refuse(module, f'the entry point\'s "{wanted}" is not defined here', _DECLARE)
            case Instance() if any(
                map(self.inference.lineage_of(target).defines, self.snapshot.hooks)
            ):
                pass
            case _ if not self._is_short_form(target):
                self._nothing_found(module, is_sure=self._is_seen_through(target))

    def _module(self, module: Module) -> None:
        values = {name: self.inference.in_module(module.name, name) for name in self._names(module)}
        functions = (value for value in values.values() if isinstance(value, Scope))
        is_marked = any(Named("hookimpl") in self.inference.decorators(f) for f in functions)
        if values.keys() & self.snapshot.hooks.keys():
            return
        backends = [name for name, value in values.items() if self._is_short_form(value)]
        if not backends and not is_marked:
            is_sure = self._is_closed(module) and all(map(self._is_seen_through, values.values()))
            self._nothing_found(module, is_sure=is_sure)
        made = {
            origin(self.inference, ast.Name(name), module.scope).value: name
            for name in backends
            if name in module.scope.names
        }
        if len(names := [name for node, name in made.items() if isinstance(node, ast.Call)]) > 1:
            problem = f"the entry point's module holds several ArrayBackends: {', '.join(names)}"
            self._refuse(module, problem, f'Name one in it: "{module.name}:{names[0]}".')

    def _names(self, module: Module) -> list[str]:
        starred = map(self.program.modules.get, self.program.starred(module))
        return [name for each in (module, *starred) if each for name in each.scope.names]

    def _is_closed(self, module: Module) -> bool:
        """Whether all the names that it has are in sight."""
        stars = set(self.program.starred(module)) - {CONTRACT}
        return stars <= self.program.modules.keys() and "__getattr__" not in module.scope.names

    def _is_short_form(self, value: Value) -> bool:
        return isinstance(value, Instance) and (
            "ArrayBackend" in self.inference.lineage_of(value).contract
        )

    def _is_seen_through(self, value: Value) -> bool:
        """Whether it is surely no `ArrayBackend` from somewhere out of sight."""
        if isinstance(value, Instance):
            return not self.inference.lineage_of(value).open
        is_module = isinstance(value, Foreign) and "." not in value.path
        return is_module or isinstance(value, Class | Named | Namespace | Scope)

    def _nothing_found(self, module: Module, *, is_sure: bool) -> None:
        problem = "no hook and no ArrayBackend was found at the entry point"
        severity = Severity.ERROR if is_sure else Severity.UNSEEN
        self.findings.append(Finding(severity, "missing-hook", problem, _DECLARE, module.file, 1))

    def _refuse(self, module: Module, problem: str, fix: str) -> None:
        self.findings.append(Finding(Severity.ERROR, "entry-point", problem, fix, module.file, 1))

    def _hook(self, site: Site, function: Scope, node: Function) -> None:
        hooks, name = self.snapshot.hooks, function.name
        decorators = self.inference.decorators(function)
        if Named("hookimpl") not in decorators:
            # What the entry point does not expose may be a helper, or get its mark later.
            entry = self.program.offer.module
            is_exposed = (
                function.outside.is_class or self.inference.in_module(entry, name) is function
            )
            if (
                not decorators
                and is_exposed
                and name.startswith("nnplug_")
                and did_you_mean(name, hooks)
            ):
                spelling = "" if name in hooks else did_you_mean(name, hooks)
                self.report(
                    site,
                    "unmarked-hook",
                    f"{name} lacks @hookimpl, so it is never called",
                    f"Decorate it with nnplug_spec.hookimpl.{spelling}",
                    severity=Severity.ERROR if name in hooks else Severity.WARNING,
                )
            return
        marker = node.decorator_list[decorators.index(Named("hookimpl"))]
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

    def _version(self, site: Site, given: dict[str, Assigned]) -> None:
        """The host refuses a declaration whose version is not that of the entry point."""
        source, fix = self.program.offer.source, "Pass on the hook's own api_version argument."
        if "api_version" not in given or (promised := source.api_version) is None:
            return
        written = given["api_version"]
        line = written.value.lineno if written.scope.module is site.scope.module else None
        version = origin(self.inference, written.value, written.scope)
        if last_name(version.value) == "API_VERSION":
            message = "API_VERSION is the host's version, which moves on without the plugin"
            self.report(site, "declared-version", message, fix, line=line)
        elif "id" in given and (declared := self._literal_version(version)) not in (None, promised):
            name = origin(self.inference, given["id"].value, given["id"].scope).value
            is_this = last_name(name) == "backend_id" or getattr(name, "value", None) == source.id
            if declared and is_this and not guard_of(self.inference, site):
                message = f"it declares {declared.dotted}, its entry point {promised.dotted}"
                self.report(site, "declared-version", message, fix, line=line)

    def _literal_version(self, version: Assigned) -> BackendVersion | None:
        if not isinstance(call := version.value, ast.Call):
            return None
        called = self.inference.value(call.func, version.scope)
        try:
            arguments = [ast.literal_eval(argument) for argument in call.args]
            keywords = {str(k.arg): ast.literal_eval(k.value) for k in call.keywords}
            if called == Named("BackendVersion.parse"):
                return BackendVersion.parse(*map(str, arguments), **keywords)
            return (
                BackendVersion(*arguments, **keywords)
                if called == Class("BackendVersion")
                else None
            )
        except (Error, TypeError, ValueError):
            return None

    def _create(self, site: Site, create: Assigned) -> None:
        cls = self.inference.value(create.value, create.scope)
        if not isinstance(cls, Class) or (lineage := self.inference.lineage_of(cls)).open:
            return
        for owner in (owner for owner in lineage.own if owner not in lineage.late):
            match owner.names.get("__init__"):
                case [Scope(node=ast.FunctionDef(decorator_list=[]) as constructor)]:
                    if mismatch := call_mismatch(parameters_of(constructor), 2, ()):
                        message = (
                            f"{owner.name}.__init__ {mismatch}, but the host passes just setup"
                        )
                        fix = "Write `def __init__(self, setup)`. Settings come in setup.options."
                        symbol = "IBackendInternal.__init__"
                        self.report(site, "wrong-signature", message, fix, symbol=symbol)
                case None if not self.inference.decorators(owner):  # `dataclass` writes one.
                    continue
            return
