"""Exporting the body of one of Dynamo's graphs, with the lengths that Dynamo has left open."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen
from torch.export import Dim
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from nnplug.errors import ModelError
from nnplug.limits import Limits
from nnplug.pytorch.fast_path import unfuse
from nnplug.pytorch.splitting import Split, example
from nnplug.readers.exported import Conversion, convert, exporting, operator_calls

Arguments = Sequence[Any]


@frozen(eq=False)
class Export:
    """A body in ONNX's operators. A position is an index into the arguments of Dynamo's graph."""

    conversion: Conversion | None
    """None if the epilogue does everything."""
    inputs: Mapping[str, int]
    """The position of each of the network's inputs."""
    parameters: Mapping[str, int]
    """The position of each parameter and buffer."""
    scalars: Mapping[int, float]
    """The numbers that have become constants, by position."""
    _shapes_fit: Callable[[Arguments], bool] | None

    def fits(self, arguments: Arguments) -> bool:
        """Whether all that the export assumed of its example holds for these arguments too."""
        return not (self.scalars and self.changed_scalars(arguments)) and (
            self._shapes_fit is None or self._shapes_fit(arguments)
        )

    def changed_scalars(self, arguments: Arguments) -> set[int]:
        """Return the positions of the numbers that differ from the constants."""
        return {at for at, value in self.scalars.items() if arguments[at].item() != value}


def export(split: Split, arguments: Arguments, varying: Collection[int], limits: Limits) -> Export:
    """Export for these arguments. `varying` has the positions of numbers that must stay inputs."""
    placeholders = split.body.graph.find_nodes(op="placeholder", sort=False)
    scalars = {
        at: arguments[at].item()
        for at, node in enumerate(placeholders)
        if _is_wrapped_number(node) and at not in varying
    }
    module, kept = _without_redundant_arguments(split.body, placeholders, scalars)
    unfuse(module.graph)
    module.recompile()
    examples = [arguments[at] for at in kept]
    with exporting(), torch.no_grad():
        program = torch.export.export(
            module,
            tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in examples),
            dynamic_shapes=tuple(_open_lengths(example(placeholders[at])) for at in kept),
            strict=False,
        )
    program.example_inputs = None  # They would keep the parameters alive.
    if split.replays:
        _require_steady_shapes(program)
    if (conversion := convert(program, limits)) is None:
        return Export(None, {}, {}, {}, None)
    _require_results(conversion, split.dtypes)

    traced = _user_inputs(conversion.program)
    taken = {spec.name for spec in conversion.graph.inputs}
    inputs: dict[str, int] = {}
    parameters: dict[str, int] = {}
    for node, at in zip(traced, kept, strict=True):
        if node.name in taken:
            is_parameter = _is_parameter(placeholders[at], arguments[at])
            (parameters if is_parameter else inputs)[node.name] = at
    return Export(conversion, inputs, parameters, scalars, _shape_guard(traced, kept))


def _is_wrapped_number(node: Node) -> bool:
    """Dynamo passes a Python float that may vary as a tensor, and at once takes it out again."""
    return bool(node.users) and all(user.target == "item" for user in node.users)


def _is_parameter(node: Node, value: object) -> bool:
    is_buffer = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    is_held = isinstance(value, torch.nn.Parameter) or is_buffer
    return bool(is_held) and not _open_lengths(example(node))


def _is_open(number: object) -> bool:
    return isinstance(number, torch.SymInt) and not number.node.expr.is_number


def _open_lengths(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return {axis: Dim.AUTO for axis, n in enumerate(value.shape) if _is_open(n)} or None
    return Dim.AUTO if _is_open(value) else None


def _without_redundant_arguments(
    body: GraphModule, placeholders: Sequence[Node], scalars: Mapping[int, float]
) -> tuple[GraphModule, list[int]]:
    """Return the body with fewer arguments, and the positions of those that are left.

    Dynamo passes each open length as an argument too. Read from its tensor instead, it is something
    that the host can follow through the graph, and pad.
    """
    axes = {
        length.node.expr: (node, axis)
        for node in reversed(placeholders)
        if isinstance(example(node), torch.Tensor) and node.users
        for axis, length in enumerate(example(node).shape)
        if _is_open(length)
    }
    graph, kept = Graph(), []
    copies: dict[Node, Any] = {}
    lengths = {}
    for at, node in enumerate(placeholders):
        if at in scalars:
            copies |= dict.fromkeys(node.users, scalars[at])
        elif node.users and _is_open(example(node)) and example(node).node.expr in axes:
            lengths[node] = axes[example(node).node.expr]
        elif node.users:
            copies[node] = graph.placeholder(node.name)
            kept.append(at)
    for node, (tensor, axis) in lengths.items():
        copies[node] = graph.call_method("size", (copies[tensor], axis))
    for node in body.graph.nodes:
        if node.op != "placeholder" and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return GraphModule(body, graph).eval(), kept


def _user_inputs(program: torch.export.ExportedProgram) -> list[Node]:
    nodes = program.graph.find_nodes(op="placeholder", sort=False)
    specs = program.graph_signature.input_specs
    return [n for n, spec in zip(nodes, specs, strict=True) if spec.kind.name == "USER_INPUT"]


def _shape_guard(traced: Sequence[Node], kept: Sequence[int]) -> Callable[[Arguments], bool] | None:
    """Return a test of what the export assumed of the lengths, which may be more than Dynamo did.

    A length that it has fixed outright is in the test too, as a number.
    """
    numbers: list[tuple[int, int | None, Any]] = []
    for node, at in zip(traced, kept, strict=True):
        value = node.meta["val"]
        lengths = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        numbers += [(at, axis, n) for axis, n in lengths if isinstance(n, torch.SymInt)]
    if not numbers:
        return None
    symbols = [n for _, _, n in numbers]
    with exporting():
        source = symbols[0].node.shape_env.produce_guards_expression(symbols, ignore_static=False)
    code = compile(source or "True", "<guards>", "eval")
    places = [(f"t{index}", at, axis) for index, (at, axis, _) in enumerate(numbers)]

    def fit(arguments: Arguments) -> bool:
        values = {
            name: arguments[at] if axis is None else arguments[at].shape[axis]
            for name, at, axis in places
        }
        return bool(eval(code, SYMPY_INTERP, {"L": values}))

    return fit


def _require_steady_shapes(program: torch.export.ExportedProgram) -> None:
    """The epilogue sees each tensor as the body left it, so its shape must never have changed."""
    for node in operator_calls(program):
        is_detach = node.target is torch.ops.aten.detach_.default
        if torch.Tag.inplace_view in node.target.tags and not is_detach:
            raise ModelError(f"it returns views, and {node.target} reshapes a tensor in place.")


def _require_results(conversion: Conversion, dtypes: Sequence[torch.dtype]) -> None:
    given = [str(spec.dtype.numpy) for spec in conversion.graph.outputs]
    wanted = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    if given != wanted:
        raise ModelError(f"its export gives {', '.join(given)}, not {', '.join(wanted)}.")
