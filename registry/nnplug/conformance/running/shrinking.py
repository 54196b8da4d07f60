"""Making a failing case as small as it can be while it still fails in the same way."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from attrs import evolve

from nnplug.conformance.cases import Case, Finding, Probe, Trial
from nnplug.conformance.editing import cut, rewired
from nnplug.conformance.oracle import Oracle
from nnplug_spec import Error, Graph, Layer, Node, Quantization, StandIn, Tensor, WindowLayer

_Axis = tuple[Tensor, int]
_MOST_LINKED_AXES = 6


def shrink(
    case: Case, finding: Finding, run: Callable[[Case], object], oracle: Oracle, budget: int
) -> tuple[Case, Finding]:
    """Try at most `budget` simpler cases, and return the last that failed, with its finding."""
    stages = (_simpler_probe, _fewer_trials, _fewer_layers, _fewer_runs, _simpler_layers, _shorter)
    for stage in (*stages, _simpler_probe, _simpler_layers, _shorter):
        candidates = stage(case, oracle)
        while budget > 0 and (candidate := next(candidates, None)) is not None:
            budget -= 1
            outcome = run(candidate)
            if isinstance(outcome, Finding) and outcome.kind is finding.kind:
                case, finding = candidate, outcome
                candidates = stage(case, oracle)
    return case, finding


def _simpler_probe(case: Case, _: Oracle) -> Iterator[Case]:
    if case.trials and case.probe is not Probe.DENSE:
        yield evolve(case, probe=Probe.DENSE)


def _fewer_trials(case: Case, _: Oracle) -> Iterator[Case]:
    for size in range(1, min(len(case.trials), 3)):
        yield from (evolve(case, trials=some) for some in itertools.combinations(case.trials, size))


def _fewer_runs(case: Case, _: Oracle) -> Iterator[Case]:
    for trial in case.trials if len(case.trials) == 1 else ():
        feeds = trial.feeds
        fewer = [(feed,) for feed in feeds] + [feeds[:2]]
        for some in (some for some in fewer if len(some) < len(feeds)):
            yield evolve(case, trials=(evolve(trial, feeds=some),))


def _fewer_layers(case: Case, oracle: Oracle) -> Iterator[Case]:
    if len(case.trials) != 1 or len(case.trials[0].graph.nodes) == 1:
        return
    (trial,) = case.trials
    nodes = trial.graph.nodes
    values = [oracle.values(nodes, trial.values(feed)) for feed in trial.feeds]
    tails = [nodes[-length:] for length in (1, 2, 3, 4, 8) if length < len(nodes)]
    halves = [nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]]
    without_one = [nodes[:index] + nodes[index + 1 :] for index in range(len(nodes))]
    for some in dict.fromkeys([*tails, *halves, *without_one]):
        with contextlib.suppress(Error):
            if (smaller := cut(trial, some, values)).nodes:
                yield evolve(case, trials=(smaller,))


def _simpler_layers(case: Case, _: Oracle) -> Iterator[Case]:
    for trial in case.trials if len(case.trials) == 1 else ():
        for node in (node for node in trial.nodes if not isinstance(node.layer, StandIn)):
            for changes in _simpler_fields(node.layer):
                with contextlib.suppress(Error):
                    layer = evolve(node.layer, **changes)
                    yield evolve(case, trials=(_edited(trial, (), 0, {node: layer}),))


def _simpler_fields(layer: Layer) -> Iterator[dict[str, Any]]:
    for field in attrs.fields(type(layer)):
        default = field.default
        is_plain = default is attrs.NOTHING or isinstance(default, attrs.Factory)  # type: ignore[arg-type]
        if not (is_plain or field.name == "axis" or getattr(layer, field.name) == default):
            yield {field.name: default}
    if isinstance(layer, WindowLayer) and max(layer.dilation) > 2:
        # A wide dilation keeps the image large, and needs its padding.
        padding = [[side // 2 for side in sides] for sides in layer.padding]
        yield {"dilation": [max(step // 2, 1) for step in layer.dilation], "padding": padding}


def _shorter(case: Case, _: Oracle) -> Iterator[Case]:
    """Cut axes of one length. Groups that the layers' shape inference refuses are passed over."""
    for trial in case.trials if len(case.trials) == 1 else ():
        if any(isinstance(node.layer, StandIn) for node in trial.graph.nodes):
            return  # Its output shapes are fixed, so its inputs cannot be cut.
        graph, by_length = trial.graph, dict[int, list[_Axis]]()
        leaves = dict.fromkeys(t for n in graph.nodes for t in n.inputs if not graph.producer(t))
        for tensor in leaves:
            for axis, length in enumerate(tensor.shape):
                by_length.setdefault(length, []).append((tensor, axis))
        for length in sorted(set(by_length) - {0, 1}, reverse=True):
            axes = by_length[length]
            sizes = range(1, min(len(axes), 3) + 1) if len(axes) <= _MOST_LINKED_AXES else ()
            groups = [tuple(axes), *(g for n in sizes for g in itertools.combinations(axes, n))]
            shorter = dict.fromkeys([1, (length + 1) // 2, length - max(length // 4, 1)])
            for group, new in itertools.product(dict.fromkeys(groups), shorter):
                with contextlib.suppress(Error):
                    yield evolve(case, trials=(_edited(trial, group, new, {}),))


def _edited(
    trial: Trial, axes: Sequence[_Axis], length: int, layers: Mapping[Node, Layer]
) -> Trial:
    graph, tensors, boxes = trial.graph, {}, {}
    for tensor in dict.fromkeys(tensor for tensor, _ in axes):
        shape = [length if (tensor, i) in axes else n for i, n in enumerate(tensor.shape)]
        boxes[tensor.name] = box = tuple(map(slice, shape))
        code = tensor.info.quantization
        if code and (tensor, code.axis) in axes:
            code = Quantization(code.scales[:length], code.zero_points[:length], code.axis)
        value = None if tensor.value is None else tensor.value[box]
        info = evolve(tensor.info, shape=shape, quantization=code)
        tensors[tensor] = Tensor(tensor.name, info, value)
    nodes = rewired(graph.nodes, tensors, layers)
    inputs = [tensors.get(tensor, tensor) for tensor in graph.inputs]
    outputs = {name: tensors[tensor] for name, tensor in graph.outputs.items()}
    feeds = tuple({n: x[boxes.get(n, ...)].copy() for n, x in feed.items()} for feed in trial.feeds)
    return Trial(Graph(nodes, inputs, outputs), feeds, trial.on_reference)
