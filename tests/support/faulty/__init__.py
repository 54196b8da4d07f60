"""Backends with one realistic fault each, and the same backends without it."""

from support.faulty import compilers, devices, kernels, misbehaving, rare, subtle, transformers
from support.faulty.parts import ID, Fault

__all__ = ["FAULTS", "ID", "Fault"]

FAULTS = {
    fault.flaw: fault
    for module in (kernels, misbehaving, devices, compilers, subtle, rare, transformers)
    for fault in module.FAULTS
}
