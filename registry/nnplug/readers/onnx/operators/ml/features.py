"""Operators that prepare features."""

import math

import numpy as np

from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator
from nnplug.readers.onnx.operators.ml.registration import translates
from nnplug.readers.onnx.operators.ml.scores import as_rows
from nnplug_spec import (
    Array,
    ComparisonOperation,
    DataType,
    ReduceOperation,
    Tensor,
    UnaryOperation,
)


@translates("Scaler")
def _scaler(op: Operator, x: Tensor) -> Tensor:
    x = x if x.dtype.is_float else op.cast(x, DataType.FLOAT32)
    centred = op.sub(x, np.array(op.get("offset", 0)))
    return op.cast(op.mul(centred, np.array(op.get("scale", 1))), DataType.FLOAT32)


@translates("Normalizer")
def _normalizer(op: Operator, x: Tensor) -> Tensor:
    x = op.cast(x, DataType.FLOAT32)
    match op.choice("norm", "MAX", "L1", "L2"):
        case "MAX":
            norm = op.reduce(ReduceOperation.MAX, x, [-1], True)
        case "L1":
            norm = op.reduce(ReduceOperation.SUM, op.unary(UnaryOperation.ABS, x), [-1], True)
        case _:
            squares = op.reduce(ReduceOperation.SUM, op.mul(x, x), [-1], True)
            norm = op.unary(UnaryOperation.SQRT, squares)
    return op.div(x, op.select(_matches(op, norm, 0), 1, norm))


@translates("Binarizer")
def _binarizer(op: Operator, x: Tensor) -> Tensor:
    threshold = op["threshold"] if x.dtype.is_float else math.floor(op["threshold"])
    return op.cast(op.compare(ComparisonOperation.GREATER, x, threshold), x.dtype)


@translates("Imputer")
def _imputer(op: Operator, x: Tensor) -> Tensor:
    kind = "float" if x.dtype.is_float else "int64"
    is_missing = _matches(op, x, op[f"replaced_value_{kind}"])
    return op.select(is_missing, np.array(op[f"imputed_value_{kind}s"]), x)


@translates("ArrayFeatureExtractor")
def _array_feature_extractor(op: Operator, x: Tensor, indices: Tensor) -> Tensor:
    x = op.unsqueeze(x, 0) if x.info.rank == 1 else x
    return op.gather(x, op.reshape(indices, [-1]), x.info.rank - 1)


@translates("FeatureVectorizer")
def _feature_vectorizer(op: Operator, *inputs: Tensor) -> Tensor:
    widths = op["inputdimensions"]
    require(len(widths) == len(inputs), f"it has {len(widths)} widths for {len(inputs)} inputs")
    parts = zip((as_rows(op, x) for x in inputs), widths, strict=True)
    return op.concat([op.pad(x, [(0, width - x.shape[1])]) for x, width in parts], 1)


@translates("OneHotEncoder")
def _one_hot_encoder(op: Operator, x: Tensor) -> Tensor:
    category = op.unsqueeze(op.cast(x, DataType.SIGNED64), -1)
    return op.cast(_matches(op, category, np.array(op["cats_int64s"])), DataType.FLOAT32)


@translates("LabelEncoder")
def _label_encoder(op: Operator, x: Tensor) -> Tensor:
    keys, values = _listed(op, "keys"), _listed(op, "values")
    require(len(keys) == len(values), f"it has {len(keys)} keys and {len(values)} values")
    default = op.get("default_tensor")
    if default is None:
        default = op.get("default_float", -0.0) if values.dtype.kind == "f" else op["default_int64"]
    table = np.append(np.asarray(default, values.dtype), values)
    # A key's rank counts from 1, so the greatest is that of the last match, or 0 for the default.
    found = op.cast(_matches(op, op.unsqueeze(x, -1), keys), DataType.SIGNED32)
    rank = op.reduce(ReduceOperation.MAX, op.mul(found, np.arange(1, len(table))), [-1])
    return op.gather(op.constant(table), rank)


def _listed(op: Operator, role: str) -> Array:
    if (tensor := op.get(f"{role}_tensor")) is not None:
        require(tensor.dtype != object, f"its {role} are strings. Number them, and export again")
        return np.asarray(tensor)
    if floats := op.get(f"{role}_floats"):
        return np.array(floats, np.float32)
    return np.array(op[f"{role}_int64s"], np.int64)


def _matches(op: Operator, x: Tensor, keys: Array | float) -> Tensor:
    """Compare for equality, with NaN equal to itself."""
    equal = op.compare(ComparisonOperation.EQUAL, x, keys)
    if not np.isnan(keys).any():
        return equal
    is_nan = op.compare(ComparisonOperation.NOT_EQUAL, x, x)
    return op.select(op.constant(np.isnan(keys)), is_nan, equal)
