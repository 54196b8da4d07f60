"""Whether code runs on one version of the host, or a test of the host may keep it from running."""

import ast
import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from nnplug.versioning.compat.folding import UNKNOWN, fold
from nnplug.versioning.compat.inference import Inference
from nnplug.versioning.compat.origins import bindings_of, origin
from nnplug.versioning.compat.scopes import (
    CONTRACT,
    Annotated,
    Assigned,
    Binding,
    Guard,
    Scope,
    Site,
    last_name,
)
from nnplug.versioning.compat.values import ModuleRef

_MAX_CALLERS = 3
_MAX_DEPTH = 4
_HOST_TESTS = {"API_VERSION", "api_version", "hasattr"}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.NotEq: operator.ne,
}


def guard_of(inference: Inference, site: Site) -> Guard | None:
    """Why the site may never run on this host, if there is a reason."""
    return site.context.guard or (Guard.PROBE if _is_guarded(inference, site) else None)


def _is_guarded(inference: Inference, site: Site, hops: int = 0) -> bool:
    """Whether a test of the host guards the site, or every call or import that reaches it."""
    if any(_may_fail_here(inference, test) for test in site.context.tests):
        return True
    program, scope = inference.program, site.scope
    while scope.parent and scope.parent.parent:
        scope = scope.parent
    calls = program.calls.get(scope.name, []) if scope.name else []
    return hops < _MAX_CALLERS and any(
        callers and all(_is_guarded(inference, caller, hops + 1) for caller in callers)
        for callers in (calls, program.importers(scope.module))
    )


def _may_fail_here(inference: Inference, test: Assigned, wanted: bool = True) -> bool:
    """Whether a condition tests the host, and is not known to come out as wanted on this one."""
    if not _tests_host(inference, test, set()):
        return False
    match test.value:
        case ast.UnaryOp(ast.Not(), operand):
            return _may_fail_here(inference, Assigned(operand, test.scope), not wanted)
        case ast.BoolOp(values=parts):
            return any(_may_fail_here(inference, Assigned(p, test.scope), wanted) for p in parts)
    value = _on_this_host(inference, test.value, test.scope)
    return value is UNKNOWN or bool(value) != wanted


def _on_this_host(inference: Inference, node: ast.expr, scope: Scope, hops: int = 0) -> Any:
    """Fold a test of `API_VERSION` or of the contract's names, for the snapshot's version."""
    source = origin(inference, node, scope)
    node, scope, snapshot = source.value, source.scope, inference.snapshot

    def part(inner: ast.expr) -> Any:
        return _on_this_host(inference, inner, scope, hops + 1) if hops < _MAX_DEPTH else UNKNOWN

    match node:
        case ast.Name() | ast.Attribute() if last_name(node) == "API_VERSION":
            is_own = any(isinstance(b, Assigned) for b, _ in bindings_of(inference, node, scope))
            return UNKNOWN if is_own else snapshot.version
        case ast.Attribute(owner, "major" | "minor" as name):
            return getattr(part(owner), name, UNKNOWN)
        case ast.Tuple(elts=[major, minor]):
            pair = part(major), part(minor)
            return UNKNOWN if UNKNOWN in pair else pair
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
            a, b = part(left), part(right)
            with contextlib.suppress(TypeError):
                return UNKNOWN if UNKNOWN in (a, b) else _COMPARISONS[type(comparison)](a, b)
        case ast.Call(ast.Name("hasattr"), [owner, ast.Constant(str(name))]):
            if inference.value(owner, scope) == ModuleRef(CONTRACT):
                return name in snapshot.members("") or UNKNOWN
    return fold(inference, source)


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
                for binding, is_tentative in bindings_of(inference, node, test.scope):
                    if is_tentative or getattr(binding, "name", None) == "API_VERSION":
                        return True
                    if any(_tests_host(inference, each, seen) for each in _results(binding)):
                        return True
    return False


def _results(binding: Binding) -> Iterator[Assigned]:
    if isinstance(binding, Assigned):
        yield binding
    elif isinstance(binding, Annotated) and isinstance(binding.value, Assigned):
        yield binding.value
    elif isinstance(binding, Scope) and not binding.is_class:
        yield from binding.returned
