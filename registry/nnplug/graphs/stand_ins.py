"""The one form in which each of ONNX's operators reaches a backend as a `StandIn`.

Plugins rely on these forms, whichever format and opset a model has, so they never change.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from nnplug.graphs.symbolic import is_static
from nnplug_spec import Layer, StandIn, Tensor, TensorInfo

STANDARD: Final = "ai.onnx"
OPSET: Final = 21

_WINDOW: Final = dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"))

ATTRIBUTES: Final[Mapping[str, Mapping[str, Any]]] = {
    **{name: {} for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh")},
    **{name: {} for name in ("Det", "Expm1", "Log1p", "NonZero")},
    **{name: {} for name in ("Expand", "Range", "Slice", "Squeeze", "Tile", "Unsqueeze")},
    "BitCast": {"to": None},
    "BitShift": {"direction": None},
    "Compress": {"axis": None},
    "CumProd": {"exclusive": 0, "reverse": 0},
    "CumSum": {"exclusive": 0, "reverse": 0},
    "DFT": {"inverse": 0, "onesided": 0},
    "DeformConv": {"group": 1, "offset_group": 1, **_WINDOW},
    "GatherElements": {"axis": 0},
    "GatherND": {"batch_dims": 0},
    "GridSample": {"mode": "linear", "padding_mode": "zeros", "align_corners": 0},
    "NonMaxSuppression": {"center_point_box": 0},
    "RandomNormalLike": {"dtype": None, "mean": 0.0, "scale": 1.0, "seed": None},
    "RandomUniformLike": {"dtype": None, "low": 0.0, "high": 1.0, "seed": None},
    "Reshape": {"allowzero": 0},
    "RoiAlign": {
        "coordinate_transformation_mode": "half_pixel",
        "mode": "avg",
        "output_height": 1,
        "output_width": 1,
        "sampling_ratio": 0,
        "spatial_scale": 1.0,
    },
    "ScatterElements": {"axis": 0, "reduction": "none"},
    "ScatterND": {"reduction": "none"},
    "Shape": {"start": 0},
    "Split": {"axis": 0, "num_outputs": None},
    "TopK": {"axis": -1, "largest": 1, "sorted": 1},
    "Unique": {"axis": None, "sorted": 1},
}
"""Each operator's attributes, with ONNX's default or None where it has none."""

_LATER_OPERATORS: Final = {"BitCast": 26, "CumProd": 26, "Expm1": 29, "Log1p": 29}
_SIGNED_SHIFTS: Final = 28
_MEAN_SCATTERS: Final = 29

_RANDOM: Final = {
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def standard(
    name: str,
    inputs: Sequence[TensorInfo | None],
    outputs: Sequence[TensorInfo],
    attributes: Mapping[str, Any],
) -> StandIn:
    """Describe an operator of `ATTRIBUTES`. An input that is left out is None."""
    settled = {key: attributes.get(key, default) for key, default in ATTRIBUTES[name].items()}
    settled = {key: value for key, value in settled.items() if value is not None}
    if settled.get("axis", 0) < 0 and inputs[0] is not None:
        settled["axis"] += inputs[0].rank
    version = _LATER_OPERATORS.get(name, OPSET)
    if name == "BitShift" and outputs[0].dtype.numpy.kind == "i":
        version = _SIGNED_SHIFTS
    if settled.get("reduction") == "mean":
        version = _MEAN_SCATTERS
    return StandIn(
        domain=STANDARD,
        name=name,
        version=version,
        attributes=settled,
        omitted=gaps(inputs),
        outputs=tuple(outputs),
    )


def gaps(inputs: Sequence[object]) -> tuple[int, ...]:
    """Return the positions of the absent inputs that come before a present one."""
    last = max((index for index, given in enumerate(inputs) if given is not None), default=0)
    return tuple(index for index in range(last) if inputs[index] is None)


def is_foldable(layer: Layer, inputs: Sequence[Tensor]) -> bool:
    """Whether a layer gives the same results in every run."""
    is_constant = all(tensor.is_constant for tensor in inputs)
    return is_constant and not is_random(layer) and is_static(layer)


def is_random(layer: Layer) -> bool:
    """Whether a layer draws random numbers."""
    return isinstance(layer, StandIn) and layer.domain == STANDARD and layer.name in _RANDOM
