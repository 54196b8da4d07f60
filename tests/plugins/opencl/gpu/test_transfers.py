"""Copies through staging memory."""

import numpy as np
import pyopencl as cl
import pytest

from nnplug_opencl import transfers
from support.opencl import make_backend


@pytest.mark.parametrize("sizes", [[1, 300, 5], [4096, 5000], [20000]])
def test_bytes_arrive_whole_however_they_are_cut_up(monkeypatch, sizes):
    monkeypatch.setattr(transfers, "_FEWEST_STAGED_BYTES", 4)
    monkeypatch.setattr(transfers, "_PIECE_BYTES", 256)
    monkeypatch.setattr(transfers, "_MOST_STAGING_BYTES", 8192)
    queue, staged = cl.CommandQueue(make_backend().context), transfers.Transfers()
    for size in sizes:
        data = np.random.default_rng(size).integers(1, 256, size, np.uint8)
        whole, back = np.zeros(size + 10, np.uint8), np.zeros_like(data)
        buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=whole)
        staged.upload(queue, buffer, 7, data)
        cl.enqueue_copy(queue, whole, buffer)
        staged.download(queue, buffer, 7, back)
        np.testing.assert_array_equal(whole, np.pad(data, (7, 3)))
        np.testing.assert_array_equal(back, data)
