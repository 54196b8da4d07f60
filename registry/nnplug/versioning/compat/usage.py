"""The plugin as a caller: the names it imports, the members it reads, the calls it makes."""

import ast
import importlib
import sys

from nnplug.plugins.discovery import GROUP_PREFIX
from nnplug.versioning.annotations import head, options, parse_type
from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.findings import Severity
from nnplug.versioning.compat.inference import IMPLEMENTS, is_contract_module
from nnplug.versioning.compat.origins import keywords_of, origins
from nnplug.versioning.compat.scopes import CONTRACT, HOST, Site, argument_of, is_contract
from nnplug.versioning.compat.values import (
    ApiSymbol,
    Class,
    Collection,
    External,
    Instance,
    ModuleRef,
    Table,
    Value,
)
from nnplug.versioning.signatures import call_mismatch, format_signature
from nnplug.versioning.snapshot import Kind, Role

_RULE = "Supports.__init__"
_DYNAMIC_CODE = {"__import__", "eval", "exec", "importlib.import_module"}
_CLOSED = (Role.HOST, Role.LAYER, Role.VALUE)
_PLAIN_TYPES = {"bool", "float", "int", "str", "tuple"}
_BUILTIN_MEMBERS = {Role.ENUM: {"name", "value"}, Role.ERROR: set(dir(Exception))}


class UsageChecker(Checker):
    """Checks each use of the contract."""

    def check(self, site: Site) -> None:
        """Check one site."""
        match node := site.node:
            case ast.Import():
                for alias in node.names:
                    self._module(site, alias.name)
            case ast.ImportFrom():
                module = site.scope.module.imported_from(node)
                if not is_contract(module) or node.names[0].name == "*":
                    self._module(site, module)
                else:
                    for alias in node.names:
                        self._name(site, module, alias.name, alias.lineno)
            case ast.Name():
                self._unbound(site, node.id)
            case ast.Attribute(ctx=ast.Store()):
                self._store(site, self.inference.value(node.value, site.scope), node.attr)
            case ast.Subscript(slice=ast.Constant(value=str(name))):
                cls = self.inference.api_class(node.value, site.scope)
                if cls and self.snapshot.role(cls) is Role.ENUM:
                    self._attribute(site, Class(cls), name)
            case ast.MatchClass() if cls := self.inference.api_class(node.cls, site.scope):
                for name in node.kwd_attrs:
                    self._attribute(site, Class(cls), name)
            case ast.Attribute():
                owner = self.inference.value(node.value, site.scope)
                self._attribute(site, owner, node.attr)
                if isinstance(owner, Collection | Table):
                    self._collection_member(site, node)
            case ast.Call():
                self._call(site, node)
                self._called_value(site, node)

    def finish(self) -> None:
        """Check that what is used as a collection is one."""
        for site in (site for module in self.program.modules.values() for site in module.iterated):
            assert isinstance(site.node, ast.expr)
            match self.inference.value(site.node, site.scope):
                case Instance(definition=str(name)) if self.snapshot.role(name) in _CLOSED:
                    members = self.snapshot.members(name)
                    if not {"__iter__", "__getitem__"} & set(self.snapshot.symbols[name].protocols):
                        lists = [n for n, m in members.items() if (m.type or "").endswith("...]")]
                        fix = f"Use one of: {', '.join(lists)}." if lists else "Put it in a list."
                        self.report(site, "wrong-type", f"a {name} is not a collection", fix)

    def _module(self, site: Site, module: str, line: int | None = None) -> None:
        if module.partition(".")[0] == HOST:
            message = f"it imports the host's {module}, which the API's version does not cover"
            fix = f"Import only {CONTRACT}, except in tests."
            self.warn(site, "host-import", message, fix)
        elif is_contract(module) and module != CONTRACT:
            severity = Severity.WARNING if is_contract_module(module) else Severity.ERROR
            message = f"the module {module} is not part of the API"
            fix = f"Import from {CONTRACT} itself."
            self.report(site, "private-module", message, fix, severity=severity, line=line)

    def _name(self, site: Site, module: str, name: str, line: int | None = None) -> None:
        known = self.snapshot.members("")
        if name in known:
            self.note_use(site, name, line)
            if module != CONTRACT:
                works = is_contract_module(module) and name in dir(importlib.import_module(module))
                severity = Severity.WARNING if works else Severity.ERROR
                message = f"{name} is imported from {module}, which is not part of the API"
                fix = f"Import it from {CONTRACT}."
                self.report(site, "private-module", message, fix, severity=severity, line=line)
        elif is_contract_module(f"{module}.{name}"):
            self._module(site, f"{module}.{name}", line)
        elif not name.startswith("__"):
            path = name if module == CONTRACT else f"{module}.{name}"
            self.report_unknown(site, path, known, line)

    def _unbound(self, site: Site, name: str) -> None:
        """Check a name that the module does not bind, so that only `import *` can give it."""
        if name.startswith("__"):
            return
        if self.program.owns(f"{site.scope.module.name}.{name}"):
            return  # Importing a submodule binds it in its package.
        stars, modules = self.program.starred(site.scope.module), self.program.modules
        is_own = any(name in modules[star].scope.names for star in stars if star in modules)
        if is_own:
            return
        if CONTRACT not in stars:
            if not (site.context.guard or self.program.may_define(site.scope.module, name)):
                is_api = name in self.snapshot.members("")
                fix = f"Import it from {CONTRACT}." if is_api else "Import it, or define it."
                # The branch may be for another Python, which has it built in.
                may_not_run = site.context.tests or site.context.expects_import_error
                report = self.warn if may_not_run else self.report
                report(site, "undefined-name", f"{name} is not defined", fix)
            return
        # No library is imported to list its names, but those already loaded can be asked.
        others = [star for star in stars if star != CONTRACT and star not in modules]
        unread = [star for star in others if star not in sys.modules or self.program.owns(star)]
        if any(hasattr(sys.modules[star], name) for star in others if star not in unread):
            return
        if not unread or name in self.snapshot.members(""):
            self._name(site, CONTRACT, name)
        elif name[0].isupper():
            message = f"{name} is not in {self.api}, but may come from {unread[0]}"
            self.unseen(site, "unknown-name", message, symbol=name)

    def _store(self, site: Site, owner: Value, name: str) -> None:
        if not isinstance(owner, Instance):
            return
        mro = self.inference.mro_of(owner)
        path = self.inference.inherited(mro, name)
        if not path or mro.incomplete or any(name in cls.names for cls in mro.own):
            return
        symbol, fix = self.snapshot.symbols[path], "Make a changed copy instead."
        if self.snapshot.is_open(mro.contract[0]):
            # Unless its class is known, the object may be of a subclass that allows it.
            if symbol.kind is not Kind.PROPERTY or not mro.own:
                return
            fix = "Use another name" + ", or override the property" * symbol.overridable + "."
        if not symbol.writable and symbol.parameters is None:
            self.report(site, "read-only", f"{path} cannot be assigned to", fix, symbol=path)

    def _attribute(self, site: Site, owner: Value, name: str) -> None:
        if isinstance(owner, ModuleRef) and is_contract(owner.module):
            self._name(site, owner.module, name)
        if not isinstance(owner, Class | Instance) or name.startswith("__"):
            return
        mro = self.inference.mro_of(owner)
        if not mro.contract or mro.incomplete or mro.defines(name):
            return
        if path := self.inference.inherited(mro, name):
            self.note_use(site, path, site.node.end_lineno)
            return
        base = mro.contract[0]
        role = self.snapshot.role(base)
        is_exact = isinstance(owner, Instance) and owner.is_super
        may_be_own = not is_exact and (mro.own or self.snapshot.is_open(base))
        may_be_unread = not mro.own and self.program.is_partial
        if may_be_own and (name in self.program.attribute_names or may_be_unread):
            return
        # The object may be of a subclass, as after `isinstance`.
        is_wider = isinstance(owner, Instance) and not mro.own
        family = self.snapshot.subclasses(base) if is_wider else []
        if paths := [f"{each}.{name}" for each in family if name in self.snapshot.members(each)]:
            self.inference.used.add(min(paths, key=lambda path: self.snapshot.symbols[path].since))
            return
        if role is None or name not in _BUILTIN_MEMBERS.get(role, ()):
            known = self.snapshot.members(base)
            self.report_unknown(site, f"{base}.{name}", known, site.node.end_lineno)

    def _collection_member(self, site: Site, node: ast.Attribute) -> None:
        path = self.inference.member_path(node.value, site.scope)
        written = path and self.snapshot.symbols[path].type
        if written and written.startswith("tuple[") and not hasattr((), node.attr):
            message = f'{path} is a tuple, which has no "{node.attr}"'
            self.report(site, "unknown-name", message, "Take one of its items first.")
        elif written and written.startswith("Mapping[") and not hasattr({}, node.attr):
            message = f'{path} is a mapping, which has no "{node.attr}"'
            self.report(site, "unknown-name", message, f'Write ["{node.attr}"].')

    def _called_value(self, site: Site, call: ast.Call) -> None:
        """Arm NN has getters where the contract has properties."""
        if path := self.inference.member_path(call.func, site.scope):
            symbol = self.snapshot.symbols[path]
            if symbol.parameters is None and symbol.type:
                kinds = set(map(head, options(parse_type(symbol.type)))) - {"None"}
                if all(kind in _PLAIN_TYPES or self.snapshot.role(kind) for kind in kinds):
                    message, fix = f"{path} is a value, not a method", "Leave out the brackets."
                    self.report(site, "wrong-call", message, fix, symbol=path)

    def _call(self, site: Site, call: ast.Call) -> None:
        match self.inference.value(call.func, site.scope), call.args:
            case _ if module := site.scope.module.named_imports.get(call):
                self._module(site, module)
            case External(path=path), _ if path in _DYNAMIC_CODE:
                message = f"{path} loads code that is named only at run time"
                self.unseen(site, "dynamic-code", message)
            case External(path="getattr"), [target, key, *default]:
                owner = self.inference.value(target, site.scope)
                if isinstance(key, ast.Constant) and not default:
                    self._attribute(site, owner, str(key.value))
                elif not default and isinstance(owner, ModuleRef) and is_contract(owner.module):
                    message = f"a name in {owner.module} is chosen at run time"
                    self.unseen(site, "dynamic-name", message)
            case Class(definition=str(name)), _:
                self._construction(site, call, name)
            case Class() as own, _:
                mro = self.inference.mro_of(own)
                is_plain = not (mro.incomplete or any(map(self.inference.decorators, mro.own)))
                inherits = is_plain and len(mro.contract) == 1 and not mro.defines("__init__")
                if (
                    inherits
                    and not mro.defines("__new__")
                    and (made := self.inference.inherited(mro, "__init__"))
                ):
                    self._arguments(site, call, made)
            case ApiSymbol(path=path, is_bound=is_bound), _:
                self._arguments(site, call, path, skip=int(not is_bound))
                if path == IMPLEMENTS.path:
                    self._rule(site, call)

    def _construction(self, site: Site, call: ast.Call, name: str) -> None:
        if self.snapshot.role(name) is Role.HOST:
            message = f"only the host makes a {name}: its constructor is not in {self.api}"
            self.report(site, "host-only", message, "Use the one that the host passes.")
        elif f"{name}.__init__" in self.snapshot.symbols:
            self._arguments(site, call, f"{name}.__init__")
        for keyword in call.keywords:
            if (path := f"{name}.{keyword.arg}") in self.snapshot.symbols and name != "Supports":
                self.note_use(site, path, keyword.lineno)
        if name == "Supports":
            self._rule(site, call)

    def _arguments(self, site: Site, call: ast.Call, path: str, skip: int = 0) -> None:
        parameters = self.snapshot.symbols[path].parameters
        if parameters is None:
            return
        self.inference.used.add(path)
        count = sum(not isinstance(argument, ast.Starred) for argument in call.args)
        keywords = keywords_of(self.inference, call, site.scope)
        whole = count == len(call.args) and all(keyword.arg for keyword in call.keywords)
        if mismatch := call_mismatch(parameters, max(count - skip, 0), keywords, whole=whole):
            name = path.removesuffix(".__init__")
            fix = f"Call it as {name}{format_signature(parameters)}."
            self.report(site, "wrong-call", f"in {self.api}, {name} {mismatch}", fix, symbol=path)

    def _rule(self, site: Site, call: ast.Call) -> None:
        """A rule's keywords are those of `Supports`, and the fields of one of its layers."""
        keywords = keywords_of(self.inference, call, site.scope)
        given = argument_of(call, 0, "layer")
        named = origins(self.inference, given, site.scope) if given else []
        layers = [name for e in named if (name := self.inference.api_class(e.value, e.scope))]
        if not layers or len(layers) < len(named) or _RULE not in self.snapshot.symbols:
            return
        self.inference.used.add(_RULE)
        for layer in layers:
            if since := self.newer_than_plugin(layer):
                message = f"{layer} arrived in API {since}, so no host offers it to this plugin"
                fix = f'Declare "{GROUP_PREFIX}{since}", beside its present group or instead.'
                self.warn(site, "newer-layer", message, fix)
        general = [p.name for p in self.snapshot.symbols[_RULE].parameters or () if p.takes_keyword]
        fields = {
            name: f"{layer}.{name}"
            for layer in layers
            for name, symbol in self.snapshot.members(layer).items()
            if symbol.kind is Kind.FIELD
        }
        for name, argument in keywords.items():
            line = argument.value.lineno if argument.scope.module is site.scope.module else None
            if name == "constant_inputs":
                self.note_use(site, "Supports.constant_inputs", line)
            elif name in fields:
                self.note_use(site, fields[name], line)
            elif name not in general:
                self.report_unknown(site, f"{layers[0]}.{name}", [*fields, *general], line)
