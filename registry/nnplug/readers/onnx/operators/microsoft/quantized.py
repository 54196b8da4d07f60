"""The operators that ONNX Runtime's 8-bit quantizers write."""

from attrs import evolve

from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Value, as_tensor, filled
from nnplug.readers.onnx.operators import quantization
from nnplug.readers.onnx.operators.linear import gemm
from nnplug.readers.onnx.operators.microsoft.attention import self_attention
from nnplug.readers.onnx.operators.microsoft.fused import embedded
from nnplug.readers.onnx.operators.microsoft.registration import translates, translates_values
from nnplug.readers.onnx.operators.quantization import (
    apply_and_quantize,
    dequantize,
    dequantize_bias,
)
from nnplug.readers.onnx.operators.recurrent import recurrent
from nnplug.readers.onnx.quantized import QuantizedValue
from nnplug_spec import DataType, Tensor

translates_values("QuantizeLinear")(quantization.quantize)
translates_values("DequantizeLinear")(quantization.dequantize_linear)


def _standard_name(op: Operator) -> str:
    return op.node.type.removeprefix("QLinear")


def _zero_point(op: Operator, given: Value, x: Value) -> Value:
    """Where the output has no zero point, it has the input's type."""
    if given is not None:
        return given
    return op.constant(0, x.dtype if isinstance(x, QuantizedValue) else as_tensor(x).dtype)


@translates_values("QLinearAdd", "QLinearMul")
def quantized_binary(op: Operator, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = filled(inputs, 8)
    real = [dequantize(op, a, a_scale, a_zero), dequantize(op, b, b_scale, b_zero)]
    return apply_and_quantize(op, _standard_name(op), real, scale, _zero_point(op, zero, a))


@translates_values("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax")
def quantized_unary(op: Operator, *inputs: Value) -> Value:
    x, x_scale, x_zero, scale, zero = filled(inputs, 5)
    return apply_and_quantize(
        op,
        _standard_name(op),
        [dequantize(op, x, x_scale, x_zero)],
        scale,
        _zero_point(op, zero, x),
        opset=op.get("opset", 13),
        attributes={"axis": -1, **op.attributes},
    )


@translates_values("QLinearAveragePool", "QLinearGlobalAveragePool")
def quantized_pool(op: Operator, *inputs: Value) -> Value:
    require(not op.get("channels_last"), "channels_last is not supported")
    # Unlike its float twin, ONNX Runtime's kernel takes what `ceil_mode` adds for padding.
    return quantized_unary(evolve(op, attributes={**op.attributes, "count_overhang": 1}), *inputs)


@translates_values("QLinearConcat")
def quantized_concat(op: Operator, scale: Value, zero: Value, *inputs: Value) -> Value:
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    return apply_and_quantize(
        op, "Concat", [dequantize(op, *triple) for triple in triples], scale, zero
    )


@translates_values("QLinearWhere")
def quantized_where(op: Operator, condition: Value, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    real = [condition, dequantize(op, a, a_scale, a_zero), dequantize(op, b, b_scale, b_zero)]
    return apply_and_quantize(op, "Where", real, scale, zero)


@translates_values("QGemm")
def quantized_gemm(op: Operator, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, c, scale, zero = filled(inputs, 9)
    real = [
        dequantize(op, a, a_scale, a_zero),
        dequantize(op, b, b_scale, b_zero, axis=0 if op.get("transB") else 1),
        dequantize_bias(op, c, a_scale, b_scale),
    ]
    # Here alpha scales the bias too.
    attributes = {**op.attributes, "beta": op.get("alpha", 1.0)}
    if scale is None:
        return gemm(evolve(op, attributes=attributes), *map(as_tensor, filter(None, real)))
    return apply_and_quantize(op, "Gemm", real, scale, zero, attributes=attributes)


@translates("MatMulIntegerToFloat")
def integer_matmul_to_float(
    op: Operator, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Tensor | None
) -> Tensor:
    a_zero, b_zero, bias = filled(rest, 3)
    sums = op.cast(quantization.integer_matmul(op, a, b, a_zero, b_zero), DataType.FLOAT32)
    y = op.cast(op.mul(sums, op.mul(op.widen(a_scale), op.widen(b_scale))), a_scale.dtype)
    return op.add(y, bias) if bias else y


@translates("DynamicQuantizeMatMul")
def dynamic_matmul(
    op: Operator, a: Tensor, b: Tensor, b_scale: Tensor, *rest: Tensor | None
) -> Tensor:
    stored, scale, zero_point = quantization.dynamic_quantize(op, a)
    return integer_matmul_to_float(op, stored, b, scale, b_scale, zero_point, *rest)


@translates("QAttention")
def quantized_attention(
    op: Operator, x: Tensor, weights: Tensor, bias: Tensor, *rest: Tensor | None
) -> tuple[Tensor, ...]:
    x_scale, scale, mask, x_zero, zero, past = filled(rest, 6)
    scales = as_tensor(x_scale), as_tensor(scale)
    projected = integer_matmul_to_float(op, x, weights, *scales, x_zero, zero, bias)
    return self_attention(op, projected, mask, past, None)


@translates("QEmbedLayerNormalization")
def quantized_embedding(
    op: Operator, words: Tensor, segments: Tensor | None, *rest: Tensor | None
) -> tuple[Tensor, ...]:
    given = filled(rest, 16)
    parameters = [
        stored and as_tensor(dequantize(op, stored, scale, zero))
        for stored, scale, zero in zip(given[:5], given[6:11], given[11:], strict=True)
    ]
    return embedded(op, words, segments, *parameters, given[5])


@translates("DynamicQuantizeLSTM")
def dynamic_lstm(op: Operator, x: Tensor, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """Compute in floats, where ONNX Runtime also quantizes the input and each hidden state."""
    given = filled(inputs, 11)

    def real(stored: Value, *code: Value) -> Tensor:
        # There is a scale for each direction, or for each of its columns.
        scale, zero = (op.reshape(t, (t.shape[0], 1, -1)) for t in map(as_tensor, code))
        steps = op.sub(op.cast(as_tensor(stored), scale.dtype), op.cast(zero, scale.dtype))
        return op.transpose(op.mul(steps, scale), (0, 2, 1))

    weights = real(given[0], *given[7:9]), real(given[1], *given[9:])
    plain = evolve(
        op, node=evolve(op.node, type="LSTM"), attributes={"input_forget": 0, **op.attributes}
    )
    return recurrent(plain, x, *weights, *given[2:7])
