"""A layer made ready to run."""

import abc
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from attrs import field, frozen

from nnplug_spec.graph import Node, Tensor
from nnplug_spec.handles import ITensorHandle
from nnplug_spec.host_handles import ScopedTensorHandle
from nnplug_spec.layers.base import Layer
from nnplug_spec.tensors import TensorInfo

_T = TypeVar("_T")


@frozen(eq=False)
class WorkloadInfo:
    """All that a workload is made from, besides its descriptor. The host makes it."""

    node: Node

    handle: Callable[[Tensor], ITensorHandle]
    """Gives the handle, in this backend's memory, of an input, an output or any constant.

    A constant is put there when first asked for, and lasts as long as the workload. To pack
    weights your own way, read `tensor.value` instead.
    """

    scratch: ITensorHandle | None = None
    """What `IBackendInternal.scratch_bytes` asked for, as flat `UNSIGNED8`, aligned as any tensor.

    Other layers reuse these bytes, so nothing in them lasts from one `execute` to the next.
    """

    _shared: dict[Hashable, Any] = field(factory=dict, repr=False, kw_only=True)
    _packed: Callable[[Sequence[Tensor]], dict[Hashable, Any]] | None = field(
        default=None, repr=False, kw_only=True
    )
    _lock: AbstractContextManager[Any] = field(factory=threading.RLock, repr=False, kw_only=True)

    @property
    def inputs(self) -> tuple[ITensorHandle, ...]:
        """A handle for each of the node's inputs. This puts every constant in device memory."""
        return tuple(map(self.handle, self.node.inputs))

    @property
    def outputs(self) -> tuple[ITensorHandle, ...]:
        """A handle for each of the node's outputs."""
        return tuple(map(self.handle, self.node.outputs))

    def shared(self, key: Hashable, prepare: Callable[[], _T]) -> _T:
        """Call `prepare` once for this node and `key`, however many execution contexts ask.

        Use it for packed weights and compiled programs. Threads share the result, so only read it.
        Weights are constants only where the rule's `constant_inputs` says so.
        The host lets go of it, and of the workloads, before the backend hears that the network is
        unloaded. If it is an `IDeviceResource`, the host releases it then.
        """
        return self._once(self._shared, key, prepare)

    def packed(self, constants: Sequence[Tensor], key: Hashable, prepare: Callable[[], _T]) -> _T:
        """Call `prepare` once for these constants and `key`, in all the plans of the network.

        A network has a plan for each size of input, and layers may share their weights. So the
        result must follow from the constants' values and the key alone: put into the key whatever
        else it depends on, such as a tile size. It lasts while any plan that asked for it does.
        """
        for tensor in constants:
            tensor.require_value()
        if self._packed is None:
            return self.shared((*constants, key), prepare)
        return self._once(self._packed(constants), key, prepare)

    def _once(self, values: dict[Hashable, Any], key: Hashable, prepare: Callable[[], _T]) -> _T:
        if key not in values:
            with self._lock:
                if key not in values:
                    values[key] = prepare()
        return cast("_T", values[key])


class IWorkload(abc.ABC):
    """Runs one layer on fixed handles. No two threads are ever inside the same workload."""

    @abc.abstractmethod
    def execute(self) -> None:
        """Write every element of the outputs, and leave the inputs alone.

        It may return before the work is done, if the factory's `synchronize` waits for it. Such
        work must take effect in the order of the calls, since later layers reuse memory.
        """

    def rebind(self, info: WorkloadInfo) -> None:
        """Look up the handles and their memory again: some now lie in a caller's buffer.

        Optional. Where a workload does not override it, the host copies instead.
        """
        raise NotImplementedError


class IBackendProfilingContext:
    """A backend's own measurements in one execution context. It exists only while profiling."""

    def device_seconds(self, workload: IWorkload) -> float | None:
        """How long the device spent on the workload's last `execute`, now finished, if known."""
        return None

    def counters(self) -> Mapping[str, float]:
        """Running totals by name, such as cycles or bytes transferred."""
        return {}


class IWorkloadFactory(abc.ABC):
    """Makes the workloads of one execution context. A device queue belongs here."""

    @abc.abstractmethod
    def create_workload(self, layer: Layer, info: WorkloadInfo) -> IWorkload:
        """Prepare a layer that the backend accepted. Its static handles already have memory."""

    def after_workloads_created(self) -> None:  # noqa: B027
        """All the context's workloads now exist, so they can be compiled together. Optional."""

    def create_tensor_handle(self, info: TensorInfo) -> ITensorHandle:
        """Make a Legacy handle, for a backend with no factories. By default, in host memory."""
        return ScopedTensorHandle(info)

    def create_profiling_context(self) -> IBackendProfilingContext | None:
        """Called only for a profiled context, before it gets its workloads. By default, none."""
        return None

    def synchronize(self) -> None:  # noqa: B027
        """Wait until all workloads executed so far have finished. By default, they have."""

    def close(self) -> None:  # noqa: B027
        """Free what the context's workloads hold. By default, nothing."""
