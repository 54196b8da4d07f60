import pytest

import nnplug


@pytest.fixture(scope="module")
def runtime():
    with nnplug.Runtime() as runtime:
        yield runtime
