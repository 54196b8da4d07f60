"""Padding never changes an answer, and the common operators are padded."""

import os

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.open_graphs import CASES
from support.padding import Pair, poisoned

EXAMPLES = int(os.environ.get("NNPLUG_EXAMPLES", "0"))

# The first run is exact. These then meet no chance equality, so each must be padded.
_FIRST = {"b": 2, "n": 9, "m": 7}
_PADDED = [{"b": 3, "n": 11, "m": 6}, {"b": 3, "n": 14, "m": 5}]
_UNROLLED = {"GRU", "RNN", "GRU-with-lengths", "LSTM-with-lengths", "RNN-with-lengths"}

_lengths = st.fixed_dictionaries(
    {"b": st.integers(1, 5), "n": st.integers(1, 20), "m": st.integers(1, 20)}
)


def check(pair, case, lengths):
    lengths = {name: n if name == "b" else max(n, case.least) for name, n in lengths.items()}
    return pair.check(tolerance=case.tolerance, **lengths)


def assert_padded_and_right(runtime, case, backend, inside):
    with poisoned(inside=inside):
        pair = Pair(runtime, case.model, backends=[backend])
        with pair.network:
            check(pair, case, _FIRST)
            for lengths in _PADDED:
                plan = check(pair, case, lengths)
                assert plan.capacities and not plan.exact_reason, plan.exact_reason


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.long] * (name in _UNROLLED)) for name in CASES],
)
def test_a_graph_is_padded_and_poison_does_not_reach_its_results(runtime, name):
    assert_padded_and_right(runtime, CASES[name], "CpuRef", inside=True)


def test_one_padded_tensor_is_masked_anew_for_each_length_that_it_stands_for(runtime):
    case = CASES["split-whose-part-is-as-roomy-as-the-whole"]
    assert_padded_and_right(runtime, case, "CpuRef", inside=False)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["conv-wide", "conv-same", "depthwise", "contraction", "attention-causal-1", "LSTM", "concat"],
)
def test_opencl_kernels_that_mix_neighbours_keep_the_padding_out(runtime, name):
    assert_padded_and_right(runtime, CASES[name], "OpenCL", inside=False)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::nnplug.ReplanningWarning")
@pytest.mark.parametrize("name", CASES)
@settings(
    max_examples=EXAMPLES or 3, derandomize=not EXAMPLES, deadline=None, phases=[Phase.generate]
)
@given(runs=st.lists(_lengths, min_size=6, max_size=6), is_low=st.booleans(), inside=st.booleans())
def test_any_series_of_lengths_gives_the_peers_answers(runtime, name, runs, is_low, inside):
    with poisoned(is_low, inside):
        pair = Pair(runtime, CASES[name].model)
        with pair.network:
            for lengths in (_FIRST, *runs):
                check(pair, CASES[name], lengths)
