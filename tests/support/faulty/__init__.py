"""Backends with one realistic fault each, and the same backends without it."""

from support.faulty import (
    compilers,
    devices,
    kernels,
    misbehaving,
    rare,
    real_sizes,
    subtle,
    transformers,
)
from support.faulty.parts import ID, Fault

__all__ = ["FAULTS", "ID", "Fault"]

FAULTS = {
    fault.flaw: fault
    for module in (kernels, misbehaving, devices, compilers, subtle, rare, transformers, real_sizes)
    for fault in module.FAULTS
}
