"""Kernels that visit every position of a shape, in the way that suits the family.

A GPU gives each position a work item. A CPU gives each work item runs along the last axis, in a
loop that the compiler vectorises. Statements see the position as `i0`, `i1` and so on.
"""

import math
from collections.abc import Mapping, Sequence

from attrs import frozen

from nnplug_opencl.codegen.indexing import names, unravel
from nnplug_opencl.codegen.kernel import Argument, Kernel, ceil_div, element_type, round_up
from nnplug_opencl.target import Target
from nnplug_spec import Shape

_STEPS_PER_ITEM = 16384
"""Below this many element steps, handing work to another core costs more than it saves."""

_MOST_TURNS = 4
"""The positions that one of a GPU's work items may assign."""


@frozen(kw_only=True)
class Fold:
    """Loops that gather terms into a variable `total` before a position's last statement."""

    c_type: str
    start: str
    loops: Sequence[str]
    """Nested loop heads, each ending in an open block. They must not use the last index."""
    step: str
    terms: int
    """About how many times `step` runs, to size the work items by."""


def loop(index: str, count: int) -> str:
    """Write one of a `Fold`'s loops."""
    return f"for (int {index} = 0; {index} < {count}; {index}++) {{ "


def vector_width(target: Target, length: int) -> int:
    """Return the lanes for a loop of this length: fewer, if that avoids a long scalar tail."""
    width = target.lanes
    while width > 1 and (width > length or length % width > length // 8):
        width //= 2
    return width


def share(target: Target, units: int, steps_per_unit: int) -> int:
    """Return how many units of work one of a CPU's work items should take, for equal shares."""
    cores = target.compute_units
    items = min(units * steps_per_unit // _STEPS_PER_ITEM, 4 * cores)
    if items > cores:
        items -= items % cores
    return ceil_div(units, max(items, 1))


def for_each(
    target: Target,
    kind: str,
    shape: Shape,
    statement: str,
    arguments: Mapping[str, Argument],
    *,
    fold: Fold | None = None,
    defines: Mapping[str, int | str] | None = None,
) -> Kernel:
    """Run the statement at each position. Positions must not depend on one another."""
    write = _on_cpu if target.family == "cpu" else _on_gpu
    lines, items, group = write(target, shape or (1,), statement, fold)
    return Kernel(
        kind=kind,
        body="\n".join(lines),
        arguments=arguments,
        defines=defines or {},
        global_size=(items,),
        local_size=(group,),
    )


def assign_each(
    target: Target,
    kind: str,
    shape: Shape,
    lines: Sequence[str],
    place: str,
    value: str,
    arguments: Mapping[str, Argument],
) -> Kernel:
    """At each position run the lines, then set `y[place]` to the value.

    Once a GPU is full, each work item takes several positions, and reads for all before it writes.
    One word in flight for each work item is too few to keep the memory busy.
    """
    size, group = math.prod(shape), target.group_size
    turns = min(ceil_div(size, target.items_to_fill), _MOST_TURNS)
    if target.family == "cpu" or turns == 1:
        statement = "\n".join([*lines, f"y[{place}] = {value};"])
        return for_each(target, kind, shape, statement, arguments)
    each_turn = [
        f"UNROLL for (int turn = 0; turn < {turns}; turn++) {{",
        f"const int flat = (group0 * {turns} + turn) * {group} + get_local_id(0);",
        *([f"if (flat >= {size}) continue;"] if size % (turns * group) else []),
        *_position("flat", shape),
    ]
    body = [
        f"{element_type(arguments['y'])} results[{turns}];",
        *[*each_turn, *lines, f"results[turn] = {value};", "}"],
        *[*each_turn, f"y[{place}] = results[turn];", "}"],
    ]
    return Kernel(
        kind=kind,
        body="\n".join(body),
        arguments=arguments,
        global_size=(ceil_div(size, turns * group) * group,),
        local_size=(group,),
    )


def _position(flat: str, shape: Shape) -> list[str]:
    indices = zip(names(len(shape)), unravel(flat, shape), strict=True)
    return [f"const int {name} = {index};" for name, index in indices]


def _on_gpu(
    target: Target, shape: Shape, statement: str, fold: Fold | None
) -> tuple[list[str], int, int]:
    size, group = math.prod(shape), target.group_size
    lines = [f"if (id0 >= {size}) return;", *_position("id0", shape)]
    if fold:
        # Unrolled, the loads of a short fold are all in flight together.
        hint = "UNROLL " if fold.terms <= 64 else ""
        lines += [f"{fold.c_type} total = {fold.start};", *(hint + head for head in fold.loops)]
        lines += [fold.step]
        lines += ["}" * len(fold.loops)]
    return [*lines, statement], round_up(size, group), group


def _on_cpu(
    target: Target, shape: Shape, statement: str, fold: Fold | None
) -> tuple[list[str], int, int]:
    *outer, length = shape
    last = f"i{len(outer)}"
    run = min(length, 256 if fold else 4096)
    runs = ceil_div(length, run)
    units = math.prod(outer) * runs
    each = share(target, units, run * (fold.terms if fold else 1))

    def along_run(inner: str) -> str:
        return (
            f"VECTORIZE({vector_width(target, run)}) for (int lane = 0; lane < count; lane++) {{\n"
            f"const int {last} = first + lane;\n{inner}\n}}"
        )

    lines = [
        f"const int end = MIN((id0 + 1) * {each}, {units});",
        f"NO_UNROLL for (int unit = id0 * {each}; unit < end; unit++) {{",
        *_position(f"unit / {runs}", tuple(outer)),
        f"const int first = unit % {runs} * {run};",
        f"const int count = {f'MIN({run}, {length} - first)' if length % run else run};",
    ]
    if fold:
        lines += [
            f"{fold.c_type} totals[{run}];",
            "#define total totals[lane]",
            along_run(f"total = {fold.start};"),
            *(f"NO_UNROLL {head}" for head in fold.loops),
            along_run(fold.step),
            "}" * len(fold.loops),
        ]
    return [*lines, along_run(statement), "}"], ceil_div(units, each), 1
