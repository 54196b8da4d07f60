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
    ANNOTATION = "is in an annotation that is never evaluated"
    SCRIPT = "runs only when the module is a script"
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
    is_unpacked: bool = False
    """Whether it is one element only, where a loop takes each in turn."""


@frozen
class Annotated:
    """A value of this type."""

    annotation: ast.expr
    scope: "Scope"
    value: "Assigned | Argument | None" = None


@frozen
class Argument:
    """What a function is passed for a parameter. `position` counts `self`."""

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
    attached: set[str] = field(factory=set)
    """Of a class: those of its names that were assigned after its definition."""
    exits: list["Site"] = field(factory=list)
    """Of a function: each `return`, `raise` and `yield`."""

    @property
    def name(self) -> str:
        """The name of the class or the function."""
        return getattr(self.node, "name", "")

    @property
    def is_class(self) -> bool:
        """Whether it is a class's body."""
        return isinstance(self.node, ast.ClassDef)

    @property
    def is_generator(self) -> bool:
        """Whether it is a function that yields."""
        return any(isinstance(site.node, ast.Yield | ast.YieldFrom) for site in self.exits)

    @property
    def returned(self) -> list[Assigned]:
        """The expressions that a function returns, other than a plain None."""
        if isinstance(self.node, ast.Lambda):
            values: list[ast.expr | None] = [self.node.body]
        else:
            values = [site.node.value for site in self.exits if isinstance(site.node, ast.Return)]
        return [Assigned(value, self) for value in values if value and not is_none(value)]

    @property
    def outside(self) -> "Scope":
        """The scope in which its decorators, bases and annotations are read."""
        return self.parent or self

    @property
    def enclosing_class(self) -> "Scope | None":
        """The class that this scope is, or lies in."""
        return self if self.is_class else self.parent and self.parent.enclosing_class

    def home_of(self, name: str) -> "Scope | None":
        """The scope that binds a name. A class's body is hidden from the scopes within it."""
        found: Scope | None = self
        while found and (name not in found.names or (found.is_class and found is not self)):
            found = found.parent
        return found


@frozen
class Context:
    """The conditions under which a node runs."""

    guard: Guard | None = None
    tests: tuple[Assigned, ...] = ()
    """What holds there, by the enclosing branches and by earlier ones that return."""
    narrowed: Mapping[str, Annotated] = field(factory=dict)
    """The dotted names whose class `isinstance` or `match` has established."""
    expects_import_error: bool = False
    """Whether an enclosing `try` handles a failed import, if only to raise something else."""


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


@frozen
class Store:
    """An assignment to an attribute of a named object. `name` is None if it is computed."""

    owner: str
    name: str | None
    binding: Binding


@define(eq=False)
class Module:
    """The index of one source file."""

    name: str
    file: str
    package: str
    scope: Scope = field(init=False)
    sites: list[Site] = field(factory=list)
    iterated: list[Site] = field(factory=list)
    """The expressions that it loops over, indexes or counts."""
    definitions: dict[ast.AST, Scope] = field(factory=dict)
    imports: list[tuple[str, Site]] = field(factory=list)
    """Every dotted name that it imports and that may be a module."""
    named_imports: dict[ast.AST, str] = field(factory=dict)
    """The calls of `import_module` whose argument is a literal."""
    stars: list[str] = field(factory=list)
    """The modules from which it imports `*`."""
    attribute_names: set[str] = field(factory=set)
    """The names that its classes define, and that it stores on any object."""
    stores: list[Store] = field(factory=list)
    """What it stores on objects other than `self`."""
    mutated_names: set[str | None] = field(factory=set)
    """The last names of the collections that it changes in place."""
    is_dynamic: bool = False
    """Whether it may make names or modules in ways that its source does not show."""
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


def is_none(node: ast.AST) -> bool:
    """Whether this is the literal None."""
    return isinstance(node, ast.Constant) and node.value is None


def dotted_name(node: ast.AST) -> str | None:
    """The text of `a` or of `a.b.c`."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted_name(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def last_name(node: ast.AST) -> str | None:
    """The `c` of `c` or of `a.b.c`."""
    return getattr(node, "id", None) or getattr(node, "attr", None)
