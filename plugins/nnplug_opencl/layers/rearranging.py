"""Several layers that move elements, and the arithmetic among them, as one pass for each result.

Each element of a result is traced back through the layers to those that it is made from. So the
tensors in between, such as the many that exporters put around an attention, are never stored.
"""

import itertools
import math
from collections.abc import Sequence

from nnplug_opencl.codegen.formulas import formula
from nnplug_opencl.codegen.indexing import dense, names, offset
from nnplug_opencl.codegen.kernel import Argument, Kernel
from nnplug_opencl.codegen.loops import assign_each
from nnplug_opencl.codegen.scalars import requantize
from nnplug_opencl.layers.job import Job
from nnplug_spec import (
    BroadcastTo,
    Concat,
    Gather,
    Node,
    Reshape,
    Shape,
    Splitter,
    StridedSlice,
    Tensor,
    Transpose,
)

MOST_READS = 31
"""The places that one element may come from. It bounds a kernel's length and its arguments."""


def is_traceable(node: Node) -> bool:
    """Whether the layer only moves elements, to places that are known when it is loaded."""
    if any(code.per_channel for x in node.inputs if (code := x.info.quantization)):
        return False
    if isinstance(node.layer, Gather):
        return node.inputs[1].is_constant and node.inputs[1].info.size == 1
    return isinstance(
        node.layer, BroadcastTo | Concat | Reshape | Splitter | StridedSlice | Transpose
    )


def rearrange(job: Job, y: Tensor) -> Kernel:
    """Fill one result of the job, whose layers are all traceable or elementwise."""
    trace, at = _Trace(job), names(y.info.rank)
    value = trace.element(y, at)
    place = offset(at, job.strides(y))
    arguments: dict[str, Argument] = {name: x for x, name in trace.sources.items()}
    return assign_each(
        job.target, "rearrange", y.shape, trace.lines, place, value, {**arguments, "y": y}
    )


class _Trace:
    """Expresses elements. Its lines hold arithmetic alone, as only one part of a join is read."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._producers = {y: node for node in job.nodes for y in node.outputs}
        self.sources: dict[Tensor, str] = {}
        self.lines: list[str] = []

    def element(self, tensor: Tensor, at: Sequence[str]) -> str:
        node = self._producers.get(tensor)
        if node is None:
            name = self.sources.setdefault(tensor, f"x{len(self.sources)}")
            return f"{name}[{offset(at, self._job.strides(tensor))}]"
        if node.layer.elementwise:
            return formula(node, [self.element(x, _broadcast(at, x.shape)) for x in node.inputs])
        if isinstance(node.layer, Concat):
            return self._joined(node.inputs, tensor, at, node.layer.axis, 0)
        return self._moved(node.inputs[0], self._origin(node, tensor, at), tensor)

    def _moved(self, x: Tensor, at: Sequence[str], y: Tensor) -> str:
        return requantize(x.info, y.info, self.element(x, at))

    def _origin(self, node: Node, y: Tensor, at: Sequence[str]) -> Sequence[str]:
        """Return where in the layer's input this element of its output lies."""
        shape = node.inputs[0].shape
        match node.layer:
            case Reshape():
                return self._reshaped(at, y.shape, shape)
            case Transpose(permutation=order):
                return [at[order.index(axis)] for axis in range(len(at))]
            case StridedSlice(begin=begin, stride=stride):
                return [f"({b} + {i} * {s})" for b, i, s in zip(begin, at, stride, strict=True)]
            case Splitter(views=views):
                origin = views.origins[node.outputs.index(y)]
                return [f"({b} + {i})" for b, i in zip(origin, at, strict=True)]
            case Gather(axis=axis):
                indices = node.inputs[1].value
                assert indices is not None
                index = int(indices.item())
                picked = max(index + shape[axis], 0) if index < 0 else min(index, shape[axis] - 1)
                return [*at[:axis], str(picked), *at[axis + indices.ndim :]]
        assert isinstance(node.layer, BroadcastTo)
        return _broadcast(at, shape)

    def _joined(
        self, parts: Sequence[Tensor], y: Tensor, at: Sequence[str], axis: int, start: int
    ) -> str:
        """Find the part by halving. The first begins at `start` along the axis."""
        if len(parts) == 1:
            return self._moved(
                parts[0], [*at[:axis], f"({at[axis]} - {start})", *at[axis + 1 :]], y
            )
        early, late = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        middle = start + sum(part.shape[axis] for part in early)
        first = self._joined(early, y, at, axis, start)
        return f"({at[axis]} < {middle} ? {first} : {self._joined(late, y, at, axis, middle)})"

    def _reshaped(self, at: Sequence[str], shape: Shape, other: Shape) -> list[str]:
        """Return the same element's indices in another shape. Only regrouped axes cost division."""
        strides, steps = dense(shape), dense(other)
        seams = sorted({math.prod(shape), 1} | (set(strides) & set(steps)))
        indices = ["0"] * len(other)
        for low, high in itertools.pairwise(seams):
            own = [
                stride // low if length > 1 and low <= stride < high else 0
                for length, stride in zip(shape, strides, strict=True)
            ]
            flat = f"flat{len(self.lines)}"
            self.lines.append(f"const uint {flat} = {offset(at, tuple(own))};")
            for axis, (length, step) in enumerate(zip(other, steps, strict=True)):
                if length > 1 and low <= step < high:
                    wrap = f" % {length}" if step * length < high else ""
                    indices[axis] = f"(int)({flat} / {step // low}{wrap})"
        return indices


def _broadcast(at: Sequence[str], shape: Shape) -> list[str]:
    own = at[len(at) - len(shape) :]
    return [index if length > 1 else "0" for index, length in zip(own, shape, strict=True)]
