"""What a diff found."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from nnplug.conformance.cases import Element
from nnplug.output.documents import plain, tensor_document
from nnplug_spec import Tensor


@frozen(kw_only=True)
class Divergence:
    """A layer that is wrong on the same inputs as the reference's."""

    layer: str
    """Its name, as `explain` shows it and pins take it."""
    type: str
    origin: str
    """The model's operator that it came from."""
    backend: str
    parameters: Mapping[str, Any]
    """Its descriptor's fields, with the members of enumerations by name."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    within: tuple[str, ...]
    """The layers of the fusion or subgraph that it ran in. Empty if it ran by itself."""
    kind: str
    """As in `nnplug.conformance.Failure`."""
    message: str
    """What happened, for people."""
    worst: Element | None
    """The element that is furthest outside its tolerance."""
    reproducer: Path | None = None
    """Where the case was saved."""


@frozen(kw_only=True)
class UnitResult:
    """One layer, fusion or subgraph that ran on a backend other than the reference."""

    layers: tuple[str, ...]
    """Their names."""
    backend: str
    verdict: str
    """`agrees`; `drifts`, for a subgraph that is off by more than one layer may be though each
    layer is right; `wrong`; or `skipped`, where the reference lacks a layer or one is random."""
    relative_error: float | None
    """The relative L2 error that it makes itself, on the same inputs as the reference."""
    relative_drift: float | None
    """The relative L2 error that has built up by here, against a run wholly on the reference."""


@frozen(kw_only=True)
class OutputDrift:
    """How far one of the model's outputs ends up from a run wholly on the reference."""

    name: str
    relative_drift: float
    """The relative L2 error."""
    largest_drift: float
    """That of the worst element. In steps, if the output is quantized."""


@frozen(kw_only=True)
class DiffReport:
    """The outcome of a diff."""

    first_divergence: Divergence | None
    units: tuple[UnitResult, ...]
    """In running order. At least one was compared."""
    outputs: tuple[OutputDrift, ...]
    notes: tuple[str, ...] = ()
    """What to bear in mind about the verdict, for people."""
    step: int | None = None
    """In a decoding, the step that all this is about: the first wrong one, or else the last."""
    past_tokens: int | None = None
    """How many tokens the cache held before that step."""

    def to_dict(self) -> dict[str, Any]:
        """The report as `nnplug diff --json` gives it."""
        return dict(plain(attrs.asdict(self, value_serializer=_without_values)))


def _without_values(record: object, field: "attrs.Attribute[Any]", value: Any) -> Any:
    has_tensors = isinstance(record, Divergence) and field.name in ("inputs", "outputs")
    return list(map(tensor_document, value)) if has_tensors else value
