"""Spelled-out attention, rotary embedding and RMS normalization, and their near misses."""

import numpy as np
import pytest

import nnplug_spec as spec
from nnplug.graphs.composer import Composer
from nnplug_spec import ComparisonOperation, DataType, ReduceOperation, UnaryOperation
from support.litert import noise

LOWEST = np.finfo(np.float32).min
SWAP = (0, 1, 3, 2)


class Spelling(Composer):
    def __init__(self, dtype=DataType.FLOAT32):
        super().__init__(spec.GraphBuilder(), "model")
        self.dtype = dtype

    def input(self, name, *shape):
        return self.builder.input(name, shape, self.dtype)

    def flags(self, *shape):
        """Mostly false, so that some rows have no true one."""
        return self.compare(ComparisonOperation.GREATER, self.input("flags", *shape), 2)

    def dot(self, a, b):
        return self.emit(spec.BatchMatMul(), a, b)

    def softmax(self, x, **fields):
        return self.emit(spec.Softmax(**fields), x)

    def guard(self, x):
        return self.select(self.compare(ComparisonOperation.NOT_EQUAL, x, x), 0, x)

    def scores(self):
        key = self.transpose(self.input("k", 2, 4, 5, 8), SWAP)
        return self.dot(self.input("q", 2, 4, 3, 8), key)

    def mix(self, shares):
        return self.dot(shares, self.input("v", 2, 4, 5, 6))


def types(graph):
    return [node.type for node in graph.nodes]


def capped(op, x):
    return op.mul(op.activate(spec.ActivationFunction.TANH, op.div(x, 3)), 2)


SHARES = {
    "plain": lambda op, s: op.softmax(s),
    "scaled": lambda op, s: op.softmax(op.div(op.mul(0.5, s), 3), beta=2),
    "capped": lambda op, s: op.softmax(op.add(capped(op, s), noise(3, 5))),
    "scaled bias": lambda op, s: op.softmax(op.mul(op.add(noise(4, 1, 5), s), 0.3)),
    "lowest": lambda op, s: op.softmax(op.select(op.flags(3, 5), s, LOWEST)),
    "inverted": lambda op, s: op.softmax(op.select(op.flags(3, 5), LOWEST, op.add(s, noise(5)))),
    "guarded": lambda op, s: op.guard(op.softmax(op.select(op.flags(2, 1, 3, 5), s, -np.inf))),
    "unguarded": lambda op, s: op.softmax(op.select(op.flags(2, 1, 3, 5), s, -np.inf)),
    "unguarded sum": lambda op, s: op.softmax(
        op.add(s, op.select(op.flags(2, 1, 3, 5), op.constant(0, s.dtype), -np.inf))
    ),
    "in float64": lambda op, s: op.cast(op.softmax(op.cast(s, DataType.FLOAT64)), s.dtype),
    "flattened": lambda op, s: op.reshape(
        op.softmax(op.add(op.reshape(s, (8, 3, 5)), noise(8, 1, 5))), s.shape
    ),
}
NOT_SHARES = {
    "another axis": lambda op, s: op.softmax(s, axis=2),
    "a mild fill": lambda op, s: op.softmax(op.select(op.flags(3, 5), s, -1e4)),
    "capped mask": lambda op, s: op.softmax(capped(op, op.add(s, noise(3, 5)))),
    "rounded": lambda op, s: op.cast(op.softmax(op.cast(s, DataType.FLOAT16)), s.dtype),
    "weighted": lambda op, s: op.mul(op.softmax(s), noise(4, 1, 1)),
    "shuffled": lambda op, s: op.reshape(op.softmax(op.reshape(s, (2, 4, 5, 3))), s.shape),
}


@pytest.mark.parametrize("name", SHARES | NOT_SHARES)
def test_attention_is_found_only_where_the_layer_gives_the_same(simplified, name):
    op = Spelling()
    graph = simplified(op.builder, op.mix((SHARES | NOT_SHARES)[name](op, op.scores())))
    assert ("Attention" in types(graph)) == (name in SHARES) == ("Softmax" not in types(graph))


def test_attention_whose_shares_are_an_output_stays(simplified):
    op = Spelling()
    shares = op.softmax(op.scores())
    assert "Attention" not in types(simplified(op.builder, op.mix(shares), shares))


@pytest.mark.parametrize("lead", [(), (3,), (2, 1, 3)])
def test_attention_may_have_any_leading_axes(simplified, lead):
    op = Spelling()
    q, k, v = (op.input(n, *lead, *s) for n, s in zip("qkv", [(3, 8), (8, 5), (5, 6)], strict=True))
    assert "Attention" in types(simplified(op.builder, op.dot(op.softmax(op.dot(q, k)), v)))


@pytest.mark.parametrize("keys", [1, 5])
@pytest.mark.parametrize(("axis", "groups"), [(2, 2), (1, 6)], ids=["in a row", "tiled"])
def test_only_heads_that_repeat_in_a_row_become_groups(simplified, axis, groups, keys):
    op = Spelling()

    def repeated(name):
        x = op.unsqueeze(op.input(name, 2, 2, keys, 8), axis)
        copies = op.broadcast_to(x, (*x.shape[:axis], 3, *x.shape[axis + 1 :]))
        return op.reshape(copies, (2, 6, keys, 8))

    key = op.mul(op.transpose(repeated("k"), SWAP), 0.5)
    shares = op.softmax(op.dot(op.mul(op.input("q", 2, 6, 3, 8), 0.25), key))
    node = simplified(op.builder, op.dot(shares, repeated("v"))).nodes[-1]
    assert (node.layer, node.inputs[1].shape[1]) == (spec.Attention(scale=0.125), groups)


def test_blocks_share_a_mask_that_each_of_them_computes(simplified):
    op = Spelling()
    x, flags = op.input("x", 1, 2, 5, 4), op.flags(5, 5)
    for _ in range(3):
        scores = op.select(flags, op.dot(x, op.transpose(x, SWAP)), LOWEST)
        x = op.dot(op.softmax(scores), x)
    found = types(simplified(op.builder, x))
    assert (found.count("Attention"), found.count("Select")) == (3, 1)


def halves(op, x, interleaved):
    half = x.shape[-1] // 2
    parts = (
        (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    )
    return [op.take(x, -1, part) for part in parts]


def joined(op, a, b, interleaved):
    if interleaved:
        return op.reshape(op.stack([a, b], a.info.rank), (*a.shape[:-1], -1))
    return op.concat([a, b], -1)


@pytest.mark.parametrize("flaw", [None, "single tables", "other pairing", "other way", "other x"])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotation_of_halves_needs_doubled_tables(simplified, interleaved, constant, flaw):
    op = Spelling()
    x = op.input("x", 2, 3, 5, 8)
    angles = op.constant(noise(5, 4)) if constant else op.input("angles", 5, 4)
    second = op.mul(angles, 2) if flaw == "single tables" else angles
    angles = joined(op, angles, second, interleaved != (flaw == "other pairing"))
    cos, sin = (op.unary(f, angles) for f in (UnaryOperation.COS, UnaryOperation.SIN))
    a, b = halves(op, op.input("y", *x.shape) if flaw == "other x" else x, interleaved)
    a, b = (b, a) if flaw == "other way" else (a, b)
    turned = joined(op, op.unary(UnaryOperation.NEG, b), a, interleaved)
    graph = simplified(op.builder, op.add(op.mul(sin, turned), op.mul(x, cos)))
    assert ("RotaryEmbedding" in types(graph)) == (flaw is None)


@pytest.mark.parametrize("is_rotation", [True, False])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_partial_rotation_of_pairs_is_one_layer(simplified, interleaved, is_rotation):
    op = Spelling()
    x, cos, sin = op.input("x", 2, 5, 11), op.input("cos", 1, 5, 4), op.input("sin", 1, 5, 4)
    turned, rest = op.split(x, 2, [8, 3])
    a, b = halves(op, turned, interleaved)
    c, s = (cos, sin) if is_rotation else (sin, cos)
    pair = op.sub(op.mul(a, cos), op.mul(b, sin)), op.add(op.mul(s, a), op.mul(b, c))
    graph = simplified(op.builder, op.concat([joined(op, *pair, interleaved), rest], 2))
    assert (types(graph) == ["RotaryEmbedding"]) == is_rotation


def mean_square(op, x, axis=-1):
    return op.add(op.reduce(ReduceOperation.MEAN, op.mul(x, x), [axis], keep_dims=True), 0.1)


def by_sum(op, x, count):
    total = op.reduce(ReduceOperation.SUM, op.mul(x, x), [-1])
    inverse = op.unary(UnaryOperation.RSQRT, op.add(op.mul(total, 1 / count), 0.1))
    return op.mul(x, op.unsqueeze(inverse, 2))


NORMALIZED = {
    "quotient": lambda op, x: op.div(x, op.unary(UnaryOperation.SQRT, mean_square(op, x))),
    "inverse": lambda op, x: op.mul(
        op.div(1, op.unary(UnaryOperation.SQRT, mean_square(op, x))), x
    ),
    "power": lambda op, x: op.mul(
        x, op.binary(spec.BinaryOperation.POWER, mean_square(op, x), -0.5)
    ),
    "sum": lambda op, x: by_sum(op, x, 8),
}
NOT_NORMALIZED = {
    "no mean": lambda op, x: by_sum(op, x, 1),
    "product": lambda op, x: op.mul(x, op.unary(UnaryOperation.SQRT, mean_square(op, x))),
    "another axis": lambda op, x: op.mul(x, op.unary(UnaryOperation.RSQRT, mean_square(op, x, 1))),
}


@pytest.mark.parametrize("name", NORMALIZED | NOT_NORMALIZED)
def test_rms_normalization_takes_in_its_scale(simplified, name):
    op = Spelling()
    y = op.mul(noise(8), (NORMALIZED | NOT_NORMALIZED)[name](op, op.input("x", 2, 8, 8)))
    assert (types(simplified(op.builder, y)) == ["RmsNormalization"]) == (name in NORMALIZED)


def test_rms_normalization_of_half_floats_loses_its_casts(simplified):
    op = Spelling(DataType.FLOAT16)
    y = NORMALIZED["quotient"](op, op.widen(op.input("x", 3, 8)))
    y = op.mul(op.cast(y, op.dtype), 2.0 ** np.arange(8))
    assert types(simplified(op.builder, y)) == ["RmsNormalization"]
