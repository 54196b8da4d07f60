"""The layer that stands for any operator outside the contract."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import field, frozen

from nnplug_spec.layers.base import Infos, Layer
from nnplug_spec.tensors import TensorInfo


@frozen(kw_only=True, eq=False)
class StandIn(Layer):
    """An operator known by name only, which any backend may claim.

    In the domain `ai.onnx` it means what ONNX says at opset `version`. The host gives each such
    operator in one form, whichever opset or format it came from, and the manual lists those forms.
    A TFLite custom operator has the domain `tflite.custom`, with its options as the bytes
    `attributes["options"]`. Attributes are numbers, strings, bytes, arrays and tuples of those.
    The node has only the inputs that are present: `omitted` lists the positions of absent ones
    that come before a present one.
    """

    input_names = None
    requantizes = False

    domain: str
    name: str
    version: int = 1
    attributes: Mapping[str, Any] = field(factory=dict)
    omitted: tuple[int, ...] = ()
    outputs: Sequence[TensorInfo]

    # What `Layer` would pass on compares no field, and so would call any two equal.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def infer(self, *inputs: TensorInfo) -> Infos:
        return tuple(self.outputs)
