"""Leaving to the next backend the layers that need more than the device's largest buffer."""

from nnplug_opencl.codegen.kernel import scratch_bytes
from nnplug_opencl.layers import generate
from nnplug_opencl.target import Target
from nnplug_spec import (
    Accepted,
    Declined,
    ILayerSupport,
    Node,
    OptimizationViews,
    SubgraphView,
    Supports,
)


class DeviceSupport(ILayerSupport):
    """The declared support, less the layers with a tensor that no buffer of the device can hold."""

    def __init__(self, declared: ILayerSupport, target: Target) -> None:
        self._declared = declared
        self._target = target

    @property
    def rules(self) -> tuple[Supports, ...]:
        return self._declared.rules

    def is_layer_supported(self, node: Node) -> Accepted | Declined:
        verdict = self._declared.is_layer_supported(node)
        if isinstance(verdict, Declined):
            return verdict
        size = max(tensor.info.nbytes for tensor in node.inputs + node.outputs)
        if self._target.fits_buffer(size):
            return verdict
        return Declined(_too_large("a tensor", size, self._target))


def decline_large_scratch(partition: SubgraphView, target: Target) -> OptimizationViews | None:
    """Give back the layers whose scratch no buffer can hold, or return None if there are none.

    Layer support cannot decide this, since a fused chain may need more than any of its layers.
    """
    if target.max_buffer_bytes is None:
        return None
    views, kept = OptimizationViews(), []
    for node in partition.nodes:
        if target.fits_buffer(size := scratch_bytes(generate(node, target))):
            kept.append(node)
        else:
            views.add_failed(partition.part([node]), _too_large("its scratch memory", size, target))
    if not views.failed:
        return None
    return views.add_untouched(partition.part(kept)) if kept else views


def _too_large(what: str, size: int, target: Target) -> str:
    limit = target.max_buffer_bytes
    return f"{what} takes {size:,} bytes, and the device's largest buffer holds {limit:,}"
