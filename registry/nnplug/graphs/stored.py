"""The stored form of a graph: a JSON document, with its arrays kept apart as raw bytes.

Reading it runs nothing and imports nothing: its names are looked up among the contract's own.
Users keep reproducers in this form, so every later release must read what this one writes. It uses
only names that the contract freezes. `docs/checking.md` specifies it.
"""

import contextlib
import enum
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

import attrs
import numpy as np

import nnplug_spec as spec
from nnplug_spec import Array, DataType, Error, Graph, Node, Tensor, TensorInfo

MAX_DOCUMENT_BYTES: Final = 64 << 20
MAX_ARRAY_BYTES: Final = 4 << 30
"""These stop a small file from unpacking to a huge one. Lowering one would refuse stored files."""

_RECORDS: Final = (*spec.LAYER_TYPES, spec.Quantization, spec.TensorInfo, spec.ViewsDescriptor)
_FIELD_TYPES: Final = [field.type for record in _RECORDS for field in attrs.fields(record)]
_ENUMS: Final = [kind for kind in _FIELD_TYPES if isinstance(kind, enum.EnumType)]
_CONTRACT_TYPES: Final[Mapping[str, Any]] = {kind.__name__: kind for kind in (*_RECORDS, *_ENUMS)}


class StoredFormError(Error):
    """A value cannot be stored, or a document is malformed. The message names the part."""


class UnknownNameError(StoredFormError):
    """A document names a type, a field or a member that this release does not have."""


@contextlib.contextmanager
def validating() -> Iterator[None]:
    """Turn whatever goes wrong in taking an untrusted document apart into a `StoredFormError`."""
    try:
        yield
    except StoredFormError:
        raise
    except KeyError as error:
        raise StoredFormError(f"it lacks {error}") from error
    except Exception as error:
        raise StoredFormError(str(error).rstrip(".")) from error


class Encoder:
    """Turns graphs and values into JSON's types, and collects their arrays.

    `types` are the attrs classes and enumerations that it takes besides the contract's.
    """

    def __init__(self, *types: type) -> None:
        self.arrays: dict[str, memoryview] = {}
        """The little-endian bytes of each array, under a name that is their hash."""
        self._types = {*_CONTRACT_TYPES.values(), *types}

    def graph(self, graph: Graph) -> dict[str, Any]:
        """Return the document of a graph. Layers refer to tensors by their index."""
        used = (tensor for node in graph.nodes for tensor in node.inputs + node.outputs)
        tensors = dict.fromkeys([*graph.inputs, *used, *graph.outputs.values()])
        index = {tensor: position for position, tensor in enumerate(tensors)}
        return {
            "tensors": list(map(self.tensor, tensors)),
            "layers": [
                {
                    "name": node.name,
                    "layer": self.value(node.layer),
                    "inputs": [index[tensor] for tensor in node.inputs],
                    "outputs": [index[tensor] for tensor in node.outputs],
                }
                for node in graph.nodes
            ],
            "inputs": [index[tensor] for tensor in graph.inputs],
            "outputs": [{"name": name, "tensor": index[t]} for name, t in graph.outputs.items()],
        }

    def tensor(self, t: Tensor) -> dict[str, Any]:
        """Return the document of one of a graph's tensors."""
        return {"name": t.name, "info": self.value(t.info), "value": self.value(t.value)}

    def value(self, value: Any) -> Any:
        """Return a value's document. What JSON lacks becomes an object whose `is` names it."""
        if isinstance(value, TensorInfo) and value.nbytes > MAX_ARRAY_BYTES:
            raise StoredFormError(f"the stored form cannot hold a tensor of {value}")
        if (kind := type(value)) in self._types:
            if isinstance(value, enum.Enum):
                return {"is": kind.__name__, "member": value.name}
            return {"is": kind.__name__, **self._items(attrs.asdict(value, recurse=False))}
        if isinstance(value, bytes):
            return {"is": "bytes", **self._array(np.frombuffer(value, np.uint8))}
        if isinstance(value, np.ndarray):
            return {"is": "array", **self._array(value)}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"is": "mapping", "items": self._items(value)}
        if isinstance(value, list | tuple):
            return list(map(self.value, value))
        if isinstance(value, np.generic):
            return self.value(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return {"is": "float", "value": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        raise StoredFormError(f"the stored form cannot hold a value of the type {kind.__name__}")

    def _items(self, items: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.value(item) for key, item in items.items()}

    def _array(self, array: Array) -> dict[str, Any]:
        try:
            dtype = DataType.from_numpy(array.dtype)
        except spec.LayerValidationError:
            raise StoredFormError(f"the stored form cannot hold {array.dtype} arrays") from None
        # Bytes are swapped as unsigned integers, because bfloat16 has no byte order in numpy.
        words = array.astype(dtype.numpy, copy=False).view(f"u{array.itemsize}")
        data = words.astype(f"<u{array.itemsize}", copy=False).ravel().view(np.uint8).data
        self.arrays[name := f"arrays/{hashlib.sha256(data).hexdigest()[:24]}"] = data
        return {"dtype": dtype.name, "shape": list(array.shape), "file": name}


class Decoder:
    """Reads what an `Encoder` with the same `types` wrote.

    `fetch` gets an array's name and expected size, and returns its bytes. They are not copied.
    """

    def __init__(self, fetch: Callable[[str, int], memoryview], *types: type) -> None:
        self._fetch = fetch
        self._types = {**_CONTRACT_TYPES, **{kind.__name__: kind for kind in types}}

    @validating()
    def graph(self, document: Any) -> Graph:
        """Return the graph, validated as any other is."""
        # A mapping, because a list would accept a negative index.
        tensors = dict(enumerate(map(self.tensor, document["tensors"])))
        nodes = [
            Node(
                str(layer["name"]),
                self.value(layer["layer"]),
                [tensors[index] for index in layer["inputs"]],
                [tensors[index] for index in layer["outputs"]],
            )
            for layer in document["layers"]
        ]
        outputs = {str(each["name"]): tensors[each["tensor"]] for each in document["outputs"]}
        return Graph(nodes, [tensors[index] for index in document["inputs"]], outputs)

    def tensor(self, document: Any) -> Tensor:
        """Return one of a graph's tensors."""
        info = _bounded(self.value(document["info"]))
        return Tensor(str(document["name"]), info, self.value(document["value"]))

    def value(self, document: Any) -> Any:
        """Return a value, with tuples for lists. Call it inside `validating`."""
        if isinstance(document, list):
            return tuple(map(self.value, document))
        if not isinstance(document, dict):
            return document
        match name := document["is"]:
            case "array":
                return self._array(document)
            case "bytes":
                return self._array(document).tobytes()
            case "mapping":
                return {key: self.value(item) for key, item in document["items"].items()}
            case "float":
                return float(document["value"])
        kind = self._types.get(name)
        fields = {key: self.value(item) for key, item in document.items() if key != "is"}
        if isinstance(kind, enum.EnumType):
            if fields["member"] in kind.__members__:
                return kind[fields["member"]]
        elif kind and fields.keys() <= attrs.fields_dict(kind).keys():
            return kind(**fields)
        raise UnknownNameError(f"it holds a form of {name} that this nnplug does not have")

    def _array(self, document: Any) -> Array:
        info = _bounded(TensorInfo(document["shape"], DataType[document["dtype"]]))
        data, width = self._fetch(document["file"], info.nbytes), info.dtype.numpy.itemsize
        words = np.frombuffer(data, f"<u{width}").astype(f"u{width}", copy=False)
        return words.view(info.dtype.numpy).reshape(info.shape)


def _bounded(info: TensorInfo) -> TensorInfo:
    if info.nbytes > MAX_ARRAY_BYTES:
        raise StoredFormError(f"a tensor of {info} is implausibly large")
    return info
