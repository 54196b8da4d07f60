"""Backends that fuse, compile or rewrite several layers, and get the joins wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nnplug_spec as spec
from nnplug_spec import Array, Node, SubgraphView, Tensor
from support.faulty.parts import declare, faults

DENSE = spec.Supports(spec.FullyConnected, constant_inputs=["weights", "bias"])
_RELU = spec.Supports(spec.Activation, function=spec.ActivationFunction.RELU)
_CLIP = spec.Supports(spec.Activation, function=spec.ActivationFunction.CLIP)
_SUB = spec.Supports(spec.ElementwiseBinary, operation=spec.BinaryOperation.SUB)


def _compute(node: Node, *inputs: Array) -> Array:
    match node.layer:
        case spec.FullyConnected():
            return np.asarray(inputs[0] @ inputs[1].T + inputs[2])
        case spec.Activation(spec.ActivationFunction.CLIP, low, high):
            return np.asarray(np.clip(inputs[0], low, high))
        case spec.Activation():
            return np.asarray(np.maximum(inputs[0], 0))
        case spec.ElementwiseBinary():
            return np.asarray(inputs[0] - inputs[1])
    raise NotImplementedError(node.type)


def _constants(nodes: Sequence[Node]) -> list[Tensor]:
    return list(dict.fromkeys(t for node in nodes for t in node.inputs if t.is_constant))


class _Call(spec.IWorkload):
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def execute(self) -> None:
        self._function()


class Engine(spec.IBackendInternal, spec.IWorkloadFactory):
    """Interprets a layer, a fusion or a partition."""

    flaw: str | None = None

    def create_workload_factory(self, registry: object) -> spec.IWorkloadFactory:
        return self

    def create_workload(self, layer: Any, info: spec.WorkloadInfo) -> spec.IWorkload:
        node, flaw = info.node, self.flaw
        part = getattr(layer, "subgraph", None) or SubgraphView([node], node.inputs, node.outputs)
        weights = getattr(layer, "payload", None) or {
            tensor: tensor.require_value() for tensor in _constants(part.nodes)
        }
        names = [tensor.name for tensor in part.inputs]
        order = np.argsort(names) if flaw == "inputs_bound_in_order_of_name" else range(len(names))

        def run() -> None:
            arrays = [info.inputs[index].map() for index in order]
            values = weights | {
                t: x.reshape(t.shape) for t, x in zip(part.inputs, arrays, strict=True)
            }
            spent: set[Tensor] = set()
            for inner in part.nodes:
                is_late_activation = inner is not part.nodes[0] and inner.type == "Activation"
                inputs = [
                    np.zeros_like(values[t]) if t in spent else values[t] for t in inner.inputs
                ]
                if flaw == "weights_freed_after_first_use":
                    spent.update(t for t in inner.inputs if t.is_constant)
                values[inner.output] = _compute(inner, *inputs)
                if flaw == "fused_clip_taken_for_relu" and is_late_activation:
                    values[inner.output] = np.maximum(inputs[0], 0)
            read = {tensor for inner in part.nodes for tensor in inner.inputs}
            for tensor, handle in zip(part.outputs, info.outputs, strict=True):
                if flaw != "only_sinks_are_outputs" or tensor not in read:
                    handle.map()[...] = values[tensor]

        return _Call(run)


class _Compiler(Engine):
    def __init__(self, setup: spec.BackendSetup) -> None:
        super().__init__(setup)
        self._compiled: dict[str, list[Array]] = {}

    def optimize_subgraph_view(self, subgraph: SubgraphView) -> spec.OptimizationViews:
        views, nodes, flaw = spec.OptimizationViews(), subgraph.nodes, self.flaw
        if flaw == "gives_back_what_it_claimed" and nodes[0].output.shape[-1:] == (17,):
            return views.add_failed(subgraph, "no tiling was found")
        if flaw == "trims_a_partition_into_a_cycle" and len(nodes) > 2:
            views.add_precompiled(subgraph.part([nodes[0], *nodes[2:]]), None)
            return views.add_untouched(subgraph.part([nodes[1]]))
        constants = _constants(nodes)
        outline = repr([(node.type, [(t.name, t.shape) for t in node.inputs]) for node in nodes])
        packed = [tensor.require_value().copy() for tensor in constants]
        if flaw == "cache_key_omits_the_weights":
            packed = self._compiled.setdefault(outline, packed)
        return views.add_precompiled(subgraph, dict(zip(constants, packed, strict=True)))


class _Rewriter(Engine):
    def optimize_subgraph_view(self, subgraph: SubgraphView) -> spec.OptimizationViews:
        """Drop a ReLU that follows a clip, as it can change nothing."""
        views, kept = spec.OptimizationViews(), []
        writers = {node.output: node.layer for node in subgraph.nodes}
        for node in subgraph.nodes:
            before = writers.get(node.inputs[0])
            is_idle = isinstance(before, spec.Activation) and (
                before.alpha >= 0 or self.flaw == "rewrite_drops_a_needed_layer"
            )
            if is_idle and node.layer == spec.Activation(spec.ActivationFunction.RELU):
                x = Tensor("x", node.output.info)
                views.add_substitution(subgraph.part([node]), spec.Graph([], [x], {"y": x}))
            else:
                kept.append(node)
        return views.add_untouched(subgraph.part(kept))


def plugin(kind: type[Engine], flaw: str | None, **fields: Any) -> object:
    engine = type("Engine", (kind,), {"flaw": flaw})
    return declare(tensor_handle_factories=[spec.HOST_FACTORY_ID], create=engine, **fields)


def fusing(flaw: str | None) -> object:
    fusion = spec.Fusion("dense_clip", DENSE, _CLIP)
    return plugin(Engine, flaw, layer_support=[DENSE], fusions=[fusion])


def compiling(flaw: str | None) -> object:
    return plugin(_Compiler, flaw, layer_support=[DENSE, _RELU, _SUB])


def rewriting(flaw: str | None) -> object:
    return plugin(_Rewriter, flaw, layer_support=[_RELU, _CLIP])


class _ByHand(spec.ILayerSupport):
    def __init__(self, flaw: str | None) -> None:
        self._layers = ["FullyConnected", *(["BatchMatMul"] if flaw else [])]

    def is_layer_supported(self, node: Node) -> spec.Accepted | spec.Declined:
        x = node.inputs[0]
        is_fit = x.dtype is spec.DataType.FLOAT32 and x.info.rank >= 2 and x.shape[-1] % 16 == 0
        return spec.Accepted() if is_fit and node.type in self._layers else spec.Declined("no")


def without_rules(flaw: str | None) -> object:
    return plugin(Engine, flaw, layer_support=_ByHand(flaw))


FAULTS = [
    *faults(fusing, "fusion dense_clip", fused_clip_taken_for_relu="wrong"),
    *faults(
        compiling,
        "rule FullyConnected",
        gives_back_what_it_claimed="refused",
        cache_key_omits_the_weights="wrong",
    ),
    *faults(compiling, "contract chains", trims_a_partition_into_a_cycle="refused"),
    *faults(compiling, "contract an output that is also", only_sinks_are_outputs="unwritten"),
    *faults(compiling, "contract shared constants", weights_freed_after_first_use="wrong"),
    *faults(compiling, "rule ElementwiseBinary", inputs_bound_in_order_of_name="wrong"),
    *faults(rewriting, "contract", rewrite_drops_a_needed_layer="wrong"),
    *faults(without_rules, "rule BatchMatMul", support_answers_from_another_table="error"),
]
