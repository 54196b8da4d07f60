"""Walking subgraphs operator by operator, with control flow resolved on the way."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from attrs import evolve

from nnplug.errors import ModelError
from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.probe import ProbeNeededError, ValueNeededError
from nnplug.graphs.stand_ins import gaps
from nnplug.limits import require_within
from nnplug.readers.tflite.constants import constant, packed_matrix
from nnplug.readers.tflite.operation import Operation, UnreadableError
from nnplug.readers.tflite.records import OMITTED, ModelFile, Operator, Subgraph, TensorRecord
from nnplug.readers.tflite.state import Variable
from nnplug.readers.tflite.table import entry_for
from nnplug.readers.tflite.values import Complex, Value
from nnplug_spec import LayerValidationError, StandIn, Tensor, TensorInfo

_CALL_COST = 8
"""What a call counts for, in layers. It makes a small endless loop reach the limit quickly."""


class Translation:
    """One pass over a file. `variables` holds each variable's latest value."""

    def __init__(
        self,
        file: ModelFile,
        builder: FoldingBuilder,
        variables: dict[Variable, Tensor],
        constants: dict[TensorRecord, Tensor],
    ) -> None:
        self.builder = builder
        self.variables = variables
        self.state_inputs = frozenset(variables.values())
        self.from_plugins: set[Tensor] = set()
        self.file = file
        self._constants = constants
        self._depth = 0
        self._called_operators = 0
        self._reserved = 0
        self._speculating = False

    def run(
        self, subgraph: Subgraph, given: Mapping[int, Value], wanted: Sequence[int]
    ) -> list[Value]:
        """Add a subgraph's layers, given some of its tensors, and return those wanted."""
        values = dict(given)
        for operator in subgraph.operators:
            inputs = list(self._inputs(subgraph, values, operator))
            with self.builder.operator(operator.name):
                op = Operation(self.builder, operator.name, self, subgraph, operator, inputs)
                results = self._translate(op)
            for index, result in zip(operator.outputs, results, strict=True):
                values[index] = result
                if subgraph.tensors[index] in self.variables and isinstance(result, Tensor):
                    self.variables[subgraph.tensors[index]] = result
        return [self._read(subgraph, values, index) for index in wanted]

    def call(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        """Inline another subgraph."""
        subgraph = self.file.subgraphs[index]
        if len(arguments) != len(subgraph.inputs):
            raise UnreadableError(
                f"it passes {len(arguments)} tensors to a subgraph of {len(subgraph.inputs)} inputs"
            )
        limits = self.builder.limits
        require_within(limits, "nesting", self._depth + 1, "the nesting of subgraphs")
        # The builder counts layers, but a loop can iterate without adding any.
        self._called_operators += _CALL_COST + len(subgraph.operators)
        require_within(limits, "layers", self._called_operators, "unrolling the model's loops")
        self._depth += 1
        try:
            given = dict(zip(subgraph.inputs, arguments, strict=True))
            return self.run(subgraph, given, subgraph.outputs)
        finally:
            self._depth -= 1

    def speculate(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        """Inline a branch that will run whether or not it is taken.

        If it cannot be read, or might fail on the data that its condition guards it from, ask for
        a probe. The probe computes the condition, so that only the branch taken is translated.
        """
        outer, self._speculating = self._speculating, True
        try:
            return self.call(index, arguments)
        except ValueNeededError:
            raise
        except ModelError as error:
            raise ProbeNeededError(str(error)) from None
        finally:
            self._speculating = outer

    def reserve(self, nbytes: int, name: str) -> None:
        """Check a computed constant against the limits, before allocating it."""
        self.builder.reserve(nbytes, f'"{name}"')
        self._reserved += nbytes
        require_within(
            self.builder.limits, "folded_bytes", self._reserved, "expanding the constants"
        )

    def _inputs(
        self, subgraph: Subgraph, values: Mapping[int, Value], operator: Operator
    ) -> Iterator[Value | None]:
        entry = entry_for(operator)
        for position, index in enumerate(operator.inputs):
            if index == OMITTED:
                yield None
                continue
            may_pack = entry and position == entry.packed_input and index not in values
            packed = packed_matrix(subgraph.tensors[index], self.reserve) if may_pack else None
            yield packed or self._read(subgraph, values, index)

    def _read(self, subgraph: Subgraph, values: Mapping[int, Value], index: int) -> Value:
        record = subgraph.tensors[index]
        if record in self.variables:
            return self.variables[record]
        if index in values:
            return values[index]
        if record not in self._constants:
            if record.data is None and record.sparsity is None and 0 not in record.shape:
                raise _no_value(subgraph, index)
            try:
                self._constants[record] = constant(record, self.reserve)
            except ValueError as error:  # numpy has no array of that shape.
                raise ModelError(f'the constant "{record.name}" is malformed: {error}') from None
        return self._constants[record]

    def _translate(self, op: Operation) -> Sequence[Value]:
        if self._speculating and _may_fail(op):
            raise ProbeNeededError(f'"{op.name}" may fail in a branch that is not taken')
        try:
            with np.errstate(all="ignore"):
                results = op.without_narrowing(
                    lambda values: _dispatch(evolve(op, values=values)), op.values
                )
            op.require(
                len(results) == len(op.outputs),
                f"it gives {len(results)} outputs, but the file lists {len(op.outputs)}",
            )
            return [op.as_declared(*pair) for pair in zip(results, op.outputs, strict=True)]
        except (UnreadableError, LayerValidationError) as error:
            problem = str(error)
        # Handlers check only the mistakes that converters make. Other malformed operators, such as
        # one with too few axes, raise these in a handler's shape arithmetic.
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            problem = f"its inputs and options do not fit together ({error})"
        raise self.builder.refusal(f'cannot read "{op.name}" ({op.kind}): {problem}')


def _may_fail(op: Operation) -> bool:
    entry = entry_for(op.operator)
    may_be_empty = any(isinstance(x, Tensor) and x.info.is_dynamic for x in op.values)
    return entry is None or entry.may_fail or may_be_empty


def _dispatch(op: Operation) -> Sequence[Value]:
    entry = entry_for(op.operator)
    if entry is None:
        op.require(op.operator.is_custom, "nnplug cannot read it. Convert the model without it.")
        return _stand_in(op)
    if entry.by_parts and any(isinstance(value, Complex) for value in op.values):
        parts = (
            [getattr(value, part) if isinstance(value, Complex) else value for value in op.values]
            for part in ("real", "imaginary")
        )
        real, imaginary = (_several(entry.handler(evolve(op, values=values))) for values in parts)
        return [Complex(*map(op.tensor, pair)) for pair in zip(real, imaginary, strict=True)]
    return _several(entry.handler(op))


def _several(results: Value | Sequence[Value]) -> Sequence[Value]:
    return results if isinstance(results, Sequence) else [results]


def _stand_in(op: Operation) -> Sequence[Tensor]:
    """Leave a custom operator to whichever backend claims it."""
    layer = StandIn(
        domain="tflite.custom",
        name=op.kind,
        version=op.operator.version,
        attributes={"options": op.operator.custom_options},
        omitted=gaps(op.values),
        outputs=tuple(_stand_in_output(op, record) for record in op.outputs),
    )
    outputs = op.main_many(layer, *[op.tensor(value) for value in op.values if value is not None])
    op.translation.from_plugins.update(outputs)
    return outputs


def _stand_in_output(op: Operation, record: TensorRecord) -> TensorInfo:
    """Take the declared shape. Its open lengths are dynamic if any input has been resized."""
    unchanged = all(
        op.input(index).shape == op.declared(index).shape
        for index in range(len(op.values))
        if op.has(index)
    )
    return record.info if unchanged else record.info.with_shape(record.signature)


def _no_value(subgraph: Subgraph, index: int) -> ModelError:
    name = subgraph.tensors[index].name
    if writers := [op for op in subgraph.operators if index in op.outputs]:
        return ModelError(
            f'the tensor "{name}" is read before {writers[0].kind} writes it: the operators are '
            "out of order or form a cycle"
        )
    return ModelError(
        f'the constant "{name}" has no data. Either the file is damaged, or it keeps its weights '
        "in a way that is newer than this reader. Convert it with the weights inside."
    )
