"""Recurrent operators. They read their states from variable tensors, and write them back."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from attrs import frozen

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

_TANH = 4
"""The value of `fused_activation_function` in an ordinary LSTM."""

_NORMALIZATION_EPSILON = 1e-8


@frozen
class _LstmInputs:
    """Where one LSTM's tensors lie among an operator's inputs. Gates are in the order of `Gate`."""

    first: int
    hidden: int
    normalization: int | None = None

    def weights(self, gate: int) -> int:
        return self.first + gate

    def recurrent_weights(self, gate: int) -> int:
        return self.first + 4 + gate

    def peephole(self, gate: int) -> int | None:
        """The cell gate has none."""
        return None if gate == Gate.CELL else self.first + 8 + min(gate, 2)

    def bias(self, gate: int) -> int:
        return self.first + 11 + gate

    @property
    def projection(self) -> int:
        """The index of the projection weights. Their bias is the next input."""
        return self.first + 15

    @property
    def state(self) -> int:
        return self.hidden + 1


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


def _over_time(
    op: Operation, run: Callable[[Tensor], Tensor], *, backwards: bool = False
) -> Tensor:
    """Give `run` the input with the batch first and time in its direction, and undo that after."""
    axes = (1, 0, 2) if op.option("time_major") else (0, 1, 2)
    order = slice(None), slice(None, None, -1) if backwards else slice(None)
    y = run(op.crop(op.transpose(op.input(), axes), order))
    return op.transpose(op.crop(y, order), axes)


def _single_step(op: Operation, run: Callable[[Tensor], Tensor]) -> Tensor:
    return op.squeeze(run(op.unsqueeze(op.input(), 1)), 1)


def _bidirectional(
    op: Operation,
    forwards: Callable[[Tensor], Tensor],
    backwards: Callable[[Tensor], Tensor],
    auxiliary: int,
) -> list[Tensor]:
    op.require(not op.has(auxiliary), "auxiliary inputs are not supported")
    results = [_over_time(op, forwards), _over_time(op, backwards, backwards=True)]
    return [op.concat(results, 2)] if op.option("merge_outputs") else results


_LSTM_NOTE = "peepholes, projection, coupled gates and normalization are unrolled, in floats only"


@reads("UNIDIRECTIONAL_SEQUENCE_LSTM", note=_LSTM_NOTE)
def sequence_lstm(op: Operation) -> Tensor:
    op.require(not op.option("diagonal_recurrent_tensors"), "diagonal weights are not supported")
    return _over_time(op, functools.partial(_lstm, op, _LstmInputs(1, 18, normalization=20)))


@reads("LSTM", note="the full kernel; " + _LSTM_NOTE)
def lstm(op: Operation) -> Tensor:
    op.require(not op.option("kernel_type"), "the basic kernel is not supported")
    return _single_step(op, functools.partial(_lstm, op, _LstmInputs(1, 18, normalization=20)))


@reads("BIDIRECTIONAL_SEQUENCE_LSTM", note="without auxiliary inputs")
def bidirectional_lstm(op: Operation) -> list[Tensor]:
    forwards, backwards = (
        functools.partial(_lstm, op, c) for c in (_LstmInputs(1, 35), _LstmInputs(18, 37))
    )
    return _bidirectional(op, forwards, backwards, auxiliary=39)


def _lstm(op: Operation, cell: _LstmInputs, x: Tensor) -> Tensor:
    extras = [cell.peephole(1), cell.projection, cell.normalization and cell.normalization + 1]
    is_plain = (
        op.has(cell.weights(0))
        and not any(index and op.has(index) for index in extras)
        and op.option("fused_activation_function") == _TANH
    )
    if not is_plain:
        op.require(x.dtype.is_float, "only the plain form is supported on quantized inputs")
        return _unrolled_lstm(op, cell, x)
    weights, recurrent = (
        _stack_gates(op, [place(gate) for gate in Gate], quantized=x.dtype.is_quantized)
        for place in (cell.weights, cell.recurrent_weights)
    )
    bias = op.concat([op.input(cell.bias(gate)) for gate in Gate], 0)
    states = [op.reshape(op.input(i), (x.shape[0], -1)) for i in (cell.hidden, cell.state)]
    layer = Lstm(cell_clip=op.option("cell_clip"))
    sequence, hidden, state = op.main_many(layer, x, weights, recurrent, bias, *states)
    _save(op, cell.hidden, hidden)
    _save(op, cell.state, state)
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


def _unrolled_lstm(op: Operation, cell: _LstmInputs, x: Tensor) -> Tensor:
    """Build the variants that the `Lstm` layer does not cover, one time step at a time."""
    weights = functools.cache(functools.partial(float_weights, op))
    gates = [gate for gate in Gate if gate is not Gate.INPUT or op.has(cell.weights(gate))]
    peepholes = {g: weights(i) for g in gates if (i := cell.peephole(g)) and op.has(i)}
    first_scale = cell.normalization
    scales = {
        g: op.input(first_scale + g) for g in gates if first_scale and op.has(first_scale + g)
    }

    def normalize(gate: Gate, total: Tensor) -> Tensor:
        if gate not in scales:
            return total
        layer = LayerNormalization(epsilon=_NORMALIZATION_EPSILON)
        return op.emit(layer, total, scales[gate], op.input(cell.bias(gate)))

    def weighted_sum(gate: Gate, now: Tensor) -> Tensor:
        bias = None if gate in scales else op.input(cell.bias(gate))  # It follows normalization.
        recurrent = _dense(op, hidden, weights(cell.recurrent_weights(gate)))
        return op.add(_dense(op, now, weights(cell.weights(gate)), bias), recurrent)

    activation = functools.partial(fused_activation, op)
    functions = functools.partial(op.activate, ActivationFunction.SIGMOID), activation, activation
    lstm_cell = LstmCell(op, functions, peepholes, normalize, op.option("cell_clip"))
    hidden, state = (op.reshape(op.input(i), (x.shape[0], -1)) for i in (cell.hidden, cell.state))

    def step(now: Tensor) -> Tensor:
        nonlocal hidden, state
        hidden, state = lstm_cell.step({gate: weighted_sum(gate, now) for gate in gates}, state)
        if op.has(cell.projection):
            bias = op.input(cell.projection + 1) if op.has(cell.projection + 1) else None
            hidden = _dense(op, hidden, weights(cell.projection), bias)
            if (limit := op.option("proj_clip")) > 0:
                hidden = op.activate(ActivationFunction.CLIP, hidden, -limit, limit)
        return hidden

    sequence = _unroll(op, x, step)
    _save(op, cell.hidden, hidden)
    _save(op, cell.state, state)
    return sequence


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
def rnn(op: Operation) -> Tensor:
    return _single_step(op, functools.partial(_rnn, op, 1))


@reads("UNIDIRECTIONAL_SEQUENCE_RNN", note="unrolled")
def sequence_rnn(op: Operation) -> Tensor:
    return _over_time(op, functools.partial(_rnn, op, 1))


@reads("BIDIRECTIONAL_SEQUENCE_RNN", note="unrolled, without auxiliary inputs")
def bidirectional_rnn(op: Operation) -> list[Tensor]:
    forwards, backwards = (functools.partial(_rnn, op, first) for first in (1, 5))
    return _bidirectional(op, forwards, backwards, auxiliary=9)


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
