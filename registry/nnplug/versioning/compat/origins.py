"""Tracing names to their assignments, to find what an expression or a call's keywords hold."""

import ast

from nnplug.versioning.compat.inference import Inference
from nnplug.versioning.compat.scopes import (
    Annotated,
    Argument,
    Assigned,
    Binding,
    Imported,
    Scope,
    argument_of,
)
from nnplug.versioning.compat.values import Class, ModuleRef

_MAX_HOPS = 8
_UNCERTAIN = (ast.BoolOp, ast.If, ast.IfExp, ast.Match, ast.Try)
_MAX_CALLS = 3


def origins(inference: Inference, node: ast.expr, scope: Scope, hops: int = 0) -> list[Assigned]:
    """The expressions assigned to this name. A loop over a literal list gives several."""
    match [binding for binding, _ in bindings_of(inference, node, scope)]:
        case [Assigned(is_unpacked=False) as only] | [Annotated(value=Assigned() as only)] if (
            hops < _MAX_HOPS
        ):
            found = origins(inference, only.value, only.scope, hops + 1)
            if not only.is_element:
                return found
            match found:
                case [Assigned(value=ast.Tuple() | ast.List() | ast.Set() as listed, scope=home)]:
                    return [Assigned(item, home) for item in listed.elts]
                case [Assigned(value=ast.Dict(keys=keys), scope=home)] if all(keys):
                    return [Assigned(key, home) for key in keys if key]
        case [Argument() as argument] | [Annotated(value=Argument() as argument)]:
            if hops < _MAX_HOPS and (passed := _sole_argument(inference, argument)):
                return origins(inference, passed.value, passed.scope, hops + 1)
    return [Assigned(node, scope)]


def origin(inference: Inference, node: ast.expr, scope: Scope) -> Assigned:
    """The one expression assigned to this name, or else the expression itself."""
    found = origins(inference, node, scope)
    return found[0] if len(found) == 1 else Assigned(node, scope)


def outcomes(inference: Inference, given: Assigned, hops: int = 0) -> list[Assigned]:
    """What an expression may come from, through names, conditions and the plugin's functions."""
    found = origin(inference, given.value, given.scope)
    parts = []
    match found.value:
        case ast.IfExp(body=body, orelse=orelse):
            parts = [Assigned(body, found.scope), Assigned(orelse, found.scope)]
        case ast.Call(func=func) if isinstance(made := inference.value(func, found.scope), Scope):
            is_plain = not (
                inference.decorators(made) or made.is_generator or made.outside.is_class
            )
            parts = made.returned if is_plain else []
    if not parts or hops == _MAX_CALLS:
        return [found]
    return [each for part in parts for each in outcomes(inference, part, hops + 1)]


def keywords_of(inference: Inference, call: ast.Call, scope: Scope) -> dict[str, Assigned]:
    """A call's keyword arguments, with those of each `**` whose dictionary is a literal."""
    found: dict[str, Assigned] = {}
    for keyword in call.keywords:
        if keyword.arg:
            found[keyword.arg] = Assigned(keyword.value, scope)
            continue
        source = origin(inference, keyword.value, scope)
        pairs: list[tuple[object, ast.expr]] = []
        match source.value:
            case ast.Dict(keys=keys, values=values):
                pairs = [(getattr(k, "value", None), v) for k, v in zip(keys, values, strict=True)]
            case ast.Call(func=ast.Name(id="dict"), keywords=inner):
                pairs = [(each.arg, each.value) for each in inner]
        if not _is_popped_from(inference, keyword.value):
            found |= {k: Assigned(v, source.scope) for k, v in pairs if isinstance(k, str)}
    return found


def _sole_argument(inference: Inference, argument: Argument) -> Assigned | None:
    """What a function is passed, if it is called in one place and treats every value alike."""
    function = argument.function
    match inference.program.calls.get(function.name, ()):
        case [site] if inference.value(site.call.func, site.scope) is function:
            if function.outside.is_class or inference.decorators(function) or site.context.tests:
                return None
            if any(isinstance(node, _UNCERTAIN) for node in ast.walk(function.node)):
                return None
            if not any(isinstance(each, ast.Starred) for each in site.call.args):
                given = argument_of(site.call, argument.position, argument.name)
                return Assigned(given, site.scope) if given else None
    return None


def _is_popped_from(inference: Inference, mapping: ast.expr) -> bool:
    pops = (site.node for site in inference.program.calls.get("pop", ()))
    return any(ast.unparse(pop).startswith(f"{ast.unparse(mapping)}.pop(") for pop in pops)


def bindings_of(inference: Inference, node: ast.expr, scope: Scope) -> list[tuple[Binding, bool]]:
    """A name's bindings, following the plugin's own imports, and whether each is tentative."""
    match node:
        case ast.Name():
            home = scope.home_of(node.id) or scope.module.scope
            return _bound_in(inference, home, node.id)
        case ast.Attribute() if isinstance(owner := inference.value(node.value, scope), ModuleRef):
            module = inference.program.modules.get(owner.module)
            return _bound_in(inference, module.scope, node.attr) if module else []
        case ast.Attribute() if isinstance(cls := inference.value(node.value, scope), Class):
            given = (each.names.get(node.attr) for each in inference.mro_of(cls).own[:1])
            return [(binding, False) for bindings in given for binding in bindings or ()]
    return []


def _bound_in(
    inference: Inference, scope: Scope, name: str, hops: int = 0
) -> list[tuple[Binding, bool]]:
    modules = inference.program.modules
    stars = (modules[s].scope for s in inference.program.starred(scope.module) if s in modules)
    home = next((each for each in (scope, *stars) if name in each.names), scope)
    found = []
    for binding in home.names.get(name, ()):
        match binding:
            case Imported(module=module, name=str(taken)) if module in modules and hops < _MAX_HOPS:
                found += _bound_in(inference, modules[module].scope, taken, hops + 1)
            case _:
                found.append((binding, name in home.module.tentative))
    return found
