"""Formatting numbers and names for people."""

import math
import unicodedata

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
# Controls, formatting marks such as a right-to-left override, surrogates and line separators.
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def printable(text: str) -> str:
    r"""Escape the characters that a terminal would act on, so that `ESC` reads `\x1b`."""
    if text.isprintable():
        return text
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) in _UNPRINTABLE else letter
        for letter in text
    )


def shortened(text: str, width: int) -> str:
    """Cut out the middle, since generated names differ at their ends."""
    if len(text) <= width:
        return text
    head = max(width - 3, 0) // 2
    return f"{text[:head]}...{text[len(text) - max(width - 3 - head, 0) :]}"


def size(nbytes: int) -> str:
    """Return a number of bytes such as `512 B` or `1.5 MiB`."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    tenths = math.floor(nbytes * 10 / 1024**power + 0.5)  # Halves go up, as on the web page.
    return f"{tenths / 10:.{1 if power else 0}f} {_UNITS[power]}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Return `1 layer` or `2 layers`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
