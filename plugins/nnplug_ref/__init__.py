"""CpuRef: every layer in plain numpy, written to be read. Other backends are checked against it."""

# Importing a family of layers registers its functions with the backend.
from nnplug_ref import (  # noqa: F401
    attention,
    blocks,
    convolution,
    detection,
    elementwise,
    linear,
    movement,
    onnx_operators,
    recurrent,
    reductions,
    resampling,
)
from nnplug_ref.backend import backend

__all__ = ["backend"]
