"""An execution context: a plan bound to memory, queues and workloads."""

import contextlib
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from nnplug.errors import InputError, within_memory
from nnplug.execution.bounds import RunBudget
from nnplug.execution.buffers import Buffer, may_overlap, memory_of, on_host, store
from nnplug.execution.constants import Constants
from nnplug.execution.deferred import Port, Transfer
from nnplug.execution.handles import HandleTable, release
from nnplug.execution.room import reserve_working
from nnplug.limits import Limits
from nnplug.plan.blueprint import Blueprint
from nnplug.plan.routes import End
from nnplug.plan.steps import Copy, Execute, Map, Step, Unmap, Wait
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import BackendFactories
from nnplug.plugins.guard import Guard, expect, is_fault
from nnplug_spec import (
    Array,
    Error,
    Fused,
    IBackendProfilingContext,
    ITensorHandle,
    IWorkload,
    IWorkloadFactory,
    Node,
    PreCompiled,
    Tensor,
    WorkloadInfo,
)

Call = Callable[[], object]


class Outputs(dict[str, Array]):
    """A run's results by name."""

    transfers: Sequence[Transfer] = ()
    """For each input and output: whether it was imported, or else why it was copied."""


class ExecutionContext:
    """All that one run at a time needs. A run walks `calls`, and looks nothing up."""

    def __init__(
        self,
        plan: Blueprint,
        backends: Sequence[Backend],
        constants: Constants,
        limits: Limits,
        *,
        profiled: bool = False,
        progress: Callable[[int, int], None] | None = None,
        announcer: Callable[[Node], Call] | None = None,
    ) -> None:
        self.plan = plan
        self._announcer = announcer
        self.workloads: dict[Node, IWorkload] = {}
        self.profilers: dict[str, IBackendProfilingContext] = {}
        self.steps: list[Step] = []
        """The plan's steps, less the waits for backends that never make anyone wait."""
        self.calls: list[Call] = []
        """One for each of `steps`."""
        self._backends = {backend.id: backend for backend in backends}
        self._constants = constants
        self._budget = RunBudget(plan, limits) if plan.is_dynamic else None
        self._factories: dict[Backend, IWorkloadFactory] = {}
        self._rebinds: dict[Node, Callable[[], None]] = {}
        self._legacy_constants: dict[tuple[Tensor, Backend], ITensorHandle] = {}
        self._guards: list[Guard | None] = []
        self._inputs: list[tuple[int, Port]] = []
        self._outputs: list[tuple[str, Port]] = []
        self._resident: dict[str, tuple[int, Port]] = {}
        self._parking: list[Port] = []
        self._cleanup = contextlib.ExitStack()
        try:
            self._bind(profiled, progress)
        except BaseException:
            with contextlib.suppress(Error):
                self.close()
            raise

    def run(self, inputs: Sequence[Buffer], given: Mapping[str, Buffer]) -> Outputs:
        """Run once, on a buffer for each of the plan's inputs and for any of its outputs.

        A resident input may be None, to stay as it is. A resident output's result is None.
        After an exception the context is in an unknown state, and is good only for closing.
        """
        stale: dict[Callable[[], None], None] = {}
        transfers = []
        targets: list[Buffer | None] = []
        results = Outputs(self._no_results)
        port = call = None
        try:
            for name, port in self._outputs:
                target = given.get(name) if given else None
                veto = "" if target is None else self._overlap(name, inputs, given)
                if target is None and port.is_importable:
                    target = port.new_output()
                targets.append(None if veto else target)
                transfers.append(port.resolve(target, stale, veto))
            for index, port in self._inputs:
                transfers.append(port.resolve(inputs[index], stale, ""))
            for rebind in stale:
                rebind()
            for index, port in self._inputs:
                port.fill(inputs[index])
            for index, port in self._resident.values():
                if inputs[index] is not None:
                    port.fill(inputs[index])
            port = None
            # Read these now: the caller may have given an input's buffer for an output too.
            echoes = [(name, np.array(source(inputs))) for name, source in self._echoes]
            for call in self.calls:
                call()
            call = None
            for (name, port), target in zip(self._outputs, targets, strict=True):
                results[name] = port.drain(target)
                if target is None and name in given:
                    # Stored last, since mapping an input that it overlaps may rewrite the bytes.
                    echoes.append((name, results[name]))
            for port in self._parking:
                port.park()
        except BaseException as error:
            guard = self._guards[self.calls.index(call)] if call else port.guard if port else None
            if guard is None or not is_fault(error):
                raise
            raise guard.blame(error) from error
        for name, values in echoes:
            if name in given:
                store(values, given[name])
            results[name] = cast("Array", memory_of(given[name])) if name in given else values
        results.transfers = transfers
        return results

    @property
    def resident(self) -> Container[str]:
        """The names of the inputs that stay here from run to run."""
        return self._resident

    def read_resident(self, name: str) -> Array:
        """Return a copy of a resident input as it is now. It works after a failed run too."""
        for backend, factory in self._factories.items():
            _guarded(backend.guard("synchronize"), factory.synchronize)
        port = self._resident[name][1]
        with port.guard:
            return cast("Array", port.drain(None))

    def try_import(self, name: str, buffer: Buffer) -> Transfer:
        """Resolve one end without running, to see whether the buffer is imported."""
        ports = [port for _, port in (*self._inputs, *self._outputs) if port.name == name]
        if not ports:
            raise InputError(f'"{name}" cannot be imported: no layer touches it.')
        stale: dict[Callable[[], None], None] = {}
        with ports[0].guard:
            transfer = ports[0].resolve(buffer, stale, "")
            ports[0].park()
        for rebind in stale:
            rebind()
        return transfer

    def close(self) -> None:
        """Wait for the backends, then release everything, whatever fails on the way."""
        for backend, factory in self._factories.items():
            self._cleanup.callback(_guarded, backend.guard("synchronize"), factory.synchronize)
        self._factories = {}
        try:
            self._cleanup.close()
        finally:
            self.calls.clear()
            self.workloads.clear()
            self._rebinds.clear()
            self._inputs, self._outputs, self._parking, self._resident = [], [], [], {}

    @within_memory("a run")
    def _bind(self, profiled: bool, progress: Callable[[int, int], None] | None) -> None:
        plan, cleanup = self.plan, self._cleanup
        reserve_working(plan.budgets, list(self._backends.values()), cleanup)
        self._constants.reserve(plan.budgets)
        registry = BackendFactories(self._backends.values(), memory_managers=True)
        registry.acquire_memory()
        cleanup.callback(registry.release_memory)
        for backend in self._backends.values():
            with backend.guard("create_workload_factory"):
                factory = expect(
                    backend.instance.create_workload_factory(registry), IWorkloadFactory
                )
            self._factories[backend] = factory
            cleanup.callback(_guarded, backend.guard("closing a workload factory"), factory.close)
            with backend.guard("create_profiling_context"):
                profiler = factory.create_profiling_context() if profiled else None
                if profiler is not None:
                    self.profilers[backend.id] = expect(profiler, IBackendProfilingContext)
        self.table = HandleTable(plan, registry, self._factories, cleanup)
        for done, step in enumerate(plan.steps, 1):
            if bound := self._bind_step(step):
                self.steps.append(step)
                self.calls.append(bound[0])
                self._guards.append(bound[1])
            if progress:
                progress(done, len(plan.steps))
        for backend, factory in self._factories.items():
            _guarded(backend.guard("after_workloads_created"), factory.after_workloads_created)
        for index, end in enumerate(plan.inputs):
            if end.is_resident:
                self._resident[end.name] = index, self._port(end, "input", registry)
            elif end.slot:
                self._inputs.append((index, self._port(end, "input", registry)))
        self._outputs = [
            (end.name, self._port(end, "output", registry))
            for end in plan.outputs
            if end.slot and not end.is_resident
        ]
        self._parking = [port for _, port in (*self._inputs, *self._outputs) if port.may_park]
        self._no_results: dict[str, Any] = dict.fromkeys(end.name for end in plan.outputs)
        self._echoes = [(end.name, self._echo(end.tensor)) for end in plan.outputs if not end.slot]

    def _bind_step(self, step: Step) -> tuple[Call, Guard | None] | None:
        """Return the call, and its guard unless it names the culprit itself."""
        table = self.table
        match step:
            case Execute(node, backend_id):
                backend = self._backends[backend_id]
                guard, info = backend.guard("execute", node), self._info(node, backend)
                announce = self._announcer(node) if self._announcer else None
                if announce is not None:
                    announce()
                execute: Call = self._workload(info, backend).execute
                if announce is not None:
                    execute = functools.partial(_in_turn, announce, execute)
                if self._budget is None or not node.is_dynamic:
                    return execute, guard
                wait = functools.partial(_guarded, guard, self._factories[backend].synchronize)
                charge = functools.partial(self._budget.charge, info, wait)

                def within_limits() -> None:
                    charge()
                    _guarded(guard, execute)

                return within_limits, None
            case Wait(backend_id):
                backend = self._backends[backend_id]
                factory = self._factories[backend]
                waits = _overrides(factory, IWorkloadFactory, "synchronize")
                return (factory.synchronize, backend.guard("synchronize")) if waits else None
            case Copy(source, target):
                return table.copier(source, target), table.guard(target, "copying")
            case Map(slot):
                return lambda: table.handles[slot].map(), table.guard(slot, "map")
            case Unmap(slot):
                return lambda: table.handles[slot].unmap(), table.guard(slot, "unmap")

    def _info(self, node: Node, backend: Backend) -> WorkloadInfo:
        handles = self.table.handles
        variable = [tensor for tensor in node.inputs + node.outputs if not tensor.is_constant]
        slots = {tensor: self.plan.slot(tensor, backend.id) for tensor in variable}
        if isinstance(node.layer, Fused | PreCompiled):
            # Inside a substitution, the node's tensors are not those that its subgraph names.
            view = node.layer.subgraph
            pairs = zip(view.inputs + view.outputs, node.inputs + node.outputs, strict=True)
            slots |= {inner: slots[outer] for inner, outer in pairs if outer in slots}

        def handle(tensor: Tensor) -> ITensorHandle:
            if tensor in slots:
                return handles[slots[tensor]]
            return self._constant(tensor, backend)

        scratch = handles[self.plan.scratch[node]] if node in self.plan.scratch else None
        constants = self._constants
        shared, packed = (
            constants.prepared(node, backend),
            functools.partial(constants.packed, backend),
        )
        return WorkloadInfo(
            node, handle, scratch, shared=shared, packed=packed, lock=constants.lock
        )

    def _workload(self, info: WorkloadInfo, backend: Backend) -> IWorkload:
        node = info.node
        with backend.guard("create_workload", node):
            workload = expect(self._factories[backend].create_workload(node.layer, info), IWorkload)
        self.workloads[node] = workload
        if _overrides(workload, IWorkload, "rebind"):
            guard = backend.guard("rebind", node)
            self._rebinds[node] = functools.partial(_guarded, guard, workload.rebind, info)
        return workload

    def _constant(self, tensor: Tensor, backend: Backend) -> ITensorHandle:
        if tensor.value is None:
            raise Error(f'"{tensor.name}" is not an input or output of this layer, nor a constant')
        if backend.preferences:
            return self._constants.handle(tensor, tensor.value, backend)
        # A Legacy handle belongs to a workload factory, and so to one context.
        if (tensor, backend) not in self._legacy_constants:
            handle = self._factories[backend].create_tensor_handle(tensor.info)
            self._cleanup.callback(release, handle, backend.guard("release of a Legacy handle"))
            with backend.guard(f"storing a constant in {tensor.info.nbytes} bytes"):
                handle.allocate()
                handle.copy_in_from(tensor.value)
            self._legacy_constants[tensor, backend] = handle
        return self._legacy_constants[tensor, backend]

    def _port(
        self, end: End, direction: Literal["input", "output"], registry: BackendFactories
    ) -> Port:
        assert end.slot is not None
        storage, routes = self.plan.storage, self.plan.routes
        root = storage.root(end.slot)
        users = [n for slot in storage.family(root) for n in routes[slot.tensor].users(slot)]
        users = [node for node in users if node in self.workloads]
        obstacle = end.obstacle
        if not obstacle and (fixed := [node for node in users if node not in self._rebinds]):
            obstacle = f"the workload of {fixed[0]} does not implement rebind"
        importers = [registry.resolve(factory_id) for factory_id in end.importers]
        rebinds = [] if obstacle else [self._rebinds[node] for node in users]
        port = Port(end, direction, (end.slot, root), self.table, importers, rebinds, obstacle)
        port.descriptor_importer = next(filter(registry.takes_descriptors, importers), None)
        self._cleanup.callback(port.close)
        return port

    def _echo(self, tensor: Tensor) -> Callable[[Sequence[Buffer]], Any]:
        """Return how to get an output that no layer writes: it is a constant or an input."""
        if tensor.value is not None:
            return lambda inputs: tensor.value
        index = self.plan.graph.inputs.index(tensor)
        return lambda inputs: on_host(inputs[index]).astype(tensor.dtype.numpy, copy=False)

    @staticmethod
    def _overlap(name: str, inputs: Sequence[Buffer], outputs: Mapping[str, Buffer]) -> str:
        others = [*inputs, *(buffer for other, buffer in outputs.items() if other != name)]
        overlaps = any(may_overlap(outputs[name], other) for other in others)
        return "it may overlap another of the run's buffers" if overlaps else ""


def _overrides(instance: object, interface: type, method: str) -> bool:
    return getattr(getattr(instance, method), "__func__", None) is not getattr(interface, method)


def _in_turn(first: Call, second: Call) -> None:
    first()
    second()


def _guarded(guard: Guard, call: Callable[..., object], *arguments: object) -> None:
    try:
        call(*arguments)
    except BaseException as error:
        if is_fault(error):
            raise guard.blame(error) from error
        raise
