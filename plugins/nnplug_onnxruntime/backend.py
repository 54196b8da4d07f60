"""Compiling a partition to a session, and running that on the host's own memory."""

from typing import Any, Final

from nnplug_onnxruntime.providers import CPU_PROVIDER, choose_provider
from nnplug_spec import (
    BackendCapabilities,
    BackendSetup,
    BackendUnavailableError,
    Declined,
    Error,
    IBackendInternal,
    ITensorHandleFactoryRegistry,
    IWorkload,
    IWorkloadFactory,
    Layer,
    OptimizationViews,
    PreCompiled,
    SubgraphView,
    WorkloadInfo,
    precompile,
)

_FATAL_ONLY: Final = 4
_MOST_THREADS: Final = 1024
_SESSION_SETTINGS: Final = {
    # Threads that spin between runs would take the cores from the other partitions.
    "session.force_spinning_stop": "1",
    # These two shortcuts change quantized results: one skips a rounding, the other saturates.
    "session.disable_double_qdq_remover": "1",
    "session.x64quantprecision": "1",
}
# It pushes an int8 DequantizeLinear through a Slice, and then refuses its own result.
_FAULTY_PASSES: Final = ["QDQPropagationTransformer"]


class OnnxRuntimeBackend(IBackendInternal):
    """Makes one session for each partition. Execution contexts share it, as it is thread-safe."""

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        try:
            import onnxruntime
        except ImportError as error:
            raise BackendUnavailableError(
                f"cannot import onnxruntime ({error}). Run: pip install onnxruntime"
            ) from error
        self._engine = onnxruntime
        self._provider = choose_provider(onnxruntime, setup.options)
        if not 0 <= (threads := setup.options["threads"]) <= _MOST_THREADS:
            raise Error(f"the option threads takes 0 to {_MOST_THREADS}, not {threads}")

    @property
    def device_identity(self) -> str:
        return f"ONNX Runtime {self._engine.__version__}, {self._provider}"

    @property
    def capabilities(self) -> BackendCapabilities:
        # The rules describe the CPU provider. Only a plugin provider knows what it takes.
        return BackendCapabilities(may_decline=self._provider.device is not None)

    def optimize_subgraph_view(self, subgraph: SubgraphView) -> OptimizationViews:
        return precompile(subgraph, self._compile)

    def create_workload_factory(self, registry: ITensorHandleFactoryRegistry) -> IWorkloadFactory:
        return _WorkloadFactory()

    def _compile(self, part: SubgraphView) -> Any:
        """Return a session, or `Declined`."""
        if refusal := self.setup.onnx.refusal(part):
            return Declined(refusal)
        model, provider = self.setup.onnx.export(part), self._provider
        options = self._engine.SessionOptions()
        options.intra_op_num_threads = self.setup.options["threads"]
        options.log_severity_level = _FATAL_ONLY
        for key, value in _SESSION_SETTINGS.items():
            options.add_session_config_entry(key, value)
        if provider.device is not None:
            # What a plugin provider leaves goes to the next backend, where `explain` shows it.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            options.add_provider_for_devices([provider.device], provider.options)
        try:
            session = self._engine.InferenceSession(
                model,
                options,
                None if provider.device else [provider.name],
                provider_options=None if provider.device else [provider.options],
                enable_fallback=False,
                disabled_optimizers=_FAULTY_PASSES,
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            return Declined(f"ONNX Runtime refused it: {' '.join(str(error).split())}")
        if provider.name not in session.get_providers():
            return Declined(f"{provider.name} did not start. Are its libraries installed?")
        return session


class _WorkloadFactory(IWorkloadFactory):
    def create_workload(self, layer: Layer, info: WorkloadInfo) -> IWorkload:
        assert isinstance(layer, PreCompiled)
        return _SessionWorkload(layer.payload, info)


class _SessionWorkload(IWorkload):
    """Has the session read and write the handles' memory directly."""

    def __init__(self, session: Any, info: WorkloadInfo) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._input_names = [port.name for port in session.get_inputs()]
        self._output_names = [port.name for port in session.get_outputs()]
        self._uploads = session.get_providers() != [CPU_PROVIDER]
        self.rebind(info)

    def rebind(self, info: WorkloadInfo) -> None:
        # The binding holds bare addresses, so the arrays are kept here.
        self._inputs = [handle.map() for handle in info.inputs]
        self._outputs = [handle.map() for handle in info.outputs]
        self._bind_inputs()
        for name, array in zip(self._output_names, self._outputs, strict=True):
            self._binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def execute(self) -> None:
        # A provider with memory of its own takes its copy of an input when that is bound.
        if self._uploads:
            self._bind_inputs()
        self._session.run_with_iobinding(self._binding)

    def _bind_inputs(self) -> None:
        for name, array in zip(self._input_names, self._inputs, strict=True):
            self._binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
