from pathlib import Path

import pytest

import nnplug


@pytest.fixture
def project():
    return Path(__file__).parents[3] / "plugins" / "sample_npu"


@pytest.fixture
def runtime(project, tmp_path):
    """Knows the sample from its folder, has imported it, and starts with an empty cache."""
    with nnplug.Runtime(plugin_folders=[project], cache_folder=tmp_path / "cache") as runtime:
        runtime._registry.declaration(runtime._registry.entry("SampleNpu"))
        yield runtime
