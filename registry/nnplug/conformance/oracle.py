"""Expected results from the reference backend, with a tolerance for each element."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from attrs import evolve, frozen

import nnplug_spec as spec
from nnplug.conformance.tolerances import MOVEMENTS, RELATIVE, layer_tolerance
from nnplug.plugins.reference import Reference
from nnplug_spec import Array, DataType, Node, Tensor, TensorInfo
from nnplug_spec.graph import infer_outputs

_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)


@frozen(eq=False)
class Expectation:
    """The reference's result for one tensor in one run."""

    node: Node
    tensor: Tensor
    stored: Array
    allowed: Array
    """The error allowed in each element. It is infinite where the result is undefined."""
    steps: Array | None = None
    """For a quantized tensor: the result before rounding, in steps from the zero point."""
    inherits: bool = False
    """Whether the tolerance includes the error allowed in earlier layers."""


class Oracle:
    """Computes expectations on the reference backend."""

    def __init__(self, reference: Reference, float_tolerance: float | None = None) -> None:
        self.reference = reference
        self.relative = dict(RELATIVE)
        self._narrow: list[DataType] = []
        """The types in which the backend may keep float32 tensors, by the tolerance it states."""
        if float_tolerance is not None:
            self._narrow = [dtype for dtype in _HALVES if RELATIVE[dtype] <= float_tolerance]
            self.relative = {dtype: max(n, float_tolerance) for dtype, n in RELATIVE.items()}
            self.relative[DataType.FLOAT32] = float_tolerance

    def values(self, nodes: Iterable[Node], given: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        """Return the value of every tensor that the nodes read or write."""
        values = dict(given)
        for node in nodes:
            values |= {t: t.value for t in node.inputs if t.value is not None}
            results = self.reference.run(node, [values[tensor] for tensor in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return values

    def expect(
        self,
        nodes: Iterable[Node],
        given: Mapping[Tensor, Array],
        earlier: Mapping[Tensor, Expectation] | None = None,
    ) -> dict[Tensor, Expectation]:
        """Return an expectation for each tensor that the nodes write, in running order.

        A given tensor that is in `earlier` may itself be off by its tolerance there.
        """
        values, known, expected = dict(given), dict(earlier or {}), {}
        for node in nodes:
            for each in self._expect_layer(node, values, known):
                known[each.tensor] = expected[each.tensor] = each
                values[each.tensor] = each.stored
        return expected

    def _expect_layer(
        self, node: Node, values: Mapping[Tensor, Array], earlier: Mapping[Tensor, Expectation]
    ) -> list[Expectation]:
        inputs = [values[t] if t.value is None else t.value for t in node.inputs]
        inexact = {t: earlier[t].allowed for t in node.inputs if t in earlier}
        inexact = {tensor: allowed for tensor, allowed in inexact.items() if allowed.any()}
        with np.errstate(all="ignore"):
            results = self.reference.run(node, inputs)
            is_quantized = any(tensor.dtype.is_quantized for tensor in node.outputs)
            exact = self.unrounded(node, inputs) if is_quantized else None
            perturbed = [
                self.reference.run(node, arrays) for arrays in _perturbed(node, inputs, inexact)
            ]
            narrowed = [self._narrowed(node, inputs, dtype) for dtype in self._narrow]
            expectations = []
            for index, (tensor, stored) in enumerate(zip(node.outputs, results, strict=True)):

                def compute(arrays: Sequence[Array], index: int = index) -> Array:
                    return self.reference.run(node, arrays)[index]

                own = layer_tolerance(node, tensor, inputs, stored, compute, self.relative)
                allowed = own + _inherited(
                    node, stored, [other[index] for other in perturbed], inexact
                )
                allowed = allowed + _furthest(stored, [other[index] for other in narrowed])
                real = stored.astype(np.float64) if exact is None else exact[index]
                allowed = np.where(np.isfinite(real) & ~np.isnan(allowed), allowed, np.inf)
                steps = None
                if exact is not None and (code := tensor.info.quantization):
                    steps = np.asarray(real / code.broadcast(real.ndim)[0])
                expectations.append(
                    Expectation(node, tensor, stored, allowed, steps, bool(inexact))
                )
        return expectations

    def unrounded(self, node: Node, inputs: Sequence[Array]) -> list[Array] | None:
        """Compute a quantized layer in float64, or return None if that is not its definition."""
        layer = node.layer
        if isinstance(layer, spec.Lstm | spec.Cast | spec.StandIn):
            return None
        tensors, reals = list(node.inputs), list(inputs)
        for position, name in enumerate(layer.input_names or ["input"] * len(tensors)):
            info = tensors[position].info
            if name in ("indices", "condition", "start"):
                continue
            reals[position] = np.asarray(info.dequantize(inputs[position]))
            if name == "bias":
                x, weights = (tensor.info.quantization for tensor in node.inputs[:2])
                assert x is not None and weights is not None
                reals[position] = reals[position] * x.scale * np.array(weights.scales)
            wide = TensorInfo(info.shape, DataType.FLOAT64)
            tensors[position] = Tensor(name, wide)
        if isinstance(layer, spec.Quantize):
            return reals
        outputs = [Tensor("exact", info) for info in infer_outputs(node.name, layer, tensors)]
        return self.reference.run(evolve(node, inputs=tensors, outputs=outputs), reals)

    def _narrowed(self, node: Node, inputs: Sequence[Array], dtype: DataType) -> list[Array]:
        """Compute a layer whose float32 inputs and outputs are kept in a narrower type."""

        def kept(x: Array) -> Array:
            return x.astype(dtype.numpy).astype(x.dtype) if x.dtype == np.float32 else x

        return list(map(kept, self.reference.run(node, list(map(kept, inputs)))))


def _keeps_elements_apart(node: Node) -> bool:
    return node.layer.elementwise or isinstance(node.layer, MOVEMENTS)


def _perturbed(
    node: Node, inputs: Sequence[Array], inexact: Mapping[Tensor, Array]
) -> Iterator[list[Array]]:
    """Yield the inputs moved by the full error that earlier layers are allowed."""
    if not inexact:
        return
    patterns: list[Sequence[Array | int]] = [[1] * len(inexact), [-1] * len(inexact)]
    if node.layer.elementwise:
        patterns = list(itertools.product((1, -1), repeat=len(inexact)))
    elif not _keeps_elements_apart(node):
        rng = np.random.default_rng(0)
        patterns += [[rng.choice((1, -1), s.shape) for s in inexact.values()] for _ in range(2)]
    for pattern in patterns:
        signs = dict(zip(inexact, pattern, strict=True))
        yield [
            _moved(array, signs[t] * np.nan_to_num(inexact[t], posinf=0)) if t in inexact else array
            for t, array in zip(node.inputs, inputs, strict=True)
        ]


def _moved(array: Array, by: Array) -> Array:
    moved = array.astype(np.float64) + by
    if array.dtype.kind in "iu":
        moved = np.clip(np.rint(moved), np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return np.asarray(moved).astype(array.dtype)


def _furthest(stored: Array, others: Sequence[Array]) -> Array:
    """How far from each element the other results lie, at most."""
    moved = np.zeros(stored.shape)
    for other in (other for other in others if other.shape == stored.shape):
        moved = np.maximum(moved, np.abs(other.astype(np.float64) - stored.astype(np.float64)))
    return moved


def _inherited(
    node: Node, stored: Array, perturbed: Sequence[Array], inexact: Mapping[Tensor, Array]
) -> Array:
    """How far the output moves when the inputs are perturbed."""
    moved = _furthest(stored, perturbed)
    if not _keeps_elements_apart(node):
        # A few sign patterns miss most elements' worst case, so all get the largest change seen.
        moved = np.full(stored.shape, moved.max(initial=0))
    for allowed in inexact.values():
        undefined = np.isinf(allowed)
        moved = np.where(undefined if node.layer.elementwise else undefined.any(), np.inf, moved)
    return np.asarray(moved)
