"""Definitions in Python's own integers, for where a peer goes through floats or would trap."""

import numpy as np


def wrapped(values, dtype):
    """Store integers of any size as two's complement does."""
    return np.asarray(np.asarray(values, object) % 2**64, object).astype(np.uint64).astype(dtype)


def on_integers(function):
    """Return the function on arrays of one integer type."""

    def apply(*arrays):
        each = np.frompyfunc(function, len(arrays), 1)
        return wrapped(each(*(array.astype(object) for array in arrays)), arrays[0].dtype)

    return apply


def quotient(a, b):
    """Divide, rounding towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def remainder(a, b):
    return a - b * quotient(a, b)


def whole_power(x, exponent):
    """A float to an integer power, whose sign follows the exponent's last bit."""
    size = np.abs(x.astype(np.float64)) ** exponent.astype(np.float64)
    return np.where(np.signbit(x) & (exponent % 2 == 1), -size, size).astype(x.dtype)


def power(a, b):
    return pow(a, b, 2**64)
