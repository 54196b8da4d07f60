"""Arm NN's recorded behaviour, and exactly where ours differs."""

from collections import Counter

import pytest

import nnplug
import nnplug_spec as spec
from nnplug.planning.edges import Router
from nnplug.plugins.factory_registry import BackendFactories
from support.armnn import armnn_cases
from support.mocks import Factory, Memory

DIRECT = spec.EdgeStrategy.DIRECT_COMPATIBILITY

# What we choose instead, in the cases that show a weakness. docs/tensor-handles.md lists these.
IMPROVED = {
    "legacy_into_foreign_output": ({}, ["DirectCompatibility"] * 2),
    "no_candidate_gives_legacy": ({"in": "Cl", "b": "Cl"}, None),
    "scoring_misses_shared_factory": ({"p": "shared"}, ["DirectCompatibility"] * 3),
    "scoring_assumes_import": ({"p": "y"}, ["DirectCompatibility"] * 3),
}


def renamed(id):
    return spec.LEGACY_FACTORY_ID if id == "armnn_legacy_factory" else id


def route(case):
    registry = BackendFactories([])
    registry._is_complete = False  # The cases have factories, and no backends to register them.
    for id, factory in case["factories"].items():
        memory = Memory(
            id,
            mappable=factory["map_unmap"],
            imports=spec.MemorySource(factory["import_flags"]),
            exports=spec.MemorySource(factory["export_flags"]),
            padded_for=tuple(factory["padding_required_for"]),
            ends_only=factory["fallback_import_disabled"],
            pooled=factory["map_unmap"],
        )
        registry.register_factory(Factory(memory))
    builder, tensors, outputs = spec.GraphBuilder(), {}, {}
    source = {target: source for source, target in case["edges"]}
    for layer in case["layers"]:
        name = layer["name"]
        if layer["type"] == "Input":
            tensors[name] = builder.input(name, (1, 4))
        elif layer["type"] == "Output":
            outputs[name] = tensors[source[name]]
        else:
            tensors[name] = builder.add(spec.Softmax(), tensors[source[name]], name=name)
    graph = builder.build(outputs)
    backend = {layer["name"]: layer["backend"] for layer in case["layers"]}
    switches = nnplug.Optimizations(imports=case["import_enabled"], exports=case["export_enabled"])
    backends = {node: backend[node.name] for node in graph.nodes}
    routes = Router(graph, backends, case["backend_preferences"], registry, switches).routes()
    strategies = [
        (DIRECT if target in outputs else routes[tensors[a]].reads[backend[target]].strategy).value
        for a, target in case["edges"]
    ]
    return {name: routes[tensor] for name, tensor in tensors.items()}, strategies


@pytest.mark.parametrize("case", armnn_cases("tensor_handle_strategy"))
def test_factories_and_strategies_are_armnns_or_copy_no_more(case):
    expected = case["expected"]
    if "error" in expected:
        with pytest.raises(nnplug.PlanningError, match=r"from p \(x\) to c \(y\) is Undefined"):
            route(case)
        return
    routes, strategies = route(case)
    factories, improved = IMPROVED.get(case["name"], ({}, None))
    assert case["shows_weakness"] or case["name"] not in IMPROVED
    ours = {name: route.home.factory for name, route in routes.items()}
    theirs = {name: renamed(id) for name, id in expected["slot_factory"].items()}
    assert ours == theirs | factories
    assert strategies == (improved or expected["edge_strategy"])
    copies = sum(len(route.copies) for route in routes.values())
    assert copies <= expected["copy_layers"]
    if not case["shows_weakness"]:
        assert copies == expected["copy_layers"]
        assert Counter(strategies)["ExportToTarget"] == expected["import_layers"]
        for inserted in case.get("expected_inserted_layers", {}).get("layers", ()):
            read = routes[inserted["edge"][0]].reads[inserted["backend"]]
            assert read.slot.factory == renamed(inserted["output_factory"])


@pytest.mark.parametrize("case", armnn_cases("factory_registry"))
def test_the_factory_registry_answers_as_armnns(case):
    registry, setup = nnplug.TensorHandleFactoryRegistry(), case["setup"]
    for id in setup.get("factories", ()):
        flags = spec.MemorySource(setup.get("import_flags", {}).get(id, 0))
        registry.register_factory(Factory(Memory(id, imports=flags)))
    for pair in setup.get("pairs", ()):
        registry.register_copy_and_import_pair(*pair)
    id, *source = case["args"]
    if case["call"] == "GetMatchingImportFactoryId":
        assert registry.get_matching_import_factory_id(id) == (case["result"] or None)
    elif case.get("shows_weakness"):
        # Arm NN wants the flags to equal the source. Including it is enough.
        assert registry.get(id, *map(spec.MemorySource, source)).id == id
    else:
        assert registry.get(id, *map(spec.MemorySource, source)) is case["result"]


@pytest.mark.parametrize("case", armnn_cases("version_compatibility"))
def test_versions_compare_as_armnns(case):
    api, backend = spec.BackendVersion(*case["api"]), spec.BackendVersion(*case["backend"])
    assert backend.is_compatible_with(api) == case["compatible"]
    assert (backend == api) == case["backend_eq_api"]
    assert (backend <= api) == case["backend_le_api"]
