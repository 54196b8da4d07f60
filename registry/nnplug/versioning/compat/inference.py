"""What a plugin's expressions stand for under one version of the contract, where that is sure.

None means unknown, and nothing is ever reported about an unknown.
"""

import ast
import builtins
import importlib.util
from collections.abc import Callable, Iterable

from nnplug.versioning.annotations import arguments, head, options, parse_type
from nnplug.versioning.compat.arguments import Arguments
from nnplug.versioning.compat.modules import HOST, Module, is_contract
from nnplug.versioning.compat.program import Program
from nnplug.versioning.compat.scopes import (
    Annotated,
    Argument,
    Assigned,
    Binding,
    Imported,
    Scope,
)
from nnplug.versioning.compat.values import (
    Class,
    Foreign,
    Instance,
    Items,
    Lineage,
    Named,
    Namespace,
    Value,
)
from nnplug.versioning.snapshot import Kind, Role, Snapshot, Symbol

_SEQUENCES = {"collection", "frozenset", "iterable", "iterator", "list", "sequence", "set"}
_COPIES = {"list", "reversed", "sorted", "tuple"}
_EMPTY_BASES = {"ABC", "Generic", "Protocol", "object"}


def is_contract_module(module: str) -> bool:
    """Whether the installed contract has this module."""
    try:
        return is_contract(module) and importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


class Inference:
    """Follows imports, assignments, annotations and the contract's own types."""

    def __init__(self, program: Program, snapshot: Snapshot) -> None:
        self.program = program
        self.snapshot = snapshot
        self._values: dict[object, Value] = {}
        self._lineages: dict[Scope, Lineage] = {}
        self._arguments = Arguments(self)

    def value(self, node: ast.expr, scope: Scope) -> Value:
        """What the expression evaluates to."""
        return self._once(node, lambda: self._evaluate(node, scope))

    def in_module(self, module: str, name: str) -> Value:
        """What a module holds under this name."""
        return self._once((module, name), lambda: self._global(module, name))

    def attribute(self, owner: Value, name: str) -> Value:
        """What `owner.name` evaluates to."""
        match owner:
            case Namespace():
                return self.in_module(owner.module, name)
            case Foreign():
                return Foreign(f"{owner.path}.{name}")
            case Class() | Instance():
                lineage = self.lineage_of(owner)
                for cls in lineage.own:
                    if bindings := cls.names.get(name, []) + cls.attributes.get(name, []):
                        return self._own_member(bindings)
                if not lineage.open and (path := self.inherited(lineage, name)):
                    return self._of_symbol(path, is_bound=isinstance(owner, Instance))
        return None

    def lineage_of(self, owner: Class | Instance) -> Lineage:
        """The classes in which the owner's members are looked up."""
        if isinstance(owner.definition, str):
            return Lineage(contract=(owner.definition,))
        lineage = self.lineage(owner.definition)
        if isinstance(owner, Instance) and owner.is_super:
            return Lineage(lineage.own[1:], lineage.contract, lineage.open)
        return lineage

    def lineage(self, cls: Scope) -> Lineage:
        """The lineage of one of the plugin's classes."""
        if cls not in self._lineages:
            self._lineages[cls] = Lineage(open=True)  # In case it derives from itself.
            own, contract, is_open = [cls], list[str](), "__getattr__" in cls.names
            late: list[Scope] = []
            for node in getattr(cls.node, "bases", ()):
                base = self.value(
                    node.value if isinstance(node, ast.Subscript) else node, cls.outside
                )
                if isinstance(base, Class):
                    above = self.lineage_of(base)
                    is_late = contract and not above.contract
                    late += [c for c in above.own if c not in own] if is_late else above.late
                    own += above.own
                    contract += above.contract
                    is_open |= above.open
                else:
                    is_open |= not (isinstance(base, Foreign) and base.name in _EMPTY_BASES)
            # A class comes before its own bases, as in Python's order of resolution.
            contract.sort(key=lambda name: -len(self.snapshot.symbols[name].bases))
            self._lineages[cls] = Lineage(
                tuple(dict.fromkeys(own)), tuple(contract), is_open, tuple(late)
            )
        return self._lineages[cls]

    def inherited(self, lineage: Lineage, name: str) -> str | None:
        """The path of the contract's member that this class gets, or overrides."""
        paths = (f"{base}.{name}" for base in lineage.contract)
        return next((path for path in paths if path in self.snapshot.symbols), None)

    def decorators(self, definition: Scope) -> list[Value]:
        """Each decorator of a class or function; of one that is called, what is called."""
        return [
            self.value(node.func if isinstance(node, ast.Call) else node, definition.outside)
            for node in getattr(definition.node, "decorator_list", ())
        ]

    def is_decorated(self, definition: Scope, *names: str) -> bool:
        """Whether it has one of these decorators from the standard library."""
        return any(isinstance(d, Foreign) and d.name in names for d in self.decorators(definition))

    def implemented_layers(self, function: Scope) -> list[str | None]:
        """The layer of each of the function's `implements` decorators."""
        nodes = getattr(function.node, "decorator_list", ())
        return [
            self.ruled_layer(node, function.outside)
            for node, called in zip(nodes, self.decorators(function), strict=True)
            if isinstance(node, ast.Call) and called == Named("ArrayBackend.implements")
        ]

    def ruled_layer(self, rule: ast.Call, scope: Scope) -> str | None:
        """The contract's class that a rule is about."""
        given = [*rule.args[:1], *(k.value for k in rule.keywords if k.arg == "layer")]
        match given and self.value(given[0], scope):
            case Class(definition=str(name)):
                return name
        return None

    def of_type(self, written: str) -> Value:
        """A value of a type as the snapshot spells it."""
        return self._typed(parse_type(written), self._in_contract)

    def binder(self, name: str, scope: Scope) -> Scope | None:
        """The scope that binds a name. A class's body is hidden from the scopes within it."""
        found: Scope | None = scope
        while found and (name not in found.names or (found.is_class and found is not scope)):
            found = found.parent
        return found

    def _once(self, key: object, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = None  # What is defined by itself stays unknown.
            self._values[key] = compute()
        return self._values[key]

    def _evaluate(self, node: ast.expr, scope: Scope) -> Value:
        match node:
            case ast.Name(id=name):
                if binder := self.binder(name, scope):
                    if tested := scope.module.narrowed.get(node):
                        return self._bound(tested) if len(binder.names[name]) == 1 else None
                    return self._once((binder, name), lambda: self._agreed(binder.names[name]))
                builtin = Foreign(name) if hasattr(builtins, name) else None
                return self._starred(scope.module, name) or builtin
            case ast.Attribute():
                return self.attribute(self.value(node.value, scope), node.attr)
            case ast.Subscript() if isinstance(whole := self.value(node.value, scope), Items):
                return whole if isinstance(node.slice, ast.Slice) else whole.item
            case ast.Call() if module := scope.module.named_imports.get(node):
                return self._bound(Imported(module))
            case ast.BinOp(op=ast.Add()) if isinstance(left := self.value(node.left, scope), Items):
                return left if left == self.value(node.right, scope) else None
            case ast.Lambda():
                return scope.module.definitions.get(node)
            case ast.Call():
                return self._result(node, scope)
        return None

    def _result(self, call: ast.Call, scope: Scope) -> Value:
        match self.value(call.func, scope):
            case Class(definition=definition):
                return Instance(definition)
            case Named(path=path) if self.snapshot.symbols[path].parameters is not None:
                return self._typed_by(self.snapshot.symbols[path], path)
            case Foreign(path="super") if (cls := scope.enclosing_class) and not call.args:
                return Instance(cls, is_super=True)
            case Foreign(path=path) if path in _COPIES and call.args:
                item = self._item(self.value(call.args[0], scope))
                return item and Items(item)
            case Foreign(name="HookimplMarker") if "hookimpl" in self.snapshot.symbols:
                given = [*call.args, *(keyword.value for keyword in call.keywords)]
                is_anothers = any(
                    each.value != HOST for each in given if isinstance(each, ast.Constant)
                )
                return None if is_anothers else Named("hookimpl")
            case Scope(node=ast.FunctionDef(decorator_list=[], returns=ast.expr() as kind)) as made:
                return self._annotated(kind, made.outside)
        return None

    def _global(self, module: str, name: str) -> Value:
        path = f"{module}.{name}"
        if is_contract(module):
            if name in self.snapshot.members(""):
                return self._of_symbol(name)
            return Namespace(path) if is_contract_module(path) else None
        if not self.program.owns(module):
            return Foreign(path)
        parsed = self.program.modules.get(module)
        found = parsed and (
            self._agreed(parsed.scope.names.get(name, [])) or self._starred(parsed, name)
        )
        return found or (Namespace(path) if self.program.owns(path) else None)

    def _starred(self, module: Module, name: str) -> Value:
        visible = (star for star in module.stars if is_contract(star) or self.program.owns(star))
        return next(filter(None, (self.in_module(star, name) for star in visible)), None)

    def _agreed(self, bindings: Iterable[Binding]) -> Value:
        values = set(map(self._bound, bindings))
        return values.pop() if len(values) == 1 else None

    def _bound(self, binding: Binding) -> Value:
        match binding:
            case Imported(module=module, name=None):
                is_seen = is_contract(module) or self.program.owns(module)
                return Namespace(module) if is_seen else Foreign(module)
            case Imported(name=str(name)):
                return self.in_module(binding.module, name)
            case Assigned(is_element=False):
                return self.value(binding.value, binding.scope)
            case Assigned():
                return self._item(self.value(binding.value, binding.scope))
            case Annotated():
                return self._annotated(binding.annotation, binding.scope)
            case Argument():
                return self._arguments.value(binding)
            case Scope():
                return Class(binding) if binding.is_class else binding
        return None

    def _item(self, whole: Value) -> Value:
        match whole:
            case Items():
                return whole.item
            case Class(definition=str(name)) if self.snapshot.role(name) is Role.ENUM:
                return Instance(name)
        return None

    def _own_member(self, bindings: list[Binding]) -> Value:
        member = self._agreed(bindings)
        if isinstance(member, Scope) and self.is_decorated(member, "property", "cached_property"):
            returns = getattr(member.node, "returns", None)
            return returns and self._annotated(returns, member.outside)
        return member

    def _of_symbol(self, path: str, *, is_bound: bool = True) -> Value:
        symbol = self.snapshot.symbols[path]
        if symbol.kind is Kind.CLASS:
            return Class(path)
        if symbol.kind is Kind.ALIAS:
            return self._in_contract(parse_type(symbol.type or ""))
        if symbol.kind is Kind.MEMBER:
            return Instance(path.partition(".")[0])
        if symbol.parameters is not None:
            return Named(path, is_bound or symbol.kind is not Kind.METHOD)
        if symbol.kind is Kind.CONSTANT:
            return self._typed_by(symbol, path) or Named(path)
        return self._typed_by(symbol, path) if is_bound else None

    def _in_contract(self, node: ast.expr) -> Value:
        name = head(node)
        return Class(name) if self.snapshot.role(name) else Foreign(name)

    def _typed_by(self, symbol: Symbol, path: str) -> Value:
        written = path.partition(".")[0] if symbol.type == "Self" else symbol.type
        return self.of_type(written or "Any")

    def _annotated(self, annotation: ast.expr, scope: Scope) -> Value:
        return self._typed(annotation, lambda node: self.value(node, scope))

    def _typed(self, annotation: ast.expr, resolve: Callable[[ast.expr], Value]) -> Value:
        """A value of this type. One that may be None is taken not to be."""
        match [option for option in options(annotation) if getattr(option, "value", 0) is not None]:
            case [ast.Constant(value=str(text))]:
                return self._typed(parse_type(text), resolve)
            case [ast.Subscript() as generic] if isinstance(
                kind := resolve(generic.value), Foreign
            ):
                inner = arguments(generic)
                if inner and kind.name in ("ClassVar", "Final", "Optional"):
                    return self._typed(inner[0], resolve)
                name = kind.name.lower()  # `typing.List` is `list`.
                is_tuple = name == "tuple" and len(inner) == 2 and head(inner[1]) == "..."
                if inner and (is_tuple or name in _SEQUENCES):
                    return Items(self._typed(inner[0], resolve))
            case [only] if isinstance(cls := resolve(only), Class):
                return Instance(cls.definition)
        return None
