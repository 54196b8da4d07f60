"""The decorator through which an ONNX operator's function joins the backend."""

import math
from collections.abc import Callable
from typing import Any, Final, TypeVar

from nnplug_ref.backend import implements
from nnplug_spec import Array, Error, OneOf, StandIn

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MAX_ELEMENTS: Final = 2**27


def onnx_operator(*names: str) -> Callable[[_Function], _Function]:
    """Register a function of the layer and ONNX's inputs, with None for those left out."""

    def register(function: _Function) -> _Function:
        @implements(StandIn, domain="ai.onnx", name=OneOf(*names))
        def run(layer: StandIn, *arrays: Array) -> Any:
            inputs: list[Array | None] = list(arrays)
            for position in layer.omitted:
                inputs.insert(position, None)
            results = function(layer, *inputs)
            # A node may leave out the last outputs.
            return results[: len(layer.outputs)] if isinstance(results, list | tuple) else results

        return function

    return register


def require_affordable(*shape: int) -> None:
    """Refuse a tensor whose data-dependent size exceeds the limit."""
    if math.prod(map(int, shape)) > _MAX_ELEMENTS:
        raise Error(f"the data asks for a tensor of shape {[int(n) for n in shape]}: too large")
