"""Published int8 models on the sample NPU, against LiteRT."""

import pytest

from nnplug.coverage import measure
from support.litert import assert_within_steps
from support.published import known_answers, oracle, published, samples, with_operators_apart


@pytest.mark.parametrize("model", ["person_detect_int8", "kws_int8"])
def test_model_gives_litert_s_answer_with_most_of_its_arithmetic_on_the_npu(runtime, model):
    network = runtime.load(published(model), ["SampleNpu"])
    for inputs in samples(model):
        ((scores,), (expected,)) = network.run(inputs).values(), oracle(model).run(inputs).values()
        assert scores.argmax() == expected.argmax()
    assert set(network.plan.backends) == {"SampleNpu", "CpuRef"}
    assert measure("SampleNpu", {model: network}).arithmetic_share > 0.8


@pytest.mark.parametrize("model", ["person_detect_int8", "resnet8_int8", "mobilenet_v2_int8"])
def test_model_gives_its_known_answers(runtime, model):
    network = runtime.load(published(model), ["SampleNpu"])
    assert "SampleNpu" in network.plan.backends
    answers = known_answers(model)
    scores = [scores for inputs, _ in answers for scores in network.run(inputs).values()]
    assert answers and [s.argmax() for s in scores] == [expected for _, expected in answers]


@pytest.mark.parametrize("model", ["person_detect_int8", "kws_int8", "resnet8_int8"])
def test_each_layer_is_within_a_step_of_litert(runtime, model):
    data, inputs, outputs = with_operators_apart(published(model))
    # Each layer is now an island, which only a pin keeps on the NPU.
    layers = runtime.load(data, ["SampleNpu"], lazy=True).plan.layers
    islands = [layer.name for layer in layers if "too small" in layer.declined["SampleNpu"]]
    network = runtime.load(data, ["CpuRef"], pins=dict.fromkeys(islands, "SampleNpu"))
    backends = [layer.backend for layer in network.plan.layers]
    assert backends.count("SampleNpu") >= len(backends) - 3
    for sample in samples(model):
        litert = oracle(model)
        litert.run(sample)
        actual = network.run({name: litert.tensor(index) for name, index in inputs.items()})
        assert_within_steps(actual, {name: litert.tensor(i) for name, i in outputs.items()})


def test_with_half_the_memory_that_a_model_needs_it_gives_its_known_answers(runtime):
    path = published("resnet8_int8")
    roomy = runtime.load(path, ["SampleNpu"])
    [budget] = roomy.plan.to_dict()["memory"]["budgets"]
    half = (budget["working_bytes"] + budget["weight_bytes"]) // 2048
    small = runtime.load(path, ["SampleNpu"], options={"SampleNpu": {"memory_kib": half}})
    answers = known_answers("resnet8_int8")
    scores = [scores for inputs, _ in answers for scores in small.run(inputs).values()]
    assert answers and [s.argmax() for s in scores] == [expected for _, expected in answers]
    [gap] = [g for g in measure("SampleNpu", {"small": small}).gaps if g.type == "Convolution2d"]
    assert f"which has {half * 1024:,}" in gap.reasons[0] and "SampleNpu" in small.plan.backends
    heap = small.backend("SampleNpu").device._heap
    small.close()
    assert heap.used == 0
