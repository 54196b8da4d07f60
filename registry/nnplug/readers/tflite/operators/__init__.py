"""The translation of each operator, by family. Importing a module registers its handlers."""

from nnplug.readers.tflite.operators import (  # noqa: F401
    control,
    detection,
    elementwise,
    indexing,
    mediapipe,
    movement,
    random_bits,
    recurrent,
    reductions,
    resizing,
    shapes,
    spatial,
    spectral,
    stablehlo,
    warping,
    weighted,
)
