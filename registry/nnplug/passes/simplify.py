"""What happens to every graph before any backend sees it."""

from nnplug.graphs.folding import Evaluate
from nnplug.graphs.stand_ins import is_foldable
from nnplug.passes.absorbing import ABSORBING
from nnplug.passes.attention import ATTENTION
from nnplug.passes.duplicates import share_side_inputs
from nnplug.passes.recognising import RECOGNISING
from nnplug.passes.rewriting import Replacement, Sweep, rewrites, run_passes
from nnplug.passes.rms import RMS
from nnplug.passes.rotary import ROTARY
from nnplug.passes.tidying import TIDYING
from nnplug_spec import LAYER_TYPES, Graph, Layer, Node, Tensor


def simplify(graph: Graph, evaluate: Evaluate, *, transformers: bool = True) -> Graph:
    """Return a graph with the same inputs and results, in fewer and larger layers.

    Without `transformers`, spelled-out attention, rotary embedding and RMS normalization stay so.
    """

    @rewrites(*LAYER_TYPES)
    def fold_constants(node: Node, _: Layer, sweep: Sweep) -> Replacement:
        """Compute a layer whose inputs the other passes have made constant."""
        if node.is_dynamic or not is_foldable(node.layer, node.inputs):
            return None
        if (values := evaluate(node)) is None:
            return None
        return tuple(Tensor(t.name, t.info, v) for t, v in zip(node.outputs, values, strict=True))

    blocks = (*RMS, *ROTARY, *ATTENTION) if transformers else ()
    passes = [*TIDYING, fold_constants, *RECOGNISING, *blocks, *ABSORBING]
    return share_side_inputs(run_passes(graph, passes))
