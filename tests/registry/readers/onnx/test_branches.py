"""Nothing in the branch of an `If` that is not taken can stop a run."""

import numpy as np
import pytest

import nnplug
from nnplug_spec import ArrayBackend, StandIn
from support.ort import assert_matches, load, make_model


def guarded(body, **constants):
    """Run `body` on the elements of `x` that are above 0, only if there are exactly two."""
    return make_model(
        f"""(float[40] x) => (float[] y) {{
            mask = Greater(x, zero)
            kept = Compress(x, mask)
            count = Size(kept)
            pair = Equal(count, two)
            y = If(pair) <
                then_branch = some () => (float[] found) {{ {body} }},
                else_branch = none () => (float[] nothing) {{ nothing = ReduceMin(x) }}
            >
        }}""",
        zero=np.float32(0),
        two=np.int64(2),
        **constants,
    )


def positives(count):
    return {"x": np.float32(np.arange(count, count - 40, -1))}


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("best = ArgMax(kept) found = Cast<to = 1>(best)", {}),
        ("found, at = TopK(kept, k)", {"k": [2]}),
        ("found = Gather(kept, at)", {"at": [1]}),
        ("found = Reshape(kept, shape)", {"shape": [2]}),
        ("found = Add(kept, offsets)", {"offsets": np.float32([1, 2])}),
        ("found = MatMul(kept, w)", {"w": np.eye(2, dtype=np.float32)}),
    ],
)
def test_a_branch_that_fails_on_other_data_runs_only_when_taken(body, constants):
    assert_matches(guarded(body, **constants), positives(0), positives(2), positives(3))


def test_branches_that_cannot_fail_share_one_plan():
    first, second = assert_matches(guarded("found = Exp(kept)"), positives(0), positives(2))
    assert first is second


@pytest.mark.parametrize(
    ("body", "culprit"),
    [("found = Reshape(x, shape)", "Reshape"), ("t = acme.Mystery(x) found = Abs(t)", "Mystery")],
)
def test_a_branch_that_cannot_be_read_is_an_error_only_when_taken(body, culprit):
    with load(guarded(body, shape=[7])) as network:
        assert network.run(positives(0))["y"].tolist() == [-39]
        with pytest.raises(nnplug.ModelError, match=culprit):
            network.run(positives(2))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("found = ScatterElements(x, at, x)", [-2, 3, 1]),
        ("found = acme.Double(x)", [2, -4, 6]),
        ("mask = Greater(x, zero) kept = Compress(x, mask) found = Mul(kept, kept)", [1, 9]),
        ("mask = Greater(x, zero) kept = Compress(x, mask) found = CumSum(kept, axis)", [1, 4]),
    ],
)
def test_both_branches_run_where_a_plugin_computes_the_condition(body, expected):
    plugin = ArrayBackend("Acme")
    plugin.implements(StandIn, name="Double")(lambda layer, x: 2 * x)
    length = 3 if len(expected) == 3 else "n"
    model = make_model(
        f"""(float[1] level, float[3] x) => (float[] y) <float[1] doubled> {{
            doubled = acme.Double(level)
            positive = Greater(doubled, zero)
            y = If(positive) <
                then_branch = some () => (float[{length}] found) {{ {body} }},
                else_branch = none () => (float[3] negated) {{ negated = Neg(x) }}
            >
        }}""",
        zero=np.float32(0),
        at=[2, 0, 1],
        axis=np.int64(0),
    )
    with nnplug.load(model.SerializeToString(), ["Acme"], plugins=[plugin]) as network:
        for level, wanted in [(1, expected), (-1, [-1, 2, -3])]:
            feed = {"level": np.float32([level]), "x": np.float32([1, -2, 3])}
            assert network.run(feed)["y"].tolist() == wanted
