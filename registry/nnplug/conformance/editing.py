"""Making one trial out of another."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from attrs import evolve

import nnplug_spec as spec
from nnplug.conformance.cases import Feed, Trial
from nnplug.graphs.shapes import with_length
from nnplug_spec import Array, Graph, Layer, LayerValidationError, Node, Quantization, Tensor
from nnplug_spec.graph import infer_outputs


def rewired(
    nodes: Sequence[Node],
    tensors: dict[Tensor, Tensor],
    layers: Mapping[Node, Layer] | None = None,
    rename: Callable[[str], str] = str,
) -> list[Node]:
    """Copy nodes with some inputs and descriptors replaced. `tensors` gains the new outputs."""
    copies = []
    for node in nodes:
        layer = (layers or {}).get(node, node.layer)
        inputs = [tensors.get(tensor, tensor) for tensor in node.inputs]
        inferred = infer_outputs(node.name, layer, inputs)
        if len(inferred) != len(node.outputs):
            raise LayerValidationError("the layer now has another number of outputs")
        for old, info in zip(node.outputs, inferred, strict=True):
            if layer.requantizes and info.dtype is old.dtype:
                info = evolve(info, quantization=tensors.get(old, old).info.quantization)
            tensors[old] = Tensor(rename(old.name), info)
        copies.append(Node(rename(node.name), layer, inputs, [tensors[t] for t in node.outputs]))
    return copies


def with_quantization(tensor: Tensor, code: Quantization | None) -> Tensor:
    """Copy a tensor with another quantization."""
    return evolve(tensor, info=evolve(tensor.info, quantization=code))


def reweighted(nodes: Sequence[Node], rng: np.random.Generator) -> list[Node]:
    """Copy nodes with the elements of each constant shuffled."""
    tensors = {
        t: evolve(t, value=rng.permutation(t.value.ravel()).reshape(t.shape))
        for node in nodes
        for t in node.inputs
        if t.value is not None
    }
    return rewired(nodes, tensors)


def cut(trial: Trial, nodes: Sequence[Node], values: Sequence[Mapping[Tensor, Array]]) -> Trial:
    """Return a trial of some of the nodes, given every tensor's value in each run."""
    graph, inside = trial.graph, set(nodes)
    read = dict.fromkeys(tensor for node in nodes for tensor in node.inputs)
    inputs = [t for t in read if not t.is_constant and graph.producer(t) not in inside]
    written = [t for node in nodes for t in node.outputs]
    outputs = {t.name: t for t in written if graph.is_output(t) or t not in read}
    feeds = tuple({tensor.name: run[tensor] for tensor in inputs} for run in values)
    return Trial(Graph(nodes, inputs, outputs), feeds, trial.on_reference)


def variants(node: Node, rng: np.random.Generator) -> Iterator[Node]:
    """Yield layers with this one's name, each different from it in one respect.

    They expose a cache whose key leaves something out.
    """
    changes: list[tuple[dict[Tensor, Tensor], Layer]] = []
    for tensor in node.inputs:
        if tensor.value is None or isinstance(node.layer, spec.StandIn):
            continue
        shuffled = rng.permutation(np.ravel(tensor.value)).reshape(tensor.shape)
        touched = tensor.value.copy()
        spot = int(rng.integers(touched.size // 2, touched.size))
        is_high = touched.flat[spot] > np.median(touched.astype(float))
        touched.flat[spot] = touched.min() if is_high else touched.max()
        for value in (shuffled, touched):
            changes.append(({tensor: evolve(tensor, value=value)}, node.layer))
    for tensor in (*node.inputs[:2], node.output) if len(node.outputs) == 1 else ():
        for code in _other_codes(tensor):
            changes.append(({tensor: with_quantization(tensor, code)}, node.layer))
    if swap := swapping(node):
        changes.append((swap, node.layer))
    if not isinstance(node.layer, spec.StandIn | spec.Cast | spec.Quantize):
        for name, value in attrs.asdict(node.layer, recurse=False).items():
            if (other := _another(name, value)) not in (None, value):
                changes.append(({}, evolve(node.layer, **{name: other})))
    for tensors, layer in changes:
        try:
            (other,) = rewired([node], tensors, {node: layer})
        except LayerValidationError:
            continue
        if [t.shape for t in other.outputs] == [t.shape for t in node.outputs]:
            yield other
    x = node.inputs[0]
    for axis in (
        dict.fromkeys((0, x.info.rank - 2)) if x.info.rank > 1 and not x.is_constant else ()
    ):
        with contextlib.suppress(LayerValidationError):
            longer = x.info.with_shape(with_length(x.shape, axis, x.shape[axis] + 1))
            if not isinstance(node.layer, spec.StandIn):
                yield from rewired([node], {x: evolve(x, info=longer)})


def with_one_change_per_run(trial: Trial) -> Trial:
    """Give a trial runs that each differ from the one before in one respect.

    They expose a backend that skips work when it takes an input to be unchanged, or to be empty.
    """
    first, other = map(_without_nan, trial.feeds[0:3:2])
    feeds = [first]
    for tensor in trial.graph.inputs[:3]:
        name, touched = tensor.name, first[tensor.name].copy()
        spot = touched.size * 2 // 3
        touched.flat[spot] = other[name].flat[spot]
        moved, zeros = np.roll(touched, 1), tensor.info.quantize(np.zeros(tensor.shape))
        feeds += [{**feeds[-1], name: x} for x in (touched, moved, zeros, other[name])]
    return evolve(trial, feeds=tuple(feeds))


def _without_nan(feed: Feed) -> Feed:
    """An attention's inputs may hold NaN only beyond the length that they were made for."""
    return {name: np.where(np.isnan(x), x.dtype.type(0), x) for name, x in feed.items()}


def swapping(node: Node) -> dict[Tensor, Tensor]:
    """What `rewired` needs to exchange a layer's first and last operands, if it has such."""
    if node.layer.input_names != ("a", "b") and not isinstance(node.layer, spec.Concat):
        return {}
    first, last = node.inputs[0], node.inputs[-1]
    return {} if first is last else {first: last, last: first}


def _other_codes(tensor: Tensor) -> Iterator[Quantization]:
    if (code := tensor.info.quantization) is None:
        return
    yield evolve(code, scales=np.multiply(code.scales, 2))
    limits = np.iinfo(tensor.dtype.numpy)
    steps = 9 * (limits.max - limits.min + 1) // 256
    is_low = max(code.zero_points) + steps <= limits.max
    yield evolve(code, zero_points=np.add(code.zero_points, steps if is_low else -steps))


def _another(name: str, value: Any) -> Any:
    if isinstance(value, enum.Enum) and name != "to":
        first, second, *_ = type(value)
        return second if value is first else first
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return value * (1.5 if name == "beta" else 0.5)
    if name == "padding":
        return tuple(sides[::-1] for sides in value)
    if name in ("permutation", "stride", "dilation"):
        return value[::-1]
    if name == "window":
        return value + 1
    if name == "axes":
        return tuple(axis + (-1 if value[0] else 1) for axis in value)
    return int(value == 0) if name == "axis" else None
