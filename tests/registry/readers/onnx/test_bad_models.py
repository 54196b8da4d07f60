"""Damaged and hostile files, and external data, which is how a file could reach other files."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import nnplug
from nnplug.limits import Limits
from support.ort import load, make_model, one_node

W = np.arange(6, dtype=np.float32)


def assert_refused(model, message, **options):
    with pytest.raises(nnplug.ModelError, match=message):
        load(model, **options)


def from_body(body, opset=18, **constants):
    return make_model(f"(float[1, 2, 3] x) => (float[] y) {{ {body} }}", opset, **constants)


def test_one_error_lists_every_unsupported_operator_with_a_node():
    body = """[a] p = acme.Warp(x)
        [b] q = Frobnicate(p)
        y = If(q) <then_branch = t () => (float[] r) { [c] r = acme.Weft(x) },
                   else_branch = e () => (float[] s) { [d] s = acme.Claimable(x) }>"""
    with pytest.raises(nnplug.ModelError) as caught:
        load(from_body(body))
    found = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]]
    assert found == [
        'Frobnicate, as in the node "b"',
        'acme.Claimable, as in the node "d"',
        'acme.Warp, as in the node "a"',
        'acme.Weft, as in the node "c"',
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Sin(t) \n t = Sin(y)", "cycle"),
        ("y = Sin(x) \n y = Cos(x)", 'writes "y" twice'),
        ("y = Sin(nowhere)", "nothing in the model writes"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ('y = Add(x, "")', "lacks its input"),
        ("y = Concat(x, x)", 'lacks the attribute "axis"'),
        ('y = Concat <axis = "last"> (x, x)', "wrong type"),
        ("y = Softmax <axis = 3> (x)", "no axis 3"),
        ("y = Shape(x)", "but its operators give int64"),
        ("y = Gather(x, huge)", "outside an axis"),
        ("y = Reshape(x, huge)", "tensor_bytes|cannot reshape"),
        ("y = ConstantOfShape(huge)", "tensor_bytes"),
        ("y = Tile(x, huge)", "tensor_bytes"),
        ('y = Resize(x, "", "", huge)', "tensor_bytes"),
        ("r = Range(zero, many, one) \n y = Cast <to = 1> (r)", "tensor_bytes"),
        (
            "y = MaxPool <kernel_shape = [9000000000], pads = [8999999999, 0]> (x)",
            "padded input",
        ),
        ("y = LRN <size = 9000000000> (x)", "padded input"),
        ("y = MaxPool <kernel_shape = [2], strides = [0]> (x)", "must be positive"),
    ],
)
def test_a_bad_graph_is_refused_by_name(body, message):
    assert_refused(from_body(body, huge=[2**30] * 3, zero=0, one=1, many=2**40), message)


@pytest.mark.parametrize(("opset", "message"), [(6, "older than 7"), (999, "Upgrade the onnx")])
def test_an_opset_out_of_range_is_refused_with_the_remedy(opset, message):
    assert_refused(from_body("y = Add(x, x)", opset), message)


def test_an_endless_loop_meets_the_limit():
    body = """y = Loop("", yes, x) <body = b (int64 i, bool c, float[] old)
        => (bool more, float[] new) { more = Identity(c) \n new = Identity(old) }>"""
    assert_refused(from_body(body, yes=True), "limit layers=2,000", limits=Limits(layers=2000))


def test_a_function_that_calls_itself_meets_the_limit():
    model = make_model("""(float x) => (float y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local" : 1]> Again (a) => (b) { b = local.Again(a) }""")
    assert_refused(model, "limit nesting")


def test_a_fault_behind_a_dynamic_length_is_named_once_the_length_is_known():
    model = from_body("p = NonZero(x) \n f = Cast <to = 1> (p) \n y = Softmax <axis = 5> (f)")
    with load(model) as network, pytest.raises(nnplug.ModelError, match="no axis 5"):
        network.run({"x": W.reshape(1, 2, 3)})


@pytest.mark.parametrize(
    ("dims", "message"), [([7], "damaged"), ([-6], "impossible"), ([2**40] * 2, "damaged")]
)
def test_weights_that_do_not_fill_their_shape_are_refused(dims, message):
    model, _ = one_node("Add", [W], [W])
    model.graph.initializer[0].dims[:] = dims
    assert_refused(model, message)


def test_a_file_cut_anywhere_is_refused():
    data = one_node("Add", [W], [W])[0].SerializeToString()
    # The last bytes import a domain that the model does not use.
    for length in range(1, data.rindex(b"com.microsoft") - 4):
        with pytest.raises(nnplug.ModelError):
            nnplug.load(data[:length], backends=["CpuRef"])


@pytest.fixture
def with_external_data(tmp_path):
    """Writes a model whose weights are also beside it, in `w.bin`, and one folder up."""
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (folder, tmp_path):
        (place / "w.bin").write_bytes(b"skip" + W.tobytes())

    def write(**entries):
        model, _ = one_node("Add", [W], [W])
        tensor = model.graph.initializer[0]
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "w.bin", "offset": 4, **entries}.items():
            tensor.external_data.add(key=key, value=str(value))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"

    return write


def test_external_data_is_read_from_the_models_folder(with_external_data):
    with load(with_external_data()) as network:
        np.testing.assert_array_equal(network.run({"x0": W})["y0"], 2 * W)
    assert_refused(with_external_data().read_bytes(), "Load the model by its path")


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_external_data_with_no_length_is_as_long_as_its_tensor(tmp_path, dtype):
    text = "() => (float[3] y) { y = DequantizeLinear(w, scale) }"
    model = make_model(text, 21, w=np.array([1, -2, 3], dtype), scale=np.float32(2))
    tensor = model.graph.initializer[0]
    (tmp_path / "w.bin").write_bytes(tensor.raw_data + b"the next tensor")
    onnx.external_data_helper.set_external_data(tensor, "w.bin")
    tensor.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with load(tmp_path / "model.onnx") as network:
        assert network.run({})["y"].tolist() == [2, -4, 6]


def test_external_data_is_never_read_from_outside_that_folder(with_external_data, tmp_path):
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "w.bin")
    for location in ("../w.bin", tmp_path / "w.bin", "link.bin"):
        assert_refused(with_external_data(location=location), "outside the model's folder")


@pytest.fixture
def in_a_cache(with_external_data, tmp_path):
    """Writes a model as a hub's cache does: its folder holds only links, to `blobs`."""
    folder, blobs = tmp_path / "model", tmp_path / "blobs"
    blobs.mkdir()

    def write(**entries):
        for path, blob in ((with_external_data(**entries), "1a"), (folder / "w.bin", "2b")):
            path.rename(blobs / blob)
            path.symlink_to(f"../blobs/{blob}")
        (folder / "link.bin").symlink_to(tmp_path / "w.bin")
        return folder / "model.onnx"

    return write


def test_external_data_may_link_to_where_the_model_links(in_a_cache):
    with load(in_a_cache()) as network:
        np.testing.assert_array_equal(network.run({"x0": W})["y0"], 2 * W)


@pytest.mark.parametrize("location", ["../blobs/2b", "../w.bin", "link.bin"])
def test_a_linked_model_reaches_nothing_else(in_a_cache, location):
    assert_refused(in_a_cache(location=location), "outside the model's folder")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "no such file"),
        ({"length": 2**50}, "has 28 bytes"),
        ({"offset": -1}, "has 28 bytes"),
        ({"offset": "x"}, "cannot be read"),
        ({"length": 8}, "damaged"),
    ],
)
def test_external_data_that_is_not_there_is_refused(with_external_data, entries, message):
    assert_refused(with_external_data(**entries), message)
