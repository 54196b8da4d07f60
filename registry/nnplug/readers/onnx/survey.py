"""How each operator is read, and the one error that lists those that cannot be."""

import enum
from collections.abc import Mapping
from typing import Final, TypeAlias

from onnx import defs

from nnplug.errors import ModelError
from nnplug.graphs.stand_ins import STANDARD, gaps
from nnplug.readers.onnx.limits import NEWEST_OPSET, OLDEST_OPSET
from nnplug.readers.onnx.operator import TRANSLATORS
from nnplug.readers.onnx.schemas import find_schema
from nnplug.readers.onnx.structure import OnnxFunction, OnnxGraph, OnnxNode, domain_name
from nnplug.readers.onnx.tensors import DATA_TYPES

Functions: TypeAlias = Mapping[tuple[str, str, str], OnnxFunction]
"""A model's own functions, by domain, name and overload."""


_RUNTIME_ADDITIONS: Final = ("LayerNormalization", "SimplifiedLayerNormalization")
"""ONNX Runtime's optimizer writes these in the standard domain, at opsets that lack them."""


class Reading(enum.Enum):
    """The ways to read a node, in order of preference."""

    TRANSLATOR = enum.auto()
    LOCAL_FUNCTION = enum.auto()
    FUNCTION_BODY = enum.auto()
    PLUGIN = enum.auto()


def choose_reading(node: OnnxNode, opset: int, functions: Functions) -> Reading:
    """Say how to read a node whose domain is imported at this version."""
    schema = find_schema(node.domain, node.type, opset)
    is_local = (node.domain, node.type, node.overload) in functions
    if (node.domain, node.type) in TRANSLATORS:
        is_extension = node.domain != STANDARD or (not schema and node.type in _RUNTIME_ADDITIONS)
        if is_extension and not is_local:
            return Reading.TRANSLATOR
        # A translator knows the versions that were current at some time between these opsets.
        oldest = find_schema(STANDARD, node.type, OLDEST_OPSET)
        if schema and (oldest.version if oldest else 0) <= schema.version <= NEWEST_OPSET:
            return Reading.TRANSLATOR
    if is_local:
        return Reading.LOCAL_FUNCTION
    return Reading.FUNCTION_BODY if schema and schema.has_body else Reading.PLUGIN


def survey(graph: OnnxGraph, opsets: Mapping[str, int], functions: Functions) -> None:
    """Refuse a model with operators that neither the reader nor any plugin could take.

    One in a branch of an `If` is only listed with the others, since that branch may never be taken.
    """
    problems: dict[str, str] = {}
    claimable: dict[str, str] = {}
    is_refused = False
    pending, seen = [(graph, opsets, False)], set()
    while pending:
        body, versions, in_branch = pending.pop()
        for node in body.nodes:
            opset = versions.get(node.domain, 1)
            reading = choose_reading(node, opset, functions)
            pending += [(g, versions, in_branch or node.type == "If") for g in node.subgraphs]
            if reading is Reading.LOCAL_FUNCTION:
                function = functions[node.domain, node.type, node.overload]
                if (function, in_branch) not in seen:
                    seen.add((function, in_branch))
                    pending.append((function.body, {**opsets, **function.opsets}, in_branch))
            elif reading is Reading.PLUGIN:
                problem = obstacle(body, node, opset)
                is_refused |= bool(problem) and not in_branch
                line = f'{node.operator}, as in the node "{node.name}": '
                found = problems if problem else claimable
                found.setdefault(node.operator, line + (problem or "a plugin must claim it"))
    if is_refused:
        lines = "".join(f"\n  {line}" for _, line in sorted((claimable | problems).items()))
        raise ModelError(f"the model has operators that nnplug cannot read:{lines}")


def obstacle(graph: OnnxGraph, node: OnnxNode, opset: int) -> str | None:
    """Say why a node cannot become a stand-in."""
    if node.domain == STANDARD:
        if opset < OLDEST_OPSET:
            return (
                f"opset {opset} is older than {OLDEST_OPSET}; onnx.version_converter can raise it"
            )
        if find_schema(STANDARD, node.type, opset) is None:
            return f"opset {opset} has no such operator"
    if node.subgraphs:
        return "it has a subgraph, so no plugin can claim it"
    if gaps([name or None for name in node.outputs]):
        return "it leaves out an output before its last, so no plugin can claim it"
    for name, attribute in node.attributes.items():
        if attribute.value is None and not attribute.refers:
            return f'no plugin can be given an attribute such as its "{name}"'
    for name in filter(None, node.outputs):
        stated = graph.types.get(name)
        if stated and (stated.kind != "tensor" or stated.element_type not in DATA_TYPES):
            return "its output is not a tensor of a supported type"
        if stated is None or stated.shape is None:
            return "a plugin could claim it if the file stated its outputs' types and shapes"
    return None if any(node.outputs) else "it has no output"


def supported_operators() -> Mapping[str, str]:
    """Say how each operator is read: as "layers", by its "function body" or as a "stand-in"."""
    ways = {}
    for definition in defs.get_all_schemas():
        key = domain_name(definition.domain), definition.name
        schema = find_schema(*key, definition.since_version)
        if schema and schema.has_body:
            ways[key] = "function body"
    for key, translator in TRANSLATORS.items():
        ways[key] = "stand-in" if translator.stand_in else "layers"
    return {
        name if domain == STANDARD else f"{domain}.{name}": way
        for (domain, name), way in sorted(ways.items())
    }
