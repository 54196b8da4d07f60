"""The short form: one decorated function for each layer, on numpy arrays."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from attrs import frozen

from nnplug_spec.backend import BackendCapabilities, BackendSetup, IBackendInternal
from nnplug_spec.declaration import BackendDeclaration, Option
from nnplug_spec.errors import DeclarationError, Error
from nnplug_spec.factories import HOST_FACTORY_ID, ITensorHandleFactoryRegistry
from nnplug_spec.handles import ITensorHandle
from nnplug_spec.hooks import hookimpl
from nnplug_spec.layers.base import Layer
from nnplug_spec.support import Declined, RuleSupport, Supports
from nnplug_spec.tensors import Array, DataType
from nnplug_spec.version import BackendVersion
from nnplug_spec.workloads import IWorkload, IWorkloadFactory, WorkloadInfo

_Function = TypeVar("_Function", bound=Callable[..., Any])


class ArrayBackend:
    """A backend made of functions on host arrays. The host finds it in the plugin's module.

    >>> from nnplug_spec import Activation, ActivationFunction
    >>> backend = ArrayBackend()
    >>> @backend.implements(Activation, function=ActivationFunction.RELU)
    ... def relu(layer, x):
    ...     return np.maximum(x, 0)

    The id and the API version come from the entry point. Give `id` only for a backend that is
    registered in the process. That counts as written for API 1.0, unless it gives `api_version`.
    """

    def __init__(
        self,
        id: str | None = None,
        *,
        api_version: BackendVersion | None = None,
        description: str = "",
        options: Iterable[Option] = (),
        capabilities: BackendCapabilities | None = None,
    ) -> None:
        self._id = id
        self._api_version = api_version
        self._description = description
        self._options = tuple(options)
        self._capabilities = capabilities or BackendCapabilities()
        self._kernels: dict[Supports, _Kernel] = {}

    def implements(self, layer: type[Layer], **rule: Any) -> Callable[[_Function], _Function]:
        """Run the function wherever `Supports(layer, **rule)` holds. The first match wins.

        It must be right for every value of each field that the rule leaves out.

        The function gets the descriptor and a read-only array for each input, and returns an
        array, or a sequence of them for several outputs. It may also take, by keyword only:

        - `info`: the `WorkloadInfo`, for quantizations and for `info.shared`;
        - `setup`: the `BackendSetup`, for the values of the `options` and for the compile cache;
        - `out`: the output array, or a tuple of them, to fill instead of returning anything.
        """

        def register(function: _Function) -> _Function:
            kernel = _Kernel.of(layer, function)
            # A result that is returned is complete before the output is touched.
            defaults: dict[str, Any] = {"in_place": layer.elementwise and not kernel.takes_out}
            self._kernels[Supports(layer, **defaults | rule)] = kernel
            return function

        if not (isinstance(layer, type) and issubclass(layer, Layer)):
            raise DeclarationError(f"implements takes a layer's class, not {layer!r}.")
        return register

    @hookimpl
    def nnplug_backends(
        self, backend_id: str | None, api_version: BackendVersion
    ) -> list[BackendDeclaration]:
        """Declare the backend in the full form."""
        name = self._id or backend_id
        if backend_id not in (None, name):
            raise DeclarationError(
                f"the backend calls itself {name}, but is given as {backend_id}."
            )
        if name is None:
            raise DeclarationError(
                'with no entry point, the backend needs an id: ArrayBackend("X").'
            )
        return [
            BackendDeclaration(
                id=name,
                api_version=self._api_version or api_version,
                layer_support=list(self._kernels),
                tensor_handle_factories=[HOST_FACTORY_ID],
                options=self._options,
                capabilities=self._capabilities,
                description=self._description,
                create=functools.partial(_Backend, kernels=dict(self._kernels)),
            )
        ]


@frozen
class _Kernel:
    function: Callable[..., Any]
    keywords: frozenset[str]

    @classmethod
    def of(cls, layer: type[Layer], function: Callable[..., Any]) -> "_Kernel":
        signature = inspect.signature(function)
        keywords = {p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY}
        keywords &= {"info", "setup", "out"}
        if layer.input_names is not None:
            names = ("layer", *layer.input_names)
            try:
                signature.bind(*names, **dict.fromkeys(keywords))
            except TypeError:
                raise DeclarationError(
                    f"the function for {layer.__name__} must take ({', '.join(names)}), and may "
                    f"take info, setup and out by keyword only. It takes {signature}."
                ) from None
        return cls(function, frozenset(keywords))

    @property
    def takes_out(self) -> bool:
        return "out" in self.keywords

    def bind(self, info: WorkloadInfo, setup: BackendSetup) -> "functools.partial[Any]":
        """Return the function with all its arguments but the arrays."""
        offered = {"info": info, "setup": setup}
        wanted = {name: value for name, value in offered.items() if name in self.keywords}
        return functools.partial(self.function, info.node.layer, **wanted)


class _Backend(IBackendInternal):
    def __init__(self, setup: BackendSetup, kernels: dict[Supports, _Kernel]) -> None:
        super().__init__(setup)
        self._factory = _WorkloadFactory(kernels, setup)

    def create_workload_factory(self, registry: ITensorHandleFactoryRegistry) -> IWorkloadFactory:
        return self._factory


class _WorkloadFactory(IWorkloadFactory):
    def __init__(self, kernels: dict[Supports, _Kernel], setup: BackendSetup) -> None:
        self._kernels = kernels
        self._setup = setup
        self._support = RuleSupport(kernels)

    def create_workload(self, layer: Layer, info: WorkloadInfo) -> IWorkload:
        rule = self._support.rule_for(info.node)
        if isinstance(rule, Declined):
            raise Error(f"no function takes {info.node}: {rule.reason}")
        kind = _DynamicWorkload if info.node.is_dynamic else _Workload
        return kind(self._kernels[rule], info, self._setup)


class _Workload(IWorkload):
    def __init__(self, kernel: _Kernel, info: WorkloadInfo, setup: BackendSetup) -> None:
        self._kernel = kernel
        self._setup = setup
        self._dtypes = [tensor.dtype for tensor in info.node.outputs]
        self.rebind(info)

    def rebind(self, info: WorkloadInfo) -> None:
        self._outputs = outputs = [handle.map() for handle in info.outputs]
        out = outputs[0] if len(outputs) == 1 else tuple(outputs)
        keywords = {"out": out} if self._kernel.takes_out else {}
        function = self._kernel.bind(info, self._setup)
        self._call = functools.partial(function, *_read_only(info.inputs), **keywords)

    def execute(self) -> None:
        returned = self._call()
        if self._kernel.takes_out:
            if returned is not None and returned is not self._call.keywords["out"]:
                raise Error("it takes out, so it must fill that and return no other array")
            return
        results = _results(returned, len(self._outputs))
        for result, output, dtype in zip(results, self._outputs, self._dtypes, strict=True):
            if result.shape != output.shape:
                raise Error(f"it returned the shape {list(result.shape)}, not {list(output.shape)}")
            output[...] = _storable(result, dtype)


class _DynamicWorkload(IWorkload):
    """Maps its inputs at each run, since they move, and lets the results size the outputs."""

    def __init__(self, kernel: _Kernel, info: WorkloadInfo, setup: BackendSetup) -> None:
        if kernel.takes_out:
            raise Error("a function that takes out cannot run on shapes that depend on data")
        self._call = kernel.bind(info, setup)
        self.rebind(info)

    def rebind(self, info: WorkloadInfo) -> None:
        self._inputs, self._outputs = info.inputs, info.outputs

    def execute(self) -> None:
        results = _results(self._call(*_read_only(self._inputs)), len(self._outputs))
        for result, output in zip(results, self._outputs, strict=True):
            dtype = output.info.dtype
            output.copy_in_from(_storable(result, dtype).astype(dtype.numpy, copy=False))


def _read_only(handles: Iterable[ITensorHandle]) -> list[Array]:
    arrays = [handle.map() for handle in handles]
    for array in arrays:
        array.setflags(write=False)
    return arrays


def _results(returned: Any, count: int) -> Sequence[Array]:
    if returned is None:
        raise Error("it returned None, not an array")
    results = returned if isinstance(returned, tuple | list) else (returned,)
    if len(results) != count:
        raise Error(f"it returned {len(results)} arrays for {count} outputs")
    return [np.asarray(result) for result in results]


def _storable(result: Array, dtype: DataType) -> Array:
    """Refuse what assignment would spoil in silence: it truncates floats and wraps integers."""
    stored = dtype.numpy
    if result.dtype == stored:
        return result
    if result.dtype == object:  # As `np.frompyfunc` gives.
        result = np.array(result.tolist())
    if result.dtype.kind not in "biufc" and result.dtype.name != "bfloat16":
        raise Error(f"it returned an array of {result.dtype}, not of numbers")
    if result.dtype.kind not in "biu" and stored.kind in "iub":
        raise Error(f"it returned {result.dtype} for an output of {stored}")
    # Plain integers wrap by definition, and quantized ones saturate.
    if dtype.is_quantized and (strays := result[result != result.astype(stored)]).size:
        raise Error(f"it returned {strays[0]} for an output of {stored}. Saturate the result")
    return result
