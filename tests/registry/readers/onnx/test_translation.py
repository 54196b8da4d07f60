"""Functions, control flow, names, specialisation and shapes that depend on data."""

import numpy as np
import pytest

import nnplug
from nnplug_spec import ArrayBackend, StandIn
from support.ort import assert_matches, load, make_model

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
NUMBERS = {"zero": 0, "one": 1, "zeros": [0], "ones": [1], "rest": [-1], "nought": np.float32(0)}


def test_a_local_function_takes_its_callers_attributes_or_its_own_defaults():
    model = make_model("""(float[40, 3] x) => (float[40, 3] y) {
        [first] t = local.Leaky <slope = 0.5> (x)
        [second] y = local.Leaky(t)
    }
    <domain: "local", opset_import: ["" : 18]>
    Leaky <slope: float = 0.25> (a) => (b) {
        [sine] s = Sin(a)
        [leak] b = LeakyRelu <alpha: float = @slope> (s)
    }""")
    (plan,) = assert_matches(model, {"x": X})
    assert [layer.name for layer in plan.layers] == [
        f"{call}/{node}" for call in ("first", "second") for node in ("sine", "leak")
    ]


def test_the_layer_that_gives_a_nodes_result_has_its_name_or_else_its_outputs():
    model = make_model("(float[40, 3] x) => (float[40, 3] y) { [mish] t = Mish(x) \n y = Tan(t) }")
    (plan,) = assert_matches(model, {"x": X})
    last = {layer.node.origin: layer.name for layer in plan.layers}
    assert last == {"mish": "mish", "y": "y"}
    assert len(plan.layers) == 6


def test_tensors_have_the_files_names():
    text = "(float[40, 3] x) => (float[40, 3] y) { [first] t = Mish(x) \n [second] y = Sin(t) }"
    with load(make_model(text)) as network:
        node = network.plan._blueprint.graph.nodes[-1]
    assert [tensor.name for tensor in (*node.inputs, *node.outputs)] == ["t", "y"]


def test_nodes_out_of_order_and_initializers_listed_as_inputs_are_read():
    text = "(float[40, 3] x, float[3] w) => (float[40, 3] y) { y = Sin(t) \n t = Mul(x, w) }"
    model = make_model(text, w=X[0])
    assert_matches(model, {"x": X})
    with load(model) as network:
        assert [spec.name for spec in network.inputs] == ["x"]


def test_a_branch_on_a_small_input_gets_a_plan_for_each_value():
    model = make_model("""(float[40, 3] x, bool flag) => (float[] y) {
        y = If(flag) <
            then_branch = a () => (float[] s) { s = Sin(x) },
            else_branch = b () => (float[] t) { t = ReduceSum <keepdims = 0> (x) }>
    }""")
    plans = assert_matches(
        model, *({"x": X, "flag": np.array(flag)} for flag in (True, False, True))
    )
    assert [[layer.type for layer in plan.layers] for plan in plans[:2]] == [
        ["ElementwiseUnary"],
        ["Reduce"],
    ]
    assert plans[0] is plans[2]


@pytest.mark.parametrize("other", ["Cos(x)", "Concat <axis = 0> (x, x)"])
def test_a_branch_on_data_needs_one_plan(other):
    text = f"""(float[40, 3] x) => (float[] y) {{
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater(total, nought)
        y = If(positive) <
            then_branch = a () => (float[] s) {{ s = Sin(x) }},
            else_branch = b () => (float[] t) {{ t = {other} }}>
    }}"""
    first, second = assert_matches(make_model(text, **NUMBERS), {"x": X}, {"x": -X})
    assert first is second


def test_a_loop_stops_on_its_condition_and_fills_a_sequence():
    text = """(float[40, 3] x, int64 last) => (float[] rows, float[] sums) {
        empty = SequenceEmpty()
        go = Less(zero, one)
        items, sums = Loop("", go, empty) <body = b (int64 i, bool c, seq(float[]) old)
            => (bool more, seq(float[]) new, float[] total) {
            row = Gather(x, i)
            new = SequenceInsert(old, row)
            total = ReduceSum(row)
            more = Less(i, last)
        }>
        rows = ConcatFromSequence <axis = 1, new_axis = 1> (items)
    }"""
    assert_matches(make_model(text, **NUMBERS), *({"x": X, "last": np.array(n)} for n in (0, 4)))


def test_a_scan_follows_its_axes_and_directions():
    text = """(float[40, 3] x, float[40] start) => (float[40] end, float[40, 3] y) {
        end, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[40] old, float[40] item) => (float[40] new, float[40] out) {
            new = Add(old, item)
            out = Sin(new)
        }>
    }"""
    assert_matches(make_model(text), {"x": X, "start": X[:, 0].copy()})


@pytest.mark.parametrize(
    "tail",
    [
        "y = Softmax(picked)",
        "y = MatMul(picked, w)",
        "s = Concat <axis = 0> (count, ones, width) \n t = Reshape(picked, s) \n y = MatMul(t, w)",
        "y = Slice(picked, ones, rest, zeros)",
        "y = Slice(x, zeros, count)",
        "y, i = TopK <axis = 0> (x, count)",
        "n = Squeeze(count, zeros) \n r = Range(zero, n, one) \n y = Gather(x, r)",
        "shape = Concat <axis = 0> (count, ones, ones) \n y = Expand(picked, shape)",
        "times = Concat <axis = 0> (ones, count) \n y = Tile(picked, times)",
        "a, y, c = Split <axis = 1, num_outputs = 3> (picked)",
        "k = Sub(forty, count) \n sizes = Concat <axis = 0> (count, k) \n a, y = Split(x, sizes)",
        "t = Transpose(picked) \n p = MatMul(picked, t) \n y = Unsqueeze(p, ones)",
        "t = Transpose(picked) \n p = MatMul(picked, t) \n y = Flatten(p)",
        "u = Unsqueeze(rows, ones) \n t = Neg(picked) \n y = ScatterND(x, u, t)",
        "u = Unsqueeze(rows, ones) \n y = GatherND(x, u)",
        "i = ArgMax <axis = 1> (picked) \n y = GatherElements <axis = 1> (picked, i)",
        "t = Round(picked) \n y = Unique(t)",
    ],
)
def test_what_follows_a_selection_runs_on_one_plan(tail):
    text = f"""(float[40, 3] x) => (float[] y) {{
        first = Gather <axis = 1> (x, zero)
        positive = Greater(first, nought)
        where = NonZero(positive)
        rows = Squeeze(where, zeros)
        picked = Gather(x, rows)
        lengths = Shape(picked)
        count = Gather(lengths, zeros)
        width = Gather(lengths, ones)
        {tail}
    }}"""
    model = make_model(text, w=X[:3], forty=[40], **NUMBERS)
    plans = assert_matches(model, {"x": X}, {"x": X - 1}, {"x": -abs(X)}, {"x": X + 1})
    assert len(set(plans)) == 1


def test_a_plugin_claims_an_operator_of_its_own_domain():
    model = make_model("""(float[n, 3] x) => (float[n, 3] y) <float[n, 3] t> {
        t = acme.Scale <by = 2.0> ("", x)
        y = Neg(t)
    }""")
    plugin = ArrayBackend("Acme")

    @plugin.implements(StandIn, domain="acme", name="Scale", version=3)
    def scale(layer, x):
        assert layer.omitted == (0,)
        return x * layer.attributes["by"]

    with load(model, "Acme", plugins=[plugin]) as network:
        np.testing.assert_array_equal(network.run({"x": X})["y"], -2 * X)
    with pytest.raises(nnplug.PlanningError, match="Scale"):
        load(model, shapes={"x": X.shape})


def weights_of(plan):
    return {node.inputs[1] for node in plan._blueprint.graph.nodes if len(node.inputs) == 3}


def test_plans_for_different_shapes_share_their_transposed_weights():
    text = "(float[n, 40] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    model = make_model(text, w=np.resize(X, (40, 64)))
    first, second = assert_matches(model, {"x": X.T}, {"x": X.T[:1]})
    assert len(weights_of(first) | weights_of(second)) == 1


def test_weights_that_differ_in_one_element_are_not_shared():
    text = """(float[3, 40] x, int64 i) => (float[] y) {
        axes = Mul(i, zeros) \n u = Unsqueeze(x, axes) \n w = Gather(both, i) \n y = MatMul(u, w)
    }"""
    both = np.ones((2, 40, 64), np.float32)
    both[1, 1, 0] = 9
    feeds = [{"x": X.T, "i": np.array(i)} for i in (0, 1)]
    assert_matches(make_model(text, both=both, **NUMBERS), *feeds)


def test_the_turns_of_a_loop_share_their_transposed_weights():
    text = """(float[40, 3] x) => (float[] y) {
        y = Loop(turns, "", x) <body = b (int64 i, bool c, float[] old)
            => (bool more, float[] new) { more = Identity(c) \n new = MatMul(old, w) }>
    }"""
    (plan,) = assert_matches(make_model(text, w=X[:3], turns=4), {"x": X})
    assert len(weights_of(plan)) == 1
