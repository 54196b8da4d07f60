"""A plugin written for API 1.1, for a device with a small memory that imports descriptors."""

import collections
import mmap

import numpy as np

import nnplug_spec as spec

MATRIX = ["weights", "scales", "zero_points"]


def elements(handle):
    """What the device's cores see."""
    info = handle.info
    return np.ndarray(info.shape, info.dtype.numpy, handle.memory, handle.offset, handle.strides)


class Heap(spec.ICustomAllocator):
    """It holds the host to the limits that the factory states."""

    def __init__(self, capacity, largest_block):
        self.capacity, self.largest_block, self._sizes = capacity, largest_block, {}

    @property
    def used(self):
        return sum(self._sizes.copy().values())

    def allocate(self, size, alignment):
        if size > min(self.largest_block, self.capacity - self.used):
            raise MemoryError(f"the device has no block of {size} bytes")
        memory = bytearray(size)
        self._sizes[id(memory)] = size
        return memory

    def free(self, memory):
        del self._sizes[id(memory)]


class Handle(spec.ITensorHandle):
    def copy_in_from(self, source):
        elements(self)[...] = source

    def copy_out_to(self, target):
        target[...] = elements(self)

    def can_be_imported(self, memory, source):
        return (
            self.can_take_memory
            and source is spec.MemorySource.DMA_BUF
            and isinstance(memory, spec.DmaBuf)
            and memory.offset % self.factory.alignment == 0
        )

    def import_memory(self, memory, source):
        if not self.can_be_imported(memory, source):
            raise spec.TensorHandleError("the device imports only aligned descriptors")
        self.manage(mmap.mmap(memory.fd, memory.offset + self.info.nbytes), memory.offset)


class Memory(spec.ITensorHandleFactory):
    id = "Frozen/Memory"
    alignment = 16
    supports_map_unmap = False
    supports_copy = True
    supports_in_place_computation = True
    import_flags = spec.MemorySource.DMA_BUF

    def __init__(self, backend):
        super().__init__(backend)
        self.allocator = backend.heap
        self.capacity_bytes = backend.heap.capacity
        self.largest_block_bytes = backend.heap.largest_block

    def create_tensor_handle(self, info, *, layout=None, managed=True):
        return Handle(info, self, layout=layout)


class Codes(spec.IDeviceResource):
    """A matrix on the device, which reads one code from each byte."""

    def __init__(self, backend, weights, bits):
        codes = weights[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        self._heap, self._memory = backend.heap, backend.heap.allocate(codes.size, Memory.alignment)
        self.array = np.frombuffer(self._memory, np.uint8).reshape(*weights.shape[:2], -1)
        self.array[...] = codes.reshape(self.array.shape)
        backend.tally["matrices"] += 1

    def release(self):
        self._heap.free(self._memory)
        del self.array


class Dense(spec.IWorkload):
    def __init__(self, backend, info):
        bits, weights = info.node.layer.bits, info.node.inputs[1]
        self._codes = info.packed([weights], bits, lambda: Codes(backend, weights.value, bits))
        self.rebind(info)

    def rebind(self, info):
        x, _, *others = info.node.inputs
        self._inputs, [self._output] = [info.handle(each) for each in (x, *others)], info.outputs

    def execute(self):
        x, scales, zero_points, bias = (elements(h).astype(np.float64) for h in self._inputs)
        matrix = (self._codes.array - zero_points[..., None]) * scales[..., None]
        elements(self._output)[...] = x @ matrix.reshape(len(bias), -1).T + bias


class Update(spec.IWorkload):
    def __init__(self, backend, info):
        self._tally, self._axis = backend.tally, info.node.layer.axis
        self.rebind(info)

    def rebind(self, info):
        self._handles = *info.inputs, *info.outputs

    def execute(self):
        cache, update, starts, output = map(elements, self._handles)
        if np.shares_memory(cache, output):
            self._tally["updates in place"] += 1
        else:
            output[...] = cache
        for item, start in enumerate(starts.tolist()):
            items = slice(item, item + 1) if len(starts) > 1 else slice(None)
            target, source = (np.moveaxis(x[items], self._axis, 0) for x in (output, update))
            first, end = max(start, 0), min(start + len(source), len(target))
            if first < end:
                target[first:end] = source[first - start : end - start]


class Workloads(spec.IWorkloadFactory):
    def __init__(self, backend):
        self._backend = backend

    def create_workload(self, layer, info):
        return (Update if isinstance(layer, spec.CacheUpdate) else Dense)(self._backend, info)


class Backend(spec.IBackendInternal):
    def __init__(self, setup):
        super().__init__(setup)
        self.heap = Heap(setup.options["capacity"], setup.options["largest_block"])
        self.tally = collections.Counter()

    @property
    def device_identity(self):
        return "a device of 1.1"

    def weight_bytes(self, node):
        if isinstance(node.layer, spec.CacheUpdate):
            return None
        _, weights, *others = node.inputs
        constants = sum(tensor.info.nbytes for tensor in others if tensor.is_constant)
        return weights.info.size * 8 // node.layer.bits + constants

    def create_workload_factory(self, registry):
        return Workloads(self)


@spec.hookimpl
def nnplug_backends():
    return [
        spec.BackendDeclaration(
            id="FrozenDevice",
            api_version=spec.BackendVersion(1, 1),
            layer_support=[
                spec.Supports(spec.CacheUpdate, in_place=True),
                spec.Supports(spec.BlockQuantizedFullyConnected, constant_inputs=MATRIX),
            ],
            tensor_handle_factories=[Memory],
            options=[
                spec.Option("capacity", 1 << 28, "the bytes that the device has"),
                spec.Option("largest_block", 1 << 26, "the bytes that one block may have"),
            ],
            create=Backend,
        )
    ]
