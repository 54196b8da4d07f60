import errno

import ml_dtypes
import numpy as np
import pytest

from nnplug import Error
from nnplug.cli.feeds.saving import save_arrays


def numbered(names):
    return {name: np.array(number) for number, name in enumerate(names)}


def test_any_name_is_a_key_and_nothing_else(tmp_path):
    arrays = numbered(["file", "allow_pickle", "../up", "/a/b:0", "名", "", "a b\n", "A", "a"])
    assert save_arrays(tmp_path / "out", arrays) == {}
    with np.load(tmp_path / "out") as saved:
        assert dict(saved) == arrays
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_name_that_cannot_be_a_key_gets_another(tmp_path):
    arrays = numbered(["a.npy", "a", "a.npy_", "b\0c", "b", "\udc80", "x" * 70_000])
    renamed = save_arrays(tmp_path / "out.npz", arrays)
    assert set(renamed) == {"a.npy", "b\0c", "\udc80", "x" * 70_000}
    with np.load(tmp_path / "out.npz") as saved:
        assert {name: saved[renamed.get(name, name)] for name in arrays} == arrays


def test_one_output_may_be_a_plain_array(tmp_path):
    save_arrays(tmp_path / "out.npy", {"y": np.array([1.5], ml_dtypes.bfloat16)})
    assert np.load(tmp_path / "out.npy").tolist() == [1.5]
    with pytest.raises(Error, match=r"Name it \.npz"):
        save_arrays(tmp_path / "out.npy", numbered("ab"))


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def fill(file, *arguments, **keywords):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", fill)
    with pytest.raises(Error, match="No space left"):
        save_arrays(tmp_path / "out.npz", numbered("a"))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.npz": "old"}


def test_a_link_is_written_through_and_the_mode_is_kept(tmp_path):
    (real := tmp_path / "real.npz").touch(0o600)
    (tmp_path / "link.npz").symlink_to(real)
    save_arrays(tmp_path / "link.npz", numbered("a"))
    assert real.read_bytes().startswith(b"PK")
    assert real.stat().st_mode & 0o777 == 0o600
