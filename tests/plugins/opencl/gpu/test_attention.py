"""The attention for tensor cores, against CpuRef."""

import numpy as np
import pytest

import nnplug_spec as spec
from nnplug_opencl.gpu import attention
from nnplug_opencl.gpu.attention import Tiling
from support.opencl import Bench
from support.opencl_cases import F32, Draft
from support.opencl_gpu import assert_merged, assert_right, in_half

NO_MASK = np.zeros((1, 1, 1, 1), np.float32)
PRECISIONS = pytest.mark.parametrize("form", [in_half, lambda case: case], ids=["half", "float"])


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr(attention, "is_quick", lambda target: True)


def attend(shape, *, length=None, start=(0,), mask=None, **fields):
    """All that lies beyond each length is NaN."""
    batch, heads, groups, queries, keys, depth, width = shape
    draft = Draft()
    key, value = (draft.draw((batch, groups, keys, size), F32) for size in (depth, width))
    length = np.int32([keys] if length is None else length)
    for item, valid in enumerate(np.broadcast_to(length, batch).clip(0)):
        key[item, :, valid:] = value[item, :, valid:] = np.nan
    inputs = [draft.draw((batch, heads, queries, depth), F32), key, value]
    inputs = [*map(draft.given, inputs), NO_MASK if mask is None else draft.given(mask)]
    layer = spec.Attention(scale=depth**-0.5, **fields)
    return draft.case(draft.add(layer, *inputs, draft.given(length), draft.given(np.int32(start))))


def use(monkeypatch, tiling):
    monkeypatch.setattr(attention, "choose_tiling", lambda node, target: tiling)


@PRECISIONS
def test_queries_see_only_the_keys_that_length_order_and_window_allow(monkeypatch, form):
    use(monkeypatch, Tiling(2, 1, 16))
    shape = 2, 2, 1, 19, 45, 16, 8
    assert_right([form(attend(shape, length=[45, 21], start=[26, -3], causal=True, window=20))])


@PRECISIONS
def test_a_cache_may_be_split_among_warps_and_work_groups(monkeypatch, form):
    use(monkeypatch, Tiling(1, 2, 16, splits=2))
    assert_right([form(attend((3, 4, 2, 1, 100, 8, 24), length=[99, 5, 0]))])


@pytest.mark.long
@PRECISIONS
def test_heads_may_have_any_size_and_alignment(form):
    assert_right([form(attend((1, 2, 2, 18, 9, 5, 35), softcap=1.5))], bench=Bench)


@pytest.mark.long
def test_a_mask_may_hide_every_key_or_hold_the_lowest_float():
    mask = Draft().draw((1, 2, 3, 20), F32)
    mask[0, 0, 0], mask[0, 0, 1], mask[0, 1, :, 3:] = -np.inf, np.finfo("f").min, -np.inf
    mask[..., 18:] = np.nan
    assert_right([attend((2, 2, 1, 3, 20, 8, 8), length=[18], mask=mask)])


def test_an_attention_reads_and_writes_through_the_layers_that_arrange_its_heads():
    draft = Draft()
    packed = draft.add(spec.Reshape((17, 2, 3, 16)), draft.data((17, 2, 48)))
    packed = draft.add(spec.Transpose((2, 0, 1, 3)), packed)
    parts = [draft.add(spec.Gather(0), packed, np.array(index)) for index in (0, -2, 7)]
    for layer in spec.Reshape((17, 4, 8)), spec.Transpose((1, 0, 2)), spec.Reshape((2, 2, 17, 8)):
        parts = [draft.add(layer, part) for part in parts]
    y = draft.add(spec.Attention(scale=0.3), *parts, NO_MASK, np.int32([17]), np.int32([0]))
    y = draft.add(spec.Reshape((34, 16)), draft.add(spec.Transpose((2, 0, 1, 3)), y))
    assert_merged(in_half(draft.case(y)), [17])
