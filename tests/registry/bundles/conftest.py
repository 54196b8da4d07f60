import shutil

import onnx
import pytest

import nnplug
from support.bundles import Acme, small_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNPLUG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def acme(tmp_path):
    return Acme.install(tmp_path)


@pytest.fixture
def model(tmp_path):
    onnx.save(small_model(), tmp_path / "small.onnx")
    return tmp_path / "small.onnx"


@pytest.fixture
def make(tmp_path, cache, acme, model):
    """Compile a bundle, and leave nothing else of the work behind."""

    def make(source=model, backends=("Acme",), name="small.nnplug", **arguments):
        arguments = {"plugin_folders": [acme], "output": tmp_path / name} | arguments
        path = nnplug.compile(source, backends, **arguments)
        shutil.rmtree(cache, ignore_errors=True)
        acme.compiled()
        return path

    return make


@pytest.fixture
def bundle(make, model):
    path = make()
    model.unlink()
    return path
