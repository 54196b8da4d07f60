"""Under the contract two minors on: offer plugins what arrived since 1.0, and note the warnings."""

import json
import sys
import warnings

import numpy as np

import nnplug
from nnplug_spec import Activation, ActivationFunction, DataType, GraphBuilder, Swish

RELU = ActivationFunction.RELU


def chain(*layers, dtype=DataType.FLOAT32):
    builder = GraphBuilder()
    tensor = builder.input("x", (4,), dtype)
    for layer in layers:
        tensor = builder.add(layer, tensor)
    return builder.build({"y": tensor})


def placed(runtime, backend, graph):
    try:
        network = runtime.load(graph, backends=[backend], strict=True)
        network.run({"x": np.zeros(4, np.float32)})
    except nnplug.PlanningError as error:
        return str(error)
    return "accepted"


with warnings.catch_warnings(record=True, action="always") as caught:
    runtime = nnplug.Runtime(plugin_folders=sys.argv[1:])
    tanh = Activation(ActivationFunction.TANH)
    answers = {
        "default": placed(runtime, "Witness", chain(Activation(RELU, gain=1.0))),
        "again": placed(runtime, "Witness", chain(tanh)),
        "field": placed(runtime, "Witness", chain(Activation(RELU, gain=2.0))),
        "member": placed(runtime, "Witness", chain(Activation(ActivationFunction.MISH))),
        "layer": placed(runtime, "Witness", chain(Swish())),
        "fusion": placed(runtime, "Witness", chain(tanh, Activation(RELU, gain=2.0))),
        "newer field": placed(runtime, "Several", chain(Activation(RELU, gain=2.0))),
        "dtype": placed(runtime, "Several", chain(Swish(), dtype=DataType.COMPLEX64)),
        "best fit": runtime._registry.entry("Several").api_version.dotted,
    }
print(json.dumps(answers | {"warnings": [str(warning.message) for warning in caught]}))
