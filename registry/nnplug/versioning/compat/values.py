"""The abstract values that inference gives to expressions. None means unknown."""

from typing import TypeAlias

from attrs import frozen

from nnplug.versioning.compat.scopes import Scope


@frozen
class ModuleRef:
    """A module of the plugin or of the contract."""

    module: str


@frozen
class External:
    """Something built in, or from another library."""

    path: str

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.path.rpartition(".")[2]


@frozen
class Class:
    """A class of the contract, by name, or one of the plugin's."""

    definition: str | Scope


@frozen
class Instance:
    """An object of this class or of a subclass. With `is_super`, lookups skip the class itself."""

    definition: str | Scope
    is_super: bool = False


@frozen
class ApiSymbol:
    """A function or an opaque constant of the contract, or one of its methods."""

    path: str
    is_bound: bool = True


@frozen
class Collection:
    """A collection whose items all have this value."""

    item: "Value"


@frozen
class Table:
    """A mapping whose values all have this value."""

    item: "Value"


@frozen
class Returning:
    """Something that gives this value when it is called."""

    result: "Value"


Value: TypeAlias = (
    ModuleRef
    | External
    | Class
    | Instance
    | ApiSymbol
    | Collection
    | Table
    | Returning
    | Scope
    | None
)


@frozen
class Mro:
    """A class and its bases in method resolution order: the plugin's own, and the contract's."""

    own: tuple[Scope, ...] = ()
    contract: tuple[str, ...] = ()
    incomplete: bool = False
    """Whether it may have other members, from a base that was not read or from `__getattr__`."""
    shadowed: tuple[Scope, ...] = ()
    """The mixins listed after a class of the contract, so that its members hide theirs."""

    def defines(self, name: str) -> bool:
        """Whether one of the plugin's classes gives this member."""
        return any(name in cls.names or name in cls.attributes for cls in self.own)
