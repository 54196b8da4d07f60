"""Time `torch.compile(backend="nnplug")`: `python tests/benchmarks/torch_compile.py --help`."""

import collections
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for `support`

from comparison import _CACHE_VARIABLES, _SETTLING_SECONDS, _THREAD_VARIABLES
from engines import time_calls

from support.models import assert_agrees
from support.pages import DOCS

ENGINES = {
    "eager": None,
    "inductor": None,
    "nnplug": {"backends": ["OpenCL"]},
    "plugin": {"backends": ["Pointwise", "OpenCL"], "plugin_folders": [DOCS / "examples"]},
}
NEW_TOKENS = 16


# Each row returns a module, and a function that calls it and gives one tensor.
def tiny(torch):
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), torch.randn(1, 8)
    return module, lambda: module(x)


def resnet18(torch):
    import timm

    module, x = timm.create_model("resnet18.a1_in1k", pretrained=True), torch.randn(1, 3, 224, 224)
    return module, lambda: module(x)


def minilm(torch):
    module = _pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(1000, 30000, (1, 128))
    mask = torch.ones_like(tokens)
    return module, lambda: module(input_ids=tokens, attention_mask=mask).last_hidden_state


def distilgpt2(torch):
    module = _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2")
    tokens = torch.randint(1000, 30000, (1, 12))
    settings = {
        "attention_mask": torch.ones_like(tokens),
        "do_sample": False,
        "min_new_tokens": NEW_TOKENS,
        "max_new_tokens": NEW_TOKENS,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return module, lambda: torch.cat(module.generate(tokens, **settings).logits)


def vit(torch):
    module = _pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224")
    x = torch.randn(1, 3, 224, 224)
    return module, lambda: module(x).logits


def whisper(torch):
    module, x = _pretrained("AutoModel", "openai/whisper-tiny").encoder, torch.randn(1, 80, 3000)
    return module, lambda: module(x).last_hidden_state


def _pretrained(kind, name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name)


ROWS = {row.__name__: row for row in (tiny, resnet18, minilm, distilgpt2, vit, whisper)}

# The state of an engine's process.
_call = None
_spent = collections.Counter()


def _timed(name, function):
    def timed(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        _spent[name] += time.perf_counter() - start
        _spent[f"{name} calls"] += 1
        return result

    return timed


def _nnplug_backend():
    """nnplug's backend, with a clock round each graph and another round each network's run."""
    from nnplug import Network
    from nnplug.pytorch import FallbackWarning
    from nnplug.pytorch.backend import compile_graph

    warnings.simplefilter("error", FallbackWarning)
    Network.run = _timed("run", Network.run)
    return lambda *arguments, **named: _timed("graph", compile_graph(*arguments, **named))


def _start(row, engine):
    """Return the seconds from `torch.compile` to the first result, and that result."""
    global _call
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    module, _call = ROWS[row](torch)
    module.eval()
    start = time.perf_counter()
    if engine != "eager":
        backend = _nnplug_backend() if ENGINES[engine] else engine
        module.forward = torch.compile(module.forward, backend=backend, options=ENGINES[engine])
    result = _call()
    seconds = time.perf_counter() - start
    _call()  # A second call may still compile, for lengths that the first has shown to vary.
    return seconds, result.numpy()


def _turn(seconds):
    """Return, for each call, its time and what was spent round each run: by nnplug, and in all."""
    clocks = []

    def call(_):
        _spent.clear()
        _call()
        clocks.append([_spent["graph"], _spent["run"], _spent["run calls"] or np.nan])

    time_calls(call, None, seconds / 4)
    clocks.clear()
    total = np.array(time_calls(call, None, seconds))
    graph, run, runs = np.transpose(clocks)
    return np.transpose([total, (graph - run) / runs, (total - run) / runs])


def _measure(row, engines, rounds, seconds):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers, firsts, answers = {}, {}, {}
        for engine in engines:
            for name in (*_CACHE_VARIABLES, "TORCHINDUCTOR_CACHE_DIR"):
                os.environ[name] = str(folder / engine / name)
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            workers[engine] = stack.enter_context(worker)
            firsts[engine], answers[engine] = worker.submit(_start, row, engine).result()
            assert_agrees({engine: answers[engine]}, {engine: answers["eager"]})
        turns = {engine: [] for engine in engines}
        for _ in range(rounds):
            for engine, worker in workers.items():
                time.sleep(_SETTLING_SECONDS)
                turns[engine].append(worker.submit(_turn, seconds).result())
    medians = {engine: np.median(np.concatenate(turns[engine]), axis=0) for engine in engines}
    for engine, (total, *added) in medians.items():
        cells = [
            f"{firsts[engine]:.2f}",
            f"{1e3 * total:.3f}",
            f"{total / medians['eager'][0]:.2f}",
        ]
        cells += [f"{1e6 * each:.0f}" if ENGINES[engine] else "" for each in added]
        click.echo(f"| {' | '.join([row, engine, *cells])} |")


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option(
    "--engine",
    "engines",
    multiple=True,
    type=click.Choice(list(ENGINES)[1:]),
    default=["inductor", "nnplug"],
    help="What to compare with eager PyTorch. `nnplug` is OpenCL, and `plugin` has the README's "
    "backend in front of it. By default, inductor and nnplug.",
)
@click.option("--threads", type=click.IntRange(1), default=os.cpu_count(), show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, help="Turns for each engine.")
@click.option("--seconds", default=1.0, help="The length of a turn.")
def main(rows, engines, threads, rounds, seconds):
    """Measure these models, or all, and print a Markdown table. They need transformers and timm.

    Each engine has its own process and empty compile caches, and must agree with eager PyTorch.
    The last two columns are the time round each `network.run`: that of nnplug's front end, and
    that together with Dynamo's guards and the model's own Python.
    """
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    click.echo("| Model | Engine | First result, s | Call, ms | To eager | Adds, us | In all, us |")
    click.echo("|---|---|--:|--:|--:|--:|--:|")
    for row in rows or ROWS:
        _measure(row, ["eager", *dict.fromkeys(engines)], rounds, seconds)


if __name__ == "__main__":
    main()
