"""Write operators.md and the reference pages' tables from the code: python docs/generate.py"""

from pathlib import Path

import nnplug
from nnplug.readers import tflite
from nnplug.readers.onnx import survey
from nnplug_spec import LAYER_TYPES, DataType

PAGE = Path(__file__).with_name("operators.md")
BACKENDS = ("CpuRef", "OpenCL", "OnnxRuntime")


def table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def kinds(dtypes: set[DataType]) -> str:
    if dtypes == set(DataType):
        return "all"
    named = [dtype.value for dtype in DataType if dtype in dtypes and dtype.is_float]
    named += ["quantized"] * any(dtype.is_quantized for dtype in dtypes)
    named += ["integer"] * any(dtype.is_integer for dtype in dtypes)
    return ", ".join(named + ["bool"] * (DataType.BOOLEAN in dtypes))


def layers() -> str:
    with nnplug.Runtime() as runtime:
        declared = [runtime._registry.declaration(runtime._registry.entry(id)) for id in BACKENDS]
    by_support: dict[tuple[str, ...], list[str]] = {}
    for layer in LAYER_TYPES:
        support = tuple(
            kinds(
                {t for rule in each.layer_support.rules if rule.layer is layer for t in rule.dtypes}
            )
            for each in declared
        )
        by_support.setdefault(support, []).append(f"`{layer.__name__}`")
    rows = [[", ".join(names), *support] for support, names in by_support.items()]
    return table(["Layers", *BACKENDS], rows)


def grouped(operators: dict[str, str], plain: str) -> str:
    by_way: dict[str, list[str]] = {}
    for name, way in sorted(operators.items()):
        by_way.setdefault(way or plain, []).append(name)
    ways = sorted(by_way, key=lambda way: -len(by_way[way]))
    return "\n".join(f"- *{way}*: {', '.join(by_way[way])}" for way in ways)


def page() -> str:
    return f"""# Layers and operators

<!-- Written by docs/generate.py. -->

## Layers

The kinds of input type for which each bundled backend has a rule. `nnplug backends ID` gives the
rules in full. OpenCL's column is for a CPU: a GPU also [takes float16](opencl-gpu.md#numbers).

{layers()}

## TFLite

{grouped(dict(tflite.supported_operators()), "as layers")}

## ONNX

{grouped(dict(survey.supported_operators()), "layers")}
"""


if __name__ == "__main__":
    import reference_index

    PAGE.write_text(page())
    for reference in reference_index.PAGES:
        reference.write_text(reference_index.indexed(reference), "utf-8")
