import pytest
from rich.text import Text

from support.cli import nnplug, onnx_file, plugin_project, refusal

CHAIN = "chain (float[N, 8] x) => (float[N, 8] y) { a = Sin(x) b = Relu(a) y = Softmax(b) }"
FILL = """fill (int64[2] shape, float x) => (float[?, ?] y) {
    spread = Expand(x, shape) y = Relu(spread) }"""


@pytest.fixture
def split(tmp_path):
    model = onnx_file(tmp_path / "chain.onnx", CHAIN)
    return model, "--plugin-folder", plugin_project(tmp_path, "Acme"), "--backends=acme"


def test_the_document_has_the_promised_keys(split):
    plan = nnplug("explain", *split, "--shape=x=2,8", "--json").json
    assert [(layer["name"], layer["type"], layer["backend"]) for layer in plan["layers"]] == [
        ("a", "ElementwiseUnary", "CpuRef"),
        ("b", "Activation", "Acme"),
        ("y", "Softmax", "CpuRef"),
    ]
    assert plan["layers"][2]["declined"] == {"Acme": "no rule for Softmax"}
    edge = {"source": "a", "target": "b", "strategy": "DirectCompatibility", "bytes": 64}
    assert edge.items() <= plan["edges"][1].items()
    assert plan["copied_bytes"] == 0
    assert plan["memory"]["arena_bytes"] >= plan["memory"]["lower_bound_bytes"] >= 64
    assert plan["assumptions"] == []


def test_the_view_gives_reasons_crossings_shares_and_factories(split):
    text = nnplug("explain", *split, "--slots").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "Activation Acme float32[1, 8] b" in lines
    assert "Acme y (Softmax) no rule for Softmax" in lines
    assert "a CpuRef Acme DirectCompatibility 32 B shared" in lines
    assert any(line.startswith("CpuRef 2 2 2 ") for line in lines)
    assert "x CpuRef nnplug/Deferred, else nnplug/Host 32 B" in lines
    assert "copied 0 B between backends" in lines


def test_an_open_shape_is_assumed_aloud(split):
    result = nnplug("explain", *split, "--json")
    (assumption,) = result.json["assumptions"]
    assert assumption.endswith("Assumed --shape x=1,8")
    assert assumption in result.stderr


def test_a_value_that_decides_the_plan_is_assumed_aloud_or_given(tmp_path):
    arguments = "explain", onnx_file(tmp_path / "fill.onnx", FILL), "--backends=CpuRef", "--json"
    assumed = nnplug(*arguments).json
    shape = ",".join(map(str, assumed["outputs"][0]["shape"]))
    assert assumed["assumptions"] == [
        f'the value of "shape" decides the plan. Assumed --input shape={shape}'
    ]
    given = nnplug(*arguments, "--input=shape=3,5").json
    assert (given["outputs"][0]["shape"], given["assumptions"]) == ([3, 5], [])


def test_a_shape_that_was_assumed_is_named_when_the_model_refuses_it(tmp_path):
    text = "sum (float[1, N] a, float[1, 3] b) => (float[1, 3] y) { y = Add(a, b) }"
    message = refusal("explain", onnx_file(tmp_path / "sum.onnx", text), "--backends=CpuRef")
    assert "assumed to be [1, 256]" in message
    assert "--shape a=" in message


def test_strict_mode_fails_with_the_reasons(split):
    result = nnplug("explain", *split, "--strict")
    assert result.status == 2
    assert "Acme: no rule for Softmax" in result.stderr


def test_long_names_are_whole_only_when_asked(tmp_path):
    name = "long/" * 30
    model = onnx_file(tmp_path / "chain.onnx", CHAIN, {"b": name})
    assert name not in nnplug("explain", model, "--backends=CpuRef").stdout
    assert name in nnplug("explain", model, "--backends=CpuRef", "--wide").stdout


def test_a_narrow_terminal_loses_no_cell(split, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "30"}.items():
        monkeypatch.setenv(name, value)
    text = Text.from_ansi(nnplug("explain", *split).stdout).plain
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "ElementwiseUnary CpuRef float32[1, 8] a" in lines
    assert "a CpuRef Acme DirectCompatibility 32 B shared" in lines


def test_the_page_is_written_beside_the_document(split, tmp_path):
    result = nnplug("explain", *split, "--html", tmp_path / "plan.html", "--json")
    assert len(result.json["layers"]) == 3
    assert "no rule for Softmax" in (tmp_path / "plan.html").read_text()


def test_the_page_never_takes_the_place_of_a_model(split):
    assert "must end in .html" in refusal("explain", *split, "--html", split[0])


def test_what_only_a_run_can_tell_is_null(tmp_path):
    text = "where (float[4] x) => (int64[1, ?] y) { y = NonZero(x) }"
    model = onnx_file(tmp_path / "where.onnx", text)
    plan = nnplug("explain", model, "--backends=CpuRef", "--json").json
    assert (plan["outputs"][0]["shape"], plan["outputs"][0]["dtype"]) == ([1, None], "int64")
    assert [edge["bytes"] for edge in plan["edges"]] == [16, None]


@pytest.mark.parametrize("flag", ["--option=opencl.device=cpu", "--isolate=OpenCL"])
def test_a_flag_for_a_backend_that_takes_no_part_is_warned_of(split, flag):
    (warning,) = nnplug("explain", *split, flag, "--json").json["warnings"]
    assert "no effect" in warning
