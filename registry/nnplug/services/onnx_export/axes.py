"""The ONNX forms of the layers that move elements, or look along whole axes."""

from collections.abc import Sequence

import numpy as np

from nnplug.services.onnx_export.dispatch import to_onnx
from nnplug.services.onnx_export.writer import Value, Writer, int64
from nnplug_spec import (
    ArgMinMax,
    BroadcastTo,
    Concat,
    Gather,
    LayerNormalization,
    LogSoftmax,
    Node,
    Pad,
    PaddingMode,
    Reduce,
    Reshape,
    Shape,
    Softmax,
    Splitter,
    StridedSlice,
    Transpose,
    ViewsDescriptor,
)


@to_onnx.register
def _reshape(layer: Reshape, node: Node, op: Writer) -> Value:
    return op.reshape(op.real(node.inputs[0]), layer.shape)


@to_onnx.register
def _transpose(layer: Transpose, node: Node, op: Writer) -> Value:
    return op.transpose(op.real(node.inputs[0]), layer.permutation)


@to_onnx.register
def _broadcast_to(layer: BroadcastTo, node: Node, op: Writer) -> Value:
    return op("Expand", op.real(node.inputs[0]), int64(layer.shape))


@to_onnx.register
def _concat(layer: Concat, node: Node, op: Writer) -> Value:
    return op("Concat", *map(op.real, node.inputs), axis=layer.axis)


@to_onnx.register
def _splitter(layer: Splitter, node: Node, op: Writer) -> Sequence[Value]:
    source, views = node.inputs[0], layer.views
    for axis, whole in enumerate(source.shape):
        lengths = [size[axis] for size in views.sizes]
        if sum(lengths) == whole and views == ViewsDescriptor.along(source.shape, axis, lengths):
            x = op.real(source)
            return op.many("Split", [x, int64(lengths)], [x.dtype] * len(views), {"axis": axis})
    return [_slice(op.real(source), source.shape, box, op) for box in views.slices]


@to_onnx.register
def _strided_slice(layer: StridedSlice, node: Node, op: Writer) -> Value:
    return _slice(op.real(node.inputs[0]), node.inputs[0].shape, layer.slices, op)


def _slice(x: Value, shape: Shape, slices: Sequence[slice], op: Writer) -> Value:
    rows = []
    for axis, (length, part) in enumerate(zip(shape, slices, strict=True)):
        taken = range(length)[part] or range(0)
        if taken != range(length):
            # To ONNX, an end of -1 is the last element, not the place before the first.
            end = taken.stop if taken.stop >= 0 else -length - 1
            rows.append((taken.start, end, axis, taken.step))
    return op("Slice", x, *map(int64, zip(*rows, strict=True))) if rows else x


@to_onnx.register
def _pad(layer: Pad, node: Node, op: Writer) -> Value:
    x, axes = op.real(node.inputs[0]), list(zip(node.inputs[0].shape, layer.padding, strict=True))
    if not any(map(any, layer.padding)):
        return x
    pads = int64(layer.padding).T.ravel()
    if layer.mode is PaddingMode.CONSTANT:
        return op("Pad", x, pads, layer.value)
    reflects_once = all(max(sides) < length for length, sides in axes)
    if layer.mode is PaddingMode.EDGE or (layer.mode is PaddingMode.REFLECT and reflects_once):
        return op("Pad", x, pads, mode=layer.mode.value)
    # ONNX has no symmetric mode, and engines differ on padding that goes round more than once.
    for axis, (length, (before, after)) in enumerate(axes):
        if before or after:
            sources = np.pad(np.arange(length), (before, after), layer.mode.value)
            x = op("Gather", x, int64(sources), axis=axis)
    return x


@to_onnx.register
def _gather(layer: Gather, node: Node, op: Writer) -> Value:
    x, indices = map(op.real, node.inputs)
    # ONNX makes an index out of range an error, where the contract clamps it.
    length = node.inputs[0].shape[layer.axis]
    if indices.array is None:
        return op("Gather", x, op("Clip", indices, -length, length - 1), axis=layer.axis)
    return op("Gather", x, int64(np.clip(indices.array, -length, length - 1)), axis=layer.axis)


@to_onnx.register
def _softmax(layer: Softmax, node: Node, op: Writer) -> Value:
    x = op.real(node.inputs[0])
    return op("Softmax", x if layer.beta == 1 else op("Mul", x, layer.beta), axis=layer.axis)


@to_onnx.register
def _log_softmax(layer: LogSoftmax, node: Node, op: Writer) -> Value:
    return op("LogSoftmax", op.real(node.inputs[0]), axis=layer.axis)


@to_onnx.register
def _layer_normalization(layer: LayerNormalization, node: Node, op: Writer) -> Value:
    return op("LayerNormalization", *map(op.real, node.inputs), axis=-1, epsilon=layer.epsilon)


@to_onnx.register
def _reduce(layer: Reduce, node: Node, op: Writer) -> Value:
    kind = f"Reduce{layer.operation.name.title()}"
    return op(kind, op.real(node.inputs[0]), int64(layer.axes), keepdims=layer.keep_dims)


@to_onnx.register
def _arg_min_max(layer: ArgMinMax, node: Node, op: Writer) -> Value:
    x = op.real(node.inputs[0])
    x = op.cast(x, np.uint8) if x.dtype == bool else x
    return op(f"Arg{layer.function.name.title()}", x, gives=np.int64, axis=layer.axis, keepdims=0)
