"""Backends on simulated memory that is as unforgiving as the contract allows.

A guarded memory keeps its real bytes apart from what the host sees, and reconciles the two only on
map and unmap. A late backend does no work until it is waited for. Fresh memory is poisoned.
"""

import functools

import numpy as np
from attrs import frozen

import nnplug_spec as spec
from nnplug_spec import MemorySource

MALLOC = MemorySource.MALLOC


@frozen
class Memory:
    """How one mock factory behaves."""

    id: str
    mappable: bool = True
    copyable: bool = False
    coherent: bool = False
    imports: MemorySource = MemorySource.UNDEFINED
    exports: MemorySource = MemorySource.UNDEFINED
    views: bool = False
    in_place: bool = False
    pooled: bool = True
    alignment: int = 4
    padded_for: tuple = ()
    ends_only: bool = False


class Block:
    def __init__(self, visible, guarded):
        self.visible = visible
        self.real = visible.copy() if guarded else visible


class Allocator(spec.ICustomAllocator):
    def __init__(self, guarded, live):
        self.guarded, self.live = guarded, live

    def allocate(self, size, alignment):
        visible = spec.HostAllocator().allocate(size, alignment)
        visible[:] = 0xFF
        block = Block(visible, self.guarded)
        self.live.add(block)
        return block

    def free(self, memory):
        self.live.remove(memory)


class Handle(spec.ITensorHandle):
    mapped = 0

    def _array(self, raw):
        return np.ndarray(self.shape, self.info.dtype.numpy, raw, self.offset, self.strides)

    @property
    def real(self):
        assert not self.mapped or self.factory.coherent, "a workload touched a mapped handle"
        return self._array(self.memory.real)

    def allocate(self):
        self.allocate_from(self.factory.source, self.factory.alignment)

    def map(self, blocking=True):
        assert self.factory.supports_map_unmap, "mapped a handle that cannot be"
        self.mapped += 1
        visible = self._array(self.memory.visible)
        if visible.flags.writeable:
            visible[...] = self._array(self.memory.real)
        return visible

    def unmap(self):
        assert self.mapped, "unmapped a handle that was not mapped"
        self.mapped -= 1
        if self.memory.real is not self.memory.visible:
            self._array(self.memory.real)[...] = self._array(self.memory.visible)

    def copy_in_from(self, source):
        assert self.factory.supports_map_unmap or self.factory.supports_copy
        self._array(self.memory.real)[...] = source

    def copy_out_to(self, target):
        assert self.factory.supports_map_unmap or self.factory.supports_copy
        target[...] = self._array(self.memory.real)

    def can_be_imported(self, memory, source):
        return (
            source in self.factory.import_flags and not memory.ctypes.data % self.factory.alignment
        )

    def import_memory(self, memory, source):
        assert self.can_be_imported(memory, source) and memory.flags.c_contiguous
        self.manage(Block(memory.reshape(-1).view(np.uint8), self.factory.guarded), 0)

    def export_memory(self, source):
        assert source in self.factory.export_flags
        return self._array(self.memory.visible)


class Factory(spec.ITensorHandleFactory):
    def __init__(self, memory, live=None):
        self.memory, self.id, self.alignment = memory, memory.id, memory.alignment
        self.supports_map_unmap, self.supports_copy = memory.mappable, memory.copyable
        self.coherent = memory.coherent and memory.mappable
        self.guarded = memory.mappable and not memory.coherent
        self.import_flags, self.export_flags = memory.imports, memory.exports
        self.supports_sub_tensors = memory.views
        self.supports_in_place_computation = memory.in_place
        self.source = Allocator(self.guarded, set() if live is None else live)
        self.allocator = self.source if memory.pooled else None

    def create_tensor_handle(self, info, *, layout=None, managed=True):
        return Handle(info, self, layout=layout)

    def get_capabilities(self, layer, connected_layer, capability_class):
        holds = {
            spec.CapabilityClass.PADDING_REQUIRED: layer.type in self.memory.padded_for,
            spec.CapabilityClass.FALLBACK_IMPORT_DISABLED: self.memory.ends_only,
        }
        return [spec.Capability(capability_class, holds[capability_class])]


def _softmax(layer, x):
    return [np.exp(x) / np.exp(x).sum(layer.axis, keepdims=True)]


_BINARY = {spec.BinaryOperation.ADD: np.add, spec.BinaryOperation.SUB: np.subtract}
KERNELS = {
    spec.Activation: lambda layer, x: [np.maximum(x, 0)],
    spec.ElementwiseUnary: lambda layer, x: [-x],
    spec.ElementwiseBinary: lambda layer, a, b: [_BINARY[layer.operation](a, b)],
    spec.Reshape: lambda layer, x: [x.reshape(layer.shape)],
    spec.Splitter: lambda layer, x: [x[index] for index in layer.views.slices],
    spec.Concat: lambda layer, *parts: [np.concatenate(parts, layer.axis)],
    spec.Softmax: _softmax,
}
FIELDS = {
    spec.Activation: {"function": spec.ActivationFunction.RELU},
    spec.ElementwiseUnary: {"operation": spec.UnaryOperation.NEG},
    spec.ElementwiseBinary: {"operation": list(_BINARY)},
}


def compute(node, inputs):
    """Run a node, or all the layers that it stands for."""
    if not isinstance(node.layer, spec.Fused | spec.PreCompiled):
        return KERNELS[type(node.layer)](node.layer, *inputs)
    view = node.layer.subgraph
    values = dict(zip(view.inputs, inputs, strict=True))
    for inner in view.nodes:
        results = compute(inner, [values.get(tensor, tensor.value) for tensor in inner.inputs])
        values.update(zip(inner.outputs, results, strict=True))
    return [values[tensor] for tensor in view.outputs]


def _bytes_of(handle):
    return handle.real if isinstance(handle, Handle) else handle.map()


class FixedWorkload(spec.IWorkload):
    def __init__(self, factory, info):
        self.factory, self.node = factory, info.node
        self.inputs, self.outputs = info.inputs, info.outputs

    def execute(self):
        self.factory.queue.append(self._work)
        if not self.factory.backend.late:
            self.factory.synchronize()

    def _work(self):
        inputs = [_bytes_of(handle) for handle in self.inputs]
        outputs = [_bytes_of(handle) for handle in self.outputs]
        self.factory.backend.log.append((self.node.name, inputs, outputs))
        for output, result in zip(outputs, compute(self.node, inputs), strict=True):
            output[...] = result


class Workload(FixedWorkload):
    def rebind(self, info):
        self.inputs, self.outputs = info.inputs, info.outputs


class WorkloadFactory(spec.IWorkloadFactory):
    def __init__(self, backend):
        self.backend, self.queue = backend, []

    def create_workload(self, layer, info):
        return (Workload if self.backend.rebinds else FixedWorkload)(self, info)

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()


class Backend(spec.IBackendInternal):
    def __init__(self, setup, *, own, pairs, late, rebinds, optimize, log, live):
        super().__init__(setup)
        self.own, self.pairs, self.late, self.rebinds = own, pairs, late, rebinds
        self.optimize, self.log, self.live = optimize, log, live

    def register_tensor_handle_factories(self, registry):
        for memory in self.own:
            if registry.get(memory.id) is None:
                registry.register_factory(Factory(memory, self.live))
        for pair in self.pairs:
            registry.register_copy_and_import_pair(*pair)

    def create_workload_factory(self, registry):
        return WorkloadFactory(self)

    def optimize_subgraph_view(self, subgraph):
        return (self.optimize or super().optimize_subgraph_view)(subgraph)


def mock_backend(
    id,
    memories=(spec.HOST_FACTORY_ID,),
    *,
    layers=KERNELS,
    when=None,
    strided=False,
    late=False,
    rebinds=True,
    pairs=(),
    optimize=None,
    log=None,
    live=None,
    **declared,
):
    """Declare a backend. `log` gains each executed layer, and `live` holds unfreed blocks."""
    rules = [
        spec.Supports(
            layer, when=when, strided=strided, in_place=layer.elementwise, **FIELDS.get(layer, {})
        )
        for layer in layers
    ]
    create = functools.partial(
        Backend,
        own=[memory for memory in memories if isinstance(memory, Memory)],
        pairs=pairs,
        late=late,
        rebinds=rebinds,
        optimize=optimize,
        log=[] if log is None else log,
        live=set() if live is None else live,
    )
    return spec.BackendDeclaration(
        id=id,
        api_version=spec.BackendVersion(1, 0),
        layer_support=rules,
        tensor_handle_factories=[getattr(memory, "id", memory) for memory in memories],
        create=create,
        **declared,
    )
