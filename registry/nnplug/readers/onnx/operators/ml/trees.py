"""Ensembles of decision trees. Every sample goes down every tree at once, a level at a time."""

from collections.abc import Iterable
from typing import Final

import numpy as np
from attrs import frozen

from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator
from nnplug.readers.onnx.operators.ml.registration import translates
from nnplug.readers.onnx.operators.ml.scores import (
    TRANSFORMS,
    as_rows,
    best_label,
    both_classes,
    transformed,
)
from nnplug_spec import (
    Array,
    BinaryOperation,
    ComparisonOperation,
    DataType,
    ReduceOperation,
    Tensor,
    TensorInfo,
)

_COMPARISONS: Final = {
    "BRANCH_LEQ": ComparisonOperation.LESS_OR_EQUAL,
    "BRANCH_LT": ComparisonOperation.LESS,
    "BRANCH_GTE": ComparisonOperation.GREATER_OR_EQUAL,
    "BRANCH_GT": ComparisonOperation.GREATER,
    "BRANCH_EQ": ComparisonOperation.EQUAL,
    "BRANCH_NEQ": ComparisonOperation.NOT_EQUAL,
}
# These two are in the order in which TreeEnsemble numbers them.
_MODES: Final = (*_COMPARISONS, "BRANCH_MEMBER", "LEAF")
_AGGREGATES: Final = {
    "AVERAGE": (ReduceOperation.MEAN, np.add, 0),
    "SUM": (ReduceOperation.SUM, np.add, 0),
    "MIN": (ReduceOperation.MIN, np.minimum, np.inf),
    "MAX": (ReduceOperation.MAX, np.maximum, -np.inf),
}


@frozen(eq=False, kw_only=True)
class _Forest:
    """Tables with a row for each node of every tree, leaves included."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    members: Array | None = None
    """The set that each node tests for, padded with NaN."""
    missing_is_true: Array
    children: Array
    """The rows of the false and the true child. A leaf is its own child, so samples wait there."""
    votes: tuple[Array, Array, Array]
    """The row, the target and the weight of each vote that a leaf casts."""


@translates("TreeEnsembleRegressor")
def _regressor(op: Operator, x: Tensor) -> Tensor:
    aggregate = op.choice("aggregate_function", *_AGGREGATES)
    scores = _scores(op, x, _forest_by_ids(op, "target"), op["n_targets"], aggregate)
    return op.cast(transformed(op, _plus_base(op, scores)), DataType.FLOAT32)


@translates("TreeEnsembleClassifier")
def _classifier(op: Operator, x: Tensor) -> tuple[Tensor, Tensor]:
    forest, classes = _forest_by_ids(op, "class"), len(op["classlabels_int64s"])
    scores = _plus_base(op, _scores(op, x, forest, classes, "SUM"))
    _, targets, weights = forest.votes
    if classes == 2 and len(set(targets)) == 1 and len(_numbers(op, "base_values")) < 2:
        # Exporters score the second class alone, under either id: with its probability if no
        # weight is negative and nothing transforms it, and else with a margin.
        is_probability = weights.min() >= 0 and op["post_transform"] == "NONE"
        score = op.take(scores, 1, slice(targets[0], targets[0] + 1))
        scores = both_classes(op, score, total=1 if is_probability else 0)
    label = best_label(op, scores, "classlabels_int64s")
    return label, op.cast(transformed(op, scores), DataType.FLOAT32)


@translates("TreeEnsemble")
def _ensemble(op: Operator, x: Tensor) -> Tensor:
    aggregate = list(_AGGREGATES)[op.choice("aggregate_function", *range(len(_AGGREGATES)))]
    transform = TRANSFORMS[op.choice("post_transform", *range(len(TRANSFORMS)))]
    scores = _scores(op, x, _forest_by_positions(op), op["n_targets"], aggregate)
    return op.cast(transformed(op, scores, transform), x.dtype)


def _numbers(op: Operator, name: str) -> Array:
    """Float64 numbers come in an attribute of their own."""
    return np.asarray(op.get(f"{name}_as_tensor", op.get(name, ())), np.float64)


def _plus_base(op: Operator, scores: Tensor) -> Tensor:
    base = _numbers(op, "base_values")
    return op.add(scores, base) if base.any() else scores


def _missing_is_true(op: Operator, rows: int) -> Array:
    stated = np.array(op.get("nodes_missing_value_tracks_true", ()), bool)
    return np.pad(stated, (0, rows - len(stated)))


def _forest_by_ids(op: Operator, prefix: str) -> _Forest:
    """Read the older operators, in which a node is known by its tree's id and its own."""
    trees = op["nodes_treeids"]
    row_of = {key: row for row, key in enumerate(zip(trees, op["nodes_nodeids"], strict=True))}

    def rows(trees: Iterable[int], nodes: Iterable[int]) -> Array:
        return np.array([row_of.get(key, -1) for key in zip(trees, nodes, strict=True)], np.int64)

    require(set(op["nodes_modes"]) <= {*_COMPARISONS, "LEAF"}, "a node has an unknown mode")
    modes = np.array(op["nodes_modes"])
    is_leaf = modes == "LEAF"
    children = np.stack([rows(trees, op[f"nodes_{way}nodeids"]) for way in ("false", "true")], 1)
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    voters = rows(op[f"{prefix}_treeids"], op[f"{prefix}_nodeids"])
    return _Forest(
        roots=np.setdiff1d(np.arange(len(modes)), children[~is_leaf]),
        modes=modes,
        features=np.where(is_leaf, 0, op["nodes_featureids"]),
        thresholds=_numbers(op, "nodes_values"),
        missing_is_true=_missing_is_true(op, len(modes)),
        children=children,
        votes=(voters, np.array(op[f"{prefix}_ids"]), _numbers(op, f"{prefix}_weights")),
    )


def _forest_by_positions(op: Operator) -> _Forest:
    """Read TreeEnsemble, which lists its leaves apart. Here they follow the branches."""
    modes, weights = np.take(_MODES, op["nodes_modes"]), op["leaf_weights"].astype(np.float64)
    leaves, after = len(modes) + np.arange(len(weights)), (0, len(weights))
    sides = [
        np.array(op[f"nodes_{way}nodeids"]) + len(modes) * np.array(op[f"nodes_{way}leafs"], bool)
        for way in ("false", "true")
    ]
    members = None
    if len(tests := np.flatnonzero(modes == "BRANCH_MEMBER")):
        listed = op["membership_values"].astype(np.float64)
        sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)[: len(tests)]
        op.reserve_table(shape := (len(modes) + len(leaves), max(map(len, sets))))
        members = np.full(shape, np.nan)
        for row, values in zip(tests, sets, strict=True):
            members[row, : len(values)] = values
    return _Forest(
        roots=np.array(op["tree_roots"]),
        modes=np.append(modes, ["LEAF"] * len(leaves)),
        features=np.pad(op["nodes_featureids"], after),
        thresholds=np.pad(op["nodes_splits"], after),
        members=members,
        missing_is_true=_missing_is_true(op, len(modes) + len(leaves)),
        children=np.stack([np.append(side, leaves) for side in sides], 1),
        votes=(leaves, np.array(op["leaf_targetids"]), weights),
    )


def _scores(op: Operator, x: Tensor, forest: _Forest, targets: int, aggregate: str) -> Tensor:
    """Return what the trees give for each sample and target."""
    dtype = DataType.FLOAT64 if x.dtype is DataType.FLOAT64 else DataType.FLOAT32
    rows, count = as_rows(op, x, dtype), len(forest.modes)
    voters, voted, weights = forest.votes
    require(len(forest.roots), "it has no tree")
    for what, values, limit in (
        ("node", np.concatenate([forest.roots, forest.children.ravel(), voters]), count),
        ("feature", forest.features, rows.shape[1]),
        ("target", voted, targets),
    ):
        require(np.all((values >= 0) & (values < limit)), f"it names a {what} beyond its {limit}")
    reduction, combine, neutral = _AGGREGATES[aggregate]
    op.reserve(TensorInfo((count, targets), dtype), f'the leaves of "{op.name}"')
    table = np.full((count, targets), neutral, dtype.numpy)
    combine.at(table, (voters, voted), weights)
    reached = op.gather(op.constant(table), _descend(op, rows, forest))
    scores = op.reduce(reduction, reached, [1])
    if neutral:  # A target that no leaf voted for scores 0.
        scores = op.select(op.compare(ComparisonOperation.EQUAL, scores, neutral), 0, scores)
    return scores


def _descend(op: Operator, rows: Tensor, forest: _Forest) -> Tensor:
    """Return the leaf that each sample reaches in each tree."""
    samples, width = rows.shape
    index = DataType.SIGNED32 if rows.info.size < 2**31 else DataType.SIGNED64
    features = op.constant(forest.features, index)
    false, true = (op.constant(side, index) for side in forest.children.T)
    thresholds = op.like(rows, forest.thresholds)
    members = None if forest.members is None else op.like(rows, forest.members)
    missing_is_true = op.constant(forest.missing_is_true)
    has_mode = {m: op.constant(forest.modes == m) for m in _MODES[:-1] if m in forest.modes}

    def holds(mode: str, value: Tensor, node: Tensor) -> Tensor:
        if members is None or mode in _COMPARISONS:
            return op.compare(_COMPARISONS[mode], value, op.gather(thresholds, node))
        same = op.compare(
            ComparisonOperation.EQUAL, op.unsqueeze(value, 2), op.gather(members, node)
        )
        return op.reduce(ReduceOperation.MAX, same, [2])

    flat = op.reshape(rows, [samples * width])
    starts = op.mul(op.positions(samples, 0, 2, index), width)
    node = op.constant(forest.roots, index)
    for _ in range(_depth(op, forest)):
        value = op.gather(flat, op.add(starts, op.gather(features, node)))
        usual, *others = has_mode
        is_true = holds(usual, value, node)
        for mode in others:
            is_true = op.select(op.gather(has_mode[mode], node), holds(mode, value, node), is_true)
        if forest.missing_is_true.any():
            is_nan = op.compare(ComparisonOperation.NOT_EQUAL, value, value)
            sent = op.binary(BinaryOperation.AND, is_nan, op.gather(missing_is_true, node))
            is_true = op.binary(BinaryOperation.OR, is_true, sent)
        node = op.select(is_true, op.gather(true, node), op.gather(false, node))
    return op.broadcast_to(node, (samples, len(forest.roots)))


def _depth(op: Operator, forest: _Forest) -> int:
    """Return the most branches on the way from a root to a leaf."""
    level, depth = forest.roots, 0
    while len(branches := level[forest.modes[level] != "LEAF"]):
        depth += 1
        require(depth <= len(forest.modes), "one of its trees has a cycle")
        op.reserve_steps(depth)
        level = np.unique(forest.children[branches])
    return depth
