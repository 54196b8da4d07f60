"""A case that holds all that a reproducer can."""

import random

import numpy as np

import nnplug
import nnplug_spec as spec
from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.conformance.generation.builder import TrialBuilder
from nnplug.conformance.generation.sampler import LayerSampler

ATTRIBUTES = {
    "is": "a key that the format uses too",
    "numbers": (2**63 - 1, 0.1, -0.0, np.inf, np.nan, True),
    "texts": ("", "größe"),
    "bytes": (b"", b"\x00\xff"),
    "arrays": (np.array(7, np.int64), np.zeros((0, 2), bool), np.arange(6, dtype=">f4")[::2]),
    "mapping": {"inner": None},
}


def stand_in(attributes):
    """A network of one custom operator, whose output's length depends on data."""
    builder = spec.GraphBuilder()
    layer = spec.StandIn(
        domain="acme",
        name="Frobnicate",
        version=3,
        attributes=attributes,
        omitted=(1,),
        outputs=[spec.TensorInfo([spec.DYNAMIC, 2])],
    )
    graph = builder.build({"y": builder.add(layer, builder.input("x", [2]))})
    return Trial(graph, ({"x": np.array([np.nan, -np.inf], np.float32)},))


def every_layer():
    """A small network for each layer, in floats and quantized, and one for each type."""
    kinds = (spec.DataType.FLOAT32, spec.DataType.QASYMM_S8)
    wanted = [(layer, dtype) for layer in spec.LAYER_TYPES for dtype in kinds]
    wanted += [(spec.Reshape, dtype) for dtype in spec.DataType]
    trials, rng = [stand_in(ATTRIBUTES)], random.Random(0)
    with nnplug.Runtime() as runtime:
        tested = BackendUnderTest(lambda: runtime, "CpuRef", {})
        for layer, dtype in wanted:
            builder = TrialBuilder(tested, rng)
            if builder.add(
                LayerSampler(spec.Supports(layer, dtypes=dtype), rng), _too_large, attempts=400
            ):
                trial = builder.finish()
                trials.append(Trial(trial.graph, trial.feeds[:1]))
    return Case(Probe.DENSE, tuple(trials))


def _too_large(node):
    return "large" if sum(t.info.size for t in node.inputs + node.outputs) > 400 else None
