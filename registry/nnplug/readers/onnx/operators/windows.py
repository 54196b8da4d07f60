"""The sliding windows of convolution and pooling, along any number of axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator
from nnplug_spec import Array, DataLayout, Tensor


@frozen
class Window:
    """How a window slides along one axis of `length` elements."""

    length: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        """The length that the dilated kernel covers."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """The number of places that the window takes."""
        return (self.before + self.length + self.after - self.extent) // self.stride + 1

    def positions(self, op: Operator) -> Array:
        """Return the index that each element of the kernel reads in each place."""
        op.reserve_table([self.count, self.kernel])
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def padded(self, total: int, mode: str) -> "Window":
        """Share padding out between the ends, giving an odd element to the one that `mode` says."""
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return evolve(self, before=before, after=total - before)


def auto_pad(op: Operator) -> str:
    """Return the rule by which the node pads."""
    return str(op.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET")


def stated_windows(op: Operator, lengths: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    """Read the attributes for each spatial axis, leaving `auto_pad` aside."""
    rank = len(lengths)
    strides, dilations = (op.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (auto_pad(op) == "NOTSET" and op.get("pads")) or [0] * (2 * rank)
    require(
        0 < rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2,
        f"its kernel, strides, dilations and pads do not fit {rank} spatial axes",
    )
    require(min(lengths) > 0, "the spatial lengths must be known and positive")
    require(
        min(*kernel, *strides, *dilations) > 0, "kernel, strides and dilations must be positive"
    )
    require(min(pads) >= 0, "pads cannot be negative")
    fields = zip(lengths, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(*axis) for axis in fields]


def sliding_windows(op: Operator, x: Tensor, kernel: Sequence[int]) -> list[Window]:
    """Read the windows of a convolution or a pooling."""
    windows = stated_windows(op, x.shape[2:], kernel)
    if (mode := auto_pad(op)).startswith("SAME"):
        reaches = [(w.length - 1) // w.stride * w.stride + w.extent for w in windows]
        windows = [
            w.padded(max(n - w.length, 0), mode) for w, n in zip(windows, reaches, strict=True)
        ]
    # A backend may allocate the padded image, which with long strides far exceeds the result.
    padded = (*x.shape[:2], *(w.before + w.length + w.after for w in windows))
    op.reserve(x.info.with_shape(padded), "the padded input")
    return windows


def layer_fields(height: Window, width: Window) -> dict[str, Any]:
    """Return the fields that all window layers have."""
    return {
        "kernel": (height.kernel, width.kernel),
        "stride": (height.stride, width.stride),
        "dilation": (height.dilation, width.dilation),
        "padding": ((height.before, height.after), (width.before, width.after)),
        "data_layout": DataLayout.NCHW,
    }
