"""Finding the layers that a CPU runs together."""

from collections.abc import Mapping

from nnplug_opencl.layers.cpu_groups import merged_kernels
from nnplug_opencl.layers.job import Job
from nnplug_opencl.merging.groups import graph_of, is_arithmetic, layers_of, sole_reader, substitute
from nnplug_opencl.target import Target
from nnplug_opencl.weights import is_byte_differences
from nnplug_spec import (
    Activation,
    ActivationFunction,
    BinaryOperation,
    Cast,
    Convolution2d,
    DataType,
    DepthwiseConvolution2d,
    ElementwiseBinary,
    ElementwiseUnary,
    FullyConnected,
    Graph,
    Node,
    OptimizationViews,
    SubgraphView,
    Tensor,
    UnaryOperation,
)

_DEEPEST_BYTE_SUM = 2**31 // 255**2


def merge_for_cpu(partition: SubgraphView, target: Target) -> OptimizationViews:
    """Substitute each group that has kernels by one layer."""
    graph = graph_of(partition)
    makers = {y: layer for node in graph.nodes for layer in layers_of(node) for y in layer.outputs}
    groups: list[list[Node]] = []
    taken: set[Node] = set()
    for node in graph.nodes:
        if node in taken or len(node.outputs) > 1 or (reader := sole_reader(graph, node)) is None:
            continue
        if _is_expansion(node, reader, target):
            group = [node, reader]
        elif target.is_batched and _is_byte_product(node, reader, makers):
            group = [node, reader, *_tail(graph, reader, taken)]
        else:
            continue
        if merged_kernels(Job(tuple(x for member in group for x in layers_of(member)), target)):
            groups.append(group)
            taken.update(group)
    return substitute(graph, groups)


def _is_only_the_input(node: Node, reader: Node) -> bool:
    """Whether the reader takes the node's result as its first layer's input, and nowhere else."""
    inputs = [x for layer in layers_of(reader) for x in layer.inputs]
    return [place for place, x in enumerate(inputs) if x is node.output] == [0]


def _keeps_shape(node: Node) -> bool:
    return len({layer.output.shape for layer in layers_of(node)}) == 1


def _is_expansion(node: Node, reader: Node, target: Target) -> bool:
    """Whether a pointwise convolution makes more for a depthwise one than stays in the cache."""
    (first, *between), second = layers_of(node), layers_of(reader)[0]
    return (
        first.layer == Convolution2d(kernel=1)
        and isinstance(second.layer, DepthwiseConvolution2d)
        and [type(layer.layer) for layer in between] in ([], [Activation])
        and first.output.dtype is DataType.FLOAT32
        and first.inputs[1].is_constant
        and second.inputs[1].is_constant
        and first.inputs[0].shape[3] < first.output.shape[3] == second.output.shape[3]
        and first.output.info.nbytes > target.cache_bytes // 4
        and _keeps_shape(reader)
        and _is_only_the_input(node, reader)
    )


def _is_byte_product(node: Node, reader: Node, makers: Mapping[Tensor, Node]) -> bool:
    """Whether floats that hold bytes, less one number, are multiplied by small whole weights.

    Readers spell a product of dynamically quantized numbers like that, so that any backend runs it.
    """
    last, product = layers_of(node)[-1], layers_of(reader)[0]
    return (
        last.layer == ElementwiseBinary(BinaryOperation.SUB)
        and isinstance(product.layer, FullyConnected)
        and all(layer.layer.elementwise for layer in layers_of(node))
        and last.inputs[1].info.size == 1 < product.inputs[0].shape[-1] <= _DEEPEST_BYTE_SUM
        and last.inputs[0].shape == last.output.shape
        and _keeps_shape(node)
        and _keeps_shape(reader)
        and _is_only_the_input(node, reader)
        and _holds_bytes(last.inputs[0], makers)
        and is_byte_differences(product.inputs[1])
    )


def _tail(graph: Graph, product: Node, taken: set[Node]) -> list[Node]:
    """Return the arithmetic that alone reads a product's result, if it can be its epilogue."""
    reader = sole_reader(graph, product)
    if reader is None or reader in taken or not is_arithmetic(reader):
        return []
    return [reader] if _keeps_shape(reader) and reader.output.shape == product.output.shape else []


def _holds_bytes(tensor: Tensor, makers: Mapping[Tensor, Node]) -> bool:
    if (node := makers.get(tensor)) is None:
        return False
    match node.layer:
        case Cast():
            return node.inputs[0].dtype is DataType.UNSIGNED8
        case Activation(ActivationFunction.CLIP, 0, 255):
            return _is_whole(node.inputs[0], makers)
    return False


def _is_whole(tensor: Tensor, makers: Mapping[Tensor, Node], depth: int = 4) -> bool:
    node = makers.get(tensor)
    if node is None or not depth:
        return is_byte_differences(tensor)
    match node.layer:
        case ElementwiseUnary(UnaryOperation.ROUND):
            return True
        case Cast():
            return node.inputs[0].dtype.is_integer
        case Activation(ActivationFunction.CLIP, 0, 255) | ElementwiseBinary(BinaryOperation.ADD):
            return all(_is_whole(x, makers, depth - 1) for x in node.inputs)
    return False
