"""A graph's stored form, apart from any container. The reproducer's tests cover each layer."""

import json

import numpy as np
import pytest

import nnplug_spec as spec
from nnplug.graphs import stored

WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3)


def encoded():
    """A graph whose one output is a constant that no layer reads."""
    constant = spec.Tensor("w", spec.TensorInfo(WEIGHTS.shape), WEIGHTS)
    encoder = stored.Encoder()
    document = json.loads(json.dumps(encoder.graph(spec.Graph([], [], {"y": constant}))))
    return document, encoder.arrays


def test_weights_are_copied_neither_when_stored_nor_when_read():
    document, arrays = encoded()
    value = stored.Decoder(lambda name, size: arrays[name]).graph(document).outputs["y"].value
    assert np.array_equal(value, WEIGHTS) and np.shares_memory(value, WEIGHTS)


def test_an_array_of_the_wrong_size_is_refused():
    document, arrays = encoded()
    with pytest.raises(stored.StoredFormError):
        stored.Decoder(lambda name, size: arrays[name][:-4]).graph(document)
