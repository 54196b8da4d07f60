"""Runs cases on the OpenCL backend with no planner, so that no pass changes what is tested.

Every tensor has a buffer of its own and starts one element into it. So a kernel that assumes more
than element alignment fails, and Oclgrind sees any access beyond a tensor's end. Run as a module,
this checks the named groups of cases: `python -m support.opencl KERNELS GROUP...`.
"""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import nnplug
import nnplug_opencl
from nnplug.services.onnx_export import OnnxExporter
from nnplug_opencl.backend import ClBackend
from nnplug_spec import (
    Array,
    BackendSetup,
    DataType,
    Fused,
    ICompileCache,
    ITensorHandle,
    ITensorHandleFactory,
    IWorkload,
    IWorkloadFactory,
    Node,
    SubgraphView,
    Tensor,
    TensorInfo,
    WorkloadInfo,
)
from support.opencl_cases import GROUPS, Case

DEVICE = os.environ.get("OPENCL_TEST_DEVICE", "auto")
"""The option `device` for the tests. They fail if it matches none."""


class MemoryCache(ICompileCache):
    """Keeps artefacts in a dictionary."""

    def __init__(self) -> None:
        self.entries: dict[object, bytes] = {}
        self.lookups = 0

    def get_or_build(self, key: object, build: Callable[[], bytes]) -> bytes:
        self.lookups += 1
        if key not in self.entries:
            self.entries[key] = build()
        return self.entries[key]


def make_backend(cache: ICompileCache | None = None, **options: Any) -> ClBackend:
    """Create the backend as the host would."""
    options.setdefault("device", DEVICE)
    (declaration,) = nnplug_opencl.nnplug_backends()
    options = {option.name: option.default for option in declaration.options} | options
    setup = BackendSetup(
        declaration=declaration, options=options, cache=cache or MemoryCache(), onnx=OnnxExporter()
    )
    return ClBackend(setup)


class Bench:
    """One execution context of a backend, driven by hand."""

    def __init__(self, backend: ClBackend) -> None:
        self.backend = backend
        registry = nnplug.TensorHandleFactoryRegistry()
        backend.register_tensor_handle_factories(registry)
        self.factory: ITensorHandleFactory = registry.resolve(nnplug_opencl.FACTORY_ID)
        self.importer: ITensorHandleFactory = registry.resolve(nnplug_opencl.IMPORT_FACTORY_ID)
        self.workloads: IWorkloadFactory = backend.create_workload_factory(registry)

    def handle(self, info: TensorInfo, value: Array | None = None) -> ITensorHandle:
        """Return a handle that holds `value`, or else a pattern that no result should have."""
        assert self.factory.allocator is not None
        handle, skew = self.factory.create_tensor_handle(info), info.dtype.numpy.itemsize
        handle.manage(self.factory.allocator.allocate(skew + info.nbytes, 64), skew)
        junk = np.full(info.nbytes, 0x7B, np.uint8).view(info.dtype.numpy).reshape(info.shape)
        handle.copy_in_from(junk if value is None else value)
        return handle

    def workload(self, node: Node, handles: dict[Tensor, ITensorHandle]) -> IWorkload:
        """Make the node's workload, adding a handle for each tensor that has none yet."""

        def handle(tensor: Tensor) -> ITensorHandle:
            if tensor not in handles:
                handles[tensor] = self.handle(tensor.info, tensor.value)
            return handles[tensor]

        scratch = None
        if size := self.backend.scratch_bytes(node):
            scratch = self.factory.create_tensor_handle(TensorInfo([size], DataType.UNSIGNED8))
            scratch.allocate()
        return self.workloads.create_workload(node.layer, WorkloadInfo(node, handle, scratch))

    def run(self, cases: Sequence[Case]) -> list[list[Array]]:
        """Return each case's outputs. All the cases share one program, which is far quicker."""
        handles = {
            tensor: self.handle(tensor.info, case.inputs[tensor.name])
            for case in cases
            for tensor in case.graph.inputs
        }
        workloads = [self.workload(_as_node(case), handles) for case in cases]
        self.workloads.after_workloads_created()
        for workload in workloads:
            workload.execute()
        self.workloads.synchronize()
        return [[read(handles[y]) for y in case.graph.outputs.values()] for case in cases]


def read(handle: ITensorHandle) -> Array:
    """Return a copy of a handle's tensor."""
    array = np.empty(handle.shape, handle.info.dtype.numpy)
    handle.copy_out_to(array)
    return array


def disagreements(backend: ClBackend, cases: Iterable[Case]) -> list[str]:
    """Describe each case whose outputs are not CpuRef's."""
    cases, found = list(cases), []
    with nnplug.Runtime() as runtime:
        for case, outputs in zip(cases, Bench(backend).run(cases), strict=True):
            with runtime.load(case.graph, backends=["CpuRef"]) as network:
                expected = network.run(case.inputs)
            for (name, tensor), actual in zip(case.graph.outputs.items(), outputs, strict=True):
                if not (close := _agrees(tensor, actual, expected[name])).all():
                    wrong, right = actual[~close][:4], expected[name][~close][:4]
                    found.append(f"{case}: {(~close).sum()} differ, such as {wrong} for {right}")
    return found


def _agrees(tensor: Tensor, actual: Array, expected: Array) -> Array:
    if tensor.dtype.is_quantized:
        return np.asarray(np.abs(actual.astype(int) - expected) <= 1)
    if tensor.dtype is not DataType.FLOAT32:
        return np.asarray(actual == expected)
    typical = np.median(np.abs(expected[np.isfinite(expected) & (expected != 0)]))
    return np.asarray(np.isclose(actual, expected, 1e-5, 1e-5 * typical + 1e-7, equal_nan=True))


def _as_node(case: Case) -> Node:
    nodes = case.graph.nodes
    if len(nodes) == 1:
        return nodes[0]
    view = SubgraphView.of(case.graph, nodes)
    return Node("chain", Fused(subgraph=view, pattern="chain"), view.inputs, view.outputs)


if __name__ == "__main__":
    kernels, *groups = sys.argv[1:]
    opened = make_backend(kernels=kernels)
    print(opened.device_identity)
    sys.exit("\n".join(d for name in groups for d in disagreements(opened, GROUPS[name]())) or None)
