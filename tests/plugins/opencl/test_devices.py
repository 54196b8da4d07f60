"""Choosing a device, and saying why there is none."""

import os
from types import SimpleNamespace

import pyopencl as cl
import pytest

from nnplug_opencl import devices, pocl
from nnplug_spec import BackendUnavailableError

USABLE = {
    "available": 1,
    "compiler_available": 1,
    "opencl_c_version": "OpenCL C 1.2 ",
    "profile": "FULL_PROFILE",
    "extensions": "",
}


def platform(name, *kinds, **properties):
    found = SimpleNamespace(name=name, version="OpenCL 3.0")
    listed = [
        SimpleNamespace(name=f"{name} {i}", type=kind, platform=found, **USABLE | properties)
        for i, kind in enumerate(kinds)
    ]
    for device in listed:
        device.int_ptr = id(device)
    found.get_devices = lambda: listed
    return found


@pytest.fixture
def machine(monkeypatch):
    """PoCL, and then a vendor with two GPUs whose platform is listed twice."""
    gpus = [cl.device_type.GPU] * 2
    platforms = [
        platform("Portable Computing Language", cl.device_type.CPU),
        *[platform("Vendor", *gpus)] * 2,
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    monkeypatch.setattr(pocl.shutil, "which", lambda name: f"/bin/{name}")
    return platforms


def test_gpus_come_first_and_a_repeated_platform_counts_once(machine):
    names = [device.name for device in devices.list_devices()]
    assert names == ["Vendor 0", "Vendor 1", "Portable Computing Language 0"]


def test_platforms_of_one_name_with_devices_of_their_own_are_both_listed(machine):
    machine[:] = [platform("Vendor", cl.device_type.GPU) for _ in range(2)]
    assert len(devices.list_devices()) == 2


def test_an_accelerator_is_chosen_after_a_cpu(machine):
    machine[:] = [platform("Emulator", cl.device_type.ACCELERATOR), machine[0]]
    assert devices.choose_device("auto").name.startswith("Portable")


@pytest.mark.parametrize(
    ("properties", "reason"),
    [
        ({"available": 0}, "not available"),
        ({"compiler_available": 0}, "no compiler"),
        ({"opencl_c_version": "OpenCL C 1.1 Mesa 22.3"}, "need OpenCL C 1.2"),
        ({"profile": "EMBEDDED_PROFILE"}, "64-bit integers"),
    ],
)
def test_an_unusable_device_is_passed_over_or_refused_with_its_reason(machine, properties, reason):
    machine.insert(0, platform("Old", cl.device_type.GPU, **properties))
    assert devices.choose_device("auto").name == "Vendor 0"
    with pytest.raises(BackendUnavailableError, match=f"Old 0 cannot be used: .*{reason}"):
        devices.choose_device("old")


def test_an_embedded_device_with_64_bit_integers_is_usable(machine):
    embedded = {"profile": "EMBEDDED_PROFILE", "extensions": "cles_khr_int64"}
    machine.insert(0, platform("Small", cl.device_type.GPU, **embedded))
    assert devices.choose_device("auto").name == "Small 0"


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        ("auto", "Vendor 0"),
        ("GPU", "Vendor 0"),
        ("1", "Vendor 1"),
        ("cpu", "Port"),
        ("able", "Port"),
    ],
)
def test_the_option_picks_by_kind_number_or_name(machine, wanted, name):
    assert devices.choose_device(wanted).name.startswith(name)


@pytest.mark.parametrize("wanted", ["7", "", " "])
def test_an_option_that_matches_nothing_lists_the_devices(machine, wanted):
    with pytest.raises(BackendUnavailableError, match=rf'matches "{wanted}".*1: Vendor 1 \(gpu\)'):
        devices.choose_device(wanted)


def test_with_no_device_the_error_says_how_to_get_one(machine):
    machine.clear()
    with pytest.raises(BackendUnavailableError, match=r"pyopencl\[pocl\]"):
        devices.choose_device("auto")


def test_pocl_is_unavailable_without_a_linker_but_a_gpu_is_not(machine, monkeypatch):
    monkeypatch.setattr(pocl.shutil, "which", lambda name: None)
    assert devices.choose_device("auto").name == "Vendor 0"
    with pytest.raises(BackendUnavailableError, match="binutils"):
        devices.choose_device("cpu")


@pytest.mark.parametrize(("setting", "seen"), [({}, "scratch"), ({"POCL_CACHE_DIR": "own"}, "own")])
def test_pocl_is_given_a_folder_only_while_it_starts(monkeypatch, setting, seen):
    asked = []
    monkeypatch.setattr(pocl, "_folder", lambda: "scratch")
    monkeypatch.setattr(os, "environ", dict(setting))
    monkeypatch.setattr(
        cl, "get_platforms", lambda: asked.append(os.environ.get("POCL_CACHE_DIR")) or []
    )
    devices.list_devices()
    assert asked == [seen]
    assert os.environ == setting | {"POCL_WORK_GROUP_SPECIALIZATION": "0"}
