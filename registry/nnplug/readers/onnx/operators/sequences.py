"""Sequences and optionals. Their lengths are known at load, so they leave no layer behind."""

from nnplug.graphs.shapes import normalize_axis
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, Value, as_tensor, translates
from nnplug_spec import DYNAMIC, LayerValidationError, Tensor


def _items(sequence: Value) -> list[Tensor]:
    if not isinstance(sequence, list):
        raise LayerValidationError("it needs a sequence")
    return list(sequence)


def _position(op: Operator, position: Value, items: list[Tensor], last: int) -> int:
    index: int = last if position is None else op.scalar(as_tensor(position))
    require(
        -len(items) <= index <= last, f"there is no position {index} among {len(items)} tensors"
    )
    return index


@translates("SequenceConstruct", "SequenceEmpty")
def construct(op: Operator, *items: Tensor) -> Value:
    return list(items)


@translates("SequenceInsert", takes=Takes.VALUES)
def insert(op: Operator, sequence: Value, item: Value, position: Value = None) -> Value:
    items = _items(sequence)
    items.insert(_position(op, position, items, len(items)), as_tensor(item))
    return items


@translates("SequenceErase", takes=Takes.VALUES)
def erase(op: Operator, sequence: Value, position: Value = None) -> Value:
    items = _items(sequence)
    del items[_position(op, position, items, len(items) - 1)]
    return items


@translates("SequenceAt", takes=Takes.VALUES)
def item_at(op: Operator, sequence: Value, position: Value) -> Tensor:
    items = _items(sequence)
    return items[_position(op, position, items, len(items) - 1)]


@translates("SequenceLength", takes=Takes.VALUES)
def length(op: Operator, sequence: Value) -> Tensor:
    return op.indices(len(_items(sequence)))


@translates("SequenceMap", takes=Takes.VALUES)
def map_items(op: Operator, sequence: Value, *others: Value) -> tuple[Value, ...]:
    rows = [
        op.call(op["body"], [item, *(x[i] if isinstance(x, list) else x for x in others)])
        for i, item in enumerate(_items(sequence))
    ]
    return tuple([as_tensor(row[i]) for row in rows] for i in range(len(op["body"].outputs)))


@translates("ConcatFromSequence", takes=Takes.VALUES)
def concatenate(op: Operator, sequence: Value) -> Tensor:
    items = _items(sequence)
    require(items, "the sequence is empty")
    return (op.stack if op["new_axis"] else op.concat)(items, op["axis"])


@translates("SplitToSequence")
def split(op: Operator, x: Tensor, sizes: Tensor | None = None) -> Value:
    axis = normalize_axis(op["axis"], x.info.rank)
    whole, lengths = x.shape[axis], op.integers(sizes) or [1]
    require(whole != DYNAMIC, "the number of pieces would depend on data")
    if sizes is None or sizes.info.rank == 0:
        (piece,) = lengths
        require(piece > 0, f"cannot cut {whole} into pieces of {piece}")
        op.reserve_steps(whole // piece)
        lengths = [min(piece, whole - start) for start in range(0, whole, piece)]
    pieces = op.split(x, axis, lengths) if lengths else []
    return list(pieces) if sizes or op["keepdims"] else [op.squeeze(p, axis) for p in pieces]


@translates("Optional", takes=Takes.VALUES)
def optional(op: Operator, value: Value = None) -> Value:
    return value


@translates("OptionalGetElement", takes=Takes.VALUES)
def get_element(op: Operator, value: Value) -> Value:
    require(value is not None, "the optional is empty")
    return value


@translates("OptionalHasElement", takes=Takes.VALUES)
def has_element(op: Operator, value: Value = None) -> Tensor:
    return op.constant(value is not None)
