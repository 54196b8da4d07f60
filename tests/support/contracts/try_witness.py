"""Under a changed contract: classify the changes, and run a model on the witness plugin."""

import json
import sys

import numpy as np

import nnplug
from nnplug.versioning.catalogue import Catalogue
from nnplug.versioning.diff import diff
from nnplug.versioning.release import update
from nnplug.versioning.snapshot import Snapshot
from nnplug_spec import API_VERSION, Activation, ActivationFunction, GraphBuilder

builder = GraphBuilder()
relu = builder.add(Activation(ActivationFunction.RELU), builder.input("x", (4,)))
graph = builder.build({"y": builder.add(Activation(ActivationFunction.TANH), relu)})
x = np.array([-1, 0, 1, 2], np.float32)

catalogue = Catalogue.shipped()
changes = diff(catalogue.before(API_VERSION), Snapshot.read(update()))
try:
    with nnplug.Runtime(plugin_folders=[sys.argv[1]]) as runtime:
        y = runtime.load(graph, backends=["Witness"], strict=True).run({"x": x})["y"]
    failure = None if np.allclose(y, np.tanh(np.maximum(x, 0))) else "a wrong answer"
except nnplug.Error as error:
    failure = str(error)
print(json.dumps({"changes": [(c.kind, str(c.bump)) for c in changes], "failure": failure}))
