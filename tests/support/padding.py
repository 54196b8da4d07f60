"""Padding that would spoil any result it reached, and runs that must be padded and right."""

import contextlib
from unittest import mock

import numpy as np

from nnplug.execution import padded
from nnplug.lengths.padder import Padder, padded_axes
from support.ort import OnnxRuntime, as_source


def poison(dtype, is_low):
    """The value of a type that does most harm. One of two, so that both maxima and minima show."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if is_low else np.iinfo(dtype).max
    return not is_low if dtype.kind == "b" else np.inf if is_low else np.nan


@contextlib.contextmanager
def poisoned(is_low=False, inside=True):
    """Put poison in the padding of every input and, if `inside`, of every layer's result."""
    fit = Padder.fit

    def padded_to(array, shape):
        result = np.full(shape, poison(array.dtype, is_low), array.dtype)
        result[tuple(map(slice, array.shape))] = array
        return result

    def fit_and_poison(op, x, shape):
        x = fit(op, x, shape)
        for axis in padded_axes(shape) if inside else ():
            value = np.array(poison(x.dtype.numpy, is_low), x.dtype.numpy)
            filler = op.constant(value, quantization=x.info.quantization)
            x = op.select(op.valid(shape[axis], axis, len(shape)), x, filler)
        return x

    with (
        mock.patch.object(padded, "padded_to", padded_to),
        mock.patch.object(Padder, "fit", fit_and_poison),
        np.errstate(all="ignore"),
    ):
        yield


def feed_for(network, seed=0, **lengths):
    """Seeded inputs, given each named length. Integers are small, and some are negative."""
    rng, feed = np.random.default_rng([seed, *lengths.values()]), {}
    for spec in network.inputs:
        shape, dtype = [lengths.get(n, n) for n in spec.shape], spec.dtype.numpy
        values = rng.normal(0, 20 if dtype.kind in "iu" else 1, shape)
        feed[spec.name] = np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)
    return feed


def assert_same(actual, expected, tolerance=1e-4):
    """Compare each element, so that one wrong row at the edge of the padding shows."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        relative = tolerance if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            got.astype(float), wanted.astype(float), relative, tolerance, err_msg=name
        )


class Pair:
    """A model on nnplug and on a peer."""

    def __init__(self, runtime, model, peer=OnnxRuntime, backends=("CpuRef",), **options):
        self.network = runtime.load(as_source(model), backends=list(backends), **options)
        self.peer = peer(model)

    def check(self, feed=None, tolerance=1e-4, **lengths):
        """Compare on inputs of these lengths. `feed` has any that must not be drawn at random."""
        return self.compare(feed_for(self.network, **lengths) | (feed or {}), tolerance)

    def compare(self, feed, tolerance=1e-4):
        """Run both, compare, and return nnplug's plan."""
        assert_same(self.network.run(feed), self.peer.run(feed), tolerance)
        return self.network.plan
