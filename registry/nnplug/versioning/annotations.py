"""Types as text: read from the contract's source, spelt one way, and compared.

The objects that annotations evaluate to differ between releases of Python and of numpy. The
source does not.
"""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnplug.versioning.snapshot import Snapshot

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = _Function | ast.AnnAssign

_WRAPPERS = ("ClassVar", "Final")
_WIDER = {
    "bool": ("int", "float"),
    "int": ("float", "SupportsIndex"),
    "tuple": ("Sequence", "Collection", "Iterable"),
    "list": ("Sequence", "Collection", "Iterable"),
    "Sequence": ("Collection", "Iterable"),
    "Collection": ("Iterable",),
    "Iterator": ("Iterable",),
    "dict": ("Mapping",),
}


class Annotations:
    """The annotations in a package's source, with aliases expanded and module names dropped."""

    def __init__(self, folder: Path) -> None:
        self._definitions: dict[tuple[str, str], _Definition] = {}
        self._aliases: dict[str, dict[str, ast.expr]] = {}
        for path in sorted(folder.rglob("*.py")):
            parts = path.relative_to(folder.parent).with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            self._index(module, "", ast.parse(path.read_bytes()).body)

    def of_function(self, function: Any) -> dict[str, str]:
        """The types of a function's parameters, and under "return" that of its result."""
        node = self._definitions.get((function.__module__, function.__qualname__))
        if not isinstance(node, _Function):
            return {}
        written = {a.arg: a.annotation for a in ast.walk(node.args) if isinstance(a, ast.arg)}
        written["return"] = node.returns
        types = {name: self._spell(each, function.__module__) for name, each in written.items()}
        if isinstance(node, ast.AsyncFunctionDef):
            types["return"] = f"Awaitable[{types['return']}]"
        return types

    def of_attribute(self, owner: type, name: str) -> str | None:
        """The type of a class's attribute, from the nearest class that annotates it."""
        for base in owner.__mro__:
            node = self._definitions.get((base.__module__, f"{base.__qualname__}.{name}"))
            if isinstance(node, ast.AnnAssign):
                return self._spell(node.annotation, base.__module__)
        return None

    def is_final(self, owner: type, name: str) -> bool:
        """Whether a member is marked `@final`, which leaves no trace on a property."""
        nodes = (
            self._definitions.get((c.__module__, f"{c.__qualname__}.{name}")) for c in owner.__mro__
        )
        return any(
            head(d) == "final" for node in nodes for d in getattr(node, "decorator_list", ())
        )

    def of_global(self, name: str) -> tuple[str | None, bool]:
        """The type of a constant or the meaning of an alias, and whether it is an alias."""
        for (module, found), node in self._definitions.items():
            if found == name and isinstance(node, ast.AnnAssign):
                written = self._spell(node.annotation, module)
                if written == "TypeAlias":
                    return self._spell(node.value, module), True
                return (None if written in _WRAPPERS else written), False
        return None, False

    def set_by_constructor(self, owner: type) -> Iterator[tuple[str, str]]:
        """The name and type of each attribute that this class's own `__init__` sets."""
        node = self._definitions.get((owner.__module__, f"{owner.__qualname__}.__init__"))
        if node is None:
            return
        types = self.of_function(vars(owner)["__init__"])
        known: dict[ast.expr, str] = {}
        for each in ast.walk(node):
            match each:
                case ast.AnnAssign(target=target):
                    known[target] = self._spell(each.annotation, owner.__module__)
                case ast.Assign(targets=[target], value=ast.Name(id=parameter)):
                    known[target] = types.get(parameter, "Any")
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                    yield each.attr, known.get(each, "Any")

    def _index(self, module: str, prefix: str, body: list[ast.stmt]) -> None:
        for node in body:
            match node:
                case ast.ClassDef():
                    self._index(module, f"{prefix}{node.name}.", node.body)
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.AnnAssign(target=ast.Name(id=name))
                ):
                    self._definitions.setdefault((module, prefix + name), node)
            match node:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(
                        target=ast.Name(id=name),
                        annotation=ast.Name(id="TypeAlias"),
                        value=ast.expr() as value,
                    )
                ) if not prefix:
                    self._aliases.setdefault(name, {})[module] = value

    def _spell(self, node: ast.expr | None, module: str) -> str:
        return " | ".join(sorted(set(self._options(node, module)), key=lambda x: (x == "None", x)))

    def _options(self, node: ast.expr | None, module: str) -> list[str]:
        """Spell each member of a union."""
        match node:
            case None:
                return ["Any"]
            case ast.Constant(value=str(text)):
                return self._options(ast.parse(text, mode="eval").body, module)
            case ast.BinOp():
                return self._options(node.left, module) + self._options(node.right, module)
            case ast.Name(id=name) if name in self._aliases:
                homes = self._aliases[name]
                home = module if module in homes else next(iter(homes))
                return self._options(homes[home], home)
            case ast.Attribute():
                return [node.attr]
            case ast.Call(func=ast.Name(id="TypeVar")):
                bounds = [self._spell(k.value, module) for k in node.keywords if k.arg == "bound"]
                return [f"T[{bounds[0]}]" if bounds else "T"]
            case ast.List():
                return [f"[{', '.join(self._spell(item, module) for item in node.elts)}]"]
            case ast.Subscript():
                head, items = self._spell(node.value, module), arguments(node)
                if head in (*_WRAPPERS, "Union", "Optional"):
                    options = [each for item in items for each in self._options(item, module)]
                    return options + ["None"] * (head == "Optional")
                if head != "Literal":
                    return [f"{head}[{', '.join(self._spell(item, module) for item in items)}]"]
        return [ast.unparse(node)]


def arguments(node: ast.expr) -> list[ast.expr]:
    """The types between a generic type's brackets."""
    if not isinstance(node, ast.Subscript):
        return []
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def options(node: ast.expr) -> list[ast.expr]:
    """The members of a union, or else the one type."""
    return options(node.left) + options(node.right) if isinstance(node, ast.BinOp) else [node]


def head(node: ast.expr) -> str:
    """A type's name, without what stands in its brackets."""
    return ast.unparse(node.value if isinstance(node, ast.Subscript) else node)


@functools.lru_cache(maxsize=1024)
def parse_type(text: str) -> ast.expr:
    """Parse a type. What is not one is a name of its own, equal only to itself."""
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Name(text)


def is_within(narrow: str, wide: str, snapshot: Snapshot) -> bool:
    """Whether every value of one type is surely a value of the other."""
    return _within(parse_type(narrow), parse_type(wide), snapshot)


def _within(narrow: ast.expr, wide: ast.expr, snapshot: Snapshot) -> bool:
    return all(any(_fits(a, b, snapshot) for b in options(wide)) for a in options(narrow))


def _fits(narrow: ast.expr, wide: ast.expr, snapshot: Snapshot) -> bool:
    name, other = head(narrow), head(wide)
    if other in ("Any", "object") or ast.dump(narrow) == ast.dump(wide):
        return True
    bases = snapshot.symbols[name].bases if name in snapshot.symbols else _WIDER.get(name, ())
    if other not in (name, *bases):
        return False
    ours, theirs = arguments(narrow), arguments(wide)
    if name == "tuple" and theirs and (other != "tuple" or head(theirs[-1]) == "..."):
        return all(_within(item, theirs[0], snapshot) for item in ours if head(item) != "...")
    if len(ours) != len(theirs) or other in ("list", "dict", "set"):
        return not theirs
    match ours, theirs:
        case [ast.List(elts=taken), result], [ast.List(elts=given), wanted]:
            # A callable may take more than it is given, and return less than is wanted.
            if len(taken) != len(given):
                return False
            ours, theirs = [*given, result], [*taken, wanted]
    return all(_within(a, b, snapshot) for a, b in zip(ours, theirs, strict=True))
