"""Float16, which the GPU family stores as it is and computes in float32."""

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support.opencl import Bench
from support.opencl_cases import F32, GROUPS, Draft, weighted
from support.opencl_gpu import assert_right, in_half, results


def has_floats(case):
    return any(x.dtype is F32 for node in case.graph.nodes for x in node.inputs + node.outputs)


@pytest.mark.long
@pytest.mark.parametrize("group", [name for name in GROUPS if name != "recurrences"])
def test_each_layer_agrees_with_the_reference(group):
    assert_right([in_half(case) for case in GROUPS[group]() if has_floats(case)], bench=Bench)


def test_sums_are_kept_in_float32():
    draft = Draft()
    x = draft.given(np.float32([[60000] * 8 + [-60000] * 8 + [2048] + [0.25] * 32]))
    product = draft.add(spec.FullyConnected(), x, np.ones((1, 49), "f"), np.zeros(1, "f"))
    other = Draft()
    total = other.add(
        spec.Reduce(spec.ReduceOperation.SUM, (1,)), other.given(draft.values[x.name])
    )
    for _, actual, _ in results([in_half(draft.case(product)), in_half(other.case(total))]):
        assert actual.item() == 2056


@pytest.mark.parametrize(("kernels", "is_widened"), [("gpu", False), ("cpu", True)])
def test_only_the_cpu_family_has_halves_widened(kernels, is_widened):
    case = in_half(weighted(spec.FullyConnected(), F32, (3, 8), 4))
    options = {"OpenCL": {"kernels": kernels}}
    with nnplug.load(case.graph, ["OpenCL"], options=options, lazy=True) as network:
        assert any(node.type == "Cast" for node in network.plan.graph.nodes) == is_widened
