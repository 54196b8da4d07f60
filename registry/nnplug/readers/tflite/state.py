"""The tensors that keep their values between runs, and the states that carry them."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from nnplug.graphs.signature import State
from nnplug.readers.tflite.constants import constant
from nnplug.readers.tflite.records import OMITTED, ModelFile, Operator, Subgraph, TensorRecord
from nnplug.readers.tflite.values import Resource
from nnplug_spec import Array, DataType, TensorInfo

Variable: TypeAlias = TensorRecord | Resource
"""A tensor marked as a variable, or a resource variable."""

_Handles: TypeAlias = dict[TensorRecord, list[Resource]]
"""The variables that each tensor may be a handle of."""


def initialized_flag(subgraph_index: int) -> Resource:
    """Return the boolean variable that says whether `CALL_ONCE` has run this subgraph."""
    return Resource("nnplug", f"initialized {subgraph_index}")


def resource_of(operator: Operator) -> Resource:
    """Return the variable that a `VAR_HANDLE` names."""
    options = operator.options
    return Resource(options.get("container") or "", options.get("shared_name") or "")


def find_states(file: ModelFile, entry: Subgraph) -> dict[Variable, State]:
    """Give a state to each variable whose value must be carried from one run to the next."""
    subgraphs = file.reachable(entry)
    assignments = functools.partial(_assignments, _resolve_handles(file, subgraphs))
    found: dict[Variable, tuple[TensorInfo, Array]] = {
        record: _initial(record)
        for subgraph in subgraphs
        for index, record in enumerate(subgraph.tensors)
        if record.is_variable and index not in subgraph.inputs
    }
    every_run = file.reachable(entry, lambda operator: operator.kind != "CALL_ONCE")
    found |= {resource: _zeros(record) for resource, record in assignments(every_run)}

    # A variable that only the leading initializer assigns is a constant, and needs no state.
    first = next((op for op in entry.operators if op.kind != "VAR_HANDLE"), None)
    leading = first.subgraphs if first and first.kind == "CALL_ONCE" else ()
    calls = [op for graph in subgraphs for op in graph.operators if op.kind == "CALL_ONCE"]
    initializers = dict.fromkeys(index for op in calls for index in op.subgraphs)
    for index in sorted(initializers, key=lambda index: index in leading):
        called = file.reachable(file.subgraphs[index])
        assigned = {r: v for r, v in assignments(called) if r in found or index not in leading}
        are_constants = len(called) == 1 and all(v.data is not None for v in assigned.values())
        if index in leading and (are_constants or not assigned):
            found |= {resource: _initial(record) for resource, record in assigned.items()}
        else:
            found |= {resource: _zeros(record) for resource, record in assigned.items()}
            found[initialized_flag(index)] = TensorInfo((), DataType.BOOLEAN), np.array(False)
    return {
        variable: State(name := f"state {number}: {variable.name}", f"{name} (next)", *start)
        for number, (variable, start) in enumerate(found.items())
    }


def _assignments(
    handles: _Handles, subgraphs: Iterable[Subgraph]
) -> Iterator[tuple[Resource, TensorRecord]]:
    """Yield each variable that these subgraphs may assign, with the tensor assigned to it."""
    for subgraph in subgraphs:
        for operator in subgraph.operators:
            inputs = operator.inputs
            if operator.kind == "ASSIGN_VARIABLE" and len(inputs) == 2 and OMITTED not in inputs:
                handle, value = (subgraph.tensors[index] for index in inputs)
                yield from ((resource, value) for resource in handles.get(handle, ()))


def _resolve_handles(file: ModelFile, subgraphs: Iterable[Subgraph]) -> _Handles:
    """Follow each handle from its `VAR_HANDLE` into and out of the subgraphs that are called."""
    copies: dict[TensorRecord, list[TensorRecord]] = defaultdict(list)
    pending = []
    for subgraph in subgraphs:
        for operator in subgraph.operators:
            if operator.kind == "VAR_HANDLE" and operator.outputs:
                pending.append((subgraph.tensors[operator.outputs[0]], resource_of(operator)))
            for sources, targets in _transfers(file, subgraph, operator):
                for source, target in zip(sources, targets, strict=False):
                    copies[source].append(target)
    handles: _Handles = defaultdict(list)
    while pending:
        tensor, resource = pending.pop()
        if resource not in handles[tensor]:
            handles[tensor].append(resource)
            pending += [(copy, resource) for copy in copies[tensor]]
    return handles


def _transfers(
    file: ModelFile, caller: Subgraph, operator: Operator
) -> Iterator[tuple[list[TensorRecord], list[TensorRecord]]]:
    """Yield the pairs of tensor lists between which a call passes values, position by position."""

    def tensors(subgraph: Subgraph, indices: Iterable[int]) -> list[TensorRecord]:
        return [subgraph.tensors[index] for index in indices if index != OMITTED]

    for index in operator.subgraphs:
        called = file.subgraphs[index]
        arguments = tensors(caller, operator.inputs[operator.is_branch :])
        results = tensors(caller, operator.outputs)
        yield arguments, tensors(called, called.inputs)
        yield tensors(called, called.outputs), results
        if operator.kind == "WHILE":
            yield arguments, results  # It may run no iteration.
            yield results, tensors(called, called.inputs)  # One iteration feeds the next.


def _initial(record: TensorRecord) -> tuple[TensorInfo, Array]:
    if record.data is None or record.sparsity is not None:
        return _zeros(record)
    tensor = constant(record, reserve=lambda *_: None)  # It cannot outgrow the file.
    return tensor.info, tensor.require_value()


def _zeros(record: TensorRecord) -> tuple[TensorInfo, Array]:
    """Return zeros as a broadcast view, since their size is not yet checked against the limits."""
    info = record.info
    return info, np.broadcast_to(info.quantize(np.zeros([1] * info.rank)), info.shape)
