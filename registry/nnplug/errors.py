"""The errors that the host raises. All derive from `Error`."""

import contextlib
from collections.abc import Iterator

from nnplug.output.wording import shortened
from nnplug_spec import Error

_LAYER_WIDTH = 80  # A converter may join the names of all the operators that it fused.


class ModelError(Error):
    """A model is missing, damaged, or uses what nnplug cannot read."""


class InputError(Error):
    """What was passed to a network does not fit it."""


class BackendUnavailableWarning(UserWarning):
    """A backend that was asked for, or the default one, cannot work. Its layers run elsewhere."""


class BundleWarning(UserWarning):
    """A bundle lacks a compiled part, or has one that does not fit or is not trusted."""


class ReplanningWarning(UserWarning):
    """A length varies and cannot be padded, so each new value of it costs a plan."""


class PlanningError(Error):
    """The chosen backends cannot run the model between them."""


@contextlib.contextmanager
def within_memory(doing: str) -> Iterator[None]:
    """Report running out of memory as an error of ours."""
    try:
        yield
    except MemoryError as error:
        raise ModelError(f"there is not enough memory for {doing}. {error}".strip()) from error


class BackendError(Error):
    """A plugin failed, or broke the contract. The fields say who and where."""

    def __init__(
        self,
        problem: str,
        backend: str,
        distribution: str | None = None,
        call: str | None = None,
        layer: str | None = None,
    ) -> None:
        super().__init__(problem, backend, distribution, call, layer)
        self.problem = problem
        self.backend = backend
        self.distribution = distribution
        self.call = call
        self.layer = layer

    def __str__(self) -> str:
        who = self.backend + (f" ({self.distribution})" if self.distribution else "")
        call = f" failed in {self.call}" if self.call else ""
        layer = f" on {shortened(self.layer, _LAYER_WIDTH)}" if self.layer else ""
        return f"{who}{call}{layer}: {self.problem}"
