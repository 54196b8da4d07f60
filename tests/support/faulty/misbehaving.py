"""A kernel whose formula is right, and that breaks the contract around it."""

import ctypes
import os
import threading

import numpy as np
from numpy.lib.stride_tricks import as_strided

import nnplug_spec as spec
from nnplug_spec import Array
from nnplug_spec.tensors import dense_strides
from support.faulty.parts import ID, faults


def leaky_relu(flaw: str | None) -> object:
    backend = spec.ArrayBackend(ID)
    rule = {"function": spec.ActivationFunction.LEAKY_RELU, "in_place": True, "strided": True}

    @backend.implements(spec.Activation, **rule)
    def activate(layer: spec.Activation, x: Array, *, info: spec.WorkloadInfo, out: Array) -> None:
        _stumble(flaw, x)
        if flaw == "strides_ignored":
            x = as_strided(x, strides=dense_strides(x.shape, x.itemsize))
        if flaw == "first_stride_derived" and x.ndim > 3:
            x = as_strided(x, strides=(x.shape[1] * x.strides[1], *x.strides[1:]))
        if flaw == "result_kept_from_the_first_run":
            x = info.shared("x", x.copy)
        if flaw == "workspace_shared_by_threads":
            workspace = info.shared("workspace", lambda: np.empty_like(x))
            workspace[...] = x
            x = workspace
        below = layer.alpha * np.minimum(x, 0)
        if flaw == "reads_an_input_it_wrote_over":
            np.maximum(x, 0, out=out)
            below = layer.alpha * np.minimum(x, 0)
        if flaw == "adds_to_an_output_it_never_cleared":
            out += np.maximum(x, 0) + below
            return
        out[...] = np.maximum(x, 0) + below
        if flaw == "input_used_as_workspace" and not np.shares_memory(x, out):
            info.inputs[0].map()[...] = below
        if flaw == "writes_past_the_end" and out.size % 4 and out.flags.c_contiguous:
            ctypes.memset(out.ctypes.data + out.nbytes, 0, out.itemsize)

    return backend


def crash() -> None:
    """Read through a null pointer."""
    ctypes.string_at(0)


def _stumble(flaw: str | None, x: Array) -> None:
    if x.ndim == 3 and flaw == "segfaults":
        crash()
    if x.ndim == 3 and flaw == "hangs":
        threading.Event().wait()
    if x.ndim == 3 and flaw == "exits":
        print("driver: fatal error 7", flush=True)
        os._exit(0)
    if x.ndim == 0 and flaw == "raises_on_scalars":
        len(x)


FAULTS = faults(
    leaky_relu,
    "rule Activation",
    strides_ignored="wrong",
    first_stride_derived="wrong",
    result_kept_from_the_first_run="wrong",
    workspace_shared_by_threads="wrong",
    reads_an_input_it_wrote_over="wrong",
    adds_to_an_output_it_never_cleared="unwritten",
    input_used_as_workspace="input-changed",
    writes_past_the_end="overrun",
    segfaults="crash",
    exits="crash",
    hangs="hang",
    raises_on_scalars="error",
)
