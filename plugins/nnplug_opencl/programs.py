"""Building kernels: many to a program, and each program only once, through the host's cache."""

import logging
import threading
from collections.abc import Iterable, Sequence

import pyopencl as cl

from nnplug_opencl.codegen.kernel import read_source
from nnplug_opencl.codegen.program import KernelSource, batch_text, program_text
from nnplug_opencl.compiler import (
    KernelBuildError,
    Program,
    binary_of,
    from_binary,
    from_source,
    kernel_of,
)
from nnplug_opencl.target import Target
from nnplug_spec import ICompileCache

_MOST_BINARIES = 4
"""The binaries that are kept for one program, each from a different build of the driver."""

_log = logging.getLogger(__name__)


class Programs:
    """The kernels that one backend has built. A program costs far more than a kernel in it."""

    def __init__(self, context: cl.Context, target: Target, cache: ICompileCache) -> None:
        self._context = context
        self._cache = cache
        self._skips_header = target.is_batched
        self._options = "-cl-std=CL1.2 -w" + " -DPORTABLE" * target.is_portable
        if context.devices[0].single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options += " -cl-fp32-correctly-rounded-divide-sqrt"
        else:
            self._options += " -DINEXACT_DIVISION"
        self._by_kernel: dict[str, Program] = {}
        self._built: set[tuple[str, ...]] = set()
        self._batches: dict[tuple[str, ...], Program] = {}
        self._standalone: dict[tuple[str, str], Program] = {}
        self._lock = threading.Lock()

    def build(self, sources: Iterable[KernelSource]) -> None:
        """Build the kernels as one program.

        Those that an earlier program has are not left out. Its key would then depend on the order
        in which plans are made, and a bundle would not have it.
        """
        named = {source.name: source for source in sources}
        with self._lock:
            if named and (names := tuple(named)) not in self._built:
                program = self._program(program_text(list(named.values())))
                self._by_kernel.update(dict.fromkeys(names, program))
                self._built.add(names)

    def kernel(self, name: str) -> cl.Kernel:
        """Return a kernel object for one caller alone, since it holds its arguments."""
        return kernel_of(self._by_kernel[name], name)

    def batch_kernel(self, sources: Sequence[KernelSource]) -> cl.Kernel:
        """Return a kernel object that calls these functions as a table directs."""
        names = tuple(source.name for source in sources)
        with self._lock:
            if names not in self._batches:
                self._batches[names] = self._program(batch_text(sources))
            return kernel_of(self._batches[names], "run_steps")

    def standalone_kernel(self, source: str, name: str, options: str = "") -> cl.Kernel:
        """Return a kernel object from a whole program's text, built with these further options."""
        # With no lock, several are built at once. At worst, two threads build the same one.
        if (key := (source, options)) not in self._standalone:
            self._standalone[key] = self._program(source, options)
        return kernel_of(self._standalone[key], name)

    def _program(self, source: str, further_options: str = "") -> Program:
        """Load the first cached binary that the driver accepts, or else build and cache one.

        A driver can change and keep its version. The cache has no way to delete an entry, so the
        replacement for a binary that is rejected goes under the next number.
        """
        built: list[Program] = []
        options = self._options + further_options

        def build() -> bytes:
            built.append(self._compile(source, options))
            return binary_of(built[0])

        for number in range(_MOST_BINARIES):
            binary = self._cache.get_or_build((options, source, number), build)
            program = built[0] if built else from_binary(self._context, binary, options)
            if program is not None:
                return program
            _log.info("the driver rejects cached binary %d of a program", number)
        return self._compile(source, options)

    def _compile(self, source: str, options: str) -> Program:
        context = self._context
        if not self._skips_header:
            return from_source(context, source, options)
        declarations = read_source("nnplug_opencl.codegen", "pocl_builtins.cl")
        try:
            return from_source(context, declarations + source, f"{options} -D_OPENCL_H_")
        except KernelBuildError as error:
            log = error.log
        # Leaving PoCL's header out relies on the name of its include guard, which may change.
        program = from_source(context, source, options)
        self._skips_header = False
        _log.warning("this PoCL builds only with its whole header, which is slower:\n%s", log)
        return program
