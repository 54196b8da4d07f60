"""The walk over a graph that turns its nodes into layers. It works like tracing a program."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve, frozen

from nnplug.errors import ModelError
from nnplug.graphs.file_arrays import FileArray
from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.precision import NARROW_FLOATS, RoundingTracker
from nnplug.graphs.probe import ProbeNeededError
from nnplug.graphs.stand_ins import gaps
from nnplug.limits import require_within
from nnplug.readers.onnx import quantized
from nnplug.readers.onnx.draft import Draft
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import (
    TRANSLATORS,
    Operator,
    UnsupportedConstant,
    Value,
    as_tensors,
    filled,
)
from nnplug.readers.onnx.schemas import Schema, find_schema
from nnplug.readers.onnx.structure import Attribute, OnnxFunction, OnnxGraph, OnnxNode
from nnplug.readers.onnx.survey import Functions, Reading, choose_reading, obstacle
from nnplug.readers.onnx.tensors import data_type
from nnplug_spec import DYNAMIC, Array, LayerValidationError, StandIn, Tensor, TensorInfo


@frozen(eq=False)
class Scope:
    """Where a node is: what its names stand for, and which function it was reached through."""

    values: collections.ChainMap[str, Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Attribute]
    """Those of the function's caller, to which the nodes' own may refer."""

    prefix: str = ""
    """Tells apart the nodes of each call of a local function."""

    origin: str | None = None
    """Inside one of ONNX's function bodies, the model's node that it stands for."""

    tracker: RoundingTracker | None = None
    """Inside such a body, that node's tracker, because the whole body is one operator."""

    depth: int = 0


class _Values(dict[str, Value]):
    """What the names of one graph stand for. Its constants become tensors as they are asked for."""

    def __init__(self, constants: Mapping[str, Array | FileArray], builder: FoldingBuilder) -> None:
        self._constants = constants
        self._builder = builder

    def __missing__(self, name: str) -> Value:
        source = self._constants[name]
        if isinstance(source, FileArray):
            # Not kept here, so that weights which are transposed are never all in memory twice.
            return self._builder.shared.from_file(name, source)
        try:
            self[name] = self._builder.constant(source, name=name)
        except LayerValidationError:
            self[name] = UnsupportedConstant(source)
        return self[name]


@frozen(eq=False)
class Translation:
    """One specialisation of a model on its way into a draft."""

    draft: Draft
    functions: Functions
    symbols: Mapping[str, int]
    """The lengths that the inputs give to symbolic dimensions."""

    def graph(self, outer: Scope, graph: OnnxGraph, inputs: Sequence[Value]) -> list[Value]:
        """Translate a graph's nodes and return its outputs."""
        require_within(
            self.draft.builder.limits, "nesting", outer.depth, "a nest of functions and graphs"
        )
        require(
            len(inputs) == len(graph.inputs),
            f"its graph takes {len(graph.inputs)} inputs, not {len(inputs)}",
        )
        self.draft.count_operator()
        values = _Values(graph.constants, self.draft.builder)
        values.update(zip(graph.inputs, inputs, strict=True))
        scope = evolve(outer, values=outer.values.new_child(values), depth=outer.depth + 1)
        for node in graph.nodes:
            self._node(scope, graph, node)
        return [_look_up(scope, name, "an output") for name in graph.outputs]

    def _node(self, scope: Scope, graph: OnnxGraph, node: OnnxNode) -> None:
        self.draft.count_operator()
        name = scope.origin or scope.prefix + node.name
        inputs = [_look_up(scope, source, f'the node "{name}"') for source in node.inputs]
        opset = scope.opsets.get(node.domain, 1)
        schema = find_schema(node.domain, node.type, opset)
        given = _resolve(node.attributes, scope.attributes)
        attributes = {**schema.defaults, **given} if schema else given
        op = Operator(
            self.draft.builder,
            name,
            self.draft,
            None,
            node,
            opset,
            {key: attribute.value for key, attribute in attributes.items()},
            functools.partial(self.graph, scope),
            graph.types,
            tracker=scope.tracker or RoundingTracker(),
        )
        results: Sequence[Value]
        with self._marking_deciders(inputs), op.reporting_errors():
            if schema:
                schema.check(node, given)
            match choose_reading(node, opset, self.functions):
                case Reading.TRANSLATOR:
                    translator = TRANSLATORS[node.domain, node.type]
                    only_if = translator.only_if
                    if schema and only_if and not only_if(op, *as_tensors(inputs)):
                        results = self._expand(scope, op, schema, given, inputs)
                    else:
                        results = quantized.apply(op, translator, inputs)
                case Reading.LOCAL_FUNCTION:
                    function = self.functions[node.domain, node.type, node.overload]
                    inner = evolve(scope, prefix=f"{name}/")
                    results = self._call(inner, function, given, inputs)
                case Reading.FUNCTION_BODY if schema:
                    results = self._expand(scope, op, schema, given, inputs)
                case _:
                    results = self._as_stand_in(op, graph, inputs)
            require(
                not any(node.outputs[len(results) :]),
                f"it has {len(node.outputs)} outputs, but gives {len(results)}",
            )
        scope.values.update(zip(node.outputs, results, strict=False))
        if scope.origin is None:
            self._name_results(scope, node, name, results)

    @contextlib.contextmanager
    def _marking_deciders(self, inputs: Sequence[Value]) -> Iterator[None]:
        try:
            yield
        except ProbeNeededError:
            self.draft.mark_deciders(x for x in inputs if isinstance(x, Tensor))
            raise

    def _name_results(
        self, scope: Scope, node: OnnxNode, name: str, results: Sequence[Value]
    ) -> None:
        for index, (output, value) in enumerate(zip(node.outputs, results, strict=False)):
            result = value.tensor if isinstance(value, quantized.QuantizedValue) else value
            if isinstance(result, Tensor) and output:
                self.draft.label(result, scope.prefix + output)
            if isinstance(result, Tensor) and index == 0:
                self.draft.mark_result(result, name)

    def _expand(
        self,
        scope: Scope,
        op: Operator,
        schema: Schema,
        given: Mapping[str, Attribute],
        inputs: Sequence[Value],
    ) -> Sequence[Value]:
        """Translate the function body by which ONNX defines the operator."""
        inner = evolve(scope, origin=op.name, tracker=op.tracker)

        def build(values: Sequence[Value]) -> Sequence[Value]:
            infos = [tensor.info if tensor else None for tensor in as_tensors(values)]
            function = schema.body(op.opset, op.node, given, infos)
            return self._call(inner, function, {**schema.defaults, **given}, values)

        tensors = as_tensors(inputs)
        if any(tensor and tensor.dtype in NARROW_FLOATS for tensor in tensors):
            return op.without_narrowing(build, tensors)
        return build(inputs)

    def _call(
        self,
        caller: Scope,
        function: OnnxFunction,
        attributes: Mapping[str, Attribute],
        inputs: Sequence[Value],
    ) -> list[Value]:
        body = function.body
        # A body may declare optional outputs that it writes only if the node has them.
        unwritten: dict[str, Value] = dict.fromkeys(body.captured.intersection(body.outputs))
        scope = evolve(
            caller,
            values=collections.ChainMap(unwritten),
            opsets={**caller.opsets, **function.opsets},
            attributes={**function.defaults, **attributes},
        )
        return self.graph(scope, body, filled(inputs, len(body.inputs)))

    def _as_stand_in(self, op: Operator, graph: OnnxGraph, inputs: Sequence[Value]) -> list[Value]:
        problem = obstacle(graph, op.node, op.opset)
        require(not problem, f"it needs {op.node.operator}, which is not supported: {problem}")
        infos = []
        for name in filter(None, op.node.outputs):
            stated = graph.types[name]
            shape = [
                n if isinstance(n, int) else self.symbols.get(n, DYNAMIC)
                for n in stated.shape or ()
            ]
            infos.append(TensorInfo(shape, data_type(stated.element_type)))
        layer = StandIn(
            domain=op.node.domain,
            name=op.node.type,
            version=op.opset,
            attributes=op.attributes,
            omitted=gaps(inputs),
            outputs=tuple(infos),
        )
        return list(op.emit_many(layer, *filter(None, as_tensors(inputs))))


def _look_up(scope: Scope, name: str, reader: str) -> Value:
    if not name:
        return None
    try:
        return scope.values[name]
    except KeyError:
        raise ModelError(f'{reader} reads "{name}", which nothing in the model writes') from None


def _resolve(
    attributes: Mapping[str, Attribute], callers: Mapping[str, Attribute]
) -> dict[str, Attribute]:
    """Follow references. One to an attribute that the caller lacks leaves the node without it."""
    return {
        name: callers[attribute.refers] if attribute.refers else attribute
        for name, attribute in attributes.items()
        if not attribute.refers or attribute.refers in callers
    }
