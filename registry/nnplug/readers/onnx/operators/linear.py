"""Matrix products."""

import collections
import math
import string

import numpy as np

from nnplug.graphs.shapes import product
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, translates
from nnplug_spec import (
    DYNAMIC,
    Array,
    BatchMatMul,
    DataType,
    FullyConnected,
    ReduceOperation,
    Tensor,
)
from nnplug_spec.layers.base import broadcast


def as_bias(op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None, count: int) -> Tensor:
    """Return the bias of a layer with `count` outputs, in the form that goes with its input."""
    x_quantization, weights_quantization = x.info.quantization, weights.info.quantization
    if x_quantization is None or weights_quantization is None:
        return op.zeros((count,), x.dtype) if bias is None else bias
    if bias is None:
        return op.zeros((count,), DataType.SIGNED32)
    require(bias.is_constant, "a quantized layer's bias must be a constant")
    real = op.draft.exact_biases.get(bias, bias.info.dequantize(bias.require_value()))
    steps = np.rint(real / (x_quantization.scale * np.array(weights_quantization.scales)))
    require(_has_headroom(steps, weights), "the bias could overflow a 32-bit accumulator")
    return op.constant(steps, DataType.SIGNED32)


def _has_headroom(bias: Array, weights: Tensor) -> bool:
    """Whether int32 holds each filter's bias plus its products with any 8-bit input."""
    room = (2**31 - abs(bias)) / 256
    if (room > 256 * math.prod(weights.shape[1:])).all():
        return True
    if weights.value is None:
        return False
    zero_points = weights.require_quantization().broadcast(weights.info.rank)[1]
    sizes = abs(np.subtract(weights.value, zero_points, dtype=np.int16))
    return bool((room > sizes.sum(tuple(range(1, sizes.ndim)), np.int64)).all())


def dense(op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weights.T + bias`."""
    if x.shape[-1] == DYNAMIC or x.dtype.is_integer or 0 in weights.shape:
        y = _batched(op, x, op.transpose(weights, (1, 0)))
        return y if bias is None else op.add(y, bias)
    return op.emit(FullyConnected(), x, weights, as_bias(op, x, weights, bias, weights.shape[0]))


def _batched(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    rows = op.unsqueeze(a, 0) if a.info.rank == 1 else a
    columns = op.unsqueeze(b, 1) if b.info.rank == 1 else b
    y = op.emit(BatchMatMul(), rows, columns)
    return op.squeeze(y, *[-2] * (a.info.rank == 1), *[-1] * (b.info.rank == 1))


@translates("MatMul", takes=Takes.QUANTIZED)
def matmul(op: Operator, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply as `numpy.matmul` does. The bias is that of an Add which joins the product."""
    if b.is_constant and b.info.rank == 2:
        return dense(op, a, op.transpose(b, (1, 0)), bias)
    y = _batched(op, a, b)
    return y if bias is None else op.add(y, bias)


@translates("Gemm", takes=Takes.QUANTIZED)
def gemm(op: Operator, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    alpha, beta = op.get("alpha", 1.0), op.get("beta", 1.0)
    require(b.info.rank == 2, f"B has rank {b.info.rank}, not 2")
    a = op.move_axis(a, -2, -1) if op.get("transA") and a.info.rank > 1 else a
    weights = b if op.get("transB") else op.transpose(b, (1, 0))
    c = None if c is None or beta == 0 else _scaled(op, c, beta)
    count = weights.shape[0]
    if c and c.info.size == 1 and c.dtype.is_float and not c.info.is_dynamic:
        c = op.broadcast_to(op.reshape(c, ()), [count])
    if c and alpha == 1 and c.info.size == count and c.shape[-1:] == (count,):
        return dense(op, a, weights, op.reshape(c, [count]))
    y = _scaled(op, dense(op, a, weights), alpha)
    return y if c is None else op.add(y, c)


def _scaled(op: Operator, x: Tensor, factor: float) -> Tensor:
    require(x.dtype.is_float or factor == int(factor), f"it scales integers by {factor}")
    return x if factor == 1 else op.mul(x, factor)


@translates("Det", stand_in=True)
def determinant(op: Operator, x: Tensor) -> tuple[Tensor, ...]:
    require(x.info.rank >= 2 and x.shape[-1] == x.shape[-2], "the matrices are not square")
    return op.stand_in([x], x.info.with_shape(x.shape[:-2]))


@translates("Einsum")
def einsum(op: Operator, *operands: Tensor) -> Tensor:
    terms, result = _parse_equation(op["equation"], [x.info.rank for x in operands])
    labelled = [_diagonals(op, x, term) for x, term in zip(operands, terms, strict=True)]
    x, labels = labelled[0]
    for index, (other, other_labels) in enumerate(labelled[1:], 2):
        needed = set(result).union(*terms[index:])
        x, labels = _summed(op, x, labels, needed.union(other_labels))
        other, other_labels = _summed(op, other, other_labels, needed.union(labels))
        x, labels = _contract(op, (x, labels), (other, other_labels), needed)
    x, labels = _summed(op, x, labels, set(result))
    return op.transpose(x, map(labels.index, result))


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return a label for each axis of each operand and of the result, spelling out ellipses."""
    left, arrow, right = equation.replace(" ", "").replace("...", "*").partition("->")
    terms = left.split(",")
    problem = f'the equation "{equation}" does not fit inputs of ranks {ranks}'
    require(
        len(terms) == len(ranks) and set(left + right) <= {*string.ascii_letters, *",*"}, problem
    )
    hidden = [
        rank - len(term) + 1 if "*" in term else 0 for term, rank in zip(terms, ranks, strict=True)
    ]
    spare = "".join(chr(0x100 + index) for index in range(max(hidden)))
    if not arrow:
        counts = collections.Counter(left)
        right = "*" + "".join(sorted(c for c in counts if counts[c] == 1 and c.isalpha()))
    terms = [t.replace("*", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    result = right.replace("*", spare)
    require(list(map(len, terms)) == ranks, problem)
    require(len(set(result)) == len(result) and set(result) <= set().union(*terms), problem)
    return terms, result


def _diagonals(op: Operator, x: Tensor, labels: str) -> tuple[Tensor, str]:
    """Leave one axis for each label that an operand repeats."""
    for label in dict.fromkeys(labels):
        same = [axis for axis, other in enumerate(labels) if other == label]
        if len(same) > 1:
            (length,) = {x.shape[axis] for axis in same}
            op.reserve_table([length])
            x = op.transpose(x, [axis for axis in range(len(labels)) if axis not in same] + same)
            x = op.reshape(x, (*x.shape[: -len(same)], length ** len(same)))
            x = op.take(x, -1, slice(None, None, sum(length**i for i in range(len(same)))))
            labels = labels.replace(label, "") + label
    return x, labels


def _summed(op: Operator, x: Tensor, labels: str, kept: set[str]) -> tuple[Tensor, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return op.reduce(ReduceOperation.SUM, x, axes), "".join(c for c in labels if c in kept)


def _contract(
    op: Operator, left: tuple[Tensor, str], right: tuple[Tensor, str], kept: set[str]
) -> tuple[Tensor, str]:
    """Multiply two labelled operands, summing over the shared labels that are not kept."""
    (a, a_labels), (b, b_labels) = left, right
    a_lengths = dict(zip(a_labels, a.shape, strict=True))
    b_lengths = dict(zip(b_labels, b.shape, strict=True))
    batch = [c for c in a_labels if c in b_labels and c in kept]
    inner = [c for c in a_labels if c in b_labels and c not in kept]
    rows = [c for c in a_labels if c not in b_labels]
    columns = [c for c in b_labels if c not in a_labels]
    # A length of 1 broadcasts even along an axis that is summed.
    common = {c: broadcast((a_lengths[c],), (b_lengths[c],))[0] for c in inner}

    def matrices(x: Tensor, lengths: dict[str, int], first: list[str], last: list[str]) -> Tensor:
        x = op.transpose(x, map(list(lengths).index, batch + first + last))
        lengths = lengths | common
        if (full := tuple(lengths[c] for c in batch + first + last)) != x.shape:
            x = op.broadcast_to(x, full)
        sides = [product(lengths[c] for c in side) for side in (first, last)]
        return op.reshape(x, (*x.shape[: len(batch)], *sides))

    y = matmul(op, matrices(a, a_lengths, rows, inner), matrices(b, b_lengths, inner, columns))
    shape = [*y.shape[:-2], *(a_lengths[c] for c in rows), *(b_lengths[c] for c in columns)]
    return op.reshape(y, shape), "".join(batch + rows + columns)
