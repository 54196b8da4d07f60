"""Under any host: run models on the backend Acme, as installed in each folder that is named."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

import nnplug
import nnplug_spec as spec

FLOATS, ONE = np.ones((1, 1, 2, 4), np.float32), np.ones(1, np.int32)
PACKED = np.ones((2, 1, 16), np.uint8), np.ones((2, 1), np.float32), np.zeros((1, 1), np.float32)
NEWER_LAYERS = {
    "Attention": ({"scale": 1}, [FLOATS, FLOATS, FLOATS, FLOATS[..., :1, :1], ONE, ONE]),
    "BlockQuantizedFullyConnected": ({}, [np.ones(32, np.float32), *PACKED, FLOATS[0, 0, :, 0]]),
    "BlockQuantizedGather": ({}, [*PACKED, ONE]),
    "CacheUpdate": ({"axis": 2}, [FLOATS, FLOATS[:, :, :1], ONE]),
    "RmsNormalization": ({}, [FLOATS, FLOATS[0, 0, 0]]),
    "RotaryEmbedding": ({}, [FLOATS, FLOATS[..., :2], FLOATS[..., :2]]),
}
"""The fields and the inputs of one valid use of each layer that API 1.0 lacks."""


def run(runtime, layer, arrays):
    builder, feed = spec.GraphBuilder(), {f"x{index}": x for index, x in enumerate(arrays)}
    types = {"float32": "FLOAT32", "int32": "SIGNED32", "uint8": "UNSIGNED8"}
    inputs = [
        builder.input(n, x.shape, spec.DataType[types[x.dtype.name]]) for n, x in feed.items()
    ]
    graph = builder.build({"y": builder.add(layer, *inputs)})
    with runtime.load(graph, backends=["Acme"], strict=True) as network:
        return network.run(feed)["y"], network.backend("Acme").layer_support.rules


def attempt(site):
    """Say why Acme cannot run a ReLU, or else which newer layers of its rules it is given."""
    before = set(sys.modules)
    sys.path.insert(0, str(site))
    importlib.invalidate_caches()
    try:
        with nnplug.Runtime() as runtime:
            relu = spec.Activation(spec.ActivationFunction.RELU)
            y, rules = run(runtime, relu, [np.array([-1, 2], np.float32)])
            claimed = sorted({rule.layer.__name__ for rule in rules} & NEWER_LAYERS.keys())
            given = {name: is_given(runtime, name) for name in claimed}
        return {"failure": None if y.tolist() == [0, 2] else f"it gave {y}", "given": given}
    except nnplug.Error as error:
        return {"failure": str(error), "given": {}}
    finally:
        sys.path.remove(str(site))
        tops = {path.stem for path in site.iterdir()}
        for name in [n for n in set(sys.modules) - before if n.partition(".")[0] in tops]:
            del sys.modules[name]


def is_given(runtime, name):
    fields, arrays = NEWER_LAYERS[name]
    try:
        run(runtime, getattr(spec, name)(**fields), arrays)
    except nnplug.PlanningError:
        return False
    return True


if __name__ == "__main__":
    results = [attempt(Path(site)) for site in sys.argv[1:]]
    print(json.dumps({"api": spec.API_VERSION.dotted, "host": nnplug.__file__, "results": results}))
