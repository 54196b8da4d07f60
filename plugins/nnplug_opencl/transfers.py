"""Copies between the host and a discrete device, through pinned memory."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl

from nnplug_spec import Array

_MOST_QUEUED_BYTES = 64 << 10
"""The driver puts so little into the queue itself, and there is no need to wait for it."""
_MOST_QUEUED = 64
_FEWEST_STAGED_BYTES = 6 << 20
"""Until there is work for a second thread, the driver's own staging is quicker."""
_MOST_STAGING_BYTES = 32 << 20
_PIECE_BYTES = 2 << 20
_PIECES_WORTH_A_THREAD = 2
_MOST_THREADS = min(8, os.cpu_count() or 1)


class Transfers:
    """The staging memory of one execution context. It is pinned when first needed.

    One core copies several times more slowly than the bus. So a large array goes in pieces, which
    cross the bus while threads copy others.
    """

    def __init__(self) -> None:
        self.awaits_uploads = True
        """May be cleared if only later commands of the same queue will read what is uploaded."""
        self._staging: Array = np.empty(0, np.uint8)
        self._sent: list[cl.Event] = []
        self._queued: deque[cl.Event] = deque(maxlen=_MOST_QUEUED)
        """Each keeps its array, and waits for the copy when it is dropped."""
        self._helpers = ThreadPoolExecutor(_MOST_THREADS, "nnplug-transfer")

    def upload(self, queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, data: Array) -> None:
        """Copy a flat array of bytes to the device. The array is free again on return."""
        if data.size <= _MOST_QUEUED_BYTES and not self.awaits_uploads:
            sent = cl.enqueue_copy(queue, buffer, data.copy(), dst_offset=offset, is_blocking=False)
            self._queued.append(sent)
            return
        if data.size < _FEWEST_STAGED_BYTES:
            cl.enqueue_copy(queue, buffer, data, dst_offset=offset)
            return
        for start in range(0, data.size, _MOST_STAGING_BYTES):
            self._upload(queue, buffer, offset + start, data[start : start + _MOST_STAGING_BYTES])
        if self.awaits_uploads:
            self._settle()

    def download(self, queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, data: Array) -> None:
        """Fill a flat array of bytes from the device."""
        if data.size < _FEWEST_STAGED_BYTES:
            cl.enqueue_copy(queue, data, buffer, src_offset=offset)
            return
        for start in range(0, data.size, _MOST_STAGING_BYTES):
            self._download(queue, buffer, offset + start, data[start : start + _MOST_STAGING_BYTES])

    def _upload(self, queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, data: Array) -> None:
        staging = self._pinned(queue, data.size)

        def send(start: int) -> None:
            piece = staging[start : start + _PIECE_BYTES]
            piece[:] = data[start : start + _PIECE_BYTES]
            self._sent.append(
                cl.enqueue_copy(queue, buffer, piece, dst_offset=offset + start, is_blocking=False)
            )

        self._share(send, range(0, data.size, _PIECE_BYTES))

    def _download(
        self, queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, data: Array
    ) -> None:
        staging = self._pinned(queue, data.size)
        pieces = {at: staging[at : at + _PIECE_BYTES] for at in range(0, data.size, _PIECE_BYTES)}
        arrivals = {
            start: cl.enqueue_copy(
                queue, piece, buffer, src_offset=offset + start, is_blocking=False
            )
            for start, piece in pieces.items()
        }

        def receive(start: int) -> None:
            arrivals[start].wait()
            data[start : start + _PIECE_BYTES] = pieces[start]

        self._share(receive, pieces)

    def _share(self, copy: Callable[[int], None], starts: Collection[int]) -> None:
        """Copy each piece on whichever thread is free, so that none waits for one slow to wake."""
        left: SimpleQueue[int] = SimpleQueue()
        for start in starts:
            left.put(start)

        def work() -> None:
            with contextlib.suppress(Empty):
                while True:
                    copy(left.get_nowait())

        threads = min(len(starts) // _PIECES_WORTH_A_THREAD, _MOST_THREADS)
        others = [self._helpers.submit(work) for _ in range(threads - 1)]
        try:
            work()
        finally:
            for other in others:
                if not other.cancel():
                    other.result()

    def _settle(self) -> None:
        while self._sent:
            self._sent.pop().wait()

    def _pinned(self, queue: cl.CommandQueue, size: int) -> Array:
        self._settle()
        if self._staging.size < size:
            capacity = 1 << (size - 1).bit_length()
            # OpenCL has no call for pinned memory, but drivers pin what they allocate on the host.
            buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, capacity)
            flags = cl.map_flags.READ | cl.map_flags.WRITE
            map_buffer: Any = cl.enqueue_map_buffer  # pyopencl's stub has the wrong types.
            self._staging = map_buffer(queue, buffer, flags, 0, (capacity,), np.uint8)[0]
        return self._staging[:size]
