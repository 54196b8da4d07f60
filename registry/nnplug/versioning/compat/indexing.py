"""One walk over a module's syntax, which builds its symbol table."""

import ast
import builtins
import contextlib
import importlib.util
from collections.abc import Iterable

from attrs import evolve, field, frozen

from nnplug.versioning.compat.scopes import (
    Annotated,
    Argument,
    Assigned,
    Binding,
    Context,
    Function,
    Guard,
    Imported,
    Module,
    Scope,
    Site,
    Store,
    argument_of,
    dotted_name,
    is_contract,
    last_name,
)

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_ANY_ERROR = {"BaseException", "Exception"}
# What a host raises for a name, a keyword or a rule that it is too old to know.
_PROBE_ERRORS = {*_IMPORT_ERRORS, "AttributeError", "DeclarationError", "NameError", "TypeError"}
_COLLECTION_READERS = {"enumerate", "len", "list", "reversed", "sorted", "tuple", "zip"}
_MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "update"}
_NAMESPACE_WRITERS = {"__path__", "exec", "globals", "locals"}
_TYPE_PARAMETERS = {"ParamSpec", "TypeVar", "TypeVarTuple"}  # Python 3.11 has no such nodes.
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def index_module(name: str, file: str, tree: ast.Module, *, is_package: bool) -> Module:
    """Record the module's scopes, bindings, imports and use sites."""
    module = Module(name, file, name if is_package else name.rpartition(".")[0])
    module.scope = Scope(module, tree)
    postpones = any(
        isinstance(node, ast.ImportFrom)
        and node.module == "__future__"
        and any(alias.name == "annotations" for alias in node.names)
        for node in tree.body
    )
    indexer = _Indexer(module, postpones)
    indexer.visit_all(tree.body, module.scope, Context())
    for node, scope, context in indexer.loads:
        if not (scope.home_of(node.id) or hasattr(builtins, node.id)):
            module.sites.append(Site(node, scope, context))
    module.is_dynamic |= "__getattr__" in module.scope.names or "__path__" in module.scope.names
    return module


@frozen
class _Indexer:
    module: Module
    postpones_annotations: bool
    loads: list[tuple[ast.Name, Scope, Context]] = field(factory=list)

    def visit_all(self, nodes: Iterable[ast.AST], scope: Scope, context: Context) -> None:
        for node in nodes:
            self._visit(node, scope, context)
            if isinstance(node, ast.If | ast.Assert):
                context = _after(node, scope, context)

    def _visit(self, node: ast.AST, scope: Scope, context: Context) -> None:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Name(ctx=ast.Load()):
                self.loads.append((node, scope, context))
                self.module.is_dynamic |= node.id in _NAMESPACE_WRITERS
                if node.id in context.narrowed:
                    self.module.narrowed[node] = context.narrowed[node.id]
                return
            case ast.Constant() | ast.expr_context():
                return
            case ast.Name() | ast.Attribute(ctx=ast.Store()):
                self._store(node, None, scope, context)
                return
            case ast.Attribute():
                self.module.read_names.add(node.attr)
                self.module.is_dynamic |= node.attr in ("modules", "meta_path", "path") and (
                    last_name(node.value) == "sys"
                )
                if context.narrowed and (tested := context.narrowed.get(dotted_name(node) or "")):
                    self.module.narrowed[node] = tested
                self._site(node, scope, context)
                children = [node.value]
            case ast.Call():
                self._call(node, self._site(node, scope, context))
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                self.module.mutated_names.add(last_name(node.value))
            case ast.Return() | ast.Raise() | ast.Yield() | ast.YieldFrom():
                scope.exits.append(Site(node, scope, context))
            case ast.arg():
                self._annotation(node.annotation, scope, context)
                return
            case ast.Subscript(slice=ast.Constant(value=str())) | ast.MatchClass():
                self._site(node, scope, context)
            case ast.Subscript(slice=ast.Constant()):
                self.module.iterated.append(Site(node.value, scope, context))
            case ast.Import() | ast.ImportFrom():
                self._import(node, self._site(node, scope, context))
                return
            case ast.Assign():
                for target in node.targets:
                    self._store(target, Assigned(node.value, scope), scope, context)
                children = [node.value]
            case ast.AnnAssign():
                is_bare = last_name(node.annotation) in ("Final", "TypeAlias")
                value = Assigned(node.value, scope) if node.value else None
                binding = value if is_bare else Annotated(node.annotation, scope, value)
                self._store(node.target, binding, scope, context)
                self._annotation(node.annotation, scope, context)
                children = filter(None, [node.value])
            case ast.NamedExpr():
                home = scope
                while isinstance(home.node, _Comprehension):
                    home = home.outside
                self._bind(home, node.target.id, Assigned(node.value, scope))
                children = [node.value]
            case ast.For():
                self._loop(node, scope, scope, context)
                children = [*node.body, *node.orelse]
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                outer, scope = scope, Scope(self.module, node, scope)
                self.module.definitions[node] = scope
                for each in node.generators:
                    # Only the first iterable is evaluated outside the comprehension.
                    self._loop(each, outer if each is node.generators[0] else scope, scope, context)
                    for test in each.ifs:
                        self._visit(test, scope, context)
                        context = _assuming(test, scope, context)
                children = (child for child in children if isinstance(child, ast.expr))
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                self._define(node, scope, context)
                return
            case ast.If() | ast.IfExp() | ast.BoolOp() | ast.Match() | ast.Try() | ast.With():
                self._branch(node, scope, context)
                return
            case (
                ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
                | ast.MatchMapping(rest=str(name))
                | ast.ExceptHandler(name=str(name))
            ):
                self._bind(scope, name, None)
            case _ if type(node).__name__ in _TYPE_PARAMETERS:
                self._bind(self.module.scope, vars(node)["name"], None)
            case ast.Global() | ast.Nonlocal():
                for name in node.names:
                    self._bind(self.module.scope, name, None)
        self.visit_all(children, scope, context)

    def _site(self, node: ast.expr | ast.stmt | ast.pattern, scope: Scope, at: Context) -> Site:
        self.module.sites.append(site := Site(node, scope, at))
        return site

    def _annotation(self, node: ast.expr | None, scope: Scope, context: Context) -> None:
        if node is None:
            return
        if self.postpones_annotations or isinstance(scope.node, Function):
            context = evolve(context, guard=context.guard or Guard.ANNOTATION)
        self._visit(node, scope, context)

    def _loop(
        self, loop: ast.For | ast.comprehension, source: Scope, scope: Scope, context: Context
    ) -> None:
        self.module.iterated.append(Site(loop.iter, source, context))
        self._visit(loop.iter, source, context)
        self._store(loop.target, Assigned(loop.iter, source, True), scope, context)

    def _branch(self, node: ast.AST, scope: Scope, context: Context) -> None:
        match node:
            case ast.If() if last_name(node.test) == "TYPE_CHECKING":
                self.visit_all(node.body, scope, evolve(context, guard=Guard.TYPING))
                self.visit_all(node.orelse, scope, context)
            case ast.If(
                test=ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])
            ):
                self.visit_all(node.body, scope, evolve(context, guard=Guard.SCRIPT))
                self.visit_all(node.orelse, scope, context)
            case ast.If() | ast.IfExp():
                self._visit(node.test, scope, context)
                then = _assuming(node.test, scope, context)
                otherwise = _denying(node.test, scope, context)
                for part, inner in (node.body, then), (node.orelse, otherwise):
                    self.visit_all(part if isinstance(part, list) else [part], scope, inner)
            case ast.BoolOp():
                for value in node.values:
                    self._visit(value, scope, context)
                    given = _assuming if isinstance(node.op, ast.And) else _denying
                    context = given(value, scope, context)
            case ast.Match():
                self._visit(node.subject, scope, context)
                for case in node.cases:
                    matches = ast.Call(ast.Name("match"), [node.subject], [])  # Never decided.
                    inner = evolve(context, tests=(*context.tests, Assigned(matches, scope)))
                    if isinstance(case.pattern, ast.MatchClass):
                        inner = _narrowed(node.subject, case.pattern.cls, scope, inner)
                    self._visit(case, scope, inner)
            case ast.Try() if any(_is_fallback(handler, node.body) for handler in node.handlers):
                self._try_block(node.body, node.orelse, scope, context)
                self.visit_all(node.handlers, scope, evolve(context, expects_import_error=True))
                self.visit_all(node.finalbody, scope, context)
            case ast.Try() if any(
                _caught(h.type) & (_IMPORT_ERRORS | _ANY_ERROR) for h in node.handlers
            ):
                self.visit_all(node.body, scope, evolve(context, expects_import_error=True))
                self.visit_all([*node.handlers, *node.orelse, *node.finalbody], scope, context)
            case ast.With() if any(_suppresses(item, node.body) for item in node.items):
                self.visit_all(node.items, scope, context)
                self._try_block(node.body, [], scope, context)
            case _:
                self.visit_all(ast.iter_child_nodes(node), scope, context)

    def _try_block(
        self, body: list[ast.stmt], then: list[ast.stmt], scope: Scope, context: Context
    ) -> None:
        """Visit a `try` body that tolerates a missing name, and its `else` block."""
        tried = evolve(context, guard=context.guard or Guard.PROBE)
        before = {name: len(bound) for name, bound in scope.names.items()}
        imports = len(self.module.imports)
        self.visit_all(body, scope, tried)
        imports_contract = any(is_contract(name) for name, _ in self.module.imports[imports:])
        self.visit_all(then, scope, tried if imports_contract else context)
        if imports_contract:
            rebound = (n for n, bound in scope.names.items() if len(bound) != before.get(n))
            self.module.tentative.update(rebound)

    def _call(self, call: ast.Call, site: Site) -> None:
        match last_name(call.func), call.args:
            case "hasattr", [_, ast.Constant(value=str(name))]:
                self.module.hasattr_names.add(name)
            case "setattr", [owner, key, value] if (target := last_name(owner) or "") != "self":
                known = str(key.value) if isinstance(key, ast.Constant) else None
                self.module.stores.append(Store(target, known, Assigned(value, site.scope)))
                self.module.attribute_names.update([known] if known else [])
            case method, _ if method in _MUTATORS and isinstance(call.func, ast.Attribute):
                self.module.mutated_names.add(last_name(call.func.value))
            case reader, [first, *_] if reader in _COLLECTION_READERS and isinstance(
                call.func, ast.Name
            ):
                self.module.iterated.append(Site(first, site.scope, site.context))
            case "vars", []:
                self.module.is_dynamic = True
            case "import_module", [ast.Constant(value=str(name)), *_]:
                anchors = {"__name__": self.module.name, "__package__": self.module.package}
                given = argument_of(call, 1, "package") or ast.Constant("")
                anchor = given.value if isinstance(given, ast.Constant) else None
                with contextlib.suppress(ImportError):
                    package = anchors.get(last_name(given) or "", str(anchor or ""))
                    self.module.named_imports[call] = importlib.util.resolve_name(name, package)
                    self.module.imports.append((self.module.named_imports[call], site))

    def _bind(self, scope: Scope, name: str, binding: Binding) -> None:
        scope.names.setdefault(name, []).append(binding)
        if scope.is_class:
            self.module.attribute_names.add(name)

    def _store(self, target: ast.expr, binding: Binding, scope: Scope, context: Context) -> None:
        if isinstance(target, ast.Name):
            self._bind(scope, target.id, binding)
        elif isinstance(target, ast.Attribute):
            self._site(target, scope, context)
            self.module.attribute_names.add(target.attr)
            if (owner := scope.enclosing_class) and last_name(target.value) == "self":
                owner.attributes.setdefault(target.attr, []).append(binding)
            else:
                store = Store(last_name(target.value) or "", target.attr, binding)
                self.module.stores.append(store)
            self._visit(target.value, scope, context)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, unpacked in zip(target.elts, _unpack(target.elts, binding), strict=True):
                self._store(part, unpacked, scope, context)
        else:
            self._visit(target, scope, context)

    def _import(self, node: ast.Import | ast.ImportFrom, site: Site) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                dotted, top = alias.name, alias.name.partition(".")[0]
                binding = Imported(dotted if alias.asname else top)
                self._bind(site.scope, alias.asname or top, binding)
            elif alias.name == "*":
                dotted = self.module.imported_from(node)
                self.module.stars.append(dotted)
            else:
                binding = Imported(self.module.imported_from(node), alias.name)
                dotted = f"{binding.module}.{alias.name}"
                self._bind(site.scope, alias.asname or alias.name, binding)
            self.module.imports.append((dotted, site))

    def _define(
        self, node: ast.ClassDef | Function | ast.Lambda, scope: Scope, context: Context
    ) -> None:
        inner = self.module.definitions[node] = Scope(self.module, node, scope)
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        if not isinstance(node, ast.Lambda):
            self._bind(scope, node.name, inner)
            self._site(node, scope, context)
        if not isinstance(node, ast.ClassDef):
            args = node.args
            positional = args.posonlyargs + args.args
            for arg in positional + args.kwonlyargs:
                position = positional.index(arg) if arg in positional else None
                passed = Argument(inner, arg.arg, position)
                typed = arg.annotation and Annotated(arg.annotation, scope, passed)
                self._bind(inner, arg.arg, typed or passed)
            for arg in filter(None, (args.vararg, args.kwarg)):
                self._bind(inner, arg.arg, None)
        returns = getattr(node, "returns", None)
        heading = [c for c in ast.iter_child_nodes(node) if c not in body and c is not returns]
        self.visit_all(heading, scope, context)
        self._annotation(returns, scope, context)
        self.visit_all(body, inner, evolve(context, narrowed={}) if context.narrowed else context)


def _unpack(targets: list[ast.expr], binding: Binding) -> list[Binding]:
    """What each target gets when a value is unpacked."""
    count = len(targets)
    match binding:
        case Assigned(ast.Call(ast.Name("enumerate"), [iterable, *_]), scope, True) if count == 2:
            return [None, Assigned(iterable, scope, True)]
        case Assigned(ast.Call(ast.Name("zip"), iterables), scope, True) if count == len(iterables):
            return [Assigned(iterable, scope, True) for iterable in iterables]
        case Assigned(ast.Call(ast.Attribute(table, "items"), []), scope, True) if count == 2:
            values = ast.Call(ast.Attribute(table, "values"), [], [])
            return [
                Assigned(table, scope, True),
                Assigned(ast.copy_location(values, table), scope, True),
            ]
    if not isinstance(binding, Assigned) or binding.is_element:
        return [None] * count
    parts = binding.value.elts if isinstance(binding.value, ast.Tuple) else []
    if len(parts) == count and not any(isinstance(p, ast.Starred) for p in parts + targets):
        return [Assigned(part, binding.scope) for part in parts]
    return [None if parts else evolve(binding, is_element=True, is_unpacked=True)] * count


def _after(node: ast.If | ast.Assert, scope: Scope, context: Context) -> Context:
    """The context of the statements that follow an assertion, or a branch that may leave."""
    match node:
        case ast.Assert(test) | ast.If(
            ast.UnaryOp(ast.Not(), test), [*_, ast.Return() | ast.Continue() | ast.Raise()]
        ):
            context = evolve(context, narrowed=_assuming(test, scope, context).narrowed)
    if isinstance(node, ast.If) and isinstance(
        node.body[-1], ast.Return | ast.Continue | ast.Break
    ):
        context = _denying(node.test, scope, context)
    return context


def _denying(test: ast.expr, scope: Scope, context: Context) -> Context:
    """The context of code that runs only if the test fails."""
    return evolve(context, tests=(*context.tests, Assigned(ast.UnaryOp(ast.Not(), test), scope)))


def _assuming(test: ast.expr, scope: Scope, context: Context) -> Context:
    """The context of code that runs only if the test holds."""
    context = evolve(context, tests=(*context.tests, Assigned(test, scope)))
    is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    for part in getattr(test, "values", ()) if is_and else [test]:
        match part:
            case ast.Call(func=ast.Name(id="isinstance"), args=[subject, cls]):
                context = _narrowed(subject, cls, scope, context)
    return context


def _narrowed(subject: ast.expr, cls: ast.expr, scope: Scope, context: Context) -> Context:
    if not (name := dotted_name(subject)):
        return context
    return evolve(context, narrowed={**context.narrowed, name: Annotated(cls, scope)})


def _caught(errors: ast.AST | None) -> set[str | None]:
    """The names of the exceptions that a handler, or a call of `suppress`, lists."""
    return set(map(last_name, ast.walk(errors))) if errors else {"BaseException"}


def _is_probe(errors: ast.AST | None, body: list[ast.stmt]) -> bool:
    """Whether catching these tries for a feature. Catching everything does so only for imports."""
    imports = any(isinstance(node, ast.Import | ast.ImportFrom) for node in body)
    return bool(_caught(errors) & (_PROBE_ERRORS | _ANY_ERROR if imports else _PROBE_ERRORS))


def _is_fallback(handler: ast.ExceptHandler, body: list[ast.stmt]) -> bool:
    """Whether the handler carries on without something that turned out to be missing."""
    return _is_probe(handler.type, body) and not isinstance(handler.body[-1], ast.Raise)


def _suppresses(item: ast.withitem, body: list[ast.stmt]) -> bool:
    call = item.context_expr
    is_suppress = isinstance(call, ast.Call) and last_name(call.func) == "suppress"
    return is_suppress and _is_probe(call, body)
