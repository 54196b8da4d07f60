"""Three working plugins, and wheels of them edited to hold a mistake, a style or an addition."""

import zipfile
from collections.abc import Mapping

from attrs import field, frozen

from support.contracts.try_host import NEWER_LAYERS

SHORT = {
    "__init__": """\
import numpy as np
import nnplug_spec as spec

backend = spec.ArrayBackend()

@backend.implements(spec.Activation, function=spec.ActivationFunction.RELU)
def relu(layer, x, *, info):
    return np.maximum(x, 0)
"""
}

DEVICE = {
    "__init__": """\
import abc
import dataclasses
import numpy as np
import nnplug_spec as spec
from .memory import Memory

RULES = [spec.Supports(spec.Activation)]

class Relu(spec.IWorkload):
    def __init__(self, info):
        self.x, self.y = [handle for handle in info.inputs + info.outputs]

    def execute(self):
        self.y.bytes()[...] = self.x.bytes().clip(0)

class Workloads(spec.IWorkloadFactory):
    def create_workload(self, layer, info):
        return Relu(info)

class Backend(spec.IBackendInternal):
    def __init__(self, setup):
        super().__init__(setup)

    def create_workload_factory(self, registry):
        return Workloads()

def declare(version):
    return spec.BackendDeclaration(
        id="Acme", api_version=version, layer_support=RULES, create=Backend,
        tensor_handle_factories=[Memory],
    )

@spec.hookimpl
def nnplug_backends(api_version):
    return [declare(api_version)]
""",
    "memory": """\
import numpy as np
import nnplug_spec as spec

class Handle(spec.ITensorHandle):
    def bytes(self):
        return np.ndarray(self.shape, self.info.dtype.numpy, self.memory, self.offset)

    def copy_in_from(self, source):
        self.bytes()[...] = source

    def copy_out_to(self, target):
        target[...] = self.bytes()

class Memory(spec.ITensorHandleFactory):
    id = "Acme/Sram"
    allocator = spec.HostAllocator()
    supports_map_unmap = False
    supports_copy = True

    def create_tensor_handle(self, info, *, layout=None, managed=True):
        return Handle(info, self, layout=layout)
""",
}

COMPILER = {
    "__init__": """\
import nnplug_spec as spec

class Support(spec.ILayerSupport):
    def is_layer_supported(self, node):
        if node.type != "Activation":
            return spec.Declined("only ReLU")
        return spec.Accepted()

class Run(spec.IWorkload):
    def __init__(self, layer, info):
        self.program, self.info = layer.payload, info

    def execute(self):
        (x,) = [handle.map() for handle in self.info.inputs]
        self.info.outputs[0].copy_in_from(self.program.run(x))

WORKLOADS = {spec.PreCompiled: Run}

class Backend(spec.IBackendInternal, spec.IWorkloadFactory):
    def optimize_subgraph_view(self, subgraph):
        from .compiler import Program

        return spec.OptimizationViews().add_precompiled(subgraph, Program(subgraph))

    def create_workload_factory(self, registry):
        return self

    def create_workload(self, layer, info):
        return WORKLOADS[type(layer)](layer, info)

@spec.hookimpl
def nnplug_backends(backend_id, api_version):
    return [spec.BackendDeclaration(
        id=backend_id, api_version=api_version, layer_support=Support(), create=Backend,
    )]
""",
    "compiler": """\
import nnplug_spec as spec

class Program:
    def __init__(self, part):
        self.steps = [node.name for node in part.nodes]

    def run(self, x):
        return x.clip(0)
""",
}


@frozen
class Variant:
    """A plugin with edits, each of a text that is found once.

    An edit from a module's name to None drops that module, and one from `name.py` adds one.
    """

    base: Mapping[str, str]
    edits: Mapping[str, str | None] = field(factory=dict)
    kind: str | None = None
    """The kind of its error, if it is a mistake."""
    groups: Mapping[str, str] = field(factory=lambda: {"1.0": "acme"})

    def write(self, folder, name):
        modules = dict(self.base)
        for old, new in self.edits.items():
            if new is None:
                del modules[old]
            elif old.endswith(".py"):
                modules[old.removesuffix(".py")] = new
            else:
                assert "".join(modules.values()).count(old) == 1, old
                modules = {module: text.replace(old, new) for module, text in modules.items()}
        points = "".join(f"[nnplug.api.{api}]\nAcme = {to}\n" for api, to in self.groups.items())
        path = folder / f"{name}.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr("acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
            wheel.writestr("acme-1.dist-info/entry_points.txt", points)
            for module, text in modules.items():
                wheel.writestr(f"acme/{module}.py", text)
        return path


MADE, RULE = "backend = spec.ArrayBackend()", "function=spec.ActivationFunction.RELU"
RULES, LISTED = "[spec.Supports(spec.Activation)]", "[declare(api_version)]"
STEPS, IMPORT = "[node.name for node in part.nodes]", "from .compiler import Program"
CONSTRUCTOR = "    def __init__(self, setup):\n        super().__init__(setup)\n"
BACKEND, HANDLE = "class Backend(spec.IBackendInternal):\n", "class Handle(spec.ITensorHandle):\n"
ID, WORKLOADS = '    id = "Acme/Sram"\n', "class Workloads("
DETACHED = {"    def execute(self):\n        self.y": "def execute(self):\n        self.y"}
UPDATE = "abc.update_abstractmethods(Relu)"


def rules(text, kind=None):
    return Variant(DEVICE, {RULES: text}, kind)


def steps(text, kind=None):
    return Variant(COMPILER, {STEPS: text}, kind)


def short(code, kind=None):
    return Variant(SHORT, {MADE: f"{MADE}\n{code}"}, kind)


def attached(code, kind=None):
    return Variant(DEVICE, DETACHED | {WORKLOADS: f"{code}\n{WORKLOADS}"}, kind)


MISTAKES = {
    "lazy_module_left_out": Variant(COMPILER, {"compiler": None}, "missing-module"),
    "module_left_out": Variant(DEVICE, {"memory": None}, "missing-module"),
    "module_left_out_of_package": short("from . import kernels", "missing-module"),
    "subpackage_left_out": short("import acme.ops.dense", "missing-module"),
    "named_module_left_out": short(
        "import importlib\nimportlib.import_module('.ops', __name__)", "missing-module"
    ),
    "import_above_package": short("from .. import tools", "missing-module"),
    "name_not_in_module": Variant(
        COMPILER, {"class Program:": "class Programme:"}, "undefined-name"
    ),
    "member_not_in_module": Variant(
        DEVICE,
        {"from .memory import Memory": "from . import memory\nMemory = memory.Sram"},
        "undefined-name",
    ),
    "import_forgotten": Variant(SHORT, {"import numpy as np\n": ""}, "undefined-name"),
    "other_id": Variant(DEVICE, {'id="Acme"': 'id="AcmeNpu"'}, "declared-id"),
    "id_in_other_case": Variant(
        COMPILER,
        {"id=backend_id": "id=NAME", "WORKLOADS =": "NAME: str = 'acme'\nWORKLOADS ="},
        "declared-id",
    ),
    "other_id_in_short_form": Variant(SHORT, {"Backend()": "Backend('Npu')"}, "declared-id"),
    "other_id_in_named_object": Variant(
        SHORT, {"Backend()": "Backend(id='Npu')"}, "declared-id", {"1.0": "acme:backend"}
    ),
    "version_as_text": Variant(DEVICE, {"api_version=version": "api_version='1.0'"}, "wrong-value"),
    "version_as_pair": Variant(
        DEVICE, {"api_version=version": "api_version=(1, 0)"}, "wrong-value"
    ),
    "version_made_of_text": Variant(
        DEVICE, {"declare(api_version)": "declare(spec.BackendVersion('1.0'))"}, "wrong-value"
    ),
    "other_version_in_short_form": Variant(
        SHORT,
        {"Backend()": "Backend(api_version=spec.BackendVersion(1, 0))"},
        "declared-version",
        {"1.1": "acme"},
    ),
    "hook_gives_one": Variant(DEVICE, {LISTED: "declare(api_version)"}, "wrong-result"),
    "hook_gives_nothing": Variant(DEVICE, {f"return {LISTED}": LISTED}, "wrong-result"),
    "hook_yields": Variant(
        DEVICE, {f"return {LISTED}": "yield declare(api_version)"}, "wrong-result"
    ),
    "hook_gives_dictionary": Variant(
        DEVICE, {LISTED: "{'Acme': declare(api_version)}"}, "wrong-result"
    ),
    "hook_lists_the_class": Variant(DEVICE, {LISTED: "[Backend]"}, "wrong-result"),
    "hook_lists_nothing": Variant(DEVICE, {LISTED: "[]"}, "wrong-result"),
    "numpy_type": Variant(SHORT, {RULE: "dtypes=[np.float32]"}, "wrong-value"),
    "numpy_dtype": rules(
        "[spec.Supports(spec.Activation, dtypes=np.dtype('float32'))]", "wrong-value"
    ),
    "numpy_type_for_any_layer": rules(
        "[spec.Supports(c, dtypes=(np.float32, np.int8)) for c in spec.LAYER_TYPES]", "wrong-value"
    ),
    "type_as_text": Variant(SHORT, {RULE: "dtypes='float32'"}, "wrong-value"),
    "member_as_text": Variant(SHORT, {RULE: "function='relu'"}, "wrong-value"),
    "member_of_other_enum": Variant(
        SHORT, {RULE: "function=spec.UnaryOperation.ABS"}, "wrong-value"
    ),
    "unknown_input": short(
        "spec.Supports(spec.FullyConnected, constant_inputs=['weight'])", "wrong-value"
    ),
    "input_that_one_layer_lacks": rules(
        "[spec.Supports(c, constant_inputs='bias') for c in (spec.FullyConnected, "
        "spec.Activation)]",
        "wrong-value",
    ),
    "layer_as_text": rules("[spec.Supports('Activation')]", "wrong-value"),
    "layer_as_instance": rules("[spec.Supports(spec.Softmax())]", "wrong-value"),
    "layers_for_rules": rules("[spec.Activation]", "wrong-value"),
    "option_outside_a_list": Variant(
        SHORT, {"Backend()": "Backend(options=spec.Option('n', 1, ''))"}, "wrong-value"
    ),
    "option_with_no_default": short("spec.Option('cores', None, 'How many')", "wrong-value"),
    "fusion_with_no_name": short(
        "spec.Fusion(spec.Supports(spec.Pad), spec.Supports(spec.Pad))", "wrong-value"
    ),
    "factory_as_instance": Variant(DEVICE, {"[Memory]": "[Memory()]"}, "wrong-type"),
    "factory_outside_a_list": Variant(DEVICE, {"[Memory]": "Memory"}, "wrong-type"),
    "support_as_class": Variant(COMPILER, {"=Support()": "=Support"}, "wrong-type"),
    "backend_with_no_base": Variant(
        DEVICE, {BACKEND + CONSTRUCTOR: "class Backend:\n"}, "wrong-type"
    ),
    "no_super": Variant(DEVICE, {"super().__init__(setup)": "self.cores = 2"}, "missing-super"),
    "no_super_in_mixin": Variant(
        DEVICE,
        {
            BACKEND: "class Named:\n    def __init__(self, setup): pass\n"
            "class Backend(Named, spec.IBackendInternal):\n"
        },
        "missing-super",
    ),
    "no_super_in_dataclass": Variant(
        DEVICE,
        {BACKEND + CONSTRUCTOR: f"@dataclasses.dataclass\n{BACKEND}    cores: int = 2\n"},
        "missing-super",
    ),
    "no_super_in_handle": Variant(
        DEVICE,
        {HANDLE: f"{HANDLE}    def __init__(self, info, *_, **__): self.info = info\n"},
        "missing-super",
    ),
    "no_copy_methods": Variant(
        DEVICE,
        {"def copy_in_from": "def upload", "def copy_out_to": "def download"},
        "unusable-handle",
    ),
    "one_copy_method": Variant(
        DEVICE, {"target[...] = self.bytes()": "raise NotImplementedError"}, "unusable-handle"
    ),
    "mapping_claimed": Variant(
        DEVICE,
        {"    supports_map_unmap = False\n": "", "def copy_out_to": "def download"},
        "unusable-handle",
    ),
    "copying_not_claimed": Variant(DEVICE, {"    supports_copy = True\n": ""}, "unusable-handle"),
    "no_allocator": Variant(
        DEVICE, {"    allocator = spec.HostAllocator()\n": ""}, "unusable-handle"
    ),
    "arm_nn_override": Variant(
        COMPILER, {"optimize_subgraph_view": "OptimizeSubgraphView"}, "misspelt-override"
    ),
    "camel_case_override": Variant(
        COMPILER, {"optimize_subgraph_view": "optimizeSubGraph"}, "misspelt-override"
    ),
    "arm_nn_required_override": Variant(DEVICE, {"def execute": "def Execute"}, "missing-method"),
    "arm_nn_getter": steps("[node.output.shape() for node in part.nodes]", "wrong-call"),
    "member_after_filter": steps(
        "[n.kind for n in [n for n in part.nodes if n.inputs]]", "unknown-name"
    ),
    "member_of_shadowing_name": steps("[part.kind for part in part.nodes]", "unknown-name"),
    "member_of_narrowed_layer": steps(
        "[n.layer.axis for n in part.nodes if isinstance(n.layer, spec.Activation)]", "unknown-name"
    ),
    "member_in_joined_tuples": steps(
        "{t.label for t in (*part.inputs, *part.outputs)}", "unknown-name"
    ),
    "member_in_dictionary": steps(
        "[n.kind for _, n in {n.name: n for n in part.nodes}.items()]", "unknown-name"
    ),
    "member_of_first": steps("next(n for n in part.nodes).kind", "unknown-name"),
    "member_of_tuple": steps("[node.inputs.shape for node in part.nodes]", "unknown-name"),
    "member_in_looked_up_workload": Variant(
        COMPILER, {"handle.map()": "handle.numpy()"}, "unknown-name"
    ),
    "member_of_asked_handle": Variant(
        COMPILER,
        {
            "handle.map() for handle in self.info.inputs": "self.info.handle(t).numpy() for t "
            "in self.info.node.inputs"
        },
        "unknown-name",
    ),
    "loop_over_subgraph": steps("[node.name for node in part]", "wrong-type"),
    "support_gives_bool": Variant(
        COMPILER, {"spec.Accepted()": "node.output.info.rank < 5"}, "wrong-result"
    ),
    "views_not_returned": Variant(
        COMPILER, {"return spec.OptimizationViews": "spec.OptimizationViews"}, "wrong-result"
    ),
    "factory_class_returned": Variant(DEVICE, {"Workloads()": "Workloads"}, "wrong-result"),
    "workload_with_no_base": Variant(DEVICE, {"Relu(spec.IWorkload)": "Relu"}, "wrong-result"),
    "kernel_gives_nothing": Variant(SHORT, {"return np": "np"}, "wrong-result"),
    "decorator_not_called": Variant(SHORT, {f"(spec.Activation, {RULE})": ""}, "wrong-call"),
    "allocator_as_class": Variant(DEVICE, {"HostAllocator()": "HostAllocator"}, "wrong-type"),
    "flags_as_bool": Variant(DEVICE, {ID: f"{ID}    import_flags = True\n"}, "wrong-type"),
    "rules_for_support": Variant(
        DEVICE, {BACKEND: f"{BACKEND}    layer_support = RULES\n"}, "wrong-type"
    ),
    "factory_takes_nothing": Variant(
        DEVICE, {ID: f"{ID}    def __init__(self): pass\n"}, "wrong-signature"
    ),
    "factory_keeps_host_id": Variant(
        DEVICE,
        {"[Memory]": "[Ram]", "RULES =": "class Ram(spec.HostTensorHandleFactory): pass\nRULES ="},
        "wrong-value",
    ),
    "workload_made_wrongly": Variant(DEVICE, {"Relu(info)": "Relu(info, layer)"}, "wrong-call"),
    "helper_called_wrongly": Variant(DEVICE, {LISTED: "[declare()]"}, "wrong-call"),
    "version_passed_as_text": Variant(
        DEVICE, {"declare(api_version)": "declare('1.0')"}, "wrong-value"
    ),
    "version_turned_to_text": Variant(
        DEVICE, {"api_version=version": "api_version=version.dotted"}, "wrong-type"
    ),
    "id_from_class": Variant(
        DEVICE,
        {'id="Acme"': "id=Backend.NAME", BACKEND: f"{BACKEND}    NAME = 'Npu'\n"},
        "declared-id",
    ),
    "id_from_module": Variant(DEVICE, {'id="Acme"': "id=__name__"}, "declared-id"),
    "undeclared_option": Variant(
        DEVICE, {"__init__(setup)": "__init__(setup); setup.options['cores']"}, "unknown-name"
    ),
    "option_as_attribute": Variant(
        DEVICE, {"__init__(setup)": "__init__(setup); setup.options.cores"}, "unknown-name"
    ),
    "predicate_takes_arrays": Variant(
        SHORT, {RULE: "when=lambda layer, x: True"}, "wrong-signature"
    ),
    "predicate_gives_nothing": Variant(
        SHORT, {RULE: "when=fits", MADE: f"{MADE}\ndef fits(node): node.inputs"}, "wrong-result"
    ),
    "inherited_constructor": Variant(DEVICE, {"layout=layout": "layout"}, "wrong-call"),
    "member_in_sort_key": steps("sorted(part.nodes, key=lambda n: n.index)", "unknown-name"),
    "member_of_method_result": steps(
        "[n.op for n in self.all(part)]\n    def all(self, part): return list(part.nodes)",
        "unknown-name",
    ),
    "length_of_subgraph": steps("len(part)", "wrong-type"),
    "table_for_rules": rules("{spec.Activation: 'relu'}", "wrong-type"),
    "attached_but_still_abstract": attached("Relu.execute = execute", "missing-method"),
    "attached_with_wrong_signature": attached(
        f"Relu.execute = lambda self, queue: 0\n{UPDATE}", "wrong-signature"
    ),
}

STYLES = {
    "short": Variant(SHORT),
    "device": Variant(DEVICE),
    "compiler": Variant(COMPILER),
    "attached": attached(f"Relu.execute = execute\n{UPDATE}"),
    "attached_by_setattr": attached(f"setattr(Relu, 'execute', execute)\n{UPDATE}"),
    "attached_in_a_loop": attached(
        f"for f in [execute]:\n    setattr(Relu, f.__name__, f)\n{UPDATE}"
    ),
    "attached_by_a_helper": attached(
        "def add(cls):\n    cls.execute = execute\n    abc.update_abstractmethods(cls)\nadd(Relu)"
    ),
    "attached_to_a_base": Variant(
        DEVICE,
        DETACHED
        | {
            WORKLOADS: f"Relu.execute = execute\nclass Fast(Relu): pass\n{WORKLOADS}",
            "return Relu": "return Fast",
        },
    ),
    "attached_id_and_copy": Variant(
        DEVICE,
        {
            ID: "",
            "def copy_in_from": "def put",
            "RULES =": "from .memory import Handle\nMemory.id = 'Acme/Sram'\n"
            "Handle.copy_in_from = Handle.put\nRULES =",
        },
    ),
    "setup_stored_by_hand": Variant(DEVICE, {"super().__init__(setup)": "self.setup = setup"}),
    "base_called_by_name": Variant(
        DEVICE, {"super().__init__(": "spec.IBackendInternal.__init__(self, "}
    ),
    "factory_with_no_super": Variant(DEVICE, {ID: f"{ID}    def __init__(self, backend): pass\n"}),
    "claims_set_at_run_time": Variant(
        DEVICE,
        {
            "    supports_map_unmap = False\n"
            "": "    def __init__(self, backend): self.supports_map_unmap = False\n"
        },
    ),
    "arm_nn_name_behind_override": Variant(
        COMPILER,
        {
            "    def optimize_subgraph_view(self, subgraph):": "    def "
            "optimize_subgraph_view(self, view): return self.OptimizeSubgraphView(view)\n"
            "    def OptimizeSubgraphView(self, subgraph):"
        },
    ),
    "several_ids": Variant(
        DEVICE,
        {
            LISTED: "(spec.BackendDeclaration(id='Other', api_version=api_version, "
            "layer_support=[], create=Backend), declare(api_version))"
        },
    ),
    "list_filled_later": Variant(
        DEVICE,
        {
            f"return {LISTED}": "found = []\n    found.append(declare(api_version))\n"
            "    return found"
        },
    ),
    "types_filled_later": short(
        "TYPES = []\nTYPES.append(spec.DataType.FLOAT32)\nspec.Supports(spec.Pad, dtypes=TYPES)"
    ),
    "numpy_types_translated": short(
        "TYPES = {np.float32: spec.DataType.FLOAT32}\n"
        "spec.Supports(spec.Pad, dtypes=TYPES.values())"
    ),
    "inputs_paired_with_layers": short(
        "PAIR = spec.FullyConnected, 'bias'\nc, name = PAIR\nspec.Supports(c, constant_inputs=name)"
    ),
    "rule_for_some_layers": short(
        "for c in (spec.Pad, spec.FullyConnected):\n    if c is not spec.Pad:\n"
        "        spec.Supports(c, constant_inputs='bias')"
    ),
    "declared_option": Variant(
        DEVICE,
        {
            "__init__(setup)": "__init__(setup); setup.options['cores']",
            "create=Backend": "create=Backend, options=[spec.Option('cores', 2, '')]",
        },
    ),
    "helper_converts_argument": Variant(
        DEVICE,
        {
            "declare(api_version)": "declare(api_version.dotted)",
            "api_version=version": "api_version=spec.BackendVersion.parse(version) "
            "if isinstance(version, str) else version",
        },
    ),
    "choices_partly_computed": short("spec.Option('n', 2, '', choices=[1, len('ab')])"),
    "optional_module": short(
        "try:\n    from . import _native\nexcept Exception:\n    _native = None"
    ),
    "module_for_other_platform": short(
        "import sys\nif sys.platform == 'win32':\n    from . import _windows"
    ),
    "names_made_at_run_time": Variant(
        COMPILER,
        {
            "class Program:": "def __getattr__(name):\n    if name != 'Program':\n"
            "        raise AttributeError(name)\n    return Made\nclass Made:"
        },
    ),
    "comprehension_in_class": short(
        "class Sizes:\n    all = (1, 2)\n    twice = [2 * n for n in all]"
    ),
    "demonstration": short(
        "if __name__ == '__main__':\n    import matplotlib\n    spec.demonstrate()"
    ),
}


def _layer_rule(name):
    result = "np.zeros(info.node.output.shape, np.float32)"
    return f"backend.implements(spec.{name})(lambda layer, *xs, info: {result})"


_USES = {name: short(_layer_rule(name)) for name in NEWER_LAYERS} | {
    "ArrayBackend.__init__": Variant(SHORT, {"Backend()": "Backend(api_version=None)"}),
    "BackendCapabilities.may_decline": Variant(
        SHORT, {"Backend()": "Backend(capabilities=spec.BackendCapabilities(may_decline=True))"}
    ),
    "BackendSetup.offline": Variant(DEVICE, {"__init__(setup)": "__init__(setup); setup.offline"}),
    "BlockQuantizedLayer": short("from nnplug_spec import BlockQuantizedLayer"),
    "Option.loads_code": short("spec.Option('library', '', 'Its path', loads_code=True)"),
    "DmaBuf": short("def descriptor(memory: spec.DmaBuf): return memory.fd"),
    "IBackendInternal.weight_bytes": Variant(
        DEVICE, {BACKEND: f"{BACKEND}    def weight_bytes(self, node): return 0\n"}
    ),
    "IDeviceResource": Variant(
        COMPILER,
        {"class Program:": "class Program(spec.IDeviceResource):\n    def release(self): pass"},
    ),
    "ITensorHandleFactory.capacity_bytes": Variant(
        DEVICE, {ID: f"{ID}    capacity_bytes = 4096\n"}
    ),
    "ITensorHandleFactory.largest_block_bytes": Variant(
        DEVICE, {"Handle(info, self,": "self.largest_block_bytes or Handle(info, self,"}
    ),
    "WorkloadInfo.packed": Variant(SHORT, {"(x, 0)": "(x, info.packed([], 'floor', float))"}),
    "precompile": Variant(
        COMPILER,
        {"OptimizationViews().add_precompiled": "precompile", "Program(subgraph)": "Program"},
    ),
}
ADDITIONS = {
    f"{symbol}-{api}": Variant(use.base, use.edits, groups={api: "acme"})
    for symbol, use in _USES.items()
    for api in ("1.0", "1.1")
}
"""Each addition of API 1.1, in a plugin that declares 1.1 and in one that declares 1.0."""

_NEWER, _BOTH = _layer_rule("RmsNormalization"), {"1.0": "acme", "1.1": "acme"}
_APART = {"1.0": "acme", "1.1": "acme.newer"}
_MODULE = f"from . import backend, np, spec\n{_NEWER}"
_PROBE = "try:\n    spec.BackendCapabilities(may_decline=True)\nexcept TypeError:\n    pass"
TWO_VERSIONS = {
    "a_module_each": Variant(SHORT, {"newer.py": _MODULE}, groups=_APART),
    "newer_module_left_out": Variant(SHORT, groups=_APART),
    "newer_module_wrong": Variant(
        SHORT, {"newer.py": _MODULE.replace("Rms", "RMS")}, groups=_APART
    ),
    "modules_swapped": Variant(
        SHORT, {"newer.py": _MODULE}, groups={"1.0": "acme.newer", "1.1": "acme"}
    ),
    "one_module_unguarded": Variant(SHORT, short(_NEWER).edits, groups=_BOTH),
    "one_module_guarded": Variant(
        SHORT, short(f"if spec.API_VERSION.minor:\n    {_NEWER}").edits, groups=_BOTH
    ),
    "one_module_one_version": Variant(
        DEVICE, {"api_version=version": "api_version=spec.BackendVersion(1, 0)"}, groups=_BOTH
    ),
    "guarded_but_declared_old": short(f"if hasattr(spec, 'RmsNormalization'):\n    {_NEWER}"),
    "typo_for_newer_hosts": short(
        "if spec.API_VERSION >= spec.BackendVersion(1, 1):\n    spec.RMSNorm"
    ),
    "typo_for_older_hosts": short(
        "NEW = spec.API_VERSION.minor > 0\nx = spec.DmaBuf if NEW else spec.Buffer"
    ),
    "typo_after_return": short(
        "def f():\n    if not hasattr(spec, 'DmaBuf'): return\n    spec.DmaBuffer\nf()"
    ),
    "keyword_tried": short(_PROBE),
    "annotation_only": Variant(
        SHORT,
        {
            "import numpy": "from __future__ import annotations\nimport numpy",
            MADE: f"{MADE}\ndef f(memory: spec.DmaBuf): pass",
        },
    ),
    "only_newer": Variant(DEVICE, groups={"1.1": "acme"}),
    "too_new": Variant(SHORT, groups={"1.90": "acme"}),
}
