"""From a model with symbolic shapes to a graph with static ones."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import SupportsIndex

import numpy as np

from nnplug.errors import InputError, ModelError
from nnplug.execution.buffers import require_known
from nnplug.graphs.folding import Evaluate, FoldingBuilder
from nnplug.graphs.probe import ProbeNeededError
from nnplug.limits import Limits, require_within
from nnplug.readers.model import Model, TensorSpec
from nnplug_spec import Array, Graph, Node, Shape, Tensor, TensorInfo

_FREE = "?"


def specialize(
    model: Model,
    shapes: Sequence[Shape],
    values: Mapping[str, Array],
    evaluate: Evaluate,
    limits: Limits,
    is_claimed: Callable[[Node], bool] = lambda _: False,
) -> Graph:
    """Translate the model for a shape of each input, and for the values of some.

    The graph's inputs are the model's, then its states. So are its outputs. An input whose value
    is given stays in that list, whether or not anything reads it.
    """
    while True:
        builder = FoldingBuilder(
            evaluate, limits, model.shared_constants, model.needs_probe, is_claimed
        )
        try:
            return _translate(model, shapes, values, builder)
        except ProbeNeededError:
            if builder.probe:
                raise
            model.needs_probe = True


def _translate(
    model: Model, shapes: Sequence[Shape], values: Mapping[str, Array], builder: FoldingBuilder
) -> Graph:
    inputs = {}
    for spec, shape in zip(model.inputs, shapes, strict=True):
        inputs[spec.name] = tensor = builder.input(spec.name, shape, spec.dtype, spec.quantization)
        builder.reserve(tensor.info.nbytes, f'the input "{spec.name}"')
        require_within(builder.limits, "rank", len(shape), f'the input "{spec.name}"')
        if spec.name in values:
            value = np.array(values[spec.name], spec.dtype.numpy)
            if builder.probe:
                builder.probe.give(tensor, value)
            else:
                inputs[spec.name] = Tensor(spec.name, tensor.info, value)
    for state in model.states:
        info: TensorInfo = state.info
        inputs[state.input] = builder.input(state.input, info.shape, info.dtype, info.quantization)
    outputs = model.translate(builder, inputs)
    names = [spec.name for spec in model.outputs] + [state.output for state in model.states]
    if missing := [name for name in names if name not in outputs]:
        raise ModelError(f'nothing writes the output "{missing[0]}"')
    return builder.build({name: outputs[name] for name in names})


def check_shapes(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Check shapes against what the model states, and return the length of each named symbol."""
    symbols: dict[str, int] = {}
    for spec in specs:
        shape, stated = shapes.get(spec.name), spec.shape
        if shape is None or stated is None:
            continue
        if len(shape) != len(stated) or any(
            isinstance(wanted, int) and wanted != length
            for wanted, length in zip(stated, shape, strict=True)
        ):
            raise InputError(
                f'the input "{spec.name}" has the shape {list(shape)}, but the model takes {spec}. '
                + _shape_remedy(shape, stated)
            )
        for wanted, length in zip(stated, shape, strict=True):
            if isinstance(wanted, str) and wanted != _FREE:
                # Exporters reuse a name for axes that need not agree, so the layers judge that.
                symbols.setdefault(wanted, length)
    return symbols


def known_shapes(
    specs: Sequence[TensorSpec], given: Mapping[str, Iterable[SupportsIndex]]
) -> list[Shape | None]:
    """Return each input's shape as far as the caller and the model settle it."""
    require_known(specs, given, "input")
    shapes = {name: _as_shape(name, lengths) for name, lengths in given.items()}
    symbols = check_shapes(specs, shapes)
    result: list[Shape | None] = []
    for spec in specs:
        lengths = [symbols.get(n) if isinstance(n, str) else n for n in spec.shape or ()]
        settled = tuple(length for length in lengths if length is not None)
        is_settled = spec.shape is not None and len(settled) == len(lengths)
        result.append(shapes.get(spec.name, settled if is_settled else spec.default_shape))
    return result


def _as_shape(name: str, lengths: Iterable[SupportsIndex]) -> Shape:
    try:
        shape = tuple(map(operator.index, lengths))
    except TypeError:
        shape = (-1,)
    if min(shape, default=0) < 0:
        raise InputError(f'the shape of "{name}" must be whole numbers, not {lengths!r}.')
    return shape


def _shape_remedy(shape: Shape, stated: tuple[int | str, ...]) -> str:
    if len(shape) == len(stated) - 1 and shape == stated[1:]:
        return "Add the batch axis with x[None]."
    if len(shape) == len(stated) == 4 and sorted(map(str, shape[1:])) == sorted(
        map(str, stated[1:])
    ):
        return "Transpose it: the axes are in another order."
    return "Resize or reshape it."
