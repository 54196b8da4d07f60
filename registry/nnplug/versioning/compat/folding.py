"""Constant folding: the values of a plugin's literals, and of the contract's objects made of them.

The contract's constructors validate their arguments. So a rule or a declaration is checked by
making it from what its source spells out, with the contract's code and none of the plugin's.
"""

import ast
import contextlib
import enum
import inspect
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Final

from attrs import frozen

import nnplug_spec
from nnplug.versioning.compat.inference import IMPLEMENTS, Inference
from nnplug.versioning.compat.origins import keywords_of, origin
from nnplug.versioning.compat.scopes import Assigned, Scope, last_name
from nnplug.versioning.compat.values import ApiSymbol, Class, External, Value
from nnplug.versioning.snapshot import Role
from nnplug_spec import API_VERSION, ArrayBackend, BackendVersion, Error, Softmax

UNKNOWN: Final = object()

_MAX_STEPS = 2_000
_ARRAY_LIBRARIES = {"cupy", "jax", "ml_dtypes", "numpy", "onnx", "tensorflow", "torch"}
_NUMBER_TYPE = re.compile(r"(b?float|u?int|bool)(\d*|_)|double|half|single|dtype", re.IGNORECASE)
_FOLDED = {
    "BackendVersion",
    "BackendVersion.parse",
    "Between",
    "Fusion",
    "Maybe",
    "OneOf",
    "Option",
}
_PARTLY_FOLDED: Mapping[str, Mapping[str, Any]] = {
    "ArrayBackend": {},
    "BackendCapabilities": {},
    "BackendDeclaration": {
        "id": "Id",
        "api_version": BackendVersion(),
        "layer_support": (),
        "create": id,
    },
    "RuleSupport": {},
    "Supports": {},
}
"""The classes that are never made invalid by leaving out a keyword or an item of a list, each with
valid values for the keywords that it requires."""


class Refused(Exception):
    """The contract does not accept a call's arguments."""


@frozen(repr=False)
class _Foreign:
    """Stands for a number type of Python or of an array library."""

    path: str

    def __repr__(self) -> str:
        return self.path


def is_number_type(value: Value) -> bool:
    """Whether this is such as `float` or `numpy.float32`."""
    if not isinstance(value, External) or not _NUMBER_TYPE.fullmatch(value.name):
        return False
    return "." not in value.path or value.path.partition(".")[0] in _ARRAY_LIBRARIES


def fold(inference: Inference, given: Assigned) -> object:
    """The expression's value, or `UNKNOWN`."""
    return Folder(inference).value(given.value, given.scope)


class Folder:
    """Folds one expression, in a bounded number of steps."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._snapshot = inference.snapshot
        self._steps = 0

    def value(self, node: ast.expr, scope: Scope, *, partly: bool = False) -> Any:
        """The expression's value, or `UNKNOWN`. With `partly`, a list may lack unknown items."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            return UNKNOWN
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.List() | ast.Tuple() | ast.Set():
                return self._collection(node, scope, partly)
            case ast.BinOp(left, ast.BitOr(), right):
                a, b = self.value(left, scope), self.value(right, scope)
                return a | b if isinstance(a, enum.Flag) and type(a) is type(b) else UNKNOWN
            case ast.Name(id="__name__"):
                return scope.module.name
            case ast.Name() | ast.Attribute():
                return self._named(node, scope, partly)
            case ast.Call() if is_number_type(self._inference.value(node.func, scope)):
                return _Foreign(ast.unparse(node)) if last_name(node.func) == "dtype" else UNKNOWN
            case ast.Call() if name := self.constructor(node, scope):
                with contextlib.suppress(Refused):  # It is reported where it is written.
                    positional = [Assigned(argument, scope) for argument in node.args]
                    return self.call(name, positional, self.keywords(node, scope))
        return UNKNOWN

    def constructor(self, call: ast.Call, scope: Scope) -> str | None:
        """The name of what a call makes, if that can be folded."""
        if not self._snapshot.version.is_compatible_with(API_VERSION):
            return None  # Only that version's own code knows what it accepts.
        match called := self._inference.value(call.func, scope):
            case Class(definition=str(name)) | ApiSymbol(path=name):
                name = "Supports" if called == IMPLEMENTS else name
                if (
                    name in _FOLDED
                    or name in _PARTLY_FOLDED
                    or self._snapshot.role(name) is Role.LAYER
                ):
                    return name
        return None

    def keywords(self, call: ast.Call, scope: Scope) -> dict[str, Assigned]:
        """A call's keyword arguments, less those from a dictionary that is changed somewhere."""
        changed = self._inference.program.mutated_names
        if any(not k.arg and last_name(k.value) in changed for k in call.keywords):
            return {k.arg: Assigned(k.value, scope) for k in call.keywords if k.arg}
        return keywords_of(self._inference, call, scope)

    def call(self, name: str, positional: Sequence[Assigned], named: Mapping[str, Assigned]) -> Any:
        """Make one of the contract's objects. Raises `Refused` if it could not be made."""
        owner, _, method = name.partition(".")
        if (maker := vars(nnplug_spec).get(owner)) is None:
            return UNKNOWN
        maker, partly = getattr(maker, method) if method else maker, name in _PARTLY_FOLDED
        args = [self.value(a.value, a.scope, partly=partly) for a in positional]
        keywords = {key: self.value(a.value, a.scope, partly=partly) for key, a in named.items()}
        if partly:
            keywords = {
                **_PARTLY_FOLDED[name],
                **{k: v for k, v in keywords.items() if v is not UNKNOWN},
            }
        if name == "Supports" and args == [UNKNOWN]:
            # Whatever the layer, its types must be right.
            with contextlib.suppress(KeyError):
                _make(maker, [Softmax], {"dtypes": keywords["dtypes"]}, hidden=" for Softmax")
        if any(value is UNKNOWN for value in (*args, *keywords.values())):
            return UNKNOWN
        made = _make(maker, args, keywords)
        if isinstance(made, ArrayBackend):  # It validates its arguments only as it declares.
            given = args[0] if args else keywords.get("id")
            _make(made.nnplug_backends, [given or "Id", BackendVersion()], {})
        return made

    def _collection(self, node: ast.List | ast.Tuple | ast.Set, scope: Scope, partly: bool) -> Any:
        items: list[Any] = []
        for part in node.elts:
            if isinstance(part, ast.Starred):
                spread = self.value(part.value, scope, partly=partly)
                items += spread if isinstance(spread, list | tuple) else [UNKNOWN]
            else:
                items.append(self.value(part, scope))
        known = [item for item in items if item is not UNKNOWN]
        if len(known) < len(items) and not (partly and known and isinstance(node, ast.List)):
            return UNKNOWN
        if isinstance(node, ast.Set):
            is_flat = all(isinstance(item, Hashable) and type(item) is not tuple for item in known)
            return set(known) if is_flat else UNKNOWN
        return known if isinstance(node, ast.List) else tuple(known)

    def _named(self, node: ast.Name | ast.Attribute, scope: Scope, partly: bool) -> Any:
        inference = self._inference
        match found := inference.value(node, scope):
            case Class(definition=str(name)):
                return vars(nnplug_spec).get(name, UNKNOWN)
            case External(path=path):
                return _Foreign(path) if is_number_type(found) and "dtype" not in path else UNKNOWN
        if isinstance(node, ast.Attribute) and (cls := inference.api_class(node.value, scope)):
            members = getattr(vars(nnplug_spec).get(cls), "__members__", {})
            return (
                members.get(node.attr, UNKNOWN)
                if node.attr in self._snapshot.members(cls)
                else UNKNOWN
            )
        source, program = origin(inference, node, scope), inference.program
        if source.value is node or last_name(node) in program.mutated_names | program.stored_names:
            return UNKNOWN
        value = self.value(source.value, source.scope, partly=partly)
        return UNKNOWN if value == [] else value  # An empty list with a name is yet to be filled.


def _make(maker: Any, args: Sequence[Any], keywords: Mapping[str, Any], hidden: str = "") -> Any:
    try:
        return maker(*args, **keywords)
    except (Error, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        try:
            inspect.signature(maker).bind(*args, **keywords)
        except TypeError:
            return UNKNOWN  # A call that does not fit is reported from the snapshot.
        # A validator of attrs gives the field and the value after its message.
        problem = str(error.args[0] if error.args else error).replace(hidden, "")
        if not isinstance(error, Error):
            problem = f"{maker.__qualname__} refuses its arguments: {problem}"
        raise Refused(problem) from None
