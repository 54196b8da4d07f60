"""The pluggy hook through which a plugin declares its backends."""

from collections.abc import Sequence
from typing import Final

import pluggy

from nnplug_spec.declaration import BackendDeclaration
from nnplug_spec.version import BackendVersion

PROJECT: Final = "nnplug"

hookspec = pluggy.HookspecMarker(PROJECT)

hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a plugin's implementation of a hook."""


@hookspec
def nnplug_backends(
    backend_id: str | None, api_version: BackendVersion
) -> Sequence[BackendDeclaration]:
    """Declare the plugin's backends. An implementation takes only the arguments it wants.

    Args:
        backend_id: The id in the entry point that led here. It is None for a plugin that was
            registered in the process without one.
        api_version: The version in that entry point's group, or else 1.0.
    """
    raise NotImplementedError
