"""Finding a device, and reading what kernels need to know about it."""

import contextlib
import functools
import os
import platform
import re
from pathlib import Path

import pyopencl as cl

from nnplug_opencl import pocl
from nnplug_opencl.target import USUAL_CACHE_BYTES, Target
from nnplug_spec import BackendUnavailableError, Error

_X86_FEATURES = {
    "avx2": "avx2",
    "fma": "fma",
    "avx512f": "avx512f",
    "avx512bw": "avx512bw",
    "avx512dq": "avx512dq",
    "avx512vl": "avx512vl",
    "avx512_vnni": "avx512vnni",
}
"""Linux's names for the extensions that kernels use, and LLVM's."""

_driver_process: int | None = None
"""The process that started the drivers. Their threads are the process's, and a fork loses them."""


def is_forked() -> bool:
    """Whether the drivers were started in a process of which this one is a fork."""
    return _driver_process not in (None, os.getpid())


def require_unforked(error: type[Error] = Error) -> None:
    """Raise if the drivers were started before a fork: any wait on them would never end."""
    if is_forked():
        raise error(
            "OpenCL was opened before this process was forked, and drivers do not survive a fork. "
            'Start workers with the "spawn" method, or load models only after the fork.'
        )


def list_devices() -> list[cl.Device]:
    """Return every device once: GPUs, then CPUs, then accelerators, which are often emulated."""
    global _driver_process
    require_unforked(BackendUnavailableError)
    _driver_process = os.getpid()
    # Two loader entries for one driver list the same devices twice.
    devices: dict[int, cl.Device] = {}
    with pocl.startup_settings(), contextlib.suppress(cl.Error):
        for found in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices |= {device.int_ptr: device for device in found.get_devices()}
    return sorted(devices.values(), key=_rank)


def choose_device(wanted: str) -> cl.Device:
    """Return the first usable device that the option `device` describes."""
    devices = list_devices()
    if not devices:
        # PoCL lists no device if it cannot make its folder.
        raise BackendUnavailableError(
            pocl.folder_problem()
            or "there is no OpenCL device. Install your GPU's OpenCL driver, or get a CPU "
            "device with: pip install 'pyopencl[pocl]'"
        )
    matches = [device for index, device in enumerate(devices) if _matches(wanted, index, device)]
    if not matches:
        listed = "; ".join(f"{i}: {d.name.strip()} ({kind_of(d)})" for i, d in enumerate(devices))
        raise BackendUnavailableError(
            f'no OpenCL device matches "{wanted}". Set the option device to gpu, cpu, or the '
            f"number or part of the name of one of these. {listed}"
        )
    problems = []
    for device in matches:
        if (problem := _problem(device)) is None:
            return device
        problems.append(f"{device.name.strip()} cannot be used: {problem}")
    raise BackendUnavailableError("; ".join(problems))


@functools.cache
def open_context(device: cl.Device) -> cl.Context:
    """Return the process's one context on a device. Drivers take long to start each new one."""
    try:
        return cl.Context([device])
    except cl.Error as error:
        raise BackendUnavailableError(
            f"{device.name.strip()} cannot be opened: {error}. Check its driver, or choose another "
            "with the option device."
        ) from error


def kind_of(device: cl.Device) -> str:
    """Return "cpu" or "gpu". Accelerators count as GPUs."""
    return "cpu" if device.type & cl.device_type.CPU else "gpu"


def shares_host_memory(device: cl.Device) -> bool:
    """Whether the device can work on the host's memory where it lies."""
    try:
        return bool(device.host_unified_memory)
    except cl.Error:
        return False  # OpenCL 2.0 deprecated the question.


def describe(device: cl.Device, kernels: str, *, tf32: bool, shares_memory: bool) -> Target:
    """Return what to generate for, given the backend's options."""
    is_cpu = (kernels if kernels in ("cpu", "gpu") else kind_of(device)) == "cpu"
    special = kernels != "portable"
    is_native = special and is_cpu and shares_memory and pocl.is_pocl_cpu(device)
    features = _x86_features() if is_native else frozenset()
    capability = None
    if special and "cl_nv_device_attribute_query" in device.extensions:
        capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
    return Target(
        family="cpu" if is_cpu else "gpu",
        compute_units=device.max_compute_units,
        max_work_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_memory_bytes=device.local_mem_size,
        max_buffer_bytes=None if features else device.max_mem_alloc_size,
        cache_bytes=_second_level_cache_bytes() if features else USUAL_CACHE_BYTES,
        x86_features=features,
        compute_capability=capability,
        is_portable=not special,
        tf32=tf32,
    )


def _rank(device: cl.Device) -> int:
    if kind_of(device) == "cpu":
        return 1
    return 0 if device.type & cl.device_type.GPU else 2


def _problem(device: cl.Device) -> str | None:
    """Say why the kernels cannot run on a device, if they cannot."""
    if not device.available:
        return "its driver reports that it is not available"
    if not device.compiler_available:
        return "its driver has no compiler"
    language = device.opencl_c_version.strip()
    if tuple(map(int, re.findall(r"\d+", language)[:2])) < (1, 2):
        return f"its driver offers {language}, and the kernels need OpenCL C 1.2"
    if device.profile == "EMBEDDED_PROFILE" and "cles_khr_int64" not in device.extensions:
        return "it has no 64-bit integers, which the kernels need"
    if pocl.is_pocl_cpu(device):
        return pocl.missing_linker() or pocl.folder_problem()
    return None


def _matches(wanted: str, index: int, device: cl.Device) -> bool:
    wanted = wanted.strip().lower()
    if wanted.isdecimal():
        return int(wanted) == index
    if wanted in ("auto", "cpu", "gpu"):
        return wanted in ("auto", kind_of(device))
    return bool(wanted) and wanted in f"{device.name} {device.platform.name}".lower()


def _second_level_cache_bytes() -> int:
    """OpenCL reports only the last level, which the cores share."""
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text(encoding="utf-8")
    except OSError:
        return USUAL_CACHE_BYTES
    return int(size.strip().removesuffix("K")) << 10


def _x86_features() -> frozenset[str]:
    cpuinfo = Path("/proc/cpuinfo")
    if platform.machine() != "x86_64" or not cpuinfo.exists():
        return frozenset()
    with cpuinfo.open(encoding="utf-8") as lines:
        flags = next((line.split() for line in lines if line.startswith("flags")), [])
    return frozenset(name for flag, name in _X86_FEATURES.items() if flag in flags)
