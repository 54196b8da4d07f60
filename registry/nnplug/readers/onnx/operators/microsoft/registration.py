"""Registering a translator for this domain, whose operators change without a new version."""

import functools
from typing import Final

from nnplug.readers.onnx import operator
from nnplug.readers.onnx.limits import require

_DOMAIN: Final = "com.microsoft"

translates = functools.partial(operator.translates, domain=_DOMAIN)
translates_values = functools.partial(translates, takes=operator.Takes.VALUES)


def require_only(op: operator.Operator, *known: str) -> None:
    """Refuse a node that turns on any feature but these."""
    for name, value in op.attributes.items():
        require(name in known or value in (0, "NONE"), f'its attribute "{name}" is not supported')
