"""`nnplug bench`: time a model, whole and per layer."""

import json
from pathlib import Path

import click
from rich.table import Table

from nnplug.arguments import backend_ids
from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.loading import load_network
from nnplug.cli.options import (
    InputOptions,
    ModelOptions,
    input_options,
    model_argument,
    model_options,
)
from nnplug.cli.terminal import heading, table
from nnplug.cli.values import OutputFile, step_option
from nnplug.output.files import writing
from nnplug.output.wording import counted, printable, shortened, size
from nnplug.profiling import CopyTime, Profile, Timing, WorkloadTime, profile, time_runs

_MOST_PROFILED_RUNS = 20
_LONGEST_NAME = 48
_MOST_TYPES = 4
_TIMES = ("host ms", "device ms")

_Row = tuple[float, list[str]]
"""What a step costs, and its cells in a table."""


@subcommand("bench")
@model_argument
@model_options
@input_options
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Time this many runs.")
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Instead of --runs, go on for this long (1), and for at least 5 runs.",
)
@click.option(
    "--warmup", type=click.IntRange(0), default=3, metavar="N", help="Untimed runs first (3)."
)
@click.option(
    "--top",
    type=click.IntRange(0),
    default=15,
    metavar="N",
    help="Show the N slowest layers and copies (15). 0 shows all, in running order.",
)
@click.option(
    "--trace",
    type=OutputFile(".json"),
    metavar="FILE",
    help="Write a Chrome trace, which Perfetto opens.",
)
@step_option
def command(
    cli: Invocation,
    model: Path,
    options: ModelOptions,
    inputs: InputOptions,
    runs: int | None,
    seconds: float | None,
    warmup: int,
    top: int,
    trace: Path | None,
    step: int | None,
) -> None:
    """Time whole runs of MODEL with profiling off, then each layer and copy with it on."""
    if runs and seconds is not None:
        raise click.UsageError("give --runs or --seconds, not both.", click.get_current_context())
    loaded = load_network(cli, model, options, inputs, bind=step is None)
    for id in backend_ids(options.backends) or ():
        if id.lower() not in map(str.lower, loaded.plan.backends):
            cli.warn(f"{id} runs no layer, so these are others' times. See `nnplug explain`.")
    timing = time_runs(
        loaded.network, loaded.inputs, runs=runs, seconds=seconds, warmup=warmup, step=step
    )
    profiled_runs = min(timing.runs, _MOST_PROFILED_RUNS)
    steps = profile(loaded.network, loaded.inputs, runs=profiled_runs, step=step)

    _show_timing(cli, model.name if step is None else f"{model.name}, step {step}", timing)
    _show_backends(cli, steps)
    layers = table("layer", "type", "backend", *_TIMES, numeric=_TIMES)
    _show_slowest(cli, "Workloads", layers, list(map(_workload_row, steps.workloads)), top)
    copies = table("tensor", "route", "size", "host ms", numeric=("size", "host ms"))
    _show_slowest(cli, "Copies", copies, list(map(_copy_row, steps.copies)), top)
    if trace:
        with writing(trace) as file:
            file.write(json.dumps(steps.to_trace()).encode())
        cli.note(f"wrote {trace}. Open it in Perfetto.")
    cli.emit(
        {
            "model": model,
            "step": step,
            **timing.to_dict(),
            "profile": steps.to_dict(),
            "trace": trace,
        }
    )


def _show_timing(cli: Invocation, title: str, timing: Timing) -> None:
    fastest, low, high, slowest = (_ms(timing.percentile_ms(p)) for p in (0, 10, 90, 100))
    runs = counted(timing.runs, "run")
    cli.print(heading(f"{printable(title)}: {_ms(timing.median_ms)} ms, the median of {runs}"))
    cli.print(f"  80% took {low} to {high} ms; fastest {fastest}, slowest {slowest}")


def _show_backends(cli: Invocation, steps: Profile) -> None:
    rows = table("backend", "layers", *_TIMES, "counters, per run", numeric=("layers", *_TIMES))
    for backend in steps.backends:
        counters = ", ".join(f"{name} {n:,.10g}" for name, n in backend.counters.items())
        times = _ms(backend.host_ms), _ms(backend.device_ms)
        rows.add_row(backend.id, str(backend.layers), *times, printable(counters))
    if steps.copies:
        rows.add_row("(copies)", "", _ms(sum(step.host_ms for step in steps.copies)), "", "")
    cli.section(f"With profiling on: {_ms(steps.median_ms)} ms", rows)


def _show_slowest(cli: Invocation, title: str, rows: Table, steps: list[_Row], top: int) -> None:
    shown = sorted(steps, key=lambda step: -step[0])[:top] if top else steps
    for _, cells in shown:
        rows.add_row(*cells)
    if len(shown) < len(steps):
        title += f": the slowest {len(shown)} of {len(steps)} (--top 0 shows all)"
    if shown:
        cli.section(title, rows)


def _workload_row(step: WorkloadTime) -> _Row:
    types, times = step.types, (_ms(step.host_ms), _ms(step.device_ms))
    what = " + ".join(types) if len(types) <= _MOST_TYPES else counted(len(types), "layer")
    cost = step.host_ms if step.device_ms is None else step.device_ms
    return cost, [_short(step.layers[0]), printable(what), step.backend, *times]


def _copy_row(step: CopyTime) -> _Row:
    route = printable(f"{step.source_factory} -> {step.target_factory}")
    return step.host_ms, [_short(step.tensor), route, size(step.bytes), _ms(step.host_ms)]


def _short(name: str) -> str:
    return printable(shortened(name, _LONGEST_NAME))


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
