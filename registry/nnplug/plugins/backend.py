"""A created backend, as the host holds it."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from nnplug.plugins.deprecations import warn_of_deprecated
from nnplug.plugins.discovery import PluginSource
from nnplug.plugins.guard import Guard, expect, raise_if_interrupt
from nnplug.plugins.importing import code_identity
from nnplug.plugins.resources import Resources
from nnplug.plugins.version_gate import gate_for
from nnplug.services.cache import CompileCache
from nnplug.services.onnx_export import OnnxExporter
from nnplug_spec import (
    Accepted,
    BackendCapabilities,
    BackendDeclaration,
    BackendSetup,
    BackendUnavailableError,
    Declined,
    Error,
    FactoryId,
    Fusion,
    IBackendContext,
    IBackendInternal,
    ILayerSupport,
    Node,
)


class Backend:
    """Wraps a plugin's `IBackendInternal`, whose fixed properties it reads and checks once."""

    def __init__(
        self,
        declaration: BackendDeclaration,
        source: PluginSource | None,
        options: Mapping[str, Any],
        cache: CompileCache,
        offline: bool = False,
    ) -> None:
        self.id = declaration.id
        self.declaration = declaration
        self.source = source
        self.provider = source.provider if source else None
        self.options = options
        self.resources = Resources(self.guard("release of a resource"))
        self.reserved: dict[FactoryId, list[int]] = {}
        """What plans and contexts have counted against each factory's capacity."""
        self._gate = gate_for(declaration.api_version)
        # A plugin registered in the process has no version for the key, so it is not cached.
        identity = functools.partial(self._cache_identity, source) if source else None
        self.cache = cache.scoped(self.id, identity)
        setup = BackendSetup(
            declaration=declaration,
            options=options,
            cache=self.cache,
            onnx=OnnxExporter(),
            offline=offline,
        )
        try:
            self.instance = expect(declaration.create(setup), IBackendInternal)
        except BackendUnavailableError:
            raise
        except BaseException as error:
            raise_if_interrupt(error)
            raise self.guard("create").blame(error) from error
        try:
            self._read_properties()
        except BaseException:
            self.close()
            raise

    def _read_properties(self) -> None:
        backend = self.instance
        with self.guard("create"):
            if not hasattr(backend, "setup"):
                raise Error("its constructor must call super().__init__(setup)")
            if (backend.id, backend.api_version) != (self.id, self.declaration.api_version):
                raise Error(
                    f"the backend reports {backend.id} {backend.api_version}, but its declaration "
                    f"says {self.id} {self.declaration.api_version}"
                )
        with self.guard("layer_support"):
            self.layer_support = expect(backend.layer_support, ILayerSupport)
            self.rules = tuple(self.layer_support.rules)
        with self.guard("capabilities"):
            self.capabilities = expect(backend.capabilities, BackendCapabilities)
        with self.guard("fusions"):
            self.fusions = tuple(expect(fusion, Fusion) for fusion in backend.fusions)
        warn_of_deprecated(self.id, self.rules, self.fusions)
        with self.guard("handle_factory_preferences"):
            self.preferences = tuple(expect(id, str) for id in backend.handle_factory_preferences)
        with self.guard("device_identity"):
            self.device = expect(backend.device_identity, str)
        with self.guard("create_backend_context"):
            context = backend.create_backend_context()
            self.context = expect(
                IBackendContext() if context is None else context, IBackendContext
            )

    @property
    def identity(self) -> str | None:
        """The plugin's code, its options and its device. None if it has no version to go by."""
        kind = type(self.instance).__qualname__  # An isolated backend is another class.
        return f"{self.id} {kind} {self._cache_identity(self.source)}" if self.source else None

    def guard(self, call: str, node: Node | None = None) -> Guard:
        """Return the guard for a call into this backend."""
        return Guard(self.id, self.provider, call, node)

    def judge(self, node: Node, support: ILayerSupport | None = None) -> Accepted | Declined:
        """Return whether the backend accepts a node, by `support` if given, else by its rules."""
        if (refusal := self._gate.refusal(node)) is not None:
            return refusal
        if not self.capabilities.dynamic_shapes:
            if node.is_dynamic:
                return Declined("its shapes depend on data, and dynamic_shapes is not declared")
            if any(0 in tensor.shape for tensor in node.inputs + node.outputs):
                return Declined("it has an empty tensor, and dynamic_shapes is not declared")
        with self.guard("is_layer_supported", node):
            verdict = (support or self.layer_support).is_layer_supported(node)
            if not isinstance(verdict, Accepted | Declined):
                raise Error(f"it gave {verdict!r:.80}, not Accepted() or Declined(reason)")
        return verdict

    def close(self) -> None:
        """Release whatever resources are left, then close the backend's device."""
        try:
            self.resources.close()
        finally:
            with self.guard("close"):
                self.instance.close()

    def _cache_identity(self, source: PluginSource) -> str:
        if not hasattr(self, "device"):
            raise Error("the compile cache is not open until the backend's constructor returns")
        return repr((code_identity(source), sorted(self.options.items()), self.device))

    def __repr__(self) -> str:
        return f"<backend {self.id}>"


def release_resources(owner: object, backends: Iterable[Backend]) -> None:
    """Release what only this owner holds on any of these backends."""
    with contextlib.ExitStack() as stack:
        for backend in backends:
            stack.callback(backend.resources.release, owner)
