"""The first result from a model and from its bundle: `python tests/benchmarks/bundles.py`.

Name rows to take only those. NNPLUG_MODELS names the public models, and NNPLUG_DECODERS the
exported decoders. `--keep FOLDER` keeps the bundles there for the next time.

Each time is a new process's, from the call to `load` to the first result. The cold one has empty
caches. Warm ones have the compile cache that it filled, and a bundle's have empty caches again.
Those are medians of `--repeats`. The script fails if a bundle's answers differ, or if it compiles.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

SAMPLE_NPU = Path(__file__).parents[2] / "plugins" / "sample_npu"
PROMPT, TOKENS = 64, 8


def _public(name):
    return lambda: Path(os.environ["NNPLUG_MODELS"], name)


def _decoder(name):
    return lambda: Path(os.environ["NNPLUG_DECODERS"], name, "model.onnx")


def _resnet50():
    from support import hub

    return hub.resnet50()


ROWS = {
    "resnet50": (_resnet50, "OpenCL"),
    "mobilenet-int8": (_public("mobilenet_v2_int8.tflite"), "OpenCL"),
    "mobilenet-int8-npu": (_public("mobilenet_v2_int8.tflite"), "SampleNpu"),
    "smollm2-int4": (_decoder("smollm2-int4"), "OpenCL"),
    "smollm2-optimum": (_decoder("smollm2-optimum"), "OpenCL"),
}


def first_result(path, backend, answers):
    """Run in a process of its own. Print the seconds, and save the results."""
    from nnplug import Limits, load
    from nnplug.readers.seeded import seeded_inputs

    bundled = {"trust": True, "compile": False} if path.endswith(".nnplug") else {}
    start = time.perf_counter()
    network = load(path, None if bundled else [backend], plugin_folders=[SAMPLE_NPU], **bundled)
    if any(spec.name == "input_ids" for spec in network.inputs):
        session = network.session()
        results = session.run({"input_ids": np.arange(100, 100 + PROMPT)[None]})
        seconds, tokens = time.perf_counter() - start, [results["logits"][:, -1:].argmax(-1)]
        while len(tokens) < TOKENS:
            tokens.append(session.run({"input_ids": tokens[-1]})["logits"].argmax(-1))
        results = {"logits": results["logits"][:, -1], "tokens": np.concatenate(tokens)}
    else:
        results = network.run(seeded_inputs(network.inputs, {}, Limits()))
        seconds = time.perf_counter() - start
    assert backend in network.plan.backends
    np.savez(answers, *results.values())
    print(json.dumps(seconds))


def fresh(scratch, path, backend, cache=None, **variables):
    """Return the seconds, the results, and how many times PoCL linked or the cache was written."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    cache = cache or folder / "cache"
    # PoCL runs the linker on whatever it compiles, even behind the host's back.
    (linker := folder / "ld").write_text(
        f'#!/bin/sh\necho >> "{folder}/linked"\nexec "{shutil.which("ld")}" "$@"\n'
    )
    linker.chmod(0o755)
    variables |= {"NNPLUG_CACHE_DIR": str(cache), "POCL_CACHE_DIR": str(folder / "pocl")}
    variables["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    before = set(cache.glob("*"))
    command = [sys.executable, __file__, "--child", path, backend, folder / "answers.npz"]
    seconds = json.loads(subprocess.check_output(command, env=os.environ | variables))
    linked = len((folder / "linked").read_text()) if (folder / "linked").exists() else 0
    return (
        seconds,
        dict(np.load(folder / "answers.npz")),
        linked,
        len(set(cache.glob("*")) - before),
    )


def compiled(path, backend, bundle, scratch):
    if not bundle.exists():
        command = [sys.executable, "-m", "nnplug", "compile", path, "--backends", backend]
        command += ["--output", bundle, "--plugin-folder", SAMPLE_NPU]
        variables = {"NNPLUG_CACHE_DIR": str(scratch / "build"), "SAMPLE_NPU_WITHOUT": "simulator"}
        subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
    return bundle


def compare(name, bundles, scratch, repeats):
    source, backend = ROWS[name]
    path, cache, warms, times = source(), scratch / name, [], []
    bundle = compiled(path, backend, bundles / f"{name}.nnplug", scratch)
    if not repeats:
        return
    cold, expected, linked, written = fresh(scratch, path, backend, cache)
    assert written and (linked or backend != "OpenCL"), "compiling must be seen where it occurs"
    for _ in range(repeats):  # They take turns, so a change in the machine's speed falls on both.
        warms.append(fresh(scratch, path, backend, cache)[0])
        seconds, results, *work = fresh(scratch, bundle, backend, SAMPLE_NPU_WITHOUT="compiler")
        assert work == [0, 0], f"{name} was compiled again"
        np.testing.assert_equal(results, expected)
        times.append(seconds)
    warm, seconds = statistics.median(warms), statistics.median(times)
    figures = " | ".join(f"{x:.2f}" for x in (cold, warm, seconds, seconds / cold, seconds / warm))
    print(f"| {name} | {backend} | {figures} | {bundle.stat().st_size / 2**20:.1f} |", flush=True)


RUN_IN_LITTLE_MEMORY = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
import numpy as np, nnplug
assert (nnplug.load(sys.argv[1]).run({"i": np.array([-1])})["y"] == 1 + 2 + 3).all()
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def large(bundles, scratch):
    """Three tables of 1.4 GB, of which a run reads one row each."""
    from support.bundles import tables

    bundle = compiled(tables(scratch, 3, 360_000), "CpuRef", bundles / "large.nnplug", scratch)
    start = time.perf_counter()
    kib = int(subprocess.check_output([sys.executable, "-c", RUN_IN_LITTLE_MEMORY, bundle]))
    print(
        f"\nA bundle of {bundle.stat().st_size / 2**30:.2f} GiB gives its result in "
        f"{time.perf_counter() - start:.1f} s, and the process holds at most {kib >> 10} MiB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join([*ROWS, "large"]))
    parser.add_argument("--repeats", type=int, default=3, help="With 0, only compile.")
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    print(
        "| Model | Backend | Cold, s | Warm, s | Bundle, s | Bundle / cold | Bundle / warm | MiB |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        bundles = arguments.keep or Path(scratch)
        bundles.mkdir(exist_ok=True)
        for name in arguments.rows or [*ROWS, "large"]:
            if name == "large":
                large(bundles, Path(scratch))
            else:
                compare(name, bundles, Path(scratch), arguments.repeats)


if __name__ == "__main__":
    first_result(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
