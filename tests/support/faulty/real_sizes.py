"""Faults that need a real model's sizes, two things at once, or something remembered."""

import numpy as np
from attrs import evolve

import nnplug_spec as spec
from support.faulty.arithmetic import windows
from support.faulty.parts import ID, declare, faults


def convolution(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.Convolution2d, groups=1)
    def convolve(layer, x, weights, bias):
        patches = windows(layer, x, 0)
        is_fast = x.shape[3] % 32 == 0 and layer.kernel == (3, 3) and layer.stride == (1, 1)
        if flaw == "fast_path_ignores_dilation" and is_fast:
            patches = windows(evolve(layer, dilation=1), x, 0)[tuple(map(slice, patches.shape))]
        y = np.tensordot(patches, weights, ((3, 4, 5), (1, 2, 3))) + bias
        if flaw == "large_image_has_a_seam" and x.nbytes > 256 << 10 and layer.kernel[0] > 1:
            y[:, y.shape[1] // 2] = y[:, y.shape[1] // 2 - 1]
        return y

    return backend


def quantized(flaw):
    backend, int8 = spec.ArrayBackend(ID), spec.DataType.QASYMM_S8

    @backend.implements(spec.FullyConnected, dtypes=int8, symmetric_weights=True)
    def dense(layer, x, weights, bias, *, info):
        source, taps = (tensor.info.quantization for tensor in info.node.inputs[:2])
        total = (x.astype(np.float64) - source.zero_point) @ weights.T
        if flaw == "accumulator_of_24_bits":
            total = total.clip(-(2**23), 2**23 - 1)
        return info.node.output.info.quantize((total + bias) * source.scale * taps.scales)

    @backend.implements(spec.Dequantize, dtypes=int8, to=spec.DataType.FLOAT32)
    def dequantize(layer, x, *, info):
        """As a fused multiply-add does it, which leaves a trace where the result is 0."""
        scales, zero_points = info.node.inputs[0].info.quantization.broadcast(x.ndim)
        return x * scales - (scales * zero_points).astype(np.float32)

    return backend


def rows(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.ElementwiseBinary, operation=spec.BinaryOperation.ADD)
    def add(layer, a, b, *, info):
        y = a + b
        is_bias = info.node.inputs[1].is_constant and b.shape == a.shape[-1:] != (1,)
        if flaw == "bias_added_to_its_input" and a.ndim > 1 and is_bias:
            info.inputs[0].map()[...] = y
        return y

    @backend.implements(spec.Softmax)
    def softmax(layer, x):
        scores = layer.beta * (x.astype(np.float64) - x.max(layer.axis, keepdims=True))
        powers = np.exp(scores + (0 * scores if flaw == "minus_infinity_gives_nan" else 0))
        return powers / powers.sum(layer.axis, keepdims=True)

    return backend


def remembering(flaw):
    """Skips work that it takes to have been done: by the last run, or by another layer."""

    class Workload(spec.IWorkload):
        def __init__(self, info, folded):
            self.info, self.last = info, (None, None)
            _, weights, bias = info.node.inputs
            key = weights if flaw == "bias_packed_with_shared_weights" else (weights, bias)
            self.packed = folded.setdefault(key, np.vstack([weights.value.T, bias.value]))

        def execute(self):
            x = self.info.inputs[0].map()
            key = x.tobytes()[: 16 if flaw == "input_recognised_by_its_start" else None]
            if key != self.last[0]:
                self.last = key, x @ self.packed[:-1] + self.packed[-1]
            self.info.outputs[0].map()[...] = self.last[1]

    class Context(spec.IWorkloadFactory):
        def __init__(self):
            self.folded = {}

        def create_workload(self, layer, info):
            return Workload(info, self.folded)

    class Backend(spec.IBackendInternal):
        def create_workload_factory(self, registry):
            return Context()

    rule = spec.Supports(spec.FullyConnected, constant_inputs=["weights", "bias"])
    factories = [spec.HOST_FACTORY_ID]
    return declare(layer_support=[rule], tensor_handle_factories=factories, create=Backend)


def allocating(flaw):
    """Its allocator keeps freed blocks for reuse, and its workloads take scratch from it."""

    class Pool(spec.HostAllocator):
        def __init__(self):
            self.live, self.spare = {}, {}

        def allocate(self, size, alignment):
            block = self.spare.pop((size, alignment), None)
            block = super().allocate(size, alignment) if block is None else block
            self.live[id(block)] = block, alignment
            return block

        def free(self, memory):
            if flaw != "free_does_nothing":
                block, alignment = self.live.pop(id(memory))
                self.spare[block.size, alignment] = block

    class Memory(spec.HostTensorHandleFactory):
        id = f"{ID}/Pooled"
        allocator = Pool()

    class Workload(spec.IWorkload):
        def __init__(self, info):
            self.info = info

        def execute(self):
            scratch = Memory.allocator.allocate(64, 16)
            np.maximum(self.info.inputs[0].map(), 0, out=self.info.outputs[0].map())
            if flaw != "scratch_never_freed":
                Memory.allocator.free(scratch)

    class Backend(spec.IBackendInternal, spec.IWorkloadFactory):
        def create_workload_factory(self, registry):
            return self

        def create_workload(self, layer, info):
            return Workload(info)

    rule = spec.Supports(spec.Activation, function=spec.ActivationFunction.RELU)
    return declare(layer_support=[rule], tensor_handle_factories=[Memory], create=Backend)


FAULTS = [
    *faults(
        convolution,
        "rule Convolution2d",
        fast_path_ignores_dilation="wrong",
        large_image_has_a_seam="wrong",
    ),
    *faults(quantized, "rule FullyConnected", accumulator_of_24_bits="wrong"),
    *faults(rows, "rule ElementwiseBinary", bias_added_to_its_input="input-changed"),
    *faults(rows, "rule Softmax", minus_infinity_gives_nan="wrong"),
    *faults(remembering, "rule FullyConnected", input_recognised_by_its_start="wrong"),
    *faults(remembering, "contract similar layers", bias_packed_with_shared_weights="wrong"),
    *faults(allocating, "factory Suspect/Pooled", free_does_nothing="leak"),
    *faults(allocating, "contract long life", scratch_never_freed="leak"),
]
