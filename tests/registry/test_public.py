"""The host's Python API: what it shows, and what it says to a slip."""

import ast
import gc
import pickle
import re
import subprocess
import sys
import typing
import weakref
from pathlib import Path

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.blame import diff
from support.graphs import RELU, AnyBatch, chain, random_inputs
from support.python_api import public_modules

PACKAGE = Path(nnplug.__file__).parent


def test_the_modules_that_have_an_all_are_those_in_the_reference():
    offering = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in PACKAGE.rglob("*.py")
        if re.search(r"^__all__\b", path.read_text(), re.MULTILINE)
    }
    assert offering == set(public_modules())


def test_type_checkers_and_programs_get_the_same_names():
    tree = ast.parse(Path(nnplug.__file__).read_text())
    [checked] = [node.body for node in tree.body if isinstance(node, ast.If)]
    homes = {alias.name: node.module for node in checked for alias in node.names}
    assert sorted(homes) == sorted(nnplug.__all__)
    for name, home in homes.items():
        assert getattr(nnplug, name) is getattr(sys.modules[home], name)
    assert set(dir(nnplug)) > set(homes) and not hasattr(nnplug, "loads")


@pytest.mark.parametrize("function", [nnplug.load, nnplug.Runtime.load, diff])
def test_a_model_is_annotated_with_no_private_class(function):
    kinds = typing.get_args(typing.get_type_hints(function)["model"])
    ours = {kind.__name__ for kind in kinds if kind.__module__.startswith("nnplug")}
    assert ours == {"Graph", "ExportedProgram"}  # The second stands for torch's class.


def test_importing_the_package_loads_nothing_yet():
    code = "import nnplug, sys; print('numpy' in sys.modules, nnplug.load.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False load\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backends": [spec.ArrayBackend("A")]}, r"backends takes ids.*plugins=\[...\]"),
        ({"backends": 3}, "backends takes ids"),
        ({"pins": {spec.Softmax: "CpuRef"}}, "pins takes the form"),
        ({"pins": ["Softmax"]}, "pins takes the form"),
        ({"shapes": [2, 8]}, "shapes takes the form"),
        ({"options": {"device": "cpu"}}, "options takes the form"),
        ({"optimizations": {"views": False}}, "of the class Optimizations"),
        ({"limits": {"rank": 3}}, "of the class Limits"),
    ],
)
def test_an_argument_of_the_wrong_form_is_told_the_right_one(arguments, message):
    with pytest.raises(nnplug.Error, match=message):
        nnplug.load(chain(RELU), **{"backends": ["CpuRef"]} | arguments)


@pytest.mark.parametrize("bound", [-1, "3", None, float("nan")])
def test_a_limit_is_a_number_that_can_be_met(bound):
    with pytest.raises(nnplug.Error, match="the limit rank must be a number"):
        nnplug.Limits(rank=bound)


def test_outputs_are_given_by_name_and_a_network_does_not_travel():
    graph = chain(RELU)
    with nnplug.load(graph, ["CpuRef"]) as network:
        with pytest.raises(nnplug.InputError, match="buffers by name"):
            network.run(random_inputs(graph), np.empty((2, 8), np.float32))
        with pytest.raises(nnplug.Error, match="PortableNetwork"):
            pickle.dumps(network)
    with pytest.raises(nnplug.Error, match="closed"):
        network.backend("CpuRef")


def test_asking_for_another_plan_leaves_the_networks_own():
    small, large = ({"x": np.ones((batch, 8), np.float32)} for batch in (1, 5))
    with nnplug.load(AnyBatch(), ["CpuRef"]) as network:
        network.run(small)
        assert network.plan_for(large).graph.inputs[0].shape == (5, 8)
        assert network.plan.graph.inputs[0].shape == (1, 8)


def test_a_closed_network_lets_go_of_its_model():
    model = AnyBatch()
    held, network = weakref.ref(model), nnplug.load(model, ["CpuRef"])
    del model
    assert held() is not None
    network.close()
    gc.collect()
    assert held() is None
