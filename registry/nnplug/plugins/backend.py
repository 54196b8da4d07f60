"""A created backend, and the guard that stands around each call into it."""

from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, TypeGuard, TypeVar

from attrs import frozen

from nnplug.errors import BackendError
from nnplug.plugins.deprecations import warn_of_deprecated
from nnplug.plugins.discovery import PluginSource
from nnplug.plugins.hooks import code_identity
from nnplug.services.cache import CompileCache
from nnplug.services.onnx_export import OnnxExporter
from nnplug_spec import (
    API_VERSION,
    Accepted,
    BackendCapabilities,
    BackendDeclaration,
    BackendSetup,
    BackendUnavailableError,
    Declined,
    Error,
    Fusion,
    IBackendContext,
    IBackendInternal,
    ICompileCache,
    ILayerSupport,
    Node,
)

_T = TypeVar("_T")

PLUGIN_FAULTS = (Exception, SystemExit)
"""What a plugin may raise without ending the process. Ctrl-C is not among them."""


def is_fault(error: BaseException | None) -> TypeGuard[BaseException]:
    """Whether this is a plugin's fault that has no name on it yet. A Rust panic is one too."""
    is_plugins = isinstance(error, PLUGIN_FAULTS) or type(error).__name__ == "PanicException"
    return is_plugins and not isinstance(error, BackendError)


def describe(error: BaseException) -> str:
    """Put an exception in words. Our own errors need no class name."""
    if isinstance(error, SystemExit):
        return f"it called exit({error.code!r})"
    return (
        str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}".strip(": ")
    )


def expect(value: object, kind: type[_T]) -> _T:
    """Return what a plugin returned, if it is of the type that the contract asks for."""
    if not isinstance(value, kind):
        raise Error(f"it gave {value!r:.80}, not an instance of {kind.__name__}")
    return value


@frozen
class Guard:
    """A `with` block that turns whatever a plugin raises into an error that names it."""

    backend: str
    provider: str | None
    call: str
    node: Node | None = None

    def blame(self, error: BaseException) -> BackendError:
        """Return the error to raise for this one."""
        layer = str(self.node) if self.node else None
        return BackendError(describe(error), self.backend, self.provider, self.call, layer)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if is_fault(error):
            raise self.blame(error) from error


class _NoCache(ICompileCache):
    def get_or_build(self, key: object, build: Callable[[], bytes]) -> bytes:
        return build()


class Backend:
    """An `IBackendInternal`, with its answers that never change read once and checked."""

    def __init__(
        self,
        declaration: BackendDeclaration,
        source: PluginSource | None,
        options: Mapping[str, Any],
        cache: CompileCache,
    ) -> None:
        self.id = declaration.id
        self.declaration = declaration
        self.source = source
        self.provider = source.provider if source else None
        self.options = options
        self._refuse_novelty: Callable[[Node], Declined | None] | None = None
        if declaration.api_version < API_VERSION:
            from nnplug.plugins.version_gate import (
                novelties_since,  # Only older plugins pay for it.
            )

            self._refuse_novelty = novelties_since(declaration.api_version).refusal
        setup = BackendSetup(
            declaration=declaration,
            options=options,
            # Nothing tells one version of a plugin registered in the process from the next.
            cache=cache.scoped(self.id, lambda: self._cache_identity(source))
            if source
            else _NoCache(),
            onnx=OnnxExporter(),
        )
        try:
            self.instance = expect(declaration.create(setup), IBackendInternal)
        except BackendUnavailableError:
            raise
        except PLUGIN_FAULTS as error:
            raise self.guard("create").blame(error) from error
        try:
            self._interview()
        except BaseException:
            self.close()
            raise

    def _interview(self) -> None:
        backend = self.instance
        with self.guard("create"):
            if not hasattr(backend, "setup"):
                raise Error("its constructor must call super().__init__(setup)")
            if (backend.id, backend.api_version) != (self.id, self.declaration.api_version):
                raise Error(f"it calls itself {backend.id} {backend.api_version}, against its word")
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

    def guard(self, call: str, node: Node | None = None) -> Guard:
        """Return the guard for a call into this backend."""
        return Guard(self.id, self.provider, call, node)

    def judge(self, node: Node, support: ILayerSupport | None = None) -> Accepted | Declined:
        """Ask the backend's layer support, or one rule of its own, about a node."""
        if self._refuse_novelty and (refusal := self._refuse_novelty(node)) is not None:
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
        """Close the backend's device."""
        with self.guard("close"):
            self.instance.close()

    def _cache_identity(self, source: PluginSource) -> str:
        if not hasattr(self, "device"):
            raise Error("the compile cache is not open until the backend's constructor returns")
        return repr((code_identity(source), sorted(self.options.items()), self.device))

    def __repr__(self) -> str:
        return f"<backend {self.id}>"
