"""The way from a model to a plan. Each stage takes data and returns data."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from nnplug.errors import PlanningError, within_memory
from nnplug.graphs.demand import demand
from nnplug.graphs.folding import Evaluate
from nnplug.graphs.model import Model
from nnplug.limits import require_within
from nnplug.passes.rewriting import run_passes
from nnplug.passes.simplify import simplify
from nnplug.passes.splitting import SPLITTABLE
from nnplug.plan.blueprint import Blueprint
from nnplug.planning.placement import place
from nnplug.planning.planner import lay_out
from nnplug.planning.settings import Settings
from nnplug.plugins.backend import Backend
from nnplug.readers.specialize import specialize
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
    if settings.optimizations.simplify:
        return simplify(graph, evaluate, transformers=transformers)
    # Dead layers go even so, since a backend may count on each part having a result.
    return run_passes(graph, ())


@within_memory("planning the model")
def make_plan(graph: Graph, settings: Settings) -> tuple[Blueprint, list[Backend]]:
    """Give each layer a backend, then each tensor its memory. Also return the backends used."""
    operations = sum(demand(node).operations for node in graph.nodes)
    require_within(settings.limits, "operations", operations, "a run")
    placement = place(graph, settings)
    plan = lay_out(placement, settings.optimizations, {node.name for node in graph.nodes})
    require_within(settings.limits, "memory_bytes", plan.memory.total_bytes, "a run")
    return plan, placement.used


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
