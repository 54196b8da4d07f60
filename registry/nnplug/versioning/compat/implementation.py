"""The plugin as an implementer: its subclasses and its short-form functions."""

import ast
import difflib
import functools
from collections.abc import Iterator

from nnplug.versioning.annotations import parse_type
from nnplug.versioning.compat.arguments import KERNEL_KEYWORDS
from nnplug.versioning.compat.findings import Severity
from nnplug.versioning.compat.inspection import Inspection
from nnplug.versioning.compat.scopes import Function, Scope, Site
from nnplug.versioning.compat.values import Class, Foreign, Lineage, Named, Value
from nnplug.versioning.signatures import call_mismatch, override_mismatch, spell_signature
from nnplug.versioning.snapshot import Kind, Parameter, Passing, Symbol

_PROPERTIES = ("property", "cached_property")
_HARMLESS = {
    "abstractmethod",
    "cache",
    "classmethod",
    "final",
    "lru_cache",
    "override",
    "staticmethod",
}
_NEAR_MISS = 0.85


def parameters_of(function: Function | ast.Lambda) -> list[Parameter]:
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
        inference = self.inference
        match node := site.node:
            case ast.ClassDef():
                self._class(site, site.scope.module.definitions[node])
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                function = site.scope.module.definitions[node]
                layers = inference.implemented_layers(function)
                # Any other decorator may change the signature.
                if len(layers) + sum(map(_keeps_signature, inference.decorators(function))) == len(
                    node.decorator_list
                ):
                    for layer in layers:
                        self._kernel(site, node, layer)
            case ast.Call(func=ast.Call() as rule, args=[given]):
                if inference.value(rule.func, site.scope) == Named("ArrayBackend.implements"):
                    match inference.value(given, site.scope):
                        case (
                            Scope(
                                node=ast.Lambda() | ast.FunctionDef(decorator_list=[]) as plain
                            ) as kernel
                        ) if not kernel.outside.is_class:
                            self._kernel(site, plain, inference.ruled_layer(rule, site.scope))

    def _class(self, site: Site, cls: Scope) -> None:
        lineage = self.inference.lineage(cls)
        for base in getattr(cls.node, "bases", ()):
            match self.inference.value(base, site.scope):
                case Class(definition=str(name)) if not self.snapshot.is_open(name):
                    message = f"{name} is not an interface, so a minor version may break {cls.name}"
                    fix = f"Hold a {name} instead of deriving from it."
                    self.report(site, "closed-class", message, fix, severity=Severity.WARNING)
        inherited = {
            name: f"{base}.{name}"
            for base in reversed(lineage.contract)
            for name, symbol in self.snapshot.members(base).items()
            if symbol.overridable and name != "__init__"
        }
        for owner in lineage.own:
            is_mixin = not self.inference.lineage(owner).contract and owner not in lineage.late
            if (owner is cls or is_mixin) and isinstance(owner.node, ast.ClassDef):
                earlier = lineage.own[: lineage.own.index(owner)]
                names = [n for n in owner.names if not any(n in each.names for each in earlier)]
                self._members(
                    Site(owner.node, owner.outside, site.context), owner, names, lineage, inherited
                )
        if lineage.contract and self._is_concrete(cls):
            self._required(site, cls, lineage, inherited)

    def _members(
        self, site: Site, cls: Scope, names: list[str], lineage: Lineage, inherited: dict[str, str]
    ) -> None:
        for name in names:
            bindings = cls.names[name]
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
            if not symbol.required:
                continue
            # Python counts an abstract method as given only by a class that comes before its own.
            owners = [owner for owner in lineage.own if name in owner.names]
            is_given = set(owners) - set(lineage.late)
            if not (lineage.defines(name) if symbol.kind is Kind.ATTRIBUTE else is_given):
                fix = f"Add `{spell_member(name, symbol)}`."
                unless = ", unless a base that was not read gives it" * lineage.open
                self.report(
                    site,
                    "missing-method",
                    f"{cls.name} lacks {path}, which {self.api} requires{unless}",
                    f"List {owners[0].name} first among the bases." if owners else fix,
                    symbol=path,
                    severity=Severity.UNSEEN if lineage.open else Severity.ERROR,
                )

    def _is_concrete(self, cls: Scope) -> bool:
        """A mere base of the plugin's other classes, or an abstract one, may leave gaps."""
        calls = self.program.calls.get(cls.name, ())
        if any(self.inference.value(site.call.func, site.scope) == Class(cls) for site in calls):
            return True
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
        elif not all(map(_keeps_signature, decorators)):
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

    def _kernel(self, site: Site, node: Function | ast.Lambda, layer: str | None) -> None:
        inputs = self.snapshot.members(layer).get("input_names") if layer else None
        listed = parse_type((inputs and inputs.value) or "None")
        if not isinstance(listed, ast.Tuple):
            return
        names = ["layer", *(str(getattr(item, "value", "")) for item in listed.elts)]
        own, name = parameters_of(node), getattr(node, "name", "the lambda")
        extras = [p.name for p in own if p.passing is Passing.KEYWORD and p.name in KERNEL_KEYWORDS]
        if mismatch := call_mismatch(own, len(names), extras):
            message = f"{name} {mismatch}, so it cannot run {layer} in {self.api}"
            fix = f"Have it take ({', '.join(names)}), and info, setup or out by keyword only."
            self.report(site, "wrong-signature", message, fix, symbol=f"{layer}.input_names")


def _keeps_signature(decorator: Value) -> bool:
    """Whether it returns its function, or a wrapper that hands on just what it is given."""
    match decorator:
        case Foreign():
            return decorator.name in _HARMLESS
        case Scope(
            node=ast.FunctionDef(
                args=ast.arguments(args=[wrapped]), body=[*_, ast.Return(ast.Name(result))]
            )
        ):
            match decorator.names.get(result):
                case [Scope(node=ast.FunctionDef(args=args) as wrapper)] if (
                    args.vararg and args.kwarg
                ):
                    given = [
                        *(a.arg for a in args.args),
                        f"*{args.vararg.arg}",
                        f"**{args.kwarg.arg}",
                    ]
                    return f"{wrapped.arg}({', '.join(given)})" in ast.unparse(wrapper)
                case [_]:
                    return result == wrapped.arg
    return False
