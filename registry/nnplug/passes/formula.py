"""Reading the arithmetic that leads to a tensor, for the passes that recognise layers."""

import math
from collections.abc import Iterator
from typing import Final

from attrs import frozen

from nnplug.passes.rewriting import Sweep
from nnplug_spec import (
    BinaryOperation,
    DataType,
    ElementwiseBinary,
    Layer,
    Reduce,
    ReduceOperation,
    Tensor,
)

ADD: Final = ElementwiseBinary(BinaryOperation.ADD)
SUB: Final = ElementwiseBinary(BinaryOperation.SUB)
MUL: Final = ElementwiseBinary(BinaryOperation.MUL)
DIV: Final = ElementwiseBinary(BinaryOperation.DIV)
POWER: Final = ElementwiseBinary(BinaryOperation.POWER)

# Enough for any formula here, and it keeps a long chain of products from taking quadratic time.
_MAX_PRODUCT_STEPS: Final = 12


@frozen
class Formula:
    """Reads the arithmetic that leads to tensors of one float type."""

    sweep: Sweep
    dtype: DataType

    def operands(self, tensor: Tensor, layer: Layer) -> tuple[Tensor, ...]:
        """The inputs of the node that writes the tensor, if it has this very layer."""
        found = self.sweep.producer(tensor, type(layer))
        fits = found and found[1] == layer and found[0].inputs[0].dtype is self.dtype
        return found[0].inputs if found and fits else ()

    def near(self, value: float | None, wanted: float) -> bool:
        """Whether a constant is `wanted`, to within the type's precision."""
        tolerance = {DataType.FLOAT16: 2e-3, DataType.BFLOAT16: 1e-2, DataType.FLOAT64: 1e-12}
        return value is not None and math.isclose(
            value, wanted, rel_tol=tolerance.get(self.dtype, 2e-6)
        )

    def plus(self, tensor: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Read the tensor as another plus a number."""
        return with_number(self.operands(tensor, ADD))

    def scaling(self, tensor: Tensor) -> tuple[Tensor, float] | None:
        """Read the tensor as another of its shape, times a positive number."""
        options = list(with_number(self.operands(tensor, MUL)))
        if (operands := self.operands(tensor, DIV)) and (divisor := as_number(operands[1])):
            options.append((operands[0], 1 / divisor))
        fitting = (pair for pair in options if pair[0].info == tensor.info)
        return next((pair for pair in fitting if 0 < pair[1] < math.inf), None)

    def product(self, *tensors: Tensor, leaf: Tensor | None = None) -> tuple[float, list[Tensor]]:
        """Flatten the product of the tensors, without looking inside `leaf`."""
        number, factors, pending = 1.0, [], list(tensors)
        for _ in range(_MAX_PRODUCT_STEPS):
            if not pending:
                break
            tensor = pending.pop()
            if (value := as_number(tensor)) is not None:
                number *= value
            elif tensor is leaf:
                factors.append(tensor)
            elif operands := self.operands(tensor, MUL):
                pending += operands
            elif (operands := self.operands(tensor, DIV)) and (value := as_number(operands[1])):
                number /= value
                pending.append(operands[0])
            elif (operands := self.operands(tensor, POWER)) and as_number(operands[1]) in (2, 3):
                pending += [operands[0]] * (2 if as_number(operands[1]) == 2 else 3)
            else:
                factors.append(tensor)
        return number, factors + pending

    def is_multiple(self, tensor: Tensor, number: float, x: Tensor, power: int = 1) -> bool:
        """Whether the tensor is `number * x ** power`."""
        found, factors = self.product(tensor, leaf=x)
        return factors == [x] * power and self.near(found, number)

    def mean_of(self, tensor: Tensor) -> Tensor | None:
        """The tensor of which this is the mean along the last axis."""
        last = Reduce(ReduceOperation.MEAN, [tensor.info.rank - 1], keep_dims=True)
        return next(iter(self.operands(tensor, last)), None)


def as_number(tensor: Tensor) -> float | None:
    """Return the value of a constant that has one element."""
    return (
        float(tensor.value.item()) if tensor.value is not None and tensor.value.size == 1 else None
    )


def with_number(operands: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, float]]:
    """Read two operands as a tensor and a number, in either order."""
    for tensor, other in zip(operands, reversed(operands), strict=True):
        if (number := as_number(other)) is not None:
            yield tensor, number
