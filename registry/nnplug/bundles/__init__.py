"""Bundles: a model, its settings, and a read-only layer of the compile cache, in one file.

- `archive`, `manifest`: the container, and what it says of itself. See `docs/bundles.md`.
- `bundle`: opening one, which checks all of it, and writing one.
- `fit`: its settings as defaults for `load`, and whether each backend's parts still fit.
- `overlays`: serving its parts to backends, and recording the parts for a new one.
"""
