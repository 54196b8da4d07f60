"""The conformance kit as pytest tests, one for each factory, rule, fusion and part of the contract.

    @pytest.mark.nnplug_check("AcmeNpu")
    def test_conformance(nnplug_check):
        nnplug_check()

pytest imports this module in every test run, so the kit is imported only for a marked test.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from nnplug.conformance import SubjectResult
    from nnplug.conformance.session import Session

_NAME = "nnplug_check"
"""Of the marker and of the fixture."""
_USAGE = f'mark the test with @pytest.mark.{_NAME}("YourId"), and call the fixture {_NAME} in it'


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the flags that override a marker's arguments."""
    group = parser.getgroup("nnplug", "backend conformance")
    group.addoption("--nnplug-seed", type=int, metavar="N", help="chooses the cases")
    group.addoption(
        "--nnplug-effort", choices=("quick", "normal", "thorough"), help="how many cases to draw"
    )
    group.addoption("--nnplug-reproducers", metavar="DIR", help="where failing cases are saved")


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line(
        "markers",
        f"{_NAME}(backend, **arguments): run the test once for each thing that the backend "
        "declares; the arguments are those of nnplug.conformance.check",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Ask a marked test's backend, in a child process, what there is to check."""
    marker = metafunc.definition.get_closest_marker(_NAME)
    if marker is None:
        return
    if _NAME not in metafunc.fixturenames:
        if marker not in metafunc.definition.own_markers:
            return  # A mark on a module or a class is for those of its tests that ask.
        pytest.fail(f"{metafunc.definition.name} checks nothing: {_USAGE}", pytrace=False)
    from nnplug.conformance.request import DEFAULT_FOLDER, Request
    from nnplug.conformance.session import Session
    from nnplug_spec import BackendUnavailableError, Error

    config = metafunc.config
    arguments: dict[str, Any] = {"reproducers": DEFAULT_FOLDER, **marker.kwargs}
    for name in ("seed", "effort", "reproducers"):
        if (value := config.getoption(f"nnplug_{name}")) is not None:
            arguments[name] = value
    if len(marker.args) > 1:
        pytest.fail(f"{_NAME} takes one backend's id, and then keywords", pytrace=False)
    isolate = arguments.pop("isolate", None)
    session = Session(Request(*marker.args, **arguments), isolate)
    config.add_cleanup(session.close)
    try:
        cases = [pytest.param((session, subject), id=subject) for subject in session.subjects]
    except BackendUnavailableError as error:
        skip = pytest.mark.skip(reason=str(error))
        cases = [pytest.param(None, id="unavailable", marks=skip)]
    except Error as error:  # Such as a mistyped id. The other tests can still run.
        cases = [pytest.param(error, id="error")]
    session.pause()  # Other tests may run first, and need the device.
    metafunc.parametrize(_NAME, cases, indirect=True)


@pytest.fixture
def nnplug_check(request: pytest.FixtureRequest) -> "Callable[[], SubjectResult]":
    """Call it to run one subject's cases. It fails the test, or skips it if there are none."""
    if not hasattr(request, "param"):
        pytest.fail(_USAGE, pytrace=False)
    if isinstance(request.param, Exception):
        pytest.fail(str(request.param), pytrace=False)
    from nnplug.conformance.report import describe_failure

    session: Session = request.param[0]

    def check_subject() -> "SubjectResult":
        result = session.check_subject(request.param[1])
        folders = session.request.plugin_folders
        if failures := [describe_failure(failure, folders) for failure in result.failures]:
            pytest.fail("\n\n".join(failures), pytrace=False)
        if not result.passed:
            reasons = [*(f"declined: {d.reason}" for d in result.declines), *result.unexercised]
            pytest.skip("; ".join(reasons) or "its layers have failed by themselves")
        return result

    return check_subject
