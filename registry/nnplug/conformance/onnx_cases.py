"""A failing case as plain ONNX, laid out as ONNX's own test data is, for use without nnplug."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nnplug.conformance.cases import Case, Trial
from nnplug.conformance.oracle import Oracle
from nnplug.output.files import writing
from nnplug.services.onnx_export import OnnxExporter
from nnplug_spec import Error, SubgraphView


def save_as_onnx(case: Case, oracle: Oracle, reproducer: Path) -> Path | None:
    """Write a folder beside a reproducer, and return its model, unless ONNX cannot hold the case.

    A case of several networks has a folder inside it for each after the first.
    """
    parts = [SubgraphView.of(trial.graph, trial.graph.nodes) for trial in case.trials]
    if not parts or any(map(OnnxExporter().refusal, parts)):
        return None
    root = reproducer.with_suffix("")
    for index, (trial, part) in enumerate(zip(case.trials, parts, strict=True)):
        for name, data in _files(trial, part, oracle):
            path = (root / f"network_{index}" if index else root) / name
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise Error(f"cannot make {path.parent}: {error.strerror}.") from error
            with writing(path) as file:
                file.write(data)
    return root / "model.onnx"


def _files(trial: Trial, part: SubgraphView, oracle: Oracle) -> Iterator[tuple[str, bytes]]:
    from onnx import numpy_helper  # It is slow to import, and few checks fail.

    yield "model.onnx", OnnxExporter().export(part)
    for run, feed in enumerate(trial.feeds):
        expected = oracle.expect(part.nodes, trial.values(feed))
        arrays = {f"input_{i}": feed[tensor.name] for i, tensor in enumerate(part.inputs)}
        for i, tensor in enumerate(part.outputs):
            arrays[f"output_{i}"] = expected[tensor].stored
            arrays[f"tolerance_{i}"] = expected[tensor].allowed
        for name, array in arrays.items():
            message = numpy_helper.from_array(np.asarray(array), name)
            yield f"test_data_set_{run}/{name}.pb", message.SerializeToString()
