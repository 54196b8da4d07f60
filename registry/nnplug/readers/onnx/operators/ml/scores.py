"""What classifiers and regressors share: rows of features in, scores and labels out."""

import math
from typing import Final

import numpy as np
from numpy.typing import ArrayLike

from nnplug.graphs.shapes import product
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator
from nnplug_spec import (
    ActivationFunction,
    ArgMinMax,
    ArgMinMaxFunction,
    ComparisonOperation,
    DataType,
    FullyConnected,
    Softmax,
    Tensor,
    UnaryOperation,
)

TRANSFORMS: Final = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order in which TreeEnsemble numbers them."""


def as_rows(op: Operator, x: Tensor, dtype: DataType = DataType.FLOAT32) -> Tensor:
    """Return a matrix with a row for each sample. A vector is one sample."""
    shape = (x.shape[0], product(x.shape[1:])) if x.info.rank > 1 else (1, product(x.shape))
    return op.cast(op.reshape(x, shape), dtype)


def affine(op: Operator, rows: Tensor, weights: ArrayLike, bias: ArrayLike) -> Tensor:
    """Return `rows @ weights.T + bias`."""
    matrix = op.like(rows, weights)
    offsets = op.like(rows, np.full(matrix.shape[0], bias))
    return op.emit(FullyConnected(), rows, matrix, offsets)


def both_classes(op: Operator, score: Tensor, total: float = 0) -> Tensor:
    """Give a column for each of two classes, from the score of the second and their total."""
    return op.concat([op.sub(total, score), score], 1)


def best_label(op: Operator, scores: Tensor, attribute: str) -> Tensor:
    """Return the label of each row's first highest score."""
    labels = op[attribute]
    require(
        len(labels) == scores.shape[1], f"it has {len(labels)} labels for {scores.shape[1]} classes"
    )
    return op.gather(op.indices(labels), op.emit(ArgMinMax(ArgMinMaxFunction.MAX, 1), scores))


def transformed(op: Operator, scores: Tensor, transform: str | None = None) -> Tensor:
    """Apply a transform to each row: by default, the node's `post_transform`."""
    match transform or op.choice("post_transform", *TRANSFORMS):
        case "SOFTMAX":
            return op.emit(Softmax(axis=1), scores)
        case "LOGISTIC":
            return op.activate(ActivationFunction.SIGMOID, scores)
        case "SOFTMAX_ZERO":
            size = op.unary(UnaryOperation.ABS, scores)
            is_zero = op.compare(ComparisonOperation.LESS_OR_EQUAL, size, 1e-7)
            return op.emit(Softmax(axis=1), op.select(is_zero, -math.inf, scores))
        case "PROBIT":
            return op.mul(_inverse_erf(op, op.sub(op.mul(scores, 2), 1)), math.sqrt(2))
    return scores


def _inverse_erf(op: Operator, x: Tensor) -> Tensor:
    """Winitzki's approximation, which both ONNX Runtime and ONNX's own evaluator use."""
    a = 0.147
    logarithm = op.unary(UnaryOperation.LOG, op.mul(op.sub(1, x), op.add(x, 1)))
    middle = op.add(op.mul(logarithm, 0.5), 2 / (math.pi * a))
    root = op.unary(UnaryOperation.SQRT, op.sub(op.mul(middle, middle), op.div(logarithm, a)))
    size = op.unary(UnaryOperation.SQRT, op.maximum(op.sub(root, middle), 0))
    return op.mul(op.unary(UnaryOperation.SIGN, x), size)
