import inspect

import attrs
import numpy as np
import pytest

import nnplug_spec as spec
from nnplug_spec import Accepted, Between, Convolution2d, DataType, Declined, OneOf, Supports
from support.graphs import ADD, chain
from support.mocks import mock_backend

S8 = DataType.QASYMM_S8


def convolution(*, constant=True, weight_code=None, **fields):
    builder, quantized = spec.GraphBuilder(), weight_code is not None
    layer = Convolution2d(kernel=1, **fields)
    x = builder.input("x", (1, 2, 2, 2), *([S8, spec.Quantization(1)] if quantized else []))
    weights = builder.constant(np.ones((2, 1, 1, 2), x.dtype.numpy), weight_code)
    bias = np.ones(2, np.int32 if quantized else np.float32)
    y = builder.add(layer, x, weights if constant else builder.input("w", weights.shape), bias)
    return builder.build({"y": y}).nodes[0]


PER_CHANNEL = convolution(weight_code=spec.Quantization([1, 2], axis=0))
ASYMMETRIC = convolution(weight_code=spec.Quantization(1, 3))


@pytest.mark.parametrize(
    ("rule", "node", "reason"),
    [
        ({"dtypes": [S8]}, convolution(), "input is FLOAT32, not QASYMM_S8"),
        ({}, ASYMMETRIC, "input is QASYMM_S8, not FLOAT32"),
        ({"rank": Between(1, 3)}, convolution(), "input has rank 4, not 1 to 3"),
        ({"stride": OneOf(1, 2)}, convolution(stride=(1, 3)), "stride is (1, 3), not 1 or 2"),
        ({"stride": [(1, 1), (2, 2)]}, convolution(stride=(1, 2)), "not (1, 1) or (2, 2)"),
        ({"padding": 0}, convolution(padding=((0, 0), (0, 1))), "padding is ((0, 0), (0, 1))"),
        ({}, convolution(data_layout=spec.DataLayout.NCHW), "data_layout is NCHW, not NHWC"),
        (
            {"constant_inputs": "weights"},
            convolution(constant=False),
            '"weights" is not a constant',
        ),
        ({"dtypes": S8, "per_tensor": True}, PER_CHANNEL, "per-channel scales"),
        ({"dtypes": S8, "symmetric_weights": True}, ASYMMETRIC, "zero point other than 0"),
        ({"when": lambda node: "too small"}, convolution(), "too small"),
        ({"when": lambda node: Declined("too big")}, convolution(), "too big"),
        ({"when": lambda node: False}, convolution(), "a predicate does not hold"),
    ],
)
def test_each_refusal_gives_its_reason(rule, node, reason):
    assert reason in Supports(Convolution2d, **rule).is_layer_supported(node).reason


def test_a_rule_accepts_what_meets_all_its_constraints():
    rule = Supports(
        Convolution2d,
        dtypes=[S8],
        stride=OneOf(1, 2),
        symmetric_weights=True,
        constant_inputs=["weights", "bias"],
        when=lambda node: np.True_,
        strided=True,
    )
    assert rule.is_layer_supported(PER_CHANNEL) == Accepted(strided=True)


def test_a_negative_axis_in_a_rule_counts_from_the_end():
    rule = Supports(spec.Softmax, axis=-1)
    assert isinstance(rule.is_layer_supported(chain(spec.Softmax(axis=1)).nodes[0]), Accepted)
    assert isinstance(rule.is_layer_supported(chain(spec.Softmax(axis=0)).nodes[0]), Declined)


def test_a_rule_can_refuse_broadcasting():
    builder = spec.GraphBuilder()
    y = builder.add(ADD, builder.input("a", (2, 3)), builder.input("b", (3,)))
    rule = Supports(spec.ElementwiseBinary, equal_shapes=True)
    reason = rule.is_layer_supported(builder.build({"y": y}).nodes[0]).reason
    assert reason == "it broadcasts [2, 3] with [3]"


def test_several_rules_give_all_their_reasons_and_none_says_so():
    support = spec.RuleSupport(
        [Supports(Convolution2d, groups=2), Supports(Convolution2d, kernel=3)]
    )
    assert support.is_layer_supported(convolution()).reason == (
        "groups is 1, not 2; kernel is (1, 1), not 3"
    )
    assert (
        support.is_layer_supported(chain(spec.Softmax()).nodes[0]).reason == "no rule for Softmax"
    )


@pytest.mark.parametrize(
    ("layer", "rule", "message"),
    [
        (spec.Softmax, {"axes": 1}, 'which Softmax does not have. Did you mean "axis"?'),
        (spec.Softmax, {"dtype": S8}, 'Did you mean "dtypes"?'),
        (spec.Softmax, {"dtypes": [np.float32]}, "members of DataType"),
        (spec.Softmax, {"axis": (0, 1)}, "square brackets"),
        (spec.Softmax, {"rank": Between(3, 1)}, "holds no value"),
        (spec.Softmax, {"axis": []}, "no value at all"),
        (spec.Softmax, {"in_place": True}, "for elementwise layers"),
        (spec.Activation, {"function": "relu"}, 'Did you mean "ActivationFunction.RELU"?'),
        (Convolution2d, {"constant_inputs": ["weight"]}, 'Did you mean "weights"?'),
        (Convolution2d, {"stride": "1"}, "can never be"),
        (Convolution2d, {"kernel": (1, 3, 5)}, "not a pair"),
        ("Softmx", {}, 'Did you mean "Softmax"?'),
    ],
)
def test_a_mistaken_rule_is_refused_as_it_is_made(layer, rule, message):
    with pytest.raises(spec.DeclarationError) as caught:
        Supports(layer, **rule)
    assert message in str(caught.value)


def test_a_rule_reads_as_its_author_meant_it():
    leaky = spec.Activation(spec.ActivationFunction.LEAKY_RELU, alpha=np.float32(0.1))
    for rule, layer in [
        (Supports(spec.Activation, alpha=0.1), leaky),
        (Supports(spec.Activation, alpha=Between(0, 0.1)), leaky),
        (Supports(spec.Reduce, axes=(-1,)), spec.Reduce(spec.ReduceOperation.SUM, [1])),
    ]:
        assert rule.is_layer_supported(chain(layer).nodes[0]) == Accepted()
    assert set(Supports(spec.Dequantize).dtypes) == {t for t in DataType if t.is_quantized}


def test_a_predicate_that_gives_no_verdict_is_an_error():
    with pytest.raises(spec.DeclarationError, match="True, False or a reason, not None"):
        Supports(Convolution2d, when=lambda node: None).is_layer_supported(convolution())


def test_no_layer_has_a_field_that_a_keyword_of_a_rule_would_hide():
    fields = {field.name for layer in spec.LAYER_TYPES for field in attrs.fields(layer)}
    assert not fields & set(inspect.signature(Supports).parameters)


def test_a_declaration_takes_any_iterable_but_not_a_bare_id():
    declared = attrs.evolve(mock_backend("M"), options=(spec.Option(n, 1, "") for n in "ab"))
    assert [option.name for option in declared.options] == ["a", "b"]
    with pytest.raises(spec.DeclarationError, match="takes a list"):
        attrs.evolve(declared, tensor_handle_factories=spec.HOST_FACTORY_ID)


def test_a_verdict_is_true_only_if_it_accepts():
    [node] = chain(spec.Softmax()).nodes
    assert Supports(spec.Softmax).is_layer_supported(node)
    assert not Supports(spec.Softmax, rank=5).is_layer_supported(node)


@pytest.mark.parametrize(
    ("kernel", "padding", "verdict"),
    [
        ((5, 3), ((1, 0), (0, 0)), Accepted()),
        ((3, 5), 0, Declined("kernel is (3, 5), not (1 to 8 by 1 or 3)")),
        ((3, 3), (0, 1), Declined("padding is ((0, 0), (1, 1)), not (0 to 1 by 0)")),
    ],
)
def test_a_tuple_of_constraints_has_one_for_each_axis(kernel, padding, verdict):
    rule = Supports(spec.Pooling2d, kernel=(Between(1, 8), [1, 3]), padding=(Between(0, 1), 0))
    builder = spec.GraphBuilder()
    layer = spec.Pooling2d(spec.PoolingAlgorithm.MAX, kernel=kernel, padding=padding)
    graph = builder.build({"y": builder.add(layer, builder.input("x", (1, 8, 8, 1)))})
    assert rule.is_layer_supported(graph.nodes[0]) == verdict
