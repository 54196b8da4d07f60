"""Tracing names to their assignments, to find a call's keywords and a site's guards."""

import ast
from collections.abc import Iterator

from nnplug.versioning.compat.inference import Inference
from nnplug.versioning.compat.scopes import (
    Assigned,
    Binding,
    Guard,
    Imported,
    Scope,
    Site,
    last_name,
)
from nnplug.versioning.compat.values import ModuleRef

_MAX_HOPS = 8
_MAX_CALLERS = 3
_HOST_TESTS = {"API_VERSION", "api_version", "hasattr"}


def origins(inference: Inference, node: ast.expr, scope: Scope, hops: int = 0) -> list[Assigned]:
    """The expressions assigned to this name. A loop over a literal list gives several."""
    match [binding for binding, _ in _bindings(inference, node, scope)]:
        case [Assigned() as only] if hops < _MAX_HOPS:
            found = origins(inference, only.value, only.scope, hops + 1)
            if not only.is_element:
                return found
            match found:
                case [Assigned(value=ast.Tuple() | ast.List() | ast.Set() as listed, scope=home)]:
                    return [Assigned(item, home) for item in listed.elts]
    return [Assigned(node, scope)]


def origin(inference: Inference, node: ast.expr, scope: Scope) -> Assigned:
    """The one expression assigned to this name, or else the expression itself."""
    found = origins(inference, node, scope)
    return found[0] if len(found) == 1 else Assigned(node, scope)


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


def guard_of(inference: Inference, site: Site) -> Guard | None:
    """Why the site may never run on this host, if there is a reason."""
    return site.context.guard or (Guard.PROBE if _is_guarded(inference, site) else None)


def _is_guarded(inference: Inference, site: Site, hops: int = 0) -> bool:
    """Whether a test of the host guards the site, or every call or import that reaches it."""
    seen: set[ast.AST] = set()
    if any(_tests_host(inference, test, seen) for test in site.context.tests):
        return True
    program, scope = inference.program, site.scope
    while scope.parent and scope.parent.parent:
        scope = scope.parent
    calls = program.calls.get(scope.name, []) if scope.name else []
    return hops < _MAX_CALLERS and any(
        callers and all(_is_guarded(inference, caller, hops + 1) for caller in callers)
        for callers in (calls, program.importers(scope.module))
    )


def _is_popped_from(inference: Inference, mapping: ast.expr) -> bool:
    pops = (site.node for site in inference.program.calls.get("pop", ()))
    return any(ast.unparse(pop).startswith(f"{ast.unparse(mapping)}.pop(") for pop in pops)


def _tests_host(inference: Inference, test: Assigned, seen: set[ast.AST]) -> bool:
    """Whether a condition depends on the host's version or names, however indirectly."""
    for node in set(ast.walk(test.value)) - seen:
        seen.add(node)
        match node:
            case ast.Call(func=ast.Name(id="getattr"), args=[_, _, _]):
                return True
            case ast.Name() | ast.Attribute() if last_name(node) in _HOST_TESTS:
                return True
            case ast.Name() | ast.Attribute():
                for binding, is_tentative in _bindings(inference, node, test.scope):
                    if is_tentative or getattr(binding, "name", None) == "API_VERSION":
                        return True
                    if any(_tests_host(inference, each, seen) for each in _results(binding)):
                        return True
    return False


def _results(binding: Binding) -> Iterator[Assigned]:
    if isinstance(binding, Assigned):
        yield binding
    elif isinstance(binding, Scope) and not binding.is_class:
        returns = (node for node in ast.walk(binding.node) if isinstance(node, ast.Return))
        yield from (Assigned(node.value, binding) for node in returns if node.value)


def _bindings(inference: Inference, node: ast.expr, scope: Scope) -> list[tuple[Binding, bool]]:
    """A name's bindings, following the plugin's own imports, and whether each is tentative."""
    match node:
        case ast.Name():
            home = inference.scope_of(node.id, scope) or scope.module.scope
            return _bound_in(inference, home, node.id)
        case ast.Attribute() if isinstance(owner := inference.value(node.value, scope), ModuleRef):
            module = inference.program.modules.get(owner.module)
            return _bound_in(inference, module.scope, node.attr) if module else []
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
