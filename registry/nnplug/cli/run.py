"""`nnplug run`."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import click
import numpy as np

from nnplug.cli.feeds.labels import Labels, best_classes, read_labels, score_rows
from nnplug.cli.feeds.saving import save_arrays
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
from nnplug.cli.values import PATH, OutputFile
from nnplug.errors import InputError
from nnplug.graphs.signature import TensorSpec
from nnplug.output.documents import array_document
from nnplug.output.wording import counted, printable, shortened
from nnplug_spec import Array, TensorInfo

_DEFAULT_TOP = 5
_VALUES_SHOWN = 12
_VALUES_IN_JSON = 1024
_ROWS_SHOWN = 8


@subcommand("run")
@model_argument
@input_options
@click.option(
    "--output",
    metavar="FILE",
    type=OutputFile(".npz", ".npy"),
    help="Save the outputs as .npz, each under its own name, or the only one as .npy.",
)
@click.option(
    "--labels",
    metavar="FILE",
    type=PATH,
    help="Print the best classes, with the names in FILE.",
)
@click.option(
    "--top", type=click.IntRange(0), metavar="N", help="How many classes (5). 0 shows all."
)
@model_options
def command(
    cli: Invocation,
    model: Path,
    inputs: InputOptions,
    output: Path | None,
    labels: Path | None,
    top: int | None,
    options: ModelOptions,
) -> None:
    """Run a model or a bundle once. Without --input, its inputs are seeded random values."""
    names = read_labels(labels) if labels else None
    loaded = load_network(cli, model, options, inputs)
    with cli.terminal.progress("Running"):
        results = loaded.network.run(loaded.inputs)
    real = {spec.name: _real(results[spec.name], spec) for spec in loaded.network.outputs}
    top = _DEFAULT_TOP if names and top is None else top
    classes = [] if top is None else _classify(cli, real, names, top)
    renamed = save_arrays(output, results) if output else {}

    shares = Counter(layer.backend for layer in loaded.plan.layers)
    where = ", ".join(f"{counted(count, 'layer')} on {id}" for id, count in shares.items())
    cli.print(heading(printable(f"{model.name}: {where or 'no layers'}")))
    outputs = table("output", "type", "values")
    for spec in loaded.network.outputs:
        array = results[spec.name]
        values = _preview(real[spec.name]) + (" (dequantized)" if spec.quantization else "")
        outputs.add_row(printable(spec.name), f"{array.dtype}{list(array.shape)}", values)
    cli.print(outputs)
    _show_classes(cli, classes)
    if output:
        cli.note(f"saved {counted(len(results), 'output')} in {output}")
    for name, key in renamed.items():
        cli.warn(f'the output "{name}" is saved as "{key}", since .npz cannot hold its name.')
    cli.emit(
        {
            "model": model,
            "backends": [{"id": id, "layers": count} for id, count in shares.items()],
            "inputs": [feed.to_dict() for feed in loaded.feeds],
            "outputs": [_describe(results[spec.name], spec) for spec in loaded.network.outputs],
            "transfers": [attrs.asdict(transfer) for transfer in results.transfers],
            "classes": classes,
            "output": output,
        }
    )


def _real(array: Array, spec: TensorSpec) -> Array:
    if spec.quantization:
        return TensorInfo(array.shape, spec.dtype, spec.quantization).dequantize(array)
    return array.astype(np.float64) if spec.dtype.is_float else array


def _preview(values: Array) -> str:
    form = ".4g" if values.dtype.kind == "f" else ""
    if values.size <= _VALUES_SHOWN:
        return " ".join(format(value, form) for value in values.ravel().tolist()) or "empty"
    finite = values[np.isfinite(values)]
    facts = [f"{values.size - finite.size:,} not finite"] if finite.size < values.size else []
    if finite.size:
        low, high = format(finite.min(), form), format(finite.max(), form)
        facts.insert(0, f"{low} to {high}, mean {finite.mean():.4g}")
    return ", ".join(facts)


def _describe(array: Array, spec: TensorSpec) -> dict[str, Any]:
    described = array_document(spec.name, array.shape, array.dtype, spec.quantization)
    return described | {"values": array if array.size <= _VALUES_IN_JSON else None}


def _classify(
    cli: Invocation, outputs: Mapping[str, Array], labels: Labels | None, top: int
) -> list[dict[str, Any]]:
    """Rank the classes of each row of each output that the labels fit."""
    rankings = []
    for name, array in outputs.items():
        if (rows := score_rows(array.astype(np.float64))) is None:
            continue
        if (fitted := labels.for_classes(rows.shape[1]) if labels else ({}, None)) is None:
            continue
        names, assumption = fitted
        if assumption:
            cli.note(assumption)
        for number, row in enumerate(rows):
            best = best_classes(row, top or row.size)
            ranked = [{"index": i, "label": names.get(i), "score": row[i]} for i in best]
            rankings.append({"output": name, "row": number, "top": ranked})
    if not rankings:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
        if labels is None:
            raise InputError(f"no output is a list of class scores: {shapes}. Leave --top out.")
        first = labels.names[min(labels.names)]
        raise InputError(
            f"the {len(labels.names):,} labels fit none of the outputs: {shapes}. "
            f'The first is "{shortened(first, 40)}". Give one label for each class, and no title.'
        )
    return rankings


def _show_classes(cli: Invocation, rankings: list[dict[str, Any]]) -> None:
    for ranking in rankings[:_ROWS_SHOWN]:
        which = f" of {ranking['output']}, row {ranking['row']}" if len(rankings) > 1 else ""
        is_labelled = any(entry["label"] for entry in ranking["top"])
        rows = table("score", "class", "label" * is_labelled, numeric=("score", "class"))
        for entry in ranking["top"]:
            label = printable(entry["label"] or "")
            rows.add_row(f"{entry['score']:.4f}", str(entry["index"]), label)
        cli.section(printable(f"Best classes{which}"), rows)
    if len(rankings) > _ROWS_SHOWN:
        cli.print(f"  and {len(rankings) - _ROWS_SHOWN:,} more rows, which --json gives")
