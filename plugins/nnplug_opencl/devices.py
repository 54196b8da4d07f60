"""Finding a device, and reading what kernels need to know about it."""

import contextlib
import functools
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pyopencl as cl

from nnplug_opencl.target import Target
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

_POCL_THREAD_LIMITS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")

_driver_process: int | None = None
"""The process that started the drivers. Their threads are the process's, and a fork loses them."""


def require_unforked(error: type[Error] = Error) -> None:
    """Raise if the drivers were started before a fork: any wait on them would never end."""
    if _driver_process not in (None, os.getpid()):
        raise error(
            "OpenCL was opened before this process was forked, and drivers do not survive a fork. "
            'Start workers with the "spawn" method, or load models only after the fork.'
        )


@contextlib.contextmanager
def _pinning_pocl_threads() -> Iterator[None]:
    """Have PoCL, if it starts now with a thread for every core, keep each on its own.

    Otherwise Linux often wakes two on one core, and a small model ends before it moves either.
    PoCL counts cores from 0, so processes that use only some would all crowd onto the first.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
    threads = {os.environ.get(name, str(cores)) for name in _POCL_THREAD_LIMITS}
    if cores != os.cpu_count() or threads != {str(cores)} or "POCL_AFFINITY" in os.environ:
        yield
        return
    os.environ["POCL_AFFINITY"] = "1"
    try:
        yield
    finally:
        os.environ.pop("POCL_AFFINITY", None)


@_pinning_pocl_threads()
def list_devices() -> list[cl.Device]:
    """Return every device once, GPUs first."""
    global _driver_process
    require_unforked(BackendUnavailableError)
    _driver_process = os.getpid()
    try:
        # Two loader entries for one driver list its platform twice.
        platforms = {(found.name, found.version): found for found in cl.get_platforms()}
    except cl.Error:
        return []
    devices = []
    for found in platforms.values():
        try:
            devices += found.get_devices()
        except cl.Error:
            continue
    return sorted(devices, key=lambda device: kind_of(device) != "gpu")


def choose_device(wanted: str) -> cl.Device:
    """Return the first usable device that the option `device` describes."""
    devices = list_devices()
    if not devices:
        raise BackendUnavailableError(
            "there is no OpenCL device. Install your GPU's OpenCL driver, or get a CPU device "
            "with: pip install 'pyopencl[pocl]'"
        )
    matches = [device for index, device in enumerate(devices) if _matches(wanted, index, device)]
    if not matches:
        listed = "; ".join(f"{i}: {d.name.strip()} ({kind_of(d)})" for i, d in enumerate(devices))
        raise BackendUnavailableError(
            f'no OpenCL device matches "{wanted}". Set the option device to gpu, cpu, or the '
            f"number or part of the name of one of these. {listed}"
        )
    for device in matches:
        # PoCL links each kernel with the system's linker, and ends the process if there is none.
        if not is_pocl_cpu(device) or shutil.which("ld"):
            return device
    raise BackendUnavailableError(
        "PoCL needs the linker ld, which is not on the PATH. Install binutils, for example with: "
        "apt install binutils"
    )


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


def is_pocl_cpu(device: cl.Device) -> bool:
    """Whether this is the host's processor, driven by PoCL."""
    return device.platform.name == "Portable Computing Language" and kind_of(device) == "cpu"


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
    is_native = special and is_cpu and shares_memory and is_pocl_cpu(device)
    capability = None
    if special and "cl_nv_device_attribute_query" in device.extensions:
        capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
    return Target(
        family="cpu" if is_cpu else "gpu",
        compute_units=device.max_compute_units,
        max_work_group_size=device.max_work_group_size,
        local_memory_bytes=device.local_mem_size,
        x86_features=_x86_features() if is_native else frozenset(),
        compute_capability=capability,
        tf32=tf32,
    )


def _matches(wanted: str, index: int, device: cl.Device) -> bool:
    wanted = wanted.strip().lower()
    if wanted.isdecimal():
        return int(wanted) == index
    if wanted in ("auto", "cpu", "gpu"):
        return wanted in ("auto", kind_of(device))
    return bool(wanted) and wanted in f"{device.name} {device.platform.name}".lower()


def _x86_features() -> frozenset[str]:
    cpuinfo = Path("/proc/cpuinfo")
    if platform.machine() != "x86_64" or not cpuinfo.exists():
        return frozenset()
    with cpuinfo.open(encoding="utf-8") as lines:
        flags = next((line.split() for line in lines if line.startswith("flags")), [])
    return frozenset(name for flag, name in _X86_FEATURES.items() if flag in flags)
