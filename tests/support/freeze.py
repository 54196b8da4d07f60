"""Record a release in tests/frozen/X.Y: `PYTHONPATH=tests python -m support.freeze`.

The folder must already hold what is written by hand: plugins, `client.py`, `forms.py`,
`stand_ins.py` and `models.py`. This adds what the release itself says and stores, and the checksums
of it all. The installed nnplug must have the release's version, which each bundle records.
"""

import hashlib
import importlib.metadata
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs
import onnx
import onnxruntime

import nnplug
from nnplug import demo
from nnplug.conformance.reproducer import Reproducer
from nnplug.versioning.catalogue import snapshot_path
from support import decoders
from support.cli import command_line, key_paths
from support.python_api import python_api
from support.reproducers import every_layer

FROZEN = Path(__file__).parents[1] / "frozen"
CHECKSUMS = "SHA256SUMS"

MODEL = "model.onnx --backends FrozenArrays"
DIFF = "diff model.onnx --backends Wrong"
CHECK = "check Wrong --effort quick --only Softmax -x"
COMMANDS = [
    "backends FrozenDevice",
    f"run {MODEL}",
    f"explain {MODEL}",
    f"bench {MODEL} --runs 2",
    f"diff {MODEL}",
    DIFF,
    "coverage FrozenArrays model.onnx",
    CHECK,
    "compat FrozenArrays --api 2.0",
    "api diff current current",
    "new Acme --dir acme",
    "cache",
    "run missing.onnx",
    "check FrozenCompiler --effort quick --only RmsNormalization --option FrozenCompiler.axes=2",
    "compile plain.nnplug --capacity rows=4 --output again.nnplug",
    "compat plain.nnplug",
    "generate decoder.nnplug --prompt hello --max-tokens 4",
    "explain decoder.nnplug --step 1",
]
REPLAY = "replay check.zip"
WRONG = """
from nnplug_spec import ArrayBackend, Softmax
backend = ArrayBackend()
backend.implements(Softmax)(lambda layer, x: x)
"""


def checksums(release):
    """The text of a release's `SHA256SUMS`, for the files that are there now."""
    files = [p for p in release.rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    names = sorted(path.relative_to(release).as_posix() for path in files)
    return "".join(
        f"{hashlib.sha256((release / name).read_bytes()).hexdigest()}  {name}\n"
        for name in names
        if name != CHECKSUMS
    )


def recorded_by(script):
    """What one of a release's scripts finds now, as JSON would hold it."""
    return json.loads(json.dumps(runpy.run_path(str(script))["record"]()))


def wrong_plugin(folder):
    """Write a project whose backend, Wrong, fails at Softmax."""
    (project := folder / "wrong").mkdir(exist_ok=True)
    (project / "wrong.py").write_text(WRONG)
    entry_point = '[project.entry-points."nnplug.api.1.0"]\nWrong = "wrong"'
    (project / "pyproject.toml").write_text(entry_point)
    return project


def documents(release, commands, folder):
    """Run each command in an empty folder, and return its JSON."""
    for path in [*release.glob("*.nnplug"), *release.glob("check.zip")]:
        shutil.copy(path, folder)
    (folder / "model.onnx").write_bytes(demo.model())
    plugins = os.pathsep.join(map(str, [release / "plugins", wrong_plugin(folder)]))
    environment = os.environ | {"NNPLUG_PLUGIN_PATH": plugins, "NNPLUG_CACHE_DIR": "cache"}
    found = {}
    for command in commands:
        arguments = [sys.executable, "-m", "nnplug", *command.split(), "--json"]
        done = subprocess.run(arguments, capture_output=True, cwd=folder, env=environment)
        found[command] = json.loads(done.stdout)
    return found


def _answers(model, feeds):
    """Each feed with ONNX Runtime's results. A decoder's cache is carried, and left out."""
    peer = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [port.name for port in peer.get_outputs()]

    def run(feed):
        return dict(zip(names, peer.run(None, feed), strict=True))

    if cache := decoders.empty_cache(onnx.load_from_string(model)):
        inputs, chunks = [port.name for port in peer.get_inputs()], [f["input_ids"] for f in feeds]
        results = [{"logits": r["logits"]} for _, r in decoders.decode(run, inputs, cache, chunks)]
    else:
        results = map(run, feeds)
    runs = [
        [{name: array.tolist() for name, array in arrays.items()} for arrays in pair]
        for pair in zip(feeds, results, strict=True)
    ]
    return {"session": bool(cache), "runs": runs}


def _store_bundles(release, folder):
    answers, wanted = {}, runpy.run_path(str(release / "models.py"))["bundles"](folder)
    for name, (model, arguments, feeds) in wanted.items():
        output = release / f"{name}.nnplug"
        nnplug.compile(**arguments, output=output, plugin_folders=[release / "plugins"])
        answers[output.name] = _answers(model, feeds)
    _write(release / "bundles.json", answers)


def _write(path, mapping):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    release = FROZEN / nnplug.API_VERSION.dotted
    if (release / CHECKSUMS).exists():
        sys.exit(f"{release} is frozen already.")
    if not (version := importlib.metadata.version("nnplug")).startswith(f"{release.name}."):
        sys.exit(f"nnplug {version} is installed. Install version {release.name}.0 first.")
    shutil.copy(snapshot_path(nnplug.API_VERSION), release / "api.json")
    _write(release / "python_api.json", python_api())
    _write(release / "limits.json", attrs.asdict(nnplug.Limits()))
    _write(release / "command_line.json", command_line())
    for name in ("forms", "stand_ins"):
        _write(release / f"{name}.json", recorded_by(release / f"{name}.py"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _store_bundles(release, folder)
        found = documents(release, COMMANDS, folder)
        shutil.copy(folder / found[DIFF]["first_divergence"]["reproducer"], release / "diff.zip")
        shutil.copy(folder / found[CHECK]["failures"][0]["reproducer"], release / "check.zip")
        found |= documents(release, [REPLAY], folder)
        if failed := [k for k, v in found.items() if ("error" in v) != ("missing" in k)]:
            sys.exit(f"nnplug {failed[0]} gave {found[failed[0]]}")
        _write(release / "json_keys.json", {k: sorted(key_paths(v)) for k, v in found.items()})
        whole = Reproducer(backend="CpuRef", subject="every layer", message="", case=every_layer())
        shutil.copy(whole.save(folder), release / "every_layer.zip")
    (release / CHECKSUMS).write_text(checksums(release))


if __name__ == "__main__":
    main()
