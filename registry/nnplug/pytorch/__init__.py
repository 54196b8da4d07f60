"""What users of `torch.compile(module, backend="nnplug")` need. Importing it needs no torch."""

from nnplug.pytorch.reporting import FallbackWarning, ParameterWarning, networks

__all__ = ["FallbackWarning", "ParameterWarning", "networks"]
