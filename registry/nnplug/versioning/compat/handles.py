"""Whether a plugin's handles can do what their factories tell the host."""

import ast
from typing import Any

from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.findings import Severity
from nnplug.versioning.compat.folding import UNKNOWN, fold
from nnplug.versioning.compat.implementation import constructor_mismatch
from nnplug.versioning.compat.origins import keywords_of, origin, outcomes
from nnplug.versioning.compat.scopes import Annotated, Assigned, Function, Scope, Site
from nnplug.versioning.compat.values import Class, Mro

_HANDLE = "ITensorHandle"
_FACTORY = "ITensorHandleFactory"
_COPIES = ("copy_in_from", "copy_out_to")
_NO_FLAGS = "MemorySource.UNDEFINED"


class HandleChecker(Checker):
    """Checks each factory whose handles are of the plugin's own classes."""

    def check(self, site: Site) -> None:
        """Check one site."""
        if isinstance(site.node, ast.ClassDef):
            cls = site.scope.module.definitions[site.node]
            mro = self.inference.mro(cls)
            if (
                mro.incomplete
                or not mro.defines("create_tensor_handle")
                or not self.inference.is_concrete(cls)
            ):
                return
            for handle in self._handles(mro):
                if self.inference.derives(mro, _FACTORY):
                    self._claims(site, mro, handle)
                elif self.inference.derives(mro, "IWorkloadFactory"):
                    self._copies(site, handle, f"the host copies to and from {cls.name}'s handles")
        elif isinstance(site.node, ast.Call) and (
            self.inference.api_class(site.node.func, site.scope) == "BackendDeclaration"
        ):
            listed = keywords_of(self.inference, site.node, site.scope).get(
                "tensor_handle_factories"
            )
            if listed and "handle_factory_preferences" not in self.program.attribute_names:
                self._declared(site, origin(self.inference, listed.value, listed.scope))

    def _claims(self, site: Site, factory: Mro, handle: Mro) -> None:
        name, kind = factory.own[0].name, handle.own[0].name
        maps, copies = (
            self._setting(factory, "supports_map_unmap"),
            self._setting(factory, "supports_copy"),
        )
        if maps is True and not self._implements(handle, "map"):
            by_default = " by default" * (not factory.defines("supports_map_unmap"))
            lacking = " and ".join(each for each in _COPIES if not self._implements(handle, each))
            fix = "Add map and unmap. Or set supports_map_unmap = False and supports_copy = True"
            message = f"{kind} lacks map, but {name}.supports_map_unmap is True{by_default}"
            if lacking:
                self._lacks(site, message, f"{fix}, and add {lacking}.")
            else:  # Most plans only copy.
                self._lacks(site, message, f"{fix}.", Severity.WARNING)
        elif maps is False and copies is True:
            self._copies(site, handle, f"{name}.supports_copy is True")
        imports = self._setting(factory, "import_flags")
        if (
            self._setting(factory, "allocator") is None
            and not imports
            and not self._implements(handle, "allocate")
        ):
            message = f"{kind} lacks allocate, and {name} has no allocator"
            self._lacks(site, message, "Set the factory's allocator, or override allocate.")
        for flags, method in ("import_flags", "import_memory"), ("export_flags", "export_memory"):
            stated = self._setting(factory, flags)
            if stated and stated is not UNKNOWN and not self._implements(handle, method):
                # Only some plans ask for it.
                message = f"{kind} lacks {method}, but {name} sets {flags}"
                self._lacks(site, message, f"Add {method}, or leave out {flags}.", Severity.WARNING)

    def _copies(self, site: Site, handle: Mro, reason: str) -> None:
        lacking = " and ".join(each for each in _COPIES if not self._implements(handle, each))
        if lacking and not self._implements(handle, "map"):
            message = f"{handle.own[0].name} cannot be mapped and lacks {lacking}, but {reason}"
            self._lacks(site, message, f"Add {lacking}.")

    def _declared(self, site: Site, listed: Assigned) -> None:
        """Check the factories that a declaration lists."""
        items = listed.value.elts if isinstance(listed.value, ast.List | ast.Tuple) else []
        classes = (self.inference.value(item, listed.scope) for item in items)
        mros = [self.inference.mro_of(cls) for cls in classes if isinstance(cls, Class)]
        own = [
            m for m in mros if m.own and not m.incomplete and self.inference.derives(m, _FACTORY)
        ]
        if "register_tensor_handle_factories" not in self.program.attribute_names:
            for factory in own:
                self._registered(site, factory)
        # A factory may keep its tensors to itself, but only beside one that does not.
        ways = ("supports_map_unmap", "supports_copy", "import_flags")
        if (
            not own
            or len(own) < len(items)
            or any(self._setting(m, way) for m in own for way in ways)
        ):
            return
        names = [factory.own[0].name for factory in own]
        message = f"the host can neither map, copy nor import the tensors of {' or '.join(names)}"
        fix = f"Set supports_copy = True, and give its handles {' and '.join(_COPIES)}."
        self._lacks(site, message, fix)

    def _registered(self, site: Site, factory: Mro) -> None:
        """The host makes the factory from the backend, and registers it under its id."""
        name = factory.own[0].name
        if problem := constructor_mismatch(self.inference, factory):
            message = f"{problem}: the host passes only the backend"
            fix = "Write `def __init__(self, backend)`."
            self.report(site, "wrong-signature", message, fix, symbol=f"{_FACTORY}.__init__")
        has_id = factory.defines("id") or self.program.may_store("id")
        if not has_id and self.inference.derives(factory, "HostTensorHandleFactory"):
            message = f"{name} inherits the id of the host's own factory"
            self.report(site, "wrong-value", message, 'Give it one of its own: id = "Vendor/Name".')

    def _lacks(
        self, site: Site, message: str, fix: str, severity: Severity = Severity.ERROR
    ) -> None:
        self.report(site, "unusable-handle", message, fix, severity=severity)

    def _handles(self, factory: Mro) -> list[Mro]:
        """The classes that `create_tensor_handle` makes, if they derive from the bare interface."""
        inference, name = self.inference, "create_tensor_handle"
        maker = inference.function_of(
            next((c.names[name] for c in factory.own if name in c.names), ())
        )
        made = [
            each
            for result in (maker.returned if maker else ())
            for each in outcomes(inference, result)
        ]
        classes = (
            inference.value(m.value.func, m.scope) for m in made if isinstance(m.value, ast.Call)
        )
        mros = [inference.mro_of(cls) for cls in dict.fromkeys(classes) if isinstance(cls, Class)]
        # With several, each may serve one purpose, such as importing.
        return [
            mro
            for mro in mros
            if len(made) == 1 and mro.own and set(mro.contract) == {_HANDLE} and not mro.incomplete
        ]

    def _implements(self, handle: Mro, name: str) -> bool:
        """Whether the handle may have this method. One that only raises does not count."""
        owner = next((c for c in handle.own if name in c.names and c not in handle.shadowed), None)
        if owner is None:
            return any(name in c.attributes for c in handle.own) or self.program.may_store(name)
        method = self.inference.function_of(owner.names[name])
        if method is None or not isinstance(method.node, Function):
            return True
        body = method.node.body[bool(ast.get_docstring(method.node)) :]
        return not (body and isinstance(body[0], ast.Raise))

    def _setting(self, factory: Mro, name: str) -> Any:
        """The value of a factory's attribute, or `UNKNOWN`, which is true."""
        if self.program.may_store(name) or any(name in c.attributes for c in factory.own):
            return UNKNOWN
        match next((c.names[name] for c in factory.own if name in c.names), None):
            case [Assigned(is_element=False) as given] | [Annotated(value=Assigned() as given)]:
                return fold(self.inference, given)
            case [Scope(returned=[given])]:
                return fold(self.inference, given)
            case None if path := self.inference.inherited(factory, name):
                defaults = {"True": True, "False": False, "None": None, _NO_FLAGS: False}
                return defaults.get(self.snapshot.symbols[path].value or "", UNKNOWN)
        return UNKNOWN
