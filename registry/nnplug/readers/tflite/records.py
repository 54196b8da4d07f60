"""A file's contents, as plain data in which every index is known to be in range."""

from collections.abc import Callable, Mapping
from typing import Any, Final

from attrs import frozen

from nnplug.errors import ModelError
from nnplug_spec import Array, DataType, LayerValidationError, Quantization, Shape, TensorInfo

OMITTED: Final = -1
"""The tensor index of an optional input that is left out."""

_TYPES: Final = {
    "FLOAT16": DataType.FLOAT16,
    "BFLOAT16": DataType.BFLOAT16,
    "FLOAT32": DataType.FLOAT32,
    "FLOAT64": DataType.FLOAT64,
    "BOOL": DataType.BOOLEAN,
    "INT4": DataType.SIGNED8,
    "INT8": DataType.SIGNED8,
    "INT16": DataType.SIGNED16,
    "INT32": DataType.SIGNED32,
    "INT64": DataType.SIGNED64,
    "UINT8": DataType.UNSIGNED8,
    "UINT16": DataType.UNSIGNED16,
    "UINT32": DataType.UNSIGNED32,
    "UINT64": DataType.UNSIGNED64,
}

MAX_RANK: Final = 16
"""Twice what TFLite's kernels take. Splitting every axis in two stays within numpy's 64."""

QUANTIZED_FORM: Final = {
    DataType.UNSIGNED8: DataType.QASYMM_U8,
    DataType.SIGNED8: DataType.QASYMM_S8,
    DataType.SIGNED16: DataType.QSYMM_S16,
}


@frozen(eq=False)
class SparseAxis:
    """One level of a sparse tensor: `length` entries each, or compressed rows."""

    length: int
    segments: Array | None
    indices: Array | None


@frozen(eq=False)
class Sparsity:
    """How a sparse tensor's values are laid out. `block_map` names the axes cut into blocks."""

    traversal_order: Shape
    block_map: Shape
    levels: tuple[SparseAxis, ...]


@frozen(eq=False, kw_only=True)
class BlockwiseWeights:
    """Integer weights in which each `block_size` elements along the last axis share a scale.

    An element stands for `(stored - zero_point) * scale`. All three borrow the file's bytes.
    """

    packed: "TensorRecord"
    """The stored integers. Four-bit ones lie two to a byte, the low half first."""

    scales: "TensorRecord"
    """One float for each block, in row-major order."""

    zero_points: "TensorRecord | None"
    block_size: int


@frozen(eq=False, kw_only=True)
class TensorRecord:
    """A tensor as declared. The shape of one that is computed is only a hint."""

    name: str
    type: str
    shape: Shape
    signature: Shape
    """The shape, with -1 for each length that may change."""

    has_rank: bool
    quantization: Quantization | None
    """Also present on wide integers such as biases, whose `dtype` is plain."""

    is_variable: bool
    data: Array | None
    sparsity: Sparsity | None
    blockwise: BlockwiseWeights | None = None
    """Present on blockwise weights, which the operators see as FLOAT32."""

    @property
    def dtype(self) -> DataType:
        """The element type. Four-bit integers are widened to eight."""
        if self.type not in _TYPES:
            raise ModelError(f'the tensor "{self.name}" is of type {self.type}, which cannot run')
        plain = _TYPES[self.type]
        return QUANTIZED_FORM.get(plain, plain) if self.quantization else plain

    @property
    def code(self) -> Quantization | None:
        """The quantization that goes with `dtype`."""
        return self.quantization if self.dtype.is_quantized else None

    @property
    def info(self) -> TensorInfo:
        """The declared shape, type and quantization."""
        try:
            return TensorInfo(self.shape, self.dtype, self.code)
        except LayerValidationError as error:
            raise ModelError(f'the tensor "{self.name}" is malformed: {error}') from None


@frozen(eq=False, kw_only=True)
class Operator:
    """One node. It is named after its first output."""

    kind: str
    is_custom: bool
    version: int
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any]
    """The builtin options, under the schema's names for them."""

    custom_options: bytes
    subgraphs: tuple[int, ...]
    """The subgraphs that it calls."""

    @property
    def is_branch(self) -> bool:
        """Whether it runs just one of its subgraphs, which its first input chooses."""
        return not self.is_custom and self.kind in ("IF", "STABLEHLO_CASE")


@frozen(eq=False)
class Subgraph:
    """Operators in the order in which they run."""

    tensors: tuple[TensorRecord, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@frozen(eq=False)
class Signature:
    """An entry point: a subgraph, and public names for its inputs and outputs."""

    subgraph: Subgraph
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@frozen(eq=False)
class ModelFile:
    """A whole file."""

    subgraphs: tuple[Subgraph, ...]
    signatures: Mapping[str, Signature]

    def reachable(
        self, start: Subgraph, follow: Callable[[Operator], bool] = lambda _: True
    ) -> list[Subgraph]:
        """Return `start` and all that it calls, at any depth, by the operators to `follow`."""
        found, seen = [start], {start}
        for subgraph in found:
            for operator in filter(follow, subgraph.operators):
                for index in operator.subgraphs:
                    if (called := self.subgraphs[index]) not in seen:
                        seen.add(called)
                        found.append(called)
        return found
