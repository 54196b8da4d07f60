"""Attention, by the CPU's kernels where they suit, and else by its definition."""

import math

from nnplug_opencl.codegen.attention import attention_arguments, attention_defines
from nnplug_opencl.codegen.kernel import Kernel, ceil_div, read_source, round_up
from nnplug_opencl.cpu.attention import attend
from nnplug_opencl.layers.job import Job
from nnplug_spec import Attention

_PART = 32


def attention(layer: Attention, job: Job) -> list[Kernel]:
    """Give a work item part of one query's result, which needs no room that grows with a head."""
    node, target = job.node, job.target
    if target.family == "cpu" and (kernels := attend(node, job.strides, target)):
        return kernels
    *outer, width = node.output.shape
    items = math.prod(outer) * ceil_div(width, _PART)
    group = target.group_size if target.family == "gpu" else 1
    kernel = Kernel(
        kind="attention",
        body=read_source(__package__, "attention.cl"),
        arguments=attention_arguments(node),
        defines=attention_defines(node, job.strides) | {"PART": _PART, "ITEMS": items},
        global_size=(round_up(items, group),),
        local_size=(group,),
    )
    return [kernel]
