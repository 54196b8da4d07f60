"""The shipped snapshots are true, and the checks that keep them so can fail."""

import inspect
import keyword
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from nnplug import API_VERSION, Error, Runtime
from nnplug.versioning.catalogue import SNAPSHOTS, snapshot_path
from nnplug.versioning.release import CHECKSUMS, faults, release, update
from nnplug_spec import ArrayBackend, GraphBuilder, Softmax, short_form
from support.contracts import Copy, version

FROZEN = Path(__file__).parents[2] / "frozen"


def unpinned(snapshots, frozen):
    """The versions whose release and frozen copy disagree. A checksum alone is easily redone."""
    checksums = snapshots / CHECKSUMS
    names = checksums.read_text().split()[1::2] if checksums.exists() else []
    shipped = {path.stem: path.read_text() for path in snapshots.glob("*") if path.name in names}
    pinned = {path.parent.name: path.read_text() for path in frozen.glob("*/api.json")}
    return sorted({dotted for dotted, _ in shipped.items() ^ pinned.items()})


def test_the_contract_matches_its_snapshot_and_every_release_stands():
    assert not (found := list(faults())), "\n".join(found)


def test_the_major_is_one():
    assert API_VERSION.major == 1


def test_each_released_snapshot_is_the_one_that_was_frozen():
    assert not unpinned(SNAPSHOTS, FROZEN), "tests/frozen/X.Y/api.json pins each release"


def test_a_plugin_for_1_0_gets_no_short_form_keyword_that_came_later():
    """Its function may have a keyword of the same name, with a default of its own."""
    passed = {}

    def kernel(layer, x, **keywords):
        passed.update(keywords)

    # Whatever the host can pass is spelt somewhere in that module.
    words = set(re.findall(r"\b[a-z_]\w*", inspect.getsource(short_form), re.ASCII))
    positional = list(inspect.signature(kernel).parameters.values())[:2]
    offered = [
        inspect.Parameter(word, inspect.Parameter.KEYWORD_ONLY, default=None)
        for word in words - {"layer", "x", *keyword.kwlist}
    ]
    kernel.__signature__ = inspect.Signature([*positional, *offered])
    backend, builder = ArrayBackend("Older"), GraphBuilder()
    backend.implements(Softmax)(kernel)
    graph = builder.build({"y": builder.add(Softmax(), builder.input("x", (2,)))})
    with Runtime() as runtime:
        runtime.register(backend)
        runtime.load(graph, ["Older"], strict=True).run({"x": np.zeros(2, np.float32)})
    assert passed.keys() == {"info", "setup", "out"}


@pytest.mark.slow
def test_a_new_private_member_of_an_interface_needs_two_underscores(tmp_path):
    copy = Copy(tmp_path).add("IWorkload", "def _prepare(self):\n    self._ready = self.__seen = 1")
    copy.add("IWorkload", "def __finish(self): ...").add("Node", "def _cost(self): ...")
    found = re.findall(r"(\S+) is new", copy.python("-m", "nnplug.api", "check").stderr)
    assert found == ["IWorkload._prepare", "IWorkload._ready"]


@pytest.fixture
def released(tmp_path):
    for path in SNAPSHOTS.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    if not (tmp_path / CHECKSUMS).exists():
        update(tmp_path)
    release(tmp_path)
    return tmp_path


@pytest.mark.parametrize("deleted", [False, True])
def test_a_release_cannot_be_undone_by_dropping_its_checksum(deleted, released, tmp_path_factory):
    frozen = tmp_path_factory.mktemp("frozen")
    for path in released.glob("*.json"):
        (frozen / path.stem).mkdir()
        shutil.copy(path, frozen / path.stem / "api.json")
    assert not unpinned(released, frozen)
    path = snapshot_path(API_VERSION, released)
    (released / CHECKSUMS).write_text(
        re.sub(f".*{path.name}\n", "", (released / CHECKSUMS).read_text())
    )
    if deleted:
        path.unlink()
    else:
        path.write_text(path.read_text() + "\n")
        release(released)
    assert unpinned(released, frozen) == [version()]


def test_a_released_snapshot_is_neither_rewritten_nor_edited(released):
    with pytest.raises(Error, match="is released"):
        update(released)
    path = snapshot_path(API_VERSION, released)
    path.write_text(path.read_text() + "\n")
    assert list(faults(released)) == [
        f"the released snapshot {path.name} was edited or deleted. Restore it."
    ]


@pytest.mark.slow
def test_a_changed_contract_passes_only_with_a_large_enough_bump(tmp_path):
    def check():
        done = copy.python("-m", "nnplug.api", "check")
        assert done.returncode == bool(done.stderr)
        return done.stderr

    copy = Copy(tmp_path)
    copy.python("-m", "nnplug.api", "update")
    assert copy.python("-m", "nnplug.api", "release").returncode == 0
    copy.add("IWorkload", "def warm_up(self) -> None: ...")
    assert re.search("raise API_VERSION's minor.*minor: IWorkload.warm_up", check(), re.S)
    copy.version(version(1)).update()
    assert check() == ""
    copy.remove("Graph.is_output").update()
    assert re.search("too small a bump.*major: Graph.is_output", check(), re.S)
    (copy.snapshots / CHECKSUMS).unlink()
    (copy.snapshots / f"{version()}.json").unlink()
    copy.update()
    assert f"{version()}.json is missing" in check()
    copy.version("2.0")
    assert "the major stays at 1" in check()
