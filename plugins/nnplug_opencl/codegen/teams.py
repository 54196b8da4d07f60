"""Kernels in which a team of work items goes along each row together.

The body sees its `row`, and these macros:

- `EACH(j)` loops over the team member's share of the row's `LENGTH` elements.
- `POOL(type, variable, OPERATION)` gives every member the operation's result over the whole team.
- `TEAM_BARRIER` lets members read what others have written to global memory.
- `IS_LEADER` holds for one member.

On a CPU a team is one work item, whose `EACH` is a vectorised loop.
"""

from collections.abc import Mapping

from nnplug_opencl.codegen.kernel import Argument, Kernel, ceil_div, round_up
from nnplug_opencl.codegen.loops import share, vector_width
from nnplug_opencl.target import Target

_SHORT_ROW = 16
_FAIR_SHARE = 8
"""The elements for each member that make pooling their results a small part of the work."""

_ALONE = {"POOL(type, variable, OPERATION)": "", "TEAM_BARRIER": "", "IS_LEADER": "1"}

# Teams share a work group's barriers, so a team with no row must still reach each of them.
_TOGETHER = {
    "EACH(j)": "TURNS(j) if (j < end)",
    "POOL(type, variable, OPERATION)": """{
        local type *slots = (local type *)local_memory + get_local_id(0) / TEAM * TEAM;
        barrier(CLK_LOCAL_MEM_FENCE);
        slots[member] = variable;
        if (TEAM > DELEGATES) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (member < DELEGATES) {
                UNROLL for (int other = DELEGATES; other < TEAM; other += DELEGATES)
                    variable = OPERATION(variable, slots[member + other]);
                slots[member] = variable;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        variable = slots[0];
        UNROLL for (int other = 1; other < DELEGATES; other++)
            variable = OPERATION(variable, slots[other]);
    }""",
    "TEAM_BARRIER": "barrier(CLK_GLOBAL_MEM_FENCE)",
    "IS_LEADER": "(member == 0 && end)",
}


def for_each_row(
    target: Target,
    kind: str,
    shape: tuple[int, int],
    body: str,
    arguments: Mapping[str, Argument],
    defines: Mapping[str, int | str],
    *,
    steps: int = 1,
) -> Kernel:
    """Run the body on each row of `shape`. `steps` is about the work for one element."""
    rows, length = shape
    macros: dict[str, int | str] = {**defines, "LENGTH": length, "PLUS(a, b)": "((a) + (b))"}
    plain_loop = "for (int j = 0; j < LENGTH; j++)"
    if target.family == "cpu":
        each = share(target, rows, length * steps)
        macros |= _ALONE | {"EACH(j)": f"VECTORIZE({vector_width(target, length)}) {plain_loop}"}
        head = (
            f"NO_UNROLL for (int row = id0 * {each}; row < MIN((id0 + 1) * {each}, {rows}); row++)"
        )
        items, group = ceil_div(rows, each), 1
    elif length <= _SHORT_ROW:
        macros |= _ALONE | {"EACH(j)": plain_loop}
        head = f"const int row = id0;\nif (row < {rows})"
        group = target.group_size
        items = round_up(rows, group)
    else:
        team, group = choose_team(rows, length, target), target.group_size
        turns = ceil_div(length, team)
        # Unrolled, a member's loads are all in flight together.
        hint = "UNROLL " if turns <= _FAIR_SHARE else ""
        macros |= _TOGETHER | {
            "TEAM": team,
            "DELEGATES": team if team <= 16 else 8,
            "TURNS(j)": f"{hint}for (int turn = 0, j = member; turn < {turns}; turn++, j += TEAM)",
        }
        head = (
            f"const int team = group0 * {group // team} + get_local_id(0) / TEAM;\n"
            f"const int row = MIN(team, {rows - 1}), end = team < {rows} ? LENGTH : 0;\n"
            "const int member = get_local_id(0) % TEAM;"
        )
        items = ceil_div(rows, group // team) * group
    return Kernel(
        kind=kind,
        body=f"{head} {{\n{body}\n}}",
        arguments=arguments,
        defines=macros,
        global_size=(items,),
        local_size=(group,),
        local_bytes=8 * group if "TEAM" in macros else 0,
    )


def choose_team(rows: int, length: int, target: Target) -> int:
    """Return a power of two: the fewest members that have a fair share each and fill the device."""
    team = min(8, target.group_size)
    while team < min(length, target.group_size) and (
        length > team * _FAIR_SHARE or rows * team * 2 <= target.items_to_fill
    ):
        team *= 2
    return team
