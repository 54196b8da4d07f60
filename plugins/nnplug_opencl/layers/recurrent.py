"""The long short-term memory: one product for all the inputs, then a kernel that walks time."""

import math

import numpy as np

from nnplug_opencl.codegen.kernel import (
    Argument,
    Kernel,
    Packed,
    read_source,
    through_scratch,
)
from nnplug_opencl.codegen.scalars import c_type, float_literal, scale, zero_point
from nnplug_opencl.codegen.teams import for_each_row
from nnplug_opencl.layers.job import Job
from nnplug_opencl.layers.products import sums_of
from nnplug_spec import Array, Lstm, Node, Tensor

_GATE_STEP = 2.0**-12
_UNIT_STEP = 2.0**-15


def lstm(layer: Lstm, job: Job) -> list[Kernel]:
    """Run the sequences of a batch side by side."""
    x, weights, recurrent, bias, hidden, cell = job.node.inputs
    (batch, time, _), units = x.shape, hidden.shape[1]
    quantized = x.dtype.is_quantized

    first, sums = sums_of(x, weights, bias, job.target)
    step_sums = Tensor("step sums", sums.info.with_shape((batch, 4 * units)))

    arguments: dict[str, Argument] = {
        "projected": sums,
        "recurrent_sums": step_sums,
        "recurrent": recurrent,
        "first_hidden": hidden,
        "first_cell": cell,
        **dict(zip(("sequence", "last_hidden", "last_cell"), job.node.outputs, strict=True)),
    }
    weight = "recurrent[(gate) * LENGTH + (k)]"
    if (value := recurrent.value) is not None:
        arguments["recurrent"] = Packed(
            c_type(recurrent.dtype), lambda: value.T, layout="transposed", weights=recurrent
        )
        weight = "recurrent[(k) * GATES + (gate)]"
    limit = layer.cell_clip if layer.cell_clip > 0 else math.inf
    low, high = float_literal(-limit), float_literal(limit)
    if quantized:
        arguments |= _fixed_point_tables(job.node)
        weight = f"({weight} - zeros[gate])"
        steps = int(min(limit / scale(cell.info), 2**15 - 1))
        low, high = f"({-steps if layer.cell_clip > 0 else -(2**15)})", str(steps)
    defines: dict[str, int | str] = {
        "TIME": time,
        "QUANTIZED": quantized,
        "SUM": c_type(sums.dtype),
        "HIDDEN": c_type(hidden.dtype),
        "HIDDEN_ZERO": zero_point(hidden.info),
        "CELL": c_type(cell.dtype),
        "CELL_LOW": low,
        "CELL_HIGH": high,
        "RECURRENT(k, gate)": weight,
    }
    body, work = read_source(__package__, "lstm.cl"), 4 * units * time
    walk = for_each_row(job.target, "lstm", (batch, units), body, arguments, defines, steps=work)
    return through_scratch(through_scratch([*first, walk], sums), step_sums)


def _fixed_point_tables(node: Node) -> dict[str, Argument]:
    """Return TFLite's arithmetic as tables: a recurrence would compound any other rounding."""
    x, weights, _, _, hidden, cell = (tensor.info for tensor in node.inputs)
    weights_code, recurrent_code = (t.require_quantization() for t in node.inputs[1:3])
    gates = weights.shape[0]
    factors = np.concatenate(
        [
            np.broadcast_to(weights_code.scales, gates) * (scale(x) / _GATE_STEP),
            np.broadcast_to(recurrent_code.scales, gates) * (scale(hidden) / _GATE_STEP),
            [_UNIT_STEP**2 / scale(cell), _UNIT_STEP**2 / scale(hidden)],
        ]
    ).clip(max=2.0**16)
    shifts = np.minimum(31 - np.frexp(factors)[1], 62)
    zeros = np.broadcast_to(recurrent_code.zero_points, gates)

    def activations() -> Array:
        stored = np.arange(-(2**15), 2**15)
        gate = stored * _GATE_STEP
        real = np.stack([1 / (1 + np.exp(-gate)), np.tanh(gate), np.tanh(stored * scale(cell))])
        nearest = np.trunc(real / _UNIT_STEP + np.copysign(0.5, real))
        return np.asarray(nearest.clip(max=2**15 - 1), np.int16)

    return {
        "multipliers": Packed("long", lambda: np.ceil(np.ldexp(factors, shifts)).astype(np.int64)),
        "shifts": Packed("int", lambda: shifts.astype(np.int32)),
        "zeros": Packed("int", lambda: zeros.astype(np.int32)),
        "tables": Packed("short", activations),
    }
