"""Cases from a user's own model: its layers as the backend gets them, with their own constants."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import Case, Probe
from nnplug.conformance.generation.builder import make_trial
from nnplug.conformance.generation.data import FEW_PATTERNS
from nnplug.conformance.tolerances import DISCONTINUOUS, operation_of
from nnplug.errors import InputError, ModelError, PlanningError
from nnplug.isolation.serving import heartbeat
from nnplug.limits import Limits
from nnplug.readers.seeded import seeded_inputs
from nnplug_spec import Node


def model_cases(
    tested: BackendUnderTest, path: Path, rng: np.random.Generator, untried: list[str]
) -> Iterator[Case]:
    """Yield a case for each distinct form of layer, and add to `untried` what is left out."""
    with tested.open_model(path) as network:
        try:
            layers = network.plan_for(seeded_inputs(network.inputs, {}, Limits())).layers
        except (InputError, ModelError, PlanningError) as error:
            untried.append(f"all of it: {error}")
            return
    taken = [layer.node for layer in layers if layer.backend == tested.backend.id]
    forms = {_form(node): node for node in reversed(taken)}
    if left := {node.type for node in forms.values() if _needs_real_inputs(node)}:
        untried.append(f"{', '.join(sorted(left))}: no inputs can be made up. Try `nnplug diff`")
    if not taken:
        untried.append("all of it: the backend takes none of its layers")
    for node in reversed(forms.values()):
        heartbeat()
        if not _needs_real_inputs(node):
            yield Case(Probe.DENSE, (make_trial([node], rng, patterns=FEW_PATTERNS),))


def _form(node: Node) -> object:
    layer = node.type if isinstance(node.layer, spec.StandIn) else node.layer
    return layer, *((tensor.shape, tensor.dtype, tensor.is_constant) for tensor in node.inputs)


def _needs_real_inputs(node: Node) -> bool:
    """Whether made-up inputs could leave the layer's domain, or fall on one of its jumps."""
    jumps = operation_of(node.layer) in DISCONTINUOUS or isinstance(node.layer, spec.Comparison)
    is_opaque = isinstance(node.layer, spec.StandIn) or node.is_dynamic
    return is_opaque or (jumps and node.inputs[0].dtype.is_quantized)
