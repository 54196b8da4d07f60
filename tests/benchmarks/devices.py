"""What isolation costs, and what measured placement gains: `python tests/benchmarks/devices.py`.

Name rows to take only those: round-trip, resnet50, placement. NNPLUG_MODELS names the models.
"""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from engines import time_calls

import nnplug
import nnplug_spec as spec
from nnplug.readers.seeded import seeded_inputs
from support import hub
from support.models import model_path

BACKENDS = ("OnnxRuntime", "OpenCL")
MODELS = (
    *("resnet8_f32.tflite", "vww_f32.tflite", "mobilenet_v2_int8.tflite"),
    *("blazeface_f16.tflite", "dtln_f32.tflite", "ultraface.onnx"),
    *("squeezenet_f16.onnx", "selfie_seg_f16.tflite", "mnist_lstm_f32.tflite"),
)


def median_ms(networks, seconds=0.2, rounds=5):
    """The networks take turns, so that a change in the machine's speed falls on all of them."""
    inputs = seeded_inputs(networks[0].inputs, {}, nnplug.Limits())
    times = [[] for _ in networks]
    for _ in range(rounds):
        for network, taken in zip(networks, times, strict=True):
            network.run(inputs)
            taken += time_calls(network.run, inputs, seconds)
    return [1e3 * statistics.median(taken) for taken in times]


def here_and_isolated(runtime, model, backend, **timing):
    networks = [runtime.load(model, [backend], isolate=ids) for ids in ([], [backend])]
    times = median_ms(networks, **timing)
    assert len(networks[1].plan.graph.nodes) == 1, "the model must be one partition"
    return times


def round_trip(runtime):
    builder = spec.GraphBuilder()
    y = builder.add(spec.Activation(spec.ActivationFunction.RELU), builder.input("x", [1, 16]))
    here, isolated = here_and_isolated(runtime, builder.build({"y": y}), "CpuRef")
    print(f"round trip: {1e3 * (isolated - here):.0f} us more than in the process (goal: 100)")


def resnet50(runtime):
    here, isolated = here_and_isolated(runtime, hub.resnet50(), "OpenCL", seconds=0.5)
    print(
        f"ResNet-50: {here:.1f} ms, isolated {isolated:.1f} ms, {isolated / here:.2f}x (goal: 1.1)"
    )


def placement(runtime):
    print(
        f"placement, in ms: {', '.join(BACKENDS)}, measured; and its ratio to the best (goal: 1.05)"
    )
    for name in MODELS:
        with contextlib.ExitStack() as stack:
            path = model_path(name)
            networks = [runtime.load(path, [backend]) for backend in BACKENDS]
            networks.append(runtime.load(path, BACKENDS, placement="measured"))
            *singles, measured = times = median_ms(list(map(stack.enter_context, networks)))
            figures = "".join(f"{ms:9.3f}" for ms in times)
            used = " + ".join(networks[-1].plan.backends)
            print(f"  {name:26}{figures}  {measured / min(singles):.2f}x on {used}", flush=True)


if __name__ == "__main__":
    rows = {"round-trip": round_trip, "resnet50": resnet50, "placement": placement}
    for row in sys.argv[1:] or rows:
        # The cache starts empty, since timings from a busy machine would spoil the placement.
        with tempfile.TemporaryDirectory() as cache, nnplug.Runtime(cache_folder=cache) as runtime:
            rows[row](runtime)
