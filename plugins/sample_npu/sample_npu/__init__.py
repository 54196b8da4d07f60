"""SampleNpu: a backend for a simulated int8 NPU. There is no hardware, and it is not fast."""

from nnplug_spec import BackendCapabilities, BackendDeclaration, BackendVersion, Option, hookimpl
from sample_npu.backend import NpuBackend
from sample_npu.memory import ImportFactory, PrivateFactory
from sample_npu.rules import RULES

__all__ = ["nnplug_backends"]


@hookimpl
def nnplug_backends() -> list[BackendDeclaration]:
    """Declare the backend, without touching the device."""
    return [
        BackendDeclaration(
            id="SampleNpu",
            api_version=BackendVersion(1, 1),
            description="A simulator of a small int8 NPU",
            layer_support=RULES,
            tensor_handle_factories=[PrivateFactory, ImportFactory],
            capabilities=BackendCapabilities(min_partition_layers=3),
            options=[
                Option("sram_kib", 512, "The size of the simulated SRAM, in KiB"),
                Option("memory_kib", 16384, "The size of its private memory, in KiB"),
            ],
            create=NpuBackend,
        )
    ]
