"""Running one stage of a trace: inputs are padded to a plan's capacities, and results cut back."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np
from attrs import frozen

from nnplug.execution.context import Outputs
from nnplug.execution.deferred import Transfer
from nnplug.execution.pool import ContextPool
from nnplug.lengths.evaluation import Evaluator
from nnplug.lengths.stages import Stage
from nnplug_spec import Array, DataType, Shape

PADDED: Final = "its plan has room for greater lengths"
"""Why an input or an output is copied."""


@frozen
class PaddedRun:
    """A stage, its plan, and the true lengths of one run."""

    stage: Stage
    pool: ContextPool
    lengths: Evaluator

    def inputs(self, arrays: Mapping[str, Array]) -> list[Any]:
        """Return a buffer for each of the plan's inputs, or None where there is no array."""
        plan = self.pool.blueprint
        buffers: list[Array | None] = []
        for end in plan.inputs:
            if end.name in plan.run_time:
                buffers.append(plan.run_time[end.name].array(self.lengths.one))
            elif end.name in arrays and (end.slot or plan.graph.is_output(end.tensor)):
                buffers.append(padded_to(arrays[end.name], end.tensor.shape))
            else:
                buffers.append(None)
        return buffers

    def true_shapes(self) -> dict[str, Shape]:
        """Return each output's shape in this run."""
        return self.stage.output_shapes.evaluate(self.lengths)

    def widened_types(self) -> set[DataType]:
        """Return the model's types of the inputs that this plan keeps in a wider one."""
        planned = {end.name: end.tensor.dtype for end in self.pool.blueprint.inputs}
        return {x.dtype for x in self.stage.graph.inputs if planned[x.name] is not x.dtype}

    def results(self, padded: Outputs, arrays: Mapping[str, Array]) -> Outputs:
        """Cut the padding off the results of a run on these arrays."""
        plan = self.pool.blueprint
        copied = {
            end.name
            for end in plan.inputs
            if end.name in arrays and arrays[end.name].shape != end.tensor.shape
        }
        for name, array in padded.items():
            if array is not None and not (true := self.stage.graph.outputs[name]).info.is_dynamic:
                padded[name] = cropped(array, self.lengths.all(true.shape), true.dtype)
                copied |= set() if padded[name] is array else {name}
        padded.transfers = [
            Transfer(each.name, each.direction, False, PADDED) if each.name in copied else each
            for each in padded.transfers
        ]
        return padded


def padded_to(array: Array, shape: Shape) -> Array:
    """Return the array with zeros at the end of each axis, up to this shape."""
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype.newbyteorder("="))
    padded[corner(array.shape)] = array
    return padded


def cropped(array: Array, shape: Shape, dtype: DataType | None = None) -> Array:
    """Return the true elements of a padded array, densely. A plan may have widened its type."""
    true = array if array.shape == shape else array[corner(shape)]
    return true.astype(dtype.numpy if dtype else array.dtype, "C", copy=False)


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """Return the index of the true elements of a padded array."""
    return tuple(map(slice, shape))
