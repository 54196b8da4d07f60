"""What users of `torch.compile(module, backend="nnplug")` need. Importing it needs no torch."""

from nnplug.pytorch.reporting import FallbackWarning, SlowParametersWarning, record_networks

__all__ = ["FallbackWarning", "SlowParametersWarning", "record_networks"]
