"""Lengths that vary, on backends that see only static shapes.

`tracing` translates a model once with symbolic lengths. `capacities` rounds a run's lengths up.
`padder` turns the trace into a static graph for those capacities, by the rules in `moving` and
`mixing`, so that whatever the padding holds never reaches a result.
"""
