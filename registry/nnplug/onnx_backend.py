"""nnplug as an ONNX backend, for ONNX's own test suite and for tools that speak its interface.

Pass this module wherever one is expected. Keywords go to `nnplug.load`, so
`prepare(model, backends=["OpenCL"])` chooses backends, as does `NNPLUG_BACKENDS`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from nnplug.errors import InputError
from nnplug.network import Network
from nnplug.readers import read_model
from nnplug.runtime import load
from nnplug_spec import Error

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A loaded model. `network` is the `nnplug.Network` behind it."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take arrays by name or in the model's order. Give a tuple that names also index."""
        if kwargs:
            raise InputError(f"run() takes no keywords. Give {min(kwargs)}= to prepare().")
        outputs = self.network.run(_by_name([spec.name for spec in self.network.inputs], inputs))
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    """Runs ONNX models on nnplug's backends."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Arrays come and go on the CPU, wherever the backends compute."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model can be read. Placing its layers may still fail."""
        try:
            read_model(model.SerializeToString(), limits=kwargs.get("limits"))
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Load the model."""
        if not cls.supports_device(device):
            raise InputError(f'the device must be "CPU", not {device!r}. Choose with backends=.')
        # ONNX's test runner passes its tolerances here too.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return BackendRep(load(model.SerializeToString(), **options))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Load the model, run it once and release it."""
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.network:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one standard operator, at `opset_version` or else the newest."""
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        given = _by_name(list(filter(None, node.input)), inputs)
        arrays = {name: np.asarray(value) for name, value in given.items()}
        names = list(filter(None, node.output))
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        if outputs_info is not None:
            outputs = [_typed(name, *info) for name, info in zip(names, outputs_info, strict=True)]
        sources = [_typed(name, array.dtype, array.shape) for name, array in arrays.items()]
        graph = helper.make_graph([node], node.op_type, sources, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.run_model(onnx.shape_inference.infer_shapes(model), arrays, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise InputError(f"the model takes {len(names)} inputs, not {len(arrays)}")
    return dict(zip(names, arrays, strict=True))


def _typed(name: str, dtype: np.dtype[Any], shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
