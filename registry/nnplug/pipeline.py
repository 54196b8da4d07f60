"""The way from a model to a plan. Each stage takes data and returns data."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

from attrs import evolve

from nnplug.errors import PlanningError, within_memory
from nnplug.graphs.demand import demand
from nnplug.graphs.folding import Evaluate, FoldingBuilder
from nnplug.graphs.model import Model
from nnplug.graphs.symbolic import sized
from nnplug.graphs.symbols import hint
from nnplug.graphs.tracer import Tracer
from nnplug.lengths.carrying import resident_inputs, with_indices_as_outputs
from nnplug.lengths.padding import pad_graph
from nnplug.lengths.stages import Stage, split_stages
from nnplug.lengths.tracing import Symbols, Trace
from nnplug.limits import require_within
from nnplug.passes.rewriting import run_passes
from nnplug.passes.simplify import simplify
from nnplug.passes.splitting import SPLITTABLE
from nnplug.passes.tidying import TIDYING
from nnplug.plan.blueprint import Blueprint
from nnplug.planning.capacity import restrict
from nnplug.planning.measured import measured_restrictions
from nnplug.planning.placement import place
from nnplug.planning.planner import lay_out
from nnplug.planning.restrictions import Restrictions
from nnplug.planning.settings import Settings
from nnplug.plugins.backend import Backend, release_resources
from nnplug.readers.specialize import specialize, trace
from nnplug_spec import Array, Graph, Shape


@within_memory("planning the model")
def prepare_graph(
    model: Model,
    shapes: Sequence[Shape],
    values: Mapping[str, Array],
    settings: Settings,
    evaluate: Evaluate,
    *,
    transformers: bool = True,
) -> Graph:
    """Translate the model for these inputs, and simplify it. No backend has a say yet."""
    graph = specialize(model, shapes, values, evaluate, settings.limits, settings.is_claimed)
    return _simplified(graph, model, settings, evaluate, transformers)


@within_memory("planning the model")
def make_plan(graph: Graph, settings: Settings) -> tuple[Blueprint, list[Backend]]:
    """Give each layer a backend, then each tensor its memory. Also return the backends used."""
    operations = sum(demand(node).operations for node in graph.nodes)
    require_within(settings.limits, "operations", operations, "a run")
    restrictions = Restrictions()
    if settings.stopwatch:
        restrictions = measured_restrictions(graph, settings, settings.stopwatch, _fitting_plan)
    return _fitting_plan(graph, settings, restrictions)


def plan_model(
    prepare: Callable[..., Graph], settings: Settings
) -> tuple[Blueprint, list[Backend]]:
    """Plan the graph that `prepare` gives, which takes `prepare_graph`'s keyword.

    A pin may name a layer that recognition has removed, and strict backends may take an exporter's
    spelling of a layer but not ours. The model is then planned as it is spelled.
    """
    try:
        return make_plan(prepare(), settings)
    except PlanningError:
        pinned = {key.lower() for key in settings.pins}
        is_demanded = any(layer.__name__.lower() in pinned for layer in SPLITTABLE)
        if (pinned or settings.last_resort is None) and not is_demanded:
            with contextlib.suppress(PlanningError):
                return make_plan(prepare(transformers=False), settings)
        raise


@within_memory("planning the model")
def trace_model(
    model: Model,
    symbols: Symbols,
    make_tracer: Callable[[], Tracer],
    settings: Settings,
    evaluate: Evaluate,
    *,
    checks_indices: bool,
) -> Trace:
    """Do as `prepare_graph` does, with symbols for the lengths that vary. Cut it into stages."""

    def make_builder() -> FoldingBuilder:
        return FoldingBuilder(
            evaluate,
            settings.limits,
            model.shared_constants,
            is_claimed=lambda *nodes: settings.is_claimed(*(sized(n, hint) for n in nodes)),
            tracer=make_tracer(),
        )

    with symbols.space.reporting_pins():
        graph, tracer = trace(model, *symbols.inputs(model.inputs), make_builder)
        with symbols.space.optimizing():
            graph = _simplified(graph, model, settings, evaluate, transformers=True)
    graph, tables = with_indices_as_outputs(graph) if checks_indices else (graph, {})
    return Trace(symbols, split_stages(graph, tracer.measured, symbols.space), tables)


@within_memory("planning the model")
def plan_stage(
    model: Model,
    stage: Stage,
    capacities: Sequence[int],
    carry: Collection[tuple[str, str]],
    settings: Settings,
    evaluate: Evaluate,
) -> tuple[Blueprint, list[Backend]]:
    """Pad a stage to these capacities, and plan it. `carry` pairs a session's ends."""
    builder = FoldingBuilder(evaluate, settings.limits, model.shared_constants)
    padded = pad_graph(
        stage.graph, stage.ladder.extents(capacities), builder, settings.needs_static
    )
    graph = run_passes(padded.graph, TIDYING if settings.optimizations.simplify else ())
    resident = dict.fromkeys(padded.run_time) | resident_inputs(graph, carry)
    plan, backends = make_plan(graph, evolve(settings, resident=resident))
    described = stage.ladder.describe(capacities)
    return evolve(plan, run_time=padded.run_time, capacities=described), backends


def _fitting_plan(
    graph: Graph, settings: Settings, restrictions: Restrictions
) -> tuple[Blueprint, list[Backend]]:
    """Place the graph, and again with more restrictions for as long as a memory is too small."""
    while True:
        owner = object()
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(release_resources, owner, settings.backends)
            placement = place(graph, settings, restrictions, owner)
            plan = lay_out(placement, settings, {node.name for node in graph.nodes})
            if not restrict(plan, placement, restrictions):
                require_within(settings.limits, "memory_bytes", plan.memory.total_bytes, "a run")
                if settings.on_answer:
                    for answer in placement.answers:
                        settings.on_answer(*answer)
                unless_kept.pop_all()
                return plan, placement.used
        del placement, plan  # An older plugin's payloads are freed by their finalizers.


def _simplified(
    graph: Graph, model: Model, settings: Settings, evaluate: Evaluate, transformers: bool
) -> Graph:
    if not settings.optimizations.simplify:
        # Dead layers go even so, since a backend may count on each part having a result.
        return run_passes(graph, ())
    return model.shared_constants.share_all(simplify(graph, evaluate, transformers=transformers))
