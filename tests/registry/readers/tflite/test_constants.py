"""Constants: borrowed, kept beyond the flatbuffer, or sparse."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import nnplug
from nnplug.errors import ModelError
from nnplug.graphs.folding import FoldingBuilder
from nnplug.readers import tflite
from support.litert import Graph, LiteRt, Op, Tensor, assert_matches_litert, feed, noise, pack
from support.models import assert_agrees

X, WEIGHTS = noise(4, 6), noise(4, 6, seed=1)
PRODUCT = Graph(Op("MUL", [feed(X, name="x"), WEIGHTS], Tensor()))


def with_weights_at_an_offset(offset=4096):
    model = PRODUCT.model()
    model.buffers[1] = schema.BufferT(offset=offset, size=WEIGHTS.nbytes)
    return pack(model).ljust(offset, b"\0") + WEIGHTS.tobytes()


@pytest.mark.parametrize("data", [PRODUCT.file(), with_weights_at_an_offset()], ids=["in", "after"])
def test_weights_are_borrowed_from_the_files_bytes(data):
    builder = FoldingBuilder(lambda node: None)
    outputs = tflite.read(data).translate(builder, {"x": builder.input("x", X.shape)})
    (node,) = builder.build(outputs).nodes
    assert np.shares_memory(node.inputs[1].value, np.frombuffer(data, np.uint8))
    np.testing.assert_array_equal(node.inputs[1].value, WEIGHTS)


def test_weights_after_the_flatbuffer_are_read_as_litert_reads_them():
    data = with_weights_at_an_offset()
    with nnplug.load(data, backends=["CpuRef"]) as network:
        assert_agrees(network.run({"x": X}), LiteRt(data).run({"x": X}))


def test_a_file_cut_short_of_those_weights_is_refused():
    with pytest.raises(ModelError, match=r"truncated.*a buffer ends at byte"):
        tflite.read(with_weights_at_an_offset()[:-1])


def dense(length):
    return schema.DimensionMetadataT(schema.DimensionType.DENSE, length)


def compressed(segments, indices):
    kinds = schema.SparseIndexVector
    return schema.DimensionMetadataT(
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=kinds.Int32Vector,
        arraySegments=schema.Int32VectorT(segments),
        arrayIndicesType=kinds.Uint8Vector,
        arrayIndices=schema.Uint8VectorT(indices),
    )


def densify(count, order, block_map, levels):
    sparsity = schema.SparsityParametersT(order, block_map, levels)
    stored = Tensor(shape=(4, 6), value=noise(count), fields={"sparsity": sparsity})
    return Op("DENSIFY", [stored], Tensor())


@pytest.mark.parametrize(
    "op",
    [
        densify(4, [0, 1], None, [dense(4), compressed([0, 2, 2, 3, 4], [1, 5, 0, 3])]),
        densify(8, [1, 0], None, [compressed([0, 2], [1, 4]), dense(4)]),
        densify(
            18,
            [0, 1, 2, 3],
            [0, 1],
            [dense(2), compressed([0, 1, 3], [1, 0, 1]), dense(2), dense(3)],
        ),
    ],
    ids=["rows", "columns", "blocks"],
)
def test_sparse_constants_agree_with_litert(op):
    assert_matches_litert(op)


@pytest.mark.parametrize(
    "rows",
    [([0, 2, 2, 3, 4], [1, 6, 0, 3]), ([0, 2, 1, 3, 4], [1, 5, 0, 3]), ([0, 4], [0, 1, 2, 3])],
)
def test_sparse_indices_that_do_not_fit_are_refused(rows):
    data = Graph(densify(4, [0, 1], None, [dense(4), compressed(*rows)])).file()
    with pytest.raises(ModelError, match="indices of the sparse constant"):
        nnplug.load(data, backends=["CpuRef"])
