"""A network that can travel to other processes, such as Dask's workers."""

import os
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nnplug.arguments import require_load_arguments
from nnplug.errors import ModelError
from nnplug.execution.context import Outputs
from nnplug.network import Network
from nnplug.runtime import load

# A scheduler unpickles a task's arguments afresh as it pleases, so what has been loaded must be
# remembered by the process.
_KEPT = 8
_loaded: OrderedDict[tuple[int, str], Network] = OrderedDict()
_loading = threading.Lock()


class PortableNetwork:
    """A model's bytes and the arguments of `nnplug.load`, to be loaded wherever it is run.

    Each process loads it at its first run, on the backends that it has itself, and keeps the last
    few such networks. A model's variables would be lost and split between processes, so a model
    that has any is refused. An ONNX model with external data needs `shared_path=True`, which
    sends its path instead of its bytes.

    Its pickle is for the journey, between processes with the same nnplug, and not for storing.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        backends: Iterable[str] | str | None = None,
        *,
        shared_path: bool = False,
        **arguments: Any,
    ) -> None:
        require_load_arguments(arguments)
        if not isinstance(model, str | os.PathLike | bytes):
            raise ModelError(f"only a path or bytes can travel, not {type(model).__name__}.")
        self._model: Path | bytes
        try:
            if isinstance(model, bytes):
                self._model = model
            else:
                self._model = (
                    Path(model).resolve(strict=True) if shared_path else Path(model).read_bytes()
                )
        except OSError as error:
            raise ModelError(f"cannot read {error.filename}: {error.strerror}.") from None
        self._backends = backends if isinstance(backends, str | None) else list(backends)
        self._arguments = arguments
        self._token = uuid.uuid4().hex

    @property
    def network(self) -> Network:
        """This process's own network."""
        key = os.getpid(), self._token
        with _loading:
            if key not in _loaded:
                network = load(self._model, self._backends, **self._arguments)
                if network._loaded.states:
                    network.close()
                    raise ModelError("a model with variables cannot travel. Load it in each task.")
                _loaded[key] = network
            _loaded.move_to_end(key)
            if len(_loaded) > _KEPT:
                _loaded.popitem(last=False)  # It closes when its last run lets go of it.
            return _loaded[key]

    def run(self, inputs: Mapping[str, Any]) -> Outputs:
        """Run in this process, as `Network.run` does."""
        return self.network.run(inputs)
