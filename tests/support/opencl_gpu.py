"""Running cases on the GPU family, on whichever device there is.

On an NVIDIA GPU that runs the inline PTX, and elsewhere its portable form.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from attrs import evolve

import nnplug
import nnplug_spec as spec
from nnplug_opencl.backend import ClBackend
from nnplug_spec import Array, DataType, ITensorHandle, Tensor, TensorInfo
from support.opencl import Bench, make_backend
from support.opencl_cases import F32, Case

F16 = DataType.FLOAT16


class AlignedBench(Bench):
    """Starts each tensor at the start of its buffer, and lets kernels rely on that."""

    def __init__(self, backend: ClBackend) -> None:
        backend.target = evolve(backend.target, aligned=True)
        super().__init__(backend)

    def handle(self, info: TensorInfo, value: Array | None = None) -> ITensorHandle:
        handle = self.factory.create_tensor_handle(info)
        handle.allocate()
        handle.copy_in_from(np.full(info.shape, 123, info.dtype.numpy) if value is None else value)
        return handle


def results(
    cases: Sequence[Case], bench: type[Bench] = AlignedBench
) -> Iterator[tuple[Case, Array, Array]]:
    """Yield each output with its case, and CpuRef's."""
    outputs = bench(make_backend(kernels="gpu")).run(cases)
    with nnplug.Runtime() as runtime:
        for case, actual in zip(cases, outputs, strict=True):
            expected = runtime.load(case.graph, ["CpuRef"]).run(case.inputs).values()
            for pair in zip(actual, expected, strict=True):
                yield case, *pair


def assert_close(actual: Array, expected: Array, label: object, tolerance: float = 1e-5) -> None:
    """Allow floats a share of the largest finite one, which for halves is two of their steps."""
    allowed = 1.0
    if expected.dtype.kind == "f":
        share = 2.0**-9 if expected.dtype == np.float16 else tolerance
        allowed = share * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(
        actual.astype(float), expected.astype(float), 0, allowed, err_msg=str(label)
    )


def assert_right(
    cases: Sequence[Case], tolerance: float = 1e-5, bench: type[Bench] = AlignedBench
) -> None:
    """Check each case against CpuRef."""
    for case, actual, expected in results(cases, bench):
        assert_close(actual, expected, case, tolerance)


def assert_merged(case: Case, sizes: Sequence[int]) -> None:
    """Check a whole network against CpuRef, and how many layers each of its merged ones holds."""
    options = {"OpenCL": {"kernels": "gpu"}}
    with (
        nnplug.load(case.graph, ["OpenCL"], options=options, strict=True) as network,
        nnplug.load(case.graph, ["CpuRef"]) as reference,
    ):
        actual = network.run(case.inputs)
        for name, expected in reference.run(case.inputs).items():
            assert_close(actual[name], expected, name)
        layers = [node.layer for node in network.plan.graph.nodes]
    merged = [layer.payload for layer in layers if isinstance(layer, spec.PreCompiled)]
    assert [len(part.nodes) for part in merged] == sizes


def in_half(case: Case) -> Case:
    """Return the case with float16 wherever it has float32."""

    def narrow(value: Array) -> Array:
        with np.errstate(over="ignore"):
            return value.astype(np.float16) if value.dtype == np.float32 else value

    @functools.cache
    def twin(x: Tensor) -> Tensor:
        if x.dtype is not F32:
            return x
        return Tensor(
            x.name, evolve(x.info, dtype=F16), x.value if x.value is None else narrow(x.value)
        )

    def layer(old: spec.Layer) -> spec.Layer:
        return evolve(old, to=F16) if getattr(old, "to", None) is F32 else old

    old = case.graph
    nodes = [
        spec.Node(n.name, layer(n.layer), map(twin, n.inputs), map(twin, n.outputs))
        for n in old.nodes
    ]
    graph = spec.Graph(nodes, map(twin, old.inputs), {n: twin(y) for n, y in old.outputs.items()})
    return Case(graph, {name: narrow(value) for name, value in case.inputs.items()})
