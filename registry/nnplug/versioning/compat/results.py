"""What a plugin's hook, overrides, predicates and short-form functions give back to the host."""

import ast

from nnplug.versioning.annotations import head, options, parse_type
from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.implementation import parameters_of
from nnplug.versioning.compat.inference import IMPLEMENTS
from nnplug.versioning.compat.mismatches import described, mismatch
from nnplug.versioning.compat.origins import outcomes
from nnplug.versioning.compat.scopes import Assigned, Function, Scope, Site
from nnplug.versioning.compat.values import ApiSymbol, Class, External
from nnplug.versioning.signatures import call_mismatch
from nnplug.versioning.snapshot import HOOK_PREFIX, Passing

_NOT_LISTS = {
    ast.Dict: "a dictionary",
    ast.DictComp: "a dictionary",
    ast.GeneratorExp: "a generator",
    ast.Set: "a set",
    ast.SetComp: "a set",
}


class ResultChecker(Checker):
    """Checks the results of the functions that the host calls."""

    def check(self, site: Site) -> None:
        """Check one site."""
        if isinstance(node := site.node, ast.Call):
            for keyword in (keyword for keyword in node.keywords if keyword.arg == "when"):
                self._predicate(site, keyword.value)
        if not isinstance(node, Function):
            return
        inference, function = self.inference, site.scope.module.definitions[node]
        decorators = inference.decorators(function)
        if decorators == [ApiSymbol("hookimpl")] and node.name in self.snapshot.hooks:
            self._hook(site, function)
        elif decorators and len(inference.implemented_layers(function)) == len(decorators):
            self._kernel(site, function, node)
        elif function.outside.is_class and all(d == External("property") for d in decorators):
            path = inference.inherited(inference.mro(function.outside), node.name)
            if (
                path
                and self.snapshot.symbols[path].overridable
                and not self.newer_than_plugin(path)
            ):
                is_final = inference.is_concrete(function.outside)
                self._result(site, function, path, f"{function.outside.name}.{node.name}", is_final)

    def _hook(self, site: Site, function: Scope) -> None:
        """The host takes a list or a tuple, and no other iterable."""
        path = HOOK_PREFIX + function.name
        returned = [each for r in function.returned for each in outcomes(self.inference, r)]
        others = [_NOT_LISTS[type(r.value)] for r in returned if type(r.value) in _NOT_LISTS]
        if function.is_generator or others:
            self._wrong(site, function.name, others[0] if others else "a generator", path)
        elif returned and all(_is_empty(each.value) for each in function.returned):
            self._wrong(site, function.name, "an empty list", path)
        else:
            self._result(site, function, path, function.name, True)

    def _predicate(self, site: Site, given: ast.expr) -> None:
        inference = self.inference
        if inference.value(site.call.func, site.scope) not in (Class("Supports"), IMPLEMENTS):
            return
        function = inference.function_of([Assigned(given, site.scope)])
        if function is None or inference.decorators(function):
            return
        assert isinstance(function.node, Function | ast.Lambda)
        name = function.name or "the lambda"
        if problem := call_mismatch(parameters_of(function.node), 1, ()):
            message, fix = f"{name} {problem}, so it cannot be a rule's when", "Take only the node."
            self.report(site, "wrong-signature", message, fix)
        elif function.name and _never_returns_a_value(function):
            fix = "Return True, False or a reason to refuse."
            self.report(site, "wrong-result", f"{name} returns nothing", fix)

    def _kernel(self, site: Site, function: Scope, node: Function) -> None:
        fills = any(p.name == "out" and p.passing is Passing.KEYWORD for p in parameters_of(node))
        if not fills and _never_returns_a_value(function):
            fix = "Return the result, or take `out` by keyword only and fill that."
            self.report(site, "wrong-result", f"{function.name} returns nothing", fix)

    def _result(self, site: Site, function: Scope, path: str, name: str, is_final: bool) -> None:
        wanted = parse_type(self.snapshot.symbols[path].type or "Any")
        if _never_returns_a_value(function):
            if is_final and not {"Any", "None", "object"} & set(map(head, options(wanted))):
                self._wrong(site, name, "nothing", path)
            return
        for each in () if function.is_generator else function.exits:
            if isinstance(each.node, ast.Return) and each.node.value:
                given = Assigned(each.node.value, function)
                if found := mismatch(self.inference, given, wanted, nominal=True):
                    self._wrong(each, name, found, path)

    def _wrong(self, site: Site, name: str, found: str, path: str) -> None:
        wanted = described(parse_type(self.snapshot.symbols[path].type or "Any"))
        self.report(
            site, "wrong-result", f"{name} returns {found}", f"Return {wanted}.", symbol=path
        )


def _is_empty(node: ast.expr) -> bool:
    return isinstance(node, ast.List | ast.Tuple) and not node.elts


def _never_returns_a_value(function: Scope) -> bool:
    """One that ends by raising declines to answer, which is not the same."""
    assert isinstance(function.node, Function)
    raises = isinstance(function.node.body[-1], ast.Raise)
    return not (function.returned or function.is_generator or raises)
