"""The reader of TensorFlow Lite (LiteRT) files."""

from collections.abc import Mapping

from nnplug.graphs.model import Model
from nnplug.readers.tflite import operators  # noqa: F401  Importing it fills the table.
from nnplug.readers.tflite.model import TfliteModel
from nnplug.readers.tflite.parsing import parse
from nnplug.readers.tflite.table import TABLE


def read(data: bytes | memoryview, signature: str | None = None) -> Model:
    """Read a file's bytes, which the model's weights go on to borrow.

    With no `signature`, the model is the first subgraph under its tensors' own names.
    """
    return TfliteModel(parse(data), signature)


def supported_operators() -> Mapping[str, str]:
    """Return each operator that can be read, with a note on how, or an empty one."""
    return {name: entry.note for (_, name), entry in sorted(TABLE.items())}
