"""Operators that several formats have and no layer does, each composed here once."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from attrs import field, frozen

from nnplug.graphs.composer import Composer, Operand
from nnplug.graphs.shapes import normalize_axis, product, strides
from nnplug.graphs.symbols import is_symbolic, surely_equal
from nnplug_spec import (
    DYNAMIC,
    ActivationFunction,
    BinaryOperation,
    ComparisonOperation,
    DataLayout,
    DataType,
    Pooling2d,
    PoolingAlgorithm,
    ReduceOperation,
    Tensor,
)
from nnplug_spec.layers.base import require


def one_hot(
    op: Composer, indices: Tensor, depth: int, axis: int, on: Tensor, off: Operand
) -> Tensor:
    """Insert an axis of `depth` classes, which holds `on` at each index and `off` elsewhere."""
    rank = indices.info.rank + 1
    axis = normalize_axis(axis, rank)
    classes = op.positions(depth, axis, rank, indices.dtype)
    hot = op.compare(ComparisonOperation.EQUAL, op.unsqueeze(indices, axis), classes)
    return op.select(hot, on, off)


def symbolic_range(op: Composer, first: int, end: int, step: int, dtype: DataType) -> Tensor:
    """Count between bounds that are made of lengths. Those are exact, even in floats."""
    count = max(-((first - end) // step), 0)
    numbers = op.positions(count if is_symbolic(count) else int(count), dtype=dtype)
    numbers = numbers if surely_equal([step], [1]) else op.mul(numbers, step)
    return numbers if surely_equal([first], [0]) else op.add(numbers, first)


def tile(op: Composer, x: Tensor, repeats: Sequence[int]) -> Tensor:
    """Repeat a tensor of static shape along each axis, as `numpy.tile` does."""
    require(
        len(repeats) == x.info.rank and min(repeats, default=0) >= 0 and not x.info.is_dynamic,
        f"cannot repeat {list(x.shape)} by {list(repeats)}",
    )
    # Each repeated axis gets a new one before it to broadcast along. Neighbours that are not
    # repeated are merged, to keep the rank within what backends take.
    before, after = [1], [1]
    for count, length in zip(repeats, x.shape, strict=True):
        if count != 1:
            before += [1, 1]
            after += [count, 1]
        before[-1] *= length
        after[-1] *= length
    kept = [axis for axis, length in enumerate(after) if length != 1]
    copies = op.broadcast_to(op.reshape(x, [before[i] for i in kept]), [after[i] for i in kept])
    return op.reshape(copies, map(math.prod, zip(repeats, x.shape, strict=True)))


def gather_nd(op: Composer, x: Tensor, indices: Tensor, batch_axes: int = 0) -> Tensor:
    """Pick slices by the coordinates along the last axis of `indices`, none of them negative."""
    end = batch_axes + indices.shape[-1]
    require(
        0 <= batch_axes < min(indices.info.rank, end)
        and end <= x.info.rank
        and DYNAMIC not in x.shape[1:end]
        and x.shape[:batch_axes] == indices.shape[:batch_axes],
        f"indices {list(indices.shape)} do not fit an input {list(x.shape)}",
    )
    batch, lengths = x.shape[:batch_axes], x.shape[batch_axes:end]
    rows = op.reduce(ReduceOperation.SUM, op.mul(indices, np.array(strides(lengths))), [-1])
    if batch:
        starts = op.mul(op.positions(math.prod(batch), dtype=rows.dtype), math.prod(lengths))
        rows = op.add(rows, op.reshape(starts, batch + (1,) * (rows.info.rank - batch_axes)))
    return op.gather(op.reshape(x, (product(x.shape[:end]), *x.shape[end:])), rows)


def reverse_sequence(
    op: Composer, x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int
) -> Tensor:
    """Reverse the first `lengths[i]` steps of each item `i` of the batch."""
    rank = x.info.rank
    axes = [normalize_axis(axis, rank) for axis in (batch_axis, time_axis)]
    order = [*axes, *(axis for axis in range(rank) if axis not in axes)]
    batch, steps = (x.shape[axis] for axis in axes)
    require(DYNAMIC not in (batch, steps), "the batch or the number of steps depends on data")
    lengths, time = op.reshape(lengths, (batch, 1)), op.positions(steps, dtype=lengths.dtype)
    is_reversed = op.compare(ComparisonOperation.LESS, time, lengths)
    sources = op.select(is_reversed, op.sub(op.sub(lengths, 1), time), time)
    starts = op.mul(op.positions(batch, 0, 2, lengths.dtype), steps)
    x = op.transpose(x, order)
    y = op.gather(op.reshape(x, (batch * steps, *x.shape[2:])), op.add(sources, starts))
    return op.transpose(y, map(order.index, range(rank)))


def local_response_normalization(
    op: Composer, x: Tensor, axis: int, size: int, *, alpha: float, beta: float, bias: float
) -> Tensor:
    """Return `x * (bias + alpha * mean(x ** 2)) ** -beta`, the mean being over `size` channels."""
    axis = normalize_axis(axis, x.info.rank)
    if 0 in x.shape:
        return x
    outer, channels, inner = product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])
    padded = x.info.with_shape((outer, channels + max(size, 0), inner))
    op.reserve(padded, "the padded input")
    # With the channels as an image's rows, their neighbourhood is a pooling window.
    window = Pooling2d(
        PoolingAlgorithm.AVERAGE,
        kernel=(size, 1),
        padding=(((size - 1) // 2, size // 2), (0, 0)),
        count_padding=True,
        data_layout=DataLayout.NCHW,
    )
    mean = op.emit(window, op.reshape(op.mul(x, x), (outer, 1, channels, inner)))
    energy = op.add(op.mul(op.reshape(mean, x.shape), alpha), bias)
    return op.mul(x, op.binary(BinaryOperation.POWER, energy, -beta))


class Gate(enum.IntEnum):
    """An LSTM's gates, in the order of the `Lstm` layer and of TFLite."""

    INPUT = 0
    FORGET = 1
    CELL = 2
    OUTPUT = 3


@frozen(eq=False)
class LstmCell:
    """One step of an LSTM, with the variants that the `Lstm` layer does not cover."""

    op: Composer
    functions: Sequence[Callable[[Tensor], Tensor]] = ()
    """The activations of the gates, the candidate and the output. Default: sigmoid, tanh, tanh."""
    peepholes: Mapping[Gate, Tensor] = field(factory=dict)
    adjust: Callable[[Gate, Tensor], Tensor] = lambda gate, total: total
    """Applied to a gate's sum just before its activation, to clip or normalize it."""
    cell_clip: float = 0.0

    def step(self, sums: Mapping[Gate, Tensor], cell: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new hidden and cell states, given each gate's weighted inputs.

        If `sums` lacks the input gate or the forget gate, that one is 1 minus the other.
        """
        op = self.op
        squash, propose, emit = self.functions or (self._sigmoid, self._tanh, self._tanh)

        def total(gate: Gate, state: Tensor) -> Tensor:
            peephole = self.peepholes.get(gate)
            seen = op.add(sums[gate], op.mul(state, peephole)) if peephole else sums[gate]
            return self.adjust(gate, seen)

        gates = {g: squash(total(g, cell)) for g in (Gate.INPUT, Gate.FORGET) if g in sums}
        admit = gates.get(Gate.INPUT) or op.sub(1, gates[Gate.FORGET])
        keep = gates.get(Gate.FORGET) or op.sub(1, admit)
        cell = op.add(op.mul(keep, cell), op.mul(admit, propose(total(Gate.CELL, cell))))
        if self.cell_clip > 0:
            cell = op.activate(ActivationFunction.CLIP, cell, -self.cell_clip, self.cell_clip)
        # The output gate's peephole sees the new cell state.
        return op.mul(squash(total(Gate.OUTPUT, cell)), emit(cell)), cell

    def _sigmoid(self, x: Tensor) -> Tensor:
        return self.op.activate(ActivationFunction.SIGMOID, x)

    def _tanh(self, x: Tensor) -> Tensor:
        return self.op.activate(ActivationFunction.TANH, x)
