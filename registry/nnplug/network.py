"""A loaded model."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from nnplug.errors import InputError
from nnplug.execution.buffers import (
    Buffer,
    ImportedBuffer,
    as_buffer,
    gather_inputs,
    memory_of,
    on_host,
    require_known,
)
from nnplug.execution.context import ExecutionContext, Outputs
from nnplug.execution.plan_cache import PlanCache
from nnplug.execution.pool import ContextPool, PoolClosedError
from nnplug.graphs.probe import ValueNeededError
from nnplug.plan import Plan
from nnplug.planning.settings import Settings
from nnplug.readers.model import Model, TensorSpec
from nnplug_spec import Error, IBackendInternal, Shape


class Network:
    """A model placed on backends. `nnplug.load` makes one. Any number of threads may run it."""

    inputs: tuple[TensorSpec, ...]
    """The inputs as the model states them."""
    outputs: tuple[TensorSpec, ...]

    def __init__(
        self, model: Model, shapes: Sequence[Shape | None], plans: PlanCache, owner: object
    ) -> None:
        self.inputs = model.inputs
        self.outputs = model.outputs
        self._shapes = shapes
        self._plans = plans
        self._owner = owner  # The runtime's backends must outlive this network.
        self._states = model.states
        self._state = [state.initial for state in model.states]
        self._state_lock = threading.Lock()
        self._exact = [(spec.name, spec.static_shape, spec.dtype.numpy) for spec in model.inputs]
        self._finalizer = weakref.finalize(self, plans.close)
        self._on_close = contextlib.ExitStack()

    def run(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> Outputs:
        """Return the outputs by name, in arrays that no later run touches.

        Args:
            inputs: By name: numpy arrays, objects with the buffer protocol or with DLPack on the
                host, pyopencl arrays, or `ImportedBuffer`s. They are never written.
            outputs: Buffers of those same kinds, to write some outputs into.
        """
        buffers, pool = self._as_expected(inputs), self._plans.latest
        if buffers is None or pool is None or not self._plans.is_fixed:
            buffers = gather_inputs(self.inputs, inputs)
            pool = self._pool_for(buffers)
        given = self._gather_outputs(outputs, pool.plan) if outputs is not None else {}
        while True:
            try:
                if not self._states:
                    return pool.run(buffers, given)
                with self._state_lock:
                    results = pool.run([*buffers, *self._state], given)
                    self._state = [results.pop(state.output) for state in self._states]
                    return results
            except PoolClosedError:
                pool = self._pool_for(buffers)

    @property
    def plan(self) -> Plan:
        """The plan of the last run, or else the one for the shapes known at load."""
        return (self._plans.latest or self._first_pool(bind=False)).plan

    def plan_for(self, inputs: Mapping[str, Any]) -> Plan:
        """Return the plan that a run on these inputs would use, and run nothing."""
        return self._pool_for(gather_inputs(self.inputs, inputs), bind=False).plan

    def import_buffer(self, name: str, buffer: Any) -> ImportedBuffer:
        """Import a buffer once, to pass for this input or output in many runs.

        It must have the shape that `plan` is for. Raises `InputError`, with the reason, if it would
        have to be copied.
        """
        specs = {spec.name: spec for spec in self.outputs + self.inputs}
        require_known(list(specs.values()), {name: buffer}, "input or output")
        imported = ImportedBuffer(memory_of(as_buffer(buffer, specs[name], "buffer")))
        pool = self._plans.latest or self._first_pool(bind=True)
        ends = pool.blueprint.inputs + pool.blueprint.outputs
        end = next(end for end in ends if end.name == name)
        _require_shape("buffer for", name, imported, end.tensor.shape)
        with pool.borrow() as context:
            transfer = context.try_import(name, imported)
        if not transfer.imported:
            raise InputError(f'the buffer for "{name}" cannot be imported: {transfer.reason}.')
        return imported

    def backend(self, id: str) -> IBackendInternal:
        """Return one of the backends that this network was loaded with, to reach its device."""
        self._plans.require_open()
        backends = {backend.id.lower(): backend for backend in self._plans.settings.backends}
        if id.lower() not in backends:
            names = ", ".join(backend.id for backend in backends.values())
            raise Error(f'this network has no backend "{id}", only {names}.')
        return backends[id.lower()].instance

    def reset_state(self) -> None:
        """Put the model's variables back to how they were at load."""
        with self._state_lock:
            self._state = [state.initial for state in self._states]

    def close(self) -> None:
        """Wait for runs in progress and release everything. Results stay valid."""
        with self._on_close:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise Error("a network holds devices and cannot be pickled. Send a nnplug.PortableNetwork.")

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(s.name for s in specs) for specs in (self.inputs, self.outputs)
        )
        return f"<network ({inputs}) -> ({outputs})>"

    def _as_expected(self, inputs: Mapping[str, Any]) -> list[Buffer] | None:
        """The usual case, kept quick: plain arrays of just the right shapes and types."""
        if type(inputs) is not dict or len(inputs) != len(self._exact):
            return None
        buffers: list[Buffer] = []
        for name, shape, dtype in self._exact:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            buffers.append(array)
        return buffers

    def _pool_for(self, buffers: Sequence[Buffer], *, bind: bool = True) -> ContextPool:
        by_name = {spec.name: buffer for spec, buffer in zip(self.inputs, buffers, strict=True)}
        shapes = [tuple(buffer.shape) for buffer in buffers]
        return self._plans.pool(shapes, lambda name: on_host(by_name[name]), bind=bind)

    def _first_pool(self, *, bind: bool) -> ContextPool:
        for spec, shape in zip(self.inputs, self._shapes, strict=True):
            if shape is None:
                raise InputError(
                    f'there is no plan yet: the input "{spec.name}" is {spec}. Give its shape '
                    "at load, or run the network first."
                )
        try:
            return self._plans.pool([s for s in self._shapes if s is not None], None, bind=bind)
        except ValueNeededError as error:
            raise InputError(f"there is no plan yet: {error}. Run the network first.") from None

    def _gather_outputs(self, outputs: Mapping[str, Any], plan: Plan) -> dict[str, Buffer]:
        if not isinstance(outputs, Mapping):
            raise InputError('outputs takes buffers by name: run(inputs, {"OUTPUT": array}).')
        require_known(self.outputs, outputs, "output")
        buffers = {}
        for spec in (spec for spec in self.outputs if spec.name in outputs):
            tensor = plan.graph.outputs[spec.name]
            if tensor.info.is_dynamic:
                raise InputError(f'the output "{spec.name}" takes no buffer: its shape varies.')
            actual = TensorSpec(spec.name, tensor.shape, tensor.dtype)
            buffers[spec.name] = buffer = as_buffer(outputs[spec.name], actual, "output")
            _require_shape("output", spec.name, buffer, tensor.shape)
            if isinstance(memory := memory_of(buffer), np.ndarray) and not memory.flags.writeable:
                raise InputError(f'the buffer for the output "{spec.name}" is read-only.')
        return buffers


def deciding_inputs(network: Network) -> tuple[str, ...]:
    """The inputs on whose values the network's plans are specialised, as far as runs have shown."""
    return tuple(network._plans.deciding)


def settings_of(network: Network) -> Settings:
    """The backends and switches that the network is planned with."""
    return network._plans.settings


def has_state(network: Network) -> bool:
    """Whether a run depends on the runs before it."""
    return bool(network._states)


def close_with(network: Network, close: Callable[[], None]) -> None:
    """Have something else closed when the network is."""
    network._on_close.callback(close)


def prepare(network: Network) -> None:
    """Plan and bind now if the shapes are known, so that faults and compiling come at load."""
    if None not in network._shapes:
        with contextlib.suppress(ValueNeededError):
            network._plans.pool([s for s in network._shapes if s is not None], None, bind=True)


@contextlib.contextmanager
def side_context(
    network: Network, inputs: Mapping[str, Any], *, profiled: bool
) -> Iterator[tuple[ExecutionContext, list[Buffer]]]:
    """Lend a context and the buffers to run it on, for tools. The state does not advance."""
    buffers = gather_inputs(network.inputs, inputs)
    with network._pool_for(buffers).borrow(profiled=profiled) as context:
        yield context, [*buffers, *network._state]


def _require_shape(role: str, name: str, buffer: Buffer, shape: Shape) -> None:
    if tuple(buffer.shape) != shape:
        raise InputError(
            f'the {role} "{name}" needs the shape {list(shape)}, not {list(buffer.shape)}.'
        )
