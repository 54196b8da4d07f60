"""Run TFLite and ONNX models on pluggable backends. To write a backend, see `nnplug_spec`."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "API_VERSION",
    "BackendError",
    "BackendInfo",
    "BackendStatus",
    "BackendUnavailableError",
    "BackendUnavailableWarning",
    "BundleWarning",
    "Edge",
    "Error",
    "ImportedBuffer",
    "InputError",
    "Limits",
    "MemoryUse",
    "ModelError",
    "Network",
    "Optimizations",
    "Outputs",
    "Plan",
    "PlannedLayer",
    "PlanningError",
    "PortableNetwork",
    "ReplanningWarning",
    "Runtime",
    "Session",
    "TensorHandleFactoryRegistry",
    "TensorSpec",
    "Transfer",
    "compile",
    "load",
]

if TYPE_CHECKING:
    from nnplug.compiling.compiler import compile
    from nnplug.errors import (
        BackendError,
        BackendUnavailableWarning,
        BundleWarning,
        InputError,
        ModelError,
        PlanningError,
        ReplanningWarning,
    )
    from nnplug.execution.buffers import ImportedBuffer
    from nnplug.execution.context import Outputs
    from nnplug.execution.deferred import Transfer
    from nnplug.graphs.signature import TensorSpec
    from nnplug.limits import Limits
    from nnplug.network import Network
    from nnplug.plan import MemoryUse, Plan
    from nnplug.plan.blueprint import Edge, PlannedLayer
    from nnplug.planning.settings import Optimizations
    from nnplug.plugins.factory_registry import TensorHandleFactoryRegistry
    from nnplug.plugins.registry import BackendInfo, BackendStatus
    from nnplug.portable import PortableNetwork
    from nnplug.runtime import Runtime, load
    from nnplug.session import Session
    from nnplug_spec import API_VERSION, BackendUnavailableError, Error
else:
    # Every pytest run beside nnplug imports this package for its plugin, so names load on use.
    _HOMES = {
        ".compiling.compiler": ("compile",),
        ".errors": (
            "BackendError",
            "BackendUnavailableWarning",
            "BundleWarning",
            "InputError",
            "ModelError",
            "PlanningError",
            "ReplanningWarning",
        ),
        ".execution.buffers": ("ImportedBuffer",),
        ".execution.context": ("Outputs",),
        ".execution.deferred": ("Transfer",),
        ".plugins.factory_registry": ("TensorHandleFactoryRegistry",),
        ".session": ("Session",),
        ".limits": ("Limits",),
        ".network": ("Network",),
        ".plan": ("MemoryUse", "Plan"),
        ".plan.blueprint": ("Edge", "PlannedLayer"),
        ".planning.settings": ("Optimizations",),
        ".portable": ("PortableNetwork",),
        ".graphs.signature": ("TensorSpec",),
        ".plugins.registry": ("BackendInfo", "BackendStatus"),
        ".runtime": ("Runtime", "load"),
        "nnplug_spec": ("API_VERSION", "BackendUnavailableError", "Error"),
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(home, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
