import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from nnplug.passes.mincut import Penalty, cheapest_sides

ITEMS = 6
SOME_ITEMS = st.sets(st.integers(0, ITEMS - 1), min_size=1, max_size=3).map(tuple)
CHARGES = st.lists(st.builds(Penalty, st.integers(1, 9), st.booleans(), SOME_ITEMS), max_size=14)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.booleans(), min_size=ITEMS, max_size=ITEMS), CHARGES)
def test_no_choice_is_cheaper_and_a_cheapest_one_is_left_alone(present, penalties):
    def cost(sides):
        return sum(c.cost for c in penalties if c.side in [sides[item] for item in c.items])

    least = min(map(cost, itertools.product([False, True], repeat=ITEMS)))
    chosen = cheapest_sides(present, penalties)
    assert cost(chosen) == least
    assert chosen == present or cost(present) > least
