"""Choosing a device, and saying why there is none."""

import os
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest

from nnplug_opencl import devices
from nnplug_spec import BackendUnavailableError


def platform(name, *kinds):
    found = SimpleNamespace(name=name, version="OpenCL 3.0")
    listed = [
        SimpleNamespace(name=f"{name} {i}", type=kind, platform=found)
        for i, kind in enumerate(kinds)
    ]
    found.get_devices = lambda: listed
    return found


@pytest.fixture
def machine(monkeypatch):
    """PoCL, and then a vendor with two GPUs whose platform is listed twice."""
    gpus = [cl.device_type.GPU] * 2
    platforms = [
        platform("Portable Computing Language", cl.device_type.CPU),
        platform("Vendor", *gpus),
        platform("Vendor", *gpus),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    monkeypatch.setattr(devices.shutil, "which", lambda name: f"/bin/{name}")
    return platforms


def test_gpus_come_first_and_a_repeated_platform_counts_once(machine):
    names = [device.name for device in devices.list_devices()]
    assert names == ["Vendor 0", "Vendor 1", "Portable Computing Language 0"]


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
    monkeypatch.setattr(devices.shutil, "which", lambda name: None)
    assert devices.choose_device("auto").name == "Vendor 0"
    with pytest.raises(BackendUnavailableError, match="binutils"):
        devices.choose_device("cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="threads are pinned on Linux only")
@pytest.mark.parametrize(
    ("setting", "seen"),
    [({}, "1"), ({"POCL_AFFINITY": "0"}, "0"), ({"POCL_MAX_PTHREAD_COUNT": "1"}, None)],
)
def test_pocl_is_asked_to_pin_only_if_it_has_every_core_and_no_other_wish(
    monkeypatch, setting, seen
):
    asked = []
    monkeypatch.setattr(os, "environ", dict(setting))
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1, 2, 3})
    monkeypatch.setattr(
        cl, "get_platforms", lambda: asked.append(os.environ.get("POCL_AFFINITY")) or []
    )
    devices.list_devices()
    assert (asked, os.environ) == ([seen], setting)
