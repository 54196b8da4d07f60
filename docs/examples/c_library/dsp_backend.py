"""A backend over a C library, through ctypes."""

import ctypes
import functools
from ctypes import c_int, c_size_t, c_void_p

import numpy as np

import nnplug_spec as spec

FLOATS = np.ctypeslib.ndpointer(np.float32, flags="C_CONTIGUOUS")
LIBRARY = spec.Option("library", "libdsp.so", "The library's path", loads_code=True)

backend = spec.ArrayBackend(options=[LIBRARY])


@functools.cache
def open_library(path):
    library = ctypes.CDLL(path)
    # Without these, ctypes would pass and return pointers as 32-bit integers.
    library.dsp_create.argtypes = [c_int, c_int, FLOATS, FLOATS]
    library.dsp_create.restype = c_void_p
    library.dsp_run.argtypes = [c_void_p, c_size_t, FLOATS, FLOATS]
    library.dsp_destroy.argtypes = [c_void_p]
    return library


class Dense(spec.IDeviceResource):
    """A layer in the library's heap. The host releases it when its plan closes."""

    def __init__(self, library, weights, bias):
        self.library = library
        self.pointer = library.dsp_create(*weights.shape, weights, bias)
        if not self.pointer:
            raise MemoryError(f"no room for {weights.nbytes + bias.nbytes} bytes")

    def release(self):
        self.library.dsp_destroy(self.pointer)


@backend.implements(spec.FullyConnected, constant_inputs=["weights", "bias"])
def fully_connected(layer, x, weights, bias, *, info, setup, out):
    library = open_library(setup.options["library"])
    dense = info.shared("layer", lambda: Dense(library, weights, bias))
    library.dsp_run(dense.pointer, out.size // len(bias), x, out)
