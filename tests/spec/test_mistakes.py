"""What would be wrong in silence is refused where it is written."""

import numpy as np
import pytest

import nnplug_spec as spec
from nnplug_spec import Fusion, Option, Supports

SOFTMAX = Supports(spec.Softmax)


def declare(**parts):
    version = spec.BackendVersion(1, 0)
    return spec.BackendDeclaration(
        id="Acme", api_version=version, layer_support=[], create=print, **parts
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spec.Activation("relu"), "function takes a member of ActivationFunction"),
        (lambda: spec.Activation(spec.UnaryOperation.NEG), "a member of ActivationFunction"),
        (lambda: spec.Convolution2d(kernel=1, data_layout="NCHW"), "a member of DataLayout"),
        (lambda: spec.Cast(np.int32), "to takes a member of DataType"),
        (lambda: spec.Softmax(axis=1.0), "axis takes a whole number"),
        (lambda: spec.GraphBuilder().add(spec.Softmax), r"such as Softmax\(\)"),
        (lambda: spec.GraphBuilder().build([]), "a dict by name"),
    ],
)
def test_a_layer_takes_only_values_of_its_fields_types(make, message):
    with pytest.raises(spec.LayerValidationError, match=message):
        make()


def test_numpys_integers_become_pythons_so_that_rules_and_files_can_hold_them():
    assert type(spec.Softmax(axis=np.int64(1)).axis) is int


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Option("a.b", 1, ""), "not an option's name"),
        (lambda: Option("a", None, ""), "must be a bool, int, float or str"),
        (lambda: Option("a", "x", "", choices="xy"), "takes a list"),
        (lambda: Option("a", "z", "", choices=["x", "y"]), "is not a choice"),
        (lambda: declare(options=[Option("a", 1, "")] * 2), '2 that are called "a"'),
        (lambda: declare(fusions=[Fusion("f", SOFTMAX, SOFTMAX)] * 2), '2 that are called "f"'),
        (lambda: Fusion(SOFTMAX, SOFTMAX, SOFTMAX), "name comes first"),
        (lambda: spec.BackendCapabilities(min_partition_layers="3"), "must be 1 or more"),
        (lambda: Supports(spec.StandIn, domain=""), 'own is "ai.onnx"'),
        (lambda: Supports(spec.Softmax, axis=([0], [1])), "does not fit its axes"),
        (lambda: Supports(spec.Pooling2d, kernel=([1], [1], [1])), "does not fit its axes"),
        (lambda: Supports(spec.Pooling2d, kernel=[([1, 2], 1), 3]), "a rule for each"),
        (lambda: Supports(spec.Pooling2d, kernel=[spec.Between(1, 2), 5]), "a rule for each"),
        (lambda: spec.Between("1", 2), "takes numbers"),
    ],
)
def test_a_declaration_that_could_not_work_cannot_be_made(make, message):
    with pytest.raises(spec.DeclarationError, match=message):
        make()
