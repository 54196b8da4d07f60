"""Control flow, which is resolved at load, and resource variables."""

import numpy as np

from nnplug.graphs.probe import ProbeNeededError
from nnplug.readers.tflite.operation import Operation, UnreadableError
from nnplug.readers.tflite.state import initialized_flag, resource_of
from nnplug.readers.tflite.table import reads
from nnplug.readers.tflite.values import Resource, Value
from nnplug_spec import Tensor


def _arguments(op: Operation, first: int = 0) -> list[Value]:
    return [op.value(index) for index in range(first, len(op.values))]


def _holds(op: Operation, condition: Tensor) -> bool:
    op.require(condition.info.size == 1, "the condition is not a single value")
    return bool(op.builder.value(condition).item())


def _choose(op: Operation, condition: Tensor, a: Value, b: Value) -> Value:
    if a is b or (isinstance(a, Resource) and a == b):
        return a
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.info == b.info):
        raise ProbeNeededError(f'the branches of "{op.name}" give results of different kinds')
    return op.select(op.reshape(condition, ()), a, b)


@reads(
    "IF",
    note="specialised on the condition; if real inputs or a state decide it, both branches run",
)
def if_(op: Operation) -> list[Value]:
    translation, condition, arguments = op.translation, op.input(0), _arguments(op, 1)
    then, otherwise = (op.operator.options[f"{name}_subgraph_index"] for name in ("then", "else"))
    sources = op.builder.sources(condition)
    if condition in translation.from_plugins or not sources.isdisjoint(translation.state_inputs):
        inline = translation.call  # The condition cannot be known at load, so both must run.
    elif not op.builder.probe and any(x.dtype.is_float or x.dtype.is_quantized for x in sources):
        inline = translation.speculate  # Real inputs have too many values for a plan each.
    else:
        return translation.call(then if _holds(op, condition) else otherwise, arguments)
    before = dict(translation.variables)
    first = inline(then, arguments)
    after_first, translation.variables = translation.variables, before
    second = inline(otherwise, arguments)
    for variable, value in after_first.items():
        other = translation.variables.get(variable, value)
        translation.variables[variable] = op.tensor(_choose(op, condition, value, other))
    return [_choose(op, condition, a, b) for a, b in zip(first, second, strict=True)]


@reads("STABLEHLO_CASE", note="specialised on the index")
def case(op: Operation) -> list[Value]:
    branches, index = op.operator.subgraphs, op.scalar(0)
    return op.translation.call(
        branches[index if 0 <= index < len(branches) else -1], _arguments(op, 1)
    )


@reads(
    "WHILE", note="unrolled, with a plan for each value of the inputs that decide its iterations"
)
def while_(op: Operation) -> list[Value]:
    values, options = _arguments(op), op.operator.options
    while True:
        condition = op.tensor(op.translation.call(options["cond_subgraph_index"], values)[0])
        if not _holds(op, condition):
            return values
        values = op.translation.call(options["body_subgraph_index"], values)


@reads("STABLEHLO_COMPOSITE", note="as its decomposition")
def composite(op: Operation) -> list[Value]:
    return op.translation.call(op.operator.options["decomposition_subgraph_index"], _arguments(op))


@reads("CALL_ONCE", note="gives the initial values of states")
def call_once(op: Operation) -> list[Value]:
    translation, index = op.translation, op.operator.options["init_subgraph_index"]
    carried, flag = dict(translation.variables), initialized_flag(index)
    translation.call(index, [])
    if flag not in carried:  # The states start at their initial values already.
        translation.variables.update(carried)
        return []
    for variable, value in carried.items():
        initial = translation.variables[variable]
        translation.variables[variable] = op.tensor(_choose(op, carried[flag], value, initial))
    translation.variables[flag] = op.constant(np.True_)
    return []


@reads("VAR_HANDLE")
def var_handle(op: Operation) -> Resource:
    return resource_of(op.operator)


def _resource(op: Operation) -> Resource:
    if not isinstance(handle := op.value(0), Resource):
        raise UnreadableError("its first input is not a variable's handle")
    return handle


@reads("READ_VARIABLE")
def read_variable(op: Operation) -> Tensor:
    resource, variables = _resource(op), op.translation.variables
    op.require(resource in variables, f'nothing assigns the variable "{resource.name}"')
    return variables[resource]


@reads("ASSIGN_VARIABLE", note="the variable becomes a state")
def assign_variable(op: Operation) -> list[Value]:
    resource, value, variables = _resource(op), op.input(1), op.translation.variables
    if resource in variables and value.dtype is variables[resource].dtype:
        # TFLite copies the bytes and ignores the scales, so do not requantize.
        value = op.cast(value, value.dtype, variables[resource].info.quantization)
    variables[resource] = value
    return []
