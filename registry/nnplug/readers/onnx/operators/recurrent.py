"""Recurrent operators: the `Lstm` layer where it fits, and else one step after another."""

import functools
from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from attrs import frozen

from nnplug.graphs.compositions import Gate, LstmCell
from nnplug.graphs.symbols import is_symbolic, rounded_up
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, filled, translates
from nnplug.readers.onnx.operators.linear import dense
from nnplug_spec import (
    ActivationFunction,
    ComparisonOperation,
    Lstm,
    Tensor,
    UnaryOperation,
)

_Function: TypeAlias = Callable[[Tensor], Tensor]
_States: TypeAlias = Sequence[Tensor]

_GATES: Final = {"RNN": 1, "GRU": 3, "LSTM": 4}
_GATE_ORDER: Final = (Gate.INPUT, Gate.OUTPUT, Gate.FORGET, Gate.CELL)
_DEFAULT_FUNCTIONS: Final = {
    "RNN": ("tanh",),
    "GRU": ("sigmoid", "tanh"),
    "LSTM": ("sigmoid", "tanh", "tanh"),
}
# The defaults of alpha and beta, for as many of the two as a function takes.
_PARAMETERS: Final[dict[str, tuple[float, ...]]] = {
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}
_LAYER_FUNCTIONS: Final = {f.name.replace("_", "").lower(): f for f in ActivationFunction}


@frozen(eq=False)
class _Cell:
    """The parameters of one direction. A step takes the projected input and the states."""

    op: Operator
    weights: Tensor
    recurrent_weights: Tensor
    bias: Tensor
    recurrent_bias: Tensor
    peepholes: Tensor | None
    functions: Sequence[_Function]

    def clipped(self, x: Tensor) -> Tensor:
        bound = self.op.get("clip")
        return x if bound is None else self.op.activate(ActivationFunction.CLIP, x, -bound, bound)

    def rnn(self, x: Tensor, hidden: Tensor) -> _States:
        total = self.op.add(x, dense(self.op, hidden, self.recurrent_weights, self.recurrent_bias))
        return [self.functions[0](self.clipped(total))]

    @functools.cached_property
    def _gru_parameters(self) -> list[tuple[Tensor, Tensor]]:
        units = self.recurrent_weights.shape[1]
        parts = (
            self.op.split(p, 0, [2 * units, units])
            for p in (self.recurrent_weights, self.recurrent_bias)
        )
        return list(zip(*parts, strict=True))

    def gru(self, x: Tensor, hidden: Tensor) -> _States:
        op, (f, g), units = self.op, self.functions, hidden.shape[1]
        for_gates, for_candidate = self._gru_parameters
        x_gates, x_candidate = op.split(x, 1, [2 * units, units])
        gates = f(self.clipped(op.add(x_gates, dense(op, hidden, *for_gates))))
        update, reset = op.split(gates, 1, [units, units])
        if op["linear_before_reset"]:
            memory = op.mul(reset, dense(op, hidden, *for_candidate))
        else:
            memory = dense(op, op.mul(reset, hidden), *for_candidate)
        candidate = g(self.clipped(op.add(x_candidate, memory)))
        return [op.add(candidate, op.mul(update, op.sub(hidden, candidate)))]

    def lstm(self, x: Tensor, hidden: Tensor, cell: Tensor) -> _States:
        op, units = self.op, hidden.shape[1]
        total = op.add(x, dense(op, hidden, self.recurrent_weights, self.recurrent_bias))
        sums = dict(zip(_GATE_ORDER, op.split(total, 1, [units] * 4), strict=True))
        if op["input_forget"]:
            del sums[Gate.FORGET]
        parts = op.split(self.peepholes, 0, [units] * 3) if self.peepholes else ()
        peepholes = dict(zip(_GATE_ORDER, parts, strict=False))
        return LstmCell(op, self.functions, peepholes, lambda _, y: self.clipped(y)).step(
            sums, cell
        )


@translates("RNN", "GRU", "LSTM")
def recurrent(
    op: Operator, x: Tensor, weights: Tensor, recurrent_weights: Tensor, *optional: Tensor | None
) -> tuple[Tensor, ...]:
    biases, lengths, hidden, memory, peepholes = filled(optional, 5)
    kind, batch_first = op.node.type, bool(op.get("layout"))
    direction = op.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    require(
        x.info.rank == 3 and not x.info.is_dynamic, f"the input is {x.info}, not a static sequence"
    )
    x = x if batch_first else op.transpose(x, (1, 0, 2))
    (batch, time, features), units = x.shape, recurrent_weights.shape[-1]
    rows = _GATES[kind] * units
    require(
        weights.shape == (len(backwards), rows, features),
        f"weights {list(weights.shape)} do not fit {time} steps of {features} features",
    )
    if lengths is not None and lengths.value is not None and (lengths.value == time).all():
        lengths = None
    names = _function_names(op, len(backwards))
    functions, each = _functions(op, names), len(_DEFAULT_FUNCTIONS[kind])
    is_plain_lstm = names == _DEFAULT_FUNCTIONS["LSTM"] * len(backwards) and not (
        lengths or peepholes or op.get("clip") or op.get("input_forget")
    )
    results: list[_States] = []
    for index, backward in enumerate(backwards):
        both = op.take(biases, 0, index) if biases else op.zeros((2 * rows,), x.dtype)
        bias, recurrent_bias = op.split(both, 0, [rows, rows])
        cell = _Cell(
            op,
            op.take(weights, 0, index),
            op.take(recurrent_weights, 0, index),
            bias,
            recurrent_bias,
            op.take(peepholes, 0, index) if peepholes else None,
            functions[index * each : (index + 1) * each],
        )
        states = [
            op.take(given, int(batch_first), index) if given else op.zeros((batch, units), x.dtype)
            for given in ([hidden, memory] if kind == "LSTM" else [hidden])
        ]
        if time == 0:
            results.append([op.zeros((batch, 0, units), x.dtype), *states])
        elif is_plain_lstm:
            results.append(_as_layer(cell, x, states, backward))
        else:
            results.append(_unrolled(cell, x, states, backward, lengths))
    sequences, *finals = zip(*results, strict=True)
    y = op.stack(sequences, 2)
    y = y if batch_first else op.transpose(y, (1, 2, 0, 3))
    return y, *(op.stack(states, int(batch_first)) for states in finals)


def _as_layer(cell: _Cell, x: Tensor, states: _States, backward: bool) -> _States:
    op, order = cell.op, slice(None, None, -1 if backward else 1)

    def reordered(parameter: Tensor) -> Tensor:
        admit, output, forget, candidate = op.split(parameter, 0, [parameter.shape[0] // 4] * 4)
        return op.concat([admit, forget, candidate, output], 0)

    # The layer has one bias. Rounding it moves a gate no more than rounding the weights did.
    bias = op.allow_rounding(op.add(cell.bias, cell.recurrent_bias))
    parameters = cell.weights, cell.recurrent_weights, bias
    y, *finals = op.emit_many(Lstm(), op.take(x, 1, order), *map(reordered, parameters), *states)
    return [op.take(y, 1, order), *finals]


def _unrolled(
    cell: _Cell, x: Tensor, states: _States, backward: bool, lengths: Tensor | None
) -> _States:
    op, time = cell.op, x.shape[1]
    if is_symbolic(time):
        # It is written out for a capacity. The steps beyond the true length leave the state alone.
        x = op.pad(x, [(0, rounded_up(time) - time), (0, 0)])
        counts = op.lengths([time])
        counts = counts if lengths is None else op.minimum(counts, op.cast(lengths, counts.dtype))
        y, *states = _unrolled(cell, x, states, backward, counts)
        return [op.take(y, 1, slice(time)), *states]
    op.reserve_steps(time)
    steps: dict[str, Callable[..., _States]] = {"RNN": cell.rnn, "GRU": cell.gru, "LSTM": cell.lstm}
    projected = dense(op, x, cell.weights, cell.bias)
    outputs = {}
    for now in reversed(range(time)) if backward else range(time):
        updated = steps[op.node.type](op.take(projected, 1, now), *states)
        outputs[now] = updated[0]
        if lengths is not None:
            live = op.unsqueeze(op.compare(ComparisonOperation.GREATER, lengths, now), 1)
            outputs[now] = op.select(live, updated[0], 0)
            updated = [op.select(live, new, old) for new, old in zip(updated, states, strict=True)]
        states = updated
    return [op.stack([outputs[now] for now in range(time)], 1), *states]


def _function_names(op: Operator, directions: int) -> tuple[str, ...]:
    defaults = _DEFAULT_FUNCTIONS[op.node.type] * directions
    names = tuple(name.lower() for name in op.get("activations") or defaults)
    require(len(names) >= len(defaults), f"it needs {len(defaults)} activations")
    return names[: len(defaults)]


def _functions(op: Operator, names: Sequence[str]) -> list[_Function]:
    """Each function takes, from the two lists of parameters, only those that it has a use for."""
    lists = iter(op.get("activation_alpha", ())), iter(op.get("activation_beta", ()))
    return [
        functools.partial(
            activate_by_name, op, name, list(map(next, lists, _PARAMETERS.get(name, ())))
        )
        for name in names
    ]


def activate_by_name(op: Operator, name: str, parameters: Sequence[float], x: Tensor) -> Tensor:
    """Apply the activation that ONNX calls `name`, here in lower case."""
    match name, parameters:
        case "affine", (alpha, beta):
            return op.add(op.mul(x, alpha), beta)
        case "scaledtanh", (alpha, beta):
            return op.mul(op.activate(ActivationFunction.TANH, op.mul(x, beta)), alpha)
        case "thresholdedrelu", (alpha,):
            return op.select(op.compare(ComparisonOperation.GREATER, x, alpha), x, 0)
        case "softsign", _:
            return op.div(x, op.add(op.unary(UnaryOperation.ABS, x), 1))
    require(name in _LAYER_FUNCTIONS, f"the activation {name!r} is unknown")
    return op.activate(_LAYER_FUNCTIONS[name], x, *parameters)
