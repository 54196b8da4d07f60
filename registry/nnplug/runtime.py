"""`Runtime` and `load`, where loading a model starts: discover plugins, read the file, and plan."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsIndex, Unpack, cast

from attrs import evolve

from nnplug.arguments import (
    Folders,
    LoadArguments,
    Options,
    PlacementPolicy,
    Request,
    backend_ids,
    listed_plugins,
    require_kind,
    require_load_arguments,
    require_names,
)
from nnplug.bundles.bundle import Bundle, open_bundle
from nnplug.bundles.fit import Fit
from nnplug.bundles.overlays import Supply
from nnplug.execution.activity import Activity
from nnplug.execution.loaded import LoadedModel
from nnplug.execution.stopwatch import Stopwatch
from nnplug.graphs.model import Model
from nnplug.graphs.signature import known_shapes
from nnplug.isolation.entries import Isolate, IsolatedEntries
from nnplug.limits import Limits
from nnplug.network import Network
from nnplug.planning.preferences import BackendChoice
from nnplug.planning.settings import Neighbours, Optimizations
from nnplug.plugins.discovery import discover, with_plugin_path
from nnplug.plugins.registry import BackendInfo, BackendRegistry
from nnplug.readers import ModelSource, read_model
from nnplug.services.cache import CompileCache
from nnplug_spec import Error

DEFAULT_REFERENCE = "CpuRef"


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
        isolate: Backends to isolate in every network, as for `load`.
        timeout: As for `load`, for those backends.
    """

    _closes_with_network: ClassVar[bool] = False
    """True for the runtime that `nnplug.load` makes, which no caller holds."""

    def __init__(
        self,
        *,
        plugins: Iterable[object] = (),
        plugin_folders: Folders = (),
        reference: str = DEFAULT_REFERENCE,
        cache_folder: str | os.PathLike[str] | None = None,
        isolate: Isolate | None = None,
        timeout: float | None = None,
    ) -> None:
        plugins, plugin_folders = listed_plugins(plugins, plugin_folders)
        cache = CompileCache(None if cache_folder is None else Path(cache_folder))
        folders = with_plugin_path(plugin_folders)
        self._registry = BackendRegistry(discover(folders), cache, reference)
        self._isolation = IsolatedEntries(self._registry, folders, cache.folder)
        self._activity = Activity()
        self._stopwatch = Stopwatch(cache)
        self._neighbours = Neighbours()
        self._models: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
        self._finalizer = weakref.finalize(
            self, _close, self._models, self._registry, self._isolation
        )
        for plugin in plugins:
            self.register(plugin)
        self._registry.isolated = self._isolation.entries(isolate, timeout)

    def register(self, plugin: object, id: str | None = None) -> list[str]:
        """Add a plugin to this runtime alone, and return the ids of its backends.

        Args:
            plugin: An `ArrayBackend`, a `BackendDeclaration`, or a module or object with the hook.
            id: What an entry point would have called it.
        """
        return self._registry.register(plugin, id)

    def backends(self) -> list[BackendInfo]:
        """Report on every backend. Those that pass the version check are imported and created."""
        self._registry.require_open()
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
        isolate: Isolate | None = None,
        timeout: float | None = None,
        placement: PlacementPolicy | None = None,
        trust: bool = False,
        allow_compile: bool = True,
    ) -> Network:
        """Read a model and place it.

        Args:
            model: A path to a TFLite or ONNX file or to a bundle, such a file's bytes, a `Graph`,
                or a `torch.export.ExportedProgram`. A bundle's settings stand in for arguments
                that are left out.
            backends: Ids, best first. By default `NNPLUG_BACKENDS`, else OpenCL if it has a device.
            shapes: Shapes for inputs with symbolic lengths, to plan at load. Runs may bring others.
                A `*` in a name stands for any text.
            pins: The backend that a layer's name or a layer type must go to.
            strict: Fail where the reference backend would be the last resort.
            options: For each backend's id, values of its options.
            signature: Which of a TFLite model's signatures to load.
            optimizations: Switches for narrowing down a fault.
            limits: Bounds on what the model may ask for.
            lazy: Plan only when asked for the plan, and make workloads only at the first run.
            max_plans: How many plans to keep, one for each set of input shapes or capacities.
                The least recently used goes first.
            max_contexts: How many runs of one plan may be in progress. By default, one a core.
            progress: Called with the steps done and their total, while workloads are made or
                backends are timed.
            isolate: Ids of backends to run in worker processes. A mapping gives the command that
                starts Python for each, such as `{"Acme": "ssh board python3"}`.
            timeout: The seconds after which a call to one of those counts as hung. By default 60.
            placement: `"measured"` times the backends, and places by the least time. The default
                is `"preference"`.
            trust: Use a bundle's compiled parts, which are native code.
            allow_compile: False makes it an error if a bundle lacks a compiled part.
        """
        self._registry.require_open()
        if max_plans < 1 or (max_contexts is not None and max_contexts < 1):
            raise Error("max_plans and max_contexts must be at least 1.")
        request = Request.of(backends, pins, strict, options, signature, optimizations, placement)
        require_names("shapes", shapes, '{"INPUT": (1, 3, 224, 224)}')
        require_kind("trust", trust, bool)  # The text "false" must not count as trust.
        require_kind("limits", limits, Limits)
        limits, isolated = limits or Limits(), self._isolation.entries(isolate, timeout)
        supply = None
        source = open_bundle(model, limits) or model
        if isinstance(source, Bundle):
            fit, models = Fit(source, request, self._registry, isolated), self._models
            supply = Supply(fit, trust, allow_compile, self._activity, lambda: len(models) == 1)
            request = fit.request
            isolated = {id: entry for id, entry in isolated.items() if id not in fit.missing}
        elif not allow_compile:
            raise Error("compiling can be forbidden only for a bundle. `nnplug compile` makes one.")
        choice = BackendChoice(self._registry, request.options, isolated)
        settings = evolve(
            choice.settings(backend_ids(request.backends), request.pins, request.strict),
            optimizations=request.optimizations,
            limits=limits,
            max_plans=max_plans,
            max_contexts=max_contexts or max(os.cpu_count() or 1, 2),
            progress=progress,
            stopwatch=self._stopwatch if request.placement == "measured" else None,
            neighbours=self._neighbours,
        )
        if isinstance(source, Bundle):
            read = source.read_model(request.signature, limits)
        else:
            read = read_model(source, signature, limits)
        known = known_shapes(read.inputs, shapes or {})
        activity = supply.activity if supply else self._activity
        loaded = LoadedModel(read, known, settings, choice.reference, activity)
        del read  # So that `loaded` can free the file's weights once it needs no further plan.
        self._models.add(loaded)
        if supply:
            loaded.configure(supply.mount(settings, loaded.inputs))
            loaded.on_close = supply.close
        network = Network(loaded, self, self.close if self._closes_with_network else loaded.close)
        if not lazy:
            with _closing_on_error(network):
                loaded.prepare()
        return network

    def close(self) -> None:
        """Close the networks, then the backends."""
        self._activity.when_idle(self._finalizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _OwnRuntime(Runtime):
    """The runtime that `load` makes for one network."""

    _closes_with_network = True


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
    runtime = _OwnRuntime(plugins=plugins, plugin_folders=plugin_folders)
    with _closing_on_error(runtime):
        return runtime.load(model, backends, **arguments)


def load_opened(runtime: Runtime, model: Path | Model | Bundle, **arguments: Any) -> Network:
    """Load what the host may have read already. `Runtime.load` takes that, but promises no one."""
    return runtime.load(cast(ModelSource, model), **arguments)


@contextlib.contextmanager
def _closing_on_error(resource: Network | Runtime) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # An error while closing must not hide the original one.
        with contextlib.suppress(Error):
            resource.close()
        raise


def _close(
    models: Iterable[LoadedModel], registry: BackendRegistry, isolation: IsolatedEntries
) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(isolation.close)
        stack.callback(registry.close)
        for model in list(models):
            stack.callback(model.close)
