"""What would be wrong in silence is refused where it is written."""

import numpy as np
import pytest

import nnplug_spec as spec
from nnplug_spec import Fusion, Option, Supports

SOFTMAX = Supports(spec.Softmax)
S16 = spec.DataType.QSYMM_S16


def lstm(cell_code):
    def int8(*shape):
        return spec.TensorInfo(shape, spec.DataType.QASYMM_S8, spec.Quantization(1))

    bias, cell = (
        spec.TensorInfo([8], spec.DataType.SIGNED32),
        spec.TensorInfo([1, 2], S16, cell_code),
    )
    return spec.Lstm().infer(int8(1, 1, 3), int8(8, 3), int8(8, 2), bias, int8(1, 2), cell)


def declare(**parts):
    usual = {"api_version": spec.BackendVersion(1, 0), "layer_support": [], "create": print}
    return spec.BackendDeclaration(id="Acme", **usual | parts)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spec.Activation("relu"), "function takes a member of ActivationFunction"),
        (lambda: spec.Activation(spec.UnaryOperation.NEG), "a member of ActivationFunction"),
        (lambda: spec.Convolution2d(kernel=1, data_layout="NCHW"), "a member of DataLayout"),
        (lambda: spec.Cast(np.int32), "to takes a member of DataType"),
        (lambda: spec.Softmax(axis=1.0), "axis takes a whole number"),
        (lambda: lstm(spec.Quantization(1, 5)), "not a power of two and 0"),
        (lambda: lstm(spec.Quantization(0.3)), "not a power of two and 0"),
        (lambda: lstm(spec.Quantization([1, 2], 0, 1)), "only weights may have per-channel"),
        (lambda: spec.GraphBuilder().add(spec.Softmax), r"such as Softmax\(\)"),
        (lambda: spec.GraphBuilder().build([]), "a dict by name"),
    ],
)
def test_a_layer_or_tensor_that_contradicts_its_definition_cannot_be_made(make, message):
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
        (lambda: declare(api_version=spec.API_VERSION), "the host's and will change"),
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
