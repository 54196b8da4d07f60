"""Random graphs as TFLite files, with LiteRT's reference kernels as the peer."""

import numpy as np

from differential.accuracy import computed_in
from differential.graphs import NoAnswerError, RandomGraph, Recipes, Value
from differential.values import HALVES, dtype_of
from support import litert

REAL = ("float32", "float32", *HALVES)
QUANTIZED_8 = ("qint8", "quint8")


class TfliteGraph(RandomGraph):
    recipes = Recipes()

    def add(self, operator, *inputs, to=None, **more):
        """A result is like the first operand, unless `to` says otherwise.

        The attribute `table` names the operator's options, and the others are its fields.
        """
        x = next(x for x in inputs if isinstance(x, Value))
        return super().add(operator, *inputs, to=to or self.like(x), **more)

    def like(self, x):
        return [(x.type, x.quantization)]

    def rescaled(self, x, quantization=None):
        return [(x.type, x.quantization and (quantization or self.quantization(x.type)))]

    def file(self):
        tensors = {
            x: _tensor(
                dtype_of(x.type),
                x.quantization,
                shape=x.shape,
                name=x.name,
                value=x.array if x.role == "constant" else None,
                fed=x.array if x.role == "input" else None,
            )
            for x in self.values
        }
        ops = [_op(step, tensors, [tensors[y] for y in step.outputs]) for step in self.steps]
        return litert.Graph(*ops, outputs=[tensors[y] for y in self.outputs]).file()

    def peer(self, step, results):
        tensors = {
            x: _tensor(computed_in(x.type), x.quantization, shape=x.shape, fed=x.versions[0])
            for x in step.operands
        }
        outputs = [_tensor(computed_in(name), quantization) for name, quantization in results]
        graph = litert.Graph(_op(step, tensors, outputs))
        names = [graph.name(tensors[x]) for x in step.operands]
        peer = litert.LiteRt(graph.file())

        def run(*arrays):
            try:
                return list(peer.run(dict(zip(names, arrays, strict=True))).values())
            except (RuntimeError, ValueError) as error:  # Each kernel takes only some types.
                raise NoAnswerError from error

        return run


def _tensor(dtype, quantization, **fields):
    return litert.Tensor(dtype, *(quantization or ()), **fields)


def _op(step, tensors, outputs):
    def tensor(x):
        if isinstance(x, np.ndarray):
            return litert.const(x.astype(np.int32))
        return tensors.get(x)

    fields = dict(step.attributes)
    options = litert.options(fields.pop("table"), **fields) if fields else None
    return litert.Op(step.operator, map(tensor, step.inputs), outputs, options)
