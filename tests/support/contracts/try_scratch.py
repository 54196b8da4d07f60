"""Under a changed contract: how much scratch memory the plugins Older and Newer are given."""

import json
import sys

import nnplug
from nnplug_spec import GraphBuilder, Softmax

builder = GraphBuilder()
graph = builder.build({"y": builder.add(Softmax(), builder.input("x", (4,)))})
with nnplug.Runtime(plugin_folders=sys.argv[1:]) as runtime:
    networks = {id: runtime.load(graph, backends=[id], strict=True) for id in ("Older", "Newer")}
    print(json.dumps({id: network.backend(id).scratch for id, network in networks.items()}))
