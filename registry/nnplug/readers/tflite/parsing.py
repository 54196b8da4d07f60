"""Parsing a file's bytes into records. Every offset, length and index is checked."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tflite
from attrs import evolve

from nnplug.errors import ModelError
from nnplug.readers.tflite import schema
from nnplug.readers.tflite.records import (
    MAX_RANK,
    OMITTED,
    BlockwiseWeights,
    ModelFile,
    Operator,
    Signature,
    SparseAxis,
    Sparsity,
    Subgraph,
    TensorRecord,
)
from nnplug_spec import Array, LayerValidationError, Quantization, Shape

_T = TypeVar("_T")
_Kind: TypeAlias = tuple[str, bool, int]
"""An operator's name, whether it is a custom one, and its version."""

_SCHEMA_VERSION = 3
_TABLE_BYTES = 32
"""About what a small table takes in a file."""


def parse(data: bytes | memoryview) -> ModelFile:
    """Read and check a whole file. Constants stay where they are, as views of `data`."""
    if data[4:8] != b"TFL3":
        raise ModelError("this is not a TFLite file: it lacks the identifier TFL3")
    try:
        return _Parser(data).model()
    # The flatbuffers package has no verifier. These are what it raises for a bad offset.
    except (struct.error, IndexError, TypeError, ValueError, OverflowError) as error:
        raise _damaged("an offset points outside the file") from error


def _damaged(problem: str) -> ModelError:
    return ModelError(
        f"the TFLite file is truncated or damaged: {problem}. Download or convert it again."
    )


def _pick(items: Sequence[_T], index: int, what: str) -> _T:
    if not 0 <= index < len(items):
        raise _damaged(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


class _Parser:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self._root = tflite.Model.GetRootAs(data, 0)
        # Many offsets may point at one object, so a small file could expand without bound.
        self._budget = 4 * len(data)

    def model(self) -> ModelFile:
        root = self._root
        if root.Version() != _SCHEMA_VERSION:
            raise ModelError(
                f"the file has TFLite's format version {root.Version()}, not {_SCHEMA_VERSION}"
            )
        buffers = [self._buffer(table) for table in self._tables(root, "Buffers")]
        kinds = [self._kind(table) for table in self._tables(root, "OperatorCodes")]
        subgraphs = tuple(
            self._subgraph(table, buffers, kinds) for table in self._tables(root, "Subgraphs")
        )
        _pick(subgraphs, 0, "subgraph")
        signatures = {
            self._text(table.SignatureKey()): self._signature(table, subgraphs)
            for table in self._tables(root, "SignatureDefs")
        }
        return ModelFile(subgraphs, signatures)

    def _buffer(self, table: Any) -> Array | None:
        data = self._bytes(table.DataAsNumpy(), table.Offset(), table.Size())
        return data if data.size else None

    def _bytes(self, inline: Any, offset: int, size: int) -> Array:
        """Return bytes stored in the flatbuffer, or else after it, as in files of over 2 GB."""
        if isinstance(inline, np.ndarray) or offset <= 1:  # Offsets 0 and 1 mean "not set".
            return _vector(inline)
        if offset + size > len(self._data):
            raise _damaged(f"a buffer ends at byte {offset + size} of {len(self._data)}")
        return np.frombuffer(self._data, np.uint8, size, offset)

    def _kind(self, table: Any) -> _Kind:
        code = schema.operator_code(table)
        if code == tflite.BuiltinOperator.CUSTOM:
            return self._text(table.CustomCode()), True, table.Version()
        if code == schema.STABLEHLO_CASE:
            return "STABLEHLO_CASE", False, table.Version()
        unknown = f"operator code {code}, which is newer than this reader"
        return schema.names(tflite.BuiltinOperator).get(code, unknown), False, table.Version()

    def _subgraph(
        self, table: Any, buffers: Sequence[Array | None], kinds: Sequence[_Kind]
    ) -> Subgraph:
        tables = list(self._tables(table, "Tensors"))
        stored = [self._tensor(tensor, index, buffers) for index, tensor in enumerate(tables)]
        tensors = tuple(
            self._with_blocks(record, tensor.Quantization(), stored)
            for record, tensor in zip(stored, tables, strict=True)
        )
        return Subgraph(
            tensors,
            tuple(self._operator(op, tensors, kinds) for op in self._tables(table, "Operators")),
            self._indices(table.InputsAsNumpy(), tensors),
            self._indices(table.OutputsAsNumpy(), tensors),
        )

    def _tensor(self, table: Any, index: int, buffers: Sequence[Array | None]) -> TensorRecord:
        name = self._text(table.Name()) or f"tensor_{index}"
        type_name = schema.names(tflite.TensorType).get(table.Type())
        if type_name is None:
            raise schema.newer(f'the type {table.Type()} of the tensor "{name}"')
        shape = self._integers(table.ShapeAsNumpy())
        signature = self._integers(table.ShapeSignatureAsNumpy())
        if min(shape, default=0) < 0:
            raise _damaged(f'the tensor "{name}" has a negative length')
        if len(shape) > MAX_RANK:
            raise _damaged(f'the tensor "{name}" has {len(shape)} axes')
        is_integer = "INT" in type_name
        return TensorRecord(
            name=name,
            type=type_name,
            shape=shape,
            signature=signature if len(signature) == len(shape) else shape,
            has_rank=bool(shape) or table.HasRank(),
            quantization=self._quantization(table.Quantization(), name, shape, is_integer),
            is_variable=table.IsVariable(),
            # Buffer 0 is empty by convention, and a file may leave it out.
            data=_pick(buffers, table.Buffer(), "buffer") if table.Buffer() else None,
            sparsity=self._sparsity(table.Sparsity()),
        )

    def _with_blocks(
        self, record: TensorRecord, table: Any, tensors: Sequence[TensorRecord]
    ) -> TensorRecord:
        """Join blockwise weights to the other tensors that hold their scales and zero points."""
        if table is None or table.DetailsType() != schema.BLOCKWISE_QUANTIZATION:
            return record
        if (details := table.Details()) is None:
            raise _damaged(f'the blockwise tensor "{record.name}" has no scales')
        scales, zero_points, block_size = (schema.int32_field(details, slot) for slot in range(3))
        # The newer field `block_shape` overrides `block_size`.
        *outer, block_size = self._integers(schema.int32_vector(details, 3)) or [block_size]
        if any(length != 1 for length in outer):
            raise schema.newer(f'a block across several axes of the tensor "{record.name}"')
        # -1 means no zero points, but a writer that leaves the field out gives the index 0.
        has_zero_points = zero_points > 0 or (
            zero_points == 0
            and scales != 0
            and tensors[0] is not record
            and tensors[0].data is not None
            and tensors[0].shape == _pick(tensors, scales, "tensor").shape
        )
        weights = BlockwiseWeights(
            packed=record,
            scales=_pick(tensors, scales, "tensor"),
            zero_points=_pick(tensors, zero_points, "tensor") if has_zero_points else None,
            block_size=block_size,
        )
        return evolve(record, type="FLOAT32", blockwise=weights)

    def _quantization(
        self, table: Any, name: str, shape: Shape, is_integer: bool
    ) -> Quantization | None:
        if table is None or table.DetailsType() == schema.BLOCKWISE_QUANTIZATION:
            return None
        if table.DetailsType() == tflite.QuantizationDetails.CustomQuantization:
            raise ModelError(f'the tensor "{name}" has a custom quantization, which cannot run')
        if table.DetailsType() or schema.has_unknown_fields(table):
            raise schema.newer(f'the kind of quantization of the tensor "{name}"')
        scales = self._array(table.ScaleAsNumpy())
        zero_points = self._array(table.ZeroPointAsNumpy())
        if not is_integer or not scales.any():
            return None
        # Converters give a scale of 0 to a channel that is all zeros.
        scales = np.where(scales == 0, np.finfo(np.float32).tiny, scales)
        # Old converters copied the axis of a depthwise layer's weights to its bias.
        axis = table.QuantizedDimension() if len(shape) > 1 else 0
        try:
            return Quantization(scales, zero_points if zero_points.size else 0, axis)
        except LayerValidationError as error:
            raise _damaged(f'for the tensor "{name}", {error}') from None

    def _sparsity(self, table: Any) -> Sparsity | None:
        if table is None:
            return None
        levels = tuple(
            SparseAxis(
                level.DenseSize(),
                self._sparse_indices(level.ArraySegmentsType(), level.ArraySegments()),
                self._sparse_indices(level.ArrayIndicesType(), level.ArrayIndices()),
            )
            if level.Format() == tflite.DimensionType.SPARSE_CSR
            else SparseAxis(level.DenseSize(), None, None)
            for level in self._tables(table, "DimMetadata")
        )
        order = self._integers(table.TraversalOrderAsNumpy())
        return Sparsity(order, self._integers(table.BlockMapAsNumpy()), levels)

    def _sparse_indices(self, kind: int, union: Any) -> Array:
        table = _member(tflite.SparseIndexVector, kind, union)
        if table is None:
            raise _damaged("a sparse tensor has no indices")
        return self._array(table.ValuesAsNumpy())

    def _operator(
        self, table: Any, tensors: Sequence[TensorRecord], kinds: Sequence[_Kind]
    ) -> Operator:
        kind, is_custom, version = _pick(kinds, table.OpcodeIndex(), "operator code")
        outputs = self._indices(table.OutputsAsNumpy(), tensors)
        name = tensors[outputs[0]].name if outputs else kind
        options = self._options(table, kind, name)
        subgraphs = tuple(index for key, index in options.items() if "subgraph" in key)
        if kind == "STABLEHLO_CASE" and (branches := table.BuiltinOptions2()):
            subgraphs = self._integers(schema.int32_vector(branches, 0))
        for index in subgraphs:
            _pick(range(self._root.SubgraphsLength()), index, "subgraph")
        custom = self._bytes(
            table.CustomOptionsAsNumpy(),
            table.LargeCustomOptionsOffset(),
            table.LargeCustomOptionsSize(),
        )
        return Operator(
            kind=kind,
            is_custom=is_custom,
            version=version,
            name=name,
            inputs=self._indices(table.InputsAsNumpy(), tensors, optional=True),
            outputs=outputs,
            options=options,
            custom_options=self._array(custom).tobytes(),
            subgraphs=subgraphs,
        )

    def _options(self, operator: Any, kind: str, name: str) -> Mapping[str, Any]:
        tables = (
            _member(
                tflite.BuiltinOptions, operator.BuiltinOptionsType(), operator.BuiltinOptions()
            ),
            _member(
                tflite.BuiltinOptions2, operator.BuiltinOptions2Type(), operator.BuiltinOptions2()
            ),
        )
        table = next((table for table in tables if schema.is_options_of(kind, table)), None)
        if table is None:
            return {}
        if schema.has_unknown_fields(table):
            raise schema.newer(f'an option of "{name}" ({kind})')
        options = {}
        for field, method in schema.accessors(type(table).__name__).items():
            value = getattr(table, method)()
            if method.endswith("AsNumpy"):
                value = tuple(self._array(value).tolist())
            options[field] = self._text(value) if isinstance(value, bytes) else value
        return options

    def _signature(self, table: Any, subgraphs: Sequence[Subgraph]) -> Signature:
        subgraph = _pick(subgraphs, table.SubgraphIndex(), "subgraph")
        inputs, outputs = (
            {self._text(end.Name()): end.TensorIndex() for end in self._tables(table, field)}
            for field in ("Inputs", "Outputs")
        )
        for index in (*inputs.values(), *outputs.values()):
            _pick(subgraph.tensors, index, "tensor")
        return Signature(subgraph, inputs, outputs)

    def _tables(self, parent: Any, field: str) -> Iterator[Any]:
        count = getattr(parent, f"{field}Length")()
        self._spend(count * (_TABLE_BYTES if field != "Buffers" else 4))
        read: Callable[[int], Any] = getattr(parent, field)
        return map(read, range(count))

    def _indices(self, vector: Any, tensors: Sequence[object], *, optional: bool = False) -> Shape:
        indices = self._integers(vector)
        for index in indices:
            if not (optional and index == OMITTED):
                _pick(tensors, index, "tensor")
        return indices

    def _integers(self, vector: Any) -> Shape:
        return tuple(self._array(vector).tolist())

    def _array(self, vector: Any) -> Array:
        array = _vector(vector)
        self._spend(array.nbytes)
        return array

    def _text(self, raw: bytes | None) -> str:
        self._spend(len(raw or b""))
        return (raw or b"").decode(errors="replace")

    def _spend(self, nbytes: int) -> None:
        self._budget -= nbytes
        if self._budget < 0:
            raise _damaged("it describes more than its size can hold")


def _vector(value: Any) -> Array:
    """The generated classes give 0 for a vector that is absent."""
    return value if isinstance(value, np.ndarray) else np.empty(0, np.uint8)


def _member(union: type, kind: int, stored: Any) -> Any:
    """Open a union's table. There is none if it is absent or of a kind that the schema lacks."""
    name = schema.names(union).get(kind, "NONE")
    if stored is None or name == "NONE":
        return None
    table = getattr(tflite, name)()
    table.Init(stored.Bytes, stored.Pos)
    return table
