"""The base of the checkers, which gives each finding its location and severity."""

import functools
from collections.abc import Iterable

from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.guards import guard_of
from nnplug.versioning.compat.inference import Inference
from nnplug.versioning.compat.scopes import Guard, Site
from nnplug_spec.errors import did_you_mean


class Checker:
    """Collects findings about one program, checked against one snapshot."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self.program = inference.program
        self.snapshot = inference.snapshot
        self.api = f"API {self.snapshot.version.dotted}"
        self.findings: list[Finding] = []

    def check(self, site: Site) -> None:
        """Check one site."""

    def finish(self) -> None:
        """Check what belongs to no single site."""

    def report(
        self,
        site: Site,
        kind: str,
        message: str,
        fix: str = "",
        *,
        symbol: str | None = None,
        severity: Severity = Severity.ERROR,
        line: int | None = None,
    ) -> None:
        """Add a finding. An error in guarded code, which may never run, is downgraded."""
        module = site.scope.module
        is_probed = symbol and symbol.rpartition(".")[2] in module.hasattr_names
        guard = severity is Severity.ERROR and (
            guard_of(self.inference, site) or (is_probed and Guard.PROBE)
        )
        if guard:
            severity = Severity.UNSEEN if guard is Guard.PROBE else Severity.WARNING
            message += f", but it {guard.value}"
        line = line or site.node.lineno
        self.findings.append(Finding(severity, kind, message, fix, module.file, line, symbol))

    warn = functools.partialmethod(report, severity=Severity.WARNING)
    unseen = functools.partialmethod(report, severity=Severity.UNSEEN)

    def report_unknown(
        self, site: Site, path: str, known: Iterable[str], line: int | None = None
    ) -> None:
        """Report a name that the snapshot lacks."""
        name = path.rpartition(".")[2]
        hint = "" if name.startswith("_") else did_you_mean(name, known).strip()
        fix = hint or "Use only what `nnplug api dump` lists, or keep a copy of your own."
        message = f"{path} is not in {self.api}"
        self.report(site, "unknown-name", message, fix, symbol=path, line=line)

    def newer_than_plugin(self, path: str) -> str | None:
        """The minor version that brought a symbol, if that is later than the plugin's."""
        since, declared = self.snapshot.symbols[path].since, self.program.plugin.source.api_version
        is_later = declared and declared != since and declared.is_compatible_with(since)
        return since.dotted if is_later else None

    def note_use(self, site: Site, path: str, line: int | None = None) -> None:
        """Record the use of a symbol, and report it if it is deprecated."""
        self.inference.used.add(path)
        if mark := self.snapshot.symbols[path].deprecated:
            message, fix = mark.describe(path), f"Use {mark.use}."
            self.warn(site, "deprecated", message, fix, symbol=path, line=line)
