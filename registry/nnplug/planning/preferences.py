"""From the ids and options that a caller gives to the backends that a plan may use."""

import contextlib
import warnings
from collections.abc import Mapping

from nnplug.errors import BackendError, BackendUnavailableWarning, PlanningError
from nnplug.planning.settings import Settings
from nnplug.plugins.backend import Backend
from nnplug.plugins.registry import BackendRegistry, Entry, parse_options
from nnplug_spec import BackendUnavailableError

DEFAULT_BACKEND = "OpenCL"


class BackendChoice:
    """Creates the backends of one network, each with the options given for it."""

    def __init__(
        self,
        registry: BackendRegistry,
        options: Mapping[str, Mapping[str, object]],
        isolated: Mapping[str, Entry],
    ) -> None:
        self._registry = registry
        self._isolated = isolated
        self._options = {self._entry(id): values for id, values in options.items()}
        for entry, values in self._options.items():
            # Report a bad option even if its backend gets no layer.
            with contextlib.suppress(BackendUnavailableError):
                parse_options(registry.declaration(entry), values)
        self.reference = registry.reference(self._options)

    def settings(self, ids: list[str] | None, pins: Mapping[str, str], strict: bool) -> Settings:
        """Return the settings for these backends, best first, or for the default if None."""
        preferred, unavailable = [], {}
        for backend_id in [DEFAULT_BACKEND] if ids is None else ids:
            try:
                preferred.append(self._backend(backend_id))
            except (BackendUnavailableError, BackendError) as error:
                is_broken = isinstance(error, BackendError)
                if ids is None and not (strict and is_broken):
                    warn_of_fallback(error, self.reference.backend)
                    preferred.append(self._backend(self.reference.backend.id))
                elif strict or is_broken:
                    raise
                else:
                    warnings.warn(str(error), BackendUnavailableWarning, stacklevel=3)
                reason = error.problem if isinstance(error, BackendError) else error.__cause__
                unavailable[self._entry(backend_id).id] = f"unavailable: {reason}"
        if strict and not preferred and not pins:
            raise PlanningError("strict mode needs at least one backend. Name one.")
        pinned = {key: self._backend(backend_id) for key, backend_id in pins.items()}
        # An id with a command need not be installed, but one that nothing names may be a slip.
        named = {backend_id.lower() for backend_id in (*(ids or ()), *pins.values())}
        for key, entry in self._isolated.items():
            if key not in named:
                self._registry.own_entry(entry.id)
        is_demanded = ids is not None or strict or unavailable or preferred[0] in pinned.values()
        return Settings(
            preferred=tuple(dict.fromkeys(preferred)),
            last_resort=None if strict else self._backend(self.reference.backend.id),
            pins=pinned,
            unavailable=unavailable,
            dispensable=None if is_demanded else preferred[0],
        )

    def _backend(self, backend_id: str) -> Backend:
        return self._registry.named(self._entry(backend_id), self._options)

    def _entry(self, backend_id: str) -> Entry:
        return self._registry.entry(backend_id, self._isolated)


def warn_of_fallback(error: Exception, reference: Backend) -> None:
    """Say that the default backend's layers go to the reference, and why."""
    message = f"the model runs on {reference.id}, which is slow. {error}"
    warnings.warn(message, BackendUnavailableWarning, stacklevel=4)
