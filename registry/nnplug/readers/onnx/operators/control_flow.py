"""Branches and loops. A graph has neither, so a branch is chosen and a loop is unrolled."""

import itertools
from collections.abc import Sequence
from typing import Final

import numpy as np

from nnplug.errors import ModelError
from nnplug.graphs.probe import ValueNeededError
from nnplug.graphs.shapes import normalize_axis
from nnplug.graphs.stand_ins import ATTRIBUTES, STANDARD
from nnplug.readers.onnx.draft import PendingNode
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, Value, as_tensor, translates
from nnplug.readers.onnx.structure import OnnxGraph
from nnplug.readers.onnx.tensors import data_type
from nnplug_spec import (
    DYNAMIC,
    LayerValidationError,
    LogSoftmax,
    Reduce,
    ReduceOperation,
    Softmax,
    StandIn,
    Tensor,
    Transpose,
)

_Pairs = list[tuple[Tensor, Tensor]]

_INFALLIBLE_STAND_INS: Final = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Expm1", "Log1p", "Sinh"),
    *("BitCast", "NonZero", "Shape", "Slice", "Unique", "Unsqueeze"),
}
"""Those that accept any data, of any length."""


@translates("If")
def branch(op: Operator, condition: Tensor) -> tuple[Value, ...]:
    require(condition.info.size == 1, "the condition is not one boolean")
    branches = op["then_branch"], op["else_branch"]
    if _comes_from_a_plugin(op, condition):
        # The condition cannot be computed at load, so both branches run even if one may fail.
        results: _Pairs | None = _run_both(op, branches)
    elif (known := op.draft.known(condition)) is not None:
        return tuple(op.call(branches[not known.item()], []))
    else:
        results = _speculate(op, branches)
    if results is None or any(a.info.rank != b.info.rank for a, b in results):
        return tuple(op.call(branches[not op.scalar(condition)], []))
    # Running both branches and keeping the results of one lets one plan serve every input.
    return tuple(_select_result(op, op.reshape(condition, ()), a, b) for a, b in results)


def _comes_from_a_plugin(op: Operator, tensor: Tensor) -> bool:
    """Whether a tensor is computed from an operator that the reference backend does not know."""
    pending, seen = [tensor], {tensor}
    while pending:
        if entry := op.draft.producer(pending.pop()):
            layer = entry.layer
            if isinstance(layer, StandIn) and (
                layer.domain != STANDARD or layer.name not in ATTRIBUTES
            ):
                return True
            pending += set(entry.inputs) - seen
            seen.update(entry.inputs)
    return False


def _run_both(op: Operator, branches: Sequence[OnnxGraph]) -> _Pairs:
    first, second = (list(map(as_tensor, op.call(graph, []))) for graph in branches)
    return list(zip(first, second, strict=True))


def _speculate(op: Operator, branches: Sequence[OnnxGraph]) -> _Pairs | None:
    """Pair up both branches' results, or return None if one may not run when it is not taken."""
    try:
        with op.draft.watch() as added:
            pairs = _run_both(op, branches)
    except ValueNeededError:
        raise
    except (ModelError, LayerValidationError):
        return None
    return None if any(map(_may_fail, added)) else pairs


def _may_fail(entry: PendingNode) -> bool:
    """Whether some data can make the layer raise an error, as an empty axis does ArgMax."""
    layer, inputs = entry.layer, entry.inputs
    is_dynamic = any(x.info.is_dynamic for x in inputs)
    if isinstance(layer, StandIn):
        if layer.domain != STANDARD:
            return True
        if layer.name in ("CumProd", "CumSum", "TopK"):
            return is_dynamic or not inputs[1].is_constant
        return layer.name not in _INFALLIBLE_STAND_INS
    if layer.elementwise:
        # A dynamic length may fail to broadcast against another tensor's.
        return is_dynamic and len({x for x in inputs if x.info.size != 1 or x.info.is_dynamic}) > 1
    return is_dynamic and not isinstance(layer, LogSoftmax | Reduce | Softmax | Transpose)


def _select_result(op: Operator, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.shape == b.shape and not a.info.is_dynamic:
        return op.select(condition, a, b)
    # Shapes may differ, so lay both tensors end to end and cut the right one out.
    shapes = op.shape_of(a), op.shape_of(b)
    size = op.reduce(ReduceOperation.PROD, shapes[0], [0], keep_dims=True)
    both = op.concat(
        [op.reshape(x, [DYNAMIC if x.info.is_dynamic else x.info.size]) for x in (a, b)], 0
    )
    bounds = op.select(condition, 0, size), op.select(condition, size, np.iinfo(np.int64).max)
    axes, steps = op.indices([0]), op.indices([1])
    chosen = op.at_run_time("Slice", [both, *bounds, axes, steps], a.info.with_shape([DYNAMIC]))
    info = a.info.with_shape(
        m if m == n else DYNAMIC for m, n in zip(a.shape, b.shape, strict=True)
    )
    return op.at_run_time("Reshape", [chosen, op.select(condition, *shapes)], info, allowzero=1)


@translates("Loop", takes=Takes.VALUES)
def loop(op: Operator, limit: Value, condition: Value, *initial: Value) -> tuple[Value, ...]:
    body, states = op["body"], list(initial)
    count = None if limit is None else op.scalar(as_tensor(limit))
    is_conditional = condition is not None
    require(count is not None or is_conditional, "it never ends")
    op.reserve_steps(0 if is_conditional else count or 0)
    condition = op.constant(True) if condition is None else condition
    rows: list[Sequence[Value]] = []
    for step in itertools.count():
        if count is not None and step >= count:
            break
        if is_conditional and not op.scalar(as_tensor(condition)):
            break
        op.reserve_steps(step + 1)
        condition, *results = op.call(body, [op.indices(step), condition, *states])
        states = results[: len(initial)]
        rows.append(results[len(initial) :])
    names = body.outputs[1 + len(initial) :]
    return *states, *(
        _stacked(op, body, name, [row[i] for row in rows], 0) for i, name in enumerate(names)
    )


@translates("Scan")
def scan(op: Operator, *inputs: Tensor | None) -> tuple[Value, ...]:
    if op.opset >= 9:
        return _scan(op, [as_tensor(x) for x in inputs])
    # Opset 8 has a batch axis in front of everything.
    require(inputs[0] is None, "sequence lengths are not supported at opset 8")
    batched = [as_tensor(x) for x in inputs[1:]]
    items = [_scan(op, [op.take(x, 0, i) for x in batched]) for i in range(batched[0].shape[0])]
    return tuple(op.stack(parts, 0) for parts in zip(*items, strict=True))


def _scan(op: Operator, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    body, scanned = op["body"], op["num_scan_inputs"]
    require(0 < scanned <= len(inputs), f"it cannot scan {scanned} of {len(inputs)} inputs")
    carried = len(inputs) - scanned
    names = body.outputs[carried:]
    axes = op.get("scan_input_axes", [0] * scanned)
    directions = op.get("scan_input_directions") or op.get("directions") or [0] * scanned
    sources = list(zip(inputs[carried:], axes, directions, strict=True))
    counts = {x.shape[normalize_axis(axis, x.info.rank)] for x, axis, _ in sources}
    require(len(counts) == 1 and DYNAMIC not in counts, "the inputs must have one known length")
    count = counts.pop()
    op.reserve_steps(count)
    states: Sequence[Value] = inputs[:carried]
    rows = []
    for step in range(count):
        slices = [op.take(x, axis, ~step if backward else step) for x, axis, backward in sources]
        results = op.call(body, [*states, *slices])
        states = results[:carried]
        rows.append(results[carried:])
    settings = (op.get(f"scan_output_{key}", [0] * len(names)) for key in ("axes", "directions"))
    stacks = [
        _stacked(op, body, name, [row[i] for row in rows][:: -1 if backward else 1], axis)
        for i, (name, axis, backward) in enumerate(zip(names, *settings, strict=True))
    ]
    return *map(as_tensor, states), *stacks


def _stacked(op: Operator, body: OnnxGraph, name: str, steps: Sequence[Value], axis: int) -> Tensor:
    if steps:
        return op.stack([as_tensor(step) for step in steps], axis)
    require(name in body.types, f'it has no steps, and the type of "{name}" is not stated')
    stated = body.types[name]
    shape = [length if isinstance(length, int) else 0 for length in stated.shape or ()]
    shape.insert(normalize_axis(axis, len(shape) + 1), 0)
    return op.zeros(tuple(shape), data_type(stated.element_type))
