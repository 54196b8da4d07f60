"""How many faults `nnplug check` catches, of those made by mutating CpuRef and the sample NPU.

    python tests/benchmarks/mutation.py [--sample N] [--seed N]

Whether a mutant is a fault is judged on layers that the kit has no part in: ONNX's node suite, the
OpenCL kernels' tests, and public models. A fault then meets the cases that the kit, at its normal
effort, gives to the rules of the layers that it changed. Each mutant runs in a fork.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import json
import multiprocessing
import random
import resource
import sys
import threading
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from mutants import another_copy, mutants_of
from onnx.backend.test.loader import load_model_tests

import nnplug
import nnplug_spec as spec
from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import Finding, Trial
from nnplug.conformance.oracle import Oracle
from nnplug.conformance.request import Effort, Request
from nnplug.conformance.running.runner import run_case
from nnplug.conformance.service import CheckService
from nnplug.readers.seeded import seeded_inputs

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests"), str(ROOT / "plugins" / "sample_npu")]

from support import opencl_cases  # noqa: E402
from support.models import model_path  # noqa: E402

KERNELS = {
    "nnplug_ref": "arithmetic attention blocks convolution elementwise erf linear movement "
    "recurrent reductions resampling windows",
    "sample_npu": "compiler simulator/core",
}
MODELS = ("kws_int8", "kws_int16", "resnet8_int8", "person_detect_int8", "mnist_lstm_int8")
MOST_ELEMENTS = 60_000
MOST_RULES = 3
CPU_SECONDS = 30


def witnesses():
    """Return single layers, each with its inputs and CpuRef's outputs."""
    runs = [(c.graph, c.inputs) for group in opencl_cases.GROUPS.values() for c in group()]
    for case in load_model_tests(kind="node"):
        inputs = zip(case.model.graph.input, case.data_sets[0][0], strict=False)
        feed = {
            port.name: onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
            for port, x in inputs
        }
        if "expanded" not in case.name:
            runs.append((case.model.SerializeToString(), feed))
    runs += [(model_path(f"{name}.tflite"), None) for name in MODELS]
    found = {}
    with nnplug.Runtime() as runtime:
        oracle = Oracle(runtime._registry.reference())
        for model, feed in runs:
            # Some of the suite's cases use types and operators that nnplug refuses.
            with contextlib.suppress(nnplug.Error), runtime.load(model, "CpuRef", lazy=True) as net:
                for trial, outputs in _layers(net, feed, oracle):
                    (node,) = trial.nodes
                    found.setdefault((node.layer, *(t.info for t in node.inputs)), (trial, outputs))
    return list(found.values())


def _layers(network, feed, oracle):
    feed = seeded_inputs(network.inputs, {}, nnplug.Limits()) if feed is None else feed
    graph = network.plan_for(feed)._blueprint.graph
    given = {
        t: np.asarray(feed.get(t.name, np.zeros(t.shape, t.dtype.numpy))) for t in graph.inputs
    }
    values = oracle.values(graph.nodes, given)
    for node in graph.nodes:
        sizes = [values[tensor].size for tensor in node.inputs + node.outputs]
        inputs = [tensor for tensor in dict.fromkeys(node.inputs) if not tensor.is_constant]
        is_plain = not (isinstance(node.layer, spec.StandIn) or node.is_dynamic)
        if is_plain and 0 < min(sizes) <= max(sizes) <= MOST_ELEMENTS:
            alone = spec.Graph([node], inputs, {tensor.name: tensor for tensor in node.outputs})
            trial = Trial(alone, ({tensor.name: values[tensor] for tensor in inputs},))
            yield trial, {tensor: values[tensor] for tensor in node.outputs}


def differs(tested, trial, outputs):
    """Whether a layer's result is changed by more than another rounding could change it."""
    try:
        with tested.load(trial) as network:
            results = network.run(trial.feeds[0])
    except nnplug.Error:
        return True
    for tensor, expected in outputs.items():
        wanted, actual = (x.astype(np.float64) for x in (expected, results[tensor.name]))
        error = np.nan_to_num(actual - wanted, nan=np.inf)[np.isfinite(wanted)]
        allowed = float(tensor.dtype.is_quantized) * (2 if trial.nodes[0].type == "Lstm" else 1)
        if tensor.dtype.is_float:
            share = 1e-4 if expected.itemsize > 2 else 5e-2
            size = np.abs(wanted[np.isfinite(wanted)])
            allowed = share * (size + (np.median(size) if size.size else 0))
        is_biased = tensor.dtype.is_quantized and error.size > 100 and abs(error.mean()) > 0.35
        if is_biased or (np.abs(error) > allowed).any():
            return True
    return False


class Subject:
    """A backend, with the witnesses that run each of its lines, and the kit's cases."""

    def __init__(self, package, layers):
        self.package = package
        module = importlib.import_module(package)
        folder = Path(module.__file__).parent
        self.paths = [folder / f"{name}.py" for name in KERNELS[package].split()]
        is_reference = package == "nnplug_ref"
        request = Request("CpuRef") if is_reference else Request("SampleNpu", plugins=[module])
        self._service = CheckService(request, None)
        self._witnesses = defaultdict(list)
        self._expected = {}
        lines, files = set(), set(map(str, self.paths))

        def trace(frame, event, argument):
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return trace if frame.f_code.co_filename in files else None

        threading.settrace(trace)  # The NPU computes on a thread of its own.
        sys.settrace(trace)
        tested = self._opened(another_copy(package))  # What is cached is computed again.
        for trial, outputs in layers:
            lines.clear()
            if tested.takes(trial) and not differs(tested, trial, outputs):
                rule = f"rule {self._service._claims.name_for(trial.nodes[0])}"
                for line in [line for line in list(lines) if line[0] in files]:
                    self._witnesses[line].append((rule, trial, outputs))
        tested.runtime.close()
        sys.settrace(None)
        threading.settrace(None)

    def _opened(self, module):
        runtime = nnplug.Runtime()
        plugin = module
        if self.package == "nnplug_ref":  # The reference keeps its own id.
            (plugin,) = module.backend.nnplug_backends("Mutant", spec.BackendVersion(1, 1))
        (name,) = runtime.register(plugin)
        return BackendUnderTest(lambda: runtime, name, {})

    def witnesses_of(self, mutant):
        found = (w for line in mutant.lines for w in self._witnesses[str(mutant.path), line])
        return list({id(witness[1]): witness for witness in found}.values())

    @functools.cache  # noqa: B019
    def cases(self, rule):
        """The kit's cases for a rule. What they should give is worked out once, before any fork."""
        suites = (self._service.suite(rule, 0, Effort.NORMAL, large) for large in (False, True))
        cases = [planned.case for suite in suites for planned in suite.cases]
        for trial in dict.fromkeys(trial for case in cases for trial in case.trials):
            for feed in trial.feeds:
                self._expected[id(feed)] = self._service._tested.expect(trial, feed)
        return cases

    def changed_rules(self, mutant):
        """The first few rules on whose witnesses a mutant goes wrong."""
        tested, rules = self._opened(mutant.imported(self.package)), []
        for rule, trial, outputs in self.witnesses_of(mutant):
            if len(rules) < MOST_RULES and rule not in rules and differs(tested, trial, outputs):
                rules.append(rule)
        return rules

    def is_caught(self, mutant, rules):
        tested = self._opened(mutant.imported(self.package))
        tested.expect = lambda trial, feed: self._expected[id(feed)]
        cases = (case for rule in rules for case in self.cases(rule))
        return any(isinstance(run_case(tested, case), Finding) for case in cases)


def in_a_fork(function, *arguments):
    """Return a call's result, or None if it crashes or hangs."""
    gc.freeze()  # A collection in the fork would copy every page.
    reader, writer = multiprocessing.Pipe(duplex=False)

    def call():
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        writer.send(function(*arguments))

    with reader:
        with writer:
            (process := multiprocessing.get_context("fork").Process(target=call)).start()
        try:
            return reader.recv()
        except EOFError:
            return None
        finally:
            process.kill()
            process.join()


def verdict(subject, mutant):
    if not (witnessing := subject.witnesses_of(mutant)):
        return "not run by any witness"
    changed = in_a_fork(subject.changed_rules, mutant)
    if changed is None:
        return "crashes or hangs"
    # The rest meet the kit too, to show how many faults the witnesses overlook.
    rules = changed or [witnessing[0][0]]
    for rule in rules:
        subject.cases(rule)
    caught = in_a_fork(subject.is_caught, mutant, rules) is not False
    if changed:
        return "caught" if caught else "missed"
    return "changes no witness, yet caught" if caught else "changes no witness"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sample", type=int, help="how many mutants to try; by default, all")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    layers = witnesses()
    subjects = [Subject(package, layers) for package in KERNELS]
    every = [(s, mutant) for s in subjects for path in s.paths for mutant in mutants_of(path)]
    counts, missed = defaultdict(Counter), []
    for subject, mutant in random.Random(arguments.seed).sample(
        every, arguments.sample or len(every)
    ):
        counts[subject.package][outcome := verdict(subject, mutant)] += 1
        missed += [str(mutant)] if outcome == "missed" else []
        print(f"{outcome}: {mutant}", file=sys.stderr)
    caught = sum(each["caught"] for each in counts.values())
    share = caught / (caught + len(missed))
    summary = {"mutants": len(every), "witnesses": len(layers), **vars(arguments)}
    print(json.dumps({**summary, **counts, "share_caught": share, "missed": missed}, indent=1))
    return share < 0.95


if __name__ == "__main__":
    sys.exit(main())
