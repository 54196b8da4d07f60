"""A runtime: the backends that one part of a program knows, and the networks loaded on them."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self, SupportsIndex, Unpack

from attrs import evolve

from nnplug.arguments import (
    LoadArguments,
    Options,
    backend_ids,
    require_kind,
    require_load_arguments,
    require_names,
)
from nnplug.errors import PlanningError
from nnplug.execution.plan_cache import PlanCache
from nnplug.limits import Limits
from nnplug.network import Network, close_with, prepare
from nnplug.planning.settings import Optimizations, Settings
from nnplug.plugins.backend import Backend
from nnplug.plugins.discovery import discover, with_plugin_path
from nnplug.plugins.reference import Reference
from nnplug.plugins.registry import BackendInfo, BackendRegistry, Entry, parse_options
from nnplug.readers import ModelSource, read_model
from nnplug.readers.specialize import known_shapes
from nnplug.services.cache import CompileCache
from nnplug_spec import BackendUnavailableError, Error

DEFAULT_BACKEND = "OpenCL"
DEFAULT_REFERENCE = "CpuRef"

Folders = Iterable[str | os.PathLike[str]]


class BackendUnavailableWarning(UserWarning):
    """A backend that was asked for cannot work on this machine, so its layers run elsewhere."""


class Runtime:
    """Holds a registry of backends and their open devices. Runtimes share nothing.

    Args:
        plugins: Plugins to register in this process, as for `register`.
        plugin_folders: Project folders of plugins that are not installed, or folders of such
            projects. Those in `NNPLUG_PLUGIN_PATH` come after.
        reference: The backend that folds constants and is the last resort. It must take host
            memory and single layers, with no scratch and no memory manager.
        cache_folder: Where compiled artefacts go, instead of `NNPLUG_CACHE_DIR` or the user's
            cache folder.
    """

    def __init__(
        self,
        *,
        plugins: Iterable[object] = (),
        plugin_folders: Folders = (),
        reference: str = DEFAULT_REFERENCE,
        cache_folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(plugin_folders, str | os.PathLike):
            plugin_folders = [plugin_folders]
        cache = CompileCache(None if cache_folder is None else Path(cache_folder))
        self._registry = BackendRegistry(discover(with_plugin_path(plugin_folders)), cache)
        self._reference_id = reference
        self._plans: weakref.WeakSet[PlanCache] = weakref.WeakSet()
        self._finalizer = weakref.finalize(self, _close, self._plans, self._registry)
        for plugin in plugins if isinstance(plugins, Iterable) else [plugins]:
            self.register(plugin)

    def register(self, plugin: object, id: str | None = None) -> list[str]:
        """Add a plugin to this runtime alone, and return the ids of its backends.

        Args:
            plugin: An `ArrayBackend`, a `BackendDeclaration`, or a module or object with the hook.
            id: What an entry point would have called it.
        """
        return self._registry.register(plugin, id)

    def backends(self) -> list[BackendInfo]:
        """Report on every backend. Those that pass the version check are imported and created."""
        self._require_open()
        return [self._registry.status(entry) for entry in self._registry.entries]

    def load(
        self,
        model: ModelSource,
        backends: Iterable[str] | str | None = None,
        *,
        shapes: Mapping[str, Iterable[SupportsIndex]] | None = None,
        pins: Mapping[str, str] | None = None,
        strict: bool = False,
        options: Options | None = None,
        signature: str | None = None,
        optimizations: Optimizations | None = None,
        limits: Limits | None = None,
        lazy: bool = False,
        max_plans: int = 16,
        max_contexts: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Network:
        """Read a model and place it.

        Args:
            model: A path to a TFLite or ONNX file, such a file's bytes, or a `Graph`.
            backends: Ids, best first. By default `NNPLUG_BACKENDS`, else OpenCL if it has a device.
            shapes: Shapes for inputs with symbolic lengths, to plan at load. Runs may bring others.
            pins: The backend that a layer's name or a layer type must go to.
            strict: Fail where the reference backend would be the last resort.
            options: For each backend's id, values of its options.
            signature: Which of a TFLite model's signatures to load.
            optimizations: Switches for narrowing down a fault.
            limits: Bounds on what the model may ask for.
            lazy: Plan only when asked for the plan, and bind only at the first run.
            max_plans: How many specialisations to keep.
            max_contexts: How many runs of one plan may be in progress. By default, one a core.
            progress: Called with the steps done and their total, while workloads are made.
        """
        self._require_open()
        if max_plans < 1 or (max_contexts is not None and max_contexts < 1):
            raise Error("max_plans and max_contexts must be at least 1.")
        require_names("shapes", shapes, '{"INPUT": (1, 3, 224, 224)}')
        require_names("pins", pins, '{"LAYER_OR_TYPE": "ID"}', str)
        require_names("options", options, '{"ID": {"KEY": VALUE}}', Mapping)
        require_kind("optimizations", optimizations, Optimizations)
        require_kind("limits", limits, Limits)
        chosen = self._by_entry(options or {})
        reference = Reference(self._backend(self._reference_id, chosen))
        settings = self._settings(backend_ids(backends), pins or {}, strict, chosen, reference)
        settings = evolve(
            settings, optimizations=optimizations or Optimizations(), limits=limits or Limits()
        )
        read = read_model(model, signature, settings.limits)
        plans = PlanCache(
            read,
            settings,
            reference.fold,
            max_plans=max_plans,
            max_contexts=max_contexts or max(os.cpu_count() or 1, 2),
            progress=progress,
        )
        network = Network(read, known_shapes(read.inputs, shapes or {}), plans, owner=self)
        self._plans.add(plans)
        del read
        with _closing_on_error(network):
            if not lazy:
                prepare(network)
        return network

    def close(self) -> None:
        """Close the networks, then the backends."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise Error("the runtime is closed.")

    def _by_entry(self, options: Options) -> dict[Entry, Mapping[str, object]]:
        chosen = {
            self._registry.entry(backend_id): values for backend_id, values in options.items()
        }
        for entry, values in chosen.items():
            # A slip is worth an error even where the backend then gets no layer.
            with contextlib.suppress(BackendUnavailableError):
                parse_options(self._registry.declaration(entry), values)
        return chosen

    def _backend(self, backend_id: str, options: Mapping[Entry, Mapping[str, object]]) -> Backend:
        entry = self._registry.entry(backend_id)
        try:
            return self._registry.backend(entry, options.get(entry))
        except BackendUnavailableError as error:
            raise BackendUnavailableError(f"{entry.id} is unavailable: {error}") from error

    def _settings(
        self,
        backends: list[str] | None,
        pins: Mapping[str, str],
        strict: bool,
        options: Mapping[Entry, Mapping[str, object]],
        reference: Reference,
    ) -> Settings:
        preferred, unavailable = [], {}
        for backend_id in [DEFAULT_BACKEND] if backends is None else backends:
            try:
                preferred.append(self._backend(backend_id, options))
            except BackendUnavailableError as error:
                if backends is not None:
                    if strict:
                        raise
                    warnings.warn(str(error), BackendUnavailableWarning, stacklevel=3)
                unavailable[self._registry.entry(backend_id).id] = f"unavailable: {error.__cause__}"
        if backends is None and not preferred:
            preferred.append(reference.backend)
        if strict and not preferred and not pins:
            raise PlanningError("strict mode needs at least one backend. Name one.")
        return Settings(
            preferred=tuple(dict.fromkeys(preferred)),
            last_resort=None if strict else reference.backend,
            pins={key: self._backend(backend_id, options) for key, backend_id in pins.items()},
            unavailable=unavailable,
        )


def load(
    model: ModelSource,
    backends: Iterable[str] | str | None = None,
    *,
    plugins: Iterable[object] = (),
    plugin_folders: Folders = (),
    **arguments: Unpack[LoadArguments],
) -> Network:
    """Load a model in a runtime of its own, which closes with the network.

    `plugins` and `plugin_folders` are as for `Runtime`. The other arguments, such as `shapes`,
    `pins`, `strict` and `options`, are those of `Runtime.load`.
    """
    require_load_arguments(arguments)
    runtime = Runtime(plugins=plugins, plugin_folders=plugin_folders)
    with _closing_on_error(runtime):
        network = runtime.load(model, backends, **arguments)
    close_with(network, runtime.close)
    return network


def registry_of(runtime: Runtime) -> BackendRegistry:
    """The runtime's entries and backends, for the host's own tools."""
    return runtime._registry


def reference_of(runtime: Runtime) -> Reference:
    """The runtime's reference backend, ready to compute single layers."""
    runtime._require_open()
    return Reference(runtime._backend(runtime._reference_id, {}))


@contextlib.contextmanager
def _closing_on_error(resource: Network | Runtime) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # What went wrong first is what the caller needs to see.
        with contextlib.suppress(Error):
            resource.close()
        raise


def _close(plans: Iterable[PlanCache], registry: BackendRegistry) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(registry.close)
        for cache in list(plans):
            stack.callback(cache.close)
