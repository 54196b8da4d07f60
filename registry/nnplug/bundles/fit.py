"""A bundle on this machine: the settings that it supplies, and whose parts still fit."""

import contextlib
import enum
import importlib.metadata
from collections.abc import Iterator, Mapping

import attrs
from attrs import evolve, frozen

from nnplug.arguments import Request
from nnplug.bundles.bundle import Bundle, compiled_folder
from nnplug.bundles.manifest import Build
from nnplug.errors import BackendError
from nnplug.isolation.proxy import ProxyBackend
from nnplug.planning.settings import Optimizations
from nnplug.plugins.backend import Backend
from nnplug.plugins.importing import Code, describe_code
from nnplug.plugins.registry import BackendRegistry, Entry
from nnplug.plugins.version_gate import member_of
from nnplug.services.digest import digest
from nnplug_spec import BackendDeclaration, BackendUnavailableError, Error


class Verdict(enum.StrEnum):
    """What loading a bundle does about one of its backends."""

    FITS = "fits"
    RECOMPILES = "recompiles"
    MISSING = "missing"


@frozen
class BackendFit:
    """One line of `nnplug compat BUNDLE`."""

    id: str
    verdict: Verdict
    reason: str
    parts: int


class Fit:
    """Creates those of a bundle's backends that a load will use, and compares each with its build.

    A bundle can name a backend that is installed, and give it numbers, switches and choices. Free
    text could name a library or a command, so only the caller gives that.
    """

    def __init__(
        self,
        bundle: Bundle,
        given: Request,
        registry: BackendRegistry,
        isolated: Mapping[str, Entry],
    ) -> None:
        self.bundle = bundle
        self.unchanged: set[Backend] = set()
        """The backends that are what they were, so that their parts may be used."""
        self.withheld: dict[str, list[str]] = {}
        """By id: the free-text options that had been set, and that the caller has left out."""
        self._registry, self._isolated = registry, isolated
        self._options = {id.lower(): dict(values) for id, values in given.options.items()}
        self.missing: dict[str, str] = {}
        """By id in lower case: why each backend that cannot be created is missing."""
        self._changes: dict[str, str] = {}
        self._moved: list[str] = []
        """The backends that have gone into a worker, or come out of one."""
        saved = bundle.manifest.settings
        self._follows_bundle = _lowered(given.backends or saved.backends) == _lowered(
            saved.backends
        )
        self._follows_bundle &= given.backends != []
        own = [*saved.backends, *saved.pins.values()] if self._follows_bundle else []
        self._named = _lowered([*own, *(given.backends or ()), *given.pins.values()])
        used = {*self._named, registry.reference_id.lower()}
        self._builds = [build for build in bundle.manifest.backends if build.id.lower() in used]
        for build in self._builds:
            self._compare(build)
        self.request = self._merged(given)
        """The caller's arguments, with the bundle's for those that were left out."""

    def verdicts(self) -> list[BackendFit]:
        """Judge each backend that is named or has parts. The reference is otherwise left out."""
        judged = [self._verdict(build) for build in self._builds]
        return [fit for fit in judged if fit.parts or fit.id.lower() in self._named]

    def _compare(self, build: Build) -> None:
        key = build.id.lower()
        given = self._options.get(key, {})
        try:
            entry = self._registry.entry(build.id, self._isolated)
        except Error:
            self.missing[key] = "it is not installed"
            return
        try:
            options = _accepted(build, self._registry.declaration(entry)) | given
            backend = self._registry.backend(entry, options)
        except BackendUnavailableError as error:
            self.missing[key] = f"it is unavailable: {error}".rstrip(".")
        except BackendError as error:
            if given:
                raise  # The caller's own options may be at fault.
            self.missing[key] = error.problem.rstrip(".")
        else:
            self._options[key] = options
            with_digest = bool(build.code and build.code.editable)
            now = describe(backend, with_digest)
            self._moved += [build.id] * (now.isolated != build.isolated)
            left_out = {n: x for n, x in now.text_options.items() if n not in given}
            if names := sorted(n for n, x in left_out.items() if build.text_options.get(n, x) != x):
                self.withheld[build.id] = names
            if changes := "; ".join(_changes(build, now, backend)):
                self._changes[key] = changes
            else:
                self.unchanged.add(backend)

    def _merged(self, given: Request) -> Request:
        saved, missing = self.bundle.manifest.settings, self.missing
        switches = attrs.asdict(given.optimizations)
        request = evolve(
            given,
            options={id: values for id, values in self._options.items() if id not in missing},
            signature=saved.signature if given.signature is None else given.signature,
            optimizations=Optimizations(
                **{name: is_on and name not in saved.disabled for name, is_on in switches.items()}
            ),
        )
        if not self._follows_bundle:
            return request
        present = [id for id in saved.backends if id.lower() not in missing]
        pins = {layer: id for layer, id in saved.pins.items() if id.lower() not in missing}
        if given.strict and given.backends is None and saved.backends and not present:
            reasons = "; ".join(f"{id}: {missing[id.lower()]}" for id in saved.backends)
            raise BackendUnavailableError(f"{self.bundle.name} has no backend here. {reasons}.")
        return evolve(
            request,
            backends=present if present or not saved.backends else given.backends,
            pins={**pins, **given.pins},
            strict=given.strict or (saved.strict and not missing),
            placement=given.placement or ("measured" if saved.measured else "preference"),
        )

    def _verdict(self, build: Build) -> BackendFit:
        key, parts = build.id.lower(), len(self.bundle.folder(compiled_folder(build.id)))
        if key in self.missing:
            return BackendFit(build.id, Verdict.MISSING, self.missing[key], parts)
        # With no parts there is nothing to lose, but the user must hear of an option that is lost.
        if not (parts or self.bundle.manifest.settings.measured or build.id in self.withheld):
            return BackendFit(build.id, Verdict.FITS, "the bundle holds no part of it", parts)
        if reason := self._changes.get(key) or self._displacement(key):
            return BackendFit(build.id, Verdict.RECOMPILES, reason, parts)
        reason = "its plugin, options and device are the same"
        for other in self._ahead_of(key):
            if other.id.lower() in self._changes:
                reason += f", though {other.id} may leave it other layers"
        if (made_by := self.bundle.manifest.nnplug) != importlib.metadata.version("nnplug"):
            reason += f", though nnplug {made_by} may have planned the model differently"
        return BackendFit(build.id, Verdict.FITS, reason, parts)

    def _displacement(self, key: str) -> str | None:
        """Say why an unchanged backend is given other layers than it compiled."""
        if self._moved and self.bundle.manifest.settings.measured:
            return (
                f"the placement is measured again, since {self._moved[0]}'s isolation has changed"
            )
        for other in self._ahead_of(key):
            if other.id.lower() in self.missing:
                return f"it is offered the layers of {other.id}"
            if other.id.lower() in self._changes and self.bundle.manifest.settings.measured:
                return f"the placement is measured again, since {other.id} has changed"
        return None

    def _ahead_of(self, key: str) -> list[Build]:
        """Return the backends that have a say in which layers are left for this one."""
        saved = self.bundle.manifest.settings
        others = [build for build in self._builds if build.id.lower() != key]
        ranked = _lowered([*saved.pins.values(), *saved.backends, key])
        ahead = ranked[: ranked.index(key)]
        return [build for build in others if saved.measured or build.id.lower() in ahead]


def describe(backend: Backend, with_digest: bool) -> Build:
    """Return what a backend's parts depend on."""
    code: Code | None
    with backend.guard("describing its code"):
        if isinstance(backend.instance, ProxyBackend):
            code = backend.instance.describe_code(with_digest)
        else:
            code = describe_code(backend.source, with_digest)
    text = _callers_options(backend.declaration)
    return Build(
        id=backend.id,
        code=code,
        device=backend.device,
        options={name: value for name, value in backend.options.items() if name not in text},
        text_options={name: digest(backend.options[name]) for name in text},
        isolated=isinstance(backend.instance, ProxyBackend),
    )


def _accepted(build: Build, declaration: BackendDeclaration) -> dict[str, object]:
    """Return the saved options that the plugin still takes. It says which are free text."""
    accepted, text = {}, _callers_options(declaration)
    for option in declaration.options:
        if option.name in build.options and option.name not in text:
            with contextlib.suppress(Error):
                accepted[option.name] = option.parse(build.options[option.name])
    return accepted


def _changes(then: Build, now: Build, backend: Backend) -> Iterator[str]:
    if then.code is None or now.code is None:
        yield "a plugin that is registered in the process has no version"
        return
    if then.code.provider != now.code.provider:
        yield f"the plugin was {then.code.provider} and is now {now.code.provider}"
        return  # Its options and its name for the device may have changed with it.
    if (then.code.editable or now.code.editable) and then.code.sha256 != now.code.sha256:
        yield f"the files of {now.code.provider} have changed"
    for name in sorted({*then.options, *now.options}):
        if repr(before := then.options.get(name)) != repr(after := now.options.get(name)):
            yield f"the option {name} was {before!r} and is now {after!r}"
    for name in sorted({*then.text_options, *now.text_options}):
        if then.text_options.get(name) != now.text_options.get(name):
            yield (
                f"the option {name} was not {backend.options.get(name)!r} (a bundle never "
                "supplies it, so give the value that it was compiled with)"
            )
    if then.device != now.device:
        yield f'the device was "{then.device}" and is now "{now.device}"'


def _callers_options(declaration: BackendDeclaration) -> set[str]:
    """Name the options that take any text, or that the plugin says may load code."""
    return {
        option.name
        for option in declaration.options
        if (isinstance(option.default, str) and not option.choices)
        or member_of(option, "loads_code", declaration.api_version)
    }


def _lowered(ids: list[str]) -> list[str]:
    return [id.lower() for id in ids]
