"""The arguments of a plugin's calls, above all those of its rules and its declaration."""

import ast

from nnplug.versioning.annotations import parse_type
from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.folding import Folder, Refused
from nnplug.versioning.compat.implementation import constructor_mismatch, parameters_of
from nnplug.versioning.compat.mismatches import described, mismatch
from nnplug.versioning.compat.origins import keywords_of, origins
from nnplug.versioning.compat.scopes import Assigned, Function, Scope, Site
from nnplug.versioning.compat.values import ApiSymbol, Class
from nnplug.versioning.signatures import call_mismatch

_TEST_CLASSES = ("BackendDeclaration.", "ITensorHandleFactoryRegistry.")
"""These refuse an object that has the right methods and the wrong class."""


class ArgumentChecker(Checker):
    """Checks the arguments of each call whose target is known."""

    def check(self, site: Site) -> None:
        """Check one site."""
        if not isinstance(call := site.node, ast.Call):
            return
        match self.inference.value(call.func, site.scope):
            case Class(definition=str(name)):
                path = f"{name}.__init__"
            case ApiSymbol(path=path, is_bound=True):
                pass
            case Class(definition=Scope() as own) | (Scope() as own):
                self._own_call(site, call, own)
                return
            case _:
                return
        if problem := self._refusal(site, call):
            message, _, fix = problem.partition(". ")
            fix = fix or "Correct it: this line raises an error."
            self.report(site, "wrong-value", message.removesuffix("."), fix)
        elif path in self.snapshot.symbols:
            self._types(site, call, path)

    def _own_call(self, site: Site, call: ast.Call, callee: Scope) -> None:
        """Check a call of the plugin's own plain function, or subclass of an interface."""
        keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
        count = sum(not isinstance(argument, ast.Starred) for argument in call.args)
        is_whole = count + len(keywords) == len(call.args) + len(call.keywords)
        if not is_whole or self.inference.decorators(callee) or callee.outside.is_class:
            return
        problem = None
        if isinstance(callee.node, Function) and not self.program.may_store(callee.name):
            problem = call_mismatch(parameters_of(callee.node), count, keywords)
            problem = problem and f"{callee.name} {problem}"
        elif (
            callee.is_class and (mro := self.inference.mro(callee)).contract and not mro.incomplete
        ):
            problem = constructor_mismatch(self.inference, mro, count, keywords)
        if problem:
            self.report(site, "wrong-call", problem, "Make the call and the definition agree.")

    def _refusal(self, site: Site, call: ast.Call) -> str | None:
        """What the contract says of the arguments whose values the source spells out."""
        inference, scope = self.inference, site.scope
        if (name := Folder(inference).constructor(call, scope)) is None:
            return None
        named = Folder(inference).keywords(call, scope)
        positional = [Assigned(argument, scope) for argument in call.args]
        if name == "Supports" and not positional and "layer" in named:
            positional = [named.pop("layer")]
        # A loop over layers makes the call once for each.
        firsts = origins(inference, positional[0].value, positional[0].scope) if positional else []
        if name == "Supports":
            named = self._known_keywords(named, firsts)
        problems = []
        for arguments in [[first, *positional[1:]] for first in firsts] or [positional]:
            try:
                Folder(inference).call(name, arguments, named)
            except Refused as refusal:
                problems.append(str(refusal))
        # Under a condition, the call may be made for only some of them.
        is_sure = problems and (not site.context.tests or len(problems) >= len(firsts))
        return problems[0] if is_sure else None

    def _known_keywords(
        self, named: dict[str, Assigned], layers: list[Assigned]
    ) -> dict[str, Assigned]:
        """Leave out the keywords that are reported as unknown names."""
        rule = self.snapshot.symbols.get("Supports.__init__")
        known = {parameter.name for parameter in (rule and rule.parameters) or ()}
        for layer in layers:
            name = self.inference.api_class(layer.value, layer.scope)
            known.update(self.snapshot.members(name) if name else ())
        return {key: value for key, value in named.items() if key in known}

    def _types(self, site: Site, call: ast.Call, path: str) -> None:
        parameters = self.snapshot.symbols[path].parameters or ()
        given = keywords_of(self.inference, call, site.scope)
        if not any(isinstance(argument, ast.Starred) for argument in call.args):
            names = (parameter.name for parameter in parameters if parameter.takes_position)
            given |= {n: Assigned(a, site.scope) for n, a in zip(names, call.args, strict=False)}
        nominal = path.startswith(_TEST_CLASSES)
        for parameter in (parameter for parameter in parameters if parameter.name in given):
            wanted = parse_type(parameter.type)
            if found := mismatch(self.inference, given[parameter.name], wanted, nominal=nominal):
                callee = path.removesuffix(".__init__")
                message = f"{callee} cannot take {found} as {parameter.name}"
                self.report(site, "wrong-type", message, f"Give {described(wanted)}.", symbol=path)
