"""The reader's own bounds. Those that a caller may adjust are in `nnplug.limits`."""

from typing import Final

from nnplug_spec import LayerValidationError

OLDEST_OPSET: Final = 7
NEWEST_OPSET: Final = 29
"""The translators were written against the operators' versions up to this opset."""

MAX_RANK: Final = 32


def require(condition: object, problem: str) -> None:
    """Refuse the node that is being translated, unless the condition holds."""
    if not condition:
        raise LayerValidationError(problem)
