"""The translators, by family. Importing a family registers it."""

from nnplug.readers.onnx.operators import (  # noqa: F401
    attention,
    control_flow,
    convolution,
    creation,
    elementwise,
    indexing,
    linear,
    microsoft,
    ml,
    movement,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    signal,
)
