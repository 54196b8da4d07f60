"""Introspection of the `tflite` package's generated classes, and the fields that they lack."""

import functools
import re
from types import SimpleNamespace
from typing import Any, Final

import tflite
from flatbuffers.number_types import Int32Flags

from nnplug.errors import ModelError

_NOT_FIELDS = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|IsNone|Length|AsNumpy)")

# These are newer than the package, so their tables are read field by field.
BLOCKWISE_QUANTIZATION: Final = 2
"""A member of `QuantizationDetails`."""
STABLEHLO_CASE: Final = 209
"""A member of `BuiltinOperator`."""

_OPTIONS_NAMED_OTHERWISE: Final = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY"], "Reducer"),
    **dict.fromkeys(["REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}


def int32_field(table: Any, slot: int) -> int:
    """Read a field of a raw flatbuffers table by its position. An absent one is 0."""
    return int(table.GetSlot(4 + 2 * slot, 0, Int32Flags))


def int32_vector(table: Any, slot: int) -> Any:
    """Read a vector of a raw flatbuffers table by its position. An absent one is None."""
    offset = table.Offset(4 + 2 * slot)
    return table.GetVectorAsNumpy(Int32Flags, offset) if offset else None


def operator_code(table: Any) -> int:
    """Return the larger of the old 8-bit field and the new 32-bit one, as LiteRT does.

    The package's own `BuiltinCode` ignores the new field below 127, where a file may set no other.
    """
    return max(int(table.DeprecatedBuiltinCode()), int32_field(table._tab, 3))


def is_options_of(kind: str, table: Any) -> bool:
    """Whether a table is the type of options that an operator takes. LiteRT ignores any other."""
    expected = _OPTIONS_NAMED_OTHERWISE.get(kind, kind.replace("_", ""))
    return type(table).__name__.lower() == f"{expected}Options".lower()


def newer(what: str) -> ModelError:
    """Return the error for something that the schema in use does not define."""
    return ModelError(
        f"{what} is newer than this reader, which knows TFLite's schema {tflite.__version__}. "
        "Convert the model without it."
    )


@functools.cache
def names(enumeration: type) -> dict[int, str]:
    """Return the names of an enumeration's members, by value."""
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


@functools.cache
def accessors(name: str) -> dict[str, str]:
    """Return the method that reads each field of a table, by the field's name in the schema."""
    table = getattr(tflite, name)
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", method).lower(): (
            f"{method}AsNumpy" if hasattr(table, f"{method}AsNumpy") else method
        )
        for method in vars(table)
        if not _NOT_FIELDS.fullmatch(method)
    }


def has_unknown_fields(table: Any) -> bool:
    """Whether a table sets a field that the schema lacks, which would otherwise be ignored."""
    known = _field_count(type(table).__name__)
    # A later schema only appends fields, and few at a time.
    return any(table._tab.Offset(4 + 2 * slot) for slot in range(known, known + 4))


@functools.cache
def _field_count(table: str) -> int:
    """Count the fields, deprecated ones too. Only the table's `Start` function has that number."""
    counts: list[int] = []
    getattr(tflite, f"{table}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]
