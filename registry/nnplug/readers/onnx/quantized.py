"""How ONNX's ways of writing a quantized network become quantized layers.

ONNX keeps scales in operators: `DequantizeLinear`, a float operator, then `QuantizeLinear`. Layers
keep them in tensors. So the three steps are read lazily:

1. Dequantizing adds no layer, and gives a `QuantizedValue`.
2. An operator on such values adds no layer either, and gives a `PendingResult`.
3. Quantizing that result adds the operator's one quantized layer.

Any other reader of these values gets floats, as ONNX describes. A QLinear operator is all three.
"""

from collections.abc import Sequence

import numpy as np
from attrs import define, evolve, field

from nnplug.readers.onnx.operator import (
    Lazy,
    Operator,
    Takes,
    Translator,
    Value,
    as_tensor,
    as_tensors,
)
from nnplug_spec import (
    Cast,
    DataType,
    Dequantize,
    LayerValidationError,
    Quantization,
    Quantize,
    Rounding,
    Tensor,
)


def shifted(quantization: Quantization, steps: int) -> Quantization:
    """Return the quantization with its zero points raised by `steps`."""
    return evolve(quantization, zero_points=np.add(quantization.zero_points, steps))


def requantize(op: Operator, x: Tensor, quantization: Quantization) -> Tensor:
    """Quantize to int8, unless the tensor has this quantization already."""
    if x.dtype is DataType.QASYMM_S8 and x.info.quantization == quantization:
        return x
    return op.emit(Quantize(DataType.QASYMM_S8, quantization, Rounding.HALF_TO_EVEN), x)


@define(eq=False)
class QuantizedValue(Lazy):
    """A `QASYMM_S8` tensor that ONNX sees as `dtype`: its real numbers, or its int8 or uint8."""

    op: Operator
    tensor: Tensor
    dtype: DataType
    _plain: Tensor | None = field(default=None, init=False)

    def plain(self) -> Tensor:
        if self._plain is None:
            x, quantization = self.tensor, self.tensor.info.quantization
            if self.dtype is DataType.UNSIGNED8 and quantization is not None:
                x = self.op.emit(Quantize(DataType.QASYMM_U8, shifted(quantization, 128)), x)
            layer = Dequantize(self.dtype) if self.dtype.is_float else Cast(self.dtype)
            self._plain = self.op.emit(layer, x)
            if self.dtype.is_float:
                self.op.draft.mark_result(self._plain, self.op.name)
        return self._plain


@define(eq=False)
class PendingResult(Lazy):
    """An operator on quantized inputs, whose result may or may not be quantized next."""

    op: Operator
    translator: Translator
    inputs: Sequence[Value]
    _plain: Tensor | None = field(default=None, init=False)
    _quantized: dict[Quantization, Tensor | None] = field(factory=dict, init=False)

    def plain(self) -> Tensor:
        if self._plain is None:
            with self.op.reporting_errors():
                self._plain = as_tensor(self.translator(self.op, as_tensors(self.inputs))[0])
            self.op.draft.mark_result(self._plain, self.op.name)
        return self._plain

    def quantized(self, quantization: Quantization) -> Tensor | None:
        """Return the result from one quantized layer, or None if no such layer computes it."""
        if quantization not in self._quantized:
            with self.op.reporting_errors():
                self._quantized[quantization] = result = self._as_one_layer(quantization)
            if result is not None:
                self.op.draft.mark_result(result, self.op.name)
        return self._quantized[quantization]

    def _as_one_layer(self, quantization: Quantization) -> Tensor | None:
        first = self.inputs[0]
        if self.translator.takes_for(self.op) is Takes.QUANTIZED:
            inputs = [_stored(value) if _is_real(value) else value for value in self.inputs]
        else:
            # Moving and clamping commute with rounding, so the layer before may round instead.
            x = (
                first.quantized(quantization)
                if isinstance(first, PendingResult)
                else _stored(first)
            )
            if x is None:
                return None
            inputs = [x, *self.inputs[1:]]
        op, tensors = evolve(self.op, quantization=quantization), as_tensors(inputs)
        try:
            with op.draft.watch() as added:
                result = as_tensor(self.translator(op, tensors)[0])
        except LayerValidationError:
            return None
        # A composition of several layers would round, and saturate, between them.
        if not result.dtype.is_quantized or sum(entry.layer.requantizes for entry in added) > 1:
            return None
        return requantize(op, result, quantization)


def apply(op: Operator, translator: Translator, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """Translate an operator, keeping its inputs quantized if it can take them so."""
    for value in inputs:
        if isinstance(value, Lazy) and (result := value.read_by(op, inputs)):
            return (result,)
    takes, first = translator.takes_for(op), next(iter(inputs), None)
    if takes is Takes.VALUES:
        return translator(op, inputs)
    if takes is Takes.MOVED and isinstance(first, QuantizedValue):
        try:
            results = map(as_tensor, translator(op, [first.tensor, *as_tensors(inputs[1:])]))
        except LayerValidationError:
            pass
        else:
            return tuple(
                QuantizedValue(op, x, first.dtype) if x.dtype.is_quantized else x for x in results
            )
    elif takes is not Takes.PLAIN and len(op.node.outputs) == 1:
        if op.node.type == "Add" and (biased := _biased_product(op, inputs)):
            return (biased,)
        if _is_real(first) or (takes is not Takes.QUANTIZED and isinstance(first, PendingResult)):
            return (PendingResult(op, translator, inputs),)
    return translator(op, as_tensors(inputs))


def _biased_product(op: Operator, inputs: Sequence[Value]) -> PendingResult | None:
    """Join a MatMul to the Add that follows it, where the model rounds nothing between them."""
    for product, other in (inputs, inputs[::-1]):
        if isinstance(product, PendingResult) and product.op.node.type == "MatMul":
            weights, bias = _stored(product.inputs[1]), _stored(other)
            if (
                len(product.inputs) == 2
                and weights is not None
                and bias is not None
                and bias.is_constant
                and bias.info.rank == 1
                and bias.shape == weights.shape[1:]
            ):
                return PendingResult(op, product.translator, [*product.inputs, other])
    return None


def _is_real(value: Value) -> bool:
    return isinstance(value, QuantizedValue) and value.dtype.is_float


def _stored(value: Value) -> Tensor | None:
    if isinstance(value, QuantizedValue):
        return value.tensor
    return value if isinstance(value, Tensor) else None
