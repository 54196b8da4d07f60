"""The plugin as an implementer: its subclasses, its hook and its short-form functions."""

import ast
import difflib
import functools
from collections.abc import Iterator

from nnplug.api.annotations import parse_type
from nnplug.api.signatures import call_mismatch, override_mismatch, spell_signature
from nnplug.api.snapshot import HOOK_PREFIX, Kind, Parameter, Passing, Role, Symbol
from nnplug.compat.findings import Finding, Severity
from nnplug.compat.inference import Class, Foreign, Instance, Lineage, Named, Namespace
from nnplug.compat.inspection import Inspection
from nnplug.compat.scopes import Function, Scope, Site
from nnplug_spec.errors import did_you_mean

_PROPERTIES = ("property", "cached_property")
_HARMLESS = ("abstractmethod", "classmethod", "final", "override", "staticmethod")
_NEAR_MISS = 0.85


def parameters_of(function: Function) -> list[Parameter]:
    """A function's parameters, `self` included."""
    args = function.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    parameters = [
        Parameter(
            arg.arg,
            Passing.KEYWORD
            if arg in args.kwonlyargs
            else (Passing.EITHER if arg in args.args else Passing.POSITION),
            default="..." if default else None,
        )
        for arg, default in zip(positional + args.kwonlyargs, defaults, strict=True)
    ]
    for arg, passing in (args.vararg, Passing.MORE_POSITIONS), (args.kwarg, Passing.MORE_KEYWORDS):
        parameters += [Parameter(arg.arg, passing)] if arg else []
    return parameters


def spell_member(name: str, symbol: Symbol) -> str:
    """Spell the first line of what would implement a member."""
    if symbol.kind is Kind.ATTRIBUTE:
        return f"{name} = ..."
    prefix = "@property " * (symbol.kind is Kind.PROPERTY)
    return f"{prefix}def {name}{spell_signature(symbol.parameters or (), 'self')}"


class Implementation(Inspection):
    """Checks what the host will call."""

    def check(self, site: Site) -> None:
        """Check one site."""
        if isinstance(site.node, ast.ClassDef):
            self._class(site, site.scope.module.definitions[site.node])
        elif isinstance(site.node, Function):
            function = site.scope.module.definitions[site.node]
            self._hook(site, function, site.node)
            for layer in filter(None, self.inference.implemented_layers(function)):
                self._kernel(site, site.node, layer)

    def check_entry_point(self) -> None:
        """Check that the entry point leads to a hook or to an `ArrayBackend`."""
        offer = self.program.offer
        module = self.program.modules.get(offer.module)
        if module is None:
            return
        wanted = offer.source.target.partition(":")[2].strip().partition(".")[0]
        names = [wanted] if wanted else list(module.scope.names)
        is_closed = not module.stars and "__getattr__" not in module.scope.names
        if wanted and wanted not in module.scope.names and is_closed:
            severity, problem = Severity.ERROR, f'the entry point\'s "{wanted}" is not defined here'
        else:
            values = [self.inference.in_module(module.name, name) for name in names]
            if set(names) & set(self.snapshot.hooks) or any(map(self._declares, values)):
                return
            is_sure = is_closed and all(map(self._is_seen_through, values))
            severity = Severity.ERROR if is_sure else Severity.UNSEEN
            problem = "no hook and no ArrayBackend was found at the entry point"
        fix = "Define nnplug_backends under @hookimpl, or `backend = ArrayBackend()`."
        self.findings.append(Finding(severity, "missing-hook", problem, fix, module.file, 1))

    def _declares(self, value: object) -> bool:
        if isinstance(value, Instance):
            lineage = self.inference.lineage_of(value)
            has_hook = any(map(lineage.defines, self.snapshot.hooks))
            return has_hook or "ArrayBackend" in lineage.contract
        return isinstance(value, Scope) and Named("hookimpl") in self.inference.decorators(value)

    def _is_seen_through(self, value: object) -> bool:
        """Whether it is surely no `ArrayBackend` from somewhere out of sight."""
        is_module = isinstance(value, Foreign) and "." not in value.path
        return is_module or isinstance(value, Class | Named | Namespace | Scope)

    def _class(self, site: Site, cls: Scope) -> None:
        lineage = self.inference.lineage(cls)
        for base in getattr(cls.node, "bases", ()):
            match self.inference.value(base, site.scope):
                case Class(definition=str(name)) if self.snapshot.role(name) not in (
                    Role.INTERFACE,
                    Role.ERROR,
                ):
                    message = f"{name} is not an interface, so a minor version may break {cls.name}"
                    fix = f"Hold a {name} instead of deriving from it."
                    self.report(site, "closed-class", message, fix, severity=Severity.WARNING)
        inherited = {
            name: f"{base}.{name}"
            for base in reversed(lineage.contract)
            for name, symbol in self.snapshot.members(base).items()
            if symbol.overridable and name != "__init__"
        }
        for name, bindings in cls.names.items():
            member = bindings[-1] if isinstance(bindings[-1], Scope) else None
            line = getattr(member.node, "lineno", None) if member else None
            if name in inherited and (since := self._arrival(inherited[name])):
                message = f"{inherited[name]} arrived in API {since}, so the host ignores this one"
                fix = f"Declare API {since} if it is meant as an override; if not, rename it."
                self.report(
                    site, "newer-member", message, fix, severity=Severity.WARNING, line=line
                )
            elif name in inherited:
                self.note_use(site, inherited[name], line)
                if member and len(bindings) == 1:
                    self._override(site, member, inherited[name])
            elif inherited and not name.startswith("_") and name not in self.program.read_names:
                unused = [other for other in inherited if not lineage.defines(other)]
                for close in difflib.get_close_matches(name, unused, 1, _NEAR_MISS):
                    message = f"{cls.name}.{name} overrides nothing in {self.api}, and is not used"
                    fix = f'Did you mean "{close}"?'
                    self.report(
                        site, "near-miss", message, fix, severity=Severity.WARNING, line=line
                    )
        if lineage.contract and self._is_concrete(cls):
            self._required(site, cls, lineage, inherited)

    def _arrival(self, path: str) -> str | None:
        """The minor version that brought a member, if that is later than the plugin's."""
        since, declared = self.snapshot.symbols[path].since, self.program.offer.source.api_version
        is_later = declared and declared != since and declared.is_compatible_with(since)
        return since.dotted if is_later else None

    def _required(
        self, site: Site, cls: Scope, lineage: Lineage, inherited: dict[str, str]
    ) -> None:
        for name, path in inherited.items():
            symbol = self.snapshot.symbols[path]
            if symbol.required and not lineage.defines(name):
                unless = ", unless a base that was not read gives it" * lineage.open
                self.report(
                    site,
                    "missing-method",
                    f"{cls.name} lacks {path}, which {self.api} requires{unless}",
                    f"Add `{spell_member(name, symbol)}`.",
                    symbol=path,
                    severity=Severity.UNSEEN if lineage.open else Severity.ERROR,
                )

    def _is_concrete(self, cls: Scope) -> bool:
        """A base of the plugin's other classes, or one with abstract methods, may leave gaps."""
        members = [b for bindings in cls.names.values() for b in bindings if isinstance(b, Scope)]
        is_abstract = any(self.inference.is_decorated(each, "abstractmethod") for each in members)
        return not is_abstract and cls not in self._bases

    @functools.cached_property
    def _bases(self) -> set[Scope]:
        return {base for cls in self._classes() for base in self.inference.lineage(cls).own[1:]}

    def _classes(self) -> Iterator[Scope]:
        for module in self.program.modules.values():
            yield from (scope for scope in module.definitions.values() if scope.is_class)

    def _override(self, site: Site, method: Scope, path: str) -> None:
        node, symbol, inference = method.node, self.snapshot.symbols[path], self.inference
        if not isinstance(node, Function):
            return
        where = f"{method.outside.name}.{method.name}"
        decorators = inference.decorators(method)
        if inference.is_decorated(method, *_PROPERTIES):
            mismatch = None if symbol.parameters is None else "is a property, not a method"
        elif not all(isinstance(d, Foreign) and d.name in _HARMLESS for d in decorators):
            message = f"a decorator hides the signature of {where}"
            self.report(
                site, "hidden-signature", message, severity=Severity.UNSEEN, line=node.lineno
            )
            return
        elif symbol.parameters is None:
            mismatch = "is a method, where the host reads a value"
        elif isinstance(node, ast.AsyncFunctionDef):
            mismatch = "is async, and the host awaits nothing"
        else:
            own = parameters_of(node)
            if not inference.is_decorated(method, "staticmethod"):
                mismatch = call_mismatch(own, 1, (), whole=False) and "lacks self"
                own = own[1:] if own and own[0].takes_position else own
            else:
                mismatch = None
            mismatch = mismatch or override_mismatch(own, symbol.parameters)
        if mismatch:
            message = f"{where} {mismatch}, unlike {path} in {self.api}"
            fix = f"Write `{spell_member(method.name, symbol)}`."
            self.report(site, "wrong-signature", message, fix, symbol=path, line=node.lineno)

    def _hook(self, site: Site, function: Scope, node: Function) -> None:
        hooks, name = self.snapshot.hooks, function.name
        decorators = self.inference.decorators(function)
        if Named("hookimpl") not in decorators:
            if not decorators and name.startswith("nnplug_") and did_you_mean(name, hooks):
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

    def _kernel(self, site: Site, node: Function, layer: str) -> None:
        inputs = self.snapshot.members(layer).get("input_names")
        listed = parse_type((inputs and inputs.value) or "None")
        if not isinstance(listed, ast.Tuple) or not self._is_only_registered(site, node):
            return
        names = ["layer", *(str(getattr(item, "value", "")) for item in listed.elts)]
        own = parameters_of(node)
        extras = [
            p.name
            for p in own
            if p.passing is Passing.KEYWORD and p.name in ("info", "setup", "out")
        ]
        if mismatch := call_mismatch(own, len(names), extras):
            message = f"{node.name} {mismatch}, so it cannot run a {layer} of {self.api}"
            fix = f"Write `def {node.name}({', '.join(names)})`."
            self.report(site, "wrong-signature", message, fix, symbol=f"{layer}.input_names")

    def _is_only_registered(self, site: Site, node: Function) -> bool:
        """Any other decorator may change the signature."""
        function = site.scope.module.definitions[node]
        return len(self.inference.implemented_layers(function)) == len(node.decorator_list)
