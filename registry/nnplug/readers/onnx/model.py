"""An ONNX file as a `Model`."""

import collections
from collections.abc import Mapping, Sequence

import onnx
from google.protobuf.message import DecodeError

from nnplug.errors import ModelError
from nnplug.graphs.file_arrays import MappedFile, StoredFile
from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.model import Model
from nnplug.graphs.signature import TensorSpec
from nnplug.graphs.stand_ins import STANDARD
from nnplug.limits import Limits
from nnplug.readers.onnx.draft import Draft
from nnplug.readers.onnx.limits import MAX_RANK
from nnplug.readers.onnx.operator import as_tensor
from nnplug.readers.onnx.operators.ml.registration import refuse_strings, zipped_classes
from nnplug.readers.onnx.structure import (
    OnnxGraph,
    domain_name,
    parse_function,
    parse_graph,
    parse_opsets,
    text,
)
from nnplug.readers.onnx.survey import Functions, survey
from nnplug.readers.onnx.tensors import DATA_TYPES, Origin, Place, TensorReader, type_name
from nnplug.readers.onnx.translation import Scope, Translation
from nnplug.readers.onnx.wire import without_large_initializers
from nnplug_spec import DataType, LayerValidationError, Tensor

_DAMAGED = "the ONNX model is truncated or damaged. Download or export it again."


def decode(data: bytes) -> onnx.ModelProto:
    """Parse a file's bytes, which can then be dropped."""
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(_DAMAGED) from None
    return proto


def read_large(file: StoredFile, origin: Origin, limits: Limits) -> Model:
    """Read a model, and leave its large initializers in the file."""
    try:
        rest, places = without_large_initializers(
            file.data if isinstance(file, MappedFile) else memoryview(file.map())
        )
    except LookupError:
        raise ModelError(_DAMAGED) from None
    return read(decode(rest), origin, limits, [(file, span) if span else None for span in places])


def read(
    proto: onnx.ModelProto, origin: Origin, limits: Limits, places: Sequence[Place | None] = ()
) -> Model:
    """Read a model. Its `origin` is where its external data is sought.

    `places` says where the bytes lie of each initializer that has had them cut out.
    """
    opsets = parse_opsets(proto.opset_import)
    if not proto.graph.output or not opsets:
        missing = "opset" if proto.graph.output else "outputs"
        raise ModelError(f"the ONNX model has no {missing}: it may be truncated or damaged.")
    if opsets.get(STANDARD, 0) > (newest := onnx.defs.onnx_opset_version()):
        raise ModelError(
            f"the model uses opset {opsets[STANDARD]}, but onnx {onnx.__version__} knows only "
            f"those up to {newest}. Upgrade the onnx package, or export for an earlier opset."
        )
    tensors = TensorReader(origin, limits)
    functions = {
        (domain_name(f.domain), text(f.name), text(f.overload)): parse_function(f, tensors)
        for f in proto.functions
    }
    model = OnnxModel(parse_graph(proto.graph, tensors, places=places), opsets, functions)
    model.external_files = tensors.opened
    return model


class OnnxModel(Model):
    """A graph whose every operator can be read, or left to a plugin."""

    def __init__(self, graph: OnnxGraph, opsets: Mapping[str, int], functions: Functions) -> None:
        refuse_strings(graph)
        survey(graph, opsets, functions)
        if len(set(graph.inputs)) < len(graph.inputs):
            raise ModelError("two of the model's inputs share a name")
        self._graph = graph
        self._opsets = opsets
        self._functions = functions
        self.inputs = tuple(self._spec("input", name) for name in graph.inputs)
        self.outputs = tuple(self._spec("output", name) for name in dict.fromkeys(graph.outputs))

    def translate(
        self, builder: FoldingBuilder, inputs: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        tensors = [inputs[spec.name] for spec in self.inputs]
        symbols = {
            symbol: length
            for spec, tensor in zip(self.inputs, tensors, strict=True)
            for symbol, length in zip(spec.shape or (), tensor.shape, strict=False)
            if isinstance(symbol, str) and symbol != "?"
        }
        draft = Draft(builder, tensors)
        scope = Scope(collections.ChainMap(), self._opsets, {})
        results = Translation(draft, self._functions, symbols).graph(scope, self._graph, tensors)
        values = dict(zip(self._graph.outputs, results, strict=True))
        outputs = {}
        for spec in self.outputs:
            try:
                outputs[spec.name] = tensor = as_tensor(values[spec.name])
            except LayerValidationError as error:
                raise ModelError(f'cannot read the output "{spec.name}": {error}') from None
            if tensor.dtype is not spec.dtype:
                raise ModelError(
                    f'the model says that its output "{spec.name}" is {spec.dtype.numpy}, '
                    f"but its operators give {tensor.dtype.numpy}"
                )
        return draft.commit(outputs)

    def _spec(self, role: str, name: str) -> TensorSpec:
        subject = f'the model\'s {role} "{name}"'
        stated = self._graph.types.get(name)
        if stated is None:
            raise ModelError(f"{subject} has no type. onnx.shape_inference may be able to add it.")
        if stated.kind != "tensor":
            if classes := zipped_classes(self._graph, name):
                return TensorSpec(name, ("?", classes), DataType.FLOAT32)
            raise ModelError(f"{subject} is of the kind {stated.kind}; only tensors are supported")
        if stated.element_type not in DATA_TYPES:
            raise ModelError(f"{subject} has the unsupported type {type_name(stated.element_type)}")
        if len(stated.shape or ()) > MAX_RANK:
            raise ModelError(f"{subject} has more than {MAX_RANK} axes")
        return TensorSpec(name, stated.shape, DATA_TYPES[stated.element_type])
