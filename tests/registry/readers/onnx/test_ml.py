"""The operators of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import nnplug
from nnplug_spec import ArrayBackend, StandIn
from support.ort import OnnxRuntime, assert_matches, load, make_model, one_node

RNG = np.random.default_rng(0)
X = RNG.normal(0, 2, (40, 4)).astype(np.float32)
WHOLE = np.rint(X)
WITH_GAPS = np.where(RNG.random(X.shape) < 0.2, np.nan, WHOLE)
COMPARISONS = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


def reals(count):
    return RNG.normal(size=count).tolist()


def ml_node(operator, x, constants=(), opset=3, **attributes):
    outputs = 2 if "Classifier" in operator else 1
    inputs = x if isinstance(x, list) else [x]
    where = {"domain": "ai.onnx.ml", "ml_opset": opset}
    return one_node(operator, inputs, constants, outputs=outputs, **where, **attributes)


def check(*arguments, **attributes):
    return assert_matches(*ml_node(*arguments, **attributes))[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_features_of_any_type_are_prepared(dtype):
    x = np.vstack([X, np.zeros(4)]).astype(dtype)
    check("Scaler", x, offset=reals(4), scale=reals(4))
    check("Scaler", x, offset=[1.5], scale=[2.0])
    for norm in ("MAX", "L1", "L2"):
        check("Normalizer", x, norm=norm)
    check("OneHotEncoder", x, cats_int64s=[2, -1, 0])
    check("ArrayFeatureExtractor", x, [np.int64([[3], [0]])])
    check("ArrayFeatureExtractor", x[0], [np.int64([3, 0])])
    check("FeatureVectorizer", [x, x, x], inputdimensions=[4, 2, 5])


def test_values_are_replaced():
    check("Binarizer", WHOLE, threshold=1.0)
    check("Imputer", WITH_GAPS, imputed_value_floats=reals(4), replaced_value_float=np.nan)
    check("Imputer", WHOLE.astype(np.int64), imputed_value_int64s=[2**60], replaced_value_int64=1)
    check("LabelEncoder", WHOLE.astype(np.int64), keys_int64s=[1, -2], values_floats=[0.5, 7.0])
    keys, values = [1.0, np.nan], [2**60 + 1, 5]
    check("LabelEncoder", WITH_GAPS, opset=4, keys_floats=keys, values_int64s=values)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_models(transform):
    fitted = {"coefficients": [*reals(8), 0, 0, 0, 0], "intercepts": [0.5, -1, 0]}
    check("LinearClassifier", X, classlabels_ints=[7, 3, 9], post_transform=transform, **fitted)
    check("LinearRegressor", X[0], targets=3, post_transform=transform, **fitted)


def test_probit_is_the_same_approximation():
    chances = np.float32([[0.01], [0.2], [0.7], [0.999]])
    check("LinearRegressor", chances, coefficients=[1.0], post_transform="PROBIT")


def machine(kernel, vectors):
    fitted = {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 3.0]}
    return fitted | {"support_vectors": reals(4 * vectors)}


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regression(kernel, one_class):
    fitted = {"n_supports": 5, "coefficients": reals(5), "rho": [0.1], **machine(kernel, 5)}
    check("SVMRegressor", X, one_class=one_class, **fitted)


@pytest.mark.parametrize("counts", [[2, 3], [2, 1, 3], [1, 2, 1, 2, 3]])
@pytest.mark.parametrize("with_probabilities", [False, True])
def test_support_vector_classes_are_voted_for_in_pairs(counts, with_probabilities):
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    fitted = {"coefficients": reals((classes - 1) * sum(counts)), "rho": reals(pairs)}
    fitted |= {"vectors_per_class": counts, "classlabels_ints": range(10, 10 + classes)}
    if with_probabilities:
        fitted |= {"prob_a": [-3.0] * pairs, "prob_b": reals(pairs)}
    check("SVMClassifier", X, **fitted, **machine("RBF", sum(counts)))


def forest(prefix, targets, modes=COMPARISONS, weigh=RNG.normal, depths=(4, 0, 2, 3)):
    """Ragged trees with whole thresholds, so that samples fall on them."""
    nodes, votes = [], []

    def grow(tree, node, depth):
        children = (2 * node + 1, 2 * node + 2) if depth else (0, 0)
        test = RNG.choice(modes) if depth else "LEAF", RNG.integers(4), float(RNG.integers(-2, 3))
        nodes.append((tree, node, *test, RNG.integers(2), *children))
        if depth:
            grow(tree, children[0], depth - 1)
            grow(tree, children[1], RNG.integers(depth))
        else:
            votes.extend((tree, node, target, weigh()) for target in targets)

    for tree, depth in enumerate(depths):
        grow(tree, 0, depth)
    names = "treeids nodeids modes featureids values missing_value_tracks_true"
    names = [f"nodes_{name}" for name in (*names.split(), "truenodeids", "falsenodeids")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return {name: np.array(column).tolist() for name, column in zip(names, columns, strict=True)}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_trees_follow_every_comparison_and_missing_values(aggregate, dtype):
    # No leaf votes for target 1. ONNX Runtime would drop its base value, where ONNX adds it.
    fitted = {"n_targets": 3, "base_values": [0.5, 0, -1], **forest("target", [0, 2])}
    check("TreeEnsembleRegressor", WITH_GAPS.astype(dtype), aggregate_function=aggregate, **fitted)


@pytest.mark.parametrize(
    ("labels", "fitted"),
    [
        ([4, 5, 6], {**forest("class", [0, 1, 2]), "post_transform": "SOFTMAX"}),
        ([4, 5], forest("class", [0], weigh=lambda: RNG.random() / 4)),
        ([4, 5], forest("class", [0])),
        ([4, 5], {**forest("class", [0]), "post_transform": "LOGISTIC", "base_values": [0.3]}),
    ],
    ids=["three classes", "a probability", "a margin", "a logit"],
)
def test_trees_classify(labels, fitted):
    check("TreeEnsembleClassifier", WITH_GAPS, classlabels_int64s=labels, **fitted)


def test_more_trees_take_no_more_layers():
    few, many = (forest("target", [0], COMPARISONS[:1], depths=[3] * n) for n in (2, 50))
    plans = [check("TreeEnsembleRegressor", X, n_targets=1, **fitted) for fitted in (few, many)]
    assert len(plans[0].layers) == len(plans[1].layers)


def test_the_newer_ensemble_tests_for_membership():
    tensors = {
        "nodes_modes": np.uint8([6, 0, 6]),
        "nodes_splits": np.float32([0, 1, 0]),
        "membership_values": np.float32([0, 1, -2, np.nan, -1, np.nan]),
        "leaf_weights": np.float32([1, 2, 4, 8]),
    }
    fitted = {name: numpy_helper.from_array(value) for name, value in tensors.items()}
    fitted |= {"nodes_truenodeids": [1, 0, 2], "nodes_trueleafs": [0, 1, 1]}
    fitted |= {"nodes_falsenodeids": [2, 1, 3], "nodes_falseleafs": [0, 1, 1]}
    fitted |= {"nodes_featureids": [0, 1, 2], "leaf_targetids": [0, 1, 1, 0], "tree_roots": [0]}
    check("TreeEnsemble", WITH_GAPS, opset=5, n_targets=2, **fitted)


@pytest.mark.parametrize(
    ("name", "index", "value", "words"),
    [
        ("nodes_truenodeids", 1, 1, "has a cycle"),
        ("nodes_truenodeids", 1, 999, "names a node beyond"),
        ("nodes_featureids", 0, 4, "names a feature beyond its 4"),
        ("target_ids", 0, 1, "names a target beyond its 1"),
    ],
)
def test_a_damaged_tree_is_refused(name, index, value, words):
    model, _ = ml_node("TreeEnsembleRegressor", X, n_targets=1, **forest("target", [0]))
    next(a for a in model.graph.node[0].attribute if a.name == name).ints[index] = value
    with pytest.raises(nnplug.ModelError, match=words):
        load(model)


def test_a_final_zip_map_gives_its_tensor():
    text = """(float[n, 2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)
        maps = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 8]> (p)
        y = Identity(maps)
    }"""
    model, feed = make_model(text), {"x": X[:, :2]}
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    with load(model) as network:
        actual = network.run(feed)["y"]
    model.graph.node.pop()
    model.graph.output[0].name = "maps"
    expected = [[row[3], row[8]] for row in OnnxRuntime(model).run(feed)["maps"]]
    np.testing.assert_allclose(actual, expected, 1e-5)


def test_string_labels_are_refused_with_the_remedy():
    fitted = {"coefficients": reals(8), "intercepts": reals(2)}
    model, _ = ml_node("LinearClassifier", X, classlabels_strings=["cat", "dog"], **fitted)
    with pytest.raises(nnplug.ModelError, match=r"classlabels_strings.*Number the labels"):
        load(model)


@pytest.mark.parametrize(("dtype", "is_claimed"), [(np.float32, True), (np.float64, False)])
def test_a_plugin_that_claims_an_operator_gets_it_whole(dtype, is_claimed):
    backend = ArrayBackend("Acme")
    backend.implements(StandIn, domain="ai.onnx.ml", name="Scaler")(lambda layer, x: x + 5)
    model, feed = ml_node("Scaler", X.astype(dtype), offset=[0.0], scale=[2.0])
    with load(model, "Acme", plugins=[backend]) as network:
        np.testing.assert_array_equal(network.run(feed)["y0"], X + 5 if is_claimed else X * 2)
