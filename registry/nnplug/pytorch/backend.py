"""The backend of `torch.compile`: each of Dynamo's graphs runs as a network, or says why not."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import numpy as np
import torch
from attrs import frozen

from nnplug.arguments import Folders, listed_plugins, require_kind, require_load_arguments
from nnplug.errors import ModelError, PlanningError
from nnplug.graphs.model import Model
from nnplug.limits import Limits
from nnplug.network import Network
from nnplug.plugins.discovery import with_plugin_path
from nnplug.pytorch.exporting import Arguments, Export, export
from nnplug.pytorch.parameters import Snapshot
from nnplug.pytorch.reporting import FallbackWarning, SlowParametersWarning, record
from nnplug.pytorch.splitting import Split, split
from nnplug.readers.exported import to_array, to_tensor
from nnplug.runtime import Runtime, load_opened
from nnplug_spec import Error

_MOST_EXPORTS: Final = 8
_RELOADS_BEFORE_WARNING: Final = 3

_preparing = threading.RLock()
"""PyTorch's exporters change global state, so one graph is prepared at a time."""
_runtimes: weakref.WeakValueDictionary[object, Runtime] = weakref.WeakValueDictionary()
"""By their plugins. Each closes once its last network is gone."""


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `backend="nnplug"` names. `options` are the arguments of `nnplug.load`."""
    if mode is not None:
        raise Error(f'nnplug has no mode "{mode}". Give the arguments of nnplug.load as options.')
    options = dict(options or {})
    require_load_arguments({name: v for name, v in options.items() if name != "backends"})
    require_kind("limits", options.get("limits"), Limits)
    return _CompiledGraph(module, options).run


def _load_beside_others(
    model: Model, *, plugins: Any = (), plugin_folders: Folders = (), **arguments: Any
) -> Network:
    """Graphs share a runtime, and with it their devices' memory and their workers."""
    plugins, plugin_folders = listed_plugins(plugins, plugin_folders)
    folders = with_plugin_path(plugin_folders)
    key = os.getpid(), *map(id, plugins), *folders
    if (runtime := _runtimes.get(key)) is None:
        runtime = _runtimes[key] = Runtime(plugins=plugins, plugin_folders=folders)
    return load_opened(runtime, model, **arguments)


@frozen(eq=False)
class _Loaded:
    """An export with one module's parameters. Dynamo shares a graph among modules of a class."""

    network: Network
    snapshot: Snapshot
    watchers: list[weakref.ref[torch.Tensor]]
    """They drop this object once one of the parameters is freed."""


class _CompiledGraph:
    """Exports at the first call, since PyTorch cannot export while Dynamo is compiling."""

    def __init__(self, module: torch.fx.GraphModule, options: dict[str, Any]) -> None:
        self._module = module
        self._options = options
        self._exports: list[Export] = []
        self._loaded: dict[tuple[object, ...], _Loaded] = {}
        self._varying: set[int] = set()
        self._loads = 0
        self._has_fallen_back = self._has_warned = False
        self._split: Split | ModelError
        try:
            self._split = split(module)
        except ModelError as error:
            self._split = error  # Dynamo would wrap an error raised now in one of its own.

    def run(self, *arguments: Any) -> Any:
        if self._has_fallen_back:
            return self._module(*arguments)
        try:
            if isinstance(self._split, ModelError):
                raise self._split
            results = self._results(self._split, arguments)
        except (ModelError, PlanningError) as error:
            return self._fall_back(error, arguments)
        return self._split.epilogue(*arguments, *results)

    def _results(self, parts: Split, arguments: Arguments) -> list[torch.Tensor]:
        exported = self._fitting(arguments) or self._export(parts, arguments)
        if exported.conversion is None:
            return []
        parameters = [arguments[at] for at in exported.parameters.values()]
        key = (exported, *map(id, parameters))
        loaded = self._loaded.get(key)
        if loaded is None or not loaded.snapshot.matches(parameters):
            loaded = self._load(key, exported, parameters)
        network = loaded.network
        feed = {
            name: to_array(x) if isinstance(x := arguments[at], torch.Tensor) else np.asarray(x)
            for name, at in exported.inputs.items()
        }
        outputs = network.run(feed)
        record(network)
        results = []
        for spec, device in zip(network.outputs, parts.devices, strict=True):
            tensor = to_tensor(outputs[spec.name])
            results.append(tensor if device is None else tensor.to(device))
        return results

    def _fitting(self, arguments: Arguments) -> Export | None:
        for exported in self._exports:
            if exported.fits(arguments):
                return exported
        return None

    def _export(self, parts: Split, arguments: Arguments) -> Export:
        with _preparing:
            if exported := self._fitting(arguments):  # Another thread has made it meanwhile.
                return exported
            if len(self._exports) == _MOST_EXPORTS:
                raise ModelError(
                    f"{_MOST_EXPORTS} exports have each held for only some of its inputs' lengths."
                )
            self._varying.update(*(each.changed_scalars(arguments) for each in self._exports))
            limits = self._options.get("limits") or Limits()
            exported = export(parts, arguments, self._varying, limits)
            self._exports = [*self._exports, exported]
            return exported

    def _load(
        self, key: tuple[object, ...], exported: Export, parameters: list[torch.Tensor]
    ) -> _Loaded:
        assert exported.conversion is not None
        with _preparing:
            earlier = self._loaded.get(key)
            if earlier and earlier.snapshot.matches(parameters):
                return earlier
            self._loads += 1
            self._loaded.pop(key, None)
            del earlier  # Its network closes now, unless a run or the user still holds it.
            snapshot = Snapshot(parameters)
            constants = dict(zip(exported.parameters, map(to_array, parameters), strict=True))
            network = _load_beside_others(exported.conversion.model(constants), **self._options)
            watchers = [weakref.ref(p, lambda _: self._loaded.pop(key, None)) for p in parameters]
            self._loaded[key] = loaded = _Loaded(network, snapshot, watchers)
            # Each load that is not in use any more was for parameters that changed or were freed.
            if not self._has_warned and self._loads - len(self._loaded) >= _RELOADS_BEFORE_WARNING:
                self._has_warned = True
                message = (
                    f"the parameters of {self._name()} keep changing, and each change loads its "
                    "network again. Pass a tensor that changes as an argument."
                )
                warnings.warn(message, SlowParametersWarning, stacklevel=2)
            return loaded

    def _fall_back(self, error: Error, arguments: Arguments) -> Any:
        if self._options.get("strict"):
            raise type(error)(f"{self._name()} cannot run on nnplug: {error}") from error
        # If PyTorch fails too then the arguments are at fault, and the next call starts afresh.
        outputs = self._module(*arguments)
        self._has_fallen_back = True
        self._exports = []
        self._loaded.clear()
        warnings.warn(f"{self._name()} runs in PyTorch: {error}", FallbackWarning, stacklevel=2)
        return outputs

    def _name(self) -> str:
        """Name the graph by the user's line that its first operation came from."""
        traces = filter(None, (node.stack_trace for node in self._module.graph.nodes))
        place = next(traces, "").strip().partition("\n")[0].removeprefix("File ")
        return f"the graph from {place}" if place else "a graph"
