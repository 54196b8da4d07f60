"""The plugin as an implementer: its subclasses and its short-form functions."""

import ast
import difflib
import re
from collections.abc import Collection

from nnplug.versioning.annotations import parse_type
from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.findings import Severity
from nnplug.versioning.compat.inference import IMPLEMENTS, KERNEL_KEYWORDS, Inference
from nnplug.versioning.compat.mismatches import described, mismatch
from nnplug.versioning.compat.scopes import (
    Annotated,
    Assigned,
    Binding,
    Function,
    Scope,
    Site,
    last_name,
)
from nnplug.versioning.compat.values import External, Instance, Mro, Value
from nnplug.versioning.signatures import call_mismatch, format_signature, override_mismatch
from nnplug.versioning.snapshot import Kind, Parameter, Passing, Symbol

_PROPERTIES = ("property", "cached_property")
_KEEP_SIGNATURE = {
    "abstractmethod",
    "cache",
    "classmethod",
    "final",
    "lru_cache",
    "override",
    "staticmethod",
}
_TYPO_SIMILARITY = 0.85
_WRITE_CONSTRUCTOR = ("dataclass", "define", "frozen", "mutable")
_RENAMED = {
    "import": "import_memory",
    "optimize_sub_graph": "optimize_subgraph_view",
    "optimizations": "fusions",
}
"""Arm NN's members whose counterparts have other words."""


def parameters_of(function: Function | ast.Lambda) -> list[Parameter]:
    """A function's parameters, `self` included."""
    args = function.args
    named = [
        *((arg, Passing.POSITION) for arg in args.posonlyargs),
        *((arg, Passing.EITHER) for arg in args.args),
        *((arg, Passing.KEYWORD) for arg in args.kwonlyargs),
    ]
    defaults = [*args.defaults, *args.kw_defaults]
    defaults[:0] = [None] * (len(named) - len(defaults))
    parameters = [
        Parameter(arg.arg, passing, default="..." if default else None)
        for (arg, passing), default in zip(named, defaults, strict=True)
    ]
    for arg, passing in (args.vararg, Passing.MORE_POSITIONS), (args.kwarg, Passing.MORE_KEYWORDS):
        parameters += [Parameter(arg.arg, passing)] if arg else []
    return parameters


def constructor_mismatch(
    inference: Inference, mro: Mro, count: int = 1, keywords: Collection[str] = ()
) -> str | None:
    """Say why one of the plugin's classes cannot be made from these arguments."""
    for owner in (owner for owner in mro.own if owner not in mro.shadowed):
        match owner.names.get("__init__"):
            case [Scope(node=ast.FunctionDef(decorator_list=[]) as constructor)]:
                own = parameters_of(constructor)
                own = own[1:] if own and own[0].takes_position else own
                problem = call_mismatch(own, count, keywords)
                return problem and f"{owner.name}.__init__ {problem}"
            case None if not inference.decorators(owner):  # `dataclass` writes one.
                continue
        break
    return None


def format_member(name: str, symbol: Symbol) -> str:
    """The `def` line or assignment that would implement a member."""
    if symbol.kind is Kind.ATTRIBUTE:
        return f"{name} = ..."
    prefix = "@property " * (symbol.kind is Kind.PROPERTY)
    return f"{prefix}def {name}{format_signature(symbol.parameters or (), 'self')}"


class ImplementationChecker(Checker):
    """Checks what the host will call."""

    def check(self, site: Site) -> None:
        """Check one site."""
        inference = self.inference
        match node := site.node:
            case ast.ClassDef():
                self._class(site, site.scope.module.definitions[node])
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                function = site.scope.module.definitions[node]
                if any(inference.value(d, site.scope) == IMPLEMENTS for d in node.decorator_list):
                    message, fix = "implements is not told a layer", "Write `implements(Layer)`."
                    self.report(site, "wrong-call", message, fix, symbol=IMPLEMENTS.path)
                layers = inference.implemented_layers(function)
                # Any other decorator may change the signature.
                harmless = sum(map(_keeps_signature, inference.decorators(function)))
                if len(layers) + harmless == len(node.decorator_list):
                    for layer in layers:
                        self._kernel(site, node, layer)
            case ast.Call(func=ast.Call() as rule, args=[given]):  # implements(...)(function)
                if inference.value(rule.func, site.scope) != IMPLEMENTS:
                    return
                kernel = inference.value(given, site.scope)
                if isinstance(kernel, Scope) and not kernel.outside.is_class:
                    match kernel.node:
                        case ast.Lambda() | ast.FunctionDef(decorator_list=[]) as plain:
                            self._kernel(site, plain, inference.ruled_layer(rule, site.scope))

    def _class(self, site: Site, cls: Scope) -> None:
        mro = self.inference.mro(cls)
        for base in getattr(cls.node, "bases", ()):
            name = self.inference.api_class(base, site.scope)
            if name and not self.snapshot.is_open(name):
                message = f"{name} is not an interface, so a minor version may break {cls.name}"
                fix = f"Hold a {name} instead of deriving from it."
                self.warn(site, "closed-class", message, fix)
        inherited = {
            name: f"{base}.{name}"
            for base in reversed(mro.contract)
            for name, symbol in self.snapshot.members(base).items()
            if symbol.overridable and name != "__init__"
        }
        for owner in mro.own:
            is_mixin = not self.inference.mro(owner).contract and owner not in mro.shadowed
            if (owner is cls or is_mixin) and isinstance(owner.node, ast.ClassDef):
                earlier = mro.own[: mro.own.index(owner)]
                given = owner.names | owner.attributes
                names = [n for n in given if not any(n in each.names for each in earlier)]
                definition = Site(owner.node, owner.outside, site.context)
                self._members(definition, owner, names, mro, inherited)
        if mro.contract and self.inference.is_concrete(cls):
            self._required(site, cls, mro, inherited)
            self._constructor(site, mro)

    def _members(
        self, site: Site, cls: Scope, names: list[str], mro: Mro, inherited: dict[str, str]
    ) -> None:
        for name in names:
            bindings = cls.names.get(name, [])
            line = _line_of((bindings or cls.attributes[name])[-1], site)
            if name in inherited and (since := self.newer_than_plugin(inherited[name])):
                message = f"{inherited[name]} arrived in API {since}, so the host ignores this one"
                fix = f"Declare API {since} if it is meant as an override; if not, rename it."
                self.warn(site, "newer-member", message, fix, line=line)
            elif name in inherited:
                self.note_use(site, inherited[name], line)
                if member := self.inference.function_of(bindings):
                    self._override(site, cls, member, inherited[name])
                elif self.snapshot.symbols[inherited[name]].parameters is None:
                    self._value(site, cls, inherited[name], line)
            elif inherited and not name.startswith("_") and name not in self.program.read_names:
                unused = {
                    other: path for other, path in inherited.items() if not mro.defines(other)
                }
                self._misspelt(site, cls, name, unused, line)

    def _value(self, site: Site, cls: Scope, path: str, line: int | None) -> None:
        """Check what a class assigns to an attribute that the host reads."""
        name, wanted = (
            path.rpartition(".")[2],
            parse_type(self.snapshot.symbols[path].type or "Any"),
        )
        match cls.names.get(name, []) + cls.attributes.get(name, []):
            case [Assigned(is_element=False) as given] | [Annotated(value=Assigned() as given)]:
                if found := mismatch(self.inference, given, wanted, nominal=False):
                    message, fix = f"{cls.name}.{name} is {found}", f"Give {described(wanted)}."
                    self.report(site, "wrong-type", message, fix, symbol=path, line=line)

    def _misspelt(
        self, site: Site, cls: Scope, name: str, unused: dict[str, str], line: int | None
    ) -> None:
        """Check a member that nothing reads against the contract's that the class leaves out."""
        meant = next((other for other in unused if _is_respelling(name, other)), None)
        if meant and self.snapshot.symbols[unused[meant]].required:
            return  # It is reported as missing.
        if meant and not (name.islower() or name.isupper()):
            message = f"{cls.name}.{name} is spelt as in Arm NN, so the host ignores it"
            fix = f"Write `{format_member(meant, self.snapshot.symbols[unused[meant]])}`."
            self.report(site, "misspelt-override", message, fix, line=line)
            return
        close = difflib.get_close_matches(_snake_case(name), unused, 1, _TYPO_SIMILARITY)
        for other in [meant] if meant else close:
            message = f"{cls.name}.{name} overrides nothing in {self.api}, and is not used"
            self.warn(site, "near-miss", message, f'Did you mean "{other}"?', line=line)

    def _required(self, site: Site, cls: Scope, mro: Mro, inherited: dict[str, str]) -> None:
        for name, path in inherited.items():
            symbol = self.snapshot.symbols[path]
            if not symbol.required:
                continue
            owners = [owner for owner in mro.own if name in owner.names]
            if symbol.kind is Kind.ATTRIBUTE:
                is_given, may_be_set = mro.defines(name), self.program.may_store(name)
            else:
                # Python counts an abstract method as given only by a class that comes before its
                # own, and only if it is there when the class is made or is updated.
                may_be_set = self._may_update_abstract_methods(mro, name)
                is_late = name in cls.attached and not may_be_set
                is_given = bool(set(owners) - set(mro.shadowed)) and not is_late
            if is_given:
                continue
            spelt = [n for owner in mro.own for n in owner.names if _is_respelling(n, name)]
            if name in cls.attached:
                fix = f"Call abc.update_abstractmethods({cls.name}) once it is attached."
            elif owners:
                fix = f"List {owners[0].name} first among the bases."
            elif spelt:
                fix = f"In place of {spelt[0]}, write `{format_member(name, symbol)}`."
            else:
                fix = f"Add `{format_member(name, symbol)}`."
            unless = (
                ", unless a base that was not read gives it"
                if mro.incomplete
                else ", unless it is attached later" * may_be_set
            )
            message = f"{cls.name} lacks {path}, which {self.api} requires{unless}"
            severity = Severity.UNSEEN if unless else Severity.ERROR
            self.report(site, "missing-method", message, fix, symbol=path, severity=severity)

    def _may_update_abstract_methods(self, mro: Mro, name: str) -> bool:
        """Whether the plugin has the means to give a class an abstract method from outside."""
        program, cls = self.program, mro.own[0]
        if name in cls.attached or program.may_store(name):
            return (
                "update_abstractmethods" in program.calls
                or "__abstractmethods__" in program.attribute_names
                or (name not in cls.attached and len(mro.own) > 1)
            )
        keywords = (k for owner in mro.own for k in getattr(owner.node, "keywords", ()))
        rewriters = [d for d in self.inference.decorators(cls) if isinstance(d, Scope)]
        return any(
            k.arg == "metaclass" and last_name(k.value) != "ABCMeta" for k in keywords
        ) or any(
            re.search(rf"def {name}\b|\btype\(\S+, ", ast.unparse(each.node)) for each in rewriters
        )

    def _constructor(self, site: Site, mro: Mro) -> None:
        """Check that the contract's constructor runs, if the class needs what that sets."""
        base, inference = mro.contract[0], self.inference
        unset = [
            name
            for name, symbol in self.snapshot.members(base).items()
            if symbol.kind is Kind.ATTRIBUTE and symbol.value is None and not symbol.required
            if not (mro.defines(name) or self.program.may_store(name))
            # The host never reads a factory's `backend`.
            if name != "backend" or self._reads_from_self(mro, name)
        ]
        if not unset or mro.incomplete or not self.snapshot.is_open(base):
            return
        for owner in (owner for owner in mro.own if owner not in mro.shadowed):
            calls = [
                s
                for s in self.program.calls.get("__init__", ())
                if s.scope.enclosing_class is owner
            ]
            functions = [(s.call.func, s.scope) for s in calls]
            targets = [inference.value(getattr(f, "value", f), scope) for f, scope in functions]
            if not all(isinstance(target, Instance) for target in targets):
                return  # It names the class whose constructor it calls.
            is_written = inference.is_decorated(owner, *_WRITE_CONSTRUCTOR) and not any(
                keyword.arg == "init"
                for decorator in getattr(owner.node, "decorator_list", ())
                for keyword in getattr(decorator, "keywords", ())
            )
            own = inference.function_of(owner.names.get("__init__", ()))
            if (own or is_written) and not calls:
                path = f"{base}.__init__"
                passed = [
                    p.name for p in self.snapshot.symbols[path].parameters or () if p.takes_position
                ]
                message = f"{owner.name}.__init__ never calls {path}, which sets {unset[0]}"
                fix = f"Begin it with `super().__init__({', '.join(passed)})`."
                self.report(site, "missing-super", message, fix, line=_line_of(own, site))
                return

    def _reads_from_self(self, mro: Mro, name: str) -> bool:
        return any(
            isinstance(node := site.node, ast.Attribute)
            and (last_name(node.value), node.attr) == ("self", name)
            and site.scope.enclosing_class is owner
            for owner in mro.own
            for site in owner.module.sites
        )

    def _override(self, site: Site, cls: Scope, method: Scope, path: str) -> None:
        node, symbol, inference = method.node, self.snapshot.symbols[path], self.inference
        assert isinstance(node, Function | ast.Lambda)
        name, line = path.rpartition(".")[2], _line_of(method, site)
        where = f"{cls.name}.{name}"
        decorators = inference.decorators(method)
        if inference.is_decorated(method, *_PROPERTIES):
            problem = None if symbol.parameters is None else "is a property, not a method"
        elif not all(map(_keeps_signature, decorators)):
            message = f"a decorator hides the signature of {where}"
            self.unseen(site, "hidden-signature", message, line=line)
            return
        elif symbol.parameters is None:
            problem = "is a method, where the host reads a value"
        elif isinstance(node, ast.AsyncFunctionDef):
            problem = "is async, and the host awaits nothing"
        else:
            own, problem = parameters_of(node), None
            if not inference.is_decorated(method, "staticmethod"):
                problem = call_mismatch(own, 1, (), whole=False) and "lacks self"
                own = own[1:] if own and own[0].takes_position else own
            problem = problem or override_mismatch(own, symbol.parameters)
        if problem:
            message = f"{where} {problem}, unlike {path} in {self.api}"
            fix = f"Write `{format_member(name, symbol)}`."
            self.report(site, "wrong-signature", message, fix, symbol=path, line=line)

    def _kernel(self, site: Site, node: Function | ast.Lambda, layer: str | None) -> None:
        inputs = self.snapshot.members(layer).get("input_names") if layer else None
        listed = parse_type((inputs and inputs.value) or "None")
        if not isinstance(listed, ast.Tuple):
            return
        names = ["layer", *(str(getattr(item, "value", "")) for item in listed.elts)]
        own, name = parameters_of(node), getattr(node, "name", "the lambda")
        extras = [p.name for p in own if p.passing is Passing.KEYWORD and p.name in KERNEL_KEYWORDS]
        if problem := call_mismatch(own, len(names), extras):
            message = f"{name} {problem}, so it cannot run {layer} in {self.api}"
            fix = f"Have it take ({', '.join(names)}), and info, setup or out by keyword only."
            self.report(site, "wrong-signature", message, fix, symbol=f"{layer}.input_names")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _is_respelling(name: str, member: str) -> bool:
    """Whether a name is Arm NN's for this member: in camel case, and perhaps with `Get`."""
    words = _snake_case(name)
    spellings = (_RENAMED.get(each, each) for each in (words, words.removeprefix("get_")))
    return member.replace("_", "") in (each.replace("_", "") for each in spellings)


def _line_of(binding: Binding, site: Site) -> int | None:
    """The line of a member's definition, if that is in the site's module."""
    match binding:
        case Scope(module=module, node=node) | Assigned(value=node, scope=Scope(module=module)):
            return getattr(node, "lineno", None) if module is site.scope.module else None
    return None


def _keeps_signature(decorator: Value) -> bool:
    """Whether it returns its function, or a wrapper that forwards all its arguments."""
    match decorator:
        case External():
            return decorator.name in _KEEP_SIGNATURE
        case Scope(node=ast.FunctionDef(args=outer, body=[*_, ast.Return(ast.Name(result))])):
            if len(outer.args) != 1:
                return False
            wrapped = outer.args[0].arg
            match decorator.names.get(result):
                case [Scope(node=ast.FunctionDef(args=a) as wrapper)] if a.vararg and a.kwarg:
                    given = [*(arg.arg for arg in a.args), f"*{a.vararg.arg}", f"**{a.kwarg.arg}"]
                    return f"{wrapped}({', '.join(given)})" in ast.unparse(wrapper)
                case [_]:
                    return result == wrapped
    return False
