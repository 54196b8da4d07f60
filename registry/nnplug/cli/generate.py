"""`nnplug generate`: stream text from an exported language model."""

import math
import re
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nnplug.bundles.bundle import open_bundle
from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.options import ModelOptions, model_argument, model_options
from nnplug.cli.text.folder import ModelFolder, read_folder, unpack_folder
from nnplug.cli.text.generator import Generator, Stopwatch, sampler
from nnplug.errors import InputError
from nnplug.output.wording import counted, printable
from nnplug.planning.placement import UNPACKED
from nnplug_spec import Error

if TYPE_CHECKING:
    from nnplug.cli.text.tokenizer import Tokenizer

# All but line breaks, tabs, and the joiners that some scripts and emoji are written with.
_ESCAPABLE = re.compile("[^\n\t\u200c\u200d]+")
_STOPS = {
    "max_tokens": "stopped at --max-tokens.",
    "context": "stopped, since the model's context is full.",
}


@subcommand("generate")
@model_argument
@click.option("--prompt", required=True, metavar="TEXT", help="What to answer, or to continue.")
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    default=128,
    metavar="N",
    help="Stop after this many new tokens (128).",
)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    default=0.0,
    metavar="T",
    help="Sample at this temperature. At 0, the default, take the likeliest token.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Seeds the sampling.")
@model_options
def command(
    cli: Invocation,
    model: Path,
    prompt: str,
    max_tokens: int,
    raw: bool,
    temperature: float,
    seed: int,
    options: ModelOptions,
) -> None:
    """Stream text from MODEL, a folder that Optimum or onnxruntime-genai has exported.

    MODEL may also be one decoder's .onnx file in such a folder, or a bundle of it.
    """
    if not math.isfinite(temperature):
        raise click.BadParameter("it must be a finite number.", param_hint="--temperature")
    if options.shapes:
        raise click.BadParameter("the prompt decides the shapes here.", param_hint="--shape")
    if bundle := open_bundle(model, options.limits):
        scratch = cli.resources.enter_context(tempfile.TemporaryDirectory(prefix="nnplug-"))
        folder = unpack_folder(bundle, Path(scratch))
    else:
        folder = read_folder(model)
    tokenizer = _open_tokenizer(folder)
    given = _encode(tokenizer, folder, prompt, chat=not raw)
    first = folder.start_tokens if folder.encoder else given
    room = min(max_tokens, (folder.context or math.inf) - len(first))
    ends = {*folder.end_tokens, tokenizer.end_token}

    with cli.terminal.progress(f"Loading {model.name}"):
        start, loading = time.perf_counter(), Stopwatch()
        network = options.load(cli.runtime, bundle or folder.decoder, lazy=True)
        encoder = folder.encoder and options.load(cli.runtime, folder.encoder, lazy=True)
        loading.add(start)
        session = cli.resources.enter_context(network.session())
        generator = Generator(network, session, sampler(temperature, seed))
        if encoder:
            generator.encode(encoder, given)
        tokens = [generator.start(first)]
    if count := sum(layer.note == UNPACKED for layer in network.plan.layers):
        cli.warn(
            f"the packed weights of {counted(count, 'layer')} became floats, which takes more "
            "memory and time. `nnplug explain` shows which backend has them."
        )
    text, text_of = "", tokenizer.stream(first)
    try:
        while tokens[-1] not in ends:
            text += (piece := text_of(tokens[-1]) or "")
            _write(cli, piece)
            if len(tokens) >= room:
                break
            tokens.append(generator.next(tokens[-1]))
    finally:
        _write(cli, "\n")

    stop = "end" if tokens[-1] in ends else "max_tokens" if room == max_tokens else "context"
    if stop in _STOPS:
        cli.note(_STOPS[stop])
    cli.note(
        f"prompt: {_rate(len(given), generator.prefill)}. "
        f"Decoding: {_rate(len(tokens), generator.decode)}, on {', '.join(network.plan.backends)}."
    )
    cli.note(
        f"not in those rates: {loading.seconds:.1f} s of loading, and "
        f"{generator.planning.seconds:.1f} s of planning and compiling."
    )
    cli.emit(
        {
            "model": folder.decoder,
            "backends": [{"id": id} for id in network.plan.backends],
            "text": text,
            "tokens": tokens,
            "prompt_tokens": given,
            "finish_reason": stop,
            "prefill_tokens_per_second": generator.prefill.tokens_per_second,
            "decode_tokens_per_second": generator.decode.tokens_per_second,
            "loading_ms": 1e3 * loading.seconds,
            "planning_ms": 1e3 * generator.planning.seconds,
        }
    )


def _open_tokenizer(folder: ModelFolder) -> "Tokenizer":
    try:
        from nnplug.cli.text.tokenizer import Tokenizer
    except ImportError as error:
        raise Error(
            f"generate needs {error.name}, which is not installed. "
            "Add nnplug's extra `generate`, or run: pip install jinja2 tokenizers"
        ) from None
    return Tokenizer(folder.path)


def _encode(tokenizer: "Tokenizer", folder: ModelFolder, prompt: str, *, chat: bool) -> list[int]:
    if re.search("[\ud800-\udfff]", prompt):
        raise InputError("the prompt has bytes that are not text. Convert it to UTF-8.")
    if not (tokens := tokenizer.encode(prompt, chat=chat)):
        raise InputError("the prompt has no tokens. Give --prompt some text.")
    if folder.context and len(tokens) >= folder.context:
        raise InputError(
            f"the prompt has {counted(len(tokens), 'token')}, which leaves no room in the model's "
            f"context of {folder.context:,}. Shorten it."
        )
    return tokens


def _write(cli: Invocation, text: str) -> None:
    if not cli.json:
        cli.terminal.stdout.write(_ESCAPABLE.sub(lambda match: printable(match[0]), text))
        cli.terminal.stdout.flush()


def _rate(count: int, watch: Stopwatch) -> str:
    rate = watch.tokens_per_second
    return counted(count, "token") + (f" at {rate:,.1f} a second" if rate else "")
