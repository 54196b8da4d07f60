"""A plugin written for API 1.1, around a compiler that may refuse and needs no device.

With `FROZEN_COMPILER_UNPLUGGED` set, this is a build machine: there is nothing to run on.
"""

import json
import os

import numpy as np

import nnplug_spec as spec

INSTRUCTIONS = {
    "ADD": np.add,
    "MUL": np.multiply,
    "RMS": lambda x, scale, epsilon: x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale,
}


def compile_part(part):
    """Write the part as instructions on registers. Its inputs are in the first ones."""
    registers = {tensor: index for index, tensor in enumerate(part.inputs)}
    code = []
    for node in part.nodes:
        for tensor in node.inputs:
            if tensor not in registers:
                registers[tensor] = len(registers)
                code.append(["LOAD", [], tensor.value.tolist()])
        operands = [registers[tensor] for tensor in node.inputs]
        if isinstance(node.layer, spec.RmsNormalization):
            code.append(["RMS", operands, node.layer.epsilon])
        else:
            code.append([node.layer.operation.name, operands])
        registers[node.output] = len(registers)
    return json.dumps([code, [registers[tensor] for tensor in part.outputs]]).encode()


class Program(spec.IDeviceResource):
    def __init__(self, backend, binary):
        self._backend = backend
        self._code, self._results = json.loads(binary)
        backend.programs.add(self)

    def run(self, arrays):
        if not self._backend.has_device:
            raise spec.BackendUnavailableError("there is no device to run on")
        assert self in self._backend.programs, "it has been released"
        registers = [array.astype(np.float64) for array in arrays]
        for name, operands, *literals in self._code:
            instruction = np.array if name == "LOAD" else INSTRUCTIONS[name]
            registers.append(instruction(*(registers[index] for index in operands), *literals))
        return [registers[index] for index in self._results]

    def release(self):
        self._backend.programs.remove(self)


class Launch(spec.IWorkload):
    def __init__(self, program, info):
        self._program, self._inputs, self._outputs = program, info.inputs, info.outputs

    def execute(self):
        results = self._program.run([handle.map() for handle in self._inputs])
        for handle, result in zip(self._outputs, results, strict=True):
            handle.map()[...] = result


class Workloads(spec.IWorkloadFactory):
    def create_workload(self, layer, info):
        return Launch(layer.payload, info)


class Compiler(spec.IBackendInternal):
    def __init__(self, setup):
        super().__init__(setup)
        self.has_device = "FROZEN_COMPILER_UNPLUGGED" not in os.environ
        if not (self.has_device or setup.offline):
            raise spec.BackendUnavailableError("plug the device in")
        self.compiled, self.programs = 0, set()

    @property
    def device_identity(self):
        return f"an engine with {self.setup.options['axes']} axes"

    def optimize_subgraph_view(self, subgraph):
        return spec.precompile(subgraph, self._build)

    def create_workload_factory(self, registry):
        return Workloads()

    def _build(self, part):
        if any(node.output.info.rank > self.setup.options["axes"] for node in part.nodes):
            return spec.Declined("too many axes")
        return Program(self, self.setup.cache.get_or_build(part, lambda: self._compile(part)))

    def _compile(self, part):
        self.compiled += 1
        return compile_part(part)


@spec.hookimpl
def nnplug_backends():
    operations = [spec.BinaryOperation.ADD, spec.BinaryOperation.MUL]
    return [
        spec.BackendDeclaration(
            id="FrozenCompiler",
            api_version=spec.BackendVersion(1, 1),
            layer_support=[
                spec.Supports(spec.RmsNormalization),
                spec.Supports(spec.ElementwiseBinary, operation=operations),
            ],
            tensor_handle_factories=[spec.HOST_FACTORY_ID],
            capabilities=spec.BackendCapabilities(may_decline=True),
            options=[spec.Option("axes", 4, "the most axes that the engine takes")],
            create=Compiler,
        )
    ]
