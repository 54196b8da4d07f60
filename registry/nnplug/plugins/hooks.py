"""Calling a plugin's hook, and checking what it declares.

Each plugin gets a pluggy manager to itself, so none can wrap, hide or break another's answer.
"""

import importlib
import importlib.machinery
import importlib.metadata
import inspect

import pluggy

from nnplug.plugins.discovery import PluginSource
from nnplug.plugins.importing import code_identity, load_target, own_modules
from nnplug_spec import (
    ArrayBackend,
    BackendDeclaration,
    BackendVersion,
    DeclarationError,
    hooks,
)
from nnplug_spec.deprecation import attribute_to
from nnplug_spec.errors import did_you_mean

_HOOK = hooks.nnplug_backends.__name__


def load_declaration(source: PluginSource, api_version: BackendVersion) -> BackendDeclaration:
    """Import the plugin and return the declaration that its entry point promises."""
    point = importlib.metadata.EntryPoint(source.id, source.target, source.group)
    if not point.pattern.match(source.target):
        raise DeclarationError(f'its entry point "{source.target}" does not name a module.')
    attribute_to(point.module, source.id)
    with own_modules(source):
        declared = call_hook(load_target(source, point), source.id, api_version)
    code_identity(source)  # Record the files' state now, before anyone can edit them.
    remedy = "Make them agree" + ("." if source.folder else ", then reinstall the plugin.")
    matches = [declaration for declaration in declared if declaration.id == source.id]
    if len(matches) != 1:
        ids = ", ".join(declaration.id for declaration in declared) or "nothing"
        raise DeclarationError(f"its entry point says {source.id}, but it declares {ids}. {remedy}")
    if matches[0].api_version != api_version:
        raise DeclarationError(
            f"its entry point says API {api_version}, but it declares {matches[0].api_version}. "
            + remedy
        )
    return matches[0]


def call_hook(
    plugin: object, backend_id: str | None, api_version: BackendVersion
) -> list[BackendDeclaration]:
    """Return what a module or an object declares."""
    if isinstance(plugin, type):
        raise DeclarationError(f"the plugin is the class {plugin.__name__}. Give an instance.")
    if inspect.ismodule(plugin) and not hasattr(plugin, _HOOK):
        plugin = _short_form_in(vars(plugin), backend_id) or plugin
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    try:
        manager.register(plugin, "the plugin")
    except pluggy.PluginValidationError as error:
        raise DeclarationError(" ".join(str(error).split())) from None
    _validate_hooks(manager, plugin)
    answers = manager.hook.nnplug_backends(backend_id=backend_id, api_version=api_version)
    for answer in answers or [None]:
        if not isinstance(answer, list | tuple) or not all(
            isinstance(item, BackendDeclaration) for item in answer
        ):
            raise DeclarationError(
                f"{_HOOK} returned {answer!r}, not a list of BackendDeclaration."
            )
    return [declaration for answer in answers for declaration in answer]


def _short_form_in(namespace: dict[str, object], backend_id: str | None) -> ArrayBackend | None:
    found = {value: name for name, value in namespace.items() if isinstance(value, ArrayBackend)}
    if len(found) > 1:
        first = next(iter(found.values()))
        raise DeclarationError(
            f"its module holds several ArrayBackends: {', '.join(found.values())}. Name one in "
            f'the entry point: {backend_id or "Id"} = "{namespace["__name__"]}:{first}".'
        )
    return next(iter(found), None)


def _validate_hooks(manager: pluggy.PluginManager, plugin: object) -> None:
    """Refuse what pluggy would ignore in silence, or fail on only when it is called."""
    callers = manager.get_hookcallers(plugin) or []
    if unknown := [caller.name for caller in callers if not caller.has_spec()]:
        raise DeclarationError(
            " ".join(f'"{name}" is not a hook.{did_you_mean(name, [_HOOK])}' for name in unknown)
        )
    if not callers:
        raise DeclarationError(
            f"{_HOOK} lacks the decorator nnplug_spec.hookimpl."
            if hasattr(plugin, _HOOK)
            else f"{plugin!r:.200} has neither the hook {_HOOK} nor an ArrayBackend."
        )
    for implementation in manager.hook.nnplug_backends.get_hookimpls():
        if implementation.wrapper or implementation.hookwrapper:
            raise DeclarationError(f"{_HOOK} cannot be a wrapper.")
        for parameter in inspect.signature(implementation.function).parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.POSITIONAL_ONLY):
                raise DeclarationError(
                    f'{_HOOK} takes "{parameter}" as a {parameter.kind.description} argument, '
                    "which pluggy never passes. Make it a plain argument."
                )
