"""Faults that need a rare shape, constant or wiring to show."""

import functools

import numpy as np

import nnplug_spec as spec
from support.faulty.arithmetic import windows
from support.faulty.parts import ID, declare, faults

_ADD = spec.Supports(spec.ElementwiseBinary, operation=spec.BinaryOperation.ADD, equal_shapes=True)
_DENSE = spec.Supports(spec.FullyConnected, constant_inputs=["weights", "bias"])


def shapes(flaw):
    backend, programs = spec.ArrayBackend(ID), {}

    @backend.implements(spec.Transpose)
    def transpose(layer, x, *, info):
        order, shape = layer.permutation, info.node.output.shape
        if flaw == "program_kept_by_shapes":
            order = programs.setdefault((x.shape, shape), order)
        if flaw == "only_five_axes_move" and x.ndim > 5:
            return x.reshape(shape)
        return x.transpose(order)

    @backend.implements(spec.Pooling2d, algorithm=spec.PoolingAlgorithm.MAX)
    def pool(layer, x):
        y = windows(layer, x, -np.inf).max((3, 4))
        return y[np.arange(len(y)) % 4] if flaw == "batch_wraps_at_four" else y

    return backend


def values(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.Softmax)
    def softmax(layer, x):
        scores = layer.beta * (x.astype(np.float64) - x.max(layer.axis, keepdims=True))
        if flaw == "exponent_wraps_on_a_mask":
            scores = -(-scores % 2**15)
        return np.exp(scores) / np.exp(scores).sum(layer.axis, keepdims=True)

    @backend.implements(spec.ElementwiseBinary, operation=spec.BinaryOperation.MUL)
    def multiply(layer, a, b, *, info):
        is_idle = info.node.inputs[1].is_constant and (b == 1).all()
        if flaw == "product_with_ones_is_a_copy" and is_idle:
            return np.resize(a, info.node.output.shape)
        return a * b

    return backend


def wide_integers(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(
        spec.Dequantize, dtypes=spec.DataType.QSYMM_S16, per_tensor=True, to=spec.DataType.FLOAT32
    )
    def dequantize(layer, x, *, info):
        code = info.node.inputs[0].info.quantization
        zero_point = 0 if flaw == "int16_taken_to_be_symmetric" else code.zero_point
        return code.scale * (x.astype(np.int32) - zero_point)

    return backend


def queued(flaw):
    """A device whose copies in join the queue of their context, which its copies out drain."""

    class Handle(spec.TensorHandle):
        def copy_in_from(self, source):
            self.factory.queue.append(functools.partial(np.copyto, self.map(), source.copy()))
            if flaw != "copy_in_is_only_queued":
                self.factory.drain()

        def copy_out_to(self, target):
            self.factory.drain()
            np.copyto(target, self.map())

    class Memory(spec.HostTensorHandleFactory):
        id = f"{ID}/Queued"
        import_flags = export_flags = spec.MemorySource.UNDEFINED
        coherent = supports_map_unmap = False
        supports_copy = True

        def __init__(self, backend):
            super().__init__(backend)
            self.queue = []

        def drain(self):
            while self.queue:
                self.queue.pop(0)()

        def create_tensor_handle(self, info, *, layout=None, managed=True):
            return Handle(info, self)

    class Workload(spec.IWorkload):
        def __init__(self, info):
            self.handles = info.inputs + info.outputs

        def execute(self):
            for handle in self.handles:
                handle.factory.drain()
            np.add(*(handle.map() for handle in self.handles))

    class Context(spec.IWorkloadFactory):
        def __init__(self, memory):
            self.memory = memory

        def create_workload(self, layer, info):
            return Workload(info)

        def synchronize(self):
            self.memory.drain()

    class Backend(spec.IBackendInternal):
        def create_workload_factory(self, registry):
            return Context(registry.resolve(Memory.id))

    return declare(layer_support=[_ADD], tensor_handle_factories=[Memory], create=Backend)


def recurrent(flaw):
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.Lstm, cell_clip=0.0)
    def lstm(layer, x, weights, recurrent_weights, bias, hidden, cell):
        steps, first = [], cell
        for time in range(x.shape[1]):
            if flaw == "cell_reloaded_with_each_chunk" and time % 16 == 0:
                cell = first
            gates = np.split(x[:, time] @ weights.T + hidden @ recurrent_weights.T + bias, 4, 1)
            entering, kept, _, shown = (np.tanh(gate / 2) / 2 + 0.5 for gate in gates)
            cell = kept * cell + entering * np.tanh(gates[2])
            steps.append(hidden := shown * np.tanh(cell))
        return np.stack(steps, 1), hidden, cell

    return backend


def residual(flaw):
    """Fuses a dense layer with the sum that follows it."""

    class Workload(spec.IWorkload):
        def __init__(self, layer, info):
            self.layer, self.info = layer, info

        def execute(self):
            x, *rest = (handle.map() for handle in self.info.inputs)
            if isinstance(self.layer, spec.Fused):
                dense, total = self.layer.subgraph.nodes
                y = x @ dense.inputs[1].value.T + dense.inputs[2].value
                known = {dense.output: y} | dict(
                    zip(self.info.node.inputs, [x, *rest], strict=True)
                )
                if flaw == "residual_taken_for_a_second_input":
                    known[dense.inputs[0]] = 0
                y = np.add(*(known.get(tensor, tensor.value) for tensor in total.inputs))
            else:
                y = x + rest[0] if len(rest) == 1 else x @ rest[0].T + rest[1]
            self.info.outputs[0].map()[...] = y

    class Backend(spec.IBackendInternal, spec.IWorkloadFactory):
        def create_workload_factory(self, registry):
            return self

        def create_workload(self, layer, info):
            return Workload(layer, info)

    return declare(
        layer_support=[_DENSE, _ADD],
        fusions=[spec.Fusion("residual", _DENSE, _ADD)],
        tensor_handle_factories=[spec.HOST_FACTORY_ID],
        create=Backend,
    )


FAULTS = [
    *faults(shapes, "rule Transpose", program_kept_by_shapes="wrong", only_five_axes_move="wrong"),
    *faults(shapes, "rule Pooling2d", batch_wraps_at_four="wrong"),
    *faults(values, "rule Softmax", exponent_wraps_on_a_mask="wrong"),
    *faults(values, "rule ElementwiseBinary", product_with_ones_is_a_copy="wrong"),
    *faults(wide_integers, "rule Dequantize", int16_taken_to_be_symmetric="wrong"),
    *faults(queued, "factory Suspect/Queued", copy_in_is_only_queued="broken-promise"),
    *faults(recurrent, "rule Lstm", cell_reloaded_with_each_chunk="wrong"),
    *faults(residual, "fusion residual", residual_taken_for_a_second_input="wrong"),
]
