"""From a sum of products to a stored element: bias, requantization and the layers fused after."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from attrs import frozen

from nnplug_opencl.codegen.formulas import formula
from nnplug_opencl.codegen.indexing import broadcast_strides, dense, flat_offset
from nnplug_opencl.codegen.kernel import Argument, Packed
from nnplug_opencl.codegen.scalars import c_type, centred, from_real, from_steps, scale
from nnplug_spec import Node, Reshape, Shape, Tensor

_BIAS = "ALONG_ROW(bias, column)"


@frozen
class Epilogue:
    """Macros that finish a product, and the arguments that they use.

    The output `y` is seen as a dense matrix: its last axis is the column, all others the row.
    `FINISH(sum, row, column)` is the element, of type `Y_TYPE`, for a sum of products whose factors
    had their zero points taken off. `STORE(sum, row, column)` also writes it. Both read other
    tensors at that position, so it must exist. Reads that run along the row go through
    `ALONG_ROW(start, column)`, which a kernel may define its own way.
    """

    arguments: Mapping[str, Argument]
    defines: Mapping[str, int | str]

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> Self:
        """Finish the product `nodes[0]`, then apply the elementwise layers that follow it."""
        arguments: dict[str, Argument] = {"y": nodes[-1].output}
        return cls.after({nodes[0].output: _product(nodes[0], arguments)}, nodes[1:], arguments)

    @classmethod
    def after(
        cls, known: Mapping[Tensor, str], nodes: Sequence[Node], given: Mapping[str, Argument]
    ) -> Self:
        """Apply layers to stored elements, which are expressions of the given arguments.

        The layers are elementwise, or reshapes that keep the last axis.
        """
        output = nodes[-1].output if nodes else next(iter(known))
        arguments, values = {"y": output, **given}, dict(known)
        for node in nodes:
            for tensor in node.inputs:
                if tensor not in values:
                    name = f"operand{len(arguments)}"
                    arguments[name], values[tensor] = tensor, _read(name, tensor, node.output.shape)
            operands = [values[tensor] for tensor in node.inputs]
            is_reshape = isinstance(node.layer, Reshape)
            values[node.output] = operands[0] if is_reshape else formula(node, operands)
        return cls(arguments, _defines(output, values[output]))

    @classmethod
    def unscaled(cls, sums: Tensor, bias: Tensor | None) -> Self:
        """Store the sums unscaled, with the bias if there is one. Integers saturate."""
        arguments: dict[str, Argument] = {"y": sums}
        total = _biased(bias, arguments)
        if _may_overflow(bias):
            total = f"MIN(MAX((long)(sum) + {_BIAS}, INT_MIN), INT_MAX)"
        return cls(arguments, _defines(sums, f"(({c_type(sums.dtype)}){total})"))


def _defines(output: Tensor, value: str) -> dict[str, int | str]:
    store = f"y[(row) * {output.shape[-1]} + (column)] = FINISH(sum, row, column)"
    return {
        "Y_TYPE": c_type(output.dtype),
        "ALONG_ROW(start, column)": "(start)[column]",
        "FINISH(sum, row, column)": value,
        "STORE(sum, row, column)": store,
    }


def _biased(bias: Tensor | None, arguments: dict[str, Argument]) -> str:
    if bias is None:
        return "(sum)"
    arguments["bias"] = bias
    return f"((sum) + {centred(bias.info, _BIAS)})"


def _may_overflow(bias: Tensor | None) -> bool:
    """Whether adding this bias can overflow. Quantized sums keep within half their type's range."""
    if bias is None or bias.dtype.is_float:
        return False
    return bias.value is None or not -(2**30) <= bias.value.min() <= bias.value.max() <= 2**30


def _product(head: Node, arguments: dict[str, Argument]) -> str:
    x, weights, *bias = head.inputs
    total, result = _biased(bias[-1] if bias else None, arguments), head.output.info
    code = weights.info.quantization
    if code is None:
        return from_real(result, total)
    if bias and _may_overflow(bias[0]):
        total = f"SUM_AS_FLOAT(sum, {_BIAS})"
    # Scales are data, not source, so that layers of one shape can share a kernel.
    factors = np.broadcast_to(code.scales, result.shape[-1]) * scale(x.info) / scale(result)
    arguments["factors"] = Packed("float", lambda: factors.astype(np.float32))
    return from_steps(result, f"(float){total} * factors[column]")


def _read(name: str, tensor: Tensor, shape: Shape) -> str:
    *by_row, by_column = broadcast_strides(tensor.shape, dense(tensor.shape), len(shape))
    start = flat_offset("row", shape[:-1], tuple(by_row))
    return f"ALONG_ROW({name} + {start}, column)" if by_column else f"{name}[{start}]"
