"""Buffers by file descriptor, on the sample, which imports them, and on backends that do not."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support import mocks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they need memfd")

X = np.arange(-16, 16, dtype=np.int8)


def relu(dtype=spec.DataType.QASYMM_S8):
    builder = spec.GraphBuilder()
    x = builder.input("x", X.shape, dtype, spec.Quantization(1.0) if dtype.is_quantized else None)
    return builder.build({"y": builder.add(spec.Activation(spec.ActivationFunction.RELU), x)})


@pytest.fixture
def memfd():
    descriptor = os.memfd_create("frame")
    os.truncate(descriptor, 512)
    yield descriptor
    os.close(descriptor)


@pytest.mark.parametrize(
    ("backend", "offset", "attached", "imported"),
    [("SampleNpu", 16, 2, True), ("SampleNpu", 3, 0, False), ("CpuRef", 16, 0, True)],
)
def test_each_run_reads_and_writes_the_buffer(
    runtime, memfd, monkeypatch, backend, offset, attached, imported
):
    module, calls = sys.modules["sample_npu.memory"], []
    attach = module.attach
    monkeypatch.setattr(module, "attach", lambda *given: calls.append(given) or attach(*given))
    network = runtime.load(relu(), [backend], strict=True)
    with Path(f"/proc/self/fd/{memfd}").open("rb") as read_only:
        x = network.import_buffer("x", spec.DmaBuf(read_only.fileno(), offset))
    y = network.import_buffer("y", spec.DmaBuf(memfd, 256 + offset))
    for frame in (X, -X):
        os.pwrite(memfd, frame.tobytes(), offset)
        results = network.run({"x": x}, {"y": y})
        assert os.pread(memfd, X.size, 256 + offset) == np.maximum(frame, 0).tobytes()
        assert [transfer.imported for transfer in results.transfers] == [imported] * 2
    assert len(calls) == attached
    assert np.array_equal(network.run({"x": X})["y"], np.maximum(X, 0))


def test_an_older_plugin_that_declares_the_source_gets_the_mapping(runtime, memfd):
    runtime.register(
        mocks.mock_backend("Old", [mocks.Memory("Old/Dma", imports=spec.MemorySource.DMA_BUF)])
    )
    network = runtime.load(relu(spec.DataType.FLOAT32), ["Old"], strict=True)
    os.pwrite(memfd, X.astype(np.float32).tobytes(), 0)
    result = network.run({"x": network.import_buffer("x", spec.DmaBuf(memfd))})["y"]
    assert np.array_equal(result, np.maximum(X, 0))


def test_the_hosts_descriptors_close_with_the_buffer(runtime, memfd):
    def count():
        return sum("memfd:frame" in str(p.resolve()) for p in Path("/proc/self/fd").iterdir())

    gc.collect()
    before = count()
    with runtime.load(relu(), ["SampleNpu"]) as network:
        x = network.import_buffer("x", spec.DmaBuf(memfd))
        network.run({"x": x})
        assert count() > before
    del x
    gc.collect()
    assert count() == before


def test_a_buffer_that_is_too_small_or_not_imported_is_refused(runtime, memfd):
    network = runtime.load(relu(), ["CpuRef"])
    for wrong in (spec.DmaBuf(memfd, 500), spec.DmaBuf(-1), spec.DmaBuf(1 << 20)):
        with pytest.raises(nnplug.InputError, match=r'"x" cannot be mapped for reading 32 bytes'):
            network.import_buffer("x", wrong)
    with pytest.raises(nnplug.InputError, match="import_buffer first"):
        network.run({"x": spec.DmaBuf(memfd)})
