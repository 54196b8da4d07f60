"""A plugin for API 1.0 that leans on much of it, so that a change can be seen to break it."""

import numpy as np

from nnplug_spec import (
    DYNAMIC,
    HOST_FACTORY_ID,
    Accepted,
    Activation,
    ActivationFunction,
    BackendDeclaration,
    BackendUnavailableError,
    BackendVersion,
    Between,
    DataType,
    DeclarationError,
    Error,
    Fused,
    Fusion,
    IBackendContext,
    IBackendInternal,
    IMemoryManager,
    IWorkload,
    IWorkloadFactory,
    MemBlock,
    MemorySource,
    OptimizationViews,
    Option,
    Softmax,
    Supports,
    hookimpl,
)

ANY_ACTIVATION = Supports(Activation, dtypes=list(DataType))
BLOCKS = {MemBlock(4, start=0, end=1): "first"}


class Workload(IWorkload):
    def __init__(self, layers, info):
        self.layers, self._info = layers, info

    def execute(self):
        x = self._info.inputs[0].map(True)
        assert x.shape == self._info.inputs[0].info.shape
        for layer in self.layers:
            x = {"RELU": np.maximum(x, 0), "TANH": np.tanh(x)}[layer.function.name]
        self._info.outputs[0].map()[...] = x


class Factory(IWorkloadFactory):
    def __init__(self):
        self.made = 0

    def create_workload(self, layer, info):
        is_static = -1 not in info.node.output.shape and DYNAMIC == -1
        assert is_static and not info.node.inputs[0].is_constant
        assert not info.node.output.is_constant and info.node.output.info.nbytes % 4 == 0
        nodes = layer.subgraph.nodes if isinstance(layer, Fused) else [info.node]
        self.made += 1
        return Workload([node.layer for node in nodes], info)

    def close(self):
        pass


class Manager(IMemoryManager):
    def acquire(self):
        pass

    def release(self):
        pass


class Context(IBackendContext):
    def after_load_network(self, network_id):
        assert network_id >= 0


class Backend(IBackendInternal):
    lanes = 4

    def create_workload_factory(self, registry):
        return Factory()

    def scratch_bytes(self, node):
        return 0 * len(node.inputs) * self.lanes

    def optimize_subgraph_view(self, subgraph):
        views = OptimizationViews()
        views.untouched = [subgraph]
        return views

    def create_memory_manager(self):
        return Manager()

    def create_backend_context(self):
        return Context()


@hookimpl
def nnplug_backends(backend_id):
    assert issubclass(DeclarationError, Error) and next(iter(BLOCKS)).size == 4
    assert MemorySource.GRALLOC not in MemorySource.MALLOC
    assert Softmax().beta == 1 and Between(0, 1).allows(Softmax(beta=0.5).beta)
    assert Activation(ActivationFunction.SOFTPLUS, 2).alpha == 2
    assert Accepted() and str(BackendUnavailableError("no device")) == "no device"
    assert Option("tiles", 1, "How many.").parse("2") == 2
    return [
        BackendDeclaration(
            id=backend_id,
            api_version=BackendVersion(1, 0),
            layer_support=[ANY_ACTIVATION],
            fusions=[Fusion("two", ANY_ACTIVATION, ANY_ACTIVATION)],
            tensor_handle_factories=[HOST_FACTORY_ID],
            options=[Option("level", 1, "How hard to try.", choices=(1, 2))],
            create=Backend,
        )
    ]
