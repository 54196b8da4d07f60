"""What a TFLite tensor is during translation. Most are simply a `Tensor`."""

from typing import TypeAlias

from attrs import frozen

from nnplug.graphs.blocks import PackedMatrix
from nnplug_spec import Tensor


@frozen
class Complex:
    """A tensor of complex numbers, which the graph holds as two real ones."""

    real: Tensor
    imaginary: Tensor


@frozen
class Resource:
    """The handle of a resource variable."""

    container: str
    name: str


Value: TypeAlias = Tensor | Complex | Resource | PackedMatrix
