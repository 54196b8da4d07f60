"""`nnplug demo`."""

from collections.abc import Mapping, Sequence
from typing import Any

import click
from rich.text import Text

from nnplug import demo
from nnplug.cli.backends import status_table
from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.options import parse_backends
from nnplug.cli.plan_view import PlanView
from nnplug.cli.report.backend import describe_entry
from nnplug.cli.terminal import heading, table
from nnplug.network import Network
from nnplug.planning.preferences import DEFAULT_BACKEND
from nnplug.plugins.registry import BackendStatus, Entry
from nnplug.profiling import time_runs
from nnplug.runtime import DEFAULT_REFERENCE
from nnplug_spec import Array

_TIMED_RUNS = 50
_BAR_WIDTH = 30
_SHADES = " \u2591\u2592\u2593\u2588"
_ASCII_SHADES = " .+#@"


@subcommand("demo")
@click.option(
    "--digit", type=click.IntRange(0, 9), default=3, metavar="N", help="Which sample to read."
)
@click.option(
    "--backends",
    multiple=True,
    metavar="A,B",
    callback=parse_backends,
    help="Split the model across these, best first.",
)
def command(cli: Invocation, digit: int, backends: str | None) -> None:
    """Read a handwritten digit with a small bundled model, split across backends. Offline."""
    runtime, image = cli.runtime, demo.sample(digit)
    inputs = {demo.INPUT: image[None, None]}
    (toy,) = runtime.register(demo.toy_backend())
    named = [
        runtime._registry.entry(id.strip()) for id in (backends or "").split(",") if id.strip()
    ]
    reports = [_report(cli, entry, entry in named) for entry in runtime._registry.entries]
    ready = [report["id"] for report in reports if report["status"] == BackendStatus.READY]
    cli.print(heading("Backends"))
    cli.print(status_table(reports))

    fast = DEFAULT_BACKEND if DEFAULT_BACKEND in ready else DEFAULT_REFERENCE
    split = [entry.id for entry in named] or [toy, fast]
    network = _load(cli, split)
    cli.section(
        f"Placement, with the preference {', '.join(split)}", PlanView(network.plan).outline()
    )

    probabilities = network.run(inputs)[demo.OUTPUT][0]
    answer = int(probabilities.argmax())
    cli.section(
        f"A handwritten {digit}, which the model never saw",
        _drawing(image, probabilities, cli.terminal.stdout.encoding),
    )
    cli.print(Text(f"  Answer: {answer} ({probabilities[answer]:.1%})", style="bold"))

    timings = [_timed(_load(cli, [id]), inputs) for id in ready if id != toy and [id] != split]
    timings.append(_timed(network, inputs))
    rows = table("backends", "answer", "time", numeric=("answer", "time"))
    for timing in timings:
        where = " + ".join(timing["backends"])
        rows.add_row(where, str(timing["answer"]), f"{timing['median_ms']:.3f} ms")
    cli.section(f"Time for one image, the median of {_TIMED_RUNS} runs", rows)
    cli.print()
    cli.print(Text(f"Data: {demo.CREDIT}.", style="dim"))
    cli.print(
        "Next: `nnplug explain MODEL` places your model, and `nnplug new ID` starts a backend."
    )
    cli.emit(
        {
            "backends": reports,
            "layers": network.plan.to_dict()["layers"],
            "digit": digit,
            "answer": answer,
            "probabilities": probabilities,
            "timings": timings,
        }
    )


def _report(cli: Invocation, entry: Entry, is_named: bool) -> dict[str, Any]:
    """Open the bundled backends. A third-party plugin is not imported unless it is named."""
    advice = f"not loaded. Try it: nnplug demo --backends {entry.id}"
    report = describe_entry(entry) | {"status": "installed", "reason": advice}
    if is_named or entry.refusal or entry.source is None or entry.source.project == "nnplug":
        found = cli.runtime._registry.status(entry)
        report |= {"status": found.status, "reason": found.reason, "device": found.device or None}
        report["description"] = (entry.declaration and entry.declaration.description) or None
    return report


def _load(cli: Invocation, backends: Sequence[str]) -> Network:
    with cli.terminal.progress(f"Compiling for {', '.join(backends)}") as progress:
        return cli.runtime.load(demo.model(), backends, progress=progress)


def _timed(network: Network, inputs: Mapping[str, Array]) -> dict[str, Any]:
    answer = network.run(inputs)[demo.OUTPUT].argmax()
    median = time_runs(network, inputs, runs=_TIMED_RUNS, warmup=0).median_ms
    return {"backends": network.plan.backends, "answer": answer, "median_ms": median}


def _drawing(image: Array, probabilities: Array, encoding: str | None) -> Text:
    """The image, with a bar for each digit's probability beside it."""
    shades = _SHADES if (encoding or "utf-8").lower().startswith("utf") else _ASCII_SHADES
    pixels = ["".join(shades[round(ink * (len(shades) - 1))] * 2 for ink in row) for row in image]
    lines = []
    for digit, (row, chance) in enumerate(zip(["", *pixels, ""], probabilities, strict=True)):
        bar = shades[-1] * round(chance * _BAR_WIDTH)
        lines.append(
            Text.assemble(f"  {row:16}   ", (f"{digit} {chance:6.1%} ", "dim"), (bar, "blue"))
        )
    return Text("\n").join(lines)
