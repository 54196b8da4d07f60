import attrs
import pytest

from nnplug import Error, Limits, Optimizations, Runtime
from nnplug.cli.options import ModelOptions
from support.cli import nnplug, refusal


@pytest.fixture
def parsed(monkeypatch):
    """The options that these flags would load a model with."""

    def parse(*flags):
        seen = []

        def load(options, runtime: Runtime, model, **more):
            seen.append(options)
            raise Error("that is enough")

        monkeypatch.setattr(ModelOptions, "load", load)
        nnplug("explain", "model", *flags)
        return seen[0]

    return parse


def test_names_may_hold_an_equals_sign(parsed):
    options = parsed("--pin", "a=b=CpuRef", "--shape", "c=d=1,3", "--option", "X.key=e=f.g")
    assert options.pins == {"a=b": "CpuRef"}
    assert options.shapes == {"c=d": (1, 3)}
    assert options.options == {"X": {"key": "e=f.g"}}


@pytest.mark.parametrize("text", ["1,3,8", "1x3x8", "[1, 3, 8]", "(1,3,8)"])
def test_a_shape_is_read_as_people_write_it(parsed, text):
    assert parsed("--shape", f"x={text}").shapes == {"x": (1, 3, 8)}


def test_backends_add_up_when_the_flag_is_repeated(parsed):
    assert parsed("--backends", "A,B", "--backends", "C").backends == "A,B,C"


def test_options_of_one_backend_are_merged_in_any_letter_case(parsed):
    options = parsed("--option", "OpenCL.a=1", "--option", "opencl.b=2")
    assert options.options == {"OpenCL": {"a": "1", "b": "2"}}


def test_limits_take_binary_suffixes_and_separators(parsed):
    options = parsed("--limit", "tensor-bytes=8g", "--limit", "layers=200,000")
    assert options.limits == Limits(tensor_bytes=8 << 30, layers=200_000)


def test_each_optimization_has_a_switch(parsed):
    options = parsed("--disable", "imports,in-place", "--disable", "fusion")
    assert options.optimizations == Optimizations(imports=False, in_place=False, fusion=False)
    assert not any(attrs.astuple(parsed("--disable", "all").optimizations))


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--pin=Softmax", "LAYER_OR_TYPE=ID"),
        ("--shape=x=1,-3", "a shape such as"),
        ("--option=device=cpu", "ID.KEY=VALUE"),
        ("--limit=layer=3", 'Did you mean "layers"?'),
        ("--limit=layers=many", "whole number"),
        ("--disable=speed", "one of simplify, fusion"),
        ("--range=1", "LOW,HIGH"),
        ("--mean=nan", "in numbers"),
        ("--std=1,0,1", "cannot be 0"),
        ("--range=1,1", "the same value"),
        ("--backends=", "names no backend"),
        ("--labels=", "the path is empty"),
        ("--output=-", "does not stand for a stream"),
        ("--output=scores.json", "must end in .npz or .npy"),
        ("--output=.", "is a folder"),
    ],
)
def test_a_malformed_flag_is_shown_its_form(flag, words):
    assert words in refusal("run", "model", flag)


@pytest.mark.parametrize("seconds", ["nan", "inf", "0", "soon"])
def test_a_timeout_is_a_positive_number(seconds):
    assert "not a number above 0" in refusal("backends", "--timeout", seconds)


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert nnplug("new", "Acme", "--dir=~/acme").status == 0
    assert (tmp_path / "home" / "acme" / "pyproject.toml").exists()
