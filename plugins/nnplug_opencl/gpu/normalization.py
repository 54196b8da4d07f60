"""Layer and RMS normalization, four elements at a time."""

from attrs import evolve

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import Kernel, read_source
from nnplug_opencl.codegen.scalars import c_type, float_literal, from_real
from nnplug_opencl.codegen.teams import for_each_row
from nnplug_opencl.gpu.quads import finish_quads, instructions, load_quad
from nnplug_opencl.target import Target
from nnplug_spec import DataType, LayerNormalization, Node, RmsNormalization


def normalize(node: Node, target: Target) -> Kernel:
    """Give each row, whose length must be a multiple of four, a team of work items."""
    layer, x, y = node.layer, node.inputs[0], node.output
    assert isinstance(layer, LayerNormalization | RmsNormalization)
    length, store = x.shape[-1], Epilogue.after({y: from_real(y.info, "sum")}, [], {})
    kernel = for_each_row(
        target,
        "normalize",
        (x.info.size // length, length // 4),
        read_source(__package__, "normalization.cl"),
        {**dict(zip(("x", "scale", "bias"), node.inputs, strict=False)), "y": y},
        {
            **load_quad(c_type(x.dtype), target),
            "TO_QUAD": "quad_values" if x.dtype is DataType.FLOAT16 else "",
            **finish_quads(store, target, length, length),
            "CENTRES": isinstance(layer, LayerNormalization),
            "EPSILON": float_literal(layer.epsilon),
        },
    )
    return evolve(kernel, functions=instructions(target), streamed=("scale", "bias"))
