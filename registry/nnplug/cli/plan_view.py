"""A plan, as tables for a terminal."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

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


class PlanView:
    """Each method gives one section, or None where there is nothing to say.

    Model converters make very long layer names, so names are shortened unless `wide`.
    """

    def __init__(self, plan: Plan, *, wide: bool = False) -> None:
        self._plan = plan._blueprint
        self._describe = plan.to_dict
        self._wide = wide
        self._colours = {id: _COLOURS[i % len(_COLOURS)] for i, id in enumerate(plan.backends)}

    def layers(self) -> Table:
        """The placement, in running order."""
        rows = table("type", "backend", "", "output", "layer", elastic=("layer",))
        for layer in self._plan.layers:
            first, *others = layer.node.outputs
            rows.add_row(
                printable(layer.type),
                self._backend(layer.backend),
                Text(summary.role(layer), style="dim"),
                summary.spelt(first) + (f" +{len(others)}" if others else ""),
                self._name(layer.name),
            )
        return rows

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

    def notes(self) -> Padding | None:
        """What the planner remarked on, such as a fusion that it refused."""
        notes = [f"{layer.name}: {layer.note}" for layer in self._plan.layers if layer.note]
        return Padding.indent("\n".join(map(self._prose, notes)), 2) if notes else None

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
        rows = table(
            "output of",
            "from",
            "to",
            "strategy",
            "size",
            "",
            numeric=("size",),
            elastic=("output of",),
        )
        for crossing in summary.crossings(self._plan):
            info = crossing.tensor.info
            rows.add_row(
                self._name(crossing.writer),
                self._backend(crossing.source),
                self._backend(crossing.target),
                crossing.strategy.value,
                "varies" if info.is_dynamic else size(info.nbytes),
                Text(*_MEANINGS[crossing.strategy]),
            )
        return rows if rows.row_count else None

    def ends(self) -> Table:
        """The Deferred slots, and what a run may do with the caller's buffers."""
        rows = table("", "name", "type", "buffer", elastic=("name", "buffer"))
        for direction, ends in (("in", self._plan.inputs), ("out", self._plan.outputs)):
            for end in ends:
                handling = f"imported by {' or '.join(end.importers)}"
                if not end.importers:
                    handling = f"not imported: {end.obstacle}"
                if end.slot and end.importers != (end.slot.factory,):
                    handling += f"; fallback {end.slot.factory}"
                type = summary.spelt(end.tensor)
                rows.add_row(direction, printable(end.name), type, self._prose(handling))
        return rows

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
        arenas = {arena.factory: arena for arena in self._plan.memory.arenas}
        for factory, count in summary.factories(self._plan):
            sizes = []
            if arena := arenas.get(factory):
                ratio = f"{arena.size / arena.lower_bound:.2f}" if arena.lower_bound else ""
                sizes = [size(arena.size), size(arena.lower_bound), ratio]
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
        return rows

    def sections(self, *, slots: bool) -> Iterator[tuple[str, RenderableType]]:
        """The long tables first, so that the totals are what stays on the screen."""
        candidates: dict[str, RenderableType | None] = {
            "Placement": self.layers(),
            "Slots": self.slots() if slots else None,
            "Reasons": self.reasons(),
            "Notes": self.notes(),
            "Edges between backends": self.crossings(),
            "Inputs and outputs (Deferred slots)": self.ends(),
            "Backends": self.shares(),
            "Memory": self.memory(),
            "Each run": self.totals(),
        }
        yield from ((title, rows) for title, rows in candidates.items() if rows is not None)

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
