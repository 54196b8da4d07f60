"""A model placed on backends, as its user holds it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from nnplug.errors import InputError
from nnplug.execution.buffers import Buffer, ImportedBuffer, as_buffer, gather_inputs, memory_of
from nnplug.execution.context import Outputs
from nnplug.execution.loaded import LoadedModel
from nnplug.execution.pool import PoolClosedError
from nnplug.graphs.signature import TensorSpec, require_known
from nnplug.plan import Plan
from nnplug_spec import Error, IBackendInternal, Shape


class Network:
    """A model placed on backends. `nnplug.load` makes one. Any number of threads may run it."""

    inputs: tuple[TensorSpec, ...]
    """The inputs as the model states them."""
    outputs: tuple[TensorSpec, ...]

    def __init__(self, loaded: LoadedModel, runtime: object, close: Callable[[], None]) -> None:
        self.inputs = loaded.inputs
        self.outputs = loaded.outputs
        self._loaded = loaded
        self._runtime = runtime  # Its backends must outlive this network.
        self._close = close
        self._exact = [(spec.name, spec.static_shape, spec.dtype.numpy) for spec in loaded.inputs]
        weakref.finalize(self, loaded.close)

    def run(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> Outputs:
        """Return the outputs by name, in arrays that no later run touches.

        Args:
            inputs: By name: numpy arrays, objects with the buffer protocol or with DLPack on the
                host, pyopencl arrays, or `ImportedBuffer`s. They are never written.
            outputs: Buffers of those same kinds, to write some outputs into.
        """
        loaded = self._loaded
        with loaded.activity:
            buffers, pool = self._as_expected(inputs), loaded.plans.latest
            if buffers is None or pool is None or not loaded.is_fixed:
                buffers = gather_inputs(self.inputs, inputs)
                pool = loaded.pool_for(buffers)
            given = self._gather_outputs(outputs, pool.plan) if outputs is not None else {}
            while True:
                try:
                    return loaded.run(pool, buffers, given)
                except PoolClosedError:
                    pool = loaded.pool_for(buffers)

    @property
    def plan(self) -> Plan:
        """The plan of the last run, or else the one for the shapes known at load."""
        with self._loaded.activity:
            return self._loaded.current_pool(bind=False).plan

    def plan_for(self, inputs: Mapping[str, Any]) -> Plan:
        """Return the plan that a run on these inputs would use, and run nothing."""
        with self._loaded.activity:
            return self._loaded.pool_for(gather_inputs(self.inputs, inputs), bind=False).plan

    def import_buffer(self, name: str, buffer: Any) -> ImportedBuffer:
        """Import a buffer once, to pass for this input or output in many runs.

        It must have the shape that `plan` is for. Raises `InputError`, with the reason, if it would
        have to be copied.
        """
        specs = {spec.name: spec for spec in self.outputs + self.inputs}
        require_known(list(specs.values()), {name: buffer}, "input or output")
        imported = ImportedBuffer(memory_of(as_buffer(buffer, specs[name], "buffer")))
        with self._loaded.activity:
            pool = self._loaded.current_pool(bind=True)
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
        self._loaded.plans.require_open()
        backends = {backend.id.lower(): backend for backend in self._loaded.settings.backends}
        if id.lower() not in backends:
            names = ", ".join(backend.id for backend in backends.values())
            raise Error(f'this network has no backend "{id}", only {names}.')
        return backends[id.lower()].instance

    def reset_state(self) -> None:
        """Put the model's variables back to how they were at load."""
        self._loaded.reset_state()

    def close(self) -> None:
        """Wait for runs in progress and release everything. Results stay valid.

        Called from a signal handler that has interrupted a run, it returns at once, and the network
        closes as that run ends.
        """
        self._loaded.activity.when_idle(self._close)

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


def _require_shape(role: str, name: str, buffer: Buffer, shape: Shape) -> None:
    if tuple(buffer.shape) != shape:
        raise InputError(
            f'the {role} "{name}" needs the shape {list(shape)}, not {list(buffer.shape)}.'
        )
