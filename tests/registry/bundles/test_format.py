"""The file: what it is made of, what damage to it does, and how its weights are reached."""

import hashlib
import mmap
import os
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import nnplug
from support.bundles import assert_right, edit_manifest, members_of, repack, tables

TESTS = Path(__file__).parents[2]


def assert_refused(bundle, message):
    for trust in (False, True):
        with pytest.raises(nnplug.ModelError, match=message) as caught:
            nnplug.load(bundle, trust=trust)
        assert str(bundle) in str(caught.value)


def test_it_is_a_zip_of_aligned_members_with_standard_checksums(make, model):
    data, members = (bundle := make()).read_bytes(), members_of(bundle)
    assert members["model/model.onnx"] == model.read_bytes()
    assert all(data.index(member) % 64 == 0 for member in members.values())
    listed = dict(line.split()[::-1] for line in members["SHA256SUMS"].decode().splitlines())
    assert listed.keys() == members.keys() - {"SHA256SUMS", "model/model.onnx"}
    assert all(hashlib.sha256(members[name]).hexdigest() == listed[name] for name in listed)


def test_a_bundle_of_format_1_still_opens():
    """The file was compiled for a backend and by a release that are no longer there."""
    with pytest.warns(nnplug.BundleWarning, match="Acme is missing"):
        network = nnplug.load(Path(__file__).with_name("format1.nnplug"), trust=True)
    assert network.plan.graph.inputs[0].shape == (3, 8)
    assert_right(network, 5)
    assert network.plan.capacities == {"rows": 10}


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_truncated_bundle_is_refused(bundle, kept):
    os.truncate(bundle, int(bundle.stat().st_size * kept))
    assert_refused(bundle, "truncated")


@pytest.mark.parametrize("folder", ["manifest.json", "model/", "compiled/"])
def test_an_altered_member_is_refused_even_in_a_sound_archive(bundle, folder):
    members = members_of(bundle)
    [name] = [name for name in members if name.startswith(folder)]
    repack(bundle, members | {name: members[name][:-1] + b" "})
    assert_refused(bundle, f"{name} does not match its checksum")
    repack(bundle, {other: data for other, data in members.items() if other != name})
    assert_refused(bundle, f"it lacks {name}")


def test_an_added_part_is_refused(bundle):
    repack(bundle, members_of(bundle) | {f"compiled/Acme/{'0' * 64}": b"code"})
    assert_refused(bundle, "has been added")


def test_a_newer_format_asks_for_an_upgrade_whatever_else_has_changed(bundle):
    repack(bundle, {"manifest.json": b'{"format": "nnplug bundle", "version": 2}'})
    assert_refused(bundle, "format version 2.*Upgrade nnplug")


def test_a_setting_of_the_wrong_type_is_named(bundle):
    edit_manifest(bundle, lambda manifest: manifest["settings"].update(backends="Acme"))
    assert_refused(bundle, "settings.backends cannot be 'Acme'")


def test_an_oversized_member_is_refused_before_it_is_read(bundle):
    members, sound = members_of(bundle), bundle.read_bytes()
    repack(bundle, members | {"manifest.json": b" " * (17 << 20)})
    assert_refused(bundle, "manifest.json has 17,825,792 bytes")

    claiming = bytearray(sound)
    struct.pack_into("<II", claiming, sound.rindex(b"PK\x01\x02") + 20, 1 << 31, 1 << 31)
    bundle.write_bytes(claiming)
    assert_refused(bundle, "claims 2,147,483,648 bytes")

    with zipfile.ZipFile(bundle, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", bytes(1 << 20))
    assert_refused(bundle, "is compressed")

    bundle.write_bytes(sound)
    with pytest.raises(nnplug.ModelError, match="file_bytes"):
        nnplug.load(bundle, limits=nnplug.Limits(file_bytes=100))


def test_offsets_beyond_zips_32_bits_are_written_and_read(make, acme, monkeypatch):
    """The benchmark has a file that is truly over 4 GiB."""
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    bundle = make()
    assert b"PK\x06\x06" in bundle.read_bytes()
    assert_right(nnplug.load(bundle, trust=True, allow_compile=False, plugin_folders=[acme]))


def test_large_weights_are_used_where_they_lie_until_the_file_is_overwritten(make, tmp_path):
    bundle, feed = make(tables(tmp_path, 1, 9000), ["CpuRef"]), {"i": np.array([-1])}
    with nnplug.load(bundle) as network:
        [table] = [t for node in network.plan.graph.nodes for t in node.inputs if t.name == "t0"]
        owner = table.value
        while isinstance(owner, np.ndarray):
            owner = owner.base
        assert isinstance(owner.obj, mmap.mmap)
        with bundle.open("r+b") as earlier:
            make(backends=["CpuRef"])  # Replacing it by a rename is safe.
            assert (network.run(feed)["y"] == 1).all()
            earlier.truncate(100)
        with pytest.raises(nnplug.ModelError, match="has changed since it was loaded"):
            network.run(feed)


@pytest.mark.slow
def test_two_thousand_mutations_give_no_crash_hang_or_wrong_answer():
    command = [sys.executable, "-m", "support.bundle_mutation", "0", "2000"]
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(outcome in done.stdout for outcome in ("ran", "recompiled", "refused"))
