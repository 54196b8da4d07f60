"""A session whose cache outgrows its plan: on a small device, isolated, and placed by time."""

import attrs
import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.execution import stopwatch
from support import decoders
from support.models import assert_agrees
from support.ort import OnnxRuntime, as_source

MODEL = decoders.with_runtime_operators(1)
CHUNKS = [np.full((1, count), 5 + count % 7) for count in (126, 1, 1, 1, 1)]


def decode(network):
    """Follow ONNX Runtime through the chunks, and return the plans that it took."""
    names, cache = [x.name for x in MODEL.graph.input], decoders.empty_cache(MODEL)
    plans = {}
    with network.session() as session:
        for feed, expected in decoders.decode(OnnxRuntime(MODEL).run, names, cache, CHUNKS, (0,)):
            results = session.run({"input_ids": feed["input_ids"]})
            assert_agrees(results, {"logits": expected["logits"]}, 3e-4)
            plans[network.plan._blueprint] = None
    return list(plans)


def small(runtime, id, size, **how):
    """Register CpuRef's workloads, on a memory of this size."""

    class Memory(spec.HostTensorHandleFactory):
        id = "Small/Heap"
        allocator = spec.HostAllocator()
        capacity_bytes = size

    reference = runtime._registry.reference().backend.declaration
    runtime.register(attrs.evolve(reference, id=id, tensor_handle_factories=[Memory]))
    return runtime.load(as_source(MODEL), [id], **{"strict": True} | how)


def test_plans_count_their_constants_once_and_a_session_moves_within_the_room_for_one():
    with nnplug.Runtime() as runtime:
        roomy = small(runtime, "Roomy", 1 << 30)
        budgets = [plan.budgets[0] for plan in decode(roomy)]
        [reserved] = roomy._loaded.settings.preferred[0].reserved.values()
        assert len(budgets) > 2
        assert sum(reserved) < sum(budget.needed for budget in budgets)
        tight = small(runtime, "Tight", max(budget.needed for budget in budgets))
        assert len(decode(tight)) == len(budgets)


@pytest.mark.filterwarnings("error::nnplug.ReplanningWarning")
def test_a_session_that_leaves_no_room_for_a_trial_stays_padded_on_its_device(monkeypatch):
    time = stopwatch.Stopwatch.time
    monkeypatch.setattr(stopwatch, "_SECONDS", 0)
    # In a tie the preferred plan stays.
    monkeypatch.setattr(stopwatch.Stopwatch, "time", lambda *given: (1.0, time(*given)[1]))
    with nnplug.Runtime() as runtime:
        roomy = decode(small(runtime, "Roomy", 1 << 30))
        size = max(plan.budgets[0].needed for plan in roomy)
        tight = decode(small(runtime, "Tight", size, strict=False, placement="measured"))
    assert [plan.capacities for plan in tight] == [plan.capacities for plan in roomy]
    assert {layer.backend for plan in tight for layer in plan.layers} == {"Tight"}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::nnplug.ReplanningWarning")
@pytest.mark.parametrize("how", [{"isolate": "CpuRef"}, {"placement": "measured"}], ids=str)
def test_a_session_agrees_with_the_peer(how, tmp_path):
    backends = ["CpuRef"] if "isolate" in how else ["CpuRef", "OnnxRuntime"]
    with nnplug.Runtime(cache_folder=tmp_path) as runtime:
        decode(runtime.load(as_source(MODEL), backends, **how))
