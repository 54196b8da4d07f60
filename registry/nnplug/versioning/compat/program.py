"""The modules of a plugin that its entry point leads to, parsed and never run."""

import ast
import functools
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

from nnplug.output.wording import size
from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.indexing import index_module
from nnplug.versioning.compat.scopes import CONTRACT, HOST, Imported, Module, Scope, Site, last_name
from nnplug.versioning.compat.targets import Plugin

MAX_SOURCE_BYTES = 4 << 20


class Program:
    """A plugin's own modules. Its tests and tools are not imported by them, so are not checked."""

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.modules: dict[str, Module] = {}
        self.findings: list[Finding] = []
        """What could not be read, whichever version of the API is asked about."""
        self._tried: set[str] = set()
        self._own: set[str] = set()
        if plugin.root is None:
            problem = f'the entry point\'s module "{plugin.module}" was not found'
            fix = "Correct the entry point, or include the module in the distribution."
            fix += " If the build makes it, give the wheel." * bool(plugin.source.folder)
            self.findings.append(Finding(Severity.ERROR, "missing-module", problem, fix))
        waiting = [plugin.module]
        while waiting:
            waiting += self._load_with_parents(waiting.pop())
        self.attribute_names = {name for m in self.modules.values() for name in m.attribute_names}
        self.read_names = {name for m in self.modules.values() for name in m.read_names}
        self.mutated_names = {name for m in self.modules.values() for name in m.mutated_names}
        self.stored_names: set[str | None] = set()
        """The attributes that it sets on what may be any class or module. None is any name."""
        self._attach_members()

    @functools.cached_property
    def classes(self) -> list[Scope]:
        """Every class that it defines."""
        scopes = (scope for each in self.modules.values() for scope in each.definitions.values())
        return [scope for scope in scopes if scope.is_class]

    @functools.cached_property
    def calls(self) -> dict[str | None, list[Site]]:
        """Every call, by the last name of what it calls."""
        found: dict[str | None, list[Site]] = {}
        for site in (site for module in self.modules.values() for site in module.sites):
            if isinstance(site.node, ast.Call):
                found.setdefault(last_name(site.node.func), []).append(site)
        return found

    @functools.cached_property
    def is_partial(self) -> bool:
        """Whether it imports a module of its own that is absent or was not read."""
        sites = (site for module in self.modules.values() for _, site in module.imports)
        return bool(self.findings) or any(
            isinstance(node := site.node, ast.ImportFrom)
            and node.level
            and not self.owns(site.scope.module.imported_from(node))
            for site in sites
        )

    def importers(self, module: Module) -> list[Site]:
        """Where other modules import this one. The host itself imports the entry point's."""
        inside = f"{module.name}."
        if f"{self.plugin.module}.".startswith(inside):
            return []
        others = (each for each in self.modules.values() if not f"{each.name}.".startswith(inside))
        imports = (pair for other in others for pair in other.imports)
        return [site for name, site in imports if f"{name}.".startswith(inside)]

    def starred(self, module: Module) -> list[str]:
        """The modules whose names reach this one through `import *`, however indirectly."""
        found = list(dict.fromkeys(module.stars))
        for name in found:
            if name in self.modules:
                found += [star for star in self.modules[name].stars if star not in found]
        return found

    def owns(self, module: str) -> bool:
        """Whether the module is part of the plugin, readable or not."""
        return module in self._own

    def may_define(self, module: Module, name: str) -> bool:
        """Whether a module has this name, or may get it in a way that the source does not show."""
        sources = [module, *map(self.modules.get, self.starred(module))]
        return (
            any(each is None or each.is_dynamic or _binds(each, name) for each in sources)
            or name in self.stored_names
            or self.owns(f"{module.name}.{name}")
        )

    def may_store(self, name: str) -> bool:
        """Whether it may set this attribute on a class or a module from outside."""
        return not self.stored_names.isdisjoint((name, None))

    def _attach_members(self) -> None:
        """Count what is assigned to a class after its definition among the class's members."""
        for store in (store for module in self.modules.values() for store in module.stores):
            match [cls for cls in self.classes if cls.name == store.owner]:
                case [cls] if store.name:
                    if store.name not in cls.names:
                        cls.attached.add(store.name)
                    cls.names.setdefault(store.name, []).append(store.binding)
                case _:
                    self.stored_names.add(store.name)

    def _load_with_parents(self, dotted: str) -> Iterator[str]:
        """Read each module on the way to this name, and yield what they import."""
        for name in itertools.accumulate(dotted.split("."), "{}.{}".format):
            if name not in self._tried and name not in (CONTRACT, HOST):
                self._tried.add(name)
                if path := self.plugin.locate(name):
                    self._own.add(name)
                    if path.is_file() and (module := self._parse(name, path)):
                        self.modules[name] = module
                        yield from (imported for imported, _ in module.imports)
            if name not in self._own:
                return

    def _parse(self, name: str, path: Path) -> Module | None:
        file = self.plugin.shown(path)
        try:
            if path.suffix != ".py":
                obstacle = "is compiled"
            elif path.stat().st_size > MAX_SOURCE_BYTES:
                obstacle = f"is over {size(MAX_SOURCE_BYTES)}"
            else:
                with warnings.catch_warnings(action="ignore"):
                    tree = ast.parse(path.read_bytes())
                return index_module(name, file, tree, is_package=path.stem == "__init__")
        except (SyntaxError, ValueError) as error:
            problem = f"this Python cannot parse it: {getattr(error, 'msg', error)}"
            fix = "Correct it, or run nnplug on the Python that the plugin is written for."
            line = getattr(error, "lineno", None)
            self.findings.append(Finding(Severity.ERROR, "syntax", problem, fix, file, line))
            return None
        except (RecursionError, MemoryError):
            obstacle = "is nested too deeply"
        except OSError as error:
            obstacle = f"cannot be opened ({error.strerror})"
        problem = f"the module {name} {obstacle}, and was not read"
        self.findings.append(Finding(Severity.UNSEEN, "unread-module", problem, file=file))
        return None


def _binds(module: Module, name: str) -> bool:
    """A package's `from . import name` binds the name only if something else gives it."""
    return any(each != Imported(module.name, name) for each in module.scope.names.get(name, ()))
