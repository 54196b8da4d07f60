"""A random graph that knows its own results, since the peer computes each step as it is added."""

import abc
import contextlib
import zlib

import numpy as np
from attrs import define, field
from hypothesis import strategies as st

from differential import accuracy
from differential.values import ANY, FLOATS, HALVES, QUANTIZED, dtype_of, sample


class NoAnswerError(Exception):
    """A step does not suit the result before it, or the peer cannot run it."""


@define(eq=False)
class Value:
    """A tensor, with its versions as `accuracy` describes them."""

    name: str
    type: str
    versions: list = field(repr=False)
    role: str
    """One of input, constant and result."""
    quantization: tuple | None = None

    @property
    def shape(self):
        return self.versions[0].shape

    @property
    def rank(self):
        return len(self.shape)

    @property
    def array(self):
        return self.versions[0].astype(dtype_of(self.type))

    @property
    def is_certain(self):
        return all(np.array_equal(v, self.versions[0], equal_nan=True) for v in self.versions)


@define
class Step:
    """An operator. Its inputs are values, arrays for its parameters, or None where left out."""

    operator: str
    inputs: list
    attributes: dict
    outputs: list = field(factory=list)

    @property
    def operands(self):
        return [x for x in self.inputs if isinstance(x, Value)]


class Recipes(dict):
    """By name, functions that add an operator, or an idiom that the passes look for, to a graph."""

    def __call__(self, names, **arguments):
        def register(recipe):
            for name in names.split():
                self[name] = lambda graph, name=name: recipe(graph, name.split(":")[0], **arguments)
            return recipe

        return register


class RandomGraph(abc.ABC):
    """Hypothesis draws the structure, and one seed for the numbers."""

    recipes: Recipes

    def __init__(self, data, salt=""):
        self._draw = data.draw
        self.rng = np.random.default_rng([self.integer(0, 2**32), zlib.crc32(salt.encode())])
        self.steps, self.values, self._exposed = [], [], []

    @abc.abstractmethod
    def file(self):
        """Return the model's bytes."""

    @abc.abstractmethod
    def peer(self, step, results):
        """Return a function from the operands' arrays to the outputs'.

        Narrow floats are float32 on both sides. `results` has the type of each output, or None.
        """

    def grow(self, first, most_followers):
        """Apply one recipe, and then try a few more on its result."""
        self.recipes[first](self)
        for _ in range(self.integer(0, most_followers)):
            if self.integer(0, 7) == 7:
                self._exposed += self.steps[-1].outputs
            with contextlib.suppress(NoAnswerError):
                self.recipes[self.pick(*self.recipes)](self)

    @property
    def sources(self):
        return list(dict.fromkeys(x for s in self.steps for x in s.operands if x.role != "result"))

    @property
    def feed(self):
        return {x.name: x.array for x in self.sources if x.role == "input"}

    @property
    def outputs(self):
        read = {x for step in self.steps for x in step.operands}.difference(self._exposed)
        return [y for step in self.steps for y in step.outputs if y not in read]

    def integer(self, low, high):
        return self._draw(st.integers(low, high))

    def pick(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def flag(self):
        return self.integer(0, 1)

    def axis(self, x):
        return self.integer(-x.rank, x.rank - 1)

    def axes(self, x):
        chosen = self.rng.permutation(x.rank)[: self.integer(1, x.rank)]
        return [int(axis) - x.rank * self.flag() for axis in chosen]

    def length(self, empty=False):
        return self.pick(3, 2, 1, 4, 5, 3, 2, 9, 17, *[0] * empty)

    def new(self, type_name, shape, domain=ANY, role=None, quantization=None):
        """Make an input or a constant."""
        dtype = dtype_of(type_name)
        if type_name in QUANTIZED:
            quantization, domain = quantization or self.quantization(type_name), ANY
        array = sample(self.rng, dtype, tuple(shape), domain)
        return self.given(array, type_name, role or self.pick("input", "constant"), quantization)

    def given(self, array, type_name, role="constant", quantization=None):
        array = np.asarray(array, dtype_of(type_name)).astype(accuracy.computed_in(type_name))
        return self._value(type_name, [array] * accuracy.VERSIONS, role, quantization)

    def quantization(self, type_name):
        scale = self.pick(0.05, 1 / 32, 0.11, 0.02)
        if type_name == "qint16":
            return scale / 256, 0
        return scale, self.pick(0, 5, -128, 127, -37) + 128 * (type_name == "quint8")

    def operand(self, types, domain=ANY, ranks=(0, 4), empty=True, certain=False):
        """Return the latest result if it suits. A graph starts with an input, or a constant.

        A few versions cannot bound what sorts, wraps or oscillates, so that asks for `certain`.
        """
        for x in self.steps[-1].outputs if self.steps else ():
            size = x.versions[0].size
            fits = ranks[0] <= x.rank <= ranks[1] and (empty or size) and size < 2000
            if fits and x.type in types and _is_in(x, domain) and (x.is_certain or not certain):
                return x
        if self.steps:
            raise NoAnswerError
        rank = self.pick(*sorted(range(ranks[0], ranks[1] + 1), key=lambda n: abs(n - 2)))
        shape = [self.length(empty) for _ in range(rank)]
        while np.prod(shape) > 600:
            shape[np.argmax(shape)] = 2
        return self.new(self.pick(*types), shape, domain, self.pick(*["input"] * 5, "constant"))

    def partner(self, x, domain=ANY, type_name=None, broadcast=True):
        """Return an earlier value of the same shape, or a new one that broadcasts to it."""
        type_name = type_name or x.type
        earlier = [y for y in self.values if (y.type, y.shape) == (type_name, x.shape)]
        earlier = [y for y in earlier if _is_in(y, domain)]
        if earlier and self.integer(0, 3) == 3:
            return self.pick(*earlier)
        shape = x.shape
        if broadcast:
            shape = [self.pick(n, 1) for n in shape[self.integer(0, x.rank) :]]
        return self.new(type_name, shape, domain)

    def add(self, operator, *inputs, error=accuracy.EXACT, to=None, spec=None, **attributes):
        """Add a step and return its first output.

        `to` has a (type, quantization) for each output, or None where the peer may decide.
        `spec` computes the results in the peer's place, where that departs from the specification.
        """
        inputs = [x if x is None or isinstance(x, Value) else np.asarray(x) for x in inputs]
        step, results = Step(operator, inputs, attributes), to or [None]
        compute = spec or self.peer(step, results)
        runs = []
        for version in range(accuracy.VERSIONS):
            arrays = [x.versions[version] for x in step.operands]
            arrays = [accuracy.perturb_input(x, error, version, self.rng) for x in arrays]
            outputs = compute(*arrays)
            runs.append(outputs if isinstance(outputs, list) else [outputs])
        for result, arrays in zip(results, zip(*runs, strict=True), strict=True):
            type_name, quantization = result or (_result_type(step, arrays[0]), None)
            converts = all(x.type != type_name for x in step.operands)
            versions = [
                accuracy.perturb_result(
                    np.asarray(array),
                    type_name,
                    error,
                    version,
                    self.rng,
                    depth=len(self.steps),
                    must_round=converts,
                )
                for version, array in enumerate(arrays)
            ]
            step.outputs.append(self._value(type_name, versions, "result", quantization))
        self.steps.append(step)
        return step.outputs[0]

    def _value(self, type_name, versions, role, quantization):
        self.values.append(Value(f"v{len(self.values)}", type_name, versions, role, quantization))
        return self.values[-1]

    def __str__(self):
        def typed(x):
            return f"{x.name}: {x.role} {x.type}{list(x.shape)} {x.quantization or ''}".strip()

        lines = [f"{typed(x)} = {x.array.ravel()[:12].tolist()}" for x in self.sources]
        for step in self.steps:
            inputs = [x.name if isinstance(x, Value) else np.array(x).tolist() for x in step.inputs]
            outputs = ", ".join(map(typed, step.outputs))
            lines.append(f"{outputs} = {step.operator}{inputs} {step.attributes or ''}")
        return "\n".join(lines)


def _is_in(x, domain):
    return x.type in QUANTIZED or all(domain.contains(v).all() for v in x.versions)


def _result_type(step, array):
    first = next((x.type for x in step.operands if x.type in FLOATS), None)
    return first if array.dtype == np.float32 and first in HALVES else array.dtype.name
