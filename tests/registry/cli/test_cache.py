import pytest

from nnplug.services.cache import CompileCache
from support.cli import nnplug


@pytest.fixture(autouse=True)
def filled(tmp_path, monkeypatch):
    monkeypatch.setenv("NNPLUG_CACHE_DIR", str(tmp_path))
    for backend, key in (("Acme", "a"), ("Acme", "b"), ("Other", "a")):
        CompileCache().scoped(backend, str).get_or_build(key, lambda: bytes(2000))


def test_the_cache_is_shown_by_backend(tmp_path):
    shown = nnplug("cache", "--json").json
    assert [(row["id"], row["entries"]) for row in shown["backends"]] == [("Acme", 2), ("Other", 1)]
    assert shown["bytes"] == sum(file.stat().st_size for file in tmp_path.iterdir())
    assert "6.0 KiB used of 2.0 GiB" in nnplug("cache", "show").stdout


def test_clearing_leaves_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "Removed 3 entries" in nnplug("cache", "clear").stdout
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
    assert "empty" in nnplug("cache").stdout


def test_with_no_home_nothing_is_stored_and_the_command_says_why(monkeypatch, tmp_path):
    pwd = pytest.importorskip("pwd")
    for name in ("HOME", "XDG_CACHE_HOME", "NNPLUG_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.iterdir())
    assert CompileCache().scoped("Acme", str).get_or_build("c", lambda: b"built") == b"built"
    assert "no home folder" in nnplug("cache", "clear").stdout
    assert set(tmp_path.iterdir()) == before
