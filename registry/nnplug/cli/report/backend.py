"""What a backend offers, as plain data, and as the tables that people read."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from nnplug.output.wording import printable
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import BackendFactories
from nnplug.plugins.registry import Entry
from nnplug_spec import (
    LEGACY_FACTORY_ID,
    BackendDeclaration,
    DataType,
    Fusion,
    Maybe,
    Supports,
)

Details: TypeAlias = dict[str, Any]

TABLES = ("support", "fusions", "options", "factories", "capabilities")
"""The keys that are known only once the plugin has been imported."""

# A factory's attributes, with the words for those that are true.
_ABILITIES = {
    "supports_map_unmap": "map and unmap",
    "supports_copy": "copy methods",
    "coherent": "coherent",
    "supports_sub_tensors": "sub-tensors",
    "supports_in_place_computation": "in place",
}
# The limits that a factory may state, in the order of `BackendFactories.limits`.
_LIMITS = {"capacity_bytes": "holds {:,} bytes", "largest_block_bytes": "blocks up to {:,} bytes"}


@attrs.frozen
class Section:
    """One table about a backend, or a sentence where it has no rows."""

    title: str
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]
    when_empty: str = "None."


def describe_entry(entry: Entry) -> Details:
    """What is known before any of the plugin's code runs, with None for the rest."""
    return {
        "id": entry.id,
        "api_version": entry.api_version and entry.api_version.dotted,
        "distribution": entry.provider,
        **dict.fromkeys(["status", "reason", "device", "description"]),
    }


def describe_declaration(declaration: BackendDeclaration) -> Details:
    """Describe what the declaration says, which needs no device."""
    factories = [getattr(factory, "id", factory) for factory in declaration.tensor_handle_factories]
    return {
        "description": declaration.description or None,
        "support": [_rule(rule) for rule in declaration.layer_support.rules],
        "fusions": [_fusion(fusion) for fusion in declaration.fusions],
        "options": [attrs.asdict(option) for option in declaration.options],
        "factories": [_factory(str(id), None) for id in factories or [LEGACY_FACTORY_ID]],
        "capabilities": attrs.asdict(declaration.capabilities),
    }


def describe_instance(backend: Backend) -> Details:
    """The answers of an open backend, which may narrow its declaration to suit the device."""
    registry = BackendFactories([backend])
    factories = [_factory(id, registry) for id in backend.preferences]
    return {
        "support": [_rule(rule) for rule in backend.rules],
        "fusions": [_fusion(fusion) for fusion in backend.fusions],
        "factories": factories or [_factory(LEGACY_FACTORY_ID, None)],
        "capabilities": attrs.asdict(backend.capabilities),
    }


def sections(details: Mapping[str, Any]) -> list[Section]:
    """Lay a description out as tables."""
    return [
        Section(
            "Layers",
            ("layer", "types", "conditions"),
            [
                (rule["layer"], _types(rule["dtypes"]), "; ".join(rule["conditions"]))
                for rule in sorted(details["support"], key=lambda rule: rule["layer"])
            ],
            "It declares no rules. Any layers that it takes, it chooses in code.",
        ),
        Section(
            "Fusions",
            ("name", "chain ([optional])"),
            [(fusion["name"], _chain(fusion["steps"])) for fusion in details["fusions"]],
        ),
        Section(
            "Options",
            ("name", "default", "meaning"),
            [(o["name"], _formatted(o["default"]), _meaning(o)) for o in details["options"]],
        ),
        Section(
            "Tensor handle factories, best first",
            ("id", "abilities"),
            [(factory["id"], _abilities(factory)) for factory in details["factories"]],
        ),
        Section(
            "Capabilities",
            ("name", "value"),
            [(name, _formatted(value)) for name, value in details["capabilities"].items()],
        ),
    ]


def markdown(title: str, introduction: str, tables: Iterable[Section]) -> str:
    """Return a page in GitHub's Markdown."""
    lines = [f"# {_escaped(title)}", "", _escaped(introduction)]
    for section in tables:
        lines += ["", f"## {section.title}", ""]
        if not section.rows:
            lines.append(section.when_empty)
            continue
        headers = [header.capitalize() for header in section.headers]
        for row in (headers, ["---"] * len(headers), *section.rows):
            lines.append(f"| {' | '.join(map(_escaped, row))} |")
    return "\n".join(lines) + "\n"


def _rule(rule: Supports) -> Details:
    return {
        "layer": rule.layer.__name__,
        "dtypes": [dtype.name for dtype in rule.dtypes],
        "conditions": list(rule.conditions),
        **attrs.asdict(rule.accepted),
    }


def _fusion(fusion: Fusion) -> Details:
    steps = [
        _rule(step.rule if isinstance(step, Maybe) else step)
        | {"optional": isinstance(step, Maybe)}
        for step in fusion.steps
    ]
    return {"name": fusion.name, "steps": steps}


def _factory(id: str, registry: BackendFactories | None) -> Details:
    """Without an instance, as for Legacy handles or with no device, only the id is known."""
    if registry is None or (factory := registry.get(id)) is None:
        unknown = ["has_allocator", *_ABILITIES, "import_flags", "export_flags", "alignment_bytes"]
        return {"id": id, **dict.fromkeys([*unknown, *_LIMITS])}
    limits = zip(_LIMITS, registry.limits(id), strict=True)
    return {
        "id": id,
        "has_allocator": factory.allocator is not None,
        **{name: bool(getattr(factory, name)) for name in _ABILITIES},
        "import_flags": [source.name for source in factory.import_flags],
        "export_flags": [source.name for source in factory.export_flags],
        "alignment_bytes": factory.alignment,
        **{name: None if size == math.inf else size for name, size in limits},
    }


def _abilities(factory: Details) -> str:
    if factory["alignment_bytes"] is None:
        return ""
    abilities = ["arena"] * factory["has_allocator"]
    abilities += [words for name, words in _ABILITIES.items() if factory[name]]
    for verb in ("import", "export"):
        if sources := factory[f"{verb}_flags"]:
            abilities.append(f"{verb}s {' and '.join(sources)}")
    abilities.append(f"{factory['alignment_bytes']}-byte alignment")
    for name, words in _LIMITS.items():
        if factory[name] is not None:
            abilities.append(words.format(factory[name]))
    return ", ".join(abilities)


def _types(names: list[str]) -> str:
    others = [dtype.name for dtype in DataType if dtype.name not in names]
    if len(others) < len(names) / 2:
        return f"all but {', '.join(others)}" if others else "all"
    return ", ".join(names)


def _chain(steps: list[Details]) -> str:
    return " > ".join(f"[{step['layer']}]" if step["optional"] else step["layer"] for step in steps)


def _meaning(option: Details) -> str:
    choices = ", ".join(map(_formatted, option["choices"]))
    return str(option["help"]) + (f" (one of {choices})" if choices else "")


def _formatted(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value) or '""'


def _escaped(text: str) -> str:
    """An underscore inside a word is not emphasis, so identifiers stay as they are."""
    return re.sub(r"[\\`*|<&\[]|\b_|_\b", r"\\\g<0>", printable(text))
