"""The plan as one web page that needs no network.

Names from the model reach the page only as JSON, which the script sets as text. The page's policy
lets nothing load or run but that script and the style sheet.
"""

import base64
import hashlib
import html
import json
import string
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, TypeAlias

import attrs

from nnplug.cli.report import summary
from nnplug.cli.report.lanes import assign_lanes
from nnplug.output.wording import printable
from nnplug.plan import Plan
from nnplug.plan.blueprint import Blueprint, PlannedLayer
from nnplug.plan.steps import Execute
from nnplug_spec import Tensor
from nnplug_spec.constraints import show

Row: TypeAlias = dict[str, Any]

_MAX_FIELD = 120


def render_page(plan: Plan, title: str, assumptions: Sequence[str] = ()) -> str:
    """Return the HTML."""
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    data = _escaped(
        {"title": title, "assumptions": list(assumptions), **page_data(plan._blueprint)}
    )
    return string.Template(template).substitute(
        title=html.escape(printable(title)),
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
        style=style,
        script=script,
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
    )


def page_data(plan: Blueprint) -> dict[str, Any]:
    """Return what the script draws. Rows refer to each other by position."""
    rows = _Rows(plan)
    return {
        "backends": [attrs.asdict(share) for share in summary.shares(plan)],
        "copied_bytes": plan.copied_bytes,
        "converted_bytes": plan.converted_bytes,
        "arena_bytes": plan.memory.arena_bytes,
        "lower_bound_bytes": plan.memory.lower_bound_bytes,
        "unpooled_bytes": plan.memory.unpooled_bytes,
        "steps": len(plan.steps) + 1,
        "rows": rows.rows,
        "arenas": [
            {
                "factory": arena.factory,
                "bytes": arena.size,
                "lower_bound_bytes": arena.lower_bound,
                "blocks": [
                    {
                        "tensor": slot.tensor.name,
                        "backend": slot.backend,
                        "row": rows.writers.get(slot.tensor),
                        "offset": arena.offsets[slot],
                        "bytes": block.size,
                        "first": block.start,
                        "last": block.end,
                    }
                    for slot, block in arena.blocks.items()
                ],
            }
            for arena in plan.memory.arenas
        ],
    }


class _Rows:
    """The layers in running order. An input, an output or a crossing stands next to its layer."""

    def __init__(self, plan: Blueprint) -> None:
        self.rows: list[Row] = []
        self.writers: dict[Tensor, int] = {}
        self._plan = plan
        self._arrivals: dict[tuple[Tensor, str], int] = {}
        self._crossings = {(c.tensor, c.target): c for c in summary.crossings(plan)}
        self._steps = {s.node: i for i, s in enumerate(plan.steps) if isinstance(s, Execute)}
        self._step = 0
        self._groups: dict[object, int] = {}
        outputs: dict[Tensor, list[str]] = {}
        for end in plan.outputs:
            outputs.setdefault(end.tensor, []).append(end.name)
        for layer in plan.layers:
            self._add_layer(layer)
            for tensor in layer.node.outputs:
                for name in outputs.pop(tensor, ()):
                    self._add("output", name, [tensor], [self.writers[tensor]])
        for end in plan.inputs:
            self._writer(end.tensor)
        for tensor, names in outputs.items():
            sources = [] if tensor.is_constant else [self._writer(tensor)]
            for name in names:
                self._add("output", name, [tensor], sources)
        lanes = assign_lanes([row["sources"] for row in self.rows])
        for row, lane in zip(self.rows, lanes, strict=True):
            row["lane"] = lane

    def _add(
        self, kind: str, name: str, outputs: Sequence[Tensor], sources: list[int], **more: Any
    ) -> int:
        tensors = [self._tensor(tensor, more.get("backend")) for tensor in outputs]
        row = {"kind": kind, "name": name, "outputs": tensors, "sources": sources}
        self.rows.append(row | {"step": self._step} | more)
        return len(self.rows) - 1

    def _add_layer(self, layer: PlannedLayer) -> None:
        node = layer.node
        self._step = self._steps.get(layer.runs_as, self._step)
        read = dict.fromkeys(tensor for tensor in node.inputs if not tensor.is_constant)
        sources = [self._arrival(tensor, layer.backend) for tensor in read]
        row = self._add(
            "layer",
            layer.name,
            node.outputs,
            sources,
            type=layer.type,
            backend=layer.backend,
            declined=list(layer.declined.items()),
            note=layer.note,
            role=summary.role(layer),
            group=self._groups.setdefault(layer.runs_as, len(self._groups)),
            origin=None if node.origin == layer.name else node.origin,
            fields=list(_fields(layer)),
            inputs=[self._tensor(tensor, layer.backend) for tensor in node.inputs],
        )
        self.writers |= dict.fromkeys(node.outputs, row)

    def _writer(self, tensor: Tensor) -> int:
        if tensor not in self.writers:
            self.writers[tensor] = self._add("input", tensor.name, [tensor], [])
        return self.writers[tensor]

    def _arrival(self, tensor: Tensor, backend: str) -> int:
        """The row from which a backend's layers read a tensor."""
        writer, key = self._writer(tensor), (tensor, backend)
        if (crossing := self._crossings.get(key)) and key not in self._arrivals:
            self._arrivals[key] = self._add(
                "copy" if crossing.is_copy else "shared",
                tensor.name,
                [tensor],
                [writer],
                backend=backend,
                source=crossing.source,
                source_factory=self._plan.routes[tensor].home.factory,
                strategy=crossing.strategy.value,
            )
        return self._arrivals.get(key, writer)

    def _tensor(self, tensor: Tensor, backend: str | None) -> dict[str, Any]:
        is_routed = tensor in self._plan.routes
        return {
            "name": tensor.name,
            "type": summary.spelt(tensor),
            "bytes": None if tensor.info.is_dynamic else tensor.info.nbytes,
            "constant": tensor.is_constant,
            "factory": self._plan.slot(tensor, backend or "").factory if is_routed else None,
        }


def _fields(layer: PlannedLayer) -> Iterator[tuple[str, str]]:
    for name, value in attrs.asdict(layer.node.layer, recurse=False).items():
        text = show(value)
        yield name, text if len(text) <= _MAX_FIELD else f"{text[:_MAX_FIELD]}..."


def _escaped(value: Any) -> Any:
    """Escape control characters, which could hide or reorder the text around a name."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return printable(value) if isinstance(value, str) else value


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
