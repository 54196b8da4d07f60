"""`nnplug compile`."""

from pathlib import Path
from typing import Any

import attrs
import click

from nnplug.bundles.bundle import SUFFIX, compiled_folder, open_bundle
from nnplug.cli.feeds.gathering import gather_feeds
from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.loading import hinting_at_limit_flag, read_inputs
from nnplug.cli.options import ModelOptions, compile_options, model_argument
from nnplug.cli.terminal import heading
from nnplug.cli.text.folder import read_folder
from nnplug.cli.values import OutputFile
from nnplug.compiling import compiler
from nnplug.errors import ModelError
from nnplug.output.wording import counted, printable, size
from nnplug_spec import Array, Shape

_MOST_SHAPES_SHOWN = 4


@subcommand("compile")
@model_argument
@click.option(
    "--output",
    required=True,
    type=OutputFile(SUFFIX),
    metavar="FILE",
    help="The bundle, a .nnplug.",
)
@click.option(
    "--input",
    "given",
    multiple=True,
    metavar="NAME=FILE",
    help="The value of an input that decides the model's structure, such as sr=16000.",
)
@compile_options
def command(
    cli: Invocation,
    model: Path,
    output: Path,
    given: tuple[str, ...],
    shape_sets: list[dict[str, Shape]],
    capacities: dict[str, Shape],
    options: ModelOptions,
) -> None:
    """Write a bundle: one file with MODEL, these settings, and what the backends compile.

    Every command takes it in place of the model. MODEL may be a language model's folder, or an
    earlier bundle.
    """
    model = _decoder_in(model) if model.is_dir() else model
    arguments: dict[str, Any] = attrs.asdict(options, recurse=False)
    del arguments["shapes"], arguments["trust"], arguments["allow_compile"]
    with cli.terminal.progress(f"Compiling {model.name}") as progress, hinting_at_limit_flag():
        compiler.compile(
            model,
            **arguments,
            shapes=shape_sets or None,
            output=output,
            capacities=capacities or None,
            inputs=_inputs(model, options, given),
            plugin_folders=cli.plugin_folders,
            progress=progress,
        )
        bundle = open_bundle(output, options.limits)
    assert bundle is not None, "it is named like one"
    saved, nbytes, backends = bundle.manifest.settings, output.stat().st_size, []
    cli.print(heading(printable(f"{output}: {size(nbytes)}")))
    for build in bundle.manifest.backends:
        parts = bundle.folder(compiled_folder(build.id)).values()
        if parts or build.id in (*saved.backends, *saved.pins.values()):
            total = sum(map(len, parts))
            backends.append(
                {"id": build.id, "device": build.device, "parts": len(parts), "bytes": total}
            )
            device = f", for {build.device}" if build.device else ""
            held = f"{counted(len(parts), 'compiled part')} of {size(total)}{device}"
            cli.print(printable(f"  {build.id}: {held if parts else 'no compiled parts'}"))
    for shapes in saved.shapes:
        shown = [f"{name} {shape}" for name, shape in shapes.items()]
        shown[_MOST_SHAPES_SHOWN:] = ["..."] * (len(shown) > _MOST_SHAPES_SHOWN)
        cli.print(printable(f"  shapes: {', '.join(shown) or 'no inputs'}"))
    for name, each in saved.capacities.items():
        cli.print(printable(f"  capacities of {name}: {', '.join(map(str, each))}"))
    about = {"backends": backends, "shapes": saved.shapes, "capacities": saved.capacities}
    cli.emit({"path": output, "bytes": nbytes, **about})


def _decoder_in(path: Path) -> Path:
    folder = read_folder(path)
    if folder.encoder:
        raise ModelError(
            f"{path} has an encoder and a decoder, and a bundle holds one model. Compile each file."
        )
    return folder.decoder


def _inputs(model: Path, options: ModelOptions, given: tuple[str, ...]) -> dict[str, Array]:
    if not given:
        return {}
    specs = read_inputs(model, options)
    if not any(text.startswith(f"{spec.name}=") for spec in specs for text in given):
        named = specs  # One file may hold them all.
    else:
        named = tuple(s for s in specs if any(text.startswith(f"{s.name}=") for text in given))
    feeds = gather_feeds(named, given, limits=options.limits)
    return {feed.name: feed.array for feed in feeds if not feed.is_made_up}
