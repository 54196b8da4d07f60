"""Checks of how a plugin registers: its entry point, its hook and its declaration."""

import ast
from collections.abc import Iterator

from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.folding import fold
from nnplug.versioning.compat.guards import guard_of
from nnplug.versioning.compat.implementation import constructor_mismatch, parameters_of
from nnplug.versioning.compat.origins import keywords_of, origin, outcomes
from nnplug.versioning.compat.scopes import (
    CONTRACT,
    Assigned,
    Context,
    Function,
    Module,
    Scope,
    Site,
    argument_of,
    last_name,
)
from nnplug.versioning.compat.values import ApiSymbol, Class, External, Instance, ModuleRef, Value
from nnplug.versioning.snapshot import HOOK_PREFIX
from nnplug_spec import BackendVersion, Option
from nnplug_spec.errors import did_you_mean

_DECLARATIONS = ("ArrayBackend", "BackendDeclaration")
_HOOK = "nnplug_backends"
_DECLARE = "Define nnplug_backends under @hookimpl, or `backend = ArrayBackend()`."


class RegistrationChecker(Checker):
    """Checks what the host does as it loads the plugin."""

    def check(self, site: Site) -> None:
        """Check one site."""
        if isinstance(site.node, Function):
            self._hook(site, site.scope.module.definitions[site.node], site.node)
        elif isinstance(site.node, ast.Call) and (
            self.inference.api_class(site.node.func, site.scope) in _DECLARATIONS
        ):
            given = keywords_of(self.inference, site.node, site.scope)
            if site.node.args:
                given["id"] = Assigned(site.node.args[0], site.scope)
            self._version(site, given)
            if "create" in given:
                self._create(site, given["create"])
        elif isinstance(site.node, ast.Subscript):
            path = self.inference.member_path(site.node.value, site.scope)
            if path == "BackendSetup.options" and not site.context.tests:
                self._option(site, str(getattr(site.node.slice, "value", "")))

    def finish(self) -> None:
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
                self._ids_of_hook(self.inference.attribute(target, _HOOK))
            case _ if self._is_short_form(target):
                self._id([Assigned(ast.Name(wanted, lineno=1), module.scope)])
            case _:
                self._nothing_found(module, is_sure=self._is_fully_known(target))

    def _module(self, module: Module) -> None:
        values = {name: self.inference.in_module(module.name, name) for name in self._names(module)}
        functions = (value for value in values.values() if isinstance(value, Scope))
        is_marked = any(ApiSymbol("hookimpl") in self.inference.decorators(f) for f in functions)
        if values.keys() & self.snapshot.hooks.keys():
            self._ids_of_hook(values.get(_HOOK))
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
        elif len(backends) == 1:
            self._id([Assigned(ast.Name(backends[0], lineno=1), module.scope)])

    def _ids_of_hook(self, hook: Value) -> None:
        if isinstance(hook, Scope) and self.inference.decorators(hook) == [ApiSymbol("hookimpl")]:
            self._id(hook.returned)

    def _names(self, module: Module) -> list[str]:
        starred = map(self.program.modules.get, self.program.starred(module))
        return [name for each in (module, *starred) if each for name in each.scope.names]

    def _is_static(self, module: Module) -> bool:
        """Whether the module can have no names but those found in the source."""
        stars = set(self.program.starred(module)) - {CONTRACT}
        return stars <= self.program.modules.keys() and not module.is_dynamic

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
        elif isinstance(declared := fold(self.inference, version), BackendVersion):
            name = given.get("id")
            is_this = not name or (
                last_name(origin(self.inference, name.value, name.scope).value) == "backend_id"
                or fold(self.inference, name) == source.id
            )
            if declared != promised and is_this and not guard_of(self.inference, site):
                message = (
                    f"it declares {declared.dotted}, but its entry point says {promised.dotted}"
                )
                fix = fix if name else "Leave it out: the entry point gives the version."
                self.report(site, "declared-version", message, fix, line=line)

    def _option(self, site: Site, name: str) -> None:
        """The host gives a backend only the options that it declares."""
        inference, declared = self.inference, []
        calls = [each for named in self.program.calls.values() for each in named]
        if not any(inference.api_class(c.call.func, c.scope) in _DECLARATIONS for c in calls):
            return
        for each in calls:  # Any call counts, since `attrs.evolve` may add them.
            for keyword in each.call.keywords:
                is_spread = (
                    not keyword.arg
                    and inference.api_class(each.call.func, each.scope) in _DECLARATIONS
                )
                if keyword.arg == "options" or is_spread:
                    listed = fold(inference, Assigned(keyword.value, each.scope))
                    if not isinstance(listed, list | tuple):
                        return
                    declared += [option.name for option in listed if isinstance(option, Option)]
        if name not in declared:
            fix = did_you_mean(name, declared).strip() or "Add an Option for it to `options`."
            self.report(site, "unknown-name", f'it declares no option "{name}"', fix)

    def _id(self, declared: list[Assigned]) -> None:
        """The host refuses a plugin if nothing that it declares has the entry point's id."""
        wanted = self.program.plugin.source.id
        named = [pair for each in declared for pair in self._ids(each)]
        if not named or any(name == wanted or not isinstance(name, str) for name, _ in named):
            return
        place = named[0][1]
        ids = ", ".join(dict.fromkeys(str(name) for name, _ in named))
        self.report(
            Site(place.value, place.scope, Context()),
            "declared-id",
            f"it declares the id {ids}, but its entry point says {wanted}",
            "Make them agree. The entry point's id reaches the hook as backend_id.",
        )

    def _ids(self, given: Assigned, depth: int = 0) -> Iterator[tuple[object, Assigned]]:
        """The id of each declaration or `ArrayBackend` in an expression, and where it stands."""
        inference = self.inference
        is_changed = last_name(given.value) in self.program.mutated_names - {None}
        for each in outcomes(inference, given):
            node, scope, name = each.value, each.scope, None
            match node:
                case ast.List(elts=items) | ast.Tuple(elts=items) if not (depth or is_changed):
                    yield from (
                        pair for item in items for pair in self._ids(Assigned(item, scope), 1)
                    )
                    continue
                case ast.Call(func=ast.Attribute(value=backend)) if inference.value(
                    node.func, scope
                ) == ApiSymbol("ArrayBackend.nnplug_backends") and not (depth or is_changed):
                    passed = argument_of(node, 0, "backend_id")
                    if not (passed and isinstance(fold(inference, Assigned(passed, scope)), str)):
                        yield from self._ids(Assigned(backend, scope), 1)
                        continue
                    name = passed
                case ast.Call() if inference.api_class(node.func, scope) in _DECLARATIONS:
                    name = argument_of(node, 0, "id")
            yield (
                (fold(inference, Assigned(name, scope)) if name else None),
                Assigned(name or node, scope),
            )

    def _create(self, site: Site, create: Assigned) -> None:
        cls = self.inference.value(create.value, create.scope)
        if not isinstance(cls, Class) or (mro := self.inference.mro_of(cls)).incomplete:
            return
        if not self.inference.derives(mro, "IBackendInternal"):
            if mro.own and not mro.defines("__new__"):
                message = f"create is {mro.own[0].name}, which is not an IBackendInternal"
                self.report(site, "wrong-type", message, "Give a class that derives from that.")
            return
        if problem := constructor_mismatch(self.inference, mro):
            message = f"{problem}: the host passes only setup"
            fix = "Write `def __init__(self, setup)`. Settings come in setup.options."
            self.report(site, "wrong-signature", message, fix, symbol="IBackendInternal.__init__")
