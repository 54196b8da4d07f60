"""Wheels, sdists and installed plugins; and the import that must be asked for."""

import io
import json
import tarfile
import zipfile

import pytest

from nnplug.versioning.compat import archives
from support.cli import nnplug, refusal
from support.contracts.plugins import PROLOGUE, project, verdict

FAULTY = PROLOGUE + "spec.Nothing\nraise SystemExit('it was run')\n"
WHEEL = {
    "acme/__init__.py": "raise SystemExit('it was run')",
    "acme/plugin.py": FAULTY,
    "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
    "acme-1.dist-info/entry_points.txt": "[nnplug.api.1.0]\nAcme = acme.plugin\n",
}
SDIST = {
    "acme-1/src/acme.py": FAULTY,
    "acme-1/pyproject.toml": '[project.entry-points."nnplug.api.1.0"]\nAcme = "acme"\n',
}


def wheel(folder, files):
    with zipfile.ZipFile(folder / "acme-1-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as file:
        for name, text in files.items():
            file.writestr(name, text)
    return file.filename


def sdist(folder, files, *links):
    with tarfile.open(folder / "acme-1.tar.gz", "w:gz") as file:
        for link in links:
            file.addfile(link)
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            file.addfile(member, io.BytesIO(text.encode()))
    return file.name


def places(plugin):
    return [(problem["file"], problem["line"]) for problem in plugin["problems"]]


def test_a_wheel_and_an_sdist_are_read_by_their_own_file_names(tmp_path):
    assert places(verdict(wheel(tmp_path, WHEEL))) == [("acme/plugin.py", 3)]
    assert places(verdict(sdist(tmp_path, SDIST))) == [("acme-1/src/acme.py", 3)]


def test_an_installed_plugin_is_read_without_importing_its_package(tmp_path, monkeypatch):
    zipfile.ZipFile(wheel(tmp_path, WHEEL)).extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert places(verdict("acme")) == [(str(tmp_path / "site/acme/plugin.py"), 3)]


def test_an_editable_plugin_that_only_a_finder_can_place_is_read_in_its_project(
    tmp_path, monkeypatch
):
    zipfile.ZipFile(wheel(tmp_path, WHEEL)).extractall(tmp_path / "site")
    (tmp_path / "my project").mkdir()
    moved = (tmp_path / "site/acme").rename(tmp_path / "my project/acme")
    origin = {"url": moved.parent.as_uri(), "dir_info": {"editable": True}}
    (tmp_path / "site/acme-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert places(verdict("acme")) == [(str(moved / "plugin.py"), 3)]


def test_a_compiled_module_is_unseen(tmp_path):
    files = {name.replace("plugin.py", "plugin.abi3.so"): text for name, text in WHEEL.items()}
    plugin = verdict(wheel(tmp_path, files))
    assert (plugin["required"], plugin["unseen"][0]["kind"]) == (None, "unread-module")


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    for name in (f"{outside}/x.py", "../outside/x.py"):
        with pytest.raises(archives.Error, match="not a plain path"):
            archives.unpack(tmp_path / sdist(tmp_path, {name: ""}), tmp_path / "in", whole=True)
    link = tarfile.TarInfo("acme-1/src")
    link.type, link.linkname = tarfile.SYMTYPE, str(outside)
    assert not verdict(sdist(tmp_path, SDIST, link))["compatible"]
    assert not list(outside.iterdir())


@pytest.mark.parametrize(
    ("name", "text"),
    [("setup.cfg", "no section"), ("setup.py", "setup(:"), ("setup.py", "setup(entry_points=3)")],
)
def test_damaged_metadata_is_refused_but_hides_no_neighbour(name, text, tmp_path):
    project(tmp_path)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / name).write_text(text)
    assert "cannot read the plugin project" in refusal("compat", tmp_path / "broken")
    plugins = nnplug("compat", tmp_path, "--json").json["plugins"]
    assert {p["id"]: p["compatible"] for p in plugins} == {"Acme": True, "broken": False}


def test_a_setup_py_is_never_run(tmp_path):
    (tmp_path / "setup.py").write_text(f"setup(entry_points=open({str(tmp_path / 'ran')!r}, 'w'))")
    assert "give the wheel" in refusal("compat", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_bad_targets_are_refused_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "bad.whl").write_text("nonsense")
    assert "as a wheel or an sdist" in refusal("compat", tmp_path / "bad.whl")
    assert "holds no plugin" in refusal("compat", wheel(tmp_path, {"a.py": ""}))
    assert 'Did you mean "CpuRef"' in refusal("compat", "CpuRev")
    monkeypatch.setattr(archives, "MAX_TEXT_BYTES", 1000)
    assert "unpacks to over" in refusal("compat", wheel(tmp_path, {"a.py": " " * 1001}))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("getattr(spec, 'No' + 'thing')", "has no attribute 'Nothing'"),
        ("W = type('W', (spec.IWorkload,), {'__module__': __name__})", "W lacks IWorkload.execute"),
        ("import os\nos._exit(3)", "status 3"),
    ],
)
def test_importing_settles_what_the_source_left_open(code, words, tmp_path):
    root = project(tmp_path, code)
    assert verdict(root)["compatible"]
    plugin = verdict(root, "--import")
    assert plugin["imported"] and not plugin["compatible"]
    assert words in plugin["problems"][0]["message"]


def test_an_import_that_hangs_is_cut_short(tmp_path):
    root = project(tmp_path, "import time\ntime.sleep(60)")
    assert "did not finish" in verdict(root, "--import", "--timeout", 0.2)["problems"][0]["message"]
