"""What a session carries from step to step. Between two steps on one plan, it stays where it is."""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from nnplug.execution.context import ExecutionContext, Outputs
from nnplug.execution.padded import PaddedRun, corner, cropped, padded_to
from nnplug.execution.pairs import is_placeholder
from nnplug.execution.pool import ContextPool, PoolClosedError
from nnplug.lengths.stages import Stage
from nnplug_spec import Array, Error, Shape


class _Lease(NamedTuple):
    pool: ContextPool
    context: ExecutionContext
    stage: Stage


class Carried:
    """Each value lies on the host, or in the execution context that is leased, or in both.

    A step changes nothing here until it has succeeded. What it writes into a cache lies beyond
    the length that is recorded.
    """

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self.shapes: dict[str, Shape] = {}
        """The true shape of each carried input. It is empty before the first step."""
        self._pairs = pairs
        self._host: dict[str, Array] = {}
        self._inside: set[str] = set()
        self._lease: _Lease | None = None

    def step(
        self, run: PaddedRun, arrays: Mapping[str, Array], check: Callable[[Outputs], None]
    ) -> Outputs:
        """Run on these arrays and on what is carried. `check` may yet refuse the results."""
        if not self._inside.isdisjoint(arrays) or (self._lease and self._lease.pool != run.pool):
            self.to_host()
        self._lease = self._lease or _Lease(run.pool, run.pool.lease(), run.stage)
        buffers = run.inputs({**self._padded(run), **arrays})
        try:
            with run.pool.using_lease():
                results = self._lease.context.run(buffers, {})
        except BaseException:
            self._end_lease(is_sound=False)
            raise
        check(run.results(results, arrays))
        self.advance(arrays, results, run.true_shapes(), self._lease.context.resident)
        return results

    def advance(
        self,
        arrays: Mapping[str, Array],
        results: Outputs,
        shapes: Mapping[str, Shape],
        resident: Container[str] = (),
    ) -> None:
        """Take the carried outputs out of a step's results. None is one that stayed inside."""
        host, inside, lengths = {}, set(), {}
        for output, name in self._pairs.items():
            value = results.pop(output)
            if value is None:
                inside.add(name)
                lengths[name] = shapes[output]
            elif not is_placeholder(output, value):
                host[name], lengths[name] = value, value.shape
            else:
                # The caller may go on to change the array that it gave.
                before = arrays[name].copy() if name in arrays else self._host.get(name)
                if name in resident:
                    inside.add(name)
                host |= {} if before is None else {name: before}
                lengths[name] = self.shapes[name] if before is None else before.shape
        self._host, self._inside, self.shapes = host, inside, lengths

    def to_host(self) -> Mapping[str, Array]:
        """Fetch what lies in the context, give that back, and return every value."""
        self._end_lease(is_sound=True)
        return self._host

    def require_whole(self) -> None:
        """Raise if a backend's failure has taken a value with it."""
        if lost := self.shapes.keys() - self._host.keys() - self._inside:
            raise Error(
                f'the session lost "{min(lost)}" when its backend failed. '
                "Call reset() to start again."
            )

    def clear(self) -> None:
        """Forget every value."""
        self._host, self._inside, self.shapes = {}, set(), {}
        self._end_lease(is_sound=True)

    def _padded(self, run: PaddedRun) -> dict[str, Array]:
        """Pad the values on the host. Each becomes a view of its copy, to hold a cache once."""
        outside = {}
        for end in run.pool.blueprint.inputs if self._host else ():
            if end.name in self._host and end.name not in self._inside:
                value = outside[end.name] = self._host[end.name]
                if end.is_resident and all(map(int.__le__, value.shape, end.tensor.shape)):
                    outside[end.name] = padded_to(value, end.tensor.shape)
                    self._host[end.name] = outside[end.name][corner(value.shape)]
        return outside

    def _end_lease(self, *, is_sound: bool) -> None:
        if self._lease is None:
            return
        pool, context, stage = self._lease
        types = {tensor.name: tensor.dtype for tensor in stage.graph.inputs}
        try:
            with pool.using_lease():
                for name in self._inside - self._host.keys():
                    padded = context.read_resident(name)
                    self._host[name] = cropped(padded, self.shapes[name], types[name])
        except PoolClosedError:
            pass  # The network has closed, and the next step will say so.
        except Error:
            if is_sound:
                raise
        finally:
            if not is_sound or self._inside <= self._host.keys():
                self._lease, self._inside = None, set()
                pool.end_lease(context, is_sound=is_sound)
