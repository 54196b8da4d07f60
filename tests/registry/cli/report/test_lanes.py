from hypothesis import given
from hypothesis import strategies as st

from nnplug.cli.report.lanes import assign_lanes


def test_a_residual_block_steps_aside_and_returns():
    assert assign_lanes([[], [0], [1], [2], [1, 3], [4]]) == [0, 0, 1, 1, 0, 0]


def test_a_lane_is_free_again_after_an_output():
    assert assign_lanes([[], [0], [0], [0]]) == [0, 1, 1, 0]


@given(st.lists(st.lists(st.integers(0, 30), max_size=3), max_size=30))
def test_no_edge_runs_through_another_node(picks):
    sources = [[pick % row for pick in read] if row else [] for row, read in enumerate(picks)]
    lanes = assign_lanes(sources)
    for row, read in enumerate(sources):
        for source in read:
            assert lanes[source] not in lanes[source + 1 : row]
