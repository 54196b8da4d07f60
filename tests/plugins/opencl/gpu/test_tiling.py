"""The choice of tiles, which needs no device."""

from hypothesis import assume, given
from hypothesis import strategies as st

from nnplug_opencl.codegen.program import STEP_GROUP
from nnplug_opencl.gpu.tiling import CHAIN_LOCAL_BYTES, SLAB, Core, Sizes, choose_tiling, is_long
from nnplug_opencl.target import Target

LARGE = Target(
    family="gpu",
    compute_units=100,
    max_work_group_size=1024,
    local_memory_bytes=48 << 10,
    compute_capability=(8, 0),
)
any_length = st.integers(0, 16).flatmap(lambda bits: st.integers(1, 2**bits))
any_sizes = st.builds(Sizes, st.integers(1, 40), any_length, any_length, any_length)
any_target = st.builds(
    Target,
    family=st.just("gpu"),
    compute_units=st.integers(1, 200),
    max_work_group_size=st.sampled_from([32, 64, 128, 256, 1024]),
    local_memory_bytes=st.sampled_from([16 << 10, 32 << 10, 48 << 10, 64 << 10]),
)


@given(any_sizes, any_target, st.sampled_from(Core), st.booleans(), st.booleans())
def test_the_choice_fits_the_device_and_the_kernel(sizes, target, core, is_packed, may_split):
    tiling = choose_tiling(sizes, target, core, is_packed=is_packed, may_split=may_split)
    assert tiling.items <= target.max_work_group_size
    assert tiling.local_bytes(sizes) <= target.local_memory_bytes
    assert tiling.core is core
    assert is_packed or not tiling.direct
    assert may_split or tiling.splits == 1
    assert tiling.slabs % tiling.slices == tiling.item_rows * tiling.item_quads % tiling.slices == 0
    assert tiling.items % (8 * tiling.slabs) == 0
    each_split = tiling.steps(sizes) * tiling.slabs * SLAB
    assert (tiling.splits - 1) * each_split < sizes.depth <= tiling.splits * each_split


@given(any_sizes, st.sampled_from(Core))
def test_a_brief_product_suits_a_chain(sizes, core):
    assume(not is_long(sizes, LARGE, core))
    tiling = choose_tiling(sizes, LARGE, core, is_packed=True, may_split=True)
    assert tiling.items == STEP_GROUP
    assert tiling.local_bytes(sizes) + CHAIN_LOCAL_BYTES <= LARGE.local_memory_bytes


def test_a_deep_product_with_few_results_is_split_to_fill_the_device():
    sizes = Sizes(1, 20, 30000, 100)
    tiling = choose_tiling(sizes, LARGE, Core.SCALAR, is_packed=True, may_split=True)
    assert tiling.groups(sizes) >= 0.9 * LARGE.compute_units


def test_a_large_product_gets_large_tiles_and_no_split():
    tiling = choose_tiling(
        Sizes(1, 8000, 4000, 4000), LARGE, Core.SCALAR, is_packed=True, may_split=True
    )
    assert tiling.splits == 1
    assert tiling.rows * tiling.columns >= 64 * 128
