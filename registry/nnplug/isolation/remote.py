"""The host's record of what one worker holds, so that a new worker can be given the same."""

import contextlib
import functools
import itertools
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Final

import numpy as np
from attrs import evolve

from nnplug.errors import BackendError
from nnplug.isolation import segments
from nnplug.isolation.hosting import Declared, Layers, Opened
from nnplug.isolation.worker import Worker, WorkerError
from nnplug.plugins.guard import expect
from nnplug.plugins.importing import Code
from nnplug.services.cache import ScopedCache
from nnplug.services.digest import digest
from nnplug_spec import (
    Accepted,
    Array,
    BackendSetup,
    Declined,
    Error,
    Graph,
    IDeviceResource,
    Node,
    SubgraphView,
    Tensor,
)

UNUSED_CONSTANTS: Final = -1
"""For `Remote.drop`, in place of a part's number."""


class Part(IDeviceResource):
    """Some layers that the worker runs in one call. It is the proxy's payload."""

    def __init__(self, remote: "Remote", number: int, view: SubgraphView) -> None:
        self.remote, self.number, self.view = remote, number, view

    def release(self) -> None:
        self.remote.drop(self.number)


class Remote:
    """One backend in a worker, which serves one thread at a time. Failures start a new worker."""

    def __init__(self, worker: Worker, declared: Declared, setup: BackendSetup) -> None:
        self._worker, self._declared, self._setup = worker, declared, setup
        worker.answer = functools.partial(_answer, expect(setup.cache, ScopedCache))
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._digests: weakref.WeakKeyDictionary[Tensor, str] = weakref.WeakKeyDictionary()
        self._dropped: list[int] = []
        try:
            self.opened = self._open()
        except BaseException:
            worker.close()
            raise

    def describe_code(self, with_digest: bool) -> Code | None:
        """Describe the plugin as the worker has it."""
        with self._turn("describing its code"):
            code = self._worker.call("describe_code", with_digest)
        return None if code is None else expect(code, Code)

    def judge(self, node: Node, step: tuple[str, int] | None = None) -> Accepted | Declined:
        """Ask whether the backend takes a layer, by itself or as this step of a fusion."""
        inputs = tuple(dict.fromkeys(t for t in node.inputs if not t.is_constant))
        with self._turn("is_layer_supported"):
            layers = self._send(SubgraphView([node], inputs, node.outputs))
            verdict = self._worker.call("judge", layers, step)
        return verdict if isinstance(verdict, Declined) else expect(verdict, Accepted)

    def plan(self, view: SubgraphView) -> Part | dict[str, str]:
        """Return the planned part, or else the layers that were given back, with the reasons."""
        part = Part(self, next(self._numbers), view)
        with self._turn("optimize_subgraph_view"):
            return self._plan(part) or part

    def bind(self, part: Part) -> None:
        """Have the worker make the part's workloads, unless it has them."""
        with self._turn("create_workload"):
            self._bind(part)

    def run(
        self, part: Part, inputs: Sequence[Array], deliver: Sequence[Callable[[Array], None]]
    ) -> None:
        """Run a part, and call each of `deliver` with one output, which it must copy."""
        with self._turn("execute"):
            if shared := self._bind(part):
                for target, values in zip(shared, inputs, strict=False):
                    np.copyto(target, values)
                self._worker.trigger(part.number)
                outputs = shared[len(inputs) :]
            else:
                outputs = _checked(self._worker.call("run", part.number, inputs), part.view.outputs)
            for receive, values in zip(deliver, outputs, strict=True):
                receive(values)

    def drop(self, part: int) -> None:
        """Have the worker release a part now, or before its next call if it is busy.

        The garbage collector may close a network in the middle of a call, so this cannot wait.
        """
        self._dropped.append(part)
        if os.getpid() == self._pid and self._lock.acquire(blocking=False):
            try:
                # A worker that has died holds nothing.
                with contextlib.suppress(WorkerError):
                    self._forget()
            finally:
                self._lock.release()

    def close(self) -> None:
        """Let the backend close its device, and end the worker."""
        if os.getpid() == self._pid:
            with self._lock, contextlib.closing(self._worker):
                self._bound.clear()
                if self._worker.is_running:
                    self._worker.call("close")
                    self._worker.finish()

    @contextlib.contextmanager
    def _turn(self, call: str) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise Error("its worker belongs to the process that forked this one. Load it again")
        with self._lock:
            try:
                if self._dropped:
                    self._forget()
                if not self._worker.is_running:
                    self._open()
                yield
            except WorkerError as error:
                if not error.note:
                    raise  # The guard around this call names the layer.
                who = self._declared.id, self._declared.provider or None
                raise BackendError(str(error), *who, call, error.note) from error

    def _open(self) -> Opened:
        self._stored: set[str] = set()
        self._planned: dict[int, set[str]] = {}
        """The digests of each part's constants."""
        self._bound: dict[int, list[Array]] = {}
        """Each part's tensors in shared memory, if it has any."""
        worker = self._worker
        arguments = dict(self._setup.options), self._setup.offline
        return expect(worker.call("open", *arguments, timeout=worker.startup_timeout), Opened)

    def _plan(self, part: Part) -> dict[str, str]:
        layers = self._send(part.view)
        given_back = expect(self._worker.call("plan", part.number, layers), dict)
        if not given_back.keys() <= {node.name for node in part.view.nodes}:
            raise Error("its worker gave back a layer that it was not given")
        if not given_back:
            self._planned[part.number] = {key for _, key in layers.constants}
        return given_back

    def _bind(self, part: Part) -> list[Array]:
        if part.number not in self._bound:
            if part.number not in self._planned and (reasons := self._plan(part)):
                raise Error(f"its new worker gives the layer back: {next(iter(reasons.values()))}")
            infos = [tensor.info for tensor in part.view.inputs + part.view.outputs]
            with segments.offered(infos) as (address, arrays):
                is_shared = self._worker.call("bind", part.number, address)
            self._bound[part.number] = arrays if is_shared else []
        return self._bound[part.number]

    def _send(self, view: SubgraphView) -> Layers:
        """Send the constants that the worker lacks, and return the layers without any."""
        constants = list(dict.fromkeys(t for n in view.nodes for t in n.inputs if t.is_constant))
        for tensor in constants:
            if tensor not in self._digests:
                self._digests[tensor] = digest(tensor.value)
            if (key := self._digests[tensor]) not in self._stored:
                self._worker.call(
                    "store", {key: tensor.value}, timeout=self._worker.startup_timeout
                )
                self._stored.add(key)
        inputs = {t: Tensor(f"input {i}", t.info) for i, t in enumerate([*view.inputs, *constants])}
        nodes = [evolve(n, inputs=[inputs.get(t, t) for t in n.inputs]) for n in view.nodes]
        outputs = {f"output {i}": tensor for i, tensor in enumerate(view.outputs)}
        named = [(tensor.name, self._digests[tensor]) for tensor in constants]
        return Layers(Graph(nodes, inputs.values(), outputs), named)

    def _forget(self) -> None:
        dropped, self._dropped = self._dropped, []
        parts = [number for number in dropped if self._planned.pop(number, None) is not None]
        for number in parts:
            self._bound.pop(number, None)
        unused = self._stored.difference(*self._planned.values())
        if UNUSED_CONSTANTS not in dropped:
            # A part that is dropped in planning is followed by another with the same constants.
            unused -= set(self._digests.values())
        self._stored -= unused
        if (parts or unused) and self._worker.is_running:
            self._worker.call("forget", parts, list(unused))


def _answer(cache: ScopedCache, key: object, built: object = None) -> tuple[bytes | None, bool]:
    """Serve the worker's lookup from a bundle, or take what it has built for one."""
    if not re.fullmatch("[0-9a-f]{64}", name := expect(key, str)):
        raise Error("its worker sent a cache key that is no digest")
    if built is not None:
        cache.keep(name, expect(built, bytes))
        return None, True
    return cache.find(name), any(overlay.keep for overlay in cache.overlays)


def _checked(outputs: object, tensors: Sequence[Tensor]) -> list[Array]:
    arrays = [expect(array, np.ndarray) for array in expect(outputs, tuple)]
    for array, tensor in itertools.zip_longest(arrays, tensors):
        if array is None or tensor is None or array.dtype != tensor.dtype.numpy:
            raise Error("its worker sent other outputs than the part has")
        if array.shape != tensor.shape and not tensor.info.is_dynamic:
            raise Error(f"its worker sent the shape {list(array.shape)} for {tensor.info}")
    return arrays
