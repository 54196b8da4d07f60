"""Settings for libraries that take them only from environment variables, as they start."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def default_variables(**defaults: str | None) -> Iterator[None]:
    """Set, for the block alone, those of the variables that the user has not set."""
    added = {name: value for name, value in defaults.items() if value and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
