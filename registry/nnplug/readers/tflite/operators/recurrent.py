"""Recurrent operators. They read their states from variable tensors, and write them back."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from nnplug.graphs.compositions import Gate, LstmCell
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.operators.elementwise import fused_activation
from nnplug.readers.tflite.operators.weighted import float_weights
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    ActivationFunction,
    Concat,
    FullyConnected,
    LayerNormalization,
    Lstm,
    Quantization,
    Reduce,
    ReduceOperation,
    Tensor,
)

_Run = Callable[[Tensor], Tensor]

_TANH = 4
"""The value of `fused_activation_function` in an ordinary LSTM."""

_NORMALIZATION_EPSILON = 1e-8


class _LstmInputs:
    """Where one LSTM's tensors lie among an operator's inputs. Gates are in the order of `Gate`."""

    def __init__(self, first: int, hidden: int, normalization: int | None = None) -> None:
        self.weights = range(first, first + 4)
        self.recurrent_weights = range(first + 4, first + 8)
        self.peepholes = {Gate.INPUT: first + 8, Gate.FORGET: first + 9, Gate.OUTPUT: first + 10}
        self.biases = range(first + 11, first + 15)
        self.projection, self.projection_bias = first + 15, first + 16
        self.states = hidden, hidden + 1
        self.scales = {gate: normalization + gate for gate in Gate} if normalization else {}


def _save(op: Operation, index: int, value: Tensor) -> Tensor:
    """Write a state back in its own type, and return it."""
    record = op.declared(index)
    stored = op.tensor(op.as_declared(value, record))
    if record in op.translation.variables:
        op.translation.variables[record] = op.reshape(stored, op.input(index).shape)
    return stored


def _dense(op: Operation, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return op.emit(FullyConnected(), x, weights, bias or op.full(weights.shape[:1], x))


def _unroll(op: Operation, x: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
    """Call `step` on each `[batch, features]` of a `[batch, time, features]`, and stack."""
    results = [step(op.take(x, 1, index)) for index in range(op.static_shape(x)[1])]
    return op.main(Concat(1), *(op.unsqueeze(y, 1) for y in results))


def _over_time(op: Operation, run: _Run, *, backwards: bool = False) -> Tensor:
    """Give `run` the input with the batch first and time in its direction, and undo that after."""
    axes = (1, 0, 2) if op.option("time_major") else (0, 1, 2)
    order = slice(None), slice(None, None, -1) if backwards else slice(None)
    y = run(op.crop(op.transpose(op.input(), axes), order))
    return op.transpose(op.crop(y, order), axes)


def _one_way(op: Operation, run: _Run) -> Tensor:
    """Run over a sequence, or for a single step if the operator is a bare cell."""
    if "SEQUENCE" in op.kind:
        return _over_time(op, run)
    return op.squeeze(run(op.unsqueeze(op.input(), 1)), 1)


def _both_ways(op: Operation, runs: Sequence[_Run], auxiliary: int) -> list[Tensor]:
    op.require(not op.has(auxiliary), "auxiliary inputs are not supported")
    results = [_over_time(op, runs[0]), _over_time(op, runs[1], backwards=True)]
    return [op.concat(results, 2)] if op.option("merge_outputs") else results


_LSTM_NOTE = "peepholes, projection, coupled gates and normalization are unrolled, in floats only"


@reads("UNIDIRECTIONAL_SEQUENCE_LSTM", note=_LSTM_NOTE)
@reads("LSTM", note="the full kernel; " + _LSTM_NOTE)
def lstm(op: Operation) -> Tensor:
    op.require(not op.option("diagonal_recurrent_tensors"), "diagonal weights are not supported")
    op.require(not op.option("kernel_type"), "the basic kernel is not supported")
    return _one_way(op, functools.partial(_lstm, op, _LstmInputs(1, 18, normalization=20)))


@reads("BIDIRECTIONAL_SEQUENCE_LSTM", note="without auxiliary inputs")
def bidirectional_lstm(op: Operation) -> list[Tensor]:
    cells = _LstmInputs(1, 35), _LstmInputs(18, 37)
    return _both_ways(op, [functools.partial(_lstm, op, cell) for cell in cells], auxiliary=39)


def _lstm(op: Operation, cell: _LstmInputs, x: Tensor) -> Tensor:
    extras = cell.peepholes[Gate.FORGET], cell.projection, cell.scales.get(Gate.FORGET)
    is_plain = (
        op.has(cell.weights[Gate.INPUT])
        and not any(index and op.has(index) for index in extras)
        and op.option("fused_activation_function") == _TANH
    )
    op.require(is_plain or x.dtype.is_float, "only the plain form is supported on quantized inputs")
    states = [op.reshape(op.input(index), (x.shape[0], -1)) for index in cell.states]
    if is_plain:
        weights, recurrent = (
            _stack_gates(op, indices, quantized=x.dtype.is_quantized)
            for indices in (cell.weights, cell.recurrent_weights)
        )
        bias = op.concat([op.input(index) for index in cell.biases], 0)
        layer = Lstm(cell_clip=op.option("cell_clip"))
        sequence, *states = op.main_many(layer, x, weights, recurrent, bias, *states)
    else:
        sequence, *states = _unrolled_lstm(op, cell, x, *states)
    for index, state in zip(cell.states, states, strict=True):
        _save(op, index, state)
    return sequence


def _stack_gates(op: Operation, indices: Sequence[int], *, quantized: bool) -> Tensor:
    if not quantized:
        return op.concat([float_weights(op, index) for index in indices], 0)
    # Each gate has a scale of its own, so together they have one for each row.
    gates = [op.input(index) for index in indices]
    codes = [gate.require_quantization() for gate in gates]
    op.require(not any(any(code.zero_points) for code in codes), "the weights must be symmetric")
    scales = [np.broadcast_to(code.scales, gates[0].shape[:1]) for code in codes]
    stacked = op.concat([op.stored(gate) for gate in gates], 0)
    return op.cast(stacked, gates[0].dtype, Quantization(np.concatenate(scales), axis=0))


def _unrolled_lstm(
    op: Operation, cell: _LstmInputs, x: Tensor, hidden: Tensor, state: Tensor
) -> tuple[Tensor, ...]:
    """Build the variants that the `Lstm` layer does not cover, one time step at a time."""
    weights = functools.cache(functools.partial(float_weights, op))
    gates = [gate for gate in Gate if gate is not Gate.INPUT or op.has(cell.weights[gate])]
    peepholes = {g: weights(i) for g, i in cell.peepholes.items() if g in gates and op.has(i)}
    scales = {g: op.input(i) for g, i in cell.scales.items() if g in gates and op.has(i)}

    def normalize(gate: Gate, total: Tensor) -> Tensor:
        if gate not in scales:
            return total
        layer = LayerNormalization(epsilon=_NORMALIZATION_EPSILON)
        return op.emit(layer, total, scales[gate], op.input(cell.biases[gate]))

    def weighted_sum(gate: Gate, now: Tensor) -> Tensor:
        bias = None if gate in scales else op.input(cell.biases[gate])  # It follows normalization.
        recurrent = _dense(op, hidden, weights(cell.recurrent_weights[gate]))
        return op.add(_dense(op, now, weights(cell.weights[gate]), bias), recurrent)

    activation = functools.partial(fused_activation, op)
    functions = functools.partial(op.activate, ActivationFunction.SIGMOID), activation, activation
    lstm_cell = LstmCell(op, functions, peepholes, normalize, op.option("cell_clip"))

    def step(now: Tensor) -> Tensor:
        nonlocal hidden, state
        hidden, state = lstm_cell.step({gate: weighted_sum(gate, now) for gate in gates}, state)
        if op.has(cell.projection):
            bias = op.input(cell.projection_bias) if op.has(cell.projection_bias) else None
            hidden = _dense(op, hidden, weights(cell.projection), bias)
            if (limit := op.option("proj_clip")) > 0:
                hidden = op.activate(ActivationFunction.CLIP, hidden, -limit, limit)
        return hidden

    sequence = _unroll(op, x, step)
    return sequence, hidden, state


def _rnn(op: Operation, first: int, x: Tensor) -> Tensor:
    """From `first`, the inputs are weights, recurrent weights, a bias and the state."""
    weights, recurrent = float_weights(op, first), float_weights(op, first + 1)
    hidden = op.input(first + 3)

    def step(now: Tensor) -> Tensor:
        nonlocal hidden
        terms = _dense(op, now, weights, op.input(first + 2)), _dense(op, hidden, recurrent)
        hidden = _save(op, first + 3, fused_activation(op, op.add(*terms)))
        return hidden

    return _unroll(op, x, step)


@reads("RNN")
@reads("UNIDIRECTIONAL_SEQUENCE_RNN", note="unrolled")
def rnn(op: Operation) -> Tensor:
    return _one_way(op, functools.partial(_rnn, op, 1))


@reads("BIDIRECTIONAL_SEQUENCE_RNN", note="unrolled, without auxiliary inputs")
def bidirectional_rnn(op: Operation) -> list[Tensor]:
    return _both_ways(op, [functools.partial(_rnn, op, first) for first in (1, 5)], auxiliary=9)


@reads("SVDF", note="in floats, with the state in its own type")
def svdf(op: Operation) -> Tensor:
    x, over_features, over_time = op.real(0), float_weights(op, 1), float_weights(op, 2)
    batch, (filters, memory), rank = x.shape[0], over_time.shape, op.option("rank")
    history = op.take(op.reshape(op.real(4), (batch * filters, memory)), 1, slice(1, None))
    newest = op.reshape(_dense(op, x, over_features), (batch * filters, 1))
    history = op.dequantize(_save(op, 4, op.concat([history, newest], 1)))
    terms = op.mul(op.reshape(history, (batch, filters, memory)), over_time)
    by_unit = op.reshape(terms, (batch, filters // rank, rank * memory))
    y = op.main(Reduce(ReduceOperation.SUM, [2]), by_unit)
    y = op.add(y, op.real(3)) if op.has(3) else y
    # TFLite's integer kernel ignores the activation, and only saturates to the output's range.
    return y if op.input().dtype.is_quantized else fused_activation(op, y)
