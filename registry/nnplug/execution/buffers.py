"""What callers pass as inputs and outputs: host arrays in any guise, and device arrays."""

import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from attrs import frozen

from nnplug.errors import InputError
from nnplug.graphs.signature import TensorSpec, require_known
from nnplug_spec import Array, DmaBuf, Shape, Tensor

_DLPACK_HOST = (1, 3, 11, 13)
"""Plain memory, that pinned by CUDA or ROCm, and CUDA's managed memory: numpy reads all four."""


@runtime_checkable
class DeviceArray(Protocol):
    """An array in a device's memory, with the methods that pyopencl's have."""

    shape: Shape
    dtype: np.dtype[Any]

    def get(self) -> Array:
        """Copy it to the host."""

    def set(self, array: Array) -> object:
        """Fill it from the host."""


@frozen(eq=False)
class ImportedBuffer:
    """A buffer that stays imported between runs. `Network.import_buffer` makes one."""

    memory: Array | DeviceArray
    _descriptor: DmaBuf | None = None
    """The same bytes by file descriptor, if `memory` is a mapping of one."""

    @property
    def shape(self) -> Shape:
        """The buffer's shape."""
        return self.memory.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The buffer's element type."""
        return self.memory.dtype


Buffer: TypeAlias = Array | DeviceArray | ImportedBuffer


def memory_of(buffer: Buffer) -> Array | DeviceArray:
    """The array itself."""
    return buffer.memory if isinstance(buffer, ImportedBuffer) else buffer


def on_host(buffer: Buffer) -> Array:
    """The buffer's contents, copied only if they are on a device."""
    memory = memory_of(buffer)
    return memory if isinstance(memory, np.ndarray) else memory.get()


def store(values: Array, buffer: Buffer) -> None:
    """Copy values into a buffer of any kind."""
    memory = memory_of(buffer)
    if isinstance(memory, np.ndarray):
        np.copyto(memory, values, casting="equiv")
    else:
        memory.set(np.ascontiguousarray(values).reshape(values.shape))


def may_overlap(first: Buffer, second: Buffer) -> bool:
    """Whether writing one buffer might change the other."""
    a, b = memory_of(first), memory_of(second)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    return a is b or getattr(a, "base_data", 0) == getattr(b, "base_data", 1)


def as_buffer(value: object, spec: TensorSpec, role: str) -> Buffer:
    """Return the caller's value as a buffer of the right element type, borrowed if it can be."""
    dtype = spec.dtype.numpy
    buffer = _borrow(value, spec, role)
    if buffer is None:
        if role == "output":
            raise InputError(
                f'the output "{spec.name}" needs an array, not {type(value).__name__}.'
            )
        buffer = _from_numbers(value, spec)
    if buffer.dtype != dtype and buffer.dtype.newbyteorder() != dtype:
        remedy = f"Convert it with .astype(np.{dtype})."
        if spec.quantization is not None and buffer.dtype.kind == "f":
            remedy = f"Quantize it first, with {spec.quantization}."
        raise InputError(f'the {role} "{spec.name}" is {buffer.dtype}, not {dtype}. {remedy}')
    return buffer


def map_descriptor(given: DmaBuf, name: str, tensor: Tensor, *, writable: bool) -> ImportedBuffer:
    """Map the caller's buffer, and keep a descriptor of our own, so that theirs may be closed."""
    info = tensor.info
    use, access = ("writing", mmap.ACCESS_WRITE) if writable else ("reading", mmap.ACCESS_READ)
    try:
        if given.fd < 0 or given.offset < 0 or info.is_dynamic:
            raise ValueError("it needs a static shape, and neither number may be negative")
        memory = mmap.mmap(given.fd, given.offset + info.nbytes, access=access)
        own = DmaBuf(os.dup(given.fd), given.offset)
    except (OSError, ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f'the descriptor for "{name}" cannot be mapped for {use} '
            f"{info.nbytes} bytes at the offset {given.offset}: {error}."
        ) from None
    weakref.finalize(own, os.close, own.fd)
    return ImportedBuffer(np.ndarray(info.shape, info.dtype.numpy, memory, given.offset), own)


def gather_inputs(specs: Sequence[TensorSpec], given: Mapping[str, object]) -> list[Buffer]:
    """Return a buffer for each input, in the model's order."""
    if not isinstance(given, Mapping):
        example = ", ".join(f'"{spec.name}": ...' for spec in specs)
        raise InputError(f"inputs go in a dict by name: run({{{example}}}).")
    require_known(specs, given, "input")
    if missing := [f'"{spec.name}" ({spec})' for spec in specs if spec.name not in given]:
        raise InputError(f"the model also needs the input {', '.join(missing)}.")
    return [as_buffer(given[spec.name], spec, "input") for spec in specs]


def gather_outputs(
    specs: Sequence[TensorSpec], outputs: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, Buffer]:
    """Return the buffers that the caller gave for some outputs, checked against their tensors."""
    if not isinstance(outputs, Mapping):
        raise InputError('outputs takes buffers by name: run(inputs, {"OUTPUT": array}).')
    require_known(specs, outputs, "output")
    buffers = {}
    for spec in (spec for spec in specs if spec.name in outputs):
        tensor = tensors[spec.name]
        if tensor.info.is_dynamic:
            raise InputError(f'the output "{spec.name}" takes no buffer: its shape varies.')
        actual = TensorSpec(spec.name, tensor.shape, tensor.dtype)
        buffers[spec.name] = buffer = as_buffer(outputs[spec.name], actual, "output")
        require_shape("output", spec.name, buffer, tensor.shape)
        if isinstance(memory := memory_of(buffer), np.ndarray) and not memory.flags.writeable:
            raise InputError(f'the buffer for the output "{spec.name}" is read-only.')
    return buffers


def require_shape(role: str, name: str, buffer: Buffer, shape: Shape) -> None:
    """Raise unless the caller's buffer has this shape."""
    if tuple(buffer.shape) != shape:
        raise InputError(
            f'the {role} "{name}" needs the shape {list(shape)}, not {list(buffer.shape)}.'
        )


def _borrow(value: Any, spec: TensorSpec, role: str) -> Buffer | None:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, ImportedBuffer | DeviceArray):
        return value
    if isinstance(value, DmaBuf):
        raise InputError(f'the {role} "{spec.name}" is a DmaBuf. Pass it to import_buffer first.')
    try:
        if hasattr(value, "__dlpack__"):
            if value.__dlpack_device__()[0] not in _DLPACK_HOST:
                raise BufferError("it is on a device. Move it to the CPU first")
            return np.from_dlpack(value)
        view = memoryview(value)
    except TypeError:
        return None
    except (BufferError, RuntimeError) as error:
        raise InputError(f'the {role} "{spec.name}" cannot be read: {error}.') from None
    array, shape, dtype = np.asarray(view), spec.static_shape, spec.dtype.numpy
    is_raw = view.format == "B" and view.ndim == 1 and view.contiguous
    if is_raw and shape is not None and view.nbytes == dtype.itemsize * np.prod(shape):
        return array.view(dtype).reshape(shape)
    return array


def _from_numbers(value: object, spec: TensorSpec) -> Array:
    """Python's numbers have no width, so give them the input's, as long as nothing is lost."""
    dtype = spec.dtype.numpy
    try:
        kind = np.asarray(value).dtype.kind
        if kind in ("biuf" if spec.dtype.is_float else "biu" if dtype.kind != "b" else "b"):
            return np.asarray(value, dtype)
    except (OverflowError, ValueError) as error:
        raise InputError(f'the input "{spec.name}" does not fit {spec}: {error}') from None
    raise InputError(f'the input "{spec.name}" needs an array of {spec}, not {value!r:.60}.')
