"""Building kernels: many to a program, each only once, through the host's cache."""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import cast

import pyopencl as cl

from nnplug_opencl.codegen.kernel import read_source
from nnplug_opencl.codegen.program import KernelSource, batch_text, program_text
from nnplug_opencl.devices import is_pocl_cpu
from nnplug_opencl.target import Target
from nnplug_spec import Error, ICompileCache

# pyopencl's own Program adds a second cache, and its Kernel generates Python code for each kernel.
from pyopencl._cl import _Program as Program  # isort: skip

_WHOLE_NETWORK = 24
"""The launches from which a program for PoCL is cached as an executable, and not as an object.

To give out an executable PoCL compiles everything a second time, but to link an object it loads its
whole library, of 90 MB. A network that is loaded again and again should pay the first price. The
graphs of a few layers that tests build by the thousand should pay the second, once for the process.
"""


class KernelBuildError(Error):
    """The driver refused a program. `log` is the compiler's, and `source` what it was given."""

    def __init__(self, device: str, log: str, source: str) -> None:
        super().__init__(
            f"OpenCL could not build its kernels for {device}. Try the option kernels=portable, or "
            f"another backend. The compiler said:\n{log}"
        )
        self.log = log
        self.source = source


class Programs:
    """The kernels that one backend has built. A program costs far more than a kernel in it."""

    def __init__(self, context: cl.Context, target: Target, cache: ICompileCache) -> None:
        self._context = context
        self._device = context.devices[0]
        self._cache = cache
        self._is_pocl = is_pocl_cpu(self._device)
        self._skips_header = target.is_batched
        self._options = "-cl-std=CL1.2 -w"
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options += " -cl-fp32-correctly-rounded-divide-sqrt"
        self._by_kernel: dict[str, Program] = {}
        self._batches: dict[tuple[str, ...], Program] = {}
        self._lone: dict[str, Program] = {}
        self._lock = threading.Lock()

    def build(self, sources: Iterable[KernelSource]) -> None:
        """Build, as one program, those of the kernels that are new."""
        with self._lock:
            new = {source.name: source for source in sources if source.name not in self._by_kernel}
            if new:
                program = self._program(program_text(list(new.values())))
                self._by_kernel.update(dict.fromkeys(new, program))

    def kernel(self, name: str) -> cl.Kernel:
        """Return a kernel object for one caller alone, since it holds its arguments."""
        return cl.Kernel(self._by_kernel[name], name)

    def batch_kernel(self, sources: Sequence[KernelSource], launches: int) -> cl.Kernel:
        """Return a kernel object that calls these functions as a table of so many rows directs."""
        names = tuple(source.name for source in sources)
        with self._lock:
            if names not in self._batches:
                self._batches[names] = self._program(
                    batch_text(sources), launches >= _WHOLE_NETWORK
                )
            return cl.Kernel(self._batches[names], "run_steps")

    def lone_kernel(self, source: str, name: str) -> cl.Kernel:
        """Return a kernel object from a whole program's text."""
        with self._lock:
            if source not in self._lone:
                self._lone[source] = self._cached(source, self._options)
            return cl.Kernel(self._lone[source], name)

    def _program(self, source: str, is_large: bool = False) -> Program:
        if self._skips_header:
            declarations = read_source("nnplug_opencl.codegen", "pocl_builtins.cl")
            try:
                return self._cached(
                    declarations + source, f"{self._options} -D_OPENCL_H_", is_large
                )
            except (cl.Error, KernelBuildError):
                self._skips_header = False  # This PoCL arranges its headers in some other way.
        try:
            return self._cached(source, self._options, is_large)
        except cl.Error as error:
            raise KernelBuildError(self._device.name.strip(), str(error), source) from None

    def _cached(self, source: str, options: str, is_large: bool = False) -> Program:
        context, devices = self._context, [self._device]
        fresh: list[Program] = []
        as_object = self._is_pocl and not is_large
        # PoCL's own cache tells an object from an executable only by their options.
        options += "" if as_object else " -DEXECUTABLE"

        def compile_source() -> bytes:
            program = Program(context, source)
            try:
                if as_object:
                    program.compile(options.encode(), devices, [])
                else:
                    program._build(options.encode(), devices)
                    fresh.append(program)
            except cl.Error as error:
                log = str(program.get_build_info(self._device, cl.program_build_info.LOG))
                raise KernelBuildError(
                    self._device.name.strip(), log or str(error), source
                ) from None
            return cast("list[bytes]", program.get_info(cl.program_info.BINARIES))[0]

        binary = self._cache.get_or_build(f"{options}\n{source}", compile_source)
        return fresh[0] if fresh else _from_binary(context, binary, None if as_object else options)


@functools.lru_cache(maxsize=16)
def _from_binary(context: cl.Context, binary: bytes, options: str | None) -> Program:
    """Build an executable's binary with its options, or link an object's, which has none.

    Recent ones are kept, since PoCL never gives back all the memory of a program that it has made.
    """
    devices = context.devices[:1]
    program = Program(context, devices, [binary])
    if options is None:
        return Program.link(context, [program], b"", devices)
    program._build(options.encode(), devices)
    return program
