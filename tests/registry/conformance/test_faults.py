"""`check` catches each faulty backend, blames the right thing, and passes the sound ones.

Nine are right in unusual ways: TF32, float16 sums, float16 tensors, plain loops, Winograd, other
formulas, and three ways to requantize.
"""

from collections.abc import Callable

import pytest

from nnplug.conformance import check
from support import blind_faults
from support.faulty import FAULTS, ID, compilers, devices, rare, real_sizes, subtle, unusual
from support.faulty.parts import Fault, Make

# These come to light only after much else has passed.
LATE = ("contract", "rule BatchMatMul", "rule Quantize", "rule Softmax")


def _is_late(fault: Fault) -> bool:
    return fault.subject.startswith(LATE) or fault in (
        *subtle.FAULTS,
        *rare.FAULTS,
        *real_sizes.FAULTS,
    )


FLAWS = [
    pytest.param(flaw, marks=[pytest.mark.long] if _is_late(fault) else [])
    for flaw, fault in FAULTS.items()
]
SOUND = list(dict.fromkeys(fault.make for fault in FAULTS.values()))
EVERY_FORM = (devices.legacy, devices.import_only, devices.unmappable, compilers.compiling)


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_fault_is_the_first_thing_that_check_reports(flaw: str) -> None:
    fault = FAULTS[flaw]
    timeout = 3 if fault.kind == "hang" else 30
    report = check(ID, plugins=[fault.plugin], fail_fast=True, timeout=timeout)
    assert report.failures, "it was not caught"
    assert report.failures[0].subject.startswith(fault.subject), str(report.failures[0])
    assert fault.kind in [failure.kind for failure in report.failures], str(report.failures[0])


@pytest.mark.slow
@pytest.mark.parametrize("flaw", [fault.flaw for fault in real_sizes.FAULTS])
def test_a_fault_that_needs_real_sizes_fails_its_own_subject(flaw: str) -> None:
    fault = FAULTS[flaw]
    report = check(ID, plugins=[fault.plugin], only=fault.subject, fail_fast=True)
    assert fault.kind in [failure.kind for failure in report.failures]


def test_many_inputs_show_a_wrong_order_by_themselves() -> None:
    plugin = FAULTS["inputs_bound_in_order_of_name"].plugin
    assert check(ID, plugins=[plugin], only="the order of inputs").failures


@pytest.mark.parametrize("make", EVERY_FORM)
def test_each_form_of_backend_can_pass(make: Make) -> None:
    report = check(ID, plugins=[make(None)], effort="quick")
    assert [str(failure) for failure in report.failures] == []
    assert all(result.passed for result in report.subjects if result.subject.startswith("rule"))


@pytest.mark.long
@pytest.mark.parametrize("make", SOUND)
def test_the_same_backends_pass_without_their_faults(make: Make) -> None:
    subjects = [fault.subject for fault in FAULTS.values() if fault.make is make]
    blamed = [subject for subject in subjects if not subject.startswith("rule")]
    report = check(ID, plugins=[make(None)], only=[*blamed, "rule"])
    assert [str(failure) for failure in report.failures] == []
    assert report.passed > 30


@pytest.mark.slow
@pytest.mark.parametrize("make", [*unusual.NARROW, *unusual.FULL])
def test_a_backend_that_is_right_in_an_unusual_way_passes(make: Callable[[], object]) -> None:
    tolerance = 4e-3 if make in unusual.NARROW else None
    report = check(ID, plugins=[make()], float_tolerance=tolerance, only=["rule", "chains"])
    assert [str(failure) for failure in report.failures] == []
    assert all(result.passed for result in report.subjects)


@pytest.mark.parametrize("flaw", ["beta_ignored", "broadcasts_by_repeating", "dilation_ignored"])
def test_the_tolerance_for_float16_hides_no_plain_fault(flaw: str) -> None:
    fault = FAULTS[flaw]
    assert check(ID, plugins=[fault.plugin], only=fault.subject, float_tolerance=4e-3).failures


@pytest.mark.slow
@pytest.mark.parametrize("name", blind_faults.FAULTS)
def test_a_fault_written_without_sight_of_the_kit_is_caught_and_its_mending_passes(
    name: str,
) -> None:
    report = check(name, plugins=[blind_faults.BLIND_FAULTS[name]], fail_fast=True)
    blame = blind_faults.FAULTS[name].blame
    assert any(blame in " ".join([f.subject, *f.rules]) for f in report.failures), report.failures
    mended = check(name, plugins=[blind_faults.MENDED[name]], only=report.failures[0].subject)
    assert mended.passed and not mended.failed


@pytest.mark.parametrize("name", blind_faults.FAULTS)
def test_a_fault_written_without_sight_of_the_kit_is_real(name: str) -> None:
    fault = blind_faults.FAULTS[name]
    assert fault.departure() > 0.1
    assert fault.departure(faulty=False) < 1e-5
