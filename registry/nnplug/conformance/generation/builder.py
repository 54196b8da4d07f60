"""Building a trial layer by layer, from rules and recipes, with scales that suit its data."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final, cast

import numpy as np
from attrs import evolve

import nnplug_spec as spec
from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import Feed, Trial
from nnplug.conformance.editing import with_quantization
from nnplug.conformance.generation.data import Pattern, make_data
from nnplug.conformance.generation.recipes import RECIPES
from nnplug.conformance.generation.sampler import LayerSampler, info_of
from nnplug.conformance.generation.sizes import Sizing
from nnplug.conformance.generation.transformer_data import with_unseen_keys_poisoned
from nnplug.conformance.tolerances import MOVEMENTS
from nnplug.graphs.work import count_operations
from nnplug.isolation.serving import heartbeat
from nnplug_spec import Array, DataType, Graph, Layer, Node, Quantization, Tensor, TensorInfo
from nnplug_spec.graph import infer_outputs
from nnplug_spec.layers.base import require

Rejection = Callable[[Node], str | None]
"""Returns why a node is unsuitable, or None if it suits."""

_PARAMETERS: Final = ("weights", "recurrent_weights", "bias", "scale", "scales", "zero_points")
_SUMS: Final = (spec.WindowLayer, spec.FullyConnected, spec.BatchMatMul, spec.Reduce)
_MOST_INVALID: Final = 30
_FIXED_RANGES: Final[Mapping[object, tuple[float, float]]] = {
    spec.Softmax: (0.0, 1.0),
    spec.LogSoftmax: (-16.0, 0.0),
    spec.ActivationFunction.SIGMOID: (0.0, 1.0),
    spec.ActivationFunction.TANH: (-1.0, 1.0),
}
"""The output ranges that TFLite prescribes, and that accelerators often require."""


class TrialBuilder:
    """Builds a network. It keeps each tensor's value in the ordinary run, to choose scales."""

    def __init__(self, tested: BackendUnderTest, rng: random.Random) -> None:
        self.nodes: list[Node] = []
        self.rejections: Counter[str] = Counter()
        """Why valid layers were rejected."""
        self.pattern = Pattern.ORDINARY
        """What the last layer's constants are like, and the run that its scales suit."""
        self._oracle = tested.oracle
        self._rng = rng
        self._numbers = np.random.default_rng(rng.getrandbits(64))
        self._values: dict[Tensor, Array] = {}

    def add(
        self,
        sampler: LayerSampler,
        rejection: Rejection,
        *,
        dtype: DataType | None = None,
        pinned: Mapping[str, object] | None = None,
        after: Sequence[Tensor] = (),
        attempts: int = 40,
    ) -> Node | None:
        """Draw layers until one is not rejected, and append it.

        It reads the first tensor of `after`, and the others wherever they fit.
        """
        given = after[0].info if after else None
        rejected = invalid = 0
        while rejected < attempts and invalid < _MOST_INVALID + rejected * 3:
            heartbeat()
            kind = given.dtype if given else dtype or sampler.choose("dtype", sampler.rule.dtypes)
            sampler.start(kind, pinned or {}, given, rejected + invalid // 3)
            try:
                node = self._draw(sampler, after)
            except spec.LayerValidationError:
                invalid += 1
                continue
            if (reason := rejection(node)) is None:
                self.nodes.append(node)
                return node
            self.rejections[reason] += 1
            rejected += 1
        return None

    def finish(
        self, outputs: Iterable[Tensor] = (), patterns: Iterable[Pattern] = Pattern
    ) -> Trial:
        """Return the trial. What no layer reads is an output, besides those given."""
        return make_trial(self.nodes, self._numbers, outputs, patterns)

    def _draw(self, sampler: LayerSampler, after: Sequence[Tensor]) -> Node:
        layer, sampled = RECIPES[sampler.rule.layer](sampler)
        fixed = {i: x for i, x in enumerate(sampled) if isinstance(x, np.ndarray)}
        infos = list(map(info_of, sampled))
        for field, constraint in sampler.rule.fields.items():
            # Recipes draw each number apart, and would seldom hit a rule's listed tuples.
            if isinstance(constraint, spec.OneOf) and not constraint.allows(getattr(layer, field)):
                if field != "axis" and all(isinstance(v, tuple) for v in constraint.values):
                    layer = evolve(layer, **{field: self._rng.choice(constraint.values)})
                elif field == "padding" and isinstance(layer, spec.WindowLayer):
                    layer = evolve(layer, padding=cast("int", self._rng.choice(constraint.values)))
        name = f"layer{len(self.nodes) + 1}"
        results = infer_outputs(name, layer, [Tensor("", info) for info in infos])
        _require_size(sampler.sizing, layer, infos, results)
        is_varied = sampler.varies_constants and isinstance(layer, _SUMS)
        self.pattern = sampler.vary("constants", list(Pattern)) if is_varied else Pattern.ORDINARY
        inputs = self._inputs(sampler, name, layer, infos, after)
        for position, value in fixed.items():
            inputs[position] = evolve(inputs[position], value=value)
        names = [f"{name}:{index}" for index in range(len(results))]
        node = Node(name, layer, inputs, map(Tensor, names, results))
        if layer.requantizes and node.output.dtype.is_quantized:
            node = self._calibrated(sampler, node)
        return node

    def _inputs(
        self,
        sampler: LayerSampler,
        name: str,
        layer: Layer,
        infos: Sequence[TensorInfo],
        after: Sequence[Tensor],
    ) -> list[Tensor]:
        roles = layer.input_names or [f"part{i}" for i in range(len(infos))]
        free = [i for i, role in enumerate(roles) if role not in sampler.rule.constant_inputs]
        variable = next((i for i in free if infos[i] is sampler.given), None)
        if after and variable is None:
            raise spec.LayerValidationError("the layer has no place for the tensor to follow")
        if variable is None:
            variable = max(free or [0], key=lambda i: (roles[i] not in _PARAMETERS, infos[i].size))
            variable = 0 if roles[0] in ("input", "part0") else variable
            variable = self._rng.choice(free) if roles[0] == "a" and free else variable
        parameters_vary = sampler.vary("variable parameters", (False, False, False, True))
        spare, inputs = list(after[1:]), list[Tensor]()
        for position, (role, info) in enumerate(zip(roles, infos, strict=True)):
            is_peer = position in free and info.dtype is sampler.dtype and role not in _PARAMETERS
            fitting = [t for t in spare if (t.shape, t.dtype) == (info.shape, info.dtype)]
            twins = [t for t in inputs if (t.shape, t.dtype) == (info.shape, info.dtype)]
            twins = [t for t in twins if not t.is_constant and role.startswith(("b", "part"))]
            if after and position == variable:
                inputs.append(after[0])
            elif fitting and is_peer:
                spare.remove(fitting[0])
                inputs.append(fitting[0])
            elif twins and is_peer and sampler.rarely("one tensor twice", 5):
                inputs.append(twins[0])
            else:
                if role in _PARAMETERS:
                    is_constant = not (parameters_vary and self._rng.random() < 0.8)
                else:
                    is_constant = sampler.vary("constant operand", (False, True))
                is_constant = position != variable and (is_constant or position not in free)
                value = self._value(sampler, layer, infos, position, is_constant)
                inputs.append(Tensor(f"{name}.{role}", info, value if is_constant else None))
                self._values[inputs[-1]] = value
        return inputs

    def _value(
        self,
        sampler: LayerSampler,
        layer: Layer,
        infos: Sequence[TensorInfo],
        position: int,
        is_constant: bool,
    ) -> Array:
        """A constant's value, or a variable's in the run that the scales are chosen for."""
        info, pattern = infos[position], self.pattern
        if (
            is_constant
            and isinstance(layer, spec.ElementwiseBinary)
            and sampler.rarely("uniform", 2)
        ):
            # Dropping `x * 1` or `x + 0` is wrong where they broadcast or requantize.
            return info.quantize(np.full(info.shape, sampler.choose("number", (0, 1, 1, 2))))
        if not is_constant and pattern in (Pattern.EXTREME, Pattern.COARSE):
            pattern = Pattern.ORDINARY
        return make_data(layer, infos, position, pattern, self._numbers)

    def _calibrated(self, sampler: LayerSampler, node: Node) -> Node:
        """Give the outputs a range that most results fill, and that a few overflow."""
        layer, dtype = node.layer, node.output.dtype
        keeps = (*MOVEMENTS, spec.Pooling2d, spec.Resize, spec.Activation, spec.Reduce)
        is_selective = isinstance(layer, keeps) or node.layer.elementwise
        fixed_range = _FIXED_RANGES.get(getattr(layer, "function", type(layer)))
        is_usual = sampler.vary("usual output", (True, False, False))
        if sampler.one_scale and node.inputs[0].dtype is dtype and len(node.inputs) != 3:
            code = sampler.quantization(dtype)
        elif is_usual and fixed_range:
            code = _spanning(*fixed_range, dtype)
        elif is_usual and is_selective and (isinstance(layer, keeps) or sampler.is_usual()):
            return node
        else:
            missing = [n for n in self.nodes if n.output not in self._values]
            self._values = self._oracle.values(missing, self._values)
            with np.errstate(all="ignore"):
                exact = self._oracle.unrounded(node, [self._values[t] for t in node.inputs])
            reals = np.concatenate([each.ravel() for each in exact or [np.ones(1)]])
            reals = np.sort(reals[np.abs(reals) < 1e4])
            tail = reals.size // 40
            low, high = (reals[tail], reals[-1 - tail]) if reals.size else (0.0, 1.0)
            margin = (0.5 if reals.size < 8 else 0.02) / (
                16 if self.pattern is Pattern.SMALL else 1
            )
            code = _spanning(min(low, 0) - margin, max(high, 0) + margin, dtype)
        return evolve(node, outputs=[with_quantization(t, code) for t in node.outputs])


def _spanning(low: float, high: float, dtype: DataType) -> Quantization:
    limits = np.iinfo(dtype.numpy)
    scale = (high - low) / (limits.max - limits.min + 1)
    return Quantization(scale, min(limits.min + round(-low / scale), limits.max))


def _require_size(
    sizing: Sizing, layer: Layer, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> None:
    sizes = [info.size for info in (*inputs, *outputs)]
    require(0 < min(sizes) <= max(sizes) <= sizing.most_elements, "it is empty or large")
    require(max(sizes) >= min(sizing.long, default=0), "it has no such length")
    tensors = [[Tensor("", info) for info in side] for side in (inputs, outputs)]
    work = count_operations(Node("", layer, tensors[0], tensors[1]))
    require(work <= sizing.most_operations, "it is slow")


def make_trial(
    nodes: Sequence[Node],
    rng: np.random.Generator,
    outputs: Iterable[Tensor] = (),
    patterns: Iterable[Pattern] = Pattern,
) -> Trial:
    """Make a graph of the nodes, with one run for each pattern of data."""
    written = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
    readers: dict[Tensor, Node] = {}
    for node in nodes:
        for tensor in node.inputs:
            readers.setdefault(tensor, node)
    inputs = [tensor for tensor in readers if not tensor.is_constant and tensor not in written]
    leaving = [*(tensor for tensor in written if tensor not in readers), *outputs]

    def feed(pattern: Pattern) -> Feed:
        arrays = {}
        for tensor in inputs:
            node = readers[tensor]
            infos, position = [t.info for t in node.inputs], node.inputs.index(tensor)
            arrays[tensor.name] = make_data(node.layer, infos, position, pattern, rng)
        return with_unseen_keys_poisoned(nodes, arrays)

    graph = Graph(nodes, inputs, {tensor.name: tensor for tensor in leaving})
    return Trial(graph, tuple(map(feed, patterns)))


def refusal(verdict: object) -> str | None:
    """The reason in a verdict that declines, or else None."""
    return verdict.reason if isinstance(verdict, spec.Declined) else None
