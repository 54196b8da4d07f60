"""What an expression in a plugin can be known to stand for. None means unknown."""

from typing import TypeAlias

from attrs import frozen

from nnplug.versioning.compat.scopes import Scope


@frozen
class Namespace:
    """A module of the plugin or of the contract."""

    module: str


@frozen
class Foreign:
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
    """An object of this class or of a subclass. `super()` is one that looks past its class."""

    definition: str | Scope
    is_super: bool = False


@frozen
class Named:
    """A function or an opaque constant of the contract, or one of its methods."""

    path: str
    is_bound: bool = True


@frozen
class Items:
    """A collection."""

    item: "Value"


Value: TypeAlias = Namespace | Foreign | Class | Instance | Named | Items | Scope | None


@frozen
class Lineage:
    """A class and its bases. It is `open` if one of them cannot be seen."""

    own: tuple[Scope, ...] = ()
    contract: tuple[str, ...] = ()
    open: bool = False
    late: tuple[Scope, ...] = ()
    """The mixins that are listed after a class of the contract, whose members hide theirs."""

    def defines(self, name: str) -> bool:
        """Whether one of the plugin's classes gives this member."""
        return any(name in cls.names or name in cls.attributes for cls in self.own)
