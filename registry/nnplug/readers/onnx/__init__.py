"""The ONNX reader. Importing this package imports `onnx`, so the host does that on first use.

`structure` turns the file into plain objects and `survey` finds what cannot be read. Then, once for
each specialisation, `translation` walks the graph and calls a function of `operators` on each node.
"""

from nnplug.readers.onnx import operators  # noqa: F401  (registers the translators)
