"""One walk over a module's syntax, which builds its symbol table."""

import ast
import contextlib
import importlib.util
from collections.abc import Iterable

from attrs import evolve, frozen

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
    argument_of,
    is_contract,
    last_name,
)

_MISSING_NAME_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError"}
_TYPE_PARAMETERS = {"ParamSpec", "TypeVar", "TypeVarTuple"}  # Python 3.11 has no such nodes.
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def index_module(name: str, file: str, tree: ast.Module, *, is_package: bool) -> Module:
    """Record the module's scopes, bindings, imports and use sites."""
    module = Module(name, file, name if is_package else name.rpartition(".")[0])
    module.scope = Scope(module, tree)
    _Indexer(module).visit_all(tree.body, module.scope, Context())
    return module


@frozen
class _Indexer:
    module: Module

    def visit_all(self, nodes: Iterable[ast.AST], scope: Scope, context: Context) -> None:
        for node in nodes:
            self._visit(node, scope, context)
            if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Continue):
                context = evolve(context, tests=(*context.tests, Assigned(node.test, scope)))

    def _visit(self, node: ast.AST, scope: Scope, context: Context) -> None:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Name(ctx=ast.Load()):
                if self.module.stars:
                    self._site(node, scope, context)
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
                self._site(node, scope, context)
                children = [node.value]
            case ast.Call():
                self._call(node, self._site(node, scope, context))
            case ast.Subscript(slice=ast.Constant(value=str())) | ast.MatchClass():
                self._site(node, scope, context)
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
                binding = value if is_bare else Annotated(node.annotation, scope)
                self._store(node.target, binding, scope, context)
                children = filter(None, [node.annotation, node.value])
            case ast.NamedExpr():
                home = scope
                while isinstance(home.node, _Comprehension):
                    home = home.outside
                self._bind(home, node.target.id, Assigned(node.value, scope))
                children = [node.value]
            case ast.For() | ast.comprehension():
                self._store(node.target, Assigned(node.iter, scope, True), scope, context)
                children = (child for child in children if child is not node.target)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                scope = Scope(self.module, node, scope)
                self.visit_all(node.generators, scope, context)
                for test in (test for each in node.generators for test in each.ifs):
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

    def _branch(self, node: ast.AST, scope: Scope, context: Context) -> None:
        match node:
            case ast.If() if last_name(node.test) == "TYPE_CHECKING":
                self.visit_all(node.body, scope, evolve(context, guard=Guard.TYPING))
                self.visit_all(node.orelse, scope, context)
            case ast.If() | ast.IfExp():
                self._visit(node.test, scope, context)
                then = _assuming(node.test, scope, context)
                otherwise = evolve(context, tests=then.tests)
                for part, inner in (node.body, then), (node.orelse, otherwise):
                    self.visit_all(part if isinstance(part, list) else [part], scope, inner)
            case ast.BoolOp():
                for value in node.values:
                    self._visit(value, scope, context)
                    then = _assuming(value, scope, context)
                    is_and = isinstance(node.op, ast.And)
                    context = then if is_and else evolve(context, tests=then.tests)
            case ast.Match():
                self._visit(node.subject, scope, context)
                for case in node.cases:
                    inner = evolve(context, tests=(*context.tests, Assigned(node.subject, scope)))
                    if isinstance(case.pattern, ast.MatchClass):
                        inner = _narrowed(node.subject, case.pattern.cls, scope, inner)
                    self._visit(case, scope, inner)
            case ast.Try() if any(map(_is_fallback, node.handlers)):
                self._try_block(node.body, node.orelse, scope, context)
                self.visit_all([*node.handlers, *node.finalbody], scope, context)
            case ast.With() if any(map(_suppresses, node.items)):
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
                typed = arg.annotation and Annotated(arg.annotation, scope)
                self._bind(inner, arg.arg, typed or Argument(inner, arg.arg, position))
            for arg in filter(None, (args.vararg, args.kwarg)):
                self._bind(inner, arg.arg, None)
        heading = [child for child in ast.iter_child_nodes(node) if child not in body]
        self.visit_all(heading, scope, context)
        self.visit_all(body, inner, evolve(context, narrowed={}) if context.narrowed else context)


def _unpack(targets: list[ast.expr], binding: Binding) -> list[Binding]:
    """What each target gets when a value is unpacked."""
    count = len(targets)
    match binding:
        case Assigned(ast.Call(ast.Name("enumerate"), [iterable, *_]), scope, True) if count == 2:
            return [None, Assigned(iterable, scope, True)]
        case Assigned(ast.Call(ast.Name("zip"), iterables), scope, True) if count == len(iterables):
            return [Assigned(iterable, scope, True) for iterable in iterables]
    if not isinstance(binding, Assigned) or binding.is_element:
        return [None] * count
    parts = binding.value.elts if isinstance(binding.value, ast.Tuple) else []
    if len(parts) == count and not any(isinstance(p, ast.Starred) for p in parts + targets):
        return [Assigned(part, binding.scope) for part in parts]
    return [None if parts else evolve(binding, is_element=True)] * count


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
    if not isinstance(subject, ast.Name):
        return context
    return evolve(context, narrowed={**context.narrowed, subject.id: Annotated(cls, scope)})


def _mentions_missing_name_error(node: ast.AST) -> bool:
    return any(last_name(part) in _MISSING_NAME_ERRORS for part in ast.walk(node))


def _is_fallback(handler: ast.ExceptHandler) -> bool:
    """Whether the handler carries on without a name that turned out to be missing."""
    catches = handler.type is not None and _mentions_missing_name_error(handler.type)
    return catches and not isinstance(handler.body[-1], ast.Raise)


def _suppresses(item: ast.withitem) -> bool:
    call = item.context_expr
    is_suppress = isinstance(call, ast.Call) and last_name(call.func) == "suppress"
    return is_suppress and _mentions_missing_name_error(call)
