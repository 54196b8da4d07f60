"""The conformance kit: tests that are derived from what a backend declares."""

from nnplug.conformance.cases import Element
from nnplug.conformance.checking import check, replay
from nnplug.conformance.report import (
    CheckReport,
    DataTypeResult,
    DeclinedCases,
    Failure,
    SubjectResult,
)
from nnplug.conformance.reproducer import ReproducerError

__all__ = [
    "CheckReport",
    "DataTypeResult",
    "DeclinedCases",
    "Element",
    "Failure",
    "ReproducerError",
    "SubjectResult",
    "check",
    "replay",
]
