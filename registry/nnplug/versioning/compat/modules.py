"""One walk over a module's syntax, which sorts it into scopes and sites."""

import ast
import contextlib
import importlib.util
from collections.abc import Iterable

from attrs import evolve

from nnplug.versioning.compat.scopes import (
    Annotated,
    Argument,
    Assigned,
    Binding,
    Context,
    Function,
    Guard,
    Imported,
    Scope,
    Site,
    last_name,
)

CONTRACT = "nnplug_spec"
HOST = "nnplug"

_PROBING_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError"}
_TYPE_PARAMETERS = {"ParamSpec", "TypeVar", "TypeVarTuple"}  # Python 3.11 has no such nodes.
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def is_contract(module: str) -> bool:
    """Whether this is the contract's package, or a name beneath it."""
    return module.partition(".")[0] == CONTRACT


class Module:
    """A parsed source file."""

    def __init__(self, name: str, file: str, tree: ast.Module, *, is_package: bool) -> None:
        self.name = name
        self.file = file
        self.scope = Scope(self, tree)
        self.sites: list[Site] = []
        self.definitions: dict[ast.AST, Scope] = {}
        self.imports: list[tuple[str, Site]] = []
        """Every dotted name that it imports and that may be a module."""
        self.named_imports: dict[ast.AST, str] = {}
        """The calls of `import_module` that spell out their module."""
        self.stars: list[str] = []
        self.attribute_names: set[str] = set()
        """The names that its classes define, and that it stores on any object."""
        self.read_names: set[str] = set()
        self.probed: set[str] = set()
        """The names that it asks `hasattr` about."""
        self.tentative: set[str] = set()
        """The names that it binds where an import from the contract has been tried."""
        self.narrowed: dict[ast.AST, Annotated] = {}
        self._package = name if is_package else name.rpartition(".")[0]
        self._visit_all(tree.body, self.scope, Context())

    def origin(self, node: ast.ImportFrom) -> str:
        """The absolute name of the module that an import takes names from."""
        package = self._package.split(".")
        parents = package[: len(package) - node.level + 1] if node.level else []
        return ".".join(filter(None, [*parents, node.module]))

    def _visit_all(self, nodes: Iterable[ast.AST], scope: Scope, context: Context) -> None:
        for node in nodes:
            self._visit(node, scope, context)
            if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Continue):
                context = evolve(context, tests=(*context.tests, Assigned(node.test, scope)))

    def _visit(self, node: ast.AST, scope: Scope, context: Context) -> None:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Name(ctx=ast.Load()):
                if self.stars:
                    self.sites.append(Site(node, scope, context))
                if node.id in context.narrowed:
                    self.narrowed[node] = context.narrowed[node.id]
                return
            case ast.Constant() | ast.expr_context():
                return
            case ast.Name() | ast.Attribute(ctx=ast.Store()):
                self._store(node, None, scope, context)
                return
            case ast.Attribute():
                self.read_names.add(node.attr)
                self.sites.append(Site(node, scope, context))
                children = [node.value]
            case ast.Call():
                self.sites.append(Site(node, scope, context))
                self._call(node, self.sites[-1])
            case ast.Subscript(slice=ast.Constant(value=str())) | ast.MatchClass():
                self.sites.append(Site(node, scope, context))
            case ast.Import() | ast.ImportFrom():
                self.sites.append(Site(node, scope, context))
                self._import(node, self.sites[-1])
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
                scope = Scope(self, node, scope)
                self._visit_all(node.generators, scope, context)
                for test in (test for each in node.generators for test in each.ifs):
                    context = _where(test, scope, context)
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
                self._bind(self.scope, vars(node)["name"], None)
            case ast.Global() | ast.Nonlocal():
                for name in node.names:
                    self._bind(self.scope, name, None)
        self._visit_all(children, scope, context)

    def _branch(self, node: ast.AST, scope: Scope, context: Context) -> None:
        match node:
            case ast.If() if last_name(node.test) == "TYPE_CHECKING":
                self._visit_all(node.body, scope, evolve(context, guard=Guard.TYPING))
                self._visit_all(node.orelse, scope, context)
            case ast.If() | ast.IfExp():
                self._visit(node.test, scope, context)
                then = _where(node.test, scope, context)
                for part, inner in (
                    (node.body, then),
                    (node.orelse, evolve(context, tests=then.tests)),
                ):
                    self._visit_all(part if isinstance(part, list) else [part], scope, inner)
            case ast.BoolOp():
                for value in node.values:
                    self._visit(value, scope, context)
                    then = _where(value, scope, context)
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
                self._attempt(node.body, node.orelse, scope, context)
                self._visit_all([*node.handlers, *node.finalbody], scope, context)
            case ast.With() if any(map(_suppresses, node.items)):
                self._visit_all(node.items, scope, context)
                self._attempt(node.body, [], scope, context)
            case _:
                self._visit_all(ast.iter_child_nodes(node), scope, context)

    def _attempt(
        self, body: list[ast.stmt], then: list[ast.stmt], scope: Scope, context: Context
    ) -> None:
        """Visit code that may fail for want of a name, and what runs only if it does not."""
        tried = evolve(context, guard=context.guard or Guard.PROBE)
        before, imports = (
            {name: len(bound) for name, bound in scope.names.items()},
            len(self.imports),
        )
        self._visit_all(body, scope, tried)
        is_about_the_host = any(is_contract(name) for name, _ in self.imports[imports:])
        self._visit_all(then, scope, tried if is_about_the_host else context)
        if is_about_the_host:
            self.tentative |= {n for n, bound in scope.names.items() if len(bound) != before.get(n)}

    def _call(self, call: ast.Call, site: Site) -> None:
        match last_name(call.func), call.args:
            case "hasattr", [_, ast.Constant(value=str(name))]:
                self.probed.add(name)
            case "import_module", [ast.Constant(value=str(name)), *rest]:
                anchors = {"__name__": self.name, "__package__": self._package}
                given = [*rest, *(keyword.value for keyword in call.keywords), ast.Constant("")][0]
                anchor = given.value if isinstance(given, ast.Constant) else None
                with contextlib.suppress(ImportError):
                    package = anchors.get(last_name(given) or "", str(anchor or ""))
                    self.named_imports[call] = importlib.util.resolve_name(name, package)
                    self.imports.append((self.named_imports[call], site))

    def _bind(self, scope: Scope, name: str, binding: Binding) -> None:
        scope.names.setdefault(name, []).append(binding)
        if scope.is_class:
            self.attribute_names.add(name)

    def _store(self, target: ast.expr, binding: Binding, scope: Scope, context: Context) -> None:
        if isinstance(target, ast.Name):
            self._bind(scope, target.id, binding)
        elif isinstance(target, ast.Attribute):
            self.sites.append(Site(target, scope, context))
            self.attribute_names.add(target.attr)
            if (owner := scope.enclosing_class) and last_name(target.value) == "self":
                owner.attributes.setdefault(target.attr, []).append(binding)
            self._visit(target.value, scope, context)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, share in zip(target.elts, _shares(target.elts, binding), strict=True):
                self._store(part, share, scope, context)
        else:
            self._visit(target, scope, context)

    def _import(self, node: ast.Import | ast.ImportFrom, site: Site) -> None:
        scope = site.scope
        for alias in node.names:
            if isinstance(node, ast.Import):
                top = alias.name.partition(".")[0]
                self.imports.append((alias.name, site))
                self._bind(
                    scope, alias.asname or top, Imported(alias.name if alias.asname else top)
                )
            elif alias.name == "*":
                self.imports.append((self.origin(node), site))
                self.stars.append(self.origin(node))
            else:
                self.imports.append((f"{self.origin(node)}.{alias.name}", site))
                name = alias.asname or alias.name
                self._bind(scope, name, Imported(self.origin(node), alias.name))

    def _define(
        self, node: ast.ClassDef | Function | ast.Lambda, scope: Scope, context: Context
    ) -> None:
        inner = self.definitions[node] = Scope(self, node, scope)
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        if not isinstance(node, ast.Lambda):
            self._bind(scope, node.name, inner)
            self.sites.append(Site(node, scope, context))
        if not isinstance(node, ast.ClassDef):
            args = node.args
            positional = args.posonlyargs + args.args
            for arg in positional + args.kwonlyargs:
                plain = Argument(
                    inner, arg.arg, positional.index(arg) if arg in positional else None
                )
                typed = arg.annotation and Annotated(arg.annotation, scope)
                self._bind(inner, arg.arg, typed or plain)
            for arg in filter(None, (args.vararg, args.kwarg)):
                self._bind(inner, arg.arg, None)
        heading = [child for child in ast.iter_child_nodes(node) if child not in body]
        self._visit_all(heading, scope, context)
        self._visit_all(body, inner, evolve(context, narrowed={}) if context.narrowed else context)


def _shares(targets: list[ast.expr], binding: Binding) -> list[Binding]:
    """What each target gets when a value is unpacked."""
    match binding:
        case Assigned(ast.Call(ast.Name("enumerate"), [whole, *_]), scope, True) if (
            len(targets) == 2
        ):
            return [None, Assigned(whole, scope, True)]
        case Assigned(ast.Call(ast.Name("zip"), wholes), scope, True) if len(targets) == len(
            wholes
        ):
            return [Assigned(whole, scope, True) for whole in wholes]
    if not isinstance(binding, Assigned) or binding.is_element:
        return [None] * len(targets)
    parts = binding.value.elts if isinstance(binding.value, ast.Tuple) else []
    if len(parts) == len(targets) and not any(isinstance(p, ast.Starred) for p in parts + targets):
        return [Assigned(part, binding.scope) for part in parts]
    return [None if parts else evolve(binding, is_element=True)] * len(targets)


def _where(test: ast.expr, scope: Scope, context: Context) -> Context:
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


def _names_a_probing_error(node: ast.AST) -> bool:
    return any(last_name(part) in _PROBING_ERRORS for part in ast.walk(node))


def _is_fallback(handler: ast.ExceptHandler) -> bool:
    """Whether the handler carries on without a name that turned out to be missing."""
    is_probing = handler.type is not None and _names_a_probing_error(handler.type)
    return is_probing and not isinstance(handler.body[-1], ast.Raise)


def _suppresses(item: ast.withitem) -> bool:
    call = item.context_expr
    is_suppress = isinstance(call, ast.Call) and last_name(call.func) == "suppress"
    return is_suppress and _names_a_probing_error(call)
