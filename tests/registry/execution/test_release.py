"""Payloads and shared values are released once, and before their backend closes."""

import gc
import weakref

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec

RELU = spec.Activation(spec.ActivationFunction.RELU)
FEED = {"x": np.ones(4, np.float32)}


class Resource(spec.IDeviceResource):
    def __init__(self, log, name):
        self.log, self.name = log, name

    def release(self):
        self.log.append(self.name)


class Finalized:
    """What a plugin for API 1.0 would write."""

    def __init__(self, log, name):
        weakref.finalize(self, log.append, name)


class Relu(spec.IWorkload):
    def __init__(self, info):
        self.info = info

    def execute(self):
        self.info.outputs[0].copy_in_from(np.maximum(self.info.inputs[0].map(), 0))


def compiler(log, kind=Resource, answer=None):
    class Workloads(spec.IWorkloadFactory):
        def create_workload(self, layer, info):
            info.shared("program", lambda: kind(log, "shared"))
            info.packed([], "table", lambda: kind(log, "packed"))
            return Relu(info)

        def close(self):
            log.append("workloads")

    class Backend(spec.IBackendInternal):
        def optimize_subgraph_view(self, subgraph):
            if answer:
                return answer(subgraph)
            return spec.OptimizationViews().add_precompiled(subgraph, kind(log, "payload"))

        def create_workload_factory(self, registry):
            return Workloads()

        def close(self):
            log.append("backend")

    return spec.BackendDeclaration(
        id="Acme",
        api_version=spec.BackendVersion(1, int(kind is Resource)),
        layer_support=[spec.Supports(spec.Activation)],
        tensor_handle_factories=[spec.HOST_FACTORY_ID],
        create=Backend,
    )


def relu():
    builder = spec.GraphBuilder()
    return builder.build({"y": builder.add(RELU, builder.input("x", [4]))})


def test_resources_go_after_the_workloads_though_the_plan_is_kept():
    log = []
    with nnplug.Runtime(plugins=[compiler(log)]) as runtime:
        network = runtime.load(relu(), ["Acme"])
        plan = network.plan
        network.run(FEED)
        assert log == []
        network.close()
        assert log == ["workloads", "shared", "packed", "payload"]
    assert log[4:] == ["backend"] and plan.backends == ["Acme"]


def test_the_finalizers_of_an_older_plugin_run_before_it_closes_with_no_collector():
    log = []
    gc.disable()
    try:
        with nnplug.load(relu(), ["Acme"], plugins=[compiler(log, Finalized)]) as network:
            network.run(FEED)
    finally:
        gc.enable()
    assert sorted(log[1:4]) == ["packed", "payload", "shared"] and log[4:] == ["backend"]


def test_a_payload_that_two_networks_share_lasts_until_both_close():
    log = []
    payload = Resource(log, "payload")
    plugin = compiler(log, answer=lambda s: spec.OptimizationViews().add_precompiled(s, payload))
    with nnplug.Runtime(plugins=[plugin]) as runtime:
        first, second = runtime.load(relu(), ["Acme"]), runtime.load(relu(), ["Acme"])
        first.close()
        assert "payload" not in log
        second.close()
        assert "payload" in log
    assert log.count("payload") == 1


def test_the_payload_of_an_answer_that_is_refused_is_released_at_once():
    log = []

    def twice(subgraph):
        views = spec.OptimizationViews().add_precompiled(subgraph, Resource(log, "payload"))
        return views.add_untouched(subgraph)

    with nnplug.Runtime(plugins=[compiler(log, answer=twice)]) as runtime:
        with pytest.raises(nnplug.BackendError, match="in 2 parts"):
            runtime.load(relu(), ["Acme"])
        assert log == ["payload"]


def test_a_release_that_fails_is_reported_and_stops_no_other():
    log = []

    class Failing(Resource):
        def release(self):
            super().release()
            raise OSError("the bus is gone")

    network = nnplug.load(relu(), ["Acme"], plugins=[compiler(log, Failing)])
    with pytest.raises(nnplug.BackendError, match=r"Acme failed in release.*the bus is gone"):
        network.close()
    assert log == ["workloads", "shared", "packed", "payload", "backend"]
