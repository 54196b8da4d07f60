"""A real host, two minors on, with plugins written for earlier versions."""

import pytest

from support.contracts import READ_BY_WITNESS, WITNESS, Copy, future, version
from support.contracts.plugins import project

TAKES_ALL = """
for layer in (spec.Activation, spec.Swish):
    backend.implements(layer, dtypes=list(spec.DataType))(lambda layer, x: x)
"""

HAS_SPARES = """
class Backend(spec.IBackendInternal, spec.IWorkloadFactory, spec.IWorkload):
    def __init__(self, setup):
        super().__init__(setup)
        self.spare = 20
    def spare_bytes(self, node):
        return 100
    def scratch_bytes(self, node):
        return self.spare_bytes(node)
    def create_workload_factory(self, registry):
        return self
    def create_workload(self, layer, info):
        self.scratch = info.scratch.info.nbytes
        return self
    def execute(self):
        pass

@spec.hookimpl
def nnplug_backends(backend_id, api_version):
    rules = [spec.Supports(spec.Softmax)]
    return [spec.BackendDeclaration(
        id=backend_id, api_version=api_version, layer_support=rules, create=Backend
    )]
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    others = [(version(1), TAKES_ALL), (version(3), "raise SystemExit"), ("2.0", "1 / 0")]
    several = project(tmp_path_factory.mktemp("plugins"), name="Several", others=others)
    return future()[0].evaluate("try_future.py", WITNESS, several)


@pytest.mark.parametrize(
    ("case", "novelty", "minors_on"),
    [
        ("layer", "Swish", 1),
        ("field", "Activation.gain (here 2.0)", 1),
        ("fusion", "Activation.gain (here 2.0)", 1),
        ("member", "ActivationFunction.MISH", 1),
        ("dtype", "DataType.COMPLEX64", 2),
    ],
)
def test_the_host_declines_what_the_plugin_cannot_know(answers, case, novelty, minors_on):
    assert f"{novelty} arrived in API {version(minors_on)}, and the plugin" in answers[case]


def test_a_new_field_reaches_an_older_plugin_at_its_default_and_a_newer_one_always(answers):
    assert answers["default"] == answers["newer field"] == "accepted"


def test_the_host_takes_the_best_fitting_entry_point(answers):
    assert answers["best fit"] == version(1)


def test_a_deprecated_call_override_or_read_warns_once_naming_the_plugin(answers):
    assert answers["again"] == "accepted"
    used = ["IWorkloadFactory.close", "Tensor.is_constant", *READ_BY_WITNESS]
    warned = [warning.partition(" is deprecated")[0] for warning in answers["warnings"]]
    warned = [each for each in warned if not each.startswith("CpuRef: ")]  # It uses everything.
    assert sorted(warned) == sorted(f"Witness: {path}" for path in used)


@pytest.mark.slow
def test_a_newer_member_is_read_only_from_plugins_that_declare_its_version(tmp_path):
    copy = Copy(tmp_path)
    copy.python("-m", "nnplug.api", "update")
    copy.python("-m", "nnplug.api", "release")
    copy.version(version(1)).add("IBackendInternal", "spare: int = 0")
    copy.add("IBackendInternal", "def spare_bytes(self, node: Node) -> int:\n    return 0").update()
    direct = "backend.instance.spare_bytes(node) + backend.instance.spare"
    copy.everywhere(r"\.scratch_bytes\(node\)", rf"\g<0> + {direct}", spec=False)
    refusal = copy.python("-m", "nnplug.api", "check").stderr
    assert 'uses "spare_bytes" directly' in refusal and 'uses "spare" directly' in refusal

    member_of = "__import__('nnplug.plugins.version_gate').plugins.version_gate.member_of"
    read = rf"{member_of}(backend.instance, '\1', backend.declaration.api_version)"
    copy.everywhere(r"backend\.instance\.(spare\w*)", read, spec=False)
    assert copy.python("-m", "nnplug.api", "check").returncode == 0
    older = project(tmp_path, HAS_SPARES, version(), name="Older")
    newer = project(tmp_path, HAS_SPARES, version(1), name="Newer")
    assert copy.evaluate("try_scratch.py", older, newer) == {"Older": 100, "Newer": 100 + 100 + 20}
