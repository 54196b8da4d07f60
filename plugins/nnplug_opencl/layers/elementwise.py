"""Elementwise layers, alone or chained into one kernel."""

import numpy as np

from nnplug_opencl.codegen.formulas import formula
from nnplug_opencl.codegen.indexing import broadcast_strides, coalesce, names, offset
from nnplug_opencl.codegen.kernel import Argument, Kernel, Packed
from nnplug_opencl.codegen.loops import assign_each
from nnplug_opencl.codegen.scalars import c_type, from_real, from_steps, to_real
from nnplug_opencl.layers.job import Job
from nnplug_spec import (
    Dequantize,
    Node,
    Quantize,
    Shape,
    Tensor,
    TensorInfo,
)


def chain(job: Job) -> list[Kernel]:
    """Compute each element through all the layers, keeping what lies between them in registers."""
    output = job.nodes[-1].output
    written = {node.output for node in job.nodes}
    inputs = dict.fromkeys(x for node in job.nodes for x in node.inputs if x not in written)
    walk = _Walk(job, output)
    for tensor in inputs:
        walk.add(f"x{len(walk.arguments)}", tensor, tensor.shape, job.strides(tensor))
    if _is_per_channel(job.node):
        walk.add_code("from", job.node.inputs[0].info)
        walk.add_code("to", job.node.output.info)
    shape, places = walk.places()

    lines = []
    values = {tensor: f"x{i}[{places[f'x{i}']}]" for i, tensor in enumerate(inputs, 1)}
    for index, node in enumerate(job.nodes):
        operands = [values[tensor] for tensor in node.inputs]
        if _is_per_channel(node):
            value = _per_channel(node, operands[0], places)
        else:
            value = formula(node, operands)
        lines.append(f"const {c_type(node.output.dtype)} v{index} = {value};")
        values[node.output] = f"v{index}"
    place, value, arguments = places["y"], values[output], walk.arguments
    return [assign_each(job.target, "elementwise", shape, lines, place, value, arguments)]


class _Walk:
    """The arrays that are stepped through together, broadcast to the output's shape."""

    def __init__(self, job: Job, output: Tensor) -> None:
        self._shape = output.shape
        self._strides = [job.strides(output)]
        self.arguments: dict[str, Argument] = {"y": output}

    def add(self, name: str, argument: Argument, shape: Shape, strides: Shape) -> None:
        self.arguments[name] = argument
        self._strides.append(broadcast_strides(shape, strides, len(self._shape)))

    def add_code(self, prefix: str, info: TensorInfo) -> None:
        """Add a tensor's scales and zero points, which for floats are 1 and 0."""
        code = info.quantization
        scales, zeros = code.broadcast(info.rank) if code else (np.ones(()), np.zeros(()))
        shape, steps = scales.shape, (1,) * scales.ndim
        zeros = np.broadcast_to(zeros, shape)
        self.add(f"{prefix}_scale", Packed("float", lambda: scales.astype("f")), shape, steps)
        self.add(f"{prefix}_zero", Packed("int", lambda: zeros.astype("i")), shape, steps)

    def places(self) -> tuple[Shape, dict[str, str]]:
        """Return the simplest shape to visit, and where each array's element lies."""
        shape, strides = coalesce(self._shape, self._strides)
        offsets = [offset(names(len(shape)), own) for own in strides]
        return shape, dict(zip(self.arguments, offsets, strict=True))


def _is_per_channel(node: Node) -> bool:
    codes = [tensor.info.quantization for tensor in (node.inputs[0], node.output)]
    return isinstance(node.layer, Quantize | Dequantize) and any(c and c.per_channel for c in codes)


def _per_channel(node: Node, operand: str, places: dict[str, str]) -> str:
    at = {name: f"{name}[{place}]" for name, place in places.items()}
    if node.inputs[0].dtype.is_float:
        operand = to_real(node.inputs[0].info, operand)
    real = f"(({operand} - {at['from_zero']}) * {at['from_scale']})"
    if not isinstance(node.layer, Quantize):
        return from_real(node.output.info, real)
    steps = f"nan_to_zero(quotient({real}, {at['to_scale']}))"
    return from_steps(node.output.info, steps, node.layer.rounding, at["to_zero"])
