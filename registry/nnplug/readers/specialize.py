"""From a model with symbolic shapes to a graph with static ones."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnplug.errors import ModelError
from nnplug.graphs.folding import Evaluate, FoldingBuilder
from nnplug.graphs.model import Model
from nnplug.graphs.probe import ProbeNeededError
from nnplug.graphs.symbolic import holds_lengths, length_values
from nnplug.graphs.tracer import Tracer
from nnplug.limits import Limits, require_within
from nnplug_spec import Array, Graph, Shape, Tensor, TensorInfo


def specialize(
    model: Model,
    shapes: Sequence[Shape],
    values: Mapping[str, Array],
    evaluate: Evaluate,
    limits: Limits,
    is_claimed: Callable[..., bool] = lambda *_: False,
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


def trace(
    model: Model,
    shapes: Sequence[Shape],
    values: Mapping[str, Array],
    make_builder: Callable[[], FoldingBuilder],
) -> tuple[Graph, Tracer]:
    """Translate the model with symbolic lengths in those shapes and values.

    The graph's outputs end with those that the tracer has measured.
    """
    while True:
        builder = make_builder()
        assert builder.tracer is not None
        known = len(builder.tracer.deciders)
        try:
            return _translate(model, shapes, values, builder), builder.tracer
        except ProbeNeededError:
            if len(builder.tracer.deciders) == known:
                raise


def _translate(
    model: Model, shapes: Sequence[Shape], values: Mapping[str, Array], builder: FoldingBuilder
) -> Graph:
    inputs = {}
    for spec, shape in zip(model.inputs, shapes, strict=True):
        inputs[spec.name] = tensor = builder.input(spec.name, shape, spec.dtype, spec.quantization)
        builder.reserve(tensor.info.nbytes, f'the input "{spec.name}"')
        require_within(builder.limits, "rank", len(shape), f'the input "{spec.name}"')
        if spec.name in values:
            if holds_lengths(values[spec.name]):
                inputs[spec.name] = builder.add(length_values(values[spec.name], spec.dtype))
                continue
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
    measured = builder.tracer.outputs if builder.tracer else {}
    return builder.build({name: outputs[name] for name in names} | measured)
