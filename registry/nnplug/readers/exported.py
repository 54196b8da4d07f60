"""A `torch.export.ExportedProgram` as a model, by way of PyTorch's own ONNX exporter."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Final

import ml_dtypes
import numpy as np
import torch
from attrs import frozen

from nnplug.errors import ModelError
from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.model import Model
from nnplug.limits import Limits
from nnplug.output.wording import shortened
from nnplug.readers.onnx import model as onnx_model
from nnplug_spec import Array, Tensor

_OPSET: Final = 23
"""The first in which attention and RMS normalisation are single operators."""
_REASON_WIDTH: Final = 300

# Else each export logs four warnings about operators that the program cannot contain.
logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(
    lambda record: "torchvision is not installed" not in record.getMessage()
)


@frozen
class Conversion:
    """A program in ONNX's operators. The weights stay outside, since protobuf holds only 2 GB."""

    graph: Model
    """It takes the weights as further inputs."""
    weights: Mapping[str, Array]
    program: torch.export.ExportedProgram
    """The program as it was translated, after PyTorch's decompositions."""

    def model(self, constants: Mapping[str, Array]) -> Model:
        """Return a model in which the weights, and these other inputs, are constants."""
        return _WithConstants(self.graph, {**self.weights, **constants})


class _WithConstants(Model):
    def __init__(self, model: Model, constants: Mapping[str, Array]) -> None:
        self._model = model
        # Copied, since PyTorch may write to its tensors while plans are still to be made.
        self._constants = {name: np.array(array, order="C") for name, array in constants.items()}
        self.inputs = tuple(spec for spec in model.inputs if spec.name not in constants)
        self.outputs = model.outputs

    def translate(
        self, builder: FoldingBuilder, inputs: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        constants = {n: builder.constant(array, name=n) for n, array in self._constants.items()}
        return self._model.translate(builder, {**inputs, **constants})


def read(program: torch.export.ExportedProgram, limits: Limits) -> Model:
    """Read a program, with its parameters as they are now."""
    if (conversion := convert(program, limits)) is None:
        raise ModelError("the program returns no tensor.")
    return conversion.model({})


def convert(program: torch.export.ExportedProgram, limits: Limits) -> Conversion | None:
    """Translate a program, unless it has no effect. Raise for what ONNX would get wrong."""
    _require_translatable(program)
    with exporting():
        # The host folds and fuses for itself, so the exporter's optimiser would only take time.
        exported = torch.onnx.export(program, opset_version=_OPSET, optimize=False, verbose=False)
    signature = exported.exported_program.graph_signature
    if written := [spec.target for spec in signature.output_specs if "MUTATION" in spec.kind.name]:
        raise ModelError(
            f"it writes to {written[0]} in place, and a network only reads its inputs."
        )
    graph = exported.model.graph
    if not graph.outputs:
        return None
    weights = {}
    for name in list(graph.initializers):
        value = graph.initializers.pop(name)
        weights[name], value.const_value = value.const_value.numpy(), None
        graph.inputs.append(value)
    model = onnx_model.read(exported.model_proto, None, limits)
    return Conversion(model, weights, exported.exported_program)


@contextmanager
def exporting() -> Iterator[None]:
    """Report a failure of PyTorch's exporters, which may be of any class, by its first cause."""
    try:
        with warnings.catch_warnings():
            # They are about PyTorch's own use of its internals.
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise ModelError(f"PyTorch cannot export it: {shortened(reason, _REASON_WIDTH)}") from error


def to_array(tensor: torch.Tensor) -> Array:
    """Return a tensor's elements, in the same memory if that is the host's."""
    is_bfloat16 = tensor.dtype is torch.bfloat16
    array: Array = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
    return array.view(ml_dtypes.bfloat16) if is_bfloat16 else array


def to_tensor(array: Array) -> torch.Tensor:
    """Return a tensor in the array's memory."""
    if array.dtype.type is ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def operator_calls(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    """Yield each call of an operator, including those in branches and loops."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if hasattr(node.target, "tags"))


def _require_translatable(program: torch.export.ExportedProgram) -> None:
    for node in operator_calls(program):
        if _is_random(node):
            raise ModelError(
                f"{node.target} draws from PyTorch's random generator. If it is dropout, call "
                "the module's eval()."
            )
        if node.target is torch.ops.aten.as_strided.default:
            raise ModelError(f"{node.target} depends on how PyTorch lays a tensor out in memory.")


def _is_random(node: torch.fx.Node) -> bool:
    """Dropout, attention and recurrent layers carry the tag even when their dropout is off."""
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    schema = node.target._schema.arguments
    given = {argument.name: argument.default_value for argument in schema}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    rate = given.get("p") if "train" in given else None
    rate = given.get("dropout_p", given.get("dropout", rate))
    return given.get("train", given.get("training")) is not False and rate != 0
