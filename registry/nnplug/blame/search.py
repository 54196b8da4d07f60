"""`diff`: one run of a model, or the steps of a decoding, set before the judge."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
from attrs import evolve

from nnplug.arguments import PlacementPolicy
from nnplug.blame.judge import Judge
from nnplug.blame.report import DiffReport
from nnplug.conformance.tolerances import require_float_tolerance
from nnplug.decoding import Decoding, host_copies
from nnplug.execution.buffers import on_host
from nnplug.isolation.entries import Isolate
from nnplug.limits import Limits
from nnplug.network import Network
from nnplug.planning.placement import members
from nnplug.planning.settings import Optimizations
from nnplug.readers import ModelSource
from nnplug.readers.seeded import seeded_inputs
from nnplug.runtime import Runtime
from nnplug_spec import Array, BackendUnavailableError, DataType, Error, Graph
from nnplug_spec.tensors import as_shape

_Progress = Callable[[int, int], None] | None


def diff(
    model: ModelSource,
    backends: Iterable[str] | str | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    steps: int | None = None,
    shapes: Mapping[str, Iterable[SupportsIndex]] | None = None,
    pins: Mapping[str, str] | None = None,
    strict: bool = False,
    options: Mapping[str, Mapping[str, object]] | None = None,
    signature: str | None = None,
    optimizations: Optimizations | None = None,
    limits: Limits | None = None,
    isolate: Isolate | None = None,
    timeout: float | None = None,
    placement: PlacementPolicy | None = None,
    trust: bool = False,
    allow_compile: bool = True,
    plugins: Iterable[object] = (),
    plugin_folders: Iterable[str | os.PathLike[str]] = (),
    float_tolerance: float | None = None,
    reproducers: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> DiffReport:
    """Find the first layer that departs from the reference when both get the same inputs.

    It loads the model in a runtime of its own, in this process, so a stateful one starts from its
    initial state. The arguments that are not listed here are those of `nnplug.load`.

    Args:
        inputs: As for `Network.run`. By default, seeded random values.
        steps: Follow a decoder's session: `inputs` are step 0, and each of this many more steps
            takes the token that the reference finds likeliest. It stops at the first wrong step.
        float_tolerance: The relative error allowed in float32, for a backend that computes in less.
        reproducers: A folder in which to save the layer, shrunk.
        progress: Called with the units compared and their total, or else the steps.

    Raises:
        BackendUnavailableError: One of the backends cannot work here.
        Error: No layer could be compared, so a report with no divergence would mean nothing.
    """
    require_float_tolerance(float_tolerance)
    if steps is not None and (not isinstance(steps, int) or steps < 0):
        raise Error(f"steps must be a whole number, 0 or more, not {steps!r}.")
    arguments: dict[str, Any] = {
        "shapes": shapes,
        "strict": strict,
        "options": options,
        "signature": signature,
        "optimizations": optimizations,
        "limits": limits,
        "lazy": True,
        "trust": trust,
        "allow_compile": allow_compile,
    }
    with Runtime(
        plugins=plugins, plugin_folders=plugin_folders, isolate=isolate, timeout=timeout
    ) as runtime:
        network = runtime.load(
            model,
            backends,
            pins=pins,
            placement=placement,
            isolate=isolate,
            timeout=timeout,
            **arguments,
        )
        for id, reason in network._loaded.settings.unavailable.items():
            raise BackendUnavailableError(f"nothing was compared, because {id} is {reason}")
        judge = Judge(runtime, network, float_tolerance)
        if inputs is None:
            known = {name: as_shape(shape) for name, shape in (shapes or {}).items()}
            inputs = seeded_inputs(network.inputs, known, limits or Limits())
        ids = [runtime._registry.reference().backend.id, *network.plan_for(inputs).backends]
        # With the reference first, the graph is planned before any backend has adapted it.
        with runtime.load(model, ids, **arguments) as plain, contextlib.ExitStack() as stack:
            stack.callback(judge.release)
            if steps is None:
                _compare_run(judge, network, plain, inputs, progress)
            else:
                step, past = _compare_steps(judge, network, plain, inputs, steps, progress)
        report = judge.report(None if reproducers is None else Path(reproducers))
        return report if steps is None else evolve(report, step=step, past_tokens=past)


def _compare_run(
    judge: Judge, network: Network, plain: Network, inputs: Mapping[str, Any], progress: _Progress
) -> None:
    with plain._loaded.borrow_context(inputs, profiled=False) as (context, buffers):
        graph = _as_read(context.plan.graph)
        feed = _feed(graph, [on_host(buffer) for buffer in buffers])
    plain.close()
    judge.observe(graph, feed, feed, {})
    judge.release()
    judge.compare_units(progress)
    judge.require_compared(network.plan_for(inputs))
    copies = {name: np.array(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    judge.compare_outputs(functools.partial(network.run, copies))


def _compare_steps(
    judge: Judge,
    network: Network,
    plain: Network,
    first: Mapping[str, Any],
    steps: int,
    progress: _Progress,
) -> tuple[int, int]:
    """Return the last step that was compared, and the tokens before it.

    Each step is judged on the padded graph that a session runs. Backends see static shapes, so
    they must be right in the padding too. The backends and the reference each carry their own
    cache, and a real session runs beside them, to show what goes wrong only in place.
    """
    decoding, as_read = Decoding(network), Decoding(plain)
    inputs = expected = host_copies(network, first)
    widened: set[DataType] = set()
    graph_of = functools.lru_cache(maxsize=1)(_as_read)
    with network.session() as session:
        for step in range(steps + 1):
            carried = decoding.pairs.values() if step else ()
            given = {name: array for name, array in inputs.items() if name not in carried}
            if own := decoding.padded_run(inputs):
                widened |= own.widened_types()
            if run := own and as_read.padded_run(inputs):
                graph = graph_of(run.pool.blueprint.graph)
                feeds = [_feed(graph, run.inputs(each)) for each in (inputs, expected)]
                shapes = run.true_shapes()
            else:
                graph, shapes = graph_of(plain.plan_for(inputs).graph), {}
                feeds = [
                    _feed(graph, [x[t.name] for t in graph.inputs]) for x in (inputs, expected)
                ]
            judge.observe(graph, feeds[0], feeds[1], shapes)
            judge.compare_units(None)
            judge.compare_outputs(functools.partial(session.run, given), widened)
            if progress:
                progress(step + 1, steps + 1)
            if judge.has_fault or step == steps:
                break
            wanted = judge.outputs(of_reference=True)
            tokens = wanted[decoding.logits][:, -1:].argmax(-1)
            inputs = decoding.following(inputs, judge.outputs(of_reference=False), tokens)
            expected = decoding.following(expected, wanted, tokens)
    judge.require_compared(decoding.plan(inputs))
    return step, decoding.decoder.past({name: x.shape for name, x in inputs.items()}) or 0


def _as_read(planned: Graph) -> Graph:
    """Undo the reference's fusions."""
    nodes = [layer for node in planned.nodes for layer in members(node)]
    return Graph(nodes, planned.inputs, planned.outputs)


def _feed(graph: Graph, arrays: Iterable[Array | None]) -> dict[str, Array]:
    """Copy the graph's inputs. One that no layer reads may be None."""
    return {
        tensor.name: np.zeros(tensor.shape, tensor.dtype.numpy)
        if array is None
        else np.array(array, tensor.dtype.numpy, order="C")
        for tensor, array in zip(graph.inputs, arrays, strict=True)
    }
