"""An id runs its own distribution's code, and no distribution's damage reaches another."""

import sys

import numpy as np
import pytest

import nnplug
from support.graphs import RELU, chain

PLUGIN = """
import nnplug_spec as spec
{header}
backend = spec.ArrayBackend()
backend.implements(spec.Activation)(lambda layer, x: x * 0 + {mark})
"""


@pytest.fixture(autouse=True)
def forget_modules(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in [name for name in sys.modules if name.startswith(("acme", "other"))]:
        del sys.modules[name]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def write_module(root, module, mark, header=""):
    write(root / f"{module.replace('.', '/')}.py", PLUGIN.format(mark=mark, header=header))


def install(site, id, module, mark, name=None, metadata=None):
    name = name or id.lower()
    write_module(site, module, mark)
    info = site / f"{name}-1.dist-info"
    write(info / "METADATA", f"Name: {name}\nVersion: 1\n" if metadata is None else metadata)
    write(info / "entry_points.txt", f"[nnplug.api.1.0]\n{id} = {module}\n")
    return info


def project(folder, id, module, mark, header=""):
    write_module(folder, module, mark, header)
    table = f'[project.entry-points."nnplug.api.1.0"]\n{id} = "{module}"\n'
    write(folder / "pyproject.toml", f'[project]\nname = "{id.lower()}"\n{table}')
    return folder


def mark_of(id, *folders):
    graph = chain(RELU)
    feed = {t.name: np.ones(t.shape, np.float32) for t in graph.inputs}
    with nnplug.load(graph, [id], strict=True, plugin_folders=folders) as network:
        return next(iter(network.run(feed).values())).flat[0]


@pytest.mark.parametrize("module", ["acme", "acme_space.backend"])
def test_a_folder_never_stands_in_for_the_installed_copy_of_a_later_runtime(
    tmp_path, monkeypatch, module
):
    install(tmp_path / "site", "Acme", module, 7)
    monkeypatch.syspath_prepend(tmp_path / "site")
    folder = project(tmp_path / "work", "Acme", module, 8)
    assert mark_of("Acme", folder) == 8
    with pytest.raises(nnplug.BackendError, match=r"already imported from .*work"):
        mark_of("Acme")
    assert mark_of("Acme", folder) == 8


def test_an_installed_copy_never_stands_in_for_a_folder(tmp_path, monkeypatch):
    install(tmp_path / "site", "Acme", "acme", 7)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert mark_of("Acme") == 7
    with pytest.raises(nnplug.BackendError, match=r"already imported from .*site"):
        mark_of("Acme", project(tmp_path / "work", "Acme", "acme", 8))
    assert mark_of("Acme") == 7


@pytest.mark.parametrize(("second", "is_refused"), [(2, True), (1, False)])
def test_two_folders_share_a_helper_module_only_if_it_is_the_same(tmp_path, second, is_refused):
    folders = []
    for id, mark in ("Acme", 1), ("Other", second):
        folders.append(project(tmp_path / id, id, id.lower(), "MARK", "from acme_kernels import *"))
        write(tmp_path / id / "acme_kernels.py", f"MARK = {mark}")
    assert mark_of("Acme", *folders) == 1
    if is_refused:
        with pytest.raises(nnplug.BackendError, match='"acme_kernels" is already imported'):
            mark_of("Other", *folders)
    else:
        assert mark_of("Other", *folders) == 1


def test_a_file_that_the_plugin_does_not_import_clashes_with_nothing(tmp_path):
    folder = project(tmp_path, "Acme", "acme", 3)
    write(folder / "pytest.py", "raise SystemExit")
    assert mark_of("Acme", folder) == 3
    assert sys.modules["pytest"] is pytest


def test_two_distributions_with_one_module_name_do_not_run_each_others(tmp_path, monkeypatch):
    for site, id, mark in ("back", "Acme", 1), ("front", "Other", 2):
        install(tmp_path / site, id, "acme_backend", mark)
        monkeypatch.syspath_prepend(tmp_path / site)
    assert mark_of("Other") == 2
    with pytest.raises(nnplug.BackendError, match="which hides the installed"):
        mark_of("Acme")


@pytest.mark.parametrize("metadata", [b"Name: caf\xe9\n", b"", b"\0\xff"])
def test_plugins_with_unreadable_metadata_work_and_hide_no_other(tmp_path, monkeypatch, metadata):
    install(tmp_path, "Acme", "acme", 1, metadata=metadata)
    install(tmp_path, "Other", "other", 2, metadata=metadata)
    monkeypatch.syspath_prepend(tmp_path)
    assert [mark_of(id) for id in ("Acme", "Other", "CpuRef")] == [1, 2, 1]


@pytest.mark.parametrize("text", [b"[nnplug.api.1.0]\nAcme\n", b"[nnplug.api.1.0]\nA\xe9 = a\n"])
def test_unreadable_entry_points_are_listed_as_broken_and_hide_no_sound_copy(
    tmp_path, monkeypatch, text
):
    write(install(tmp_path / "old", "Acme", "other", 1) / "entry_points.txt", text)
    monkeypatch.syspath_prepend(tmp_path / "old")
    with pytest.raises(nnplug.BackendError, match=r"entry_points\.txt cannot be read"):
        mark_of("Acme")
    install(tmp_path / "new", "Acme", "acme", 2)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "new")])
    assert mark_of("Acme") == 2
