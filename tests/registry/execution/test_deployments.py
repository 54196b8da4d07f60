"""Signals, strange exceptions, and a default backend that fails."""

import asyncio
import signal
import sys
import warnings

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support.graphs import RELU, AnyBatch, chain, random_inputs

GRAPH = chain(RELU)
FEED = random_inputs(GRAPH)


def backend_that(action, id="Acme"):
    backend = spec.ArrayBackend(id)
    backend.implements(spec.Activation)(lambda layer, x: action(x))
    return backend


def interrupted(x):
    signal.raise_signal(signal.SIGUSR1)
    return np.maximum(x, 0)


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda action: signal.signal(signal.SIGUSR1, lambda *_: action())
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("closes", ["network", "runtime"])
def test_a_handler_that_closes_lets_the_run_finish_and_then_closes(on_signal, closes):
    runtime = nnplug.Runtime(plugins=[backend_that(interrupted)])
    network = runtime.load(GRAPH, "Acme")
    on_signal(network.close if closes == "network" else runtime.close)
    [result], [x] = network.run(FEED).values(), FEED.values()
    np.testing.assert_array_equal(result, np.maximum(x, 0))
    with pytest.raises(nnplug.Error, match="closed"):
        network.run(FEED)


def test_a_handler_that_exits_is_not_blamed_on_the_plugin(on_signal):
    with nnplug.load(GRAPH, "Acme", plugins=[backend_that(interrupted)]) as network:
        on_signal(lambda: sys.exit(3))
        with pytest.raises(SystemExit):
            network.run(FEED)


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize(
    "error",
    [
        asyncio.CancelledError(),
        GeneratorExit(),
        UnprintableError(),
        BaseExceptionGroup("both", [SystemExit(), ValueError()]),
    ],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("where", ["execute", "create", "rule"])
def test_whatever_a_plugin_raises_names_it(error, where):
    plugin = backend_that(raising(error))
    if where == "create":
        version, create = spec.BackendVersion(1, 0), raising(error)
        plugin = spec.BackendDeclaration(
            id="Acme", api_version=version, layer_support=[], create=create
        )
    elif where == "rule":
        plugin = spec.ArrayBackend("Acme")
        plugin.implements(spec.Activation, when=raising(error))(lambda layer, x: x)
    with pytest.raises(nnplug.BackendError, match=f"Acme failed.*{type(error).__name__}"):
        nnplug.load(GRAPH, "Acme", plugins=[plugin]).run(FEED)


@pytest.mark.parametrize("value", ["1.5", None, b"1", np.datetime64(1, "s"), object()])
def test_a_result_that_is_not_numbers_is_an_error(value):
    plugin = backend_that(lambda x: np.full(x.shape, value))
    with pytest.raises(nnplug.BackendError, match="not of numbers"):
        nnplug.load(GRAPH, "Acme", plugins=[plugin]).run(FEED)


def test_python_numbers_in_an_array_of_objects_are_numbers():
    plugin = backend_that(np.frompyfunc(abs, 1, 1))
    [result], [x] = nnplug.load(GRAPH, "Acme", plugins=[plugin]).run(FEED).values(), FEED.values()
    np.testing.assert_array_equal(result, abs(x))


class CannotBuild(spec.IBackendInternal):
    def create_workload_factory(self, registry):
        raise spec.Error("no compiler")


def default_backend(create):
    return spec.BackendDeclaration(
        id="OpenCL",
        api_version=spec.BackendVersion(1, 0),
        layer_support=[spec.Supports(spec.Activation), spec.Supports(spec.ElementwiseUnary)],
        create=create,
    )


@pytest.mark.parametrize(
    "create",
    [
        CannotBuild,
        raising(spec.BackendUnavailableError("no compiler")),
        raising(OSError("no compiler")),
    ],
    ids=["cannot build", "unavailable", "broken"],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_default_backend_that_fails_leaves_the_model_to_the_reference_with_one_warning(
    create, lazy
):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with nnplug.load(AnyBatch(), plugins=[default_backend(create)], lazy=lazy) as network:
            for batch in 1, 2:
                network.run({"x": np.ones((batch, 8), np.float32)})
            assert network.plan.backends == ["CpuRef"]
            assert "no compiler" in network.plan.layers[0].declined["OpenCL"]
    [warning] = seen
    assert warning.category is nnplug.BackendUnavailableWarning
    assert "runs on CpuRef" in str(warning.message) and "no compiler" in str(warning.message)


@pytest.mark.parametrize(
    "arguments", [{"backends": ["OpenCL"]}, {"strict": True}, {"pins": {"Activation": "OpenCL"}}]
)
def test_a_backend_that_was_demanded_is_not_dropped(arguments):
    with pytest.raises(nnplug.BackendError, match="no compiler"):
        nnplug.load(GRAPH, plugins=[default_backend(CannotBuild)], **arguments)


@pytest.mark.parametrize(("device", "is_host"), [(3, True), (11, True), (13, True), (2, False)])
def test_dlpack_memory_that_the_host_can_read_is_accepted(device, is_host):
    [(name, x)] = FEED.items()

    class Exported:
        __dlpack__ = staticmethod(x.__dlpack__)

        def __dlpack_device__(self):
            return device, 0

    with nnplug.load(GRAPH, "CpuRef") as network:
        if is_host:
            [result] = network.run({name: Exported()}).values()
            np.testing.assert_array_equal(result, np.maximum(x, 0))
        else:
            with pytest.raises(nnplug.InputError, match="on a device"):
                network.run({name: Exported()})
