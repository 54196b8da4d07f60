"""Each kind of change is made to a copy of the contract, classified, and tried on a 1.0 plugin."""

import pytest

from support.contracts import WITNESS, Copy, version

ABSTRACT = "@abc.abstractmethod\ndef cancel(self) -> None: ..."
PROPERTY = "@property\ndef layers(self) -> int:\n    return 1"
MOVE = r"nnplug_spec\.memory\b"


def moved_module(c):
    (c.spec / "memory.py").rename(c.spec / "storage.py")
    c.everywhere(MOVE, "nnplug_spec.storage")


def new_hook_argument(c):
    c.sub("nnplug_backends", r"backend_id: ", "verbose: bool, backend_id: ")
    c.everywhere(r"hook\.nnplug_backends\(", "hook.nnplug_backends(verbose=True, ", spec=False)


def new_service_method(c):
    c.add("ITensorHandleFactoryRegistry", ABSTRACT)
    c.add("TensorHandleFactoryRegistry", "def cancel(self): ...", host=True)


def new_host_given_field(c):
    c.add("BackendSetup", "threads: int")
    c.everywhere(r"= BackendSetup\(", "= BackendSetup(threads=1, ", spec=False)


def new_argument_to_override(default):
    def change(c):
        c.sub("IBackendInternal.scratch_bytes", r"node: Node", f"node: Node, hint: int{default}")
        c.everywhere(r"\.scratch_bytes\(node\)", ".scratch_bytes(node, 1)", spec=False)

    return change


def widened_argument_to_override(c):
    c.sub("IBackendInternal.scratch_bytes", "node: Node", "node: Node | None")
    c.everywhere(r"\.scratch_bytes\(node\)", ".scratch_bytes(None)", spec=False)


def renamed_hook_argument(c):
    c.sub("nnplug_backends", r"backend_id: ", "name: ")
    c.edit("ArrayBackend.nnplug_backends", lambda text: text.replace("backend_id", "name"))
    c.everywhere(r"hook\.nnplug_backends\(backend_id=", "hook.nnplug_backends(name=", spec=False)


def narrowed_argument(c):
    c.sub("Between.allows", r"value: object\) -> bool:", "value: int) -> bool:\n    value << 0")


def new_constructor(c):
    c.add("IWorkloadFactory", "def __init__(self) -> None:\n    self._made = []")
    c.edit("IWorkloadFactory.after_workloads_created", lambda text: f"{text}    self._made.clear()")


def deprecated_values(c):
    c.mark_deprecated(version(1), "DYNAMIC", "Softmax.beta", "MemorySource.GRALLOC")
    c.mark_deprecated(version(1), "ITensorHandle.info", "ITensorHandleFactory.alignment")


HARMLESS = {
    "a docstring": (None, lambda c: c.sub("IWorkload", '"""', '"""Reworded. ')),
    "an enum's wording": (None, lambda c: c.sub("Rounding.HALF_TO_EVEN", '= "', '= "always ')),
    "a private helper": (None, lambda c: c.add("IWorkload", "def _tidy(self): ...")),
    "a module's name": (None, moved_module),
    "an alias spelt out": (None, lambda c: c.sub("Tensor.shape", "Shape", "tuple[int, ...]")),
    "a new layer": ("added", lambda c: c.add_layer("Swish")),
    "a new constant": ("added", lambda c: c.append("LIMIT = 4\n__all__.append('LIMIT')")),
    "a new optional method": ("added", lambda c: c.add("IWorkload", "def warm_up(self): ...")),
    "a new optional attribute": ("added", lambda c: c.add("ITensorHandleFactory", "room = 0")),
    "a new method on a value": ("added", lambda c: c.add("Node", "def cost(self): ...")),
    "a new enum member": ("added", lambda c: c.add("ActivationFunction", "MISH = 'mish'")),
    "a new field with a default": (
        "parameter-added",
        lambda c: c.add("Activation", "gain: float = 1.0"),
    ),
    "a new hook": ("added", lambda c: c.append("@hookspec\ndef nnplug_passes(): ...", "hooks")),
    "a new hook argument": ("parameter-added", new_hook_argument),
    "a new method that the host implements": ("added", new_service_method),
    "a new field that the host fills": ("added", new_host_given_field),
    "a new optional argument to call with": (
        "parameter-added",
        lambda c: c.sub("Option.parse", "value: object", "value: object, strict: bool = False"),
    ),
    "a required method gaining a default": (
        "made-optional",
        lambda c: c.sub("IMemoryManager.release", "@abc.abstractmethod\n", ""),
    ),
    "a wider argument to call with": (
        "parameter-type-changed",
        lambda c: c.sub("Graph.is_output", "tensor: Tensor", "tensor: Tensor | None"),
    ),
    "a narrower result": (
        "type-changed",
        lambda c: c.sub("Option.parse", "-> Any", "-> str | float"),
    ),
    "a deprecation": ("deprecated", lambda c: c.deprecate("Tensor.is_constant", version(1))),
    "a deprecation of values": ("deprecated", deprecated_values),
    "a new property on a value": ("added", lambda c: c.add("Node", PROPERTY)),
    "a value made mutable": (
        "made-writable",
        lambda c: c.sub("MemBlock", "@frozen", "@__import__('attrs').define(unsafe_hash=True)"),
    ),
    "a new protocol": (
        "protocol-added",
        lambda c: c.sub("MemBlock", "@frozen", "@frozen(order=True)"),
    ),
}

BREAKING = {
    "a new required method": ("required-added", lambda c: c.add("IMemoryManager", ABSTRACT)),
    "an optional method made required": (
        "made-required",
        lambda c: c.sub("IWorkload.rebind", "^", "@abc.abstractmethod\n"),
    ),
    "a new argument to an override": ("parameter-added", new_argument_to_override("")),
    "a new optional argument to an override": ("parameter-added", new_argument_to_override(" = 0")),
    "a wider argument to an override": ("parameter-type-changed", widened_argument_to_override),
    "a renamed hook argument": ("parameter-removed", renamed_hook_argument),
    "a renamed hook": ("removed", lambda c: c.everywhere("nnplug_backends", "nnplug_declare")),
    "a renamed class": ("removed", lambda c: c.everywhere(r"\bBetween\b", "Within")),
    "a renamed property": ("removed", lambda c: c.everywhere(r"\bis_constant\b", "is_known")),
    "a renamed enum member": ("removed", lambda c: c.everywhere(r"\bGRALLOC\b", "ANDROID")),
    "a removed field": ("removed", lambda c: c.remove("MemBlock.end")),
    "a new field with no default": ("parameter-added", lambda c: c.add("MemBlock", "bank: int")),
    "a field put before others": (
        "parameter-moved",
        lambda c: c.sub("Activation.alpha", "^", "gain: float = 1.0\n"),
    ),
    "a changed default": ("default-changed", lambda c: c.sub("Softmax.beta", r"1\.0", "2.0")),
    "a lost default": ("parameter-made-required", lambda c: c.sub("Softmax.axis", " = -1", "")),
    "an argument made keyword-only": (
        "parameter-passing-changed",
        lambda c: c.sub("MemBlock.size", "$", " = __import__('attrs').field(kw_only=True)"),
    ),
    "a changed constant": ("value-changed", lambda c: c.sub("DYNAMIC", "-1", "-2")),
    "a lost base class": (
        "base-removed",
        lambda c: c.sub("DeclarationError", r"\(Error", "(Exception"),
    ),
    "a lost protocol": (
        "protocol-removed",
        lambda c: c.append("MemBlock.__hash__ = None", "memory"),
    ),
    "a narrower argument to call with": ("parameter-type-changed", narrowed_argument),
    "a new property on an interface": ("clash-added", lambda c: c.add("IWorkload", PROPERTY)),
    "a new attribute that an interface's constructor sets": (
        "clash-added",
        lambda c: c.edit("IBackendInternal.__init__", lambda text: f"{text}    self.lanes = None"),
    ),
    "a new constructor on an interface": ("protocol-added", new_constructor),
    "a new constructor on an error": (
        "clash-added",
        lambda c: c.add("BackendUnavailableError", "def __init__(self, why: str, fix: str): ..."),
    ),
    "a new required method with a private name": (
        "required-added",
        lambda c: c.add("IMemoryManager", ABSTRACT.replace("cancel", "_cancel")),
    ),
    "a method made async": ("type-changed", lambda c: c.sub("Option.parse", "^", "async ")),
    "a value made frozen": (
        "made-read-only",
        lambda c: c.sub("OptimizationViews", "@define", "@frozen"),
    ),
    "a value that may now be false": (
        "protocol-added",
        lambda c: c.add("Accepted", "def __len__(self) -> int:\n    return int(self.strided)"),
    ),
    "a property made a method": (
        "kind-changed",
        lambda c: c.sub("TensorInfo.nbytes", "@property\n", "").everywhere(
            r"info\.nbytes\b", "info.nbytes()"
        ),
    ),
}


def attempt(folder, change):
    copy = Copy(folder).version(version(1))
    change(copy)
    answer = copy.evaluate("try_witness.py", WITNESS)
    return {tuple(change) for change in answer["changes"]}, answer["failure"]


@pytest.mark.slow
@pytest.mark.parametrize("name", HARMLESS)
def test_a_change_called_minor_or_less_leaves_the_plugin_working(name, tmp_path):
    kind, change = HARMLESS[name]
    changes, failure = attempt(tmp_path, change)
    assert failure is None
    assert {bump for _, bump in changes} == ({"minor"} if kind else set())
    assert kind is None or (kind, "minor") in changes


@pytest.mark.slow
@pytest.mark.parametrize("name", BREAKING)
def test_a_change_called_major_breaks_the_plugin(name, tmp_path):
    kind, change = BREAKING[name]
    changes, failure = attempt(tmp_path, change)
    assert (kind, "major") in changes
    assert "Witness" in (failure or "it still works")
