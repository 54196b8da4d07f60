"""The commands that take a model, on decoders."""

import numpy as np
import onnx
import pytest

from nnplug import InputError, Limits, TensorSpec, load
from nnplug.cli.repeats import Repeat, fold_repeats
from nnplug.readers.seeded import seeded_inputs
from nnplug_spec import DataType
from support import decoders
from support.cli import nnplug, onnx_file

CACHE = "past_key_values.*"


@pytest.fixture(params=[decoders.spelled_out, decoders.with_runtime_operators])
def model(request, tmp_path):
    onnx.save(request.param(layers=4), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def result(command, model, *more):
    done = nnplug(command, model, "--backends=CpuRef", "--json", *more)
    assert done.status == 0, done.stderr
    return done.json


@pytest.mark.parametrize(
    ("flags", "past", "count"),
    [
        ([], 0, 16),
        ([f"--shape={CACHE}=1,2,5,16"], 5, 16),
        ([f"--shape={CACHE}=1,2,5,16", "--shape=attention_mask=1,6"], 5, 1),
        (["--shape=input_ids=1,1", "--shape=attention_mask=1,9"], 8, 1),
    ],
)
def test_assumed_lengths_agree_with_those_given(model, flags, past, count):
    shapes = {each["name"]: each["shape"] for each in result("run", model, *flags)["inputs"]}
    assert shapes["input_ids"] == [1, count]
    assert shapes["attention_mask"] == [1, past + count]
    assert shapes["past_key_values.3.value"] == [1, 2, past, 16]


def test_a_file_of_tokens_is_all_that_a_first_step_needs(model, tmp_path):
    import onnxruntime

    np.save(tmp_path / "ids.npy", tokens := np.int64([[5, 9, 2]]))
    logits = result("run", model, f"--input=input_ids={tmp_path / 'ids.npy'}")["outputs"][0]
    peer = onnxruntime.InferenceSession(model)
    names = [port.name for port in peer.get_inputs()]
    steps = decoders.decode(
        lambda f: peer.run(None, f), names, decoders.empty_cache(model), [tokens]
    )
    np.testing.assert_allclose(logits["values"], next(steps)[1][0], atol=1e-4)


def test_made_up_masks_positions_and_branches_agree_with_the_cache():
    whole = {"input_ids": ("b", "n"), "attention_mask": ("b", "?"), "position_ids": ("b", "n")}
    specs = [
        *(TensorSpec(name, shape, DataType.SIGNED64) for name, shape in whole.items()),
        TensorSpec("cache_position", ("?",), DataType.SIGNED64),
        TensorSpec("use_cache_branch", (1,), DataType.BOOLEAN),
        TensorSpec("past_key_values.0.key", ("b", 2, "?", 4), DataType.FLOAT32),
    ]
    inputs = seeded_inputs(specs, {"input_ids": (1, 2), CACHE: (1, 2, 3, 4)}, Limits())
    implied = [inputs[spec.name].tolist() for spec in specs[1:5]]
    assert implied == [[[1] * 5], [[3, 4]], [3, 4], [True]]


def test_bench_and_coverage_need_no_shapes(model, tmp_path):
    assert result("bench", model, "--runs=1", "--warmup=0")["runs"] == 1
    other = onnx_file(tmp_path / "relu.onnx", "relu (float[4] x) => (float[4] y) { y = Relu(x) }")
    done = nnplug("coverage", "CpuRef", model, other, f"--shape={CACHE}=1,2,3,16", "--json")
    assert done.json["layer_share"] == 1


def test_bench_times_a_step_on_the_cache_that_a_session_keeps(tmp_path):
    onnx.save(decoders.spelled_out(layers=4), model := tmp_path / "model.onnx")
    profile = result("bench", model, "--runs=1", "--step=200")["profile"]
    assert [workload["types"] for workload in profile["workloads"]].count(["CacheUpdate"]) == 8


def test_a_whole_name_beats_a_pattern_and_a_pattern_must_match(tmp_path):
    text = "two (float[A] a1, float[B] a2) => (float[?] y) { y = Concat<axis=0>(a1, a2) }"
    path = onnx_file(tmp_path / "two.onnx", text, {"a1": "a[1]"})
    with load(path, "CpuRef", shapes={"a[1]": [2], "a*": [3]}) as network:
        assert [tensor.shape for tensor in network.plan.graph.inputs] == [(2,), (3,)]
    with pytest.raises(InputError, match=r'no input "b\*"'):
        load(path, "CpuRef", shapes={"b*": [3]})


def test_explain_folds_the_blocks_and_loses_no_layer(model):
    layers = len(result("explain", model)["layers"])

    def placement(*more):
        text = nnplug("explain", model, "--backends=CpuRef", *more).stdout
        return text.split("Placement\n")[1].split("\n\n")[0].splitlines()[1:]

    folded = placement()
    assert len(placement("--unfold")) == layers > len(folded)
    (remark,) = (line.split() for line in folded if "more time" in line)
    assert len(folded) - 1 + int(remark[2]) * int(remark[5]) == layers


def test_only_whole_copies_are_folded_and_a_few_rows_never():
    assert fold_repeats("xabcabcabcabcaby") == [0, 1, 2, 3, Repeat(3, 3, 12), 13, 14, 15]
    assert fold_repeats("ababab") == [*range(6)]


def test_explain_shows_the_plan_that_a_session_uses_for_a_step(model):
    with load(model, "CpuRef") as network, network.session() as session:
        for count in (127, 1, 1):
            session.run({"input_ids": np.ones((1, count), np.int64)})
        expected = network.plan.to_dict()
    shown = result("explain", model, "--shape=input_ids=1,127", "--step=2")
    assert shown["capacities"] == expected["capacities"] == {"past": 256}
    assert [each["type"] for each in shown["layers"]] == [e["type"] for e in expected["layers"]]
    assert {each["name"] for each in shown["lengths"] if each["padded"]} >= {"sequence", "past"}


def test_explain_names_the_layer_that_forces_a_length_to_be_exact(tmp_path):
    text = """g (float[batch, N] x) => (float[batch, 4] y) {
        w = Constant<value = float[4] {1, 2, 3, 4}>() y = Mul(x, w) }"""
    model = onnx_file(tmp_path / "g.onnx", text)
    batch, length = result("explain", model, "--shape=x=1,4")["lengths"]
    assert (batch["padded"], length["padded"]) == (True, False)
    assert length["reason"].startswith("y (")
    off = result("explain", model, "--shape=x=1,4", "--disable=padding")["lengths"]
    assert not any(each["padded"] for each in off)
