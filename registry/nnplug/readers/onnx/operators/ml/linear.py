"""Linear models, and support vector machines, which are linear in their kernels."""

from typing import Final

import numpy as np

from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator
from nnplug.readers.onnx.operators.ml.registration import translates
from nnplug.readers.onnx.operators.ml.scores import (
    affine,
    as_rows,
    best_label,
    both_classes,
    transformed,
)
from nnplug_spec import (
    ActivationFunction,
    Array,
    BinaryOperation,
    ComparisonOperation,
    DataType,
    ReduceOperation,
    Tensor,
    UnaryOperation,
)

_SWEEPS: Final = 6
"""How many of libsvm's sweeps are written out. It allows 100, but usually stops within four."""


@translates("LinearRegressor")
def _linear_regressor(op: Operator, x: Tensor) -> Tensor:
    return transformed(op, _linear(op, as_rows(op, x), op.get("intercepts") or 0))


@translates("LinearClassifier")
def _linear_classifier(op: Operator, x: Tensor) -> tuple[Tensor, Tensor]:
    return _classified(op, _linear(op, as_rows(op, x), op.get("intercepts") or 0))


@translates("SVMRegressor")
def _svm_regressor(op: Operator, x: Tensor) -> Tensor:
    rows = as_rows(op, x)
    scores = _linear(op, _kernels(op, rows) if op["n_supports"] else rows, op["rho"][0])
    if op["one_class"]:
        scores = op.select(_is_positive(op, scores), op.like(scores, 1), -1)
    return transformed(op, scores)


@translates("SVMClassifier")
def _svm_classifier(op: Operator, x: Tensor) -> tuple[Tensor, Tensor]:
    """There is a machine for each pair of classes, which votes for one of them."""
    rows, counts = as_rows(op, x), op.get("vectors_per_class", ())
    if not any(counts):
        return _classified(op, _linear(op, rows, op["rho"][0]))
    classes = len(counts)
    op.reserve_table([classes, classes, max(classes, sum(counts)) // 16])
    first, second = np.triu_indices(classes, 1)
    owner = np.repeat(np.arange(classes), counts)
    duals = np.reshape(op["coefficients"], (classes - 1, len(owner)))
    weights = duals[second - 1] * (owner == first[:, None])
    weights += duals[first] * (owner == second[:, None])
    scores = affine(op, _kernels(op, rows), weights, op["rho"])

    unit = np.eye(classes)
    first_wins = op.cast(_is_positive(op, scores), DataType.FLOAT32)
    votes = affine(op, first_wins, (unit[first] - unit[second]).T, unit[second].sum(0))
    if op.get("prob_a"):
        scores = _coupled(op, scores, classes)
    elif classes == 2:
        scores = both_classes(op, scores)
    return best_label(op, votes, "classlabels_ints"), transformed(op, scores)


def _linear(op: Operator, rows: Tensor, bias: tuple[float, ...] | float) -> Tensor:
    return affine(op, rows, _matrix(op, "coefficients", rows), bias)


def _matrix(op: Operator, attribute: str, rows: Tensor) -> Array:
    values, width = op[attribute], rows.shape[1]
    require(
        width > 0 and len(values) % width == 0,
        f"its {len(values)} {attribute} do not make rows for {width} features",
    )
    return np.reshape(values, (-1, width))


def _classified(op: Operator, scores: Tensor) -> tuple[Tensor, Tensor]:
    scores = both_classes(op, scores) if scores.shape[1] == 1 else scores
    return best_label(op, scores, "classlabels_ints"), transformed(op, scores)


def _is_positive(op: Operator, x: Tensor) -> Tensor:
    return op.compare(ComparisonOperation.GREATER, x, 0)


def _total(op: Operator, x: Tensor) -> Tensor:
    return op.reduce(ReduceOperation.SUM, x, [1], True)


def _kernels(op: Operator, rows: Tensor) -> Tensor:
    """Return the kernel of each row with each support vector."""
    vectors = _matrix(op, "support_vectors", rows)
    gamma, offset, degree = op.get("kernel_params") or (0, 0, 0)
    kind = op.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    if kind == "LINEAR":
        return affine(op, rows, vectors, 0)
    if kind == "RBF":
        # |x - v|² is expanded into a product. Moving the origin among the vectors keeps its terms
        # small, so that little cancels.
        centre = vectors.mean(0).astype(np.float32)
        rows, vectors = op.sub(rows, centre), vectors - centre
        products = affine(op, rows, 2 * gamma * vectors, -gamma * np.square(vectors).sum(1))
        squares = op.mul(_total(op, op.mul(rows, rows)), gamma)
        return op.unary(UnaryOperation.EXP, op.sub(products, squares))
    products = affine(op, rows, gamma * vectors, offset)
    if kind == "POLY":
        return op.binary(BinaryOperation.POWER, products, degree)
    return op.activate(ActivationFunction.TANH, products)


def _coupled(op: Operator, scores: Tensor, classes: int) -> Tensor:
    """Turn the pairs' scores into the classes' probabilities, as libsvm does.

    It minimises `p @ q @ p` one class at a time (Wu, Lin and Weng's second method), and stops well
    short of the minimum. So each row is held from the sweep at which libsvm would have stopped.
    """
    op.reserve_steps(_SWEEPS * classes)
    logits = op.sub(op.mul(scores, -np.array(op["prob_a"])), np.array(op["prob_b"]))
    sigmoid = op.activate(ActivationFunction.SIGMOID, logits)
    first_wins = op.activate(ActivationFunction.CLIP, sigmoid, 1e-7, 1 - 1e-7)
    # `beats[:, i, j]` is the chance that i beats j, and 0 on the diagonal.
    pairs, upper = scores.shape[1], np.triu_indices(classes, 1)
    columns = np.full((classes, classes), 2 * pairs)
    columns[upper], columns.T[upper] = np.arange(2 * pairs).reshape(2, pairs)
    zero = op.zeros((scores.shape[0], 1), scores.dtype)
    beats = op.gather(op.concat([first_wins, op.sub(1, first_wins), zero], 1), columns, 1)
    unit, diagonal = np.eye(classes), _total(op, op.mul(beats, beats))
    q = op.sub(op.mul(diagonal, unit), op.mul(beats, op.transpose(beats, (0, 2, 1))))

    def residual(p: Tensor) -> Tensor:
        """`p` is a column for each sample, and so is this."""
        gradient = op.transpose(_total(op, op.mul(q, p)), (0, 2, 1))
        return op.sub(_total(op, op.mul(p, gradient)), gradient)

    curvature = op.transpose(diagonal, (0, 2, 1))
    p = op.broadcast_to(op.like(scores, 1 / classes), (scores.shape[0], classes, 1))
    for _ in range(_SWEEPS):
        before, errors = p, residual(p)
        worst = op.reduce(ReduceOperation.MAX, op.unary(UnaryOperation.ABS, errors), [1], True)
        for index in range(classes):
            step = op.div(residual(p) if index else errors, curvature)
            p = op.add(p, op.mul(step, unit[:, [index]]))
            p = op.div(p, _total(op, p))
        p = op.select(op.compare(ComparisonOperation.LESS, worst, 0.005 / classes), before, p)
    return op.squeeze(p, 2)
