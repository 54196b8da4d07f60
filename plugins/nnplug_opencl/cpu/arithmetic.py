"""The multiply-add that a convolution's inner loop is made of.

Each form takes a 32-bit word of the left matrix, which holds one or several elements along the
depth, and adds its products to a vector of sums.
"""

import numpy as np
from attrs import frozen

from nnplug_opencl.problems import Convolution
from nnplug_opencl.target import Target
from nnplug_spec import DataType


@frozen(kw_only=True)
class Arithmetic:
    """One form of the multiply-add."""

    word: str
    element: str
    weight_dtype: type[np.generic]
    as_element: str = "((stored) - X_ZERO)"
    instruction: str = "sum += left * right"

    input_shift: int | None = None
    """What `as_element` adds to a stored element, if it leaves the zero point in."""

    @property
    def per_word(self) -> int:
        """The elements in one word."""
        return 4 // np.dtype(self.weight_dtype).itemsize

    @property
    def defines(self) -> dict[str, int | str]:
        """The form as macros."""
        return {
            "WORD": self.word,
            "ELEMENT": self.element,
            "PER_WORD": self.per_word,
            "AS_ELEMENT(stored)": self.as_element,
            "MULTIPLY_ADD(sum, left, right)": self.instruction,
        }


FLOATS = Arithmetic(word="float", element="float", weight_dtype=np.float32, as_element="(stored)")

_INTEGERS = Arithmetic(word="int", element="int", weight_dtype=np.int32)

_WRAPPING = Arithmetic(word="uint", element="uint", weight_dtype=np.int32)
"""Sums of plain integers may overflow, which C defines only for unsigned types."""

_PAIRS = """{
    VECTOR products;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(left), "v"(right));
    sum += products;
}"""

_VNNI = '__asm__("{} %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right))'


def choose_arithmetic(problem: Convolution, target: Target) -> Arithmetic:
    """Return the form with the most elements to a word that is exact for this problem."""
    x, features = problem.x, target.x86_features
    if problem.is_float:
        return FLOATS
    if x.info.quantization is None:
        return _WRAPPING
    has_pairs = "avx512bw" in features if target.lanes == 16 else "avx2" in features
    if not has_pairs:
        return _INTEGERS
    if x.dtype is DataType.QSYMM_S16 and x.info.quantization.zero_point:
        return _INTEGERS
    has_vnni = {"avx512vnni", "avx512vl"} <= features
    if has_vnni and x.dtype.numpy.itemsize == 1 and _weights_fit_bytes(problem):
        # The instruction takes unsigned bytes on the left.
        shift = 128 if x.dtype is DataType.QASYMM_S8 else 0
        return Arithmetic(
            word="int",
            element="uchar",
            weight_dtype=np.int8,
            as_element=f"((stored) + {shift})",
            instruction=_VNNI.format("vpdpbusd"),
            input_shift=shift,
        )
    instruction = _VNNI.format("vpdpwssd") if has_vnni else _PAIRS
    return Arithmetic(word="int", element="short", weight_dtype=np.int16, instruction=instruction)


def _weights_fit_bytes(problem: Convolution) -> bool:
    weights = problem.centred_weights() if problem.weight_zero_points.any() else problem.weights
    return bool(weights.min() >= -128 and weights.max() <= 127)
