"""Kernels written out as OpenCL C, and joined into programs."""

import hashlib
import re
from collections.abc import Sequence
from typing import Final

from attrs import frozen

from nnplug_opencl.codegen.kernel import Kernel, Packed, ceil_div, element_type, read_source
from nnplug_opencl.target import Target

STEP_HEADER: Final = 5
"""The words of a `Step` of `run_steps.cl` before its addresses."""

STEP_GROUP: Final = 128
"""The work items in a group of a GPU's chain, and so of each of its steps."""

_NAME = "@NAME@"
_IDS = [f"const int id{axis}" for axis in range(3)]


@frozen
class KernelSource:
    """A kernel's text. Equal kernels have equal names."""

    name: str
    text: str
    functions: str
    pointer_types: tuple[str, ...]
    local_bytes: int = 0
    step: str | None = None
    """The same as a function for `launching/chain.cl` to call, if it suits that."""
    streamed: tuple[int, ...] = ()
    """The positions of `Kernel.streamed` among the arguments."""


def render(kernel: Kernel, target: Target) -> KernelSource:
    """Write the kernel out: as an entry point, or as a function if launches are batched."""
    types, pointers = [], []
    for name, argument in kernel.arguments.items():
        element = element_type(argument)
        is_packed = isinstance(argument, Packed)
        types.append(f"global {'const ' * is_packed}{element} *")
        pointers.append(f"{types[-1]}{'restrict ' * is_packed}{name}")
    if target.is_batched:
        # PoCL compiles for the newest processor that its LLVM knows, which may be older than ours.
        features = ",".join(sorted(target.x86_features))
        head = (
            f'static __attribute__((noinline, target("{features}"), min_vector_width(512)))\n'
            f"void {_NAME}({', '.join(pointers + _IDS)}) {{\n"
        )
    else:
        head = _entry_point(kernel, types, pointers)

    text = _scoped(kernel, head)
    name = f"{kernel.kind}_{hashlib.sha256((kernel.functions + text).encode()).hexdigest()[:16]}"
    step = None
    if target.is_chained and kernel.local_size == (STEP_GROUP,) and not kernel.is_long:
        step = _scoped(kernel, _step_head(pointers)).replace(_NAME, name)
    text = text.replace(_NAME, name)
    streamed = tuple(n for n, known in enumerate(kernel.arguments) if known in kernel.streamed)
    return KernelSource(
        name, text, kernel.functions, tuple(types), kernel.local_bytes, step, streamed
    )


def program_text(sources: Sequence[KernelSource]) -> str:
    """Join kernels into one program."""
    functions = dict.fromkeys(source.functions for source in sources)
    kernels = [source.text for source in sources]
    return "\n".join([read_source(__package__, "prelude.cl"), *functions, *kernels])


def batch_text(sources: Sequence[KernelSource]) -> str:
    """Join functions into a program whose kernel `run_steps` knows each by its position."""
    calls = ""
    for number, source in enumerate(sources):
        pointers = "".join(
            f"({kind})addresses[{i}], " for i, kind in enumerate(source.pointer_types)
        )
        calls += f"\ncase {number}: {source.name}({pointers}id0, id1, id2); break;"
    walker = "\n".join(read_source(__package__, name) for name in ("crew.cl", "run_steps.cl"))
    return f"{program_text(sources)}\n#define CALLS {_macro(calls)}\n{walker}"


def _scoped(kernel: Kernel, head: str) -> str:
    """Write the function out, between the definitions of its macros and their ends."""
    text = "".join(f"#define {name} {_macro(value)}\n" for name, value in kernel.defines.items())
    text += f"{head}{kernel.body}\n}}\n"
    macros = dict.fromkeys(re.findall(r"^\s*#\s*define (\w+)", text, re.MULTILINE))
    return text + "".join(f"#undef {name}\n" for name in macros)


def _step_head(pointers: Sequence[str]) -> str:
    parameters = ", ".join([*pointers, "local float4 *local_memory", "const uint group0"])
    return (
        f"static __attribute__((noinline)) void {_NAME}({parameters}) {{\n"
        f"const int id0 = group0 * {STEP_GROUP} + get_local_id(0), id1 = 0, id2 = 0;\n"
    )


def _entry_point(kernel: Kernel, types: Sequence[str], pointers: Sequence[str]) -> str:
    """Take a buffer for each argument, and a byte offset unless it is packed.

    Offsets, unlike sub-buffers, may have any alignment.
    """
    parameters, setup = [], ""
    for (name, argument), kind, pointer in zip(
        kernel.arguments.items(), types, pointers, strict=True
    ):
        parameters.append(f"global char *{name}_buffer")
        start = f"{name}_buffer"
        if not isinstance(argument, Packed):
            parameters.append(f"ulong {name}_offset")
            start += f" + {name}_offset"
        setup += f"{pointer} = ({kind})({start});\n"
    setup += "".join(f"{name} = get_global_id({axis});\n" for axis, name in enumerate(_IDS))
    setup += "const uint group0 = get_group_id(0);\n"
    if kernel.local_bytes:
        setup += f"LOCAL_MEMORY({ceil_div(kernel.local_bytes, 16)});\n"
    group = (*kernel.local_size, 1, 1)[:3]
    return (
        f"kernel __attribute__((reqd_work_group_size{group}))\n"
        f"void {_NAME}({', '.join(parameters)}) {{\n{setup}"
    )


def _macro(value: int | str) -> str:
    if isinstance(value, str):
        return value.replace("\n", " \\\n")
    return f"({value})" if value < 0 else str(int(value))
