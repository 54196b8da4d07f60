"""An ordinary backend that takes whole partitions, and has a worker run them."""

import functools

import nnplug_spec as spec
from nnplug.isolation.remote import UNUSED_CONSTANTS, Part, Remote
from nnplug.planning.placement import members
from nnplug.plugins.guard import expect
from nnplug.plugins.importing import Code
from nnplug_spec import Node, OptimizationViews, SubgraphView


class ProxyBackend(spec.IBackendInternal):
    """Its tensors lie in host memory, so a worker's crash can damage none of them."""

    def __init__(self, setup: spec.BackendSetup, remote: Remote) -> None:
        super().__init__(setup)
        self._remote = remote

    def describe_code(self, with_digest: bool) -> Code | None:
        """Describe the plugin as the worker has it, which may be on another machine."""
        return self._remote.describe_code(with_digest)

    @property
    def device_identity(self) -> str:
        return self._remote.opened.device

    @property
    def capabilities(self) -> spec.BackendCapabilities:
        return self._remote.opened.capabilities

    @property
    def layer_support(self) -> spec.ILayerSupport:
        return _RemoteSupport(self._remote)

    @property
    def fusions(self) -> list[spec.Fusion]:
        """A backend may take a layer only in a fusion, so the host must know the chains."""
        return [
            spec.Fusion(name, *(self._step((name, i), *step) for i, step in enumerate(steps)))
            for name, steps in self._remote.opened.fusions.items()
        ]

    def optimize_subgraph_view(self, subgraph: SubgraphView) -> OptimizationViews:
        views, pending = OptimizationViews(), [subgraph]
        try:
            while pending:
                view = pending.pop()
                # The worker matches the fusions again.
                layers = [layer for node in view.nodes for layer in members(node)]
                answer = self._remote.plan(SubgraphView(layers, view.inputs, view.outputs))
                if isinstance(answer, Part):
                    views.add_precompiled(view, answer)
                    continue
                reasons = {
                    n: answer[m.name] for n in view.nodes for m in members(n) if m.name in answer
                }
                for node, reason in reasons.items():
                    views.add_failed(view.part([node]), reason)
                pending += view.without(reasons)
        except BaseException:
            for change in views.substitutions:
                _part(change.replacement.nodes[0].layer).release()
            raise
        return views

    def create_workload_factory(
        self, registry: spec.ITensorHandleFactoryRegistry
    ) -> spec.IWorkloadFactory:
        return _Workloads()

    def create_backend_context(self) -> spec.IBackendContext:
        return _Context(self._remote)

    def close(self) -> None:
        self._remote.close()

    def _step(self, step: tuple[str, int], type: str, optional: bool) -> spec.Supports | spec.Maybe:
        [layer] = [layer for layer in spec.LAYER_TYPES if layer.__name__ == type]
        rule = functools.partial(
            spec.Supports,
            layer,
            dtypes=spec.DataType,
            when=functools.partial(self._remote.judge, step=step),
        )
        made = (
            rule(data_layout=[*spec.DataLayout]) if issubclass(layer, spec.SpatialLayer) else rule()
        )
        return spec.Maybe(made) if optional else made


class _RemoteSupport(spec.ILayerSupport):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def is_layer_supported(self, node: Node) -> spec.Accepted | spec.Declined:
        return self._remote.judge(node)


class _Context(spec.IBackendContext):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def after_unload_network(self, network_id: int) -> None:
        self._remote.drop(UNUSED_CONSTANTS)


class _Workloads(spec.IWorkloadFactory):
    def create_workload(self, layer: spec.Layer, info: spec.WorkloadInfo) -> spec.IWorkload:
        return _Workload(_part(layer), info)


class _Workload(spec.IWorkload):
    def __init__(self, part: Part, info: spec.WorkloadInfo) -> None:
        self._part = part
        part.remote.bind(part)
        self.rebind(info)

    def rebind(self, info: spec.WorkloadInfo) -> None:
        self._inputs = info.inputs
        self._deliver = [handle.copy_in_from for handle in info.outputs]

    def execute(self) -> None:
        self._part.remote.run(self._part, [each.map() for each in self._inputs], self._deliver)


def _part(layer: spec.Layer) -> Part:
    return expect(expect(layer, spec.PreCompiled).payload, Part)
