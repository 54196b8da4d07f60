import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnplug
from nnplug.planning.packing import LowestFit, extent, lower_bound, validate
from nnplug_spec import MemBlock
from support.models import model_path

BLOCKS = st.lists(
    st.builds(
        lambda size, start, length: MemBlock(size, start, start + length),
        st.integers(0, 300),
        st.integers(0, 10),
        st.integers(0, 5),
    ),
    max_size=20,
)


@settings(derandomize=True, deadline=None)
@given(BLOCKS, st.sampled_from([1, 64]))
def test_no_byte_has_two_owners_at_any_step(blocks, alignment):
    offsets = LowestFit().optimize(blocks, alignment)
    peak = 0
    for step in range(16):
        live = [
            (at, b.size) for b, at in zip(blocks, offsets, strict=True) if b.start <= step <= b.end
        ]
        owned = [byte for at, size in live for byte in range(at, at + size)]
        assert len(owned) == len(set(owned))
        peak = max(peak, len(owned))
    assert lower_bound(blocks) == peak <= extent(blocks, offsets)
    validate(blocks, offsets, alignment)


def test_the_validator_lets_blocks_touch_but_not_overlap():
    blocks = [MemBlock(8, 0, 1), MemBlock(8, 1, 2), MemBlock(8, 2, 2)]
    validate(blocks, [0, 8, 0], 1)
    with pytest.raises(nnplug.Error, match="overlap"):
        validate(blocks, [0, 7, 16], 1)


def plan_of(name, runtime, backend):
    with runtime.load(model_path(name), [backend], lazy=True) as network:
        inputs = {}
        for spec in network.inputs:
            lengths = [
                n if isinstance(n, int) else 1 if i == 0 else 64 for i, n in enumerate(spec.shape)
            ]
            inputs[spec.name] = np.zeros(spec.default_shape or lengths, spec.dtype.numpy)
        if name == "silero_vad.onnx":
            inputs = {
                "input": np.zeros((1, 576), "f"),
                "state": np.zeros((2, 1, 128), "f"),
                "sr": 16000,
            }
        return network.plan_for(inputs)


@pytest.mark.parametrize("backend", ["CpuRef", "OpenCL"])
def test_every_models_arena_is_within_a_tenth_of_its_lower_bound(backend):
    names = [model["file"] for model in json.loads(model_path("index.json").read_text())["models"]]
    with nnplug.Runtime() as runtime:
        memories = {name: plan_of(name, runtime, backend).memory for name in names}
    ratios = {name: m.arena_bytes / m.lower_bound_bytes for name, m in memories.items()}
    assert len(ratios) >= 24
    assert {name: ratio for name, ratio in ratios.items() if not 1 <= ratio <= 1.1} == {}


def test_a_crowd_of_live_blocks_is_packed_closely_without_visiting_each_pair(monkeypatch):
    rng = np.random.default_rng(0)
    sizes, starts = rng.integers(0, 500, 3000).tolist(), rng.integers(0, 100, 3000).tolist()
    blocks = [MemBlock(n, at, at + 60) for n, at in zip(sizes, starts, strict=True)]
    monkeypatch.setattr("nnplug.planning.packing._place", None)
    offsets = LowestFit().optimize(blocks, 1)
    for step in range(161):
        live = [
            (at, b.size) for at, b in zip(offsets, blocks, strict=True) if b.start <= step <= b.end
        ]
        taken = sorted(span for span in live if span[1])
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(taken))
    assert extent(blocks, offsets) <= 1.1 * lower_bound(blocks)
