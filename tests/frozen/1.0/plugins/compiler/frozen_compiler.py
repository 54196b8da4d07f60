"""A plugin written for API 1.0 that compiles whole partitions. Its handles are Legacy."""

import json

import numpy as np

from nnplug_spec import (
    Activation,
    ActivationFunction,
    BackendCapabilities,
    BackendDeclaration,
    BinaryOperation,
    Declined,
    ElementwiseBinary,
    ElementwiseUnary,
    GraphBuilder,
    HostAllocator,
    IBackendInternal,
    ILayerSupport,
    IWorkload,
    IWorkloadFactory,
    ManagedConstTensorHandle,
    OptimizationViews,
    Option,
    PreCompiled,
    RuleSupport,
    Supports,
    TensorHandle,
    UnaryOperation,
    hookimpl,
)

INSTRUCTIONS = {
    "RELU": lambda x: np.maximum(x, 0),
    "NEG": np.negative,
    "ABS": np.abs,
    "ADD": np.add,
    "MUL": np.multiply,
}
RULES = RuleSupport(
    [
        Supports(Activation, function=ActivationFunction.RELU),
        Supports(ElementwiseUnary, operation=[UnaryOperation.NEG, UnaryOperation.ABS]),
        Supports(ElementwiseBinary, operation={BinaryOperation.ADD, BinaryOperation.MUL}),
    ]
)


class Support(ILayerSupport):
    def is_layer_supported(self, node):
        if node.output.info.rank > 6:
            return Declined("the compiler takes up to six axes")
        return RULES.is_layer_supported(node)

    @property
    def rules(self):
        return RULES.rules


class Mnemonics:
    def visit_activation(self, node):
        return node.layer.function.name

    def visit(self, node):
        return node.layer.operation.name


def compile_part(part):
    """Write the part as instructions on registers. Its inputs are in the first ones."""
    registers = {tensor: index for index, tensor in enumerate(part.inputs)}
    code = []
    for node in part.nodes:
        for tensor in node.inputs:
            if tensor not in registers:
                registers[tensor] = len(registers)
                code.append(["LOAD", tensor.value.tolist()])
        code.append([node.accept(Mnemonics()), [registers[tensor] for tensor in node.inputs]])
        registers[node.output] = len(registers)
    return json.dumps([code, [registers[tensor] for tensor in part.outputs]]).encode()


class Handle(TensorHandle):
    def allocate(self):
        self.allocate_from(HostAllocator(), 32)


class Program(IWorkload):
    def __init__(self, program, info):
        self._code, self._results = json.loads(program)
        self._inputs, self._outputs = info.inputs, info.outputs

    def execute(self):
        registers = []
        for handle in self._inputs:
            with ManagedConstTensorHandle(handle) as guard:
                registers.append(guard.map().copy())
        for name, operands in self._code:
            if name == "LOAD":
                registers.append(np.float32(operands))
            else:
                registers.append(INSTRUCTIONS[name](*(registers[index] for index in operands)))
        for handle, index in zip(self._outputs, self._results, strict=True):
            handle.get_tensor(np.float32)[...] = registers[index]


class Single(IWorkload):
    def __init__(self, info):
        self._function = INSTRUCTIONS[info.node.accept(Mnemonics())]
        self._inputs, [self._output] = info.inputs, info.outputs

    def execute(self):
        arrays = [handle.get_const_tensor() for handle in self._inputs]
        self._output.copy_in_from(np.asarray(self._function(*arrays)))


class Workloads(IWorkloadFactory):
    def create_tensor_handle(self, info):
        return Handle(info)

    def create_workload(self, layer, info):
        return Program(layer.payload, info) if isinstance(layer, PreCompiled) else Single(info)


class Compiler(IBackendInternal):
    def __init__(self, setup):
        super().__init__(setup)
        self.compiled, self.exported = 0, []

    def optimize_subgraph_view(self, subgraph):
        views, most = OptimizationViews(), self.setup.options["most_bytes"]
        if self.setup.options["mode"] == "interpret":
            return views.add_untouched(subgraph)
        large = [node for node in subgraph.nodes if node.output.info.nbytes > most]
        for node in large:
            views.add_failed(subgraph.part([node]), f"it writes more than {most} bytes")
        for part in subgraph.without(large):
            if self.setup.options["mode"] == "rewrite":
                views.add_substitution(part, self._rewrite(part))
            else:
                program = self.setup.cache.get_or_build((part, 1), lambda p=part: self._compile(p))
                views.add_precompiled(part, program)
        return views

    def create_workload_factory(self, registry):
        return Workloads()

    def _compile(self, part):
        self.compiled += 1
        if self.setup.options["export"] and self.setup.onnx.refusal(part) is None:
            self.exported.append(self.setup.onnx.export(part))
        return compile_part(part)

    def _rewrite(self, part):
        builder = GraphBuilder()
        now = {t: builder.input(f"in{i}", t.shape, t.dtype) for i, t in enumerate(part.inputs)}
        for node in part.nodes:
            now[node.output] = builder.add(node.layer, *(now.get(t, t) for t in node.inputs))
        return builder.build({f"out{i}": now[t] for i, t in enumerate(part.outputs)})


class Plugin:
    @hookimpl
    def nnplug_backends(self, backend_id, api_version):
        modes = ["compile", "rewrite", "interpret"]
        return [
            BackendDeclaration(
                id=backend_id,
                api_version=api_version,
                layer_support=Support(),
                capabilities=BackendCapabilities(min_partition_layers=2),
                options=[
                    Option("mode", "compile", "what to do with a partition", choices=modes),
                    Option("most_bytes", 1 << 30, "the largest result that it can hold"),
                    Option("export", False, "also keep each part as ONNX"),
                ],
                description="Compiles elementwise layers",
                create=Compiler,
            )
        ]


plugin = Plugin()
