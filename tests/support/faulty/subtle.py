"""Faults that need a rare size, value or pair of layers to show, as most that ship do."""

import attrs
import numpy as np

import nnplug_spec as spec
from support.faulty.arithmetic import (
    INT8,
    as_matrices,
    fixed_point,
    multipliers,
    shifted,
    stored,
    windows,
)
from support.faulty.parts import ID, declare, faults

_SUBTRACT = spec.Supports(spec.ElementwiseBinary, operation=spec.BinaryOperation.SUB)


def integer_dense(flaw):
    backend, folded = spec.ArrayBackend(ID), {}

    @backend.implements(
        spec.FullyConnected,
        dtypes=INT8,
        constant_inputs=["weights", "bias"],
        symmetric_weights=True,
    )
    def dense(layer, x, weights, bias, *, info):
        node, wide = info.node, weights.astype(np.int64)
        offset = bias - node.inputs[0].info.quantization.zero_point * wide.sum(1)
        if flaw == "folded_bias_kept_by_its_weights":
            offset = folded.setdefault(node.inputs[1], offset)
        sums = x.astype(np.int64) @ wide.T
        if flaw == "sign_trick_overflows_on_the_lowest_weight":
            # |x| * sign(x) * w, where negating -128 in a byte gives -128.
            sums += np.minimum(x, 0).astype(np.int64) @ (256 * (weights == -128)).T
        mantissa, shift = fixed_point(multipliers(node))
        if flaw == "no_shift_to_the_left":
            shift = np.maximum(shift, 31)
        if flaw == "shift_wraps_for_a_dead_channel":
            shift = np.where(shift > 31, 31 + (shift - 31) % 16, shift)
        return stored(node, shifted((sums + offset) * mantissa, shift))

    return backend


def convolution(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.Convolution2d, groups=1)
    def convolve(layer, x, weights, bias):
        if flaw == "dilation_held_in_two_bits":
            rows, columns = (np.arange(k) for k in layer.kernel)
            tall, wide = ((d - 1) % 4 + 1 for d in layer.dilation)
            spread = np.zeros((len(weights), *layer.extent, x.shape[3]), np.float32)
            spread[:, rows[:, None] * tall, columns * wide] = weights
            layer, weights = attrs.evolve(layer, kernel=layer.extent, dilation=1), spread
        patches, matrix = as_matrices(layer, x, weights)
        y = patches @ matrix.T + bias
        if flaw == "pruned_filters_lose_their_bias":
            y[..., ~matrix.any(1)] = 0
        is_usual = (layer.kernel, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
        is_worth_it = is_usual and min(*weights.shape[::3], *y.shape[1:3]) >= 8
        if flaw == "fast_path_repeats_an_odd_column" and is_worth_it and y.shape[2] % 2:
            y[:, :, -1] = y[:, :, -2]
        if flaw == "last_tile_of_many_channels_dropped" and x.shape[3] > 256:
            kept = x.shape[3] // 16 * 16
            patches, matrix = as_matrices(layer, x[..., :kept], weights[..., :kept])
            y = patches @ matrix.T + bias
        return y

    return backend


def integer_pooling(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(
        spec.Pooling2d, dtypes=spec.DataType.QASYMM_U8, algorithm=spec.PoolingAlgorithm.AVERAGE
    )
    def average(layer, x, *, info):
        code, inside = info.node.inputs[0].info.quantization, np.ones_like(x, np.int64)
        total = np.uint16 if flaw == "window_summed_in_16_bits" else np.int64
        counts = windows(layer, inside).sum((3, 4))
        sums = windows(layer, x).sum((3, 4), total) - counts * code.zero_point
        divisor = np.prod(layer.kernel) if layer.count_padding else counts
        return info.node.output.info.quantize(code.scale * sums / divisor)

    return backend


def integer_functions(flaw):
    backend, tables = spec.ArrayBackend(ID), {}

    @backend.implements(spec.Activation, dtypes=INT8, function=spec.ActivationFunction.TANH)
    def tanh(layer, x, *, info):
        source, target = info.node.inputs[0].info, info.node.output.info
        key = source.quantization, target.quantization
        if flaw == "table_kept_by_scales_alone":
            key = tuple(code.scale for code in key)
        if key not in tables:
            tables[key] = target.quantize(np.tanh(source.dequantize(np.arange(-128, 128))))
        return tables[key][x.astype(np.int64) + 128]

    @backend.implements(spec.Activation, dtypes=INT8, function=spec.ActivationFunction.RELU)
    def relu(layer, x, *, info):
        source, target = info.node.inputs[0].info, info.node.output.info
        is_alike = source.quantization.scale == target.quantization.scale
        if flaw == "equal_scales_taken_for_equal_codes" and is_alike:
            return np.maximum(x, source.quantization.zero_point)
        return target.quantize(np.maximum(source.dequantize(x), 0))

    return backend


def movement(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.Concat)
    def concat(layer, *parts, info, out):
        ends = np.cumsum([part.shape[layer.axis] for part in parts])
        keys = info.node.inputs if flaw == "offsets_kept_by_tensor" else range(len(parts))
        jobs = list(dict(zip(keys, zip(parts, ends, strict=True), strict=True)).values())
        for part, end in jobs[: 8 if flaw == "descriptor_holds_eight_inputs" else None]:
            np.moveaxis(out, layer.axis, 0)[end - part.shape[layer.axis] : end] = np.moveaxis(
                part, layer.axis, 0
            )

    @backend.implements(spec.Gather, axis=0)
    def gather(layer, x, indices):
        indices = indices.astype(np.int16) if flaw == "indices_held_in_16_bits" else indices
        indices = indices.astype(np.int64)
        return x[np.clip(np.where(indices < 0, indices + len(x), indices), 0, len(x) - 1)]

    return backend


def compiler(flaw):
    """Compiles subtractions into a list of slots, and keeps what it has compiled."""
    programs = {}

    def compile(part):
        tensors = [*part.inputs, *_constants(part), *(node.output for node in part.nodes)]
        steps = tuple(tuple(map(tensors.index, node.inputs)) for node in part.nodes)
        program = steps, tuple(map(tensors.index, part.outputs))
        key = tuple(t.info for t in tensors), len(part.inputs), program[1]
        return programs.setdefault(key if flaw == "key_omits_the_wiring" else program, program)

    class Workload(spec.IWorkload):
        def __init__(self, layer, info):
            self.layer, self.info = layer, info

        def execute(self):
            values = [handle.map() for handle in self.info.inputs]
            values += [tensor.value for tensor in _constants(self.layer.subgraph)]
            steps, outputs = self.layer.payload
            for a, b in steps:
                values.append(values[a] - values[b])
            for handle, slot in zip(self.info.outputs, outputs, strict=True):
                handle.map()[...] = values[slot]

    class Backend(spec.IBackendInternal, spec.IWorkloadFactory):
        def optimize_subgraph_view(self, subgraph):
            return spec.OptimizationViews().add_precompiled(subgraph, compile(subgraph))

        def create_workload_factory(self, registry):
            return self

        def create_workload(self, layer, info):
            return Workload(layer, info)

    return _on_host(Backend)


def _constants(part):
    return list(dict.fromkeys(t for node in part.nodes for t in node.inputs if t.is_constant))


def vectors(flaw):
    """Subtracts with aligned loads where it may. Those round an address down, as some DSPs do."""

    def load(array, aligned):
        early = array.ctypes.data % 16 // array.itemsize if aligned else 0
        return np.roll(array, early) if early else array

    class Workload(spec.IWorkload):
        def __init__(self, info):
            self.aligned = None
            self.rebind(info)

        def rebind(self, info):
            *self.operands, self.output = (h.map() for h in info.inputs + info.outputs)
            if self.aligned is None or flaw != "alignment_judged_before_rebind":
                self.aligned = all(x.ctypes.data % 16 == 0 for x in self.operands)

        def execute(self):
            self.output[...] = np.subtract(*(load(x, self.aligned) for x in self.operands))

    class Backend(spec.IBackendInternal, spec.IWorkloadFactory):
        def create_workload_factory(self, registry):
            return self

        def create_workload(self, layer, info):
            return Workload(info)

    return _on_host(Backend)


def _on_host(create):
    return declare(
        layer_support=[_SUBTRACT], tensor_handle_factories=[spec.HOST_FACTORY_ID], create=create
    )


def matrices(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.BatchMatMul)
    def multiply(layer, a, b, *, info):
        if flaw == "variable_operand_packed_once" and b.ndim == 2:
            b = info.shared("packed", b.copy)
        return a @ b

    return backend


FAULTS = [
    *faults(
        integer_dense,
        "rule FullyConnected",
        sign_trick_overflows_on_the_lowest_weight="wrong",
        no_shift_to_the_left="wrong",
        shift_wraps_for_a_dead_channel="wrong",
        folded_bias_kept_by_its_weights="wrong",
    ),
    *faults(
        convolution,
        "rule Convolution2d",
        dilation_held_in_two_bits="wrong",
        pruned_filters_lose_their_bias="wrong",
        fast_path_repeats_an_odd_column="wrong",
        last_tile_of_many_channels_dropped="wrong",
    ),
    *faults(integer_pooling, "rule Pooling2d", window_summed_in_16_bits="wrong"),
    *faults(
        integer_functions,
        "rule Activation",
        table_kept_by_scales_alone="wrong",
        equal_scales_taken_for_equal_codes="wrong",
    ),
    *faults(
        movement,
        "rule Concat",
        offsets_kept_by_tensor="unwritten",
        descriptor_holds_eight_inputs="unwritten",
    ),
    *faults(movement, "rule Gather", indices_held_in_16_bits="wrong"),
    *faults(compiler, "rule ElementwiseBinary", key_omits_the_wiring="wrong"),
    *faults(vectors, "rule ElementwiseBinary", alignment_judged_before_rebind="wrong"),
    *faults(matrices, "rule BatchMatMul", variable_operand_packed_once="wrong"),
]
