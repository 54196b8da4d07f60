"""The caller's buffers: imported where they can be, copied where not, and never harmed."""

import array

import attrs
import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support.graphs import AS_WRITTEN, NEG, RELU, chain, evaluate, random_inputs
from support.mocks import MALLOC, Handle, Memory, mock_backend

GRAPH = chain(NEG, RELU)
X = random_inputs(GRAPH)["x"]
Y = np.maximum(-X, 0)
IMPORTING = Memory("m", imports=MALLOC)


def load(*memories, graph=GRAPH, optimizations=AS_WRITTEN, **traits):
    plugin = mock_backend("M", memories or [spec.HOST_FACTORY_ID], **traits)
    return nnplug.load(graph, ["M"], plugins=[plugin], optimizations=optimizations)


def reasons(results):
    assert all(transfer.imported == (transfer.reason is None) for transfer in results.transfers)
    return {transfer.name: transfer.reason for transfer in results.transfers}


def placed_at(offset, values=X):
    block = spec.HostAllocator().allocate(values.nbytes + offset, 256)
    block[offset:] = values.view(np.uint8).ravel()
    return block[offset:].view(values.dtype).reshape(values.shape)


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


class OnlyDlpack:
    def __init__(self, values, device=1):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, lambda: (device, 0)


def test_the_plan_defers_both_ends_and_records_their_fallback():
    with load(IMPORTING) as network:
        slots = {
            s["tensor"]: (s["factory"], s["fallback_factory"])
            for s in network.plan.to_dict()["slots"]
        }
    deferred = spec.DEFERRED_FACTORY_ID, "m"
    assert slots == {"x": deferred, "l0": ("m", None), "l1": deferred}


def test_imported_buffers_are_the_very_bytes_that_the_workloads_touch():
    log = []
    with load(log=log) as network:
        results = network.run({"x": X})
    assert reasons(results) == {"x": None, "y": None}
    assert log[0][1][0].ctypes.data == X.ctypes.data
    assert log[-1][2][0].ctypes.data == results["y"].ctypes.data


AWKWARD = {
    "strided": (lambda: np.repeat(X, 2, axis=1)[:, ::2], "not dense"),
    "fortran": (lambda: np.asfortranarray(X), "not dense"),
    "reversed": (lambda: X[::-1].copy()[::-1], "not dense"),
    "misaligned": (lambda: placed_at(1), "not aligned"),
    "big-endian": (lambda: X.astype(">f4"), "byte order"),
    "read-only": (lambda: read_only(X), None),
    "memoryview": (lambda: memoryview(X.copy()), None),
    "raw bytes": (lambda: bytearray(X.tobytes()), None),
    "dlpack": (lambda: OnlyDlpack(X.copy()), None),
    "list": (X.tolist, None),
}


@pytest.mark.parametrize("backend", ["CpuRef", "OpenCL"])
def test_awkward_inputs_give_the_right_answer_and_say_why_they_were_copied(backend):
    with nnplug.load(GRAPH, [backend], strict=True) as network:
        imports = reasons(network.run({"x": X}))["x"] is None  # A discrete GPU never does.
        for name, (make, reason) in AWKWARD.items():
            network.run({"x": X + 1})
            results = network.run({"x": (given := make())})
            np.testing.assert_array_equal(results["y"], Y, name)
            if imports:
                assert (reason or "None") in str(reasons(results)["x"]), name
            if isinstance(given, np.ndarray):
                np.testing.assert_array_equal(given, X, name)


@pytest.mark.parametrize(
    ("memories", "traits", "reason"),
    [
        ([Memory("m")], {}, "m imports nothing"),
        ([], {"rebinds": False}, "does not implement rebind"),
        ([attrs.evolve(IMPORTING, alignment=128)], {}, "not aligned to the 128 bytes of m"),
        ([attrs.evolve(IMPORTING, padded_for=("ElementwiseUnary",))], {}, "needs padding"),
        ([Memory("m", imports=spec.MemorySource.DMA_BUF)], {}, "cannot import host memory"),
        ([], {"optimizations": nnplug.Optimizations(imports=False)}, "import is disabled"),
        ([Memory("c"), IMPORTING], {"pairs": [("c", "m")]}, "None"),
        ([Memory("i", mappable=False, pooled=False, imports=MALLOC, alignment=128)], {}, "aligned"),
    ],
)
def test_the_caller_can_see_why_an_input_was_copied(memories, traits, reason):
    with load(*memories, **traits) as network:
        results = network.run({"x": placed_at(64)})
    assert reason in str(reasons(results)["x"])
    np.testing.assert_array_equal(results["y"], Y)


def test_import_and_export_switch_off_apart():
    with load(optimizations=nnplug.Optimizations(exports=False)) as network:
        assert reasons(network.run({"x": X})) == {"x": None, "y": "export is disabled"}


@pytest.mark.parametrize("memories", [[], [IMPORTING], [Memory("m")]])
def test_a_later_run_never_overwrites_an_earlier_result(memories):
    with load(*memories, late=True) as network:
        first = network.run({"x": X})["y"]
        network.run({"x": -X})
        network.run({"x": -X}, {"y": np.empty((8, 2), np.float32).T})
    np.testing.assert_array_equal(first, Y)


@pytest.mark.parametrize("memories", [[], [IMPORTING]])
def test_outputs_go_into_the_callers_buffers_of_any_layout(memories):
    with load(*memories) as network:
        for target, reason in [
            (np.empty_like(X), "None"),
            (np.empty((8, 2), np.float32).T, "not dense"),
            (np.empty((2, 8), ">f4"), "byte order"),
        ]:
            results = network.run({"x": X}, {"y": target})
            assert results["y"] is target
            assert reason in str(reasons(results)["y"])
            np.testing.assert_array_equal(target, Y)


def test_an_output_may_go_into_its_own_input():
    builder = spec.GraphBuilder()
    x = builder.input("x", X.shape)
    graph = builder.build({"y": builder.add(NEG, x), "z": builder.add(RELU, x), "same": x})
    with load(graph=graph) as network:
        both = X.copy()
        results = network.run({"x": both}, {"y": both})
    assert "overlap" in reasons(results)["y"]
    for name, expected in evaluate(graph, {"x": X}).items():
        np.testing.assert_array_equal(results[name], expected)


@pytest.mark.parametrize("memory", [spec.HOST_FACTORY_ID, IMPORTING])
def test_a_buffer_imported_once_is_read_afresh_at_each_run(memory, monkeypatch):
    with load(memory) as network:
        xs, y = [X.copy(), X.copy()], np.empty_like(X)
        inputs, output = [network.import_buffer("x", x) for x in xs], network.import_buffer("y", y)
        for kind in (spec.TensorHandle, Handle):
            monkeypatch.setattr(kind, "import_memory", None)
        for run in range(4):
            xs[run % 2][...] = X - run
            results = network.run({"x": inputs[run % 2]}, {"y": output})
            assert reasons(results) == {"x": None, "y": None}
            np.testing.assert_array_equal(y, np.maximum(run - X, 0))
        with pytest.raises(nnplug.InputError, match="cannot be imported: it is not dense"):
            network.import_buffer("x", np.asfortranarray(X))


def test_after_the_first_run_no_run_makes_a_handle(monkeypatch):
    graph = chain(NEG, spec.Reshape((16,)), spec.Softmax(), RELU, spec.Reshape((4, 4)))
    with nnplug.load(graph, ["OpenCL"], pins={"Softmax": "CpuRef"}) as network:
        expected = network.run({"x": X})["y"]
        monkeypatch.setattr(spec.ITensorHandle, "__init__", None)
        monkeypatch.setattr(spec.ITensorHandle, "view", None)
        for x in (X.copy(), np.asfortranarray(X), X):
            np.testing.assert_array_equal(network.run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({"xx": X}, None, r'no input "xx". Did you mean "x"\? Its inputs: x float32\[2, 8\]'),
        ({}, None, r'also needs the input "x" \(float32\[2, 8\]\)'),
        (X, None, "dict by name"),
        ({"x": X.astype(np.float64)}, None, r"float64, not float32.*astype"),
        ({"x": X[0]}, None, r"shape \[8\], but the model takes float32\[2, 8\]. Add the batch"),
        ({"x": array.array("f", [1])}, None, r"shape \[1\]"),
        ({"x": "text"}, None, "needs an array"),
        ({"x": [[1], [2, 3]]}, None, "does not fit"),
        ({"x": OnlyDlpack(X, device=2)}, None, "on a device"),
        ({"x": X}, {"z": X}, 'no output "z"'),
        ({"x": X}, {"y": X[0]}, r"needs the shape \[2, 8\]"),
        ({"x": X}, {"y": read_only(X)}, "read-only"),
        ({"x": X}, {"y": X.tolist()}, "needs an array"),
    ],
)
def test_a_buffer_that_does_not_fit_is_refused_and_the_network_goes_on(inputs, outputs, message):
    with load() as network:
        with pytest.raises(nnplug.InputError, match=message):
            network.run(inputs, outputs)
        np.testing.assert_array_equal(network.run({"x": X})["y"], Y)


@pytest.mark.parametrize("memory", [spec.HOST_FACTORY_ID, IMPORTING])
def test_one_imported_buffer_can_be_both_input_and_output(memory):
    with load(memory, graph=chain(NEG)) as network:
        both = network.import_buffer("x", X.copy())
        for sign in (-1, 1, -1):
            network.run({"x": both}, {"y": both})
            np.testing.assert_array_equal(both.memory, sign * X)


def test_dropped_imports_are_unmapped_undone_and_released(monkeypatch):
    handles, undone, original = [], [], Handle.import_memory
    monkeypatch.setattr(Handle, "import_memory", lambda h, *a: handles.append(h) or original(h, *a))
    monkeypatch.setattr(Handle, "unimport", lambda handle: undone.append(handle))
    with load(IMPORTING) as network:
        for _ in range(10):
            network.import_buffer("x", X.copy())
        assert sum(handle.has_memory for handle in handles) == 2
    assert not any(handle.has_memory or handle.mapped for handle in handles)
    assert set(undone) == set(handles)
