"""What reading a plugin's source finds, and what it rightly leaves alone."""

import re
from pathlib import Path

import pytest

from nnplug.cli.scaffold import TEMPLATES, create_project
from nnplug.versioning.compat.inference import KERNEL_KEYWORDS
from nnplug_spec import ArrayBackend
from support.cli import nnplug
from support.contracts import WITNESS
from support.contracts.plugins import PROLOGUE, project, verdict

ROOT = Path(__file__).parents[4]
WORKLOAD = "class W(spec.IWorkload):\n"

# The fault is on the last line, unless a line is marked.
FAULTS = [
    ("from nnplug_spec import Softmaks", "unknown-name", 'Did you mean "Softmax"'),
    ("from nnplug_spec.errors import did_you_mean", "unknown-name", "did_you_mean"),
    ("from nnplug_spec.nowhere import Softmax", "private-module", "Import it from nnplug_spec"),
    ("from nnplug_spec import *\nx = Softmaks", "unknown-name", "Softmaks"),
    ("x = spec.DataType.FLOAT8", "unknown-name", "DataType.FLOAT8"),
    ("x = getattr(spec, 'Nothing')", "unknown-name", "Nothing"),
    ("def f(n: spec.Node):\n    return [t.info.bits for t in n.inputs]", "unknown-name", "bits"),
    ("spec.Supports(spec.Softmax, axes=1)", "unknown-name", 'Did you mean "axis"'),
    (
        "@backend.implements(spec.Softmax)\ndef f(s, x): return s.gamma",
        "unknown-name",
        "Softmax.gamma",
    ),
    ("class H(spec.ITensorHandle):\n    def f(self): self._owner", "unknown-name", "_owner"),
    (
        "class F(spec.IWorkloadFactory):\n    def create_workload(s, _, i): return i.node.cost",
        "unknown-name",
        "Node.cost",
    ),
    ("spec.MemBlock(1, 2)", "wrong-call", 'needs the argument "end"'),
    ("spec.Accepted(fast=True)", "wrong-call", 'no argument "fast"'),
    ("spec.WorkloadInfo()", "host-only", "only the host"),
    ("class W(spec.IWorkload): pass", "missing-method", "def execute(self)"),
    (WORKLOAD + "    def execute(self, stream): pass", "wrong-signature", '"stream"'),
    (WORKLOAD + "    async def execute(self): pass", "wrong-signature", "async"),
    (
        "class H(spec.ITensorHandle):\n    def map(self): return 0",
        "wrong-signature",
        "blocking=True",
    ),
    ("class H(spec.ITensorHandle):\n    def shape(self): return 0", "wrong-signature", "@property"),
    (
        "@backend.implements(spec.FullyConnected)\ndef f(layer, x): return x",
        "wrong-signature",
        "bias",
    ),
    ("@spec.hookimpl\ndef nnplug_backend(): pass", "unknown-hook", '"nnplug_backends"'),
    ("@spec.hookimpl\ndef nnplug_backends(config): return config", "wrong-signature", '"config"'),
    ("def nnplug_backends(): pass", "unmarked-hook", "hookimpl"),
    ("spec.BackendDeclaration(api_version=spec.API_VERSION, **{})", "declared-version", "host's"),
    (
        "spec.BackendDeclaration(id='Acme', api_version=spec.BackendVersion(1, 3), **{})",
        "declared-version",
        "declares 1.3",
    ),
    ("def f(s: spec.Softmax): s.axis = 0", "read-only", "changed copy"),
    ("class H(spec.ITensorHandle):\n    def f(self): self.shape = ()", "read-only", "another name"),
    ("backend.implements(spec.Softmax)(lambda x: x)", "wrong-signature", "(layer, input)"),
    (
        "@backend.implements(spec.Softmax)\ndef f(x): return x.clip(0)",
        "wrong-signature",
        "(layer, input)",
    ),
    (
        "@backend.implements(spec.Softmax)\ndef f(s, x, *, setup): return setup.ram",
        "unknown-name",
        "ram",
    ),
    ("def f(n: spec.Node):\n    for a, b in zip(n.inputs, 'ab'): a.bits", "unknown-name", "bits"),
    (
        "try:\n    import fast\nexcept ImportError:\n    fast = None\nif fast: spec.Swish",
        "unknown-name",
        "Swish",
    ),
    ("def f(:", "syntax", "cannot parse"),
]

SOUND = [
    "def f(n: spec.Node): return n.layer.stride if isinstance(n.layer, spec.Pooling2d) else 0",
    "class Base(spec.IWorkload): pass\nclass W(Base):\n    def execute(self, fast=True): pass",
    WORKLOAD + "    def execute(*args): pass\n    def f(self): self.n = 1; return self.n",
    "def f(n: spec.Node):\n    n = str(n)\n    return n.upper()",
    "x = spec.DataType.FLOAT32.name.lower(), spec.DataType.__members__",
    "def f(spec): return spec.anything",
    "import pluggy\n@pluggy.HookimplMarker('pytest')\ndef pytest_configure(config): pass",
    "def size(x): return x.nbytes\ndef f(n: spec.Node, a): return size(n), size(a)",
    "def f(views: spec.OptimizationViews, h: spec.ITensorHandle): views.failed = h.strides = []",
    "for c in (spec.Softmax, spec.Pad):\n    c is spec.Softmax and spec.Supports(c, axis=1)",
    "from nnplug_spec import *\nx = [y := n for n in 'ab'], y\nmatch x:\n    case [*rest]: rest",
    "K = {'note': ''}\nK.pop('note')\nspec.Supports(spec.Softmax, **K)",
]

UNSEEN = [
    ("import importlib\nimportlib.import_module(input())", "dynamic-code"),
    ("getattr(spec, input())", "dynamic-name"),
    (
        "try:\n    from nnplug_spec import Swish\nexcept ImportError:\n    Swish = None",
        "unknown-name",
    ),
    ("from nnplug_spec import *\nfrom vendor import *\nSwish", "unknown-name"),
    ("NEW = spec.API_VERSION.minor > 90\nx = NEW and spec.Swish", "unknown-name"),
    ("if hasattr(spec, 'Swish'):\n    spec.Swish", "unknown-name"),
    ("import vendor\nclass W(vendor.Base, spec.IWorkload): pass", "missing-method"),
]

WARNINGS = [
    ("import sys\nif sys.version_info >= (3, 90): frozendict", "undefined-name"),
    ("class H(spec.ITensorHandle):\n    def get_is_dense(self): pass", "near-miss"),
    ("from nnplug_spec.tensors import DataType", "private-module"),
    ("import nnplug", "host-import"),
    ("class F(spec.IBackendContext):\n    def after_load_netwrok(self, n): pass", "near-miss"),
    ("class B(spec.ArrayBackend): pass", "closed-class"),
]


@pytest.mark.parametrize(("code", "kind", "words"), FAULTS)
def test_a_fault_is_given_with_its_file_line_and_fix(code, kind, words, tmp_path):
    plugin = verdict(project(tmp_path, code))
    (problem,) = plugin["problems"]
    assert not plugin["compatible"]
    assert (problem["kind"], problem["line"]) == (kind, (PROLOGUE + code).count("\n") + 1)
    assert Path(problem["file"]).is_file() and problem["fix"]
    assert words in problem["message"] + problem["fix"]


@pytest.mark.parametrize("code", SOUND)
def test_sound_code_raises_no_alarm(code, tmp_path):
    plugin = verdict(project(tmp_path, code))
    assert (plugin["required"], plugin["problems"], plugin["unseen"]) == ("1.0", [], [])


@pytest.mark.parametrize(("code", "kind"), UNSEEN)
def test_what_the_source_leaves_open_is_said_and_not_held_against_it(code, kind, tmp_path):
    plugin = verdict(project(tmp_path, code, needs=["vendor"]))
    assert (plugin["problems"], [each["kind"] for each in plugin["unseen"]]) == ([], [kind])


@pytest.mark.parametrize(("code", "kind"), WARNINGS)
def test_what_works_today_without_a_promise_is_a_warning(code, kind, tmp_path):
    plugin = verdict(project(tmp_path, code))
    assert plugin["compatible"]
    assert [problem["kind"] for problem in plugin["problems"]] == [kind]


def test_names_are_followed_through_the_plugins_modules_but_its_tests_are_not_read(tmp_path):
    root = project(tmp_path, "from parts import Base\nclass W(Base): pass")
    (root / "parts").mkdir()
    (root / "parts/__init__.py").write_text("from .bases import *")
    (root / "parts/bases.py").write_text("from nnplug_spec import IWorkload as Base")
    (root / "test_it.py").write_text("from nnplug_spec import Nothing")
    assert [problem["symbol"] for problem in verdict(root)["problems"]] == ["IWorkload.execute"]


def test_compat_knows_the_keywords_that_the_short_form_passes():
    documented = re.findall(r"- `(\w+)`:", ArrayBackend.implements.__doc__)
    assert sorted(documented) == sorted(KERNEL_KEYWORDS)


def test_a_module_that_declares_nothing_is_an_error(tmp_path):
    (problem,) = verdict(project(tmp_path, "import numpy", prologue=""))["problems"]
    assert problem["kind"] == "missing-hook"


def test_our_own_plugins_and_templates_keep_to_the_api(tmp_path):
    for template in TEMPLATES:
        create_project(template.title(), tmp_path / template, template)
    folders = [ROOT / "plugins/sample_npu", ROOT / "docs/examples", WITNESS, tmp_path]
    plugins = nnplug("compat", "CpuRef", "OpenCL", "OnnxRuntime", *folders, "--json").json[
        "plugins"
    ]
    assert len(plugins) >= 6 + len(TEMPLATES)
    assert [problem for plugin in plugins for problem in plugin["problems"]] == []
