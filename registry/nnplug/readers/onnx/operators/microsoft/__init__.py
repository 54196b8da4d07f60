"""The operators of `com.microsoft` that ONNX Runtime's quantizers and optimizers write."""

from nnplug.readers.onnx.operators.microsoft import (  # noqa: F401
    attention,
    fused,
    packed,
    quantized,
)
