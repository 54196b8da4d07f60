"""The operators that ONNX Runtime's optimizers make of several others."""

from collections.abc import Sequence

from attrs import evolve

from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Value, as_tensor, filled
from nnplug.readers.onnx.operators.convolution import convolution
from nnplug.readers.onnx.operators.linear import gemm, matmul
from nnplug.readers.onnx.operators.microsoft.registration import translates
from nnplug.readers.onnx.operators.normalization import root_mean_square, standardize
from nnplug.readers.onnx.operators.recurrent import activate_by_name
from nnplug_spec import ActivationFunction, DataType, ReduceOperation, Tensor


def _activated(op: Operator, x: Tensor, parameters: Sequence[float]) -> Tensor:
    name = op.get("activation")
    return activate_by_name(op, name.lower(), parameters, x) if name else x


@translates("FusedConv")
def fused_convolution(
    op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None, skip: Tensor | None = None
) -> Tensor:
    y = convolution(op, x, weights, bias)
    return _activated(op, op.add(y, skip) if skip else y, op.get("activation_params", ()))


@translates("FusedGemm")
def fused_gemm(op: Operator, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    names = (f"activation_{name}" for name in ("alpha", "beta", "gamma"))
    return _activated(op, gemm(op, a, b, c), [op[name] for name in names if name in op.attributes])


@translates("FusedMatMul")
def fused_matmul(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    require(not op.get("transBatchA") and not op.get("transBatchB"), "transBatch is not supported")
    a, b = (
        op.move_axis(x, -1, -2) if op.get(flag) and x.info.rank > 1 else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    y, alpha = matmul(op, a, b), op.get("alpha", 1.0)
    return y if alpha == 1 else op.mul(y, alpha)


@translates("Gelu", "BiasGelu", "FastGelu")
def gelu(op: Operator, x: Tensor, bias: Tensor | None = None) -> Tensor:
    function = (
        ActivationFunction.GELU_TANH if op.node.type == "FastGelu" else ActivationFunction.GELU
    )
    return op.activate(function, op.add(x, bias) if bias else x)


@translates("QuickGelu")
def quick_gelu(op: Operator, x: Tensor) -> Tensor:
    return op.mul(x, op.activate(ActivationFunction.SIGMOID, op.mul(x, op.get("alpha", 1.702))))


def _with_epsilon(op: Operator) -> Operator:
    return evolve(op, attributes={"epsilon": 1e-12, **op.attributes})


@translates("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_normalization(
    op: Operator, x: Tensor, skip: Tensor, scale: Tensor, *rest: Tensor | None
) -> tuple[Value, ...]:
    require(not op.wants(1) and not op.wants(2), "its statistics are only for training")
    is_centred = op.node.type == "SkipLayerNormalization"
    shift, bias = filled(rest if is_centred else [None, *rest], 2)
    total = op.add(op.add(x, bias) if bias else x, skip)
    op, axis = _with_epsilon(op), total.info.rank - 1
    if is_centred:
        return standardize(op, total, axis, scale, shift), None, None, total
    return root_mean_square(op, total, axis, scale), None, None, total


@translates("EmbedLayerNormalization")
def embedded(
    op: Operator, words: Tensor, segments: Tensor | None, *rest: Tensor | None
) -> tuple[Tensor, ...]:
    word_table, position_table, segment_table, scale, shift, mask, positions = filled(rest, 7)
    batch, length = words.shape
    op.reserve_table([length])
    places = op.gather(as_tensor(position_table), positions or op.positions(length))
    total = op.add(op.gather(as_tensor(word_table), words), places)
    if segments and segment_table:
        total = op.add(total, op.gather(segment_table, segments))
    if mask is None:
        lengths = op.zeros((batch,), DataType.SIGNED32)
    else:
        lengths = op.reduce(ReduceOperation.SUM, mask, [1])
    return standardize(_with_epsilon(op), total, 2, scale, shift), lengths, total
