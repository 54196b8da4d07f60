"""Time nnplug beside its peers: `python tests/benchmarks/run.py --help`."""

import contextlib
import fnmatch
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

import click

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for `support`

import language
import report
import rows
from comparison import compare
from host import MEASUREMENTS
from worker import WorkerError

from nnplug_opencl.devices import list_devices

FORMAT_VERSION = 1
ROWS = (*rows.ROWS, *language.rows())
NAMES = [*(row.name for row in ROWS), *MEASUREMENTS]
FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(epilog="\b\nRows:\n" + "\n".join(f"  {name}" for name in NAMES))
@click.argument("patterns", nargs=-1)
@click.option("--threads", type=click.IntRange(1), default=os.cpu_count(), show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=9, help="Turns for each engine.")
@click.option("--seconds", default=0.3, help="The length of a turn.")
@click.option(
    "--cold/--no-cold",
    default=True,
    help="Load with empty compile caches first; else use them as they are.",
)
@click.option(
    "--exports",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Keep the models that PyTorch exports in this folder, and use those that are there.",
)
@click.option("--read", multiple=True, type=click.File(), help="Report saved results instead.")
@click.option("--json", "json_file", type=FILE, help="Save the results.")
@click.option("--svg", "svg_file", type=FILE, help="Save a plot.")
def main(patterns, read, json_file, svg_file, **settings):
    """Measure the rows that PATTERNS name, such as cpu, gpu/resnet50* or host/overhead.

    With none, measure all but the GPU's. The tables go to standard output, as Markdown. The exit
    status is 1 if a row could not run or gave a wrong answer.
    """
    if read:
        runs = [json.load(file) for file in read]
        if any(results.get("version") != FORMAT_VERSION for results in runs):
            raise click.UsageError(f"--read takes results of format {FORMAT_VERSION}.")
    else:
        runs = [_measure(_select(patterns), json_file, **settings)]
    click.echo("\n".join(map(report.markdown, runs)), nl=False)
    if svg_file:
        svg_file.write_text(report.svg([row for results in runs for row in results["rows"]]))
    sys.exit(any(results["failed"] for results in runs))


def _select(patterns):
    chosen = [] if patterns else [name for name in NAMES if not name.startswith("gpu")]
    for pattern in patterns:
        matches = fnmatch.filter(NAMES, pattern) or fnmatch.filter(NAMES, f"{pattern}/*")
        if not matches:
            raise click.UsageError(f"no row matches {pattern}. --help lists them.")
        chosen += matches
    return chosen


def _measure(names, json_file, exports, **settings):
    rows = {row.name: row for row in ROWS}
    results = {
        "version": FORMAT_VERSION,
        "machine": _machine(),
        "rows": [],
        "host": [],
        "failed": {},
    }
    with tempfile.TemporaryDirectory() as temporary:
        exports = exports or Path(temporary)
        for name in dict.fromkeys(names):
            click.echo(f"Measuring {name}", err=True)
            try:
                if name in rows:
                    results["rows"].append(compare(rows[name], exports, **settings))
                    for peer, reason in results["rows"][-1]["absent"].items():
                        click.echo(f"  without {peer}: {reason}", err=True)
                else:
                    results["host"] += MEASUREMENTS[name](settings["rounds"], settings["seconds"])
            except (WorkerError, AssertionError, ImportError, OSError) as error:
                results["failed"][name] = str(error)
            if json_file:
                json_file.write_text(json.dumps(results, indent=1) + "\n")
    return results


def _machine():
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    devices = [f"{found.name.strip()} (driver {found.driver_version})" for found in list_devices()]
    return {
        "Processor": f"{processor}, {os.cpu_count()} cores",
        "OpenCL": ", ".join(devices) or "none",
        "Python": platform.python_version(),
    }


if __name__ == "__main__":
    main()
