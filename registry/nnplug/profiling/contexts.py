"""The execution context in which a run, or a decoder's step, is timed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from nnplug.decoding import Decoding, host_copies
from nnplug.execution.context import ExecutionContext
from nnplug.network import Network


@contextlib.contextmanager
def borrow_context(
    network: Network, inputs: Mapping[str, Any], step: int | None, *, profiled: bool
) -> Iterator[tuple[ExecutionContext, list[Any]]]:
    """Lend a context and its buffers, for a run on these inputs or for a session's step."""
    run = None
    if step is not None:
        decoding = Decoding(network)
        inputs = decoding.at_step(host_copies(network, inputs), step)
        run = decoding.padded_run(inputs, bind=True)
    if run is None:
        with network._loaded.borrow_context(inputs, profiled=profiled) as lent:
            yield lent
        return
    with network._loaded.activity, run.pool.borrow(profiled=profiled) as context:
        context.run(run.inputs(inputs), {})
        # The cache now lies in the context, as it does between a session's steps.
        ends = run.pool.blueprint.inputs
        inside = {end.name for end in ends if end.is_resident} & set(decoding.pairs.values())
        yield context, run.inputs({name: x for name, x in inputs.items() if name not in inside})
