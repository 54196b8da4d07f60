"""What the checks of a plugin's source share: how a finding is placed, weighed and worded."""

from collections.abc import Iterable

from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.inference import Inference
from nnplug.versioning.compat.origins import guard_of
from nnplug.versioning.compat.scopes import Guard, Site
from nnplug_spec.errors import did_you_mean


class Inspection:
    """Collects the findings of one check of one program against one snapshot."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self.program = inference.program
        self.snapshot = inference.snapshot
        self.api = f"API {self.snapshot.version.dotted}"
        self.findings: list[Finding] = []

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
        """Add a finding. An error in code that may never run counts for less."""
        module = site.scope.module
        is_probed = symbol and symbol.rpartition(".")[2] in module.probed
        guard = severity is Severity.ERROR and (
            guard_of(self.inference, site) or (is_probed and Guard.PROBE)
        )
        if guard:
            severity = Severity.WARNING if guard is Guard.TYPING else Severity.UNSEEN
            message += f", but it {guard.value}"
        line = line or site.node.lineno
        self.findings.append(Finding(severity, kind, message, fix, module.file, line, symbol))

    def report_unknown(
        self, site: Site, path: str, known: Iterable[str], line: int | None = None
    ) -> None:
        """Report a name that the snapshot lacks."""
        name = path.rpartition(".")[2]
        hint = "" if name.startswith("_") else did_you_mean(name, known).strip()
        fix = hint or "Use only what `nnplug api dump` lists, or keep a copy of your own."
        message = f"{path} is not in {self.api}"
        self.report(site, "unknown-name", message, fix, symbol=path, line=line)

    def note_use(self, site: Site, path: str, line: int | None = None) -> None:
        """Report the use of a symbol, if it is deprecated."""
        if mark := self.snapshot.symbols[path].deprecated:
            self.report(
                site,
                "deprecated",
                mark.describe(path),
                f"Use {mark.use}.",
                symbol=path,
                severity=Severity.WARNING,
                line=line,
            )
