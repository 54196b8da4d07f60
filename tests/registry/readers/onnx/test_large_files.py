"""A large file's weights stay in it until they are needed, and are then held once."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import nnplug
from support.ort import make_model

WIDTH, LAYERS = 1024, 9
WEIGHTS = np.random.default_rng(0).standard_normal((LAYERS, WIDTH, WIDTH), np.float32) / 32


@pytest.fixture(params=["inline", "external"])
def path(request, tmp_path):
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(LAYERS)]
    ends = [
        [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["rows", WIDTH])]
        for i in (0, LAYERS)
    ]
    weights = [numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(WEIGHTS)]
    model = helper.make_model(helper.make_graph(nodes, "g", *ends, weights))
    is_external = request.param == "external"
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external, location="m.data")
    return tmp_path / "m.onnx"


def assert_right(network, rows):
    x = np.random.default_rng(rows).standard_normal((rows, WIDTH), np.float32)
    expected = np.linalg.multi_dot([x, *WEIGHTS])
    np.testing.assert_allclose(network.run({"x0": x})[f"x{LAYERS}"], expected, atol=1e-4)


def test_several_plans_hold_the_weights_once(path):
    nnplug.load(path, "CpuRef").close()  # The readers' modules are imported now.
    tracemalloc.start()
    with nnplug.load(path, "CpuRef") as network:
        for rows in 1, 3, 9:
            assert_right(network, rows)
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * WEIGHTS.nbytes


def test_the_file_may_be_removed_after_loading(path):
    with nnplug.load(path, "CpuRef") as network:
        for file in path.parent.iterdir():
            file.unlink()
        assert_right(network, 2)


def test_a_file_that_is_rewritten_spoils_no_plan_and_is_named_when_another_is_needed(path):
    with nnplug.load(path, "CpuRef") as network:
        assert_right(network, 2)
        os.truncate(max(path.parent.iterdir(), key=os.path.getsize), 100)
        assert_right(network, 2)
        with pytest.raises(nnplug.ModelError, match="has changed since it was loaded"):
            assert_right(network, 3)


@pytest.mark.parametrize("path", ["inline"], indirect=True)
def test_a_truncated_file_is_refused(path):
    os.truncate(path, path.stat().st_size - 1000)
    with pytest.raises(nnplug.ModelError, match="truncated or damaged"):
        nnplug.load(path, "CpuRef")


def test_a_table_that_a_product_reads_transposed_is_held_once(tmp_path):
    table = WEIGHTS.reshape(-1, WIDTH)[5:]  # Its last tiles and its last piece are short.
    text = f"""(int64[2] ids) => (float[2, {len(table)}] y) {{
        x = Gather(table, ids) columns = Transpose(table) y = MatMul(x, columns) }}"""
    model = make_model(text)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    onnx.save(model, tmp_path / "tied.onnx")
    with nnplug.load(tmp_path / "tied.onnx", "CpuRef") as network:
        y = network.run({"ids": np.int64([0, -1])})["y"]
        held = {x for node in network.plan.graph.nodes for x in node.inputs if x.is_constant}
    np.testing.assert_allclose(y, table[[0, -1]] @ table.T, atol=1e-4)
    assert sum(x.shape == table.shape for x in held) == 1
