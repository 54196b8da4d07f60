"""Bounds on what a model may ask for, so that a damaged or hostile file fails quickly."""

from attrs import asdict, frozen

from nnplug.errors import ModelError
from nnplug_spec import Error

_GIB = 1 << 30


@frozen(kw_only=True)
class Limits:
    """Each bound applies before anything is allocated or folded."""

    file_bytes: int = 16 * _GIB
    """The model's file."""
    tensor_bytes: int = 4 * _GIB
    """Any one tensor."""
    folded_bytes: int = 16 * _GIB
    """All the constants that are computed while one plan is made."""
    memory_bytes: int = 32 * _GIB
    """The working memory of one execution context."""
    operations: int = 10**15
    """The multiply-accumulates of one run, or of folding one layer. It bounds their time."""
    rank: int = 32
    """The axes of any one tensor."""
    layers: int = 100_000
    """The layers translated for one plan, counting folded ones and each turn of a loop."""
    nesting: int = 32
    """How deep functions, branches and loops may nest."""

    def __attrs_post_init__(self) -> None:
        for name, bound in asdict(self).items():
            if not (isinstance(bound, int | float) and bound >= 0):
                raise Error(f"the limit {name} must be a number, 0 or more, not {bound!r}.")


def require_within(limits: Limits, limit: str, amount: int, what: str) -> None:
    """Raise if `what` needs more than the field called `limit` allows."""
    if amount > (allowed := getattr(limits, limit)):
        raise ModelError(
            f"{what} needs {amount:,}, over the limit {limit}={allowed:,}. If the model is "
            "sound, raise the limit."
        )
