"""Warning of deprecated names that a plugin uses without calling them: overrides and rules."""

from collections.abc import Iterable, Iterator

import nnplug_spec
from nnplug_spec import Fusion, Maybe, Supports
from nnplug_spec.deprecation import DEPRECATIONS, warn_once


def subclasses(cls: type) -> Iterator[type]:
    """Every class that derives from this one, however remotely."""
    direct: list[type] = type.__subclasses__(cls)
    for subclass in direct:
        yield subclass
        yield from subclasses(subclass)


def warn_of_deprecated(plugin: str, rules: Iterable[Supports], fusions: Iterable[Fusion]) -> None:
    """Warn of what this plugin's rules name, and of what any imported plugin overrides."""
    if not DEPRECATIONS:
        return
    steps = [step.rule if isinstance(step, Maybe) else step for f in fusions for step in f.steps]
    named = {path for rule in (*rules, *steps) for path in _named_by(rule)}
    for path in DEPRECATIONS:
        if path in named:
            warn_once(path, "", plugin=plugin)
        name, _, member = path.partition(".")
        if isinstance(owner := getattr(nnplug_spec, name, None), type):
            for subclass in subclasses(owner):
                if not member or member in vars(subclass):
                    warn_once(path, subclass.__module__)


def _named_by(rule: Supports) -> Iterator[str]:
    yield rule.layer.__name__
    yield from (f"{base.__name__}.{name}" for base in rule.layer.__mro__ for name in rule.fields)
