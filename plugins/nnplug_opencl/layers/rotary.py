"""The rotary embedding."""

from nnplug_opencl.codegen.indexing import broadcast_strides, names, offset
from nnplug_opencl.codegen.kernel import Kernel
from nnplug_opencl.codegen.loops import assign_each
from nnplug_opencl.codegen.scalars import from_real, to_real
from nnplug_opencl.layers.job import Job
from nnplug_spec import RotaryEmbedding, Tensor


def rotary_embedding(layer: RotaryEmbedding, job: Job) -> list[Kernel]:
    """Make each element from itself and the other of its pair."""
    (x, cos, sin), y = job.node.inputs, job.node.output
    pairs, (*outer, last) = cos.shape[-1], names(y.info.rank)

    def read(name: str, tensor: Tensor, index: str) -> str:
        strides = broadcast_strides(tensor.shape, job.strides(tensor), y.info.rank)
        return to_real(tensor.info, f"{name}[{offset([*outer, index], strides)}]")

    gap = 1 if layer.interleaved else pairs
    lines = [
        f"const int own = MIN({last}, {2 * pairs - 1}), is_second = own / {gap} % 2;",
        f"const int pair = {'own / 2' if layer.interleaved else f'own % {pairs}'};",
        f"const float a = {read('x', x, last)};",
        f"const float b = {read('x', x, f'(is_second ? own - {gap} : own + {gap})')};",
        f"const float c = {read('cosines', cos, 'pair')}, s = {read('sines', sin, 'pair')};",
    ]
    value = from_real(y.info, f"{last} < {2 * pairs} ? a * c + (is_second ? b : -b) * s : a")
    arguments = {"x": x, "cosines": cos, "sines": sin, "y": y}
    place = offset([*outer, last], job.strides(y))
    return [assign_each(job.target, "rotate", y.shape, lines, place, value, arguments)]
