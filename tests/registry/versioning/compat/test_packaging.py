"""Modules that a build may make, and libraries that a distribution does not declare."""

import pytest

from support.contracts.hosts import write_metadata
from support.contracts.plugins import PROLOGUE, project, verdict

POINT = '[project.entry-points."nnplug.api.1.0"]\nAcme = "acme"\n'
SETUP = "setup(entry_points={{'nnplug.api.1.0': ['Acme = acme']}}, {})"


def package(folder, code, files):
    for name, text in {"acme/__init__.py": PROLOGUE + code, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def kinds(findings):
    return [finding["kind"] for finding in findings]


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": POINT + '[tool.hatch.build.hooks.vcs]\nfile = "acme/_made.py"'},
        {"pyproject.toml": POINT, "CMakeLists.txt": ""},
        {"pyproject.toml": POINT, "acme/_made.pyx": ""},
        {"setup.py": SETUP.format("ext_modules=extensions()")},
    ],
)
def test_a_module_that_the_build_may_make_is_unseen(files, tmp_path):
    plugin = verdict(package(tmp_path, "from ._made import x", files))
    assert (plugin["problems"], kinds(plugin["unseen"])) == ([], ["missing-module"])


def test_a_compiled_module_may_hold_submodules(tmp_path):
    files = {"pyproject.toml": POINT, "acme/_made.abi3.so": ""}
    plugin = verdict(package(tmp_path, "from ._made.ops import x", files))
    assert (plugin["problems"], kinds(plugin["unseen"])) == ([], ["unread-module"])


def test_a_module_that_nothing_builds_is_missing(tmp_path):
    plugin = verdict(package(tmp_path, "from ._made import x", {"pyproject.toml": POINT}))
    assert (plugin["compatible"], kinds(plugin["problems"])) == (False, ["missing-module"])


@pytest.mark.parametrize(
    ("code", "needs", "warned"),
    [
        ("import scipy.signal", [], True),
        ("def f():\n    from scipy import signal", ["numpy"], True),
        ("import scipy, acme_sdk", ["Acme-SDK>=2"], True),
        ("import click", ["vendor-sdk"], True),
        ("import scipy", ["scipy[extra] >= 1; python_version > '3'"], False),
        ("import PIL", ["pillow"], False),
        ("import serial", ["pyserial"], False),
        ("import cv2", ["opencv-not-installed"], False),
        ("import json, numpy, attrs", [], False),
        (
            "try:\n    import npu\nexcept ImportError as e:\n    raise spec.Error() from e",
            [],
            False,
        ),
        ("import typing\nif typing.TYPE_CHECKING:\n    import scipy", [], False),
    ],
)
def test_an_import_that_nothing_declared_can_give_is_a_warning(code, needs, warned, tmp_path):
    plugin = verdict(project(tmp_path, code, needs=needs))
    assert (plugin["compatible"], kinds(plugin["problems"])) == (
        True,
        ["undeclared-import"] * warned,
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", POINT + '[project.optional-dependencies]\nfast = ["{}"]'),
        ("pyproject.toml", POINT + '[tool.poetry.dependencies]\npython = "3"\n{} = "1"'),
        (
            "setup.py",
            SETUP.format("install_requires=['{}']").replace("{'", "{{'").replace("]}", "]}}"),
        ),
        (
            "setup.cfg",
            "[options]\ninstall_requires =\n  {}\n[options.entry_points]\n"
            "nnplug.api.1.0 = Acme = acme",
        ),
    ],
)
def test_dependencies_are_read_wherever_the_build_tool_keeps_them(name, text, tmp_path):
    for declared, expected in ("scipy", []), ("click", ["undeclared-import"]):
        root = package(tmp_path, "import scipy", {name: text.format(declared)})
        assert kinds(verdict(root)["problems"]) == expected


def test_dependencies_that_the_build_computes_raise_no_alarm(tmp_path):
    root = package(tmp_path, "import scipy", {"setup.py": SETUP.format("install_requires=read()")})
    assert verdict(root)["problems"] == []


def test_an_installed_plugin_is_judged_by_its_own_records(tmp_path, monkeypatch):
    package(tmp_path, "import scipy, click\nfrom . import compiler", {})
    write_metadata(tmp_path, "acme", "1", {"nnplug.api.1.0": {"Acme": "acme"}})
    with (tmp_path / "acme-1.dist-info/METADATA").open("a") as file:
        file.write("Requires-Dist: click\n")
    monkeypatch.syspath_prepend(tmp_path)
    missing, undeclared = verdict("Acme")["problems"]
    assert "compiler" in missing["message"] and "imports scipy" in undeclared["message"]
