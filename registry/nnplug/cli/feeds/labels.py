"""Class names from a file, and the best classes of an output."""

import ast
import codecs
import contextlib
import csv
import io
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from attrs import frozen

from nnplug.errors import InputError
from nnplug_spec import Array

_MAX_BYTES = 64 << 20
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_INDEXED = re.compile(r"""["']?(\d{1,9})["']?(?:\s*[:,;|=)]\s*|\.?\s+)(.+)""", re.ASCII)
_BACKGROUND = re.compile(r"[\W_]*(background|dummy|\?+)[\W_]*", re.IGNORECASE)
_UNPARSABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
_INDEX_HEADERS = ("index", "idx", "class_index", "class_id", "id")
_NAME_HEADERS = ("display_name", "label", "name", "class_name", "class")


@frozen
class Labels:
    """The lines of a labels file, by the index that each states or else by position."""

    names: Mapping[int, str]
    is_indexed: bool

    def for_classes(self, count: int) -> tuple[Mapping[int, str], str | None] | None:
        """Return a name by class, and what was assumed to get it. None if the labels do not fit."""
        names, indices = self.names, sorted(self.names)
        if self.is_indexed:
            # Detectors' lists leave gaps, and some leave out the background at 0.
            if indices[-1] == count - 1:
                return names, None
            if indices == list(range(1, count + 1)):
                shifted = {index - 1: name for index, name in names.items()}
                return shifted, "the labels are numbered from 1, and the classes from 0"
        ordered = [names[index] for index in indices]
        if self.is_indexed and indices != list(range(len(indices))):
            return None
        if len(ordered) != count:  # Then blank lines are not classes without a name.
            ordered = [name for name in ordered if name]
        if len(ordered) == count:
            return dict(enumerate(ordered)), None
        if len(ordered) == count + 1 and _BACKGROUND.fullmatch(ordered[0]):
            return dict(enumerate(ordered[1:])), f'the label "{ordered[0]}" has no class: skipped'
        return None


def read_labels(path: Path) -> Labels:
    """Read one label a line, with or without an index column, a table, or JSON."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        text = _decode(data)
    except OSError as error:
        raise InputError(f"{path}: cannot read the labels: {error.strerror}.") from None
    except UnicodeError:
        text = "\0"
    lines = [line.strip() for line in re.split(r"\r*\n|\r", text.rstrip("\x1a").rstrip())]
    filled = [line for line in lines if line]
    if "\0" in text or len(data) > _MAX_BYTES or not filled:
        raise InputError(f"{path}: it holds no labels. Give a text file with one label a line.")
    document = _document(text)
    if labels := _from_table(text) if document is None else _from_document(document):
        return labels
    if document is not None or path.suffix.lower() == ".json":
        raise InputError(
            f"{path}: it is not a JSON list of labels, nor an object from index to label. "
            "Give one of those, or one label a line."
        )
    for rows in (filled, filled[1:]):  # An index column may have a header.
        matches = [match for row in rows if (match := _INDEXED.fullmatch(row))]
        names = {int(match[1]): _unquoted(match[2]) for match in matches}
        # Labels such as "10 km/h" begin with numbers too, but those do not start from 0 or 1.
        if len(names) == len(rows) > 1 and min(names) <= 1:
            return Labels(names, is_indexed=True)
    return Labels(dict(enumerate(map(_unquoted, lines))), is_indexed=False)


def score_rows(scores: Array) -> Array | None:
    """Return a row of class scores for each item of the batch, if the array is of that kind."""
    lengths = [length for length in scores.shape[1:] if length != 1]
    if scores.ndim == 1 and scores.size > 1:
        return scores[None]
    if len(lengths) != 1 or not scores.size:
        return None
    return scores.reshape(-1, lengths[0])


def best_classes(row: Array, count: int) -> list[int]:
    """Return the indices of the highest scores. Ties go to the lower index, and NaN comes last."""
    return [int(index) for index in np.argsort(-row, kind="stable")[:count]]


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if b"\n\0" in data or b"\0\n" in data:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8").replace("\ufeff", "")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _document(text: str) -> object:
    """Parse JSON, or a Python literal, which is how ImageNet's labels often go round."""
    if text.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(*_UNPARSABLE), warnings.catch_warnings(action="ignore"):
                return parse(text.strip())
    return None


def _from_document(document: object) -> Labels | None:
    if isinstance(document, dict) and "id2label" in document:
        document = document["id2label"]
    if isinstance(document, list) and document:
        return Labels(dict(enumerate(map(_name, document))), is_indexed=False)
    if not isinstance(document, dict):
        return None
    return _indexed(list(document.items())) or _indexed([(i, n) for n, i in document.items()])


def _from_table(text: str) -> Labels | None:
    """Read a table whose header says which column has the indices, and which the names."""
    for delimiter in ",;\t":
        try:
            table = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            first, *rows = (row for row in table if any(cell.strip() for cell in row))
        except (csv.Error, ValueError):
            continue
        header = [cell.strip().lower().replace(" ", "_") for cell in first]
        index, name = (
            next((header.index(word) for word in words if word in header), None)
            for words in (_INDEX_HEADERS, _NAME_HEADERS)
        )
        if index is not None and name is not None and all(len(row) == len(first) for row in rows):
            return _indexed([(row[index].strip(), row[name]) for row in rows])
    return None


def _indexed(pairs: list[tuple[object, object]]) -> Labels | None:
    names = {int(str(i)): _name(name) for i, name in pairs if re.fullmatch(r"\d{1,9}", str(i))}
    return Labels(names, is_indexed=True) if names and len(names) == len(pairs) else None


def _name(value: object) -> str:
    """Keras gives each class as a list: its WordNet id, then its name."""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return "" if value is None else str(value).strip()


def _unquoted(label: str) -> str:
    """Undo what a spreadsheet adds: empty cells after a label, and quotes around one."""
    label = label.rstrip(",; \t") or label
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', label)
    return quoted[1].replace('""', '"') if quoted else label
