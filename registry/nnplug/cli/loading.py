"""From the flags to a network that is ready, and the inputs to run it on."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from nnplug.bundles.bundle import open_bundle
from nnplug.cli.feeds.feed import Feed, grouped
from nnplug.cli.feeds.gathering import gather_feeds
from nnplug.cli.invocation import Invocation
from nnplug.cli.options import InputOptions, ModelOptions
from nnplug.compiling.samples import inputs_within_capacities
from nnplug.errors import ModelError
from nnplug.graphs.signature import TensorSpec
from nnplug.network import Network
from nnplug.plan import Plan
from nnplug.readers import read_model
from nnplug_spec import Array, Error, LayerValidationError


@frozen
class Loaded:
    """A network, its inputs, and its plan for them. It closes when the command ends."""

    network: Network
    feeds: list[Feed]
    plan: Plan

    @property
    def inputs(self) -> dict[str, Array]:
        """What `network.run` takes."""
        return {feed.name: feed.array for feed in self.feeds}


def load_network(
    cli: Invocation,
    model: Path,
    options: ModelOptions,
    inputs: InputOptions | None = None,
    *,
    bind: bool = True,
    report: bool = True,
) -> Loaded:
    """Read the model and its inputs, make up those that are not given, and plan.

    Args:
        cli: Provides the runtime, and shows progress.
        model: The model's file.
        options: How to load it.
        inputs: What to feed it. By default, seeded random values.
        bind: Also make the workloads, so that the first run compiles nothing.
        report: Say on stderr where each input came from, and what was done to it.
    """
    inputs = inputs or InputOptions()
    with cli.terminal.progress(f"Loading {model.name}") as progress, hinting_at_limit_flag():
        # The shapes reach the network through its inputs.
        network = options.load(cli.runtime, model, shapes={}, lazy=True, progress=progress)
        feeds = gather_feeds(
            inputs_within_capacities(network),
            inputs.given,
            shapes=options.shapes,
            preparation=inputs.preparation,
            seed=inputs.seed,
            limits=options.limits,
        )
        arrays = {feed.name: feed.array for feed in feeds}
        with _noting_assumptions(network, feeds):
            plan = network.plan_for(arrays)
        if bind and not plan.capacities:  # A bundle's may be padded from the first run.
            with network._loaded.borrow_context(arrays, profiled=False):
                pass
    used = {id.lower() for id in plan.backends}.union(
        id.lower() for layer in plan.layers for id in layer.declined
    )
    for flag, ids in (("--option", options.options), ("--isolate", options.isolate)):
        for id in (id for id in ids if id.lower() not in used):
            cli.warn(f"{id} is offered no layer, so its {flag} has no effect. See --backends.")
    for name, feed in grouped(feeds, lambda feed: feed.story) if report else ():
        cli.note(f'input "{name}": {feed.story}')
    for feed in feeds if report else ():
        if feed.is_made_up and feed.name in network._loaded.deciding:
            cli.warn(
                f'the value of "{feed.name}" decides what runs. Set it: --input {feed.name}=...'
            )
    return Loaded(network, feeds, plan)


def read_inputs(model: Path, options: ModelOptions) -> tuple[TensorSpec, ...]:
    """Return the inputs of a model or a bundle, and create no backend."""
    if bundle := open_bundle(model, options.limits):
        signature = options.signature or bundle.manifest.settings.signature
        return bundle.read_model(signature, options.limits).inputs
    return read_model(model, options.signature, options.limits).inputs


@contextlib.contextmanager
def hinting_at_limit_flag() -> Iterator[None]:
    """Tell the flag to a user who has met a limit."""
    try:
        yield
    except Error as error:
        if "over the limit" in str(error):
            error.add_note("The flag for that is --limit KEY=VALUE.")
        raise


@contextlib.contextmanager
def _noting_assumptions(network: Network, feeds: list[Feed]) -> Iterator[None]:
    """A model that leaves a shape open may still accept only some, and fail deep inside."""
    try:
        yield
    except (ModelError, LayerValidationError) as error:
        specs = {spec.name: spec for spec in network.inputs}
        for name, feed in grouped(feeds, lambda feed: (feed.array.shape, feed.story)):
            spec, shape = specs[feed.name], list(feed.array.shape)
            if feed.array.shape not in (spec.static_shape, spec.default_shape):
                error.add_note(
                    f'The shape of "{name}" was {"assumed to be " * feed.shape_is_assumed}'
                    f"{shape}. If the model needs another, give it with --shape {name}=..."
                )
        for feed in feeds:
            if feed.is_made_up and feed.name in network._loaded.deciding:
                error.add_note(
                    f'The value of "{feed.name}" decides the plan, and was made up. '
                    f"Give the real one with --input {feed.name}=..."
                )
        raise
