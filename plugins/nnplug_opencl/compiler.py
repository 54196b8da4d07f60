"""Calls to the driver's compiler. This is the only module that uses pyopencl's private names.

The public `pyopencl.Program.build` raises a warning for any build log, which NVIDIA's and Intel's
compilers write even when all is well, and a library cannot silence that for one thread. The
class that it wraps raises none.
"""

import functools
import linecache
from typing import cast

import pyopencl as cl
from pyopencl._cl import _Program as Program

from nnplug_opencl import pocl
from nnplug_spec import Error

__all__ = ["KernelBuildError", "Program", "binary_of", "from_binary", "from_source", "kernel_of"]

_POCL_HEADER_BYTES = 4 << 20
_POCL_BYTES_PER_CHARACTER = 16
"""Generous bounds on what PoCL writes: the preprocessed source, bitcode, objects and libraries."""


class KernelBuildError(Error):
    """The driver refused a program. `log` is the compiler's, and `source` what it was given."""

    def __init__(self, device: str, log: str, source: str) -> None:
        super().__init__(
            f"OpenCL could not build its kernels for {device}. Try the option kernels=portable, or "
            f"another backend. The compiler said:\n{log}"
        )
        self.log = log
        self.source = source


def from_source(context: cl.Context, source: str, options: str) -> Program:
    """Build a program for the context's device."""
    device = context.devices[0]
    if pocl.is_pocl_cpu(device):
        pocl.require_room(_POCL_HEADER_BYTES + _POCL_BYTES_PER_CHARACTER * len(source))
    program = Program(context, source)
    try:
        program._build(options.encode(), [device])
    except cl.Error as error:
        log = str(program.get_build_info(device, cl.program_build_info.LOG)).strip()
        raise KernelBuildError(device.name.strip(), log or str(error), source) from None
    return program


def kernel_of(program: Program, name: str) -> cl.Kernel:
    """Return a new kernel object."""
    kernel = cl.Kernel(program, name)
    # pyopencl writes a caller for each object, and would leave its source in linecache for good.
    for file in list(linecache.cache):
        if file.startswith("<generated: 'pyopencl") and name in file:
            linecache.cache.pop(file, None)
    return kernel


def binary_of(program: Program) -> bytes:
    """Return the executable that `from_binary` takes."""
    return cast("list[bytes]", program.get_info(cl.program_info.BINARIES))[0]


@functools.lru_cache(maxsize=16)
def from_binary(context: cl.Context, binary: bytes, options: str) -> Program | None:
    """Load an executable, or return None if the driver rejects it.

    Recent ones are kept, since PoCL never gives back all the memory of a program that it has made.
    """
    device = context.devices[0]
    if pocl.is_pocl_cpu(device):
        pocl.require_room(2 * len(binary))
    try:
        program = Program(context, [device], [binary])
        program._build(options.encode(), [device])
    except cl.Error:
        return None
    return program
