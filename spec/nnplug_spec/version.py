"""Versions of the backend API."""

import re
from typing import Final, Self

from attrs import field, frozen
from attrs.validators import ge, instance_of

from nnplug_spec.errors import DeclarationError


@frozen(order=True)
class BackendVersion:
    """A version of the backend API, ordered by major and then by minor."""

    major: int = field(default=0, validator=[instance_of(int), ge(0)])
    minor: int = field(default=0, validator=[instance_of(int), ge(0)])

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `1.0` or `[1.0]`."""
        match = re.fullmatch(r"(\[)?([0-9]+)\.([0-9]+)(?(1)\])", text.strip())
        if match is None:
            raise DeclarationError(f'"{text}" is not an API version. Write MAJOR.MINOR, like 1.0.')
        return cls(int(match[2]), int(match[3]))

    def is_compatible_with(self, api: "BackendVersion") -> bool:
        """Whether a plugin written for this version runs on a host that offers `api`."""
        return self.major == api.major and self.minor <= api.minor

    @property
    def dotted(self) -> str:
        """The version as entry-point groups and JSON spell it: `1.0`."""
        return f"{self.major}.{self.minor}"

    def __str__(self) -> str:
        return f"[{self.dotted}]"


API_VERSION: Final = BackendVersion(1, 1)
"""The version of the contract that this package defines."""
