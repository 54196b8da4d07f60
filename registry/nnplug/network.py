"""A model placed on backends, as its user holds it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

from nnplug.arguments import require_kind, require_names
from nnplug.errors import InputError
from nnplug.execution.buffers import (
    ImportedBuffer,
    as_buffer,
    gather_inputs,
    map_descriptor,
    memory_of,
    require_shape,
)
from nnplug.execution.context import Outputs
from nnplug.execution.loaded import LoadedModel
from nnplug.graphs.signature import TensorSpec, require_known
from nnplug.plan import Plan
from nnplug.session import Session
from nnplug_spec import DmaBuf, Error, IBackendInternal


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
            if outputs is None and (results := loaded.repeat(inputs)) is not None:
                return results
            return loaded.run(gather_inputs(self.inputs, inputs), outputs)

    def session(
        self, *, carry: Mapping[str, str] | None = None, max_length: int | None = None
    ) -> Session:
        """Start a series of runs that carries a decoder's cache from each to the next.

        Args:
            carry: Other outputs to carry, each with the input that it becomes. Every `present.*`
                output is carried to its `past_key_values.*` input in any case.
            max_length: The most tokens that the cache may hold. Give the model's context here if
                its graph does not bound that by a table of positions.
        """
        self._loaded.plans.require_open()
        require_names("carry", carry, '{"OUTPUT": "INPUT"}', str)
        require_kind("max_length", max_length, int)
        return Session(self._loaded, self, carry or {}, max_length)

    @property
    def plan(self) -> Plan:
        """The plan of the last run, or else the one for the shapes known at load."""
        with self._loaded.activity:
            return self._loaded.current_plan()

    def plan_for(self, inputs: Mapping[str, Any]) -> Plan:
        """Return the plan for exactly these inputs, with their true shapes, and run nothing.

        Once a length varies, a run may use a padded plan instead, which `plan` then shows. For a
        length that a bundle has capacities for, this returns that padded plan.
        """
        with self._loaded.activity:
            return self._loaded.plan_for(gather_inputs(self.inputs, inputs))

    def import_buffer(self, name: str, buffer: Any) -> ImportedBuffer:
        """Import a buffer once, to pass for this input or output in many runs.

        It must have the shape of the last run, or else the one known at load. Raises
        `InputError`, with the reason, if it would have to be copied.

        A `nnplug_spec.DmaBuf` goes as a descriptor to a factory that imports `DMA_BUF`. Any other
        gets its mapping, which is copied at each run if need be.
        """
        specs = {spec.name: spec for spec in self.outputs + self.inputs}
        require_known(list(specs.values()), {name: buffer}, "input or output")
        with self._loaded.activity:
            pool = self._loaded.pool_for_import()
            ends = pool.blueprint.inputs + pool.blueprint.outputs
            end = next(end for end in ends if end.name == name)
            if isinstance(buffer, DmaBuf):
                is_input = any(spec.name == name for spec in self.inputs)
                return map_descriptor(buffer, name, end.tensor, writable=not is_input)
            imported = ImportedBuffer(memory_of(as_buffer(buffer, specs[name], "buffer")))
            require_shape("buffer for", name, imported, end.tensor.shape)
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
