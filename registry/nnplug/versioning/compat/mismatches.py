"""Whether an expression is surely not of a type that the contract asks for."""

import ast

from nnplug.versioning.annotations import arguments, head, options
from nnplug.versioning.compat.folding import is_number_type
from nnplug.versioning.compat.inference import Inference
from nnplug.versioning.compat.origins import outcomes
from nnplug.versioning.compat.scopes import Assigned, Scope, is_none, last_name
from nnplug.versioning.compat.values import Class, External, Instance

_LISTS = {"Collection", "Iterable", "Sequence", "list", "tuple"}
_UNDERSTOOD = {*_LISTS, "None", "str", "type", "Callable"}
_CONSTANTS = {bool: "a bool", int: "a number", float: "a number", str: "text", bytes: "bytes"}
_PREDICATES = set(map(External, ("all", "any", "bool", "isinstance")))


def mismatch(
    inference: Inference, given: Assigned, wanted: ast.expr, *, nominal: bool
) -> str | None:
    """Say what the expression may be that is not of this type.

    With `nominal`, the host tests the class, so an object of the plugin's must derive from it.
    Only types that hold a class of the contract are judged: others are often converted.
    """
    role = inference.snapshot.role
    if not all(head(each) in _UNDERSTOOD or role(head(each)) for each in options(wanted)):
        return None
    if not any(isinstance(name, ast.Name) and role(name.id) for name in ast.walk(wanted)):
        return None
    if last_name(given.value) in inference.program.mutated_names - {None}:
        return None
    found = (_mismatch(inference, each, wanted, nominal) for each in outcomes(inference, given))
    return next(filter(None, found), None)


def described(wanted: ast.expr) -> str:
    """A type in words."""
    return " or ".join(
        f"a list of {described(arguments(each)[0])}" if head(each) in _LISTS else ast.unparse(each)
        for each in options(wanted)
    )


def _mismatch(inference: Inference, given: Assigned, wanted: ast.expr, nominal: bool) -> str | None:
    node, scope = given.value, given.scope
    kinds = {head(each): each for each in options(wanted)}
    listed = next((each for name, each in kinds.items() if name in _LISTS), None)
    match node:
        case _ if is_none(node):
            return None  # Whether None is ever given depends on the flow of control.
        case _ if _is_text(inference, given):
            return None if "str" in kinds else "text"
        case ast.Constant():
            return _CONSTANTS.get(type(node.value))
        case ast.UnaryOp(op=ast.Not()) | ast.Compare():
            return "a bool"
        case ast.BoolOp(values=[*_, last]):
            return _mismatch(inference, Assigned(last, scope), wanted, nominal)
        case ast.Dict(keys=[ast.expr() as key, *_]) if listed:
            found = mismatch(inference, Assigned(key, scope), arguments(listed)[0], nominal=nominal)
            return found and f"a dictionary whose key is {found}"
        case ast.Dict() | ast.DictComp():
            return None if listed else "a dictionary"
        case ast.List() | ast.Tuple() | ast.Set() | ast.ListComp() | ast.SetComp():
            if not listed:
                return "a tuple" if isinstance(node, ast.Tuple) else "a list"
            if isinstance(node, ast.ListComp | ast.SetComp):
                items = [Assigned(node.elt, scope.module.definitions[node])]
            else:
                items = [Assigned(item, scope) for item in node.elts]
            held = (mismatch(inference, i, arguments(listed)[0], nominal=nominal) for i in items)
            return next((f"a list that holds {each}" for each in held if each), None)
        case ast.Call() if inference.value(node.func, scope) in _PREDICATES:
            return "a bool"
    classes = [name for name in kinds if inference.snapshot.role(name)]
    match value := inference.value(node, scope):
        case External() if is_number_type(value):
            return value.path
        case Scope():
            return None if "Callable" in kinds or inference.decorators(value) else "a function"
        case Class() if "Callable" not in kinds:
            mro = inference.mro_of(value)
            if "type" in kinds:
                fits = not nominal or inference.derives(mro, head(arguments(kinds["type"])[0]))
            else:  # An enum's class lists its members.
                fits = bool(listed) and _name(value) in ast.unparse(wanted) and not mro.own
            is_plain = not (mro.incomplete or any(map(inference.decorators, mro.own[:1])))
            return f"the class {_name(value)}" if is_plain and not fits else None
        case Instance() if not (mro := inference.mro_of(value)).incomplete:
            if any(inference.derives(mro, name) for name in classes):
                return None
            if mro.own:
                is_exact = isinstance(node, ast.Call) and (
                    inference.value(node.func, scope) == Class(value.definition)
                )
                is_special = any(map(mro.defines, ("__call__", "__iter__", "__new__")))
                is_sure = nominal and is_exact and not is_special
            else:
                symbols, name = inference.snapshot.symbols, _name(value)
                is_sure = not (
                    any(name in symbols[each].bases for each in classes)
                    or (
                        inference.snapshot.is_open(name)
                        and classes
                        and not isinstance(node, ast.Call)
                    )
                    or (listed and "Flag" in symbols[name].bases)
                )
            return f"an instance of {_name(value)}" if is_sure else None
    return None


def _is_text(inference: Inference, given: Assigned) -> bool:
    match given.value:
        case ast.Constant(value=str()) | ast.JoinedStr():
            return True
        case ast.Call(func=func):
            return inference.value(func, given.scope) == External("str")
    path = inference.member_path(given.value, given.scope)
    return path is not None and inference.snapshot.symbols[path].type == "str"


def _name(value: Class | Instance) -> str:
    return value.definition if isinstance(value.definition, str) else value.definition.name
