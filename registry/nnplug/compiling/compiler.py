"""`compile`: run a model once on each plan that is asked for, and bundle what backends compile."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
from attrs import evolve, frozen

from nnplug.arguments import (
    Folders,
    Options,
    PlacementPolicy,
    Request,
    backend_ids,
    listed_plugins,
    require_kind,
)
from nnplug.bundles.bundle import (
    SUFFIX,
    TEXT,
    TIMINGS,
    ModelFiles,
    compiled_folder,
    open_bundle,
    write_bundle,
)
from nnplug.bundles.fit import Fit, Verdict, describe
from nnplug.bundles.manifest import Build, SavedSettings
from nnplug.bundles.overlays import Recorder
from nnplug.bundles.text import read_text_files
from nnplug.compiling.samples import Capacities, Samples, Shapes
from nnplug.errors import BackendError, BundleWarning, ModelError
from nnplug.graphs.decoder import Decoder
from nnplug.graphs.model import Model
from nnplug.isolation.entries import Isolate, commands_of
from nnplug.limits import Limits
from nnplug.network import Network
from nnplug.planning.settings import Optimizations
from nnplug.readers import read_model
from nnplug.runtime import Runtime, load_opened
from nnplug_spec import BackendUnavailableError, Error, Graph


def compile(
    model: str | os.PathLike[str] | bytes | Graph,
    backends: Iterable[str] | str | None = None,
    *,
    output: str | os.PathLike[str],
    shapes: Shapes | Sequence[Shapes] | None = None,
    capacities: Capacities | None = None,
    inputs: Mapping[str, Any] | None = None,
    pins: Mapping[str, str] | None = None,
    strict: bool = False,
    options: Options | None = None,
    signature: str | None = None,
    optimizations: Optimizations | None = None,
    limits: Limits | None = None,
    placement: PlacementPolicy | None = None,
    isolate: Isolate | None = None,
    timeout: float | None = None,
    plugins: Iterable[object] = (),
    plugin_folders: Folders = (),
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Write a bundle: one file with the model, these settings, and what the backends compile.

    `load` takes it in place of the model. The arguments that are not listed here are `load`'s.

    Args:
        model: A path, a file's bytes or a `Graph`. A bundle is compiled again, with its settings.
        output: The file to write, whose name ends in `.nnplug`. Its path is returned.
        shapes: The inputs' shapes to compile exactly, or a list of such sets.
        capacities: For a length that varies, by the model's name for it: the capacity, or
            capacities, to pad it to. A `*` in a name stands for any text.
        inputs: Values for the inputs that decide the model's structure. Others are made up.
        progress: Called with the plans compiled and their total.
    """
    require_kind("limits", limits, Limits)
    limits, path = limits or Limits(), _output_path(output)
    request = Request.of(backends, pins, strict, options, signature, optimizations, placement)
    plugins, plugin_folders = listed_plugins(plugins, plugin_folders)
    isolate = {id: command or None for id, command in commands_of(isolate).items()}

    def new_runtime() -> Runtime:
        # A backend that has compiled something already might not ask the cache for it again.
        runtime = Runtime(
            plugins=plugins, plugin_folders=plugin_folders, isolate=isolate, timeout=timeout
        )
        runtime._registry.offline = True
        return runtime

    if bundle := open_bundle(model, limits):
        with new_runtime() as runtime:
            fit = Fit(bundle, request, runtime._registry, {})
        _require_nothing_lost(fit)
        request, saved = fit.request, bundle.manifest.settings
        if shapes is None and capacities is None:
            shapes, capacities = saved.shapes, saved.capacities_asked or saved.capacities
        files = bundle.model_files
        read = files.read(request.signature, limits)
        text = {name: data.tobytes() for name, data in bundle.folder(TEXT).items()}
    elif isinstance(model, str | os.PathLike | bytes | bytearray | memoryview | Graph):
        read = read_model(model, request.signature, limits)
        files, text = ModelFiles.of(model, read), {}
        if isinstance(model, str | os.PathLike) and Decoder.of(read.inputs):
            text = read_text_files(Path(model))
    else:
        raise ModelError(
            f"a bundle holds a path's model, bytes or a Graph, not {type(model).__name__}. "
            "Save the model as ONNX first."
        )

    job = _Job(read, request, limits, shapes, capacities, inputs or {}, progress)
    timings = Recorder()
    if request.placement == "measured":
        with new_runtime() as runtime:  # Its trials compile parts that the bundle does not need.
            job.record(runtime, timings)
    with new_runtime() as runtime:
        settings, builds, parts = job.record(runtime, timings)
    parts |= {f"{TIMINGS}/{key}": data for key, data in timings.parts.items()}
    parts |= {f"{TEXT}/{name}": data for name, data in text.items()}
    write_bundle(path, files, settings, builds, parts)
    return path


@frozen
class _Job:
    model: Model
    request: Request
    limits: Limits
    shapes: Shapes | Sequence[Shapes] | None
    capacities: Capacities | None
    inputs: Mapping[str, Any]
    progress: Callable[[int, int], None] | None

    def record(
        self, runtime: Runtime, timings: Recorder
    ) -> tuple[SavedSettings, list[Build], dict[str, bytes]]:
        """Run each sample. Return the settings, the backends, and their parts by member."""
        network = self._load(runtime)
        samples = Samples(network, self.shapes, self.capacities, self.inputs)
        loaded, settings = network._loaded, network._loaded.settings
        loaded.configure(
            evolve(
                settings,
                exact_shapes=[list(shapes.values()) for shapes in samples.shapes],
                capacities=samples.capacities,
                stopwatch=settings.stopwatch and timings.over(settings.stopwatch),
            )
        )
        recorders = {backend: Recorder() for backend in settings.backends}
        for backend, recorder in recorders.items():
            backend.cache.overlays.append(recorder)
        runs = samples.runs()
        progress = self.progress or (lambda done, total: None)
        for done, run in enumerate(runs):
            progress(done, len(runs))
            with _unless_device_is_absent(is_measured=settings.stopwatch is not None):
                run()
        progress(len(runs), len(runs))
        samples.require_representative()

        builds, parts = [], dict[str, bytes]()
        for backend in loaded.settings.backends:
            builds.append(build := describe(backend, with_digest=True))
            folder, recorded = compiled_folder(backend.id), recorders[backend].parts
            if build.code:
                parts |= {f"{folder}/{key}": data for key, data in recorded.items()}
            elif recorded:
                message = (
                    f"the bundle holds no part of {backend.id}, since a plugin that is registered "
                    "in the process has no version. Install it, or give its folder."
                )
                warnings.warn(message, BundleWarning, stacklevel=3)
        switches = attrs.asdict(settings.optimizations)
        saved = SavedSettings(
            backends=[backend.id for backend in loaded.settings.preferred],
            pins={layer: backend.id for layer, backend in settings.pins.items()},
            strict=self.request.strict,
            signature=self.request.signature,
            disabled=[name for name, is_on in switches.items() if not is_on],
            measured=settings.stopwatch is not None,
            shapes=[{n: list(shape) for n, shape in each.items()} for each in samples.shapes],
            capacities=samples.capacities,
            capacities_asked=samples.asked,
        )
        return saved, builds, parts

    def _load(self, runtime: Runtime) -> Network:
        arguments = attrs.asdict(self.request, recurse=False)
        # A backend that was asked for must not be left out with only a warning.
        options = {id.lower(): values for id, values in self.request.options.items()}
        for id in backend_ids(self.request.backends) or ():
            entry = runtime._registry.entry(id)
            runtime._registry.named(entry, {entry: options.get(id.lower(), {})})
        return load_opened(runtime, self.model, limits=self.limits, lazy=True, **arguments)


def _require_nothing_lost(fit: Fit) -> None:
    """The new bundle may replace the old one, so it must not quietly be for less."""
    name = fit.bundle.name
    for each in fit.verdicts():
        if each.verdict is Verdict.MISSING:
            raise BackendUnavailableError(
                f"{name} is for {each.id}, but {each.reason}. Name the backends to compile for."
            )
    for id, options in fit.withheld.items():
        raise Error(f"{name} does not hold the text of {id}'s option {options[0]}. Give it again.")


@contextlib.contextmanager
def _unless_device_is_absent(is_measured: bool) -> Iterator[None]:
    """A backend without its device fails only once its plan is compiled, when that runs."""
    try:
        yield
    except BackendError as error:
        is_absent = isinstance(error.__cause__, BackendUnavailableError)
        if is_measured or not is_absent or error.call == "optimize_subgraph_view":
            raise


def _output_path(output: str | os.PathLike[str]) -> Path:
    """Check it before the work. The suffix stops a slip from overwriting the model."""
    path = Path(output)
    if path.suffix.lower() != SUFFIX:
        raise Error(f"the name of {path} must end in {SUFFIX}.")
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else "its folder does not exist"
        raise Error(f"cannot write {path}: {problem}. Choose another path.")
    return path
