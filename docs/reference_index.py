"""The table of names on each reference page, for readers of the checkout.

mkdocstrings expands a page's `::: name` lines only in the built site. The site hides the table,
since it has the full text and no source files to link to.
"""

import ast
import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path

import nnplug_spec

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs" / "reference").glob("*.md"))

_TABLE = re.compile(r"<div hidden>.*?</div>\n\n|(?=^(?:## |::: ))", re.DOTALL | re.MULTILINE)


def documented(page: Path) -> list[str]:
    """The dotted names that a page documents. A module stands for its `__all__`."""
    names = []
    for name in re.findall(r"^::: (\S+)", page.read_text("utf-8"), re.MULTILINE):
        if name.startswith("nnplug_spec."):
            names.append(name)
        else:
            names += [f"{name}.{member}" for member in importlib.import_module(name).__all__]
    return names


def indexed(page: Path) -> str:
    """The page's text, with an up-to-date table before its first section."""
    rows = "\n".join(map(_row, documented(page)))
    table = (
        "<div hidden>\n<!-- Written by docs/generate.py. -->\n\n"
        f"| Name | Summary |\n|---|---|\n{rows}\n\n</div>\n\n"
    )
    return _TABLE.sub(lambda _: table, page.read_text("utf-8"), count=1)


def _row(dotted: str) -> str:
    module, _, name = dotted.rpartition(".")
    path, docstring = _definition(module, name)
    summary = " ".join(docstring.partition("\n\n")[0].split()).replace("|", r"\|")
    shown = dotted.removeprefix(f"{nnplug_spec.__name__}.")
    return f"| [`{shown}`](../../{path.relative_to(ROOT).as_posix()}) | {summary} |"


def _definition(module: str, name: str) -> tuple[Path, str]:
    """Follow imports to a name's file and docstring. A constant's docstring is only in source."""
    imported = importlib.import_module(module)
    path, value = Path(str(imported.__file__)), getattr(imported, name)
    tree = _parse(path)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return _definition(str(node.module), name)
    for node, following in itertools.pairwise([*tree.body, None]):
        match node:
            case ast.Assign([ast.Name(target)], assigned) | ast.AnnAssign(
                ast.Name(target), value=ast.expr() as assigned
            ) if target == name:
                match following:
                    case ast.Expr(ast.Constant(str(docstring))):
                        return path, docstring
                return path, f"`{ast.unparse(assigned)}`"
    return path, inspect.getdoc(value) or ""


@functools.cache
def _parse(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes())
