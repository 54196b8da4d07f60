"""OnnxRuntime: hands whole partitions to ONNX Runtime. It is the model for wrapping an engine."""

from nnplug_onnxruntime.backend import OnnxRuntimeBackend
from nnplug_onnxruntime.providers import CPU_PROVIDER
from nnplug_onnxruntime.rules import RULES
from nnplug_spec import HOST_FACTORY_ID, BackendDeclaration, BackendVersion, Option, hookimpl

__all__: list[str] = []


@hookimpl
def nnplug_backends() -> list[BackendDeclaration]:
    """Declare the backend. ONNX Runtime itself is not imported until the backend is created."""
    return [
        BackendDeclaration(
            id="OnnxRuntime",
            api_version=BackendVersion(1, 1),
            description="Whole partitions, on ONNX Runtime",
            layer_support=RULES,
            tensor_handle_factories=[HOST_FACTORY_ID],
            options=[
                Option("provider", CPU_PROVIDER, "The execution provider, such as CUDA"),
                Option("threads", 0, "Threads inside one operator; 0 lets ONNX Runtime choose"),
                Option("library", "", "A plugin provider: its package or path", loads_code=True),
                Option("device", "", "Which of its devices: cpu, gpu, npu or a number"),
                Option("provider_options", "", "Its own, as KEY=VALUE;KEY=VALUE", loads_code=True),
            ],
            create=OnnxRuntimeBackend,
        )
    ]
