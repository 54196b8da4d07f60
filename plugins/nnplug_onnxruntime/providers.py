"""Choosing an execution provider: one that is built in, or a plugin's, from its library."""

import functools
import importlib
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from attrs import frozen

from nnplug_spec import BackendUnavailableError, Error

CPU_PROVIDER: Final = "CPUExecutionProvider"

_SHARED_LIBRARY: Final = re.compile(r"\.(so(\.\d+)*|dll|dylib)$", re.IGNORECASE)
_REGISTERING: Final = threading.Lock()


@frozen
class Provider:
    """An execution provider, with the options that its sessions get."""

    name: str
    options: dict[str, str]
    device: Any = None
    """The `OrtEpDevice` of a plugin provider."""

    def __str__(self) -> str:
        if self.device is None:
            return self.name
        version = self.device.ep_metadata.get("version", "")
        return f"{self.name} {version}".rstrip() + f" on {_hardware(self.device)}"


def choose_provider(engine: Any, options: Mapping[str, Any]) -> Provider:
    """Return the provider that the backend's options name."""
    own_options = _parsed(options["provider_options"])
    if not (library := options["library"]):
        if options["device"]:
            raise Error("the option device is for a plugin provider, so give its library too")
        remedy = "or install a build that has it, such as onnxruntime-gpu"
        names = engine.get_available_providers()
        name = _named(options["provider"], names, "this build of ONNX Runtime", remedy)
        return Provider(name, own_options)
    with _REGISTERING:
        devices = _register(engine, _library_path(library))
    if not devices:
        raise BackendUnavailableError(f"{library} finds no device. Check its driver.")
    name = devices[0].ep_name
    if options["provider"] != CPU_PROVIDER:
        names = list(dict.fromkeys(device.ep_name for device in devices))
        name = _named(options["provider"], names, library, "or leave the option out")
    devices = [device for device in devices if device.ep_name == name]
    return Provider(name, own_options, _device(options["device"], devices))


def _parsed(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(";") if pair.strip()]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise Error(f'the option provider_options takes KEY=VALUE;KEY=VALUE, not "{text}"')
    return {key.strip(): value.strip() for key, _, value in pairs}


def _named(name: str, available: Sequence[str], owner: str, remedy: str) -> str:
    for provider in available:
        if name.lower() in (provider.lower(), provider.replace("ExecutionProvider", "").lower()):
            return provider
    raise BackendUnavailableError(
        f'{owner} has no provider "{name}". Choose one of {", ".join(available)}, {remedy}.'
    )


def _library_path(library: str) -> Path:
    """Find a library by its path, or by the package that ships it."""
    if _SHARED_LIBRARY.search(library):
        return Path(library).expanduser().resolve()
    if not (package := library.replace("-", "_")).isidentifier():
        raise Error(f'the option library takes a package or a shared library, not "{library}"')
    try:
        module = importlib.import_module(package)
    except ImportError as error:
        raise BackendUnavailableError(
            f"cannot import {package} ({error}). Install the provider's package."
        ) from error
    if not hasattr(module, "get_library_path"):
        raise Error(f"{package} has no get_library_path(). Give the path of its library instead")
    return Path(module.get_library_path()).resolve()


@functools.cache
def _register(engine: Any, path: Path) -> list[Any]:
    """Load a library, once for the process as ONNX Runtime demands, and return its devices."""
    try:
        engine.register_execution_provider_library(str(path), str(path))
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise BackendUnavailableError(f"ONNX Runtime cannot load {path}: {error}") from error
    return [d for d in engine.get_ep_devices() if d.ep_metadata.get("library_path") == str(path)]


def _device(wanted: str, devices: Sequence[Any]) -> Any:
    for index, device in enumerate(devices):
        if wanted.upper() in ("", str(index), device.device.type.name):
            return device
    found = ", ".join(f"{index} ({_hardware(device)})" for index, device in enumerate(devices))
    raise BackendUnavailableError(
        f'{devices[0].ep_name} has no device "{wanted}". Choose by number or by type: {found}.'
    )


def _hardware(device: Any) -> str:
    return f"{device.device.vendor} {device.device.type.name}".strip()
