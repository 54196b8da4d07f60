"""One input with its history, and what the user allows to be done to it."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from attrs import field, frozen

from nnplug.graphs.signature import matching
from nnplug.output.documents import array_document
from nnplug_spec import Array, Quantization

_FEWEST_GROUPED = 3


@frozen(kw_only=True)
class Preparation:
    """Each field is the flag of that name. Nothing is resized, scaled or rounded without one."""

    resize: Literal["stretch", "crop", "pad"] | None = None
    channels: Literal["rgb", "bgr", "gray", "mono"] | None = None
    layout: Literal["nhwc", "nchw"] | None = None
    range: tuple[float, float] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    quantize: bool = False
    cast: bool = False
    reshape: bool = False


@frozen(eq=False)
class Feed:
    """The array for one input, where it came from, and what was done to it on the way."""

    name: str
    array: Array
    source: str
    steps: tuple[str, ...] = field(default=(), converter=tuple[str, ...])
    quantization: Quantization | None = field(default=None, kw_only=True)
    is_made_up: bool = field(default=False, kw_only=True)
    shape_is_assumed: bool = field(default=False, kw_only=True)

    @property
    def story(self) -> str:
        """The source and the steps, in one line."""
        return "; ".join([self.source, *self.steps])

    def to_dict(self) -> dict[str, Any]:
        """The feed as `--json` gives it."""
        array = array_document(self.name, self.array.shape, self.array.dtype, self.quantization)
        return array | {"source": self.source, "steps": list(self.steps)}


def grouped(feeds: Sequence[Feed], key: Callable[[Feed], object]) -> Iterator[tuple[str, Feed]]:
    """Yield each feed with its name, but one with a pattern for many that have the same key."""
    groups: dict[object, list[Feed]] = {}
    for feed in feeds:
        groups.setdefault((feed.name.partition(".")[0], key(feed)), []).append(feed)
    for group in groups.values():
        names = [feed.name for feed in group]
        columns = zip(*(name.split(".") for name in names), strict=False)
        pattern = ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
        pattern = re.sub(r"\*(\.\*)+", "*", pattern)
        if len(group) >= _FEWEST_GROUPED and matching(pattern, (f.name for f in feeds)) == names:
            yield pattern, group[0]
        else:
            yield from zip(names, group, strict=True)
