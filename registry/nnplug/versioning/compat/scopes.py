"""What a module's syntax is sorted into: scopes, what each name is bound to, and sites of use.

Order of execution is ignored. A name means something only if all its bindings agree.
"""

import ast
import enum
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from attrs import define, field, frozen

if TYPE_CHECKING:
    from nnplug.versioning.compat.modules import Module

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef


class Guard(enum.Enum):
    """Why code may never run."""

    TYPING = "stands under TYPE_CHECKING"
    PROBE = "stands behind a test of what the host has"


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
"""A scope stands for its class or function, and None for what cannot be followed."""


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
    """What the code around a piece of syntax says about it."""

    guard: Guard | None = None
    tests: tuple[Assigned, ...] = ()
    """The conditions that decide whether it runs."""
    narrowed: Mapping[str, Annotated] = field(factory=dict)
    """The names whose class has been tested."""


@frozen
class Site:
    """A piece of syntax that may touch the API."""

    node: ast.expr | ast.stmt | ast.pattern
    scope: Scope
    context: Context

    @property
    def call(self) -> ast.Call:
        """The node, of a site that is known to be a call."""
        assert isinstance(self.node, ast.Call)
        return self.node


def last_name(node: ast.AST) -> str | None:
    """The `c` of `c` or of `a.b.c`."""
    return getattr(node, "id", None) or getattr(node, "attr", None)
