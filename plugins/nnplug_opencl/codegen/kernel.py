"""One kernel launch as data."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import resources
from typing import Any, TypeAlias

from attrs import evolve, field, frozen

from nnplug_opencl.codegen.scalars import c_type
from nnplug_opencl.target import Target
from nnplug_spec import Array, Tensor


@frozen(eq=False)
class Packed:
    """Constant data in a kernel's own order. `make` runs once for a layer, when it is loaded."""

    c_type: str
    make: Callable[[], Array]
    size: int = 0
    """Its bytes. Give them if packing can make it larger than the tensor that it comes from."""

    layout: Hashable = None
    """For weights: all that decides the data besides their values. A network's plans share it."""
    weights: Tensor | None = None
    """The constant that it is made from, which `packed_from` fills in."""


@frozen
class Scratch:
    """`size` bytes of the layer's working memory, from `offset`. Its kernels all see the same."""

    c_type: str
    size: int
    offset: int = 0


@frozen
class Part:
    """A tensor from its element number `start` on. Kernels that differ only in that are equal."""

    tensor: Tensor
    start: int

    @property
    def c_type(self) -> str:
        """The type of the elements."""
        return c_type(self.tensor.dtype)


Argument: TypeAlias = Tensor | Part | Packed | Scratch
"""`Packed` data is aligned for any vector. Of the others, assume element alignment only."""


def element_type(argument: Argument) -> str:
    """Return the C type of an argument's elements."""
    return c_type(argument.dtype) if isinstance(argument, Tensor) else argument.c_type


@frozen(kw_only=True, eq=False)
class Kernel:
    """The statements of a kernel, with what they work on and how they are launched.

    The body sees each argument as a global pointer to its first element, each define as a macro,
    the functions of `prelude.cl`, and its global ids as `id0`, `id1` and `id2`. Its own macros end
    with it, since many kernels share one program.
    """

    kind: str
    """A word for build logs and profilers. Never a name from the model."""

    body: str
    arguments: Mapping[str, Argument]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    defines: Mapping[str, int | str] = field(factory=dict)

    functions: str = ""
    """Definitions for file scope, written once for each program. They cannot see `defines`."""

    local_bytes: int = 0
    """On a GPU, the size of `local_memory`, an array of float4. The work group's id is `group0`."""

    is_long: bool = False
    """Whether each work group has so much to do that the cost of a launch is nothing beside it."""

    streamed: tuple[str, ...] = ()
    """The constants that it reads whole, from their start. A GPU's chain asks for them early."""

    def replacing(self, replacements: Mapping[Any, Argument]) -> "Kernel":
        """Return the same launch on other arguments."""
        arguments = {name: replacements.get(old, old) for name, old in self.arguments.items()}
        return evolve(self, arguments=arguments)


@functools.cache
def read_source(package: str | None, name: str) -> str:
    """Return a `.cl` file of a package."""
    return resources.files(str(package)).joinpath(name).read_text(encoding="utf-8")


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    """Return the first multiple that is not below `value`."""
    return ceil_div(value, multiple) * multiple


def scratch_bytes(kernels: Sequence[Kernel]) -> int:
    """Return the working memory that a layer's kernels reach into."""
    arguments = [argument for kernel in kernels for argument in kernel.arguments.values()]
    return max((a.offset + a.size for a in arguments if isinstance(a, Scratch)), default=0)


def fit_device(kernels: Sequence[Kernel], target: Target) -> bool:
    """Whether the device has room for these kernels' work groups, packed data and scratch."""
    packed = [a.size for k in kernels for a in k.arguments.values() if isinstance(a, Packed)]
    return target.fits_buffer(max([scratch_bytes(kernels), *packed])) and all(
        math.prod(kernel.local_size) <= target.max_work_group_size
        and kernel.local_bytes <= target.local_memory_bytes
        for kernel in kernels
    )


def packed_from(
    kernels: Sequence[Kernel], weights: Tensor, reading: Hashable, only: str | None = None
) -> list[Kernel]:
    """Say that the kernels' packed weights, or `only` those, are this constant read this way."""
    packed = {
        argument: evolve(argument, layout=(reading, argument.layout), weights=weights)
        for kernel in kernels
        for name, argument in kernel.arguments.items()
        if isinstance(argument, Packed) and argument.layout is not None and only in (None, name)
    }
    return [kernel.replacing(packed) for kernel in kernels]


def through_scratch(kernels: Sequence[Kernel], tensor: Tensor) -> list[Kernel]:
    """Give a tensor that only these kernels know a place of its own in their scratch."""
    start = round_up(scratch_bytes(kernels), 64)
    place = Scratch(c_type(tensor.dtype), tensor.info.nbytes, start)
    return [kernel.replacing({tensor: place}) for kernel in kernels]
