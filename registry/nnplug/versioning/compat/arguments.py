"""What a parameter with no annotation holds, going by whoever calls its function."""

import ast
import functools
from typing import TYPE_CHECKING

from nnplug.versioning.compat.scopes import Argument, Function, Scope, Site
from nnplug.versioning.compat.values import Class, Instance, Named, Value

if TYPE_CHECKING:
    from nnplug.versioning.compat.inference import Inference

KERNEL_KEYWORDS = {"info": "WorkloadInfo", "setup": "BackendSetup", "out": "Any"}
"""What a short-form function may take by keyword only, and the types."""

_RULES = (Class("Supports"), Named("ArrayBackend.implements"))


def _positions(function: Scope) -> int:
    """How many arguments it takes by position, if `*args` counts as two."""
    assert isinstance(function.node, Function | ast.Lambda)
    args = function.node.args
    return len(args.posonlyargs + args.args) + 2 * bool(args.vararg)


class Arguments:
    """What the host passes to overrides, kernels and predicates, and the plugin to the rest."""

    def __init__(self, inference: "Inference") -> None:
        self._inference = inference

    def value(self, argument: Argument) -> Value:
        """What the parameter holds."""
        inference, function, position = self._inference, argument.function, argument.position
        if layers := inference.implemented_layers(function):
            # With one parameter it has left out the layer, which is reported as such.
            if position == 0 and len(layers) == 1 and layers[0] and _positions(function) != 1:
                return Instance(layers[0])
            written = KERNEL_KEYWORDS.get(argument.name) if position is None else None
            return inference.of_type(written) if written else None
        if function.outside.is_class and function.name:
            return self._of_method(argument)
        if position == 0 and self._is_predicate(function):
            return inference.of_type("Node")
        return self._passed(argument, function.name, function)

    def _of_method(self, argument: Argument) -> Value:
        inference, method = self._inference, argument.function
        cls, is_constructor = method.outside, method.name == "__init__"
        if method.name == "__new__" or inference.is_decorated(
            method, "staticmethod", "classmethod"
        ):
            return None
        if argument.position == 0:
            return Instance(cls)
        path = inference.inherited(inference.lineage(cls), method.name)
        if path and (symbol := inference.snapshot.symbols[path]).overridable:
            given = symbol.parameters or ()
            types = {parameter.name: parameter.type for parameter in given}
            by_position = [parameter.name for parameter in given if parameter.takes_position]
            name = argument.name
            if not is_constructor and _positions(method) > len(by_position):
                name = dict(enumerate(by_position, 1)).get(argument.position or 0, name)
            return inference.of_type(types[name]) if name in types else None
        if is_constructor:
            return self._passed(argument, cls.name, Class(cls))
        return self._passed(argument, method.name, method)

    def _is_predicate(self, function: Scope) -> bool:
        value = self._inference.value
        return any(
            value(given, site.scope) is function and value(site.call.func, site.scope) in _RULES
            for site, given in self._predicates
        )

    @functools.cached_property
    def _predicates(self) -> list[tuple[Site, ast.expr]]:
        sites = (site for named in self._inference.program.calls.values() for site in named)
        return [(site, k.value) for site in sites for k in site.call.keywords if k.arg == "when"]

    def _passed(self, argument: Argument, name: str, callee: Value) -> Value:
        """What the plugin's own calls pass, if all that may be such calls agree."""
        inference, function = self._inference, argument.function
        if not name or inference.decorators(function):
            return None
        values: set[Value] = set()
        for site in inference.program.calls.get(name, ()):
            call, scope = site.call, site.scope
            called = inference.value(call.func, scope)
            if called is None or any(isinstance(each, ast.Starred) for each in call.args):
                return None
            if called != callee:
                continue
            is_unbound = (
                called is function
                and isinstance(call.func, ast.Attribute)
                and isinstance(inference.value(call.func.value, scope), Class)
            )
            by_position = dict(enumerate(call.args, function.outside.is_class and not is_unbound))
            given = [keyword.value for keyword in call.keywords if keyword.arg == argument.name]
            given += [each for index, each in by_position.items() if index == argument.position]
            values.add(inference.value(given[0], scope) if given else None)
        return values.pop() if len(values) == 1 else None
