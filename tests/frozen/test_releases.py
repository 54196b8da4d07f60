"""What was written against a release, or stored with it, still works.

Each folder here is one release, and is never edited. If one of these tests fails, mend nnplug.
"""

import contextlib
import hashlib
import json
import subprocess
import sys
import warnings
import zipfile

import attrs
import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug import conformance
from nnplug.conformance.reproducer import Reproducer
from support import cli, python_api
from support.freeze import CHECKSUMS, FROZEN, checksums, documents, recorded_by, wrong_plugin

# The SHA-256 of each release's checksums.
RELEASES = {
    "1.0": "326693332475e9f9e7a744bdbc7934b8d1a666998ca64dc76fa879bb8a962208",
    "1.1": "b01fc2d2b0c202cee34b56aa34be6e56beea79e6042a26fc13739b5ad77bf7ac",
}
PLUGINS = ["FrozenArrays", "FrozenCompiler", "FrozenDevice"]


@pytest.fixture(params=RELEASES)
def release(request):
    return FROZEN / request.param


@pytest.fixture(scope="session")
def wrong(tmp_path_factory):
    return wrong_plugin(tmp_path_factory.mktemp("frozen"))


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def bundles():
    """Each stored bundle, with ONNX Runtime's answers. Release 1.0 had none."""
    return [
        pytest.param(folder / name, answers, id=f"{folder.name}-{name}")
        for folder in (FROZEN / version for version in RELEASES if version != "1.0")
        for name, answers in stored(folder, "bundles").items()
    ]


def test_no_release_was_edited_or_dropped():
    assert {path.name for path in FROZEN.glob("[0-9]*")} == set(RELEASES)
    for version, digest in RELEASES.items():
        listed = (FROZEN / version / CHECKSUMS).read_text()
        assert checksums(FROZEN / version) == listed
        assert hashlib.sha256(listed.encode()).hexdigest() == digest


def test_its_client_runs_on_its_plugins(release, tmp_path):
    command = [sys.executable, "-B", release / "client.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


def test_its_plugins_are_compatible_and_need_no_later_version(release):
    result = cli.nnplug("compat", *sorted((release / "plugins").iterdir()), "--json")
    verdicts = {p["id"]: (p["compatible"], p["required"]) for p in result.json["plugins"]}
    assert verdicts == dict.fromkeys(PLUGINS, (True, release.name))


@pytest.mark.slow
@pytest.mark.parametrize("plugin", PLUGINS)
@pytest.mark.parametrize("effort", ["quick", pytest.param("normal", marks=pytest.mark.long)])
def test_its_plugins_conform(release, plugin, effort):
    report = conformance.check(plugin, plugin_folders=[release / "plugins"], effort=effort)
    assert report.conforms and report.passed, report.failures


def test_the_same_forms_of_its_layers_are_valid_and_give_the_same_types(release):
    before, now = stored(release, "forms"), recorded_by(release / "forms.py")
    assert now.keys() == before.keys(), "a form that becomes valid needs a new field or layer"
    for name, outputs in before.items():
        for (dtype, shape, *values), found in zip(outputs, now[name], strict=True):
            assert found[:2] == [dtype, shape], name
            # A quantized result may be one step away, unless rounding is all that the layer does.
            may_differ = spec.DataType[dtype].is_quantized and not name.startswith("HALF_")
            slack = 1 if may_differ else 1e-6
            np.testing.assert_allclose(found[2:], values, rtol=1e-5, atol=slack, err_msg=name)


def test_its_stand_ins_are_still_offered_in_the_same_form(release):
    before = stored(release, "stand_ins")
    assert all(before.values())
    assert recorded_by(release / "stand_ins.py") == before


def test_its_python_api_is_still_there(release):
    assert python_api.broken_promises(stored(release, "python_api"), python_api.python_api()) == []


def test_its_limits_have_not_fallen(release):
    now = attrs.asdict(nnplug.Limits())
    assert all(now[name] >= bound for name, bound in stored(release, "limits").items())


def test_its_commands_and_flags_are_still_there(release):
    assert cli.broken_promises(stored(release, "command_line"), cli.command_line()) == []


@pytest.mark.slow
def test_its_json_keys_are_still_there(release, tmp_path):
    before = stored(release, "json_keys")
    for command, document in documents(release, before, tmp_path).items():
        assert set(before[command]) <= cli.key_paths(document), command


def test_its_snapshot_opens_and_nothing_since_is_major(release):
    report = cli.nnplug("api", "diff", release / "api.json", "current", "--json").json
    assert report["required_bump"] in ("none", "minor")


@pytest.mark.parametrize("name", ["check.zip", "diff.zip"])
def test_its_reproducers_fail_the_backend_that_failed_and_pass_a_right_one(release, name, wrong):
    arguments = {"plugin_folders": [wrong, release / "plugins"], "in_process": True}
    assert conformance.replay(release / name, **arguments).worst is not None
    assert conformance.replay(release / name, backend="FrozenArrays", **arguments) is None


@pytest.mark.parametrize(("bundle", "answers"), bundles())
@pytest.mark.parametrize("trust", [True, False])
def test_its_bundles_give_the_same_answers(bundle, answers, trust, tmp_path):
    # A later release may divide a decoder differently, and then compiles the parts that it lacks.
    may_compile = answers["session"] or not trust
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=nnplug.BundleWarning))
        runtime = nnplug.Runtime(plugin_folders=[bundle.parent / "plugins"], cache_folder=tmp_path)
        network = stack.enter_context(runtime).load(bundle, trust=trust, allow_compile=may_compile)
        runner = stack.enter_context(network.session()) if answers["session"] else network
        for feed, expected in answers["runs"]:
            results = runner.run(feed)
            for name, values in expected.items():
                np.testing.assert_allclose(results[name], values, atol=1e-4)
        compiler = network.backend("FrozenCompiler")
        assert compiler.programs and (may_compile or not compiler.compiled)


@pytest.mark.parametrize(("bundle", "answers"), bundles())
def test_its_bundles_fit_its_plugins(bundle, answers):
    result = cli.nnplug("compat", bundle, "--plugin-folder", bundle.parent / "plugins", "--json")
    assert {backend["verdict"] for backend in result.json["backends"]} == {"fits"}
    assert result.json["version"].startswith(f"{bundle.parent.name}.")
    assert any(backend["parts"] for backend in result.json["backends"])


@pytest.mark.parametrize(("bundle", "answers"), [b for b in bundles() if b.values[1]["session"]])
def test_its_decoders_bring_their_tokenizers(bundle, answers):
    flags = ["--prompt", "hello", "--max-tokens", 1, "--plugin-folder", bundle.parent / "plugins"]
    result = cli.nnplug("generate", bundle, *flags, "--json").json
    feed, expected = answers["runs"][0]
    assert [result["prompt_tokens"]] == feed["input_ids"]
    assert result["tokens"] == [np.argmax(expected["logits"][0][-1])]


def contents(path):
    """A reproducer's networks, with each array's bytes in place of its file's name."""
    with zipfile.ZipFile(path) as archive:

        def inline(entry):
            return entry | {"file": archive.read(entry["file"])} if "file" in entry else entry

        return json.loads(archive.read("manifest.json"), object_hook=inline)["networks"]


def is_within(old, new):
    """Whether `new` says all that `old` does. It may have more keys, as layers gain fields."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_a_reproducer_of_all_its_layers_opens_whole(release, tmp_path):
    before = contents(release / "every_layer.zip")
    assert len(before) > 50
    layers = {node["layer"]["is"] for network in before for node in network["layers"]}
    newer = cli.nnplug("api", "diff", release / "api.json", "current", "--json").json["changes"]
    assert {kind.__name__ for kind in spec.LAYER_TYPES} - layers <= {c["symbol"] for c in newer}
    assert is_within(before, contents(Reproducer.load(release / "every_layer.zip").save(tmp_path)))


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        ("def f(a, b=0, c=0, *, d=0, e=0): ...", None),
        ("def f(a, b=0, *, e=0): ...", "f: d is gone"),
        ("def f(a, c=0, b=0, *, d=0): ...", "f: b has moved"),
        ("def f(a, *, b=0, d=0): ...", "f: b has moved"),
        ("def f(a, b=0, *, d): ...", "f: d is now required"),
        ("f = 3", "f is or was called"),
    ],
)
def test_a_break_in_the_python_api_would_be_seen(now, problem):
    def listing(code):
        exec(code, namespace := {})
        return {"f": python_api.describe(namespace["f"])}

    found = python_api.broken_promises(listing("def f(a, b=0, *, d=0): ..."), listing(now))
    assert found == ([problem] if problem else [])
