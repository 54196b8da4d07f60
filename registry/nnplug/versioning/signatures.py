"""Whether a call fits a list of parameters, and whether one list can stand in for another."""

import inspect
from collections.abc import Collection, Sequence
from typing import Final

from nnplug.output.wording import counted
from nnplug.versioning.snapshot import Parameter, Passing

PASSING: Final = {
    inspect.Parameter.POSITIONAL_OR_KEYWORD: Passing.EITHER,
    inspect.Parameter.POSITIONAL_ONLY: Passing.POSITION,
    inspect.Parameter.KEYWORD_ONLY: Passing.KEYWORD,
    inspect.Parameter.VAR_POSITIONAL: Passing.MORE_POSITIONS,
    inspect.Parameter.VAR_KEYWORD: Passing.MORE_KEYWORDS,
}


def call_mismatch(
    parameters: Sequence[Parameter], count: int, keywords: Collection[str], *, whole: bool = True
) -> str | None:
    """Say why `count` positional arguments and these keywords do not fit.

    A call that is not `whole` has more arguments, of which nothing is known.
    """
    styles = {parameter.passing for parameter in parameters}
    positional = [parameter.name for parameter in parameters if parameter.takes_position]
    if count > len(positional) and Passing.MORE_POSITIONS not in styles:
        return f"takes {counted(len(positional), 'argument')} by position, not {count}"
    named = {parameter.name for parameter in parameters if parameter.takes_keyword}
    for keyword in keywords:
        if keyword not in named and Passing.MORE_KEYWORDS not in styles:
            return f'takes no argument "{keyword}"'
        if keyword in named and keyword in positional[:count]:
            return f'gets "{keyword}" twice'
    given = {*positional[:count], *named.intersection(keywords)}
    missing = [p.name for p in parameters if p.is_required and p.name not in given]
    return f'needs the argument "{missing[0]}"' if missing and whole else None


def override_mismatch(own: Sequence[Parameter], contract: Sequence[Parameter]) -> str | None:
    """Say why a method cannot take both the longest and the shortest call of the contract's."""
    for passed in (contract, [parameter for parameter in contract if parameter.is_required]):
        count = sum(parameter.takes_position for parameter in passed)
        keywords = [p.name for p in passed if p.passing is Passing.KEYWORD]
        if mismatch := call_mismatch(own, count, keywords):
            return mismatch
    return None


def format_signature(parameters: Sequence[Parameter], *first: str) -> str:
    """Format the parameters as a `def` does, without their types."""
    words = list(first)
    for parameter in parameters:
        if parameter.passing is Passing.KEYWORD and not any(w.startswith("*") for w in words):
            words.append("*")
        stars = "" if parameter.takes_position or parameter.takes_keyword else parameter.passing
        default = "" if parameter.default is None else f"={parameter.default}"
        words.append(f"{stars}{parameter.name}{default}")
    return f"({', '.join(words)})"
