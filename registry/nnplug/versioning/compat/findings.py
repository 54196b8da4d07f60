"""The errors, warnings and notes that `compat` reports."""

import enum

from attrs import frozen


class Severity(enum.StrEnum):
    """What a finding means for the verdict."""

    ERROR = "error"
    WARNING = "warning"
    UNSEEN = "unseen"
    """Something that static analysis cannot decide. It does not fail the plugin."""
    NOTE = "note"
    """Something that a later version offers the plugin."""


@frozen
class Finding:
    """One thing found. `kind` names its rule, and `symbol` the part of the API that it is about."""

    severity: Severity
    kind: str
    message: str
    fix: str = ""
    file: str | None = None
    line: int | None = None
    symbol: str | None = None

    @property
    def place(self) -> str:
        """`file:line`, as far as either is known."""
        return ":".join(str(part) for part in (self.file, self.line) if part)
