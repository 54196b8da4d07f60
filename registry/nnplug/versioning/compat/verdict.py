"""Combining a plugin's declared version and the findings in its code into one verdict."""

import contextlib
import functools
import gc
from collections.abc import Iterable, Iterator

from attrs import evolve, frozen

from nnplug.plugins.discovery import GROUP_PREFIX
from nnplug.versioning.catalogue import Catalogue
from nnplug.versioning.compat.arguments import ArgumentChecker
from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.handles import HandleChecker
from nnplug.versioning.compat.implementation import ImplementationChecker
from nnplug.versioning.compat.inference import Inference
from nnplug.versioning.compat.packaging import PackagingChecker
from nnplug.versioning.compat.program import Program
from nnplug.versioning.compat.registration import RegistrationChecker
from nnplug.versioning.compat.results import ResultChecker
from nnplug.versioning.compat.targets import Plugin
from nnplug.versioning.compat.upgrading import offers
from nnplug.versioning.compat.usage import UsageChecker
from nnplug.versioning.snapshot import Snapshot
from nnplug_spec import API_VERSION, BackendVersion

_CHECKERS = (
    PackagingChecker,
    UsageChecker,
    ArgumentChecker,
    ImplementationChecker,
    ResultChecker,
    HandleChecker,
    RegistrationChecker,
)


@frozen
class Verdict:
    """One plugin against one version of the API."""

    plugin: Plugin
    """Of the plugin's entry points, the one that a host of this version takes."""
    api: BackendVersion
    required: BackendVersion | None
    """The lowest known version in which the code has no error, if there is one."""
    findings: tuple[Finding, ...]
    imported: bool = False

    @property
    def compatible(self) -> bool:
        """Whether nothing was found that keeps it from running."""
        return not _errors(self.findings)


def check_program(inference: Inference) -> list[Finding]:
    """Run every checker on the source, under one version of the contract."""
    program = inference.program
    checks = [checker(inference) for checker in _CHECKERS]
    findings = list(program.findings)
    try:
        for module in program.modules.values():
            for site in module.sites:
                for each in checks:
                    each.check(site)
        for each in checks:
            each.finish()
    except RecursionError:
        problem = "its definitions depend on each other too deeply to follow"
        findings.append(Finding(Severity.UNSEEN, "unread-module", problem))
    findings += [found for each in checks for found in each.findings]
    return list(dict.fromkeys([*findings, *offers(inference)]))


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Syntax trees are many small live objects, so the collector would only waste time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_disabled()
def judge(
    plugins: Iterable[Plugin],
    versions: Iterable[BackendVersion],
    catalogue: Catalogue,
    *,
    as_declared: bool = False,
) -> list[list[Verdict]]:
    """Return a row for each plugin, with a verdict for each version.

    A verdict says what a host of that version does. What fails only on an older host that would
    also load the plugin is a warning, or with `as_declared` an error.
    """
    candidates: dict[tuple[object, ...], list[_Candidate]] = {}
    known, wanted = catalogue.versions, list(versions)
    for plugin in plugins:
        key = plugin.source.id.lower(), plugin.source.project, str(plugin.source.folder)
        candidates.setdefault(key, []).append(_Candidate(plugin, catalogue, known))
    return [
        [
            max(candidates[key], key=lambda c: c.rank(api)).verdict(api, as_declared)
            for api in wanted
        ]
        for key in sorted(candidates)
    ]


def _errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity is Severity.ERROR]


def _identity(finding: Finding) -> tuple[object, ...]:
    """A key that matches the same finding under another version."""
    return finding.kind, finding.file, finding.line, finding.symbol


class _Candidate:
    """One entry point, read once and inspected once for each snapshot."""

    def __init__(self, plugin: Plugin, catalogue: Catalogue, known: list[BackendVersion]) -> None:
        self._plugin = plugin
        self._declared = plugin.source.api_version
        self._catalogue = catalogue
        self._known = known
        self._findings: dict[BackendVersion, list[Finding]] = {}
        self._faultless: Inference | None = None

    def rank(self, api: BackendVersion) -> tuple[bool, BackendVersion]:
        """As in the registry, the highest version that the host can take wins."""
        return self._plugin.loads_on(api), self._declared or BackendVersion()

    def verdict(self, api: BackendVersion, as_declared: bool) -> Verdict:
        in_code = self._against(api)  # First, since it may spare checking earlier versions.
        findings = [*self._of_version(api), *map(self._with_remedy, in_code)]
        if self._declared and self._declared != api and self._plugin.loads_on(api):
            # Check the declared version too: a host that old would load the plugin, then fail.
            seen = set(map(_identity, _errors(findings)))
            severity = Severity.ERROR if as_declared else Severity.WARNING
            findings += [
                evolve(self._with_remedy(f), severity=severity)
                for f in _errors(self._against(self._declared))
                if _identity(f) not in seen
            ]
        if _errors(findings):  # An upgrade can wait until the plugin works.
            findings = [f for f in findings if f.severity is not Severity.NOTE]
        ordered = sorted(
            findings,
            key=lambda f: (list(Severity).index(f.severity), f.file or "", f.line or 0),
        )
        return Verdict(self._plugin, api, self._required, tuple(ordered))

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self._plugin)

    def _against(self, version: BackendVersion) -> list[Finding]:
        snapshot = self._catalogue.contract(version)
        if snapshot is None:
            return self._program.findings
        if snapshot.version not in self._findings:
            self._findings[snapshot.version] = self._check(snapshot)
        findings = self._findings[snapshot.version]
        if snapshot.version == version or not self._declared or self._declared <= snapshot.version:
            return findings
        # The plugin is newer than any snapshot, so an unknown name may have been added since.
        return [
            evolve(f, severity=Severity.UNSEEN) if f.severity is Severity.ERROR and f.symbol else f
            for f in findings
        ]

    def _check(self, snapshot: Snapshot) -> list[Finding]:
        """Code with no findings has none under an earlier minor that had all it uses."""
        if (later := self._faultless) and snapshot.version.is_compatible_with(
            later.snapshot.version
        ):
            owners = {path.partition(".")[0] for path in later.used}
            required = (
                f"{owner}.{name}"
                for owner in owners
                for name, symbol in snapshot.members(owner).items()
                if symbol.required
            )
            old, new = snapshot.symbols, later.snapshot.symbols
            if self._declared == snapshot.version and all(
                old.get(path) == new.get(path) for path in (*later.used, *required)
            ):
                return []
        inference = Inference(self._program, snapshot)
        findings = check_program(inference)
        if snapshot.version == API_VERSION and all(f.severity is Severity.NOTE for f in findings):
            self._faultless = inference
        return findings

    @functools.cached_property
    def _required(self) -> BackendVersion | None:
        if self._plugin.module not in self._program.modules:
            return None
        major = self._declared and self._declared.major
        nearest_first = sorted(self._known, key=lambda version: (version.major != major, version))
        for version in nearest_first:
            if all(f.kind == "declared-version" for f in _errors(self._against(version))):
                return version
        return None

    def _of_version(self, api: BackendVersion) -> Iterator[Finding]:
        declared, required = self._declared, self._required
        if problem := self._plugin.source.problem:
            yield Finding(Severity.ERROR, "entry-point", problem.rstrip("."), "Correct it.")
        elif declared and not declared.is_compatible_with(api):
            if required and required.is_compatible_with(api):
                fix = (
                    f"Its source seems to need only {required.dotted}: if so, add an entry "
                    f'point in the group "{GROUP_PREFIX}{required.dotted}".'
                )
            else:
                fix = "Upgrade nnplug." if declared > api else f"Port it to API {api.dotted}."
            message = f"it declares API {declared.dotted}, which a host of {api.dotted} refuses"
            yield Finding(Severity.ERROR, "version", message, fix)
        snapshot = self._catalogue.contract(api)
        if snapshot is None or snapshot.version != api:
            against = f"read against {snapshot.version.dotted}" if snapshot else "not checked"
            message = f"there is no snapshot of API {api.dotted}, so the code was {against}"
            yield Finding(Severity.UNSEEN, "no-snapshot", message, "Give its file to --api.")

    def _with_remedy(self, finding: Finding) -> Finding:
        """Where a later minor version has what is missing, say which."""
        if finding.severity is not Severity.ERROR or not finding.symbol or not self._declared:
            return finding
        declared = self._declared
        wrong_in = [
            (version, _identity(finding) in map(_identity, _errors(self._against(version))))
            for version in (declared, *self._known)
            if declared.is_compatible_with(version)
        ]
        fixed_in = next((version for version, is_wrong in wrong_in if not is_wrong), declared)
        if fixed_in == declared:
            return finding
        group = f"{GROUP_PREFIX}{fixed_in.dotted}"
        return evolve(
            finding, fix=f'It needs API {fixed_in.dotted}: declare "{group}", or do without.'
        )
