"""The worker's side of an isolated backend: the real host, running one plugin's partitions."""

import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

import attrs
from attrs import evolve, frozen

from nnplug.errors import PlanningError
from nnplug.execution.buffers import Buffer, ImportedBuffer
from nnplug.execution.plan_cache import PlanCache
from nnplug.execution.pool import ContextPool
from nnplug.isolation import segments, serving
from nnplug.limits import Limits
from nnplug.pipeline import make_plan
from nnplug.planning.placement import GIVEN_BACK
from nnplug.planning.settings import Settings
from nnplug.plugins.discovery import discover, with_plugin_path
from nnplug.plugins.importing import Code, describe_code
from nnplug.plugins.registry import BackendRegistry
from nnplug.services.cache import CompileCache, IOverlay
from nnplug_spec import (
    Accepted,
    Array,
    BackendCapabilities,
    BackendDeclaration,
    BackendVersion,
    Declined,
    Graph,
    Maybe,
    Option,
    Tensor,
)

# The host has applied the caller's limits to the whole model.
_NO_LIMITS: Final = Limits(**dict.fromkeys(attrs.fields_dict(Limits), sys.maxsize))


@frozen
class Declared:
    """What a plugin declares, as far as it is plain data."""

    id: str
    api_version: BackendVersion
    provider: str
    description: str
    options: Sequence[Option]


@frozen
class Opened:
    """What a backend says once it has its device."""

    device: str
    capabilities: BackendCapabilities
    fusions: Mapping[str, Sequence[tuple[str, bool]]]
    """For each step of each fusion, its layer's type and whether it is optional."""


@frozen
class Layers:
    """A graph whose constants have become its last inputs, since their values are sent apart."""

    graph: Graph
    constants: Sequence[tuple[str, str]]
    """The name of each, and the digest of its value."""


class _HostOverlay(IOverlay):
    """Passes each lookup to the host, which may have a bundle open or be compiling one."""

    def find(self, key: str) -> bytes | None:
        payload: bytes | None
        payload, is_recording = serving.ask(key) or (None, False)
        self.keep = serving.ask if is_recording else None
        return payload


class PluginService:
    """Plans, binds and runs each *part* that the host's proxy has numbered."""

    MESSAGE_TYPES: Final = (
        *(Declared, Opened, Layers, Code),
        *(Accepted, Declined, BackendCapabilities, BackendVersion, Option),
    )

    def __init__(
        self,
        backend_id: str,
        folders: Sequence[str],
        reference: str,
        cache_folder: str | None,
        declaration: BackendDeclaration | None,
    ) -> None:
        # Another machine lacks the host's folders, and has its plugins installed.
        sources = discover(with_plugin_path(f for f in folders if Path(f).is_dir()))
        cache = CompileCache(Path(cache_folder) if cache_folder else None)
        self._registry = BackendRegistry(sources, cache, reference)
        if declaration:
            self._registry.register(declaration)
        self._entry = self._registry.entry(backend_id)
        self._plans = PlanCache(sys.maxsize)
        self._pools: dict[int, ContextPool] = {}
        self._shared: dict[int, tuple[list[Buffer], dict[str, Buffer]]] = {}
        self._arrays: dict[str, Array] = {}
        self._tensors: dict[str, dict[object, Tensor]] = {}

    def declare(self) -> Declared:
        """Import the plugin."""
        found, provider = self._registry.declaration(self._entry), self._entry.provider or ""
        return Declared(found.id, found.api_version, provider, found.description, found.options)

    def open(self, options: Mapping[str, object], offline: bool) -> Opened:
        """Create the backend."""
        self._registry.offline = offline
        backend = self._backend = self._registry.backend(self._entry, options)
        if backend.source:
            backend.cache.overlays.append(_HostOverlay())
        self._rules = {
            fusion.name: [step.rule if isinstance(step, Maybe) else step for step in fusion.steps]
            for fusion in backend.fusions
        }
        self._settings = Settings(
            preferred=(backend,),
            last_resort=self._registry.reference().backend,
            limits=_NO_LIMITS,
            progress=lambda *_: serving.heartbeat(),
            announcer=lambda node: serving.note_writer(str(node)),
        )
        fusions = {
            fusion.name: [
                (rule.layer.__name__, isinstance(step, Maybe))
                for step, rule in zip(fusion.steps, self._rules[fusion.name], strict=True)
            ]
            for fusion in backend.fusions
        }
        return Opened(backend.device, backend.capabilities, fusions)

    def describe_code(self, with_digest: bool) -> Code | None:
        """Describe the plugin as it is installed here."""
        return describe_code(self._entry.source, with_digest)

    def store(self, arrays: Mapping[str, Array]) -> None:
        """Keep these constants' values, by digest."""
        self._arrays |= arrays

    def forget(self, parts: Sequence[int], digests: Sequence[str]) -> None:
        """Release some parts and some constants."""
        for digest in digests:
            del self._arrays[digest]
            self._tensors.pop(digest, None)
        for part in parts:
            self._shared.pop(part, None)
            del self._pools[part]
            self._plans.discard(part)

    def judge(self, layers: Layers, step: tuple[str, int] | None) -> Accepted | Declined:
        """Judge one layer, by itself or as a step of a fusion."""
        [node] = self._graph(layers).nodes
        return self._backend.judge(node, step and self._rules[step[0]][step[1]])

    def plan(self, part: int, layers: Layers) -> dict[str, str]:
        """Plan a part. If the backend gives layers back, return their reasons and keep nothing."""
        graph, backend_id = self._graph(layers), self._backend.id
        names = [node.name for node in graph.nodes]
        try:
            plan, backends = make_plan(graph, self._settings)
        except PlanningError as error:
            return dict.fromkeys(names, " ".join(str(error).split()))
        make = functools.partial(ContextPool, plan, backends, self._settings, self._plans.weights)
        self._pools[part] = self._plans.get(part, make, bind=False)
        given_back = {
            layer.name: layer.declined[backend_id].removeprefix(GIVEN_BACK)
            for layer in plan.layers
            if layer.name in names and backend_id in layer.declined
        }
        if given_back:
            self.forget([part], [])
        return given_back

    def bind(self, part: int, address: tuple[str, str] | None) -> bool:
        """Make a part's workloads. Return whether its tensors can lie in the memory offered."""
        pool = self._plans.get(part, lambda: self._pools[part], bind=True)
        graph = pool.blueprint.graph
        infos = [tensor.info for tensor in (*graph.inputs, *graph.outputs.values())]
        if not (arrays := address and segments.attach(*address, infos)):
            return False
        buffers, count = list[Buffer](map(ImportedBuffer, arrays)), len(graph.inputs)
        self._shared[part] = buffers[:count], dict(zip(graph.outputs, buffers[count:], strict=True))
        return True

    def trigger(self, part: int) -> None:
        """Run a part whose tensors lie in shared memory."""
        self._pools[part].run(*self._shared[part])

    def run(self, part: int, inputs: Sequence[Array]) -> list[Array]:
        """Run a part on these inputs, and return its outputs."""
        return list(self._pools[part].run(inputs, {}).values())

    def close(self) -> None:
        """Release every part, then close the backend."""
        self._pools.clear()
        try:
            self._plans.close()
        finally:
            self._registry.close()

    def _graph(self, layers: Layers) -> Graph:
        """Put the constants back. Equal ones are one tensor, so that parts share their handles."""
        graph, constants = layers.graph, {}
        count = len(graph.inputs) - len(layers.constants)
        for stand_in, (name, digest) in zip(graph.inputs[count:], layers.constants, strict=True):
            constant = Tensor(name, stand_in.info, self._arrays[digest])
            alike = self._tensors.setdefault(digest, {})
            constants[stand_in] = alike.setdefault((name, stand_in.info), constant)
        nodes = [evolve(n, inputs=[constants.get(t, t) for t in n.inputs]) for n in graph.nodes]
        return Graph(nodes, graph.inputs[:count], graph.outputs)
