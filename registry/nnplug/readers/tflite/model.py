"""A TFLite file as a `Model`: its inputs, outputs and states, and the check that it can be read."""

from collections.abc import Iterable, Mapping

from nnplug.errors import ModelError
from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.model import Model
from nnplug.graphs.signature import TensorSpec
from nnplug.readers.tflite.records import ModelFile, Operator, Signature, Subgraph, TensorRecord
from nnplug.readers.tflite.state import find_states
from nnplug.readers.tflite.table import entry_for
from nnplug.readers.tflite.translation import Translation
from nnplug_spec import Tensor
from nnplug_spec.errors import did_you_mean


class TfliteModel(Model):
    """One signature of a file, or its first subgraph."""

    def __init__(self, file: ModelFile, signature: str | None) -> None:
        self._file = file
        self._entry = entry = _entry(file, signature)
        _require_supported(file, entry.subgraph)
        tensors = entry.subgraph.tensors
        self.inputs = tuple(_input(name, tensors[i]) for name, i in entry.inputs.items())
        self.outputs = tuple(_output(name, tensors[i]) for name, i in entry.outputs.items())
        try:
            self._states = find_states(file, entry.subgraph)
        except ValueError as error:  # numpy has no array of that shape.
            raise ModelError(f"a variable has an impossible shape: {error}") from None
        self.states = tuple(self._states.values())
        self._constants: dict[TensorRecord, Tensor] = {}

    def translate(
        self, builder: FoldingBuilder, inputs: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        entry = self._entry
        variables = {variable: inputs[state.input] for variable, state in self._states.items()}
        translation = Translation(self._file, builder, variables, self._constants)
        given = {index: inputs[name] for name, index in entry.inputs.items()}
        values = translation.run(entry.subgraph, given, list(entry.outputs.values()))
        outputs = {}
        for name, value in zip(entry.outputs, values, strict=True):
            if not isinstance(value, Tensor):
                raise ModelError(f'the output "{name}" is not a tensor of real numbers')
            outputs[name] = value
        for variable, state in self._states.items():
            outputs[state.output] = last = translation.variables[variable]
            if last.info != state.info:
                raise ModelError(
                    f'the variable "{variable.name}" is {state.info}, but would become '
                    f"{last.info}. A model with state runs only at the shapes in its file."
                )
        return outputs


def _entry(file: ModelFile, signature: str | None) -> Signature:
    if signature is None:
        first = file.subgraphs[0]
        return Signature(first, _by_name(first, first.inputs), _by_name(first, first.outputs))
    if signature not in file.signatures:
        known = ", ".join(f'"{name}"' for name in file.signatures) or "none"
        raise ModelError(
            f'the model has no signature "{signature}". It has {known}.'
            + did_you_mean(signature, file.signatures)
        )
    return file.signatures[signature]


def _by_name(subgraph: Subgraph, indices: Iterable[int]) -> dict[str, int]:
    named: dict[str, int] = {}
    for index in indices:
        name = subgraph.tensors[index].name
        while named.setdefault(name, index) != index:  # A file's names need not be unique.
            name = f"{name}#{index}"
    return named


def _require_supported(file: ModelFile, start: Subgraph) -> None:
    """Refuse a model that always runs a builtin operator with no translation.

    One inside a branch is refused only if that branch is taken. A plugin may claim a custom one.
    """
    always_run = file.reachable(start, lambda operator: not operator.is_branch)
    if all(op.is_custom or entry_for(op) for graph in always_run for op in graph.operators):
        return
    missing: dict[tuple[bool, str], list[Operator]] = {}
    for operator in (op for subgraph in file.reachable(start) for op in subgraph.operators):
        if entry_for(operator) is None:
            missing.setdefault((operator.is_custom, operator.kind), []).append(operator)
    lines = [
        f'  {kind}, at "{nodes[0].name}"'
        + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
        + (" (custom: it needs a backend that claims it)" if is_custom else "")
        for (is_custom, kind), nodes in sorted(missing.items())
    ]
    raise ModelError(
        "\n".join(
            ["the model has operators that nnplug cannot read:", *lines, "Convert it without them."]
        )
    )


def _lengths(record: TensorRecord) -> tuple[int | str, ...]:
    pairs = zip(record.shape, record.signature, strict=True)
    return tuple("?" if stated < 0 else length for length, stated in pairs)


def _input(name: str, record: TensorRecord) -> TensorSpec:
    info, lengths = record.info, _lengths(record)
    # Converters write 1 for any open length. That suits a batch axis, but no other.
    placeholders = ("?", 1) in zip(lengths[1:], info.shape[1:], strict=True)
    default = info.shape if "?" in lengths and not placeholders else None
    return TensorSpec(name, lengths, info.dtype, info.quantization, default_shape=default)


def _output(name: str, record: TensorRecord) -> TensorSpec:
    return TensorSpec(
        name, _lengths(record) if record.has_rank else None, record.dtype, record.code
    )
