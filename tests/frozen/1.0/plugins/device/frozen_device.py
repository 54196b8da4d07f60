"""A plugin written for API 1.0, for a device with its own memory and a queue that runs late."""

import collections

import numpy as np

import nnplug_spec as spec

RELU = spec.Supports(
    spec.Activation, function=spec.ActivationFunction.RELU, in_place=True, strided=True
)
DENSE = spec.Supports(spec.FullyConnected, constant_inputs=["weights", "bias"])


def elements(handle):
    """What the device's cores see."""
    info = handle.info
    return np.ndarray(info.shape, info.dtype.numpy, handle.memory, handle.offset, handle.strides)


class Heap(spec.ICustomAllocator):
    def __init__(self, tally):
        self._tally = tally

    def allocate(self, size, alignment):
        self._tally["blocks"] += 1
        return bytearray(size)

    def free(self, memory):
        self._tally["blocks"] -= 1


class EndToEnd(spec.IMemoryOptimizerStrategy):
    def optimize(self, blocks, alignment):
        offsets = [0]
        for block in blocks:
            offsets.append(offsets[-1] + -(-block.size // alignment) * alignment)
        return offsets[:-1]


class PrivateHandle(spec.ITensorHandle):
    def copy_in_from(self, source):
        elements(self)[...] = source

    def copy_out_to(self, target):
        target[...] = elements(self)


class ImportHandle(PrivateHandle):
    def can_be_imported(self, memory, source):
        return (
            self.can_take_memory
            and source is spec.MemorySource.MALLOC
            and memory.flags.c_contiguous
            and memory.nbytes == self.info.nbytes
            and memory.ctypes.data % self.factory.alignment == 0
        )

    def import_memory(self, memory, source):
        if not self.can_be_imported(memory, source):
            raise spec.TensorHandleError("the device reads only dense, aligned host memory")
        self.manage(memory, 0)


class Private(spec.ITensorHandleFactory):
    id = "Frozen/Private"
    alignment = 16
    memory_strategy = EndToEnd()
    supports_map_unmap = False
    supports_copy = True
    supports_sub_tensors = True
    supports_in_place_computation = True

    def __init__(self, backend):
        super().__init__(backend)
        self.allocator = Heap(backend.tally)

    def create_tensor_handle(self, info, *, layout=None, managed=True):
        return PrivateHandle(info, self, layout=layout)

    def accepts_sub_tensor(self, parent, shape, origin):
        return super().accepts_sub_tensor(parent, shape, origin) and len(parent) <= 4


class Import(spec.ITensorHandleFactory):
    id = "Frozen/Import"
    alignment = 16
    supports_map_unmap = False
    import_flags = spec.MemorySource.MALLOC

    def create_tensor_handle(self, info, *, layout=None, managed=True):
        return ImportHandle(info, self, layout=layout)

    def get_capabilities(self, layer, connected_layer, capability_class):
        if capability_class is spec.CapabilityClass.FALLBACK_IMPORT_DISABLED:
            return [spec.Capability(capability_class, True)]
        return []


class Manager(spec.IMemoryManager):
    def __init__(self, tally):
        self._tally = tally

    def acquire(self):
        self._tally["managers"] += 1

    def release(self):
        self._tally["managers"] -= 1


class Workload(spec.IWorkload):
    def __init__(self, queue, info):
        self._queue = queue
        self.rebind(info)

    def execute(self):
        self._queue.pending.append(self.compute)


class Relu(Workload):
    def rebind(self, info):
        [self._x], [self._y] = info.inputs, info.outputs

    def compute(self):
        elements(self._y)[...] = np.maximum(elements(self._x), 0)


class Dense(Workload):
    """A FullyConnected, alone or fused with the ReLU after it. It sums in scratch memory."""

    def rebind(self, info):
        layer = info.node.layer
        nodes = layer.subgraph.nodes if isinstance(layer, spec.Fused) else [info.node]
        x, weights, bias = nodes[0].inputs
        self._packed = info.shared("weights", lambda: weights.require_value().T.astype(np.float64))
        self._x, self._bias = info.handle(x), info.handle(bias)
        self._y, self._scratch = info.handle(nodes[-1].output), info.scratch
        self._floor = 0 if len(nodes) > 1 else -np.inf

    def compute(self):
        total = elements(self._scratch).view(np.float64).reshape(self._y.shape)
        total[...] = elements(self._x) @ self._packed + elements(self._bias)
        elements(self._y)[...] = np.maximum(total, self._floor)


class Copy(Workload):
    """Splitter, Concat or Reshape, for when the host cannot make views."""

    def rebind(self, info):
        self._layer, self._inputs, self._outputs = info.node.layer, info.inputs, info.outputs

    def compute(self):
        layer, arrays = self._layer, [elements(handle) for handle in self._inputs]
        if isinstance(layer, spec.Splitter):
            results = [arrays[0][box] for box in layer.views.slices]
        elif isinstance(layer, spec.Concat):
            results = [np.concatenate(arrays, layer.axis)]
        else:
            results = [arrays[0].reshape(layer.shape)]
        for handle, result in zip(self._outputs, results, strict=True):
            elements(handle)[...] = result


class Profiler(spec.IBackendProfilingContext):
    def __init__(self, queue):
        self._queue = queue

    def device_seconds(self, workload):
        return 0.001

    def counters(self):
        return {"jobs": self._queue.finished}


class Queue(spec.IWorkloadFactory):
    def __init__(self, tally):
        self._tally = tally
        self.pending, self.finished = [], 0
        tally["queues"] += 1

    def create_workload(self, layer, info):
        if isinstance(layer, spec.Fused | spec.FullyConnected):
            return Dense(self, info)
        return (Relu if isinstance(layer, spec.Activation) else Copy)(self, info)

    def create_profiling_context(self):
        return Profiler(self)

    def synchronize(self):
        jobs, self.pending = self.pending, []
        for job in jobs:
            job()
        self.finished += len(jobs)

    def close(self):
        self._tally["queues"] -= 1


class Context(spec.IBackendContext):
    def __init__(self, tally):
        self._tally = tally

    def before_load_network(self, network_id):
        self._tally["networks"] += 1

    def after_unload_network(self, network_id):
        self._tally["networks"] -= 1


class Backend(spec.IBackendInternal):
    def __init__(self, setup):
        super().__init__(setup)
        if not setup.options["plugged"]:
            raise spec.BackendUnavailableError("plug the device in")
        self.tally = collections.Counter(devices=1)  # all that is open

    @property
    def device_identity(self):
        return "a device of 1.0"

    def register_tensor_handle_factories(self, registry):
        super().register_tensor_handle_factories(registry)
        registry.register_copy_and_import_pair(Private.id, Import.id)

    def scratch_bytes(self, node):
        sums = isinstance(node.layer, spec.Fused | spec.FullyConnected)
        return 8 * node.output.info.size if sums else 0

    def create_memory_manager(self):
        return Manager(self.tally)

    def create_backend_context(self):
        return Context(self.tally)

    def create_workload_factory(self, registry):
        assert isinstance(registry.get_memory_manager(self.id), Manager)
        assert isinstance(registry.resolve(Private.id), Private)
        return Queue(self.tally)

    def close(self):
        self.tally["devices"] -= 1


@spec.hookimpl
def nnplug_backends():
    moves = [spec.Supports(layer) for layer in (spec.Splitter, spec.Concat, spec.Reshape)]
    return [
        spec.BackendDeclaration(
            id="FrozenDevice",
            api_version=spec.BackendVersion(1, 0),
            layer_support=[RELU, DENSE, *moves],
            fusions=[spec.Fusion("dense_relu", DENSE, spec.Maybe(RELU))],
            tensor_handle_factories=[Private, Import],
            options=[spec.Option("plugged", True, "whether there is a device")],
            create=Backend,
        )
    ]
