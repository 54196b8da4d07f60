"""A backend that lacks API 1.1's layers keeps the work that it had without them."""

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.coverage import measure
from nnplug.passes.splitting import SPLITTABLE
from support import decoders
from support.graphs import reference_backend
from support.litert import noise
from support.models import assert_agrees
from support.ort import OnnxRuntime, make_model, one_node

MODELS = {
    "spelled": decoders.spelled_out(1),
    "operators": decoders.with_runtime_operators(1),
    "packed": decoders.with_runtime_operators(1, packed=True),
}
PRODUCTS = [spec.FullyConnected, spec.BatchMatMul]
OLD_LAYERS = [layer for layer in spec.LAYER_TYPES if layer not in SPLITTABLE]
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def plugin(layers, id="Old", minor=0, **rule):
    backend = spec.ArrayBackend(id, api_version=spec.BackendVersion(1, minor))
    for layer in layers:
        backend.implements(layer, **{"dtypes": list(spec.DataType)} | rule)(
            lambda layer, *inputs, info: reference_backend().run(info.node, inputs)
        )
    return backend


def load(model, backends, *plugins, **arguments):
    return nnplug.load(model.SerializeToString(), backends, plugins=plugins, **arguments)


def decoded(network, model):
    """Check a prompt and a step against ONNX Runtime, and return each plan."""
    names, cache = [port.name for port in model.graph.input], decoders.empty_cache(model)
    plans = []
    for feed, expected in decoders.decode(OnnxRuntime(model).run, names, cache, [[[3, 4]], [[5]]]):
        assert_agrees(network.run(feed), expected, 1e-5)
        plans.append(network.plan)
    return plans


def types_on(backend, plan):
    return {layer.type for layer in plan.layers if layer.backend == backend}


@every_model
@pytest.mark.parametrize("minor", [0, 1], ids=["not offered", "declining"])
def test_a_backend_of_products_gets_them_before_a_later_one_gets_the_whole(model, minor):
    with load(model, ["Old", "CpuRef"], plugin(PRODUCTS, minor=minor)) as network:
        plan = decoded(network, model)[-1]
        assert measure("Old", {"decoder": network}).arithmetic_share > 0.95
    assert types_on("Old", plan) == {"FullyConnected", "BatchMatMul"}
    rest = types_on("CpuRef", plan)
    assert rest.isdisjoint({"Attention", "BlockQuantizedFullyConnected", *types_on("Old", plan)})
    assert {"RmsNormalization", "RotaryEmbedding", "Softmax"} <= rest


def test_packed_weights_reach_a_backend_that_has_only_batch_mat_mul_once_for_all_plans():
    model = MODELS["packed"]
    with load(model, ["Old"], plugin([spec.BatchMatMul])) as network:
        first, second = (
            [
                x
                for layer in plan.layers
                if layer.backend == "Old"
                for x in layer.node.inputs
                if x.is_constant
            ]
            for plan in decoded(network, model)
        )
    assert len(first) == 8
    assert first == second


@every_model
def test_a_backend_of_softmax_still_gets_it(model):
    with load(model, ["Old", "CpuRef"], plugin([spec.Softmax])) as network:
        assert types_on("Old", decoded(network, model)[-1]) == {"Softmax"}


@pytest.mark.parametrize(("backends", "is_split"), [(["Old", "CpuRef"], False), (["Old"], True)])
def test_trivial_parts_are_not_worth_taking_a_layer_from_a_preferred_backend(backends, is_split):
    model = MODELS["operators"]
    with load(model, backends, plugin([spec.Reshape, spec.ElementwiseBinary])) as network:
        whole = types_on("CpuRef", decoded(network, model)[-1])
    layers = {"Attention", "RmsNormalization", "RotaryEmbedding"}
    assert whole & layers == (set() if is_split else layers)


def test_a_layer_stays_whole_if_some_of_its_parts_would_have_no_backend():
    model = MODELS["spelled"]
    others = [layer for layer in spec.LAYER_TYPES if layer not in (spec.Softmax, spec.Reduce)]
    plugins = plugin(PRODUCTS), plugin(others, "New", 1)
    with load(model, ["Old", "New"], *plugins, strict=True) as network:
        assert "Attention" in types_on("New", decoded(network, model)[-1])


@every_model
def test_a_complete_older_backend_runs_a_decoder_alone(model):
    with load(model, ["Old"], plugin(OLD_LAYERS), strict=True) as network:
        decoded(network, model)


def test_strict_falls_back_on_the_exporters_spelling():
    def is_no_subtraction(node):
        """Our parts of a rotation subtract, where the exporter negates and adds."""
        return getattr(node.layer, "operation", None) is not spec.BinaryOperation.SUB

    model, backend = MODELS["spelled"], plugin(OLD_LAYERS, when=is_no_subtraction)
    with load(model, ["Old"], backend, strict=True) as network:
        decoded(network, model)


@every_model
@pytest.mark.parametrize("layer", [spec.Softmax, spec.FullyConnected, spec.Reduce])
def test_a_pin_by_type_reaches_into_a_layer(model, layer):
    with load(model, ["CpuRef"], plugin([layer]), pins={layer.__name__: "Old"}) as network:
        plan = decoded(network, model)[-1]
    assert types_on("Old", plan) == {layer.__name__}
    assert layer.__name__ not in types_on("CpuRef", plan)


@pytest.mark.parametrize(
    ("style", "operator", "suffix", "layer"),
    [
        ("spelled", "Softmax", "", spec.Softmax),
        ("spelled", "Neg", "", spec.ElementwiseUnary),
        ("operators", "GroupQueryAttention", "/Softmax", spec.Softmax),
        ("operators", "SimplifiedLayerNormalization", "", spec.ElementwiseBinary),
        ("packed", "MatMulNBits", "", spec.FullyConnected),
    ],
)
def test_a_pin_by_name_finds_what_is_now_inside_a_layer(style, operator, suffix, layer):
    model = MODELS[style]
    name = next(node.name for node in model.graph.node if node.op_type == operator)
    with load(model, ["CpuRef"], plugin([layer]), pins={name + suffix: "Old"}) as network:
        plan = decoded(network, model)[-1]
    assert {each.node.origin for each in plan.layers if each.backend == "Old"} == {name}


@every_model
def test_a_pin_of_attention_to_a_backend_with_some_of_its_parts_is_an_error(model):
    with (
        pytest.raises(nnplug.PlanningError, match="Attention arrived in API"),
        load(model, ["CpuRef"], plugin(PRODUCTS), pins={"Attention": "Old"}) as network,
    ):
        decoded(network, model)


@pytest.mark.parametrize(
    ("backends", "arguments", "expected"),
    [
        (["Old"], {"strict": True}, "ScatterElements"),
        (["CpuRef"], {"pins": {"ScatterElements": "Old"}}, "ScatterElements"),
        (["CpuRef", "Old"], {}, "CacheUpdate"),
    ],
)
def test_a_backend_that_claimed_tensor_scatters_stand_in_still_gets_it(
    backends, arguments, expected
):
    inputs = [noise(2, 5, 3), noise(2, 2, 3), np.int64([3, 0])]
    model, feed = one_node("TensorScatter", inputs, opset=24)
    layers = [spec.StandIn, spec.Reshape, spec.BroadcastTo, spec.ElementwiseBinary]
    with load(model, backends, plugin(layers), **arguments) as network:
        assert_agrees(network.run(feed), OnnxRuntime(model).run(feed), 0)
        assert network.plan.layers[-1].type == expected


@pytest.mark.parametrize(
    ("dtypes", "expected"), [(["FLOAT16"], "FLOAT16"), (["FLOAT16", "FLOAT32"], "FLOAT32")]
)
def test_half_float_parts_are_widened_unless_the_backend_would_lose_them(dtypes, expected):
    model = make_model("""(float16[1,2,4,4] x) => (float16[1,2,4,4] y) {
        scores = MatMul(x, x)  shares = Softmax(scores)  y = MatMul(shares, x)
    }""")
    feed = {"x": noise(1, 2, 4, 4, dtype=np.float16)}
    backend = plugin(PRODUCTS, dtypes=[spec.DataType[name] for name in dtypes])
    with load(model, ["Old"], backend) as network:
        assert_agrees(network.run(feed), OnnxRuntime(model).run(feed), 4e-3)
        taken = [layer.node for layer in network.plan.layers if layer.backend == "Old"]
    assert [node.output.dtype.name for node in taken] == [expected] * 2


def test_a_recognised_layer_splits_into_no_more_layers_than_it_was():
    model = make_model("""(float[1,5,2,4] x, bool[1,1,1,5] kept) => (float[1,2,5,4] y) {
        zero = Constant<value_float=0.0>()  lowest = Constant<value_float=-3e38>()
        mask = Where(kept, zero, lowest)
        rows = Transpose<perm=[0,2,1,3]>(x)  columns = Transpose<perm=[0,2,3,1]>(x)
        scores = MatMul(rows, columns)  masked = Add(scores, mask)
        shares = Softmax(masked)  y = MatMul(shares, rows)
    }""")
    with load(model, ["Old"], plugin(OLD_LAYERS)) as network:
        assert [layer.name for layer in network.plan.layers].count("y/softmax") == 1
        assert len(network.plan.layers) == 7
