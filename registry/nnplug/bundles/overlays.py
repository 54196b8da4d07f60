"""A bundle as a layer over the compile cache: one that is read, and one that is being written."""

import contextlib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from attrs import evolve

from nnplug.bundles.bundle import TIMINGS, compiled_folder
from nnplug.bundles.fit import Fit, Verdict
from nnplug.errors import BundleWarning, PlanningError
from nnplug.execution import stopwatch
from nnplug.execution.activity import Activity
from nnplug.graphs.signature import TensorSpec
from nnplug.output.wording import printable
from nnplug.plan.blueprint import Blueprint
from nnplug.planning.assignment import Link
from nnplug.planning.settings import IStopwatch, Settings
from nnplug.plugins.backend import Backend
from nnplug.services.cache import IOverlay
from nnplug.services.digest import digest
from nnplug_spec import Node, TensorInfo

_refusals: ContextVar[Mapping["Supply", list[str]]] = ContextVar(
    "refusals", default=MappingProxyType({})
)
"""For each bundle whose network is being called: the compiling that has been refused meanwhile."""


class Supply:
    """Serves one network from its bundle. What the bundle cannot supply is told once, or refused.

    Args:
        fit: The bundle, as it fits this machine.
        trust: Whether its compiled parts and timings may be used.
        may_compile: Whether to go on without them.
        activity: The runtime's.
        is_alone: Tells whether the runtime has no other network, whose lookups might come too.
    """

    def __init__(
        self,
        fit: Fit,
        trust: bool,
        may_compile: bool,
        activity: Activity,
        is_alone: Callable[[], bool],
    ) -> None:
        self._bundle, self._may_compile, self._is_alone = fit.bundle, may_compile, is_alone
        self._usable = fit.unchanged if trust else set()
        self._mounted: list[tuple[Backend, IOverlay]] = []
        self._warnings: list[str] = []
        self._has_warned = False
        self.activity = _Calls(activity, self)
        """For the network, in place of the runtime's."""
        verdicts = fit.verdicts()
        reasons = [
            f"{each.id} {'is missing' if each.verdict is Verdict.MISSING else 'does not fit'}: "
            f"{each.reason}"
            for each in verdicts
            if each.verdict is not Verdict.FITS
        ]
        is_measured = fit.request.placement == "measured" and fit.bundle.folder(TIMINGS)
        fitting = [each for each in verdicts if each.verdict is Verdict.FITS]
        if not trust and any(each.parts or is_measured for each in fitting):
            reasons.append("Its compiled parts are native code, and need trust=True or --trust")
        if reasons:
            self._report(". ".join(reasons))
            self.warn()

    def mount(self, settings: Settings, inputs: Sequence[TensorSpec]) -> Settings:
        """Lay the parts over the backends' caches, and return the settings that lead to them."""
        bundle = self._bundle
        for backend in settings.backends:
            parts = bundle.folder(compiled_folder(backend.id)) if backend in self._usable else {}
            self._mounted.append((backend, overlay := _Parts(self, backend.id, parts)))
            backend.cache.overlays.append(overlay)
        if settings.stopwatch:
            is_usable = self._usable.issuperset(settings.backends)
            timings = _Parts(self, None, bundle.folder(TIMINGS) if is_usable else {})
            settings = evolve(settings, stopwatch=_OverlaidStopwatch(settings.stopwatch, timings))
        saved = bundle.manifest.settings
        shapes = [[tuple(each.get(spec.name, ())) for spec in inputs] for each in saved.shapes]
        return evolve(
            settings,
            exact_shapes=shapes,
            capacities=saved.capacities,
            on_answer=self._raise_refusal,
        )

    def close(self) -> None:
        """Take the parts off again, and let go of the file."""
        self._bundle = evolve(self._bundle, members={}, mapped=None)
        while self._mounted:
            backend, overlay = self._mounted.pop()
            backend.cache.overlays.remove(overlay)

    @property
    def is_asking(self) -> bool:
        """Whether a lookup is this network's. One from outside its context could be anyone's."""
        return self in _refusals.get() or self._is_alone()

    def require_unchanged(self) -> None:
        """Raise if the file has been written over, since weights are used where they lie."""
        if mapped := self._bundle.mapped:
            mapped.require_unchanged()

    def note_miss(self, backend_id: str | None) -> None:
        """Report a part that the bundle lacks, or with no backend a timing."""
        what = f"part of {backend_id}" if backend_id else "measured placement"
        causes = "The shapes, the settings or nnplug's release are not those that it was made with"
        if capacities := self._bundle.manifest.settings.capacities:
            most = ", ".join(f"{name}={max(each)}" for name, each in capacities.items() if each)
            causes += f", or a length has outgrown its capacity ({most}), which --capacity sets"
        self._report(f"It holds no {what} for this plan. {causes}", "is partly compiled afresh")

    def warn(self) -> None:
        """Give the warning that is due. Inside a plugin's call, it could be taken for its fault."""
        if self._warnings:
            with contextlib.suppress(IndexError):  # Another thread has just given it.
                warnings.warn(self._warnings.pop(), BundleWarning, stacklevel=2)

    def _raise_refusal(self, *_: object) -> None:
        """A plugin may have caught it and given its layers back. That plan must not be kept."""
        if refusals := _refusals.get().get(self):
            raise PlanningError(refusals[0])

    def _report(self, reason: str, outcome: str = "is compiled afresh from its model") -> None:
        name, reason = self._bundle.name, printable(reason)
        if not self._may_compile:
            message = f"{name} needs compiling, which is forbidden. {reason}."
            _refusals.get().get(self, []).append(message)
            raise PlanningError(message)
        if not self._has_warned:
            self._has_warned = True
            self._warnings.append(f"{name} {outcome}. {reason}.")


class _Calls(Activity):
    """Marks the calls into one bundle's network, and ends each with what the bundle has to say."""

    def __init__(self, runtime: Activity, supply: Supply) -> None:
        self._runtime, self._supply = runtime, supply
        self._depth = 0

    def when_idle(self, close: Callable[[], object]) -> None:
        self._runtime.when_idle(close)

    def __enter__(self) -> None:
        self._supply.require_unchanged()
        self._runtime.__enter__()
        self._depth += 1
        if self._depth == 1:
            _refusals.set({**_refusals.get(), self._supply: []})

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth:
            self._runtime.__exit__(*exception)
            return
        calls = dict(_refusals.get())
        refusals = calls.pop(self._supply, [])
        _refusals.set(calls)
        self._runtime.__exit__(*exception)
        # The plugin may have been blamed for the refusal.
        if refusals and isinstance(exception[1], Exception | None):
            raise PlanningError(refusals[0]) from None
        self._supply.warn()


class _Parts(IOverlay):
    def __init__(self, supply: Supply, owner: str | None, parts: Mapping[str, memoryview]) -> None:
        self._supply, self._owner, self._parts = supply, owner, parts

    @property
    def is_asking(self) -> bool:
        return self._supply.is_asking

    def find(self, key: str) -> bytes | None:
        if key in self._parts:
            self._supply.require_unchanged()
            return self._parts[key].tobytes()
        if self.is_asking:
            self._supply.note_miss(self._owner)
        return None


class Recorder(IOverlay):
    """Keeps all that passes through it, and gives the same again for the same key."""

    def __init__(self) -> None:
        self.parts: dict[str, bytes] = {}
        self.keep = self.parts.__setitem__

    def find(self, key: str) -> bytes | None:
        return self.parts.get(key)

    def over(self, watch: IStopwatch) -> IStopwatch:
        """Return a stopwatch whose measurements this records."""
        return _OverlaidStopwatch(watch, self)


class _OverlaidStopwatch(IStopwatch):
    """Its keys leave out the machine and the plugins' files, for which the manifest answers."""

    def __init__(self, watch: IStopwatch, overlay: IOverlay) -> None:
        self._watch, self._overlay = watch, overlay

    def cached(self, key: object, backends: Sequence[Backend], measure: Callable[[], Any]) -> Any:
        # An isolated backend is another class.
        kinds = [(backend.id, type(backend.instance).__qualname__) for backend in backends]
        name = digest(stopwatch.FORMAT, key, kinds)
        if (found := self._overlay.find(name)) is not None:
            return json.loads(found)
        result = self._watch.cached(key, backends, measure)
        if self._overlay.keep:
            self._overlay.keep(name, json.dumps(result).encode())
        return result

    def time(
        self, plan: Blueprint, backends: Sequence[Backend], settings: Settings
    ) -> tuple[float, dict[Node, float]]:
        return self._watch.time(plan, backends, settings)

    def link(self, backend: Backend, infos: Sequence[TensorInfo]) -> Link:
        return self._watch.link(backend, infos)
