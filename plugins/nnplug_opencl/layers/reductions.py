"""Layers that look along whole axes."""

import math
from collections.abc import Mapping

from attrs import frozen

from nnplug_opencl.codegen.formulas import wrapping_type
from nnplug_opencl.codegen.indexing import coalesce, dense, flat_offset, names, offset
from nnplug_opencl.codegen.kernel import Argument, Kernel, Scratch, ceil_div, read_source
from nnplug_opencl.codegen.loops import Fold, for_each, loop
from nnplug_opencl.codegen.scalars import (
    c_type,
    centred,
    float_literal,
    from_real,
    from_steps,
    limits,
    literal,
    requantize,
    scale,
    to_real,
)
from nnplug_opencl.codegen.teams import for_each_row
from nnplug_opencl.layers.job import Job
from nnplug_opencl.target import Target
from nnplug_spec import (
    ArgMinMax,
    ArgMinMaxFunction,
    DataType,
    LayerNormalization,
    LogSoftmax,
    Reduce,
    ReduceOperation,
    RmsNormalization,
    Softmax,
    TensorInfo,
)

_LONG_ROW = 16
_LONG_COLUMN = 128
_PART = 16


def softmax(layer: Softmax | LogSoftmax, job: Job) -> list[Kernel]:
    """Find each row's peak, sum the powers, then scale them."""
    x, y = job.node.inputs[0], job.node.output
    length, inner = x.shape[layer.axis], dense(x.shape)[layer.axis]
    is_plain = isinstance(layer, Softmax)
    beta = layer.beta if isinstance(layer, Softmax) else 1.0
    defines: dict[str, int | str] = {
        "AT(j)": f"(row / {inner} * {length * inner} + row % {inner} + (j) * {inner})",
        "SCORE(j)": f"((float){centred(x.info, 'x[AT(j)]')})",
        "BETA": float_literal(beta * scale(x.info)),
        "STORED(real)": from_real(y.info, "real"),
        "LOGARITHM": not is_plain,
        "KEEPS_POWERS": is_plain and y.dtype is DataType.FLOAT32 and job.target.family == "cpu",
    }
    body, shape = read_source(__package__, "softmax.cl"), (x.info.size // length, length)
    return [for_each_row(job.target, "softmax", shape, body, {"x": x, "y": y}, defines, steps=8)]


def layer_normalization(layer: LayerNormalization | RmsNormalization, job: Job) -> list[Kernel]:
    """Scale each row, which a layer normalization first centres."""
    x, y = job.node.inputs[0], job.node.output
    shape = x.info.size // x.shape[-1], x.shape[-1]
    body = read_source(__package__, "layer_normalization.cl")
    arguments = {**dict(zip(("x", "scale", "bias"), job.node.inputs, strict=False)), "y": y}
    defines: dict[str, int | str] = {
        "CENTRES": isinstance(layer, LayerNormalization),
        "EPSILON": float_literal(layer.epsilon),
        "REAL(stored)": to_real(x.info, "(stored)"),
        "STORED(real)": from_real(y.info, "real"),
    }
    return [for_each_row(job.target, "normalize", shape, body, arguments, defines, steps=3)]


@frozen
class Reduction:
    """How `total` gathers the stored elements of one tensor, and is stored in another."""

    c_type: str
    start: str
    combine: str
    """An expression of `a` and `b`."""
    term: str
    """An expression of `stored`."""
    result: str

    @property
    def defines(self) -> dict[str, int | str]:
        """`COMBINE(a, b)` and `TERM(stored)`."""
        return {"COMBINE(a, b)": self.combine, "TERM(stored)": self.term}

    def fold(self, count: int, term: str, condition: str | None = None) -> Fold:
        """Gather the term for each `j` below `count` that meets the condition."""
        guard = f"if ({condition}) " if condition else ""
        step = f"{guard}total = COMBINE(total, {term});"
        loops = [loop("j", count)]
        return Fold(c_type=self.c_type, start=self.start, loops=loops, step=step, terms=count)


def reduction(
    operation: ReduceOperation, x: TensorInfo, y: TensorInfo, most: int, count: str
) -> Reduction:
    """Describe an operation on at most `most` elements. A mean divides by `count`."""
    dtype = x.dtype
    if operation in (ReduceOperation.MAX, ReduceOperation.MIN):
        is_max = operation is ReduceOperation.MAX
        combine = "MAX(a, b)" if is_max else "MIN(a, b)"
        start = literal(limits(dtype)[not is_max], dtype)
        if not dtype.is_float:
            return Reduction(c_type(dtype), start, combine, "(stored)", requantize(x, y, "total"))
        term = f"order_key({to_real(x, 'stored')}, {'INT_MAX' if is_max else 'INT_MIN'})"
        start = f"order_key({to_real(x, start)}, 0)"
        return Reduction("int", start, combine, term, from_real(y, "float_of(ordered(total))"))

    is_mean = operation is ReduceOperation.MEAN
    start, combine = ("1", "(a) * (b)") if operation is ReduceOperation.PROD else ("0", "(a) + (b)")
    if dtype.is_integer:
        sign = "unsigned" if dtype.numpy.kind == "u" else "signed"
        total = "ulong" if is_mean else wrapping_type(dtype)
        result = f"{sign}_div(total, {count})" if is_mean else "total"
        return Reduction(total, start, combine, f"({total})(stored)", from_real(y, result))
    divided = f"(float)total / ({count})" if is_mean else "(float)total"
    if dtype.is_float or operation is ReduceOperation.PROD:
        return Reduction("float", start, combine, to_real(x, "(stored)"), from_real(y, divided))
    total = "int" if most << 8 * dtype.numpy.itemsize < 2**31 else "long"
    result = from_steps(y, f"{divided} * {float_literal(scale(x) / scale(y))}")
    return Reduction(total, start, combine, centred(x, "(stored)"), result)


def reduce(layer: Reduce, job: Job) -> list[Kernel]:
    """Gather along long innermost runs as a team, and otherwise for many outputs at once."""
    x, y = job.node.inputs[0], job.node.output
    axes = list(zip(x.shape, job.strides(x), strict=True))
    kept = [axis for index, axis in enumerate(axes) if index not in layer.axes]
    lengths, steps = zip(*(axes[index] for index in layer.axes), strict=True)
    shape, (strides,) = coalesce(tuple(n for n, _ in kept), [tuple(step for _, step in kept)])
    count = math.prod(lengths)
    how = reduction(layer.operation, x.info, y.info, count, str(count))
    arguments: dict[str, Argument] = {"x": x, "y": y}

    def term(start: str, number: str = "j") -> str:
        return f"TERM(x[{start} + {flat_offset(number, lengths, steps)}])"

    target, outputs = job.target, y.info.size
    if strides[-1] != 1 and count > _LONG_ROW:
        along = term(flat_offset("row", shape, strides))
        return [_gather_rows(target, how, (outputs, count), along, arguments)]
    if target.family == "gpu" and count > _LONG_COLUMN and outputs < target.items_to_fill:
        # Too few outputs to fill the device: each gathers parts side by side, and then those.
        parts = ceil_div(count, _PART)
        totals = Scratch(how.c_type, 8 * parts * outputs)
        across = term(flat_offset("i1", shape, strides), f"i0 * {_PART} + j")
        fold = how.fold(_PART, across, f"i0 * {_PART} + j < {count}")
        store = f"totals[i1 * {parts} + i0] = total;"
        ends: dict[str, Argument] = {"x": x, "totals": totals}
        along = f"totals[row * {parts} + j]"
        return [
            for_each(
                target, "reduce", (parts, outputs), store, ends, fold=fold, defines=how.defines
            ),
            _gather_rows(target, how, (outputs, parts), along, {"totals": totals, "y": y}),
        ]
    at = names(len(shape))
    fold = how.fold(count, term(offset(at, strides)))
    store = f"y[{offset(at, dense(shape))}] = {how.result};"
    return [for_each(target, "reduce", shape, store, arguments, fold=fold, defines=how.defines)]


def _gather_rows(
    target: Target,
    how: Reduction,
    shape: tuple[int, int],
    term: str,
    arguments: Mapping[str, Argument],
) -> Kernel:
    body = (
        f"{how.c_type} total = {how.start};\n"
        f"EACH(j) total = COMBINE(total, {term});\n"
        f"POOL({how.c_type}, total, COMBINE);\n"
        f"if (IS_LEADER) y[row] = {how.result};"
    )
    return for_each_row(target, "reduce", shape, body, arguments, how.defines)


def arg_min_max(layer: ArgMinMax, job: Job) -> list[Kernel]:
    """Scan the axis. As in numpy, the first NaN wins."""
    x, y = job.node.inputs[0], job.node.output
    length, inner = x.shape[layer.axis], dense(x.shape)[layer.axis]
    no_better = "<=" if layer.function is ArgMinMaxFunction.MAX else ">="
    element = "float" if x.dtype.is_float else c_type(x.dtype)
    first, other = (
        to_real(x.info, stored) if x.dtype.is_float else stored
        for stored in ("x[start]", f"x[start + j * {inner}]")
    )
    statement = f"""
        const int start = i0 / {inner} * {length * inner} + i0 % {inner};
        {element} best = {first};
        int found = 0;
        for (int j = 1; j < {length}; j++) {{
            const {element} value = {other};
            if (!(value {no_better} best) && best == best) best = value, found = j;
        }}
        y[i0] = found;"""
    return [for_each(job.target, "arg_min_max", (y.info.size,), statement, {"x": x, "y": y})]
