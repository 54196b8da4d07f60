"""Models whose data decides a length that layers cannot leave open, as in speech synthesis."""

import numpy as np
import pytest

from support.ort import assert_matches, load, make_model

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1, 4, 40)).astype(np.float32)
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "axes": [0, 1],
    "w": RANDOM.normal(size=(4, 4, 3)).astype(np.float32),
    "gates": RANDOM.normal(size=(1, 16, 4)).astype(np.float32),
    "ones": np.ones(4, np.float32),
    "twice": np.float32([1, 1, 2]),
    "pads": [0, 0, 1, 0, 0, 2],
}


def synthesiser(tail, scores="Sigmoid(x)"):
    """Keeps as many frames as the rounded scores add up to."""
    text = f"""(float[1, 4, 40] x) => (float[] y, float[] votes) {{
        scores = {scores}
        means = ReduceMean <keepdims = 0> (scores, axes)
        votes = Round(means)
        total = ReduceSum <keepdims = 0> (votes)
        count = Cast <to = 7> (total)
        positions = Range(zero, count, one)
        [encoder] encoded = Tanh(x)
        frames = Gather <axis = 2> (encoded, positions)
        {tail}
    }}"""
    return make_model(text, **CONSTANTS)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Conv <pads = [1, 1]> (frames, w)",
        "y = ConvTranspose <strides = [2]> (frames, w)",
        "y = MaxPool <kernel_shape = [2]> (frames)",
        "y = InstanceNormalization(frames, ones, ones)",
        'y = Resize <mode = "linear"> (frames, "", twice)',
        "t = Transpose <perm = [2, 0, 1]> (frames) \n y = LSTM <hidden_size = 4> (t, gates, gates)",
        """y = Loop(count, "", frames) <body = b (int64 i, bool c, float[] old)
            => (bool more, float[] new) { more = Identity(c) \n new = Sin(old) }>""",
    ],
)
def test_a_length_from_data_gets_a_plan_for_each_input(tail):
    first, second, third = assert_matches(synthesiser(tail), {"x": X}, {"x": X + 0.5}, {"x": X})
    assert first is third
    assert first is not second
    assert "encoder" in [layer.name for layer in first.layers]


def test_the_run_sees_the_same_draw_as_gave_the_length():
    model = synthesiser("y = Conv <pads = [1, 1]> (frames, w)", "RandomUniformLike(x)")
    with load(model) as network:
        for step in range(5):
            outputs = network.run({"x": X + step})
            assert outputs["y"].shape[2] == outputs["votes"].sum()


def test_an_axis_may_come_from_a_large_input():
    text = "(float[4] x, int64[99] n) => (float[] y) { p = ReduceMax(n) \n y = Unsqueeze(x, p) }"
    feeds = [{"x": X[0, :, 0], "n": np.full(99, axis)} for axis in (0, 1)]
    assert_matches(make_model(text), *feeds)
