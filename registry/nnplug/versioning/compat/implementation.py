"""The plugin as an implementer: its subclasses and its short-form functions."""

import ast
import difflib
import functools

from nnplug.versioning.annotations import parse_type
from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.findings import Severity
from nnplug.versioning.compat.inference import IMPLEMENTS, KERNEL_KEYWORDS
from nnplug.versioning.compat.scopes import Function, Scope, Site
from nnplug.versioning.compat.values import Class, External, Mro, Value
from nnplug.versioning.signatures import call_mismatch, format_signature, override_mismatch
from nnplug.versioning.snapshot import Kind, Parameter, Passing, Symbol

_PROPERTIES = ("property", "cached_property")
_KEEP_SIGNATURE = {
    "abstractmethod",
    "cache",
    "classmethod",
    "final",
    "lru_cache",
    "override",
    "staticmethod",
}
_TYPO_SIMILARITY = 0.85


def parameters_of(function: Function | ast.Lambda) -> list[Parameter]:
    """A function's parameters, `self` included."""
    args = function.args
    named = [
        *((arg, Passing.POSITION) for arg in args.posonlyargs),
        *((arg, Passing.EITHER) for arg in args.args),
        *((arg, Passing.KEYWORD) for arg in args.kwonlyargs),
    ]
    defaults = [*args.defaults, *args.kw_defaults]
    defaults[:0] = [None] * (len(named) - len(defaults))
    parameters = [
        Parameter(arg.arg, passing, default="..." if default else None)
        for (arg, passing), default in zip(named, defaults, strict=True)
    ]
    for arg, passing in (args.vararg, Passing.MORE_POSITIONS), (args.kwarg, Passing.MORE_KEYWORDS):
        parameters += [Parameter(arg.arg, passing)] if arg else []
    return parameters


def format_member(name: str, symbol: Symbol) -> str:
    """The `def` line or assignment that would implement a member."""
    if symbol.kind is Kind.ATTRIBUTE:
        return f"{name} = ..."
    prefix = "@property " * (symbol.kind is Kind.PROPERTY)
    return f"{prefix}def {name}{format_signature(symbol.parameters or (), 'self')}"


class ImplementationChecker(Checker):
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
                harmless = sum(map(_keeps_signature, inference.decorators(function)))
                if len(layers) + harmless == len(node.decorator_list):
                    for layer in layers:
                        self._kernel(site, node, layer)
            case ast.Call(func=ast.Call() as rule, args=[given]):  # implements(...)(function)
                if inference.value(rule.func, site.scope) != IMPLEMENTS:
                    return
                kernel = inference.value(given, site.scope)
                if isinstance(kernel, Scope) and not kernel.outside.is_class:
                    match kernel.node:
                        case ast.Lambda() | ast.FunctionDef(decorator_list=[]) as plain:
                            self._kernel(site, plain, inference.ruled_layer(rule, site.scope))

    def _class(self, site: Site, cls: Scope) -> None:
        mro = self.inference.mro(cls)
        for base in getattr(cls.node, "bases", ()):
            name = self.inference.api_class(base, site.scope)
            if name and not self.snapshot.is_open(name):
                message = f"{name} is not an interface, so a minor version may break {cls.name}"
                fix = f"Hold a {name} instead of deriving from it."
                self.warn(site, "closed-class", message, fix)
        inherited = {
            name: f"{base}.{name}"
            for base in reversed(mro.contract)
            for name, symbol in self.snapshot.members(base).items()
            if symbol.overridable and name != "__init__"
        }
        for owner in mro.own:
            is_mixin = not self.inference.mro(owner).contract and owner not in mro.shadowed
            if (owner is cls or is_mixin) and isinstance(owner.node, ast.ClassDef):
                earlier = mro.own[: mro.own.index(owner)]
                names = [n for n in owner.names if not any(n in each.names for each in earlier)]
                definition = Site(owner.node, owner.outside, site.context)
                self._members(definition, owner, names, mro, inherited)
        if mro.contract and self._is_concrete(cls):
            self._required(site, cls, mro, inherited)

    def _members(
        self, site: Site, cls: Scope, names: list[str], mro: Mro, inherited: dict[str, str]
    ) -> None:
        for name in names:
            bindings = cls.names[name]
            member = bindings[-1] if isinstance(bindings[-1], Scope) else None
            line = getattr(member.node, "lineno", None) if member else None
            if name in inherited and (since := self._newer_than_plugin(inherited[name])):
                message = f"{inherited[name]} arrived in API {since}, so the host ignores this one"
                fix = f"Declare API {since} if it is meant as an override; if not, rename it."
                self.warn(site, "newer-member", message, fix, line=line)
            elif name in inherited:
                self.note_use(site, inherited[name], line)
                if member and len(bindings) == 1:
                    self._override(site, member, inherited[name])
            elif inherited and not name.startswith("_") and name not in self.program.read_names:
                unused = [other for other in inherited if not mro.defines(other)]
                for close in difflib.get_close_matches(name, unused, 1, _TYPO_SIMILARITY):
                    message = f"{cls.name}.{name} overrides nothing in {self.api}, and is not used"
                    fix = f'Did you mean "{close}"?'
                    self.warn(site, "near-miss", message, fix, line=line)

    def _newer_than_plugin(self, path: str) -> str | None:
        """The minor version that brought a member, if that is later than the plugin's."""
        since, declared = self.snapshot.symbols[path].since, self.program.plugin.source.api_version
        is_later = declared and declared != since and declared.is_compatible_with(since)
        return since.dotted if is_later else None

    def _required(self, site: Site, cls: Scope, mro: Mro, inherited: dict[str, str]) -> None:
        for name, path in inherited.items():
            symbol = self.snapshot.symbols[path]
            if not symbol.required:
                continue
            # Python counts an abstract method as given only by a class that comes before its own.
            owners = [owner for owner in mro.own if name in owner.names]
            is_given = set(owners) - set(mro.shadowed)
            if not (mro.defines(name) if symbol.kind is Kind.ATTRIBUTE else is_given):
                fix = f"Add `{format_member(name, symbol)}`."
                unless = ", unless a base that was not read gives it" * mro.incomplete
                self.report(
                    site,
                    "missing-method",
                    f"{cls.name} lacks {path}, which {self.api} requires{unless}",
                    f"List {owners[0].name} first among the bases." if owners else fix,
                    symbol=path,
                    severity=Severity.UNSEEN if mro.incomplete else Severity.ERROR,
                )

    def _is_concrete(self, cls: Scope) -> bool:
        """A class that is only a base, or is abstract, need not implement every method."""
        calls = self.program.calls.get(cls.name, ())
        if any(self.inference.value(site.call.func, site.scope) == Class(cls) for site in calls):
            return True
        members = [b for bindings in cls.names.values() for b in bindings if isinstance(b, Scope)]
        is_abstract = any(self.inference.is_decorated(each, "abstractmethod") for each in members)
        return not is_abstract and cls not in self._bases

    @functools.cached_property
    def _bases(self) -> set[Scope]:
        modules = self.program.modules.values()
        classes = (cls for each in modules for cls in each.definitions.values() if cls.is_class)
        return {base for cls in classes for base in self.inference.mro(cls).own[1:]}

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
            self.unseen(site, "hidden-signature", message, line=node.lineno)
            return
        elif symbol.parameters is None:
            mismatch = "is a method, where the host reads a value"
        elif isinstance(node, ast.AsyncFunctionDef):
            mismatch = "is async, and the host awaits nothing"
        else:
            own, mismatch = parameters_of(node), None
            if not inference.is_decorated(method, "staticmethod"):
                mismatch = call_mismatch(own, 1, (), whole=False) and "lacks self"
                own = own[1:] if own and own[0].takes_position else own
            mismatch = mismatch or override_mismatch(own, symbol.parameters)
        if mismatch:
            message = f"{where} {mismatch}, unlike {path} in {self.api}"
            fix = f"Write `{format_member(method.name, symbol)}`."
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
    """Whether it returns its function, or a wrapper that forwards all its arguments."""
    match decorator:
        case External():
            return decorator.name in _KEEP_SIGNATURE
        case Scope(node=ast.FunctionDef(args=outer, body=[*_, ast.Return(ast.Name(result))])):
            if len(outer.args) != 1:
                return False
            wrapped = outer.args[0].arg
            match decorator.names.get(result):
                case [Scope(node=ast.FunctionDef(args=a) as wrapper)] if a.vararg and a.kwarg:
                    given = [*(arg.arg for arg in a.args), f"*{a.vararg.arg}", f"**{a.kwarg.arg}"]
                    return f"{wrapped}({', '.join(given)})" in ast.unparse(wrapper)
                case [_]:
                    return result == wrapped
    return False
