"""A plan, as tables for a terminal."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from nnplug.cli.repeats import Repeat, fold_repeats
from nnplug.cli.report import summary
from nnplug.cli.terminal import Name, table
from nnplug.output.wording import counted, printable, shortened, size
from nnplug.plan import Plan
from nnplug.plan.blueprint import PlannedLayer
from nnplug_spec import EdgeStrategy

_COLOURS = ("blue", "yellow", "green", "magenta", "cyan")
_BAR_WIDTH = 20
_NAME_WIDTH = 44
_MEANINGS = {
    EdgeStrategy.COPY_TO_TARGET: ("copied", "red"),
    EdgeStrategy.EXPORT_TO_TARGET: ("shared", "green"),
    EdgeStrategy.DIRECT_COMPATIBILITY: ("shared", "green"),
}

_Row = tuple[Hashable, str, Sequence[RenderableType]]
"""What rows share if they repeat each other, then this one's name and its cells."""


class PlanView:
    """Each method gives one section, or None where there is nothing to say.

    Model converters make very long layer names, so names are shortened unless `wide`. Blocks of
    rows that repeat are shown once, unless `unfold`.
    """

    def __init__(self, plan: Plan, *, wide: bool = False, unfold: bool = False) -> None:
        self._plan = plan._blueprint
        self._describe = plan.to_dict
        self._wide = wide
        self._unfold = unfold
        self._colours = {id: _COLOURS[i % len(_COLOURS)] for i, id in enumerate(plan.backends)}

    def layers(self) -> Table:
        """The placement, in running order."""
        rows: list[_Row] = []
        for layer in self._plan.layers:
            first, *others = layer.node.outputs
            role, output = summary.role(layer), summary.spelt(first)
            output += f" +{len(others)}" if others else ""
            key = layer.type, layer.backend, role, output, *(t.shape for t in layer.node.inputs)
            where = self._backend(layer.backend), Text(role, style="dim")
            cells = printable(layer.type), *where, output, self._name(layer.name)
            rows.append((key, layer.name, cells))
        return self._fill(table("type", "backend", "", "output", "layer", elastic=("layer",)), rows)

    def outline(self) -> Table:
        """The placement with each layer's refusals beside it, which suits a small model."""
        rows = table("layer", "backend", "")
        for layer in self._plan.layers:
            refusals = [f"{id} declined: {reason}" for id, reason in layer.declined.items()]
            remark = Text(self._prose("; ".join(refusals)), style="dim")
            rows.add_row(printable(layer.type), self._backend(layer.backend), remark)
        return rows

    def reasons(self) -> Table | None:
        """Why layers are not on a better backend, with each reason given once."""
        rows = table("declined by", "layers", "reason")
        for (backend, reason), layers in summary.refusals(self._plan).items():
            rows.add_row(self._backend(backend), self._which(layers), self._prose(reason))
        return rows if rows.row_count else None

    def notes(self) -> Table | None:
        """What the planner remarked on, such as a fusion that it refused."""
        rows: list[_Row] = [
            (_unnumbered(layer.note), layer.name, [self._prose(f"{layer.name}: {layer.note}")])
            for layer in self._plan.layers
            if layer.note
        ]
        return self._fill(table("layer and note"), rows) if rows else None

    def lengths(self, survey: Mapping[str, str | None]) -> Table | None:
        """What this plan pads, and what becomes of each open length that varies."""
        rows = table()
        for name, capacity in self._plan.capacities.items():
            rows.add_row(printable(name), f"padded to {capacity:,} in this plan")
        if self._plan.exact_reason:
            rows.add_row("this plan", self._prose(f"exact: {self._plan.exact_reason}"))
        for reason in dict.fromkeys(survey.values()):
            names = ", ".join(name for name in survey if survey[name] == reason)
            if reason is None:
                rows.add_row("padded if it varies", self._prose(names))
            else:
                rows.add_row("planned exactly", self._prose(f"{names}, because {reason}"))
        return rows if rows.row_count else None

    def shares(self) -> Table:
        """How much each backend has."""
        numbers = "layers", "workloads", "partitions", "arithmetic"
        rows, shares = table("backend", *numbers, "", numeric=numbers), summary.shares(self._plan)
        total = max(sum(share.operations for share in shares), 1)
        for share in shares:
            fraction = share.operations / total
            rows.add_row(
                self._backend(share.id),
                *(f"{number:,}" for number in (share.layers, share.workloads, share.partitions)),
                f"{fraction:.1%}",
                Text("#" * round(fraction * _BAR_WIDTH), style=self._colours[share.id]),
            )
        return rows

    def crossings(self) -> Table | None:
        """The edges between backends."""
        empty = table(
            "output of",
            "from",
            "to",
            "strategy",
            "size",
            "",
            numeric=("size",),
            elastic=("output of",),
        )
        rows: list[_Row] = []
        for crossing in summary.crossings(self._plan):
            info = crossing.tensor.info
            cells = (
                self._name(crossing.writer),
                self._backend(crossing.source),
                self._backend(crossing.target),
                crossing.strategy.value,
                "varies" if info.is_dynamic else size(info.nbytes),
                Text(*_MEANINGS[crossing.strategy]),
            )
            key = crossing.source, crossing.target, crossing.strategy, info.shape
            rows.append((key, crossing.writer, cells))
        return self._fill(empty, rows, column=0) if rows else None

    def ends(self) -> Table:
        """The Deferred slots, and what a run may do with the caller's buffers."""
        rows: list[_Row] = []
        for direction, ends in (("in", self._plan.inputs), ("out", self._plan.outputs)):
            for end in ends:
                handling = f"imported by {' or '.join(end.importers)}"
                if not end.importers:
                    handling = f"not imported: {end.obstacle}"
                if end.slot and end.importers != (end.slot.factory,):
                    handling += f"; fallback {end.slot.factory}"
                type = summary.spelt(end.tensor)
                cells = direction, printable(end.name), type, self._prose(handling)
                rows.append(((direction, type, _unnumbered(handling)), end.name, cells))
        return self._fill(table("", "name", "type", "buffer", elastic=("name", "buffer")), rows)

    def slots(self) -> Table:
        """Every slot's factory."""
        rows = table("tensor", "backend", "factory", "size", "", numeric=("size",))
        for slot in self._describe()["slots"]:
            fallback, link = slot["fallback_factory"], slot["shares"]
            rows.add_row(
                self._name(slot["tensor"]),
                self._backend(slot["backend"]),
                printable(slot["factory"] + (f", else {fallback}" if fallback else "")),
                "varies" if slot["bytes"] is None else size(slot["bytes"]),
                self._prose(f"{link['kind']} of {link['tensor']}") if link else "",
            )
        return rows

    def memory(self) -> Table:
        """Each factory's slots, and its arena against the least that any packing needs."""
        numbers = "slots", "arena", "lower bound", "ratio"
        rows = table("factory", *numbers, numeric=numbers)
        for factory, count in summary.factories(self._plan):
            sizes = []
            if arenas := [a for a in self._plan.memory.arenas if a.factory == factory]:
                total, least = sum(a.size for a in arenas), sum(a.lower_bound for a in arenas)
                sizes = [size(total), size(least), f"{total / least:.2f}" if least else ""]
            rows.add_row(printable(factory), f"{count:,}", *sizes or ["none"])
        return rows

    def totals(self) -> Table:
        """The bytes that one run moves and holds."""
        plan, memory, rows = self._plan, self._plan.memory, table()
        rows.add_row("copied", f"{size(plan.copied_bytes)} between backends")
        rows.add_row("converted", f"{size(plan.converted_bytes)} by added transposes and casts")
        bound = size(memory.lower_bound_bytes)
        rows.add_row("arenas", f"{size(memory.arena_bytes)}, against a lower bound of {bound}")
        if memory.unpooled:
            slots = counted(len(memory.unpooled), "slot")
            rows.add_row("unpooled", f"{size(memory.unpooled_bytes)} in {slots}")
        for budget in (budget for budget in plan.budgets if budget.total < math.inf):
            share = f"{budget.needed:,} of the {budget.total:,} bytes of {budget.factory}"
            rows.add_row("capacity", printable(f"{share}, weights included"))
        return rows

    def sections(
        self, survey: Mapping[str, str | None], *, slots: bool
    ) -> Iterator[tuple[str, RenderableType]]:
        """The long tables first, so that the totals are what stays on the screen."""
        candidates: dict[str, RenderableType | None] = {
            "Placement": self.layers(),
            "Slots": self.slots() if slots else None,
            "Reasons": self.reasons(),
            "Notes": self.notes(),
            "Edges between backends": self.crossings(),
            "Inputs and outputs (Deferred slots)": self.ends(),
            "Lengths": self.lengths(survey),
            "Backends": self.shares(),
            "Memory": self.memory(),
            "Each run": self.totals(),
        }
        yield from ((title, rows) for title, rows in candidates.items() if rows is not None)

    def _fill(self, empty: Table, rows: Sequence[_Row], column: int = -1) -> Table:
        """Add the rows, with a remark in this column for each run that is folded."""
        for row in range(len(rows)) if self._unfold else fold_repeats([key for key, *_ in rows]):
            if isinstance(row, Repeat):
                block = "the row above" if row.length == 1 else f"the {row.length} rows above"
                remark = (
                    f"... {block}, {counted(row.times, 'more time')}, up to {rows[row.last][1]}"
                )
                cells: list[RenderableType] = [""] * len(rows[0][2])
                cells[column] = Text(self._prose(remark), style="bold")
                empty.add_row(*cells)
            else:
                empty.add_row(*rows[row][2])
        return empty

    def _backend(self, backend_id: str) -> Text:
        return Text(backend_id, style=self._colours.get(backend_id, ""))

    def _name(self, name: str) -> RenderableType:
        return printable(name) if self._wide else Name(name, _NAME_WIDTH)

    def _prose(self, sentence: str) -> str:
        words = printable(sentence).split(" ")
        return " ".join(word if self._wide else shortened(word, _NAME_WIDTH) for word in words)

    def _which(self, layers: list[PlannedLayer]) -> str:
        """Name one layer, or count several by type."""
        if len(layers) == 1:
            return self._prose(f"{layers[0].name} ({layers[0].type})")
        types = Counter(layer.type for layer in layers)
        return printable(", ".join(f"{count} {type}" for type, count in types.most_common()))


def _unnumbered(text: str) -> str:
    """Repeated blocks differ in the numbers within their names."""
    return re.sub(r"\d+", "", text)
