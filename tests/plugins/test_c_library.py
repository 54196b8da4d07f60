"""The manual's backend over a C library."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.conformance import check
from support.pages import DOCS

EXAMPLE = DOCS / "examples" / "c_library"


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = tmp_path_factory.mktemp("dsp") / "libdsp.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, EXAMPLE / "dsp.c"], check=True)
    return {"plugin_folders": [EXAMPLE], "options": {"Dsp": {"library": str(library)}}}


def test_it_computes_a_dense_layer_and_frees_it_when_the_network_closes(arguments):
    x, weights, bias = (
        np.random.default_rng(0).random(shape, np.float32) for shape in ([2, 5], [3, 5], [3])
    )
    builder = spec.GraphBuilder()
    operands = builder.input("x", x.shape), builder.constant(weights), builder.constant(bias)
    graph = builder.build({"y": builder.add(spec.FullyConnected(), *operands)})
    live = ctypes.c_int.in_dll(
        ctypes.CDLL(arguments["options"]["Dsp"]["library"]), "dsp_live_layers"
    )
    with nnplug.load(graph, ["Dsp"], strict=True, **arguments) as network:
        np.testing.assert_allclose(network.run({"x": x})["y"], x @ weights.T + bias, 1e-6)
        assert live.value == 1
    assert live.value == 0


@pytest.mark.slow
def test_it_conforms(arguments):
    assert check("Dsp", effort="quick", **arguments).conforms
