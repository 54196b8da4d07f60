"""The groups of layers that run together, beyond the chains that a `Fusion` can declare."""
