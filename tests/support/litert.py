"""LiteRT as an oracle, and small TFLite files written with LiteRT's own schema."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from attrs import define, field

import nnplug
from support.models import assert_agrees

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
Fused = schema.ActivationFunctionType

_RESOLVERS = {
    "reference": OpResolverType.BUILTIN_REF,
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}


@define(eq=False)
class Tensor:
    """A tensor of a file. `value` makes it a constant, and `fed` an input with that value."""

    dtype: Any = np.float32
    scale: Any = None
    zero_point: Any = 0
    shape: Sequence[int] = ()
    axis: int = 0
    value: Any = None
    fed: Any = None
    name: str | None = None
    fields: Mapping[str, Any] = field(factory=dict)
    """Fields of the schema's table to set last of all."""


def _array(values):
    """Python's numbers become TFLite's usual 32-bit types."""
    array = np.asarray(values)
    narrow = {"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype)
    return array if hasattr(values, "dtype") else array.astype(narrow)


def feed(values, scale=None, zero_point=0, **more):
    array = _array(values)
    return Tensor(array.dtype, scale, zero_point, array.shape, fed=array, **more)


def const(values, scale=None, zero_point=0, **more):
    array = _array(values)
    return Tensor(array.dtype, scale, zero_point, array.shape, value=array, **more)


def variable(shape, dtype=np.float32, scale=None, zero_point=0):
    return Tensor(dtype, scale, zero_point, shape, fields={"isVariable": True})


def like(tensor):
    """An output of the same type and quantization."""
    return Tensor(tensor.dtype, tensor.scale, tensor.zero_point)


def noise(*shape, dtype=np.float32, seed=0):
    """Seeded normal floats, or integers over the type's whole range."""
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def options(table, **values):
    """Builtin options, such as `options("Conv2D", strideW=1)`. A `Graph` stands for its index."""
    result = getattr(schema, f"{table}OptionsT")()
    assert set(values) <= set(vars(result)), f"{table} has only {list(vars(result))}"
    vars(result).update(values)
    return result


@define(eq=False)
class Op:
    """An operator. Plain values among its inputs are constants; bytes as options make it custom."""

    kind: str | int
    inputs: list = field(
        converter=lambda xs: [x if x is None or isinstance(x, Tensor) else const(x) for x in xs]
    )
    outputs: list = field(converter=lambda ys: [ys] if isinstance(ys, Tensor) else list(ys))
    options: Any = None
    intermediates: Sequence[Tensor] = ()
    version: int = 1


class Graph:
    """A subgraph. By default it goes from the fed tensors to the last operator's outputs."""

    def __init__(self, *ops, inputs=None, outputs=None):
        self.ops = ops
        used = [t for op in ops for t in (*op.inputs, *op.outputs, *op.intermediates) if t]
        self.tensors = list(dict.fromkeys([*(inputs or ()), *used, *(outputs or ())]))
        self.inputs = [t for t in self.tensors if t.fed is not None] if inputs is None else inputs
        self.outputs = ops[-1].outputs if outputs is None else outputs

    def name(self, tensor):
        return tensor.name or f"t{self.tensors.index(tensor)}"

    @property
    def feeds(self):
        return {self.name(tensor): tensor.fed for tensor in self.inputs}

    def model(self, **signatures):
        """The schema's objects for a file. Each signature is a `Graph`."""
        model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()], subgraphs=[])
        graphs = list(dict.fromkeys([self, *signatures.values()]))
        for graph in graphs:  # Called subgraphs are appended during the loop.
            model.subgraphs.append(graph._subgraph(model, graphs))
        model.signatureDefs = [
            schema.SignatureDefT(
                g._tensor_map("in", g.inputs), g._tensor_map("out", g.outputs), key, graphs.index(g)
            )
            for key, g in signatures.items()
        ]
        return model

    def file(self, **signatures):
        return pack(self.model(**signatures))

    def _indices(self, tensors):
        return [-1 if tensor is None else self.tensors.index(tensor) for tensor in tensors]

    def _tensor_map(self, prefix, tensors):
        return [schema.TensorMapT(f"{prefix}{n}", i) for n, i in enumerate(self._indices(tensors))]

    def _subgraph(self, model, graphs):
        return schema.SubGraphT(
            tensors=[self._tensor(tensor, model) for tensor in self.tensors],
            inputs=self._indices(self.inputs),
            outputs=self._indices(self.outputs),
            operators=[self._operator(op, model, graphs) for op in self.ops],
        )

    def _tensor(self, tensor, model):
        type_name = tensor.dtype if isinstance(tensor.dtype, str) else np.dtype(tensor.dtype).name
        table = schema.TensorT(
            shape=list(tensor.shape),
            type=getattr(schema.TensorType, type_name.upper()),
            name=self.name(tensor),
        )
        if tensor.scale is not None:
            scales = np.atleast_1d(tensor.scale)
            table.quantization = schema.QuantizationParametersT(
                scale=scales.tolist(),
                zeroPoint=np.broadcast_to(tensor.zero_point, scales.shape).tolist(),
                quantizedDimension=tensor.axis,
            )
        if tensor.value is not None:
            table.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT(np.frombuffer(tensor.value.tobytes(), np.uint8)))
        vars(table).update(tensor.fields)
        return table

    def _operator(self, op, model, graphs):
        table = schema.OperatorT(
            opcodeIndex=len(model.operatorCodes),
            inputs=self._indices(op.inputs),
            outputs=self._indices(op.outputs),
            intermediates=self._indices(op.intermediates),
        )
        if isinstance(op.options, bytes):
            table.customOptions = list(op.options)
            code, custom = schema.BuiltinOperator.CUSTOM, op.kind
        else:
            code, custom = vars(schema.BuiltinOperator).get(op.kind, op.kind), None
            if op.options is not None:
                _attach(table, copy.copy(op.options), graphs)
        version = 2 if op.kind == "BROADCAST_TO" else op.version  # LiteRT lacks its version 1.
        model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom, version, code))
        return table


def _attach(operator, table, graphs):
    def resolved(value):
        if isinstance(value, list):
            return list(map(resolved, value))
        if isinstance(value, Graph):
            graphs.extend([value] * (value not in graphs))
            return graphs.index(value)
        return value

    vars(table).update({key: resolved(value) for key, value in vars(table).items()})
    name = type(table).__name__.removesuffix("T")
    if hasattr(schema.BuiltinOptions, name):
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        operator.builtinOptions = table
    else:
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, name)
        operator.builtinOptions2 = table


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpack(data):
    return schema.ModelT.InitFromPackedBuf(bytearray(data), 0)


class LiteRt:
    """The interpreter, with one of its three sets of kernels. It keeps state between runs."""

    def __init__(self, data, kernels="reference"):
        self._interpreter = Interpreter(
            model_content=data,
            num_threads=1,
            experimental_op_resolver_type=_RESOLVERS[kernels],
            experimental_preserve_all_tensors=kernels != "xnnpack",
        )
        self._allocated = False
        # Some kernels rename their outputs when they are prepared.
        self._outputs = {d["name"]: d["index"] for d in self._interpreter.get_output_details()}

    def run(self, inputs):
        interpreter = self._interpreter
        indices = {}
        for details in interpreter.get_input_details():
            indices[details["index"]] = value = inputs[details["name"]]
            if tuple(details["shape"]) != value.shape:
                interpreter.resize_tensor_input(details["index"], value.shape)
                self._allocated = False
        if not self._allocated:
            interpreter.allocate_tensors()
            self._allocated = True
        for index, value in indices.items():
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return {name: self.tensor(index) for name, index in self._outputs.items()}

    def tensor(self, index):
        """Any tensor of the first subgraph, as the last run left it."""
        return np.asarray(self._interpreter.get_tensor(index))


def assert_within_steps(actual, expected, steps=1):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        worst = np.abs(got.astype(np.int64) - wanted.astype(np.int64)).max(initial=0)
        assert worst <= steps, f"{name} is {worst} steps away"


def assert_matches_litert(graph, *, runs=1, tolerance=1e-5, kernels="reference"):
    """Floats agree, quantized values are within a step, and plain integers are equal."""
    graph = Graph(graph) if isinstance(graph, Op) else graph
    data = graph.file()
    oracle = LiteRt(data, kernels)
    with nnplug.load(data, backends=["CpuRef"]) as network:
        for _ in range(runs):
            expected, actual = oracle.run(graph.feeds), network.run(graph.feeds)
            assert list(actual) == list(expected)
            for tensor in graph.outputs:
                name = graph.name(tensor)
                pair = {name: actual[name]}, {name: expected[name]}
                if expected[name].dtype.kind == "f":
                    assert_agrees(*pair, tolerance)
                else:
                    assert_within_steps(*pair, steps=int(tensor.scale is not None))
