"""Plugins in folders and in site-packages, sound and not."""

import inspect
import itertools
import sys

import pytest

import nnplug
import nnplug_spec as spec
from nnplug.arguments import LoadArguments
from support.armnn import armnn_cases
from support.graphs import RELU, chain, placement
from support.mocks import mock_backend

SHORT = """
import numpy as np
from nnplug_spec import *
backend = ArrayBackend()
backend.implements(Activation, function=ActivationFunction.RELU)(lambda layer, x: np.maximum(x, 0))
"""
FULL = """
from nnplug_spec import *
class Backend(IBackendInternal):
    def __init__(self, setup):
        {constructor}
    def create_workload_factory(self, registry): ...
{decorator}
def {hook}({arguments}):
    return [BackendDeclaration(
        id={id!r}, api_version=BackendVersion{version}, layer_support=[], create=Backend
    )]
"""
_serial = itertools.count()


def full(**changes):
    defaults = {"constructor": "super().__init__(setup)", "decorator": "@hookimpl", "arguments": ""}
    return FULL.format(
        **defaults | {"hook": "nnplug_backends", "id": "Acme", "version": (1, 0)} | changes
    )


@pytest.fixture
def project(tmp_path):
    """Write a plugin project, and return its module's name."""

    def write(code, id="Acme", groups=('"nnplug.api.1.0"',), name=None):
        module = f"plugin_under_test_{next(_serial)}"
        (folder := tmp_path / module).mkdir()
        (folder / f"{module}.py").write_text(code)
        tables = "".join(f'[project.entry-points.{g}]\n"{id}" = "{module}"\n' for g in groups)
        header = f'[project]\nname = "{name or module}"\nversion = "0.3"\n'
        (folder / "pyproject.toml").write_text(header + tables)
        return module

    return write


def statuses(folder, id="Acme"):
    with nnplug.Runtime(plugin_folders=[folder]) as runtime:
        return [runtime._registry.status(e) for e in runtime._registry.entries if e.id == id]


def test_a_plugin_is_imported_only_when_it_is_named(project, tmp_path):
    module, path = project(SHORT), list(sys.path)
    with nnplug.Runtime(plugin_folders=[tmp_path]) as runtime:
        runtime.load(chain(RELU), ["CpuRef"])
        assert module not in sys.modules
        assert placement(runtime.load(chain(RELU), ["acme"])) == {"l0": "Acme"}
    assert sys.path == path


def test_an_installed_plugin_is_found_beside_a_damaged_distribution(tmp_path, monkeypatch):
    for name, points in [
        ("acme", "[nnplug.api.1.0]\nAcme = installed_acme\n"),
        ("bad", "[x]\ny\n"),
    ]:
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(points)
    (tmp_path / "installed_acme.py").write_text(SHORT)
    monkeypatch.syspath_prepend(tmp_path)
    with nnplug.load(chain(RELU), ["Acme"]) as network:
        assert placement(network) == {"l0": "Acme"}


@pytest.mark.parametrize("version", ["0.9", "1.99", "2.0"])
def test_an_incompatible_plugin_is_refused_with_none_of_its_code_run(project, tmp_path, version):
    module = project("raise AssertionError", groups=[f'"nnplug.api.{version}"'])
    [status] = statuses(tmp_path)
    assert status.status == "incompatible"
    assert f"API [{version}], and this host offers [1.1]" in status.reason
    with pytest.raises(nnplug.BackendError, match=f"{module} 0.3.*incompatible"):
        nnplug.load(chain(RELU), ["Acme"], plugin_folders=[tmp_path])


def test_of_one_distributions_several_versions_the_compatible_one_is_taken(project, tmp_path):
    project(SHORT, groups=['"nnplug.api.2.0"', '"nnplug.api.1.0"', '"nnplug.api.0.9"'])
    assert [(s.status, str(s.api_version)) for s in statuses(tmp_path)] == [("ready", "[1.0]")]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def f(:", "SyntaxError"),
        ("raise SystemExit(3)", "it called exit(3)"),
        ("", "neither the hook nnplug_backends nor an ArrayBackend"),
        (SHORT + "other = ArrayBackend()", "several ArrayBackends: backend, other"),
        (SHORT + "Supports(Softmax, axes=1)", 'Did you mean "axis"?'),
        (full(hook="nnplug_backend"), 'Did you mean "nnplug_backends"?'),
        (full(hook="nnplug_backend", decorator="@hookimpl(optionalhook=True)"), "is not a hook"),
        (full(decorator=""), "lacks the decorator"),
        (full(arguments="device"), "device"),
        (full(arguments="*, backend_id"), "keyword-only"),
        (full(arguments="**rest"), "variadic keyword"),
        (full(decorator="@hookimpl(wrapper=True)").replace("return", "yield"), "wrapper"),
        (full().replace("return [", "return 7 or ["), "returned 7, not a list"),
        (full().replace("return [", "["), "returned None"),
        (full().replace("BackendVersion(1, 0)", "API_VERSION"), "Write BackendVersion(1, 0)"),
        (full(id="Other"), "says Acme, but it declares Other"),
        (full(version=(1, 1)), "says API [1.0], but it declares [1.1]"),
        (full(constructor="1 / 0"), "in create: ZeroDivisionError"),
        (full(constructor="pass"), "super().__init__(setup)"),
    ],
    ids=itertools.count(),
)
def test_a_broken_plugin_is_listed_with_its_reason_and_the_rest_work(
    project, tmp_path, code, reason
):
    project(code)
    project(SHORT, id="Sound")
    [status] = statuses(tmp_path)
    assert status.status == "broken"
    assert reason in status.reason
    with nnplug.load(chain(RELU), ["Sound"], plugin_folders=[tmp_path]) as network:
        assert placement(network) == {"l0": "Sound"}


@pytest.mark.parametrize("group", ['"nnplug.backends"', '"nnplug.api.1"', "nnplug.api.1.0"])
def test_a_mistyped_group_shows_as_broken(project, tmp_path, group):
    project(SHORT, groups=[group])
    [status] = statuses(tmp_path)
    assert status.status == "broken"
    assert '[project.entry-points."nnplug.api.1.1"]' in status.reason


def test_an_unavailable_backend_is_passed_over_with_a_warning_unless_strict(project, tmp_path):
    project(full(constructor="raise BackendUnavailableError('plug the card in')"))
    assert [(s.status, s.reason) for s in statuses(tmp_path)] == [
        ("unavailable", "plug the card in")
    ]
    with nnplug.Runtime(plugin_folders=[tmp_path]) as runtime:
        with pytest.warns(nnplug.BackendUnavailableWarning, match="plug the card in"):
            [layer] = runtime.load(chain(RELU), ["Acme"]).plan.layers
        assert (layer.backend, layer.declined) == (
            "CpuRef",
            {"Acme": "unavailable: plug the card in"},
        )
        with pytest.raises(nnplug.Error, match="Acme is unavailable: plug the card in"):
            runtime.load(chain(RELU), ["Acme"], strict=True)


def test_two_distributions_with_one_id_are_both_named_and_neither_is_run(project, tmp_path):
    project("raise AssertionError", name="first")
    project("raise AssertionError", name="second")
    found = {s.distribution: (s.status, s.reason.split(" offers")[0]) for s in statuses(tmp_path)}
    assert found == {
        "first 0.3": ("duplicate", "second 0.3"),
        "second 0.3": ("duplicate", "first 0.3"),
    }


def test_a_plugin_cannot_oust_a_bundled_backend(project, tmp_path):
    project("raise AssertionError", id="CpuRef")
    assert [status.status for status in statuses(tmp_path, "CpuRef")] == ["ready", "duplicate"]


@pytest.mark.parametrize("case", armnn_cases("dynamic_backend_loading"))
def test_plugins_are_registered_or_refused_as_in_armnn(project, tmp_path, case):
    id, (major, minor) = "Nameless" if case["id"] is None else case["id"], case["version"]
    minor += spec.API_VERSION.minor * (major == 1)  # Arm NN's host is at 1.0.
    project(full(id=case["id"], version=(major, minor)), id, [f'"nnplug.api.{major}.{minor}"'])
    [status] = statuses(tmp_path, id)
    assert (status.status == "ready") == (case["outcome"] == "registered")
    assert bool(status.reason) == (case["outcome"] != "registered")


def test_a_missing_or_damaged_folder_is_an_error(tmp_path):
    with pytest.raises(nnplug.Error, match="does not exist"):
        nnplug.Runtime(plugin_folders=[tmp_path / "nowhere"])
    (tmp_path / "pyproject.toml").write_text("[project")
    with pytest.raises(nnplug.Error, match="cannot read the plugin project"):
        nnplug.Runtime(plugin_folders=tmp_path)


def test_a_registered_backend_belongs_to_its_runtime_alone():
    with nnplug.Runtime() as first, nnplug.Runtime() as second:
        assert first.register(mock_backend("Acme")) == ["Acme"]
        with pytest.raises(spec.DeclarationError, match="already registered"):
            first.register(mock_backend("ACME"))
        with pytest.raises(nnplug.Error, match='no backend "Acme"'):
            second.load(chain(RELU), ["Acme"])


def test_an_unknown_backend_gets_a_suggestion():
    with pytest.raises(nnplug.Error, match='Did you mean "CpuRef"'):
        nnplug.load(chain(RELU), ["CpuReff"])


def test_the_environment_chooses_backends_when_the_caller_does_not(monkeypatch):
    monkeypatch.setenv("NNPLUG_BACKENDS", "acme, CpuRef")
    with nnplug.load(chain(RELU), plugins=[mock_backend("Acme")]) as network:
        assert placement(network) == {"l0": "Acme"}


def test_options_are_parsed_checked_and_given_to_the_backend():
    options = [spec.Option("cores", 1, ""), spec.Option("fast", False, "")]
    options.append(spec.Option("mode", "a", "", choices=["a", "b"]))
    with nnplug.Runtime(plugins=[mock_backend("Acme", options=options)]) as runtime:
        backend = runtime._registry.backend(
            runtime._registry.entry("Acme"), {"cores": "4", "fast": "on"}
        )
        assert backend.instance.setup.options == {"cores": 4, "fast": True, "mode": "a"}
        for bad, message in [
            ({"core": 1}, 'Did you mean "cores"'),
            ({"cores": "1.5"}, "whole number"),
            ({"fast": "maybe"}, "true or false"),
            ({"mode": "c"}, "one of a, b"),
        ]:
            with pytest.raises(nnplug.Error, match=message):
                runtime.load(chain(RELU), ["CpuRef"], options={"acme": bad})


def test_a_damaged_project_among_others_is_listed_and_the_rest_work(project, tmp_path):
    damaged = project(SHORT, id="Other")
    (tmp_path / damaged / "pyproject.toml").write_text("[project")
    project(SHORT)
    assert [status.status for id in (damaged, "Acme") for status in statuses(tmp_path, id)] == [
        "broken",
        "ready",
    ]


def test_the_cache_follows_the_code_that_was_imported_not_the_files(project, tmp_path):
    def cached(value):
        with nnplug.Runtime(plugin_folders=[tmp_path], cache_folder=tmp_path / "cache") as runtime:
            cache = runtime._registry.backend(runtime._registry.entry("Acme")).instance.setup.cache
            return cache.get_or_build("key", lambda: value)

    module = project(SHORT)
    assert cached(b"old") == b"old"
    (tmp_path / module / f"{module}.py").write_text(SHORT + "# edited")
    assert cached(b"still the old code") == b"old"
    del sys.modules[module]
    assert cached(b"new") == b"new"


def test_load_passes_on_just_the_keywords_of_a_runtimes_load():
    parameters = inspect.signature(nnplug.Runtime.load).parameters.values()
    assert [p.name for p in parameters if p.kind is p.KEYWORD_ONLY] == list(
        LoadArguments.__annotations__
    )
    with pytest.raises(TypeError, match='Did you mean "strict"'):
        nnplug.PortableNetwork(b"", stirct=True)


def test_a_named_project_must_declare_a_backend_and_its_neighbours_need_not(project, tmp_path):
    project(SHORT)
    other = tmp_path / project("", groups=())
    assert [found.status for found in statuses(tmp_path)] == ["ready"]
    with pytest.raises(nnplug.Error, match=r"pyproject\.toml declares no backend"):
        nnplug.Runtime(plugin_folders=[other])


def test_a_plugin_with_no_entry_point_is_taken_for_one_of_api_1_0_by_later_hosts(monkeypatch):
    monkeypatch.setattr("nnplug.plugins.registry.API_VERSION", spec.BackendVersion(1, 7))
    with nnplug.Runtime(plugins=[spec.ArrayBackend("Tiny")]) as runtime:
        assert runtime._registry.entry("Tiny").api_version == spec.BackendVersion(1, 0)
