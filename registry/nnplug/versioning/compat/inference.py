"""Type inference for a plugin's expressions, under one version of the contract.

None means unknown, and nothing is ever reported about an unknown.

astroid is not used because most types here come from annotations and from what the host passes,
and it reads neither. Teaching it those takes more code than it replaces, and it is much slower.
docs/design.md has the figures.
"""

import ast
import builtins
import functools
import importlib.util
from collections.abc import Callable, Iterable, Sequence

from nnplug.versioning.annotations import arguments, head, options, parse_type
from nnplug.versioning.compat.program import Program
from nnplug.versioning.compat.scopes import (
    HOST,
    Annotated,
    Argument,
    Assigned,
    Binding,
    Function,
    Imported,
    Module,
    Scope,
    Site,
    argument_of,
    dotted_name,
    is_contract,
)
from nnplug.versioning.compat.values import (
    ApiSymbol,
    Class,
    Collection,
    External,
    Instance,
    ModuleRef,
    Mro,
    Returning,
    Table,
    Value,
)
from nnplug.versioning.snapshot import Kind, Role, Snapshot, Symbol

KERNEL_KEYWORDS = {"info": "WorkloadInfo", "setup": "BackendSetup", "out": "Any"}
"""The keyword-only parameters that a short-form function may have, with their types."""

IMPLEMENTS = ApiSymbol("ArrayBackend.implements")

_SEQUENCES = {"collection", "frozenset", "iterable", "iterator", "list", "sequence", "set"}
_MAPPINGS = {"dict", "mapping"}
_COPIES = {"frozenset", "iter", "list", "reversed", "set", "sorted", "tuple"}
_PICKS = {"max", "min", "next"}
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
        self.used: set[str] = set()
        """The symbols of the contract that the checkers have seen the plugin use."""
        self._values: dict[object, Value] = {}
        self._mros: dict[Scope, Mro] = {}

    def value(self, node: ast.expr, scope: Scope) -> Value:
        """What the expression evaluates to."""
        return self._cached(node, lambda: self._evaluate(node, scope))

    def in_module(self, module: str, name: str) -> Value:
        """What a module holds under this name."""
        return self._cached((module, name), lambda: self._global(module, name))

    def attribute(self, owner: Value, name: str) -> Value:
        """What `owner.name` evaluates to."""
        match owner:
            case ModuleRef():
                return self.in_module(owner.module, name)
            case External():
                return External(f"{owner.path}.{name}")
            case Table() if name in ("get", "values"):
                return Returning(owner.item if name == "get" else Collection(owner.item))
            case Class() | Instance():
                mro = self.mro_of(owner)
                for cls in mro.own:
                    if bindings := cls.names.get(name, []) + cls.attributes.get(name, []):
                        return self._own_member(bindings)
                if not mro.incomplete and (path := self.inherited(mro, name)):
                    return self._of_symbol(path, is_bound=isinstance(owner, Instance))
        return None

    def mro_of(self, owner: Class | Instance) -> Mro:
        """The classes in which the owner's members are looked up."""
        if isinstance(owner.definition, str):
            return Mro(contract=(owner.definition,))
        mro = self.mro(owner.definition)
        if isinstance(owner, Instance) and owner.is_super:
            return Mro(mro.own[1:], mro.contract, mro.incomplete)
        return mro

    def mro(self, cls: Scope) -> Mro:
        """The method resolution order of one of the plugin's classes."""
        if cls not in self._mros:
            self._mros[cls] = Mro(incomplete=True)  # In case it derives from itself.
            own, contract, incomplete = [cls], list[str](), "__getattr__" in cls.names
            shadowed: list[Scope] = []
            for node in getattr(cls.node, "bases", ()):
                unsubscripted = node.value if isinstance(node, ast.Subscript) else node
                base = self.value(unsubscripted, cls.outside)
                if isinstance(base, Class):
                    above = self.mro_of(base)
                    is_shadowed = contract and not above.contract
                    shadowed += (
                        [c for c in above.own if c not in own] if is_shadowed else above.shadowed
                    )
                    own += above.own
                    contract += above.contract
                    incomplete |= above.incomplete
                else:
                    incomplete |= not (isinstance(base, External) and base.name in _EMPTY_BASES)
            # A class comes before its own bases, as in Python's order of resolution.
            contract.sort(key=lambda name: -len(self.snapshot.symbols[name].bases))
            self._mros[cls] = Mro(
                tuple(dict.fromkeys(own)), tuple(contract), incomplete, tuple(shadowed)
            )
        return self._mros[cls]

    def is_concrete(self, cls: Scope) -> bool:
        """A class that is only a base, or is abstract, need not implement every method."""
        calls = self.program.calls.get(cls.name, ())
        if any(self.value(site.call.func, site.scope) == Class(cls) for site in calls):
            return True
        members = [b for bindings in cls.names.values() for b in bindings if isinstance(b, Scope)]
        is_abstract = any(self.is_decorated(each, "abstractmethod") for each in members)
        return not is_abstract and cls not in self._bases

    @functools.cached_property
    def _bases(self) -> set[Scope]:
        return {base for cls in self.program.classes for base in self.mro(cls).own[1:]}

    def inherited(self, mro: Mro, name: str) -> str | None:
        """The path of the contract's member that this class gets, or overrides."""
        paths = (f"{base}.{name}" for base in mro.contract)
        return next((path for path in paths if path in self.snapshot.symbols), None)

    def decorators(self, definition: Scope) -> list[Value]:
        """The decorators of a class or function. For `@f(...)`, that is `f`."""
        return [
            self.value(node.func if isinstance(node, ast.Call) else node, definition.outside)
            for node in getattr(definition.node, "decorator_list", ())
        ]

    def is_decorated(self, definition: Scope, *names: str) -> bool:
        """Whether it has one of these decorators from the standard library."""
        return any(isinstance(d, External) and d.name in names for d in self.decorators(definition))

    def implemented_layers(self, function: Scope) -> list[str | None]:
        """The layer of each of the function's `implements` decorators."""
        nodes = getattr(function.node, "decorator_list", ())
        return [
            self.ruled_layer(node, function.outside)
            for node, called in zip(nodes, self.decorators(function), strict=True)
            if isinstance(node, ast.Call) and called == IMPLEMENTS
        ]

    def ruled_layer(self, rule: ast.Call, scope: Scope) -> str | None:
        """The layer class that a call of `Supports` or `implements` names."""
        layer = argument_of(rule, 0, "layer")
        return self.api_class(layer, scope) if layer else None

    def api_class(self, node: ast.expr, scope: Scope) -> str | None:
        """The name of the contract's class that the expression evaluates to, if it is one."""
        match self.value(node, scope):
            case Class(definition=str(name)):
                return name
        return None

    def of_type(self, written: str) -> Value:
        """A value of a type, given as the snapshot's text."""
        return self._typed(parse_type(written), self._in_contract)

    def member_path(self, node: ast.expr, scope: Scope) -> str | None:
        """The path of the contract's member that `x.name` reads from an object, if it does."""
        if isinstance(node, ast.Attribute) and isinstance(
            owner := self.value(node.value, scope), Instance
        ):
            mro = self.mro_of(owner)
            if not (mro.incomplete or mro.defines(node.attr)):
                return self.inherited(mro, node.attr)
        return None

    def derives(self, mro: Mro, base: str) -> bool:
        """Whether a class is, or derives from, this class of the contract."""
        return any(base in (name, *self.snapshot.symbols[name].bases) for name in mro.contract)

    def function_of(self, bindings: Sequence[Binding]) -> Scope | None:
        """The function that a class's member is, whether it is defined there or assigned."""
        match bindings:
            case [Scope() as defined] if not defined.is_class:
                return defined
            case [Assigned(value, scope, False)] if isinstance(
                assigned := self.value(value, scope), Scope
            ):
                is_bound = assigned.outside.is_class and isinstance(value, ast.Attribute)
                return None if is_bound else assigned
        return None

    def _cached(self, key: object, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = None  # A circular definition stays unknown.
            self._values[key] = compute()
        return self._values[key]

    def _evaluate(self, node: ast.expr, scope: Scope) -> Value:
        if tested := scope.module.narrowed.get(node):
            root = (dotted_name(node) or "").partition(".")[0]
            home = scope.home_of(root)
            return self._of_binding(tested) if home and len(home.names[root]) == 1 else None
        match node:
            case ast.Name(id=name):
                if home := scope.home_of(name):
                    return self._cached((home, name), lambda: self._common_value(home.names[name]))
                builtin = External(name) if hasattr(builtins, name) else None
                return self._from_star_imports(scope.module, name) or builtin
            case ast.Attribute():
                return self.attribute(self.value(node.value, scope), node.attr)
            case ast.Subscript() if isinstance(
                whole := self.value(node.value, scope), Collection | Table
            ):
                return whole if isinstance(node.slice, ast.Slice) else whole.item
            case ast.Call() if module := scope.module.named_imports.get(node):
                return self._of_binding(Imported(module))
            case ast.BinOp(op=ast.Add()) if isinstance(
                left := self.value(node.left, scope), Collection
            ):
                return left if left == self.value(node.right, scope) else None
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                return Collection(self.value(node.elt, scope.module.definitions[node]))
            case ast.DictComp():
                return Table(self.value(node.value, scope.module.definitions[node]))
            case ast.Tuple() | ast.List():
                item = _agreed(
                    self._item(self.value(part.value, scope))
                    if isinstance(part, ast.Starred)
                    else self.value(part, scope)
                    for part in node.elts
                )
                # A list may gain items of other classes, which is unlikely only of plain values.
                is_plain = isinstance(item, Instance) and self._role(item) is Role.VALUE
                return Collection(item) if is_plain or isinstance(node, ast.Tuple) else None
            case ast.IfExp():
                return _agreed(self.value(part, scope) for part in (node.body, node.orelse))
            case ast.NamedExpr():
                return self.value(node.value, scope)
            case ast.Lambda():
                return scope.module.definitions.get(node)
            case ast.Call():
                return self._of_call(node, scope)
        return None

    def _of_call(self, call: ast.Call, scope: Scope) -> Value:
        match self.value(call.func, scope):
            case Class(definition=definition):
                return Instance(definition)
            case ApiSymbol(path=path) if self.snapshot.symbols[path].parameters is not None:
                return self._typed_by(self.snapshot.symbols[path], path)
            case External(path="super") if (cls := scope.enclosing_class) and not call.args:
                return Instance(cls, is_super=True)
            case External(path=path) if path in _COPIES and call.args:
                item = self._item(self.value(call.args[0], scope))
                return item and Collection(item)
            case External(path=path) if path in _PICKS and len(call.args) == 1:
                return self._item(self.value(call.args[0], scope))
            case External(path="filter") if len(call.args) == 2:
                return Collection(self._item(self.value(call.args[1], scope)))
            case External(path="itertools.chain"):
                return Collection(_agreed(self._item(self.value(a, scope)) for a in call.args))
            case Returning(result=result) if len(call.args) < 2:
                return result
            case External(name="HookimplMarker") if "hookimpl" in self.snapshot.symbols:
                project = argument_of(call, 0, "project_name")
                is_other = isinstance(project, ast.Constant) and project.value != HOST
                return None if is_other else ApiSymbol("hookimpl")
            case Scope(node=ast.FunctionDef(decorator_list=[], returns=ast.expr() as kind)) as made:
                return self._annotated(kind, made.outside)
            case Scope(node=ast.FunctionDef(decorator_list=[])) as made:
                overriders = [cls for cls in self.program.classes if made.name in cls.names]
                if not (made.is_generator or (made.outside.is_class and len(overriders) > 1)):
                    return _agreed(map(self._of_binding, made.returned))
        return None

    def _global(self, module: str, name: str) -> Value:
        path = f"{module}.{name}"
        if is_contract(module):
            if name in self.snapshot.members(""):
                return self._of_symbol(name)
            return ModuleRef(path) if is_contract_module(path) else None
        if not self.program.owns(module):
            return External(path)
        parsed = self.program.modules.get(module)
        found = parsed and (
            self._common_value(parsed.scope.names.get(name, []))
            or self._from_star_imports(parsed, name)
        )
        return found or (ModuleRef(path) if self.program.owns(path) else None)

    def _from_star_imports(self, module: Module, name: str) -> Value:
        visible = (star for star in module.stars if is_contract(star) or self.program.owns(star))
        return next(filter(None, (self.in_module(star, name) for star in visible)), None)

    def _common_value(self, bindings: Iterable[Binding]) -> Value:
        return _agreed(map(self._of_binding, bindings))

    def _of_binding(self, binding: Binding) -> Value:
        match binding:
            case Imported(module=module, name=None):
                is_known = is_contract(module) or self.program.owns(module)
                return ModuleRef(module) if is_known else External(module)
            case Imported(name=str(name)):
                return self.in_module(binding.module, name)
            case Assigned(is_element=False):
                return self.value(binding.value, binding.scope)
            case Assigned():
                return self._item(self.value(binding.value, binding.scope))
            case Annotated():
                return self._annotated(binding.annotation, binding.scope)
            case Argument():
                return self._parameter(binding)
            case Scope():
                return Class(binding) if binding.is_class else binding
        return None

    def _parameter(self, argument: Argument) -> Value:
        """Infer a parameter that has no annotation from what its callers pass."""
        function, position = argument.function, argument.position
        if layers := self.implemented_layers(function):
            # A function with one parameter has left out the layer, which is reported separately.
            if position == 0 and len(layers) == 1 and layers[0] and _arity(function) != 1:
                return Instance(layers[0])
            written = KERNEL_KEYWORDS.get(argument.name) if position is None else None
            return self.of_type(written) if written else None
        if (hook := self.snapshot.hooks.get(function.name)) and self.decorators(function):
            for parameter in (p for p in hook.parameters or () if p.name == argument.name):
                return self.of_type(parameter.type)
        if function.outside.is_class and function.name:
            return self._method_parameter(argument)
        if position == 0 and self._is_predicate(function):
            return self.of_type("Node")
        if position == 0 and (items := self._applied_to.get(function.node)):
            return self._item(self._of_binding(items))
        return self._passed(argument, function.name, function)

    def _method_parameter(self, argument: Argument) -> Value:
        method = argument.function
        cls, is_constructor = method.outside, method.name == "__init__"
        if method.name == "__new__" or self.is_decorated(method, "staticmethod", "classmethod"):
            return None
        if argument.position == 0:
            return Instance(cls)
        path = self.inherited(self.mro(cls), method.name)
        if path and (symbol := self.snapshot.symbols[path]).overridable:
            given = symbol.parameters or ()
            types = {parameter.name: parameter.type for parameter in given}
            by_position = [parameter.name for parameter in given if parameter.takes_position]
            name = argument.name
            if not is_constructor and _arity(method) > len(by_position):
                name = dict(enumerate(by_position, 1)).get(argument.position or 0, name)
            return self.of_type(types[name]) if name in types else None
        if is_constructor and cls.name not in self.program.calls:
            return self._passed_to_workloads(argument)
        if is_constructor:
            return self._passed(argument, cls.name, Class(cls))
        return self._passed(argument, method.name, method)

    def _is_predicate(self, function: Scope) -> bool:
        """Whether the function is the `when` of some rule."""
        return any(
            self.value(given, site.scope) is function
            and self.value(site.call.func, site.scope) in (Class("Supports"), IMPLEMENTS)
            for site, given in self._when_arguments
        )

    @functools.cached_property
    def _applied_to(self) -> dict[ast.AST | None, Assigned]:
        """For each function that is given to `map`, `sorted` or the like, the items it gets."""
        found: dict[ast.AST | None, Assigned] = {}
        for name in ("filter", "map", "max", "min", "sorted"):
            for site in self.program.calls.get(name, ()):
                match site.call:
                    case ast.Call(ast.Name("filter" | "map"), [function, items]) | ast.Call(
                        ast.Name(), [items], [ast.keyword("key", function), *_]
                    ):
                        found[function] = Assigned(items, site.scope)
        return found

    @functools.cached_property
    def _when_arguments(self) -> list[tuple[Site, ast.expr]]:
        sites = (site for named in self.program.calls.values() for site in named)
        return [(site, k.value) for site in sites for k in site.call.keywords if k.arg == "when"]

    def _passed(self, argument: Argument, name: str, callee: Value) -> Value:
        """What the plugin's own calls pass, if every call that may reach the function agrees."""
        function, position = argument.function, argument.position
        if not name or self.decorators(function):
            return None
        values: set[Value] = set()
        for site in self.program.calls.get(name, ()):
            call, scope = site.call, site.scope
            called = self.value(call.func, scope)
            if called is None or any(isinstance(each, ast.Starred) for each in call.args):
                return None
            if called != callee:
                continue
            is_unbound = (
                called is function
                and isinstance(call.func, ast.Attribute)
                and isinstance(self.value(call.func.value, scope), Class)
            )
            implicit_self = function.outside.is_class and not is_unbound
            given = argument_of(call, position and position - implicit_self, argument.name)
            values.add(self.value(given, scope) if given else None)
        return _agreed(values)

    def _passed_to_workloads(self, argument: Argument) -> Value:
        """What `create_workload` passes, under the same name, to classes that it looks up."""
        if not argument.position or not self.derives(
            self.mro(argument.function.outside), "IWorkload"
        ):
            return None
        makers = (
            self.function_of(c.names.get("create_workload", ())) for c in self.program.classes
        )
        passed = [
            (argument_of(made.value, argument.position - 1, argument.name), made.scope)
            for maker in filter(None, makers)
            for made in maker.returned
            if isinstance(made.value, ast.Call)
        ]
        return _agreed(
            self.value(given, scope) if given and dotted_name(given) == argument.name else None
            for given, scope in passed
        )

    def _role(self, value: Class | Instance) -> Role | None:
        return self.snapshot.role(value.definition) if isinstance(value.definition, str) else None

    def _item(self, iterable: Value) -> Value:
        match iterable:
            case Collection():
                return iterable.item
            case Class(definition=str(name)) if self.snapshot.role(name) is Role.ENUM:
                return Instance(name)
        return None

    def _own_member(self, bindings: list[Binding]) -> Value:
        member = self._common_value(bindings)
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
            return ApiSymbol(path, is_bound or symbol.kind is not Kind.METHOD)
        if symbol.kind is Kind.CONSTANT:
            return self._typed_by(symbol, path) or ApiSymbol(path)
        return self._typed_by(symbol, path) if is_bound else None

    def _in_contract(self, node: ast.expr) -> Value:
        name = head(node)
        return Class(name) if self.snapshot.role(name) else External(name)

    def _typed_by(self, symbol: Symbol, path: str) -> Value:
        written = path.partition(".")[0] if symbol.type == "Self" else symbol.type
        return self.of_type(written or "Any")

    def _annotated(self, annotation: ast.expr, scope: Scope) -> Value:
        return self._typed(annotation, lambda node: self.value(node, scope))

    def _typed(self, annotation: ast.expr, resolve: Callable[[ast.expr], Value]) -> Value:
        """A value of this type. `X | None` counts as `X`."""
        match [option for option in options(annotation) if getattr(option, "value", 0) is not None]:
            case [ast.Constant(value=str(text))]:
                return self._typed(parse_type(text), resolve)
            case [ast.Subscript(outer) as generic] if isinstance(kind := resolve(outer), External):
                inner = arguments(generic)
                if inner and kind.name in ("ClassVar", "Final", "Optional"):
                    return self._typed(inner[0], resolve)
                name = kind.name.lower()  # `typing.List` is `list`.
                is_tuple = name == "tuple" and len(inner) == 2 and head(inner[1]) == "..."
                if inner and (is_tuple or name in _SEQUENCES):
                    return Collection(self._typed(inner[0], resolve))
                if len(inner) == 2 and name in (*_MAPPINGS, "callable"):
                    last = self._typed(inner[1], resolve)
                    return Returning(last) if name == "callable" else Table(last)
            case [only] if isinstance(cls := resolve(only), Class):
                return Instance(cls.definition)
        return None


def _agreed(values: Iterable[Value]) -> Value:
    """The value that all of these are."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _arity(function: Scope) -> int:
    """How many arguments it takes by position. `*args` counts as two, meaning several."""
    assert isinstance(function.node, Function | ast.Lambda)
    args = function.node.args
    return len(args.posonlyargs + args.args) + 2 * bool(args.vararg)
