"""The reproducer format, which users keep for good."""

import json
import zipfile

import attrs
import numpy as np
import pytest

import nnplug_spec as spec
from nnplug.conformance import ReproducerError, check, replay
from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.conformance.reproducer import Reproducer
from support.faulty import FAULTS, ID
from support.reproducers import every_layer, stand_in

FLOATS = {
    "is": "TensorInfo",
    "shape": [2],
    "dtype": {"is": "DataType", "member": "FLOAT32"},
    "quantization": None,
}

# Written from the manual, not by the writer. It must load for as long as there is an nnplug.
VERSION_1 = {
    "format": "nnplug-reproducer",
    "version": 1,
    "api_version": "1.0",
    "backend": "Suspect",
    "options": {},
    "float_tolerance": None,
    "subject": "rule Softmax(FLOAT32)",
    "message": "it was wrong",
    "probe": "dense",
    "factory": None,
    "networks": [
        {
            "tensors": [{"name": name, "info": FLOATS, "value": None} for name in "xy"],
            "layers": [
                {
                    "name": "softmax",
                    "layer": {"is": "Softmax", "axis": 0, "beta": 2.0},
                    "inputs": [0],
                    "outputs": [1],
                    "on_reference": False,
                }
            ],
            "inputs": [0],
            "outputs": [{"name": "y", "tensor": 1}],
            "runs": [[{"is": "array", "dtype": "FLOAT32", "shape": [2], "file": "arrays/x"}]],
        }
    ],
}


def written(folder, old="", new=""):
    with zipfile.ZipFile(path := folder / "case.zip", "w") as archive:
        archive.writestr("manifest.json", json.dumps(VERSION_1).replace(old, new))
        archive.writestr("arrays/x", np.array([0, 1], "<f4").tobytes())
    return path


def test_a_file_of_version_1_replays(tmp_path):
    failure = replay(written(tmp_path), plugins=[FAULTS["beta_ignored"].plugin], in_process=True)
    assert abs(failure.worst.expected - failure.worst.actual) == pytest.approx(0.1497, abs=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "format version 2.*Upgrade nnplug"),
        ('"Softmax", "axis"', '"Sparsemax", "axis"', "a later nnplug wrote it"),
        ('"beta"', '"gamma"', "a later nnplug wrote it"),
        ('"dense"', '"sideways"', "a later nnplug wrote it"),
        ('"Softmax", "axis"', '"os.system", "axis"', "does not have"),
        ('"version": 1', '"version": 0', "another format"),
        ('"float_tolerance": null', '"float_tolerance": NaN', "between 0 and 1"),
        ('"tensor": 1', '"tensor": -1', "damaged"),
        ("nnplug-reproducer", "something-else", "another format"),
        ('"shape": [2], "file"', '"shape": [3], "file"', "is not the size of"),
        ('"shape": [2], "file"', '"shape": [1, 2], "file"', "damaged"),
        ('"axis": 0', '"axis": 5', "no axis 5"),
        ('"inputs": [0], "outputs": [1]', '"inputs": [9], "outputs": [1]', "damaged"),
        ("arrays/x", "../../x", "damaged"),
        ('"dense"', '"map"', "do not suit"),
        ('"networks"', '"nets"', "it lacks 'networks'"),
    ],
)
def test_a_newer_or_altered_file_is_refused_with_the_reason(tmp_path, old, new, words):
    with pytest.raises(ReproducerError, match=words):
        Reproducer.load(written(tmp_path, old, new))


def test_no_damage_to_the_bytes_gives_another_error_or_another_case(tmp_path):
    path = Reproducer.load(written(tmp_path)).save(tmp_path)
    data, damaged = path.read_bytes(), tmp_path / "damaged.zip"
    for position in range(0, len(data), 3):
        flipped = data[:position] + bytes([data[position] ^ 0x41]) + data[position + 1 :]
        for candidate in (flipped, data[:position]):
            damaged.write_bytes(candidate)
            try:
                loaded = Reproducer.load(damaged)
            except ReproducerError:
                continue
            assert loaded.case.trials[0].feeds[0]["x"].tolist() == [0, 1]


def test_a_field_that_a_layer_gains_takes_its_default_and_a_new_key_is_passed_over(tmp_path):
    older = Reproducer.load(written(tmp_path, ', "beta": 2.0', ""))
    assert older.case.nodes[0].layer == spec.Softmax(axis=0, beta=1)
    newer = Reproducer.load(written(tmp_path, '"probe"', '"remark": "later", "probe"'))
    assert newer.case.nodes[0].layer.beta == 2


def test_the_writer_spells_version_1_as_the_manual_does(tmp_path):
    with zipfile.ZipFile(Reproducer.load(written(tmp_path)).save(tmp_path)) as archive:
        (array,) = set(archive.namelist()) - {"manifest.json"}
        manifest = json.loads(archive.read("manifest.json").decode().replace(array, "arrays/x"))
    assert manifest == VERSION_1 | {"api_version": spec.API_VERSION.dotted}


def test_the_stored_names_of_probes_are_all_still_known():
    networks = "dense offset strided in-place caller-buffers threads networks lifetime prefixes"
    assert not any(Probe(name).is_for_factories for name in networks.split())
    factories = "copy map arena import export sub-tensors release"
    assert all(Probe(name).is_for_factories for name in factories.split())


def contents(value):
    """Anything in a case, as data that compares by value and keeps its order."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.astype(value.dtype.name).tobytes()
    if attrs.has(type(value)):
        return type(value), contents(attrs.asdict(value, recurse=False))
    if isinstance(value, dict):
        return [(key, contents(item)) for key, item in value.items()]
    return list(map(contents, value)) if isinstance(value, list | tuple) else repr(value)


def saved(case, folder):
    return Reproducer(backend="X", subject="s", message="m", case=case).save(folder)


def test_every_layer_and_type_survives_the_round_trip(tmp_path):
    case = every_layer()
    assert {type(node.layer) for node in case.nodes} == set(spec.LAYER_TYPES)
    assert {t.dtype for node in case.nodes for t in node.inputs} == set(spec.DataType)
    assert contents(Reproducer.load(saved(case, tmp_path)).case) == contents(case)


def test_the_order_of_outputs_survives_a_tool_that_sorts_the_keys(tmp_path):
    builder = spec.GraphBuilder()
    x = builder.input("x", [2])
    graph = builder.build({name: builder.add(spec.Softmax(), x) for name in "za"})
    path = saved(Case(Probe.DENSE, (Trial(graph, ({"x": np.ones(2, "f")},)),)), tmp_path)
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files["manifest.json"] = json.dumps(json.loads(files["manifest.json"]), sort_keys=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    assert list(Reproducer.load(path).case.trials[0].graph.outputs) == ["z", "a"]


@pytest.mark.parametrize("value", [object(), np.array(["text"]), {1: 2}, Probe, spec.Accepted()])
def test_what_could_not_be_read_back_is_not_written(tmp_path, value):
    with pytest.raises(ReproducerError, match="cannot hold"):
        saved(Case(Probe.DENSE, (stand_in({"odd": value}),)), tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_fusion_is_stored_as_its_layers_and_is_fused_again_by_the_replay(tmp_path):
    fault = FAULTS["fused_clip_taken_for_relu"]
    arguments = {"only": "fusion", "effort": "quick", "reproducers": tmp_path}
    path = check(ID, plugins=[fault.plugin], **arguments).failures[0].reproducer
    assert [n.type for n in Reproducer.load(path).case.nodes] == ["FullyConnected", "Activation"]
    assert replay(path, plugins=[fault.plugin], in_process=True).kind == "wrong"
    assert replay(path, plugins=[fault.make(None)], in_process=True) is None
