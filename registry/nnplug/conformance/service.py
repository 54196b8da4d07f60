"""The part of a check that uses the backend. It runs in a worker process."""

import functools
import importlib.metadata
import random
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Final

import numpy as np
from attrs import frozen

from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import Case, Element, Finding, Kind, Passed, Probe, Skipped, Trial
from nnplug.conformance.generation.claims import Claims
from nnplug.conformance.generation.fusions import FusionCases
from nnplug.conformance.generation.layers import LayerCases, weight
from nnplug.conformance.generation.models import model_cases
from nnplug.conformance.generation.networks import CONTRACT_CHECKS, NetworkCases
from nnplug.conformance.pairs import Traits
from nnplug.conformance.reproducer import code_options
from nnplug.conformance.request import Effort, Request
from nnplug.conformance.running.factories import probes_for, untried
from nnplug.conformance.running.runner import run_case
from nnplug.plugins.factory_registry import BackendFactories
from nnplug.plugins.guard import describe, raise_if_interrupt
from nnplug.runtime import Runtime
from nnplug_spec import HOST_FACTORY_ID, LEGACY_FACTORY_ID, Error, Supports

_LAYERS_IN_ALL: Final = 800
_LAYERS_FOR_A_RULE: Final = 40
_FUSED_CHAINS_IN_ALL: Final = 40
_NONE_FOUND: Final = "all of it: no graph for it was found among the layers that the backend takes"


@frozen
class BackendSummary:
    """What there is to check. A subject is a factory, rule, fusion or part of the contract."""

    backend: str
    device: str
    subjects: Mapping[str, str | None]
    """The description of each, by name."""
    is_reference: bool
    plugin: str = ""
    """Its distribution and version, and its API version."""
    replay_options: Sequence[str] = ()


@frozen
class PlannedCase:
    """A case, with what a report needs to know of it."""

    case: Case
    rules: Sequence[str]
    """The subjects of the rules that its layers fall under."""
    traits: Traits = ()
    dtype: str = ""
    """The type of the data, in a case of one layer."""


@frozen
class Suite:
    """The cases of one subject."""

    cases: Sequence[PlannedCase]
    untried: Sequence[str]
    defect: Finding | None = None
    """What is wrong with the declaration itself."""
    drawn: Sequence[Traits] = ()
    """The layers that a rule's cases were chosen from."""


def _options_from_file(request: Request, open_runtime: Callable[[], Runtime]) -> dict[str, str]:
    """Return the saved options that the caller has left, or raise if one would load code."""
    left = {k: v for k, v in request.saved_options.items() if k not in request.own_options}
    if left:
        with open_runtime() as runtime:
            declaration = runtime._registry.declaration(runtime._registry.entry(request.backend))
        if unsafe := code_options(declaration, left):
            flags = shlex.join(word for option in unsafe for word in ("--option", option))
            raise Error(
                "the reproducer was made with an option that loads code, which a file may not "
                f"set. If you trust it, add: {flags}"
            )
    return left


class CheckService:
    """Opens the backend, derives its cases, and runs any case."""

    MESSAGE_TYPES: Final = (
        *(Request, Effort, BackendSummary, Suite, PlannedCase),
        *(Case, Probe, Trial, Finding, Kind, Element, Skipped, Passed),
    )

    def __init__(self, request: Request, cache_folder: str) -> None:
        def open_runtime() -> Runtime:
            return Runtime(
                plugins=map(_imported, request.plugins),
                plugin_folders=request.plugin_folders,
                cache_folder=cache_folder,
            )

        self._models = request.models
        options = _options_from_file(request, open_runtime) | request.own_options
        self._tested = BackendUnderTest(
            open_runtime, request.backend, options, request.float_tolerance
        )

    @functools.cached_property
    def _claims(self) -> Claims:
        return Claims(self._tested)

    def summary(self) -> BackendSummary:
        """List the subjects, each after those that it depends on."""
        backend = self._tested.backend
        registry = BackendFactories([backend])
        factories = dict.fromkeys([*backend.preferences, *(f.id for f in registry.factories)])
        factories.pop(HOST_FACTORY_ID)
        ids = factories if backend.preferences else [LEGACY_FACTORY_ID]
        subjects: dict[str, str | None] = dict.fromkeys(f"factory {id}" for id in ids)
        subjects |= {f"rule {name}": str(rule) for name, rule in self._claims.rules.items()}
        subjects |= dict.fromkeys(f"fusion {fusion.name}" for fusion in backend.fusions)
        subjects |= dict.fromkeys(f"contract {name}" for name in CONTRACT_CHECKS)
        if not backend.capabilities.dynamic_shapes:
            del subjects["contract dynamic shapes"]
        for path in self._models:
            self._tested.open_model(path).close()  # A bad file is an error before any case runs.
            subjects[f"model {path}"] = None
        is_reference = backend is self._tested.oracle.reference.backend
        api = f"API {backend.declaration.api_version.dotted}"
        plugin = f"{backend.provider}, {api}" if backend.provider else api
        again = code_options(backend.declaration, backend.options)
        return BackendSummary(backend.id, backend.device, subjects, is_reference, plugin, again)

    def suite(self, subject: str, seed: int, effort: Effort, large: bool = False) -> Suite:
        """Derive one subject's cases, or else a rule's large ones. They depend on no others."""
        kind, _, name = subject.partition(" ")
        rng = random.Random(f"{seed} {subject}")
        notes: list[str] = []
        claims = self._claims
        if kind == "rule":
            return self._rule_suite(claims.rules[name], effort, rng, large=large)
        if kind == "factory":
            probes, notes = self._factory_probes(name)
            cases = [Case(probe, factory=name) for probe in probes]
        elif kind == "model":
            numbers = np.random.default_rng(seed)
            cases = list(model_cases(self._tested, Path(name), numbers, notes))
        elif kind == "fusion":
            fusions = self._tested.backend.fusions
            count = effort.scale(max(4, _FUSED_CHAINS_IN_ALL / len(fusions)))
            named = [FusionCases(claims, f, rng) for f in fusions if f.name == name]
            cases = [case for each in named for case in each.cases(count)]
        else:
            networks, (draw, count) = NetworkCases(claims, rng), CONTRACT_CHECKS[name]
            cases = [case for _ in range(effort.scale(count)) for case in draw(networks)]
        if not cases and not notes:
            notes = [_NONE_FOUND]
        return Suite([PlannedCase(case, self.rules_in(case)) for case in cases], notes)

    def _rule_suite(
        self, rule: Supports, effort: Effort, rng: random.Random, *, large: bool
    ) -> Suite:
        claims = self._claims
        share = min(_LAYERS_FOR_A_RULE, _LAYERS_IN_ALL / sum(map(weight, claims.rules.values())))
        layers = LayerCases(claims, rule, effort.scale(share * weight(rule)), rng)
        cases = []
        for case in layers.large_cases() if large else layers.small_cases():
            node, traits = case.nodes[0], layers.traits.get(case.trials[0], ())
            dtype = node.inputs[node.layer.data_input].dtype.name
            cases.append(PlannedCase(case, self.rules_in(case), traits, dtype))
        if not (cases or large) and (why := claims.why_unreachable(rule)):
            return Suite([], [], Finding(Kind.UNREACHABLE, f"it can never apply: {why}"))
        untried = layers.untried if cases else layers.untried or [_NONE_FOUND]
        return Suite(cases, [] if large else untried, drawn=layers.drawn)

    def rules_in(self, case: Case) -> list[str]:
        """The subjects of the rules that a case's layers fall under."""
        names = map(self._claims.name_for, case.nodes)
        return [f"rule {name}" for name in dict.fromkeys(names) if name]

    def run(self, case: Case) -> Passed | Finding | Skipped:
        """Run a case."""
        self._tested.largest_error = 0.0
        return run_case(self._tested, case) or Passed(self._tested.largest_error)

    def close(self) -> None:
        """Close the backend."""
        self._tested.runtime.close()

    def _factory_probes(self, factory_id: str) -> tuple[list[Probe], list[str]]:
        """The probes that suit a factory, and what they leave untried."""
        if factory_id == LEGACY_FACTORY_ID:
            unguarded = "guard bytes around its tensors: each Legacy handle owns its memory"
            return [Probe.COPY, Probe.RELEASE], [unguarded]
        if (factory := BackendFactories([self._tested.backend]).get(factory_id)) is None:
            return [], ["all of it: another backend registers it"]
        return probes_for(factory), list(untried(factory))


def _imported(plugin: object) -> object:
    """Return a plugin object, which may be given as `module` or `module:attribute`."""
    if not isinstance(plugin, str):
        return plugin
    try:
        return importlib.metadata.EntryPoint("", plugin, "").load()
    except BaseException as error:
        raise_if_interrupt(error)
        raise Error(f'cannot import the plugin "{plugin}": {describe(error)}') from error
