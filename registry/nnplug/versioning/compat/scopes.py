"""A module's symbol table: its scopes, what each name is bound to, and where names are used.

The analysis is flow-insensitive: a name has a known value only if all its bindings agree.
"""

import ast
import enum
from collections.abc import Mapping
from typing import TypeAlias

from attrs import define, field, frozen

CONTRACT = "nnplug_spec"
HOST = "nnplug"

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef


class Guard(enum.Enum):
    """Why code may never run."""

    TYPING = "is under TYPE_CHECKING"
    PROBE = "is guarded by a test of the host's version or features"


@frozen
class Imported:
    """A module, or a name in one."""

    module: str
    name: str | None = None


@frozen
class Assigned:
    """An expression's value, or one of its elements."""

    value: ast.expr
    scope: "Scope"
    is_element: bool = False


@frozen
class Annotated:
    """A value of this type."""

    annotation: ast.expr
    scope: "Scope"


@frozen
class Argument:
    """A parameter with no annotation. `position` counts `self`."""

    function: "Scope"
    name: str
    position: int | None


Binding: TypeAlias = "Imported | Assigned | Annotated | Argument | Scope | None"
"""A `Scope` is a class or function definition. None is a value that cannot be inferred."""


@define(eq=False)
class Scope:
    """A module, a class, a function or a comprehension."""

    module: "Module"
    node: ast.AST
    parent: "Scope | None" = None
    names: dict[str, list[Binding]] = field(factory=dict)
    attributes: dict[str, list[Binding]] = field(factory=dict)
    """Of a class: what its methods store on `self`."""

    @property
    def name(self) -> str:
        """The name of the class or the function."""
        return getattr(self.node, "name", "")

    @property
    def is_class(self) -> bool:
        """Whether it is a class's body."""
        return isinstance(self.node, ast.ClassDef)

    @property
    def outside(self) -> "Scope":
        """The scope in which its decorators, bases and annotations are read."""
        return self.parent or self

    @property
    def enclosing_class(self) -> "Scope | None":
        """The class that this scope is, or lies in."""
        return self if self.is_class else self.parent and self.parent.enclosing_class


@frozen
class Context:
    """The conditions under which a node runs."""

    guard: Guard | None = None
    tests: tuple[Assigned, ...] = ()
    """The tests of the enclosing branches, and of earlier ones that return."""
    narrowed: Mapping[str, Annotated] = field(factory=dict)
    """The names whose class `isinstance` or `match` has established."""


@frozen
class Site:
    """A node that may use the API, and so is checked."""

    node: ast.expr | ast.stmt | ast.pattern
    scope: Scope
    context: Context

    @property
    def call(self) -> ast.Call:
        """The node, of a site that is known to be a call."""
        assert isinstance(self.node, ast.Call)
        return self.node


@define(eq=False)
class Module:
    """The index of one source file."""

    name: str
    file: str
    package: str
    scope: Scope = field(init=False)
    sites: list[Site] = field(factory=list)
    definitions: dict[ast.AST, Scope] = field(factory=dict)
    imports: list[tuple[str, Site]] = field(factory=list)
    """Every dotted name that it imports and that may be a module."""
    named_imports: dict[ast.AST, str] = field(factory=dict)
    """The calls of `import_module` whose argument is a literal."""
    stars: list[str] = field(factory=list)
    """The modules from which it imports `*`."""
    attribute_names: set[str] = field(factory=set)
    """The names that its classes define, and that it stores on any object."""
    read_names: set[str] = field(factory=set)
    hasattr_names: set[str] = field(factory=set)
    tentative: set[str] = field(factory=set)
    """The names that it binds in a `try` block that imports from the contract."""
    narrowed: dict[ast.AST, Annotated] = field(factory=dict)

    def imported_from(self, node: ast.ImportFrom) -> str:
        """The absolute name of the module that an import takes names from."""
        package = self.package.split(".")
        parents = package[: len(package) - node.level + 1] if node.level else []
        return ".".join(filter(None, [*parents, node.module]))


def is_contract(module: str) -> bool:
    """Whether this is the contract's package, or a name beneath it."""
    return module.partition(".")[0] == CONTRACT


def argument_of(call: ast.Call, position: int | None, name: str) -> ast.expr | None:
    """The expression that a call passes for one parameter, by keyword or by position."""
    by_keyword = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return next(by_keyword, dict[int | None, ast.expr](enumerate(call.args)).get(position))


def last_name(node: ast.AST) -> str | None:
    """The `c` of `c` or of `a.b.c`."""
    return getattr(node, "id", None) or getattr(node, "attr", None)
