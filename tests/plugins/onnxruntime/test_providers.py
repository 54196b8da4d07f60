"""Plugin providers, and the search for the layers that an engine refuses."""

import contextlib

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec

RELU = spec.Activation(spec.ActivationFunction.RELU)
X = np.linspace(-2, 2, 64, dtype=np.float32)


def chain(length):
    builder = spec.GraphBuilder()
    y = builder.input("x", X.shape)
    for index in range(length):
        y = builder.add(RELU, y, name=str(index))
    return builder.build({"y": y})


def load(graph, **options):
    return nnplug.load(graph, ["OnnxRuntime"], options={"OnnxRuntime": options}, strict=True)


@pytest.fixture
def openvino():
    return pytest.importorskip("onnxruntime_ep_openvino")


def precompiled(length, refuses):
    graph, tries = chain(length), []

    def build(part):
        tries.append(names := [int(node.name) for node in part.nodes])
        return spec.Declined("no") if refuses(names) else names

    views = spec.precompile(spec.SubgraphView.of(graph, graph.nodes), build)
    built = [change.replacement.nodes[0].layer.payload for change in views.substitutions]
    return built, [int(node.name) for each in views.failed for node in each.part.nodes], len(tries)


def test_one_refused_layer_among_many_is_found_in_few_tries_and_the_rest_stay_whole():
    built, failed, tries = precompiled(64, lambda names: 20 in names)
    assert (built, failed) == ([list(range(20)), list(range(21, 64))], [20])
    assert tries <= 15


def test_layers_that_are_refused_only_together_are_built_apart():
    assert precompiled(4, lambda names: {1, 2} <= set(names))[:2] == ([[0, 1], [2, 3]], [])


def test_a_partition_that_is_taken_is_built_once():
    assert precompiled(3, lambda names: False) == ([[0, 1, 2]], [], 1)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"library": "no-such-provider"}, "Install the provider's package"),
        ({"library": "json"}, "has no get_library_path"),
        ({"library": "some/folder"}, "a package or a shared library"),
        ({"library": "missing.so"}, "cannot load .*missing.so"),
        ({"device": "npu"}, "give its library too"),
        ({"provider_options": "fast"}, "KEY=VALUE;KEY=VALUE"),
    ],
)
def test_a_provider_that_cannot_be_had_is_an_error_with_the_remedy(options, remedy):
    with pytest.raises(nnplug.Error, match=remedy):
        load(chain(1), **options)


@pytest.mark.slow
def test_a_provider_is_loaded_by_its_package_and_again_by_its_path(openvino):
    for library in ("onnxruntime-ep-openvino", openvino.get_library_path()):
        with load(chain(2), library=library, device="cpu") as net:
            assert net.run({"x": X})["y"].tolist() == X.clip(0).tolist()
            session = net.plan.layers[0].runs_as.layer.payload
            assert session.get_providers()[0] == "OpenVINOExecutionProvider"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"device": "9"}, r"by type: 0 \(\w+ CPU\)"), ({"provider": "Abacus"}, "one of OpenVINO")],
)
def test_a_library_lists_the_devices_and_providers_that_it_has(openvino, options, remedy):
    with pytest.raises(nnplug.Error, match=remedy):
        load(chain(1), library=openvino.__name__, **options)


@pytest.mark.slow
def test_what_a_provider_leaves_is_not_run_on_the_cpu_provider(openvino):
    builder, outputs = spec.GraphBuilder(), [spec.TensorInfo([4])]
    determinant = spec.StandIn(domain="ai.onnx", name="Det", version=11, outputs=outputs)
    y = builder.add(determinant, builder.add(RELU, builder.input("x", (4, 4, 4))))
    options = {"OnnxRuntime": {"library": openvino.__name__}}
    with nnplug.load(builder.build({"y": y}), ["OnnxRuntime"], options=options) as net:
        taken, left = net.plan.layers
    assert (taken.backend, left.backend) == ("OnnxRuntime", "CpuRef")
    assert "fallback to CPU EP has been explicitly disabled" in left.declined["OnnxRuntime"]


@pytest.mark.parametrize("fails", [False, True])
def test_parts_that_were_built_and_not_kept_are_released(fails):
    graph, live = chain(8), set()

    class Program(spec.IDeviceResource):
        def release(self):
            live.remove(self)

    def build(part):
        names = [int(node.name) for node in part.nodes]
        if fails and names == [0, 1, 2, 3, 4, 5]:
            raise MemoryError
        if 6 in names:
            return spec.Declined("no")
        live.add(program := Program())
        return program

    kept = set()
    with pytest.raises(MemoryError) if fails else contextlib.nullcontext():
        views = spec.precompile(spec.SubgraphView.of(graph, graph.nodes), build)
        kept = {change.replacement.nodes[0].layer.payload for change in views.substitutions}
    assert live == kept and len(kept) == (0 if fails else 2)
