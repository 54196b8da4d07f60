"""Whether a plugin's distribution holds, or depends on, all that the plugin imports."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence

from nnplug.versioning.compat.checker import Checker
from nnplug.versioning.compat.findings import Severity
from nnplug.versioning.compat.guards import guard_of
from nnplug.versioning.compat.scopes import CONTRACT, HOST, Module, Site, dotted_name
from nnplug.versioning.compat.targets import installed_packages
from nnplug.versioning.compat.values import ModuleRef
from nnplug_spec.errors import did_you_mean

_ALWAYS_THERE = {CONTRACT, HOST, "attr", "attrs", "ml_dtypes", "numpy", "pluggy", "__main__"}
"""The contract and the libraries that it imports itself."""

_PLATFORM_TESTS = ("os.name", "platform.", "sys.platform", "sys.version_info")


class PackagingChecker(Checker):
    """Checks the imports that are not of the contract."""

    def check(self, site: Site) -> None:
        """Check a name that is read from one of the plugin's modules."""
        if isinstance(node := site.node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            owner = self.inference.value(node.value, site.scope)
            if isinstance(owner, ModuleRef) and (module := self.program.modules.get(owner.module)):
                self._name(site, module, node.attr)

    def finish(self) -> None:
        """Check every import."""
        libraries: dict[str, list[Site]] = {}
        for site, name, taken in self._imports():
            top = name.partition(".")[0]
            if self.program.owns(top):
                self._own(site, name, taken)
            elif top not in _ALWAYS_THERE and top not in sys.stdlib_module_names:
                libraries.setdefault(top, []).append(site)
        if libraries and (requirements := self.program.plugin.requirements) is not None:
            self._declared(libraries, requirements)

    def _imports(self) -> Iterator[tuple[Site, str, str | None]]:
        """Each module that is imported, with the name that is taken from it."""
        for module in self.program.modules.values():
            for name, site in module.imports:
                node = site.node
                if not isinstance(node, ast.ImportFrom):
                    yield site, name, None
                elif node.level > len(list(filter(None, module.package.split(".")))):
                    message = f"a relative import leads out of {module.package or module.name}"
                    fix = "Put the modules in one package, or import by the full name."
                    self.report(site, "missing-module", message, fix)
                else:
                    source = module.imported_from(node)
                    yield site, source, name[len(source) + 1 :] or None

    def _own(self, site: Site, name: str, taken: str | None) -> None:
        program = self.program
        if not program.owns(name):
            parent = name
            while not program.owns(parent):
                missing, parent = parent, parent.rpartition(".")[0]
            self._missing(site, parent, missing, f"the module {missing} is not in the distribution")
        elif taken and (module := program.modules.get(name)):
            self._name(site, module, taken)

    def _name(self, site: Site, module: Module, name: str) -> None:
        path = f"{module.name}.{name}"
        is_special = name.startswith("__") and name != "__version__"
        if is_special or self.program.may_define(module, name) or self.program.plugin.locate(path):
            return
        hint = did_you_mean(name, sorted(module.scope.names.keys() - {name})).strip()
        if module.package == module.name:  # It may be meant as a module of this package.
            message = f"{module.name} neither defines {name} nor holds a module of that name"
            self._missing(site, module.name, path, message, hint)
        else:
            message = f"{module.name} does not define {name}"
            self.report(site, "undefined-name", message, hint or "Define it, or correct the name.")

    def _missing(self, site: Site, parent: str, module: str, message: str, hint: str = "") -> None:
        package, plugin = self.program.modules.get(parent), self.program.plugin
        fix = hint or "Have the build include it, or correct the import."
        if package.is_dynamic if package else self._may_hold_more(parent):
            return
        if plugin.may_build(module):
            message, fix = f"{message}, but its build may make it", "Give the wheel."
            self.unseen(site, "missing-module", message, fix)
        else:
            severity = Severity.UNSEEN if _depends_on_platform(site) else Severity.ERROR
            self.report(site, "missing-module", message, fix, severity=severity)

    def _may_hold_more(self, unread: str) -> bool:
        """A compiled module can make submodules, and others can add to a namespace package."""
        plugin = self.program.plugin
        if (path := plugin.locate(unread)) and path.is_file():
            return True
        home = plugin.module.rpartition(".")[0]
        is_beside_entry_point = f"{unread}.".startswith(f"{home}.")
        return not (is_beside_entry_point or unread.partition(".")[0] in self.program.modules)

    def _declared(self, libraries: dict[str, list[Site]], requirements: Sequence[str]) -> None:
        """A distribution's name need not be its module's, unless it is installed and says so."""
        undeclared, has_unknown = set(libraries), False
        for name in {
            found[0] for each in requirements if (found := re.match(r"[\w.-]+", each.strip()))
        }:
            packages = installed_packages(name)
            given = packages & libraries.keys() or {m for m in libraries if _is_named_for(name, m)}
            undeclared -= given
            has_unknown |= not (packages or given or name in ("python", *_ALWAYS_THERE))
        for library in sorted(undeclared):
            site = next(filter(self._is_needed, libraries[library]), None)
            if site and (not has_unknown or library in installed_packages(library)):
                message = f"it imports {library}, which its distribution neither holds nor declares"
                fix = "Add it to the project's dependencies, or to its build if it is your own."
                self.warn(site, "undeclared-import", message, fix)

    def _is_needed(self, site: Site) -> bool:
        is_optional = site.context.expects_import_error or _depends_on_platform(site)
        return not (is_optional or site.scope.module.is_dynamic or guard_of(self.inference, site))


def _is_named_for(distribution: str, module: str) -> bool:
    """As PyYAML is for yaml, and onnxruntime-gpu for onnxruntime."""
    name, module = (re.sub(r"[-_.]", "", each).lower() for each in (distribution, module))
    return (len(module) > 2 and module in name) or module == name


def _depends_on_platform(site: Site) -> bool:
    names = (dotted_name(node) for test in site.context.tests for node in ast.walk(test.value))
    return any(name.startswith(_PLATFORM_TESTS) for name in names if name)
