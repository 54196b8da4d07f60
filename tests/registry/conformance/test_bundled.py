"""The backends that come with nnplug conform. OpenCL's own tests check it."""

import pytest

from nnplug import BackendUnavailableError
from nnplug.conformance import check


@pytest.mark.long
@pytest.mark.parametrize("backend", ["CpuRef", "OnnxRuntime"])
def test_a_bundled_backend_passes(backend):
    try:
        report = check(backend, effort="quick", timeout=120)
    except BackendUnavailableError as error:
        pytest.skip(str(error))
    assert [str(failure) for failure in report.failures] == []
    assert all(r.passed for r in report.subjects if "StandIn" not in r.subject)


@pytest.mark.slow
def test_a_large_resize_may_work_out_its_positions_in_float32():
    report = check("OnnxRuntime", only="rule Resize")
    assert [str(failure) for failure in report.failures] == [] and report.passed > 10


def test_checking_the_reference_says_what_that_cannot_show():
    report = check("cpuref", only="LayerNormalization", effort="quick")
    assert report.passed and not report.failed
    assert "cannot show that CpuRef computes a layer as it is defined" in report.notes[0]
