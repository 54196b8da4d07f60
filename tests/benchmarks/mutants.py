"""Small changes to a package's functions, made on its syntax tree, and importing it with one."""

import ast
import copy
import importlib
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from unittest import mock

from attrs import frozen

_OPERATORS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Pow: ast.Mult,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}
_CONFUSED = (
    *(("min", "max"), ("minimum", "maximum"), ("floor", "ceil"), ("any", "all"), ("sum", "mean")),
    *(("top", "left"), ("bottom", "right"), ("height", "width"), ("rows", "columns")),
    *(("stride", "dilation"), ("row_step", "column_step"), ("source", "target"), ("i", "j")),
)
_NAMES = {a: b for pair in _CONFUSED for a, b in (pair, pair[::-1])}
_NAMES |= {"rint": "trunc", "trunc": "floor", "float64": "float32", "float32": "float16"}
_NAMES |= {"int64": "int32", "int32": "int16"}


@frozen
class Mutant:
    """One expression of a file, replaced."""

    path: Path
    index: int
    """The expression's place in a walk of the file's tree."""
    lines: range
    old: str
    new: str

    def __str__(self):
        place = f"{self.path.parent.name}/{self.path.name}:{self.lines[0]}"
        return f"{place}: {self.old} -> {self.new}"

    def imported(self, package):
        """Return another copy of the package, with this change."""
        tree = ast.parse(self.path.read_text())
        target, new = list(ast.walk(tree))[self.index], ast.parse(f"({self.new})", mode="eval").body

        class Replacer(ast.NodeTransformer):
            def visit(self, node):
                return new if node is target else self.generic_visit(node)

        code, get_code = (
            compile(Replacer().visit(tree), self.path, "exec"),
            SourceFileLoader.get_code,
        )

        def mutated(loader, name):
            return code if Path(loader.path) == self.path else get_code(loader, name)

        with mock.patch.object(SourceFileLoader, "get_code", mutated):
            return another_copy(package)


def another_copy(package):
    """Import a package again, and leave the first copy in its place."""
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]
        return importlib.import_module(package)


def mutants_of(path):
    """Yield every mutant of the expressions inside a file's functions."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    bodies = [part for node in nodes if isinstance(node, ast.FunctionDef) for part in node.body]
    bodies += [node.body for node in nodes if isinstance(node, ast.Lambda)]
    inside = {node for body in bodies for node in ast.walk(body)}
    for index, node in enumerate(nodes):
        if node in inside and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            for new in _changes(node):
                if (old := ast.unparse(node)) != ast.unparse(new):
                    lines = range(node.lineno, node.end_lineno + 1)
                    yield Mutant(path, index, lines, old, ast.unparse(new))


def _changes(node):
    """Yield what a slip could have made of an expression."""

    def edited(**fields):
        new = copy.copy(node)
        vars(new).update(fields)
        return new

    match node:
        case ast.BinOp(left, op, right):
            yield left
            if type(op) in _OPERATORS:
                yield edited(op=_OPERATORS[type(op)]())
            if isinstance(op, ast.Sub | ast.Div):
                yield edited(left=right, right=left)
        case ast.BoolOp(op):
            yield edited(op=_OPERATORS[type(op)]())
        case ast.Compare(_, [op]) if type(op) in _OPERATORS:
            yield edited(ops=[_OPERATORS[type(op)]()])
        case ast.UnaryOp(_, operand):
            yield operand
        case ast.IfExp(_, body, orelse):
            yield from (body, orelse)
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield from (ast.Constant(value + step) for step in (1, -1))
        case ast.Constant(float(value)):
            yield ast.Constant(value * 1.1)
        case ast.Name(name) if name in _NAMES:
            yield edited(id=_NAMES[name])
        case ast.Attribute(_, name) if name in _NAMES:
            yield edited(attr=_NAMES[name])
        case ast.Call(
            ast.Attribute(ast.Name("np"), "clip" | "abs" | "maximum" | "minimum"), [x, *_]
        ):
            yield x
        case ast.Call(ast.Attribute(x, "clip" | "astype" | "copy")):
            yield x
        case ast.Call(ast.Name("max" | "min" | "steps" | "load" | "convert" | "round"), [x, *_]):
            yield x
