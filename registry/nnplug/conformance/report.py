"""The results of a check, and their text."""

import enum
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs import field, frozen

from nnplug.conformance.cases import Element, Probe
from nnplug.output.documents import document, plain
from nnplug.output.wording import counted
from nnplug_spec import Layer, Node, Tensor

_PROBE_DESCRIPTIONS = {
    Probe.OFFSET: "on tensors that start at an offset inside larger ones",
    Probe.STRIDED: "on views with gaps, which it accepted as strided",
    Probe.IN_PLACE: "with the output written over an input, which it accepted as in_place",
    Probe.CALLER_BUFFERS: "in the host's own memory plan, on the caller's buffers (see rebind)",
    Probe.THREADS: "from several threads, each with an execution context of its own",
    Probe.NETWORKS: "with these networks loaded at once",
    Probe.LIFETIME: "over many runs, loads and closes",
    Probe.PREFIXES: "one prefix of these layers after another",
}
_LAYERS_SHOWN = 6

STARTING = "contract starting up"
EXITING = "contract closing the backend and exiting"


@frozen(kw_only=True)
class Failure:
    """One way in which one subject fails on one type, shown by the smallest case that was found."""

    subject: str
    """As in `SubjectResult`."""
    kind: str
    """Such as `wrong` or `crash`. The manual lists them, and later releases may add more."""
    message: str
    """What happened, for people."""
    count: int = 1
    """How many of the subject's cases failed in this way."""
    probe: str | None = None
    """How the case was run, such as `dense` or `threads`. None outside any case."""
    layers: tuple[str, ...] = ()
    """The case's layers with their parameters and tensors, for people."""
    rules: tuple[str, ...] = ()
    """The rules that those layers fall under, for people."""
    worst: Element | None = None
    """The element that is furthest outside its tolerance."""
    reproducer: Path | None = None
    """Where the case was saved."""
    onnx_model: Path | None = None
    """The case as an ONNX model, with its inputs and expected outputs beside it."""
    replay_options: tuple[str, ...] = ()
    """What `nnplug replay` must be given again, each after `--option`."""

    def to_dict(self) -> dict[str, Any]:
        """The failure as `nnplug check --json` and `nnplug replay --json` give it."""
        return dict(plain(attrs.asdict(self)))

    def __str__(self) -> str:
        return describe_failure(self)


@frozen(kw_only=True)
class DeclinedCases:
    """The cases that a backend's engine would not take, for one reason."""

    reason: str
    """In the engine's own words."""
    count: int
    example: str
    """The smallest of their layers, for people."""


@frozen(kw_only=True)
class DataTypeResult:
    """The outcome of a rule's cases on one type of data."""

    dtype: str
    """The name of a `DataType`, such as `FLOAT32`."""
    passed: int = 0
    failed: int = 0
    declined: int = 0
    worst_tolerance_share: float = 0.0
    """The largest error in a case that passed, as a share of its tolerance."""


@frozen(kw_only=True)
class SubjectResult:
    """The outcome for one factory, rule, fusion or part of the contract."""

    subject: str
    """Such as `rule Softmax`, `rule Softmax #2`, `factory Acme/Sram` or `contract threads`."""
    description: str | None = None
    """What a rule states, for people."""
    passed: int = 0
    """The number of cases that passed."""
    skipped: int = 0
    """The number left out because of a failure that they would only have repeated."""
    failures: tuple[Failure, ...] = ()
    unexercised: tuple[str, ...] = ()
    """What it claims that no case tried, and why, for people."""
    declines: tuple[DeclinedCases, ...] = ()
    dtypes: tuple[DataTypeResult, ...] = ()
    pairs_drawn: int = 0
    """How many pairs of traits met in the layers that a rule's cases were chosen from."""
    pairs_covered: int = 0
    """How many of those met in a case that ran."""

    @property
    def declined(self) -> int:
        """The number of cases that were declined, and so neither passed nor failed."""
        return sum(decline.count for decline in self.declines)

    @property
    def failed(self) -> int:
        """The number of cases that failed."""
        return sum(failure.count for failure in self.failures)


@frozen(kw_only=True)
class CheckReport:
    """The outcome of a check. `conforms` is the verdict."""

    backend: str
    device: str | None
    """The backend's `device_identity`, if it has one."""
    plugin: str = ""
    """The plugin's distribution and API version, for people."""
    options: Mapping[str, str] = field(factory=dict, hash=False)
    """The backend's options that were set."""
    seed: int
    effort: str
    float_tolerance: float | None
    subjects: tuple[SubjectResult, ...]
    notes: tuple[str, ...] = ()
    """What to bear in mind about the verdict, for people."""

    @property
    def conforms(self) -> bool:
        """Whether no case failed, and some ran: some with layers, if any such were asked for."""
        rules = [r for r in self.subjects if r.subject.startswith(("rule ", "fusion ", "model "))]
        graphs = [r for r in self.subjects if r.subject.startswith("contract ")]
        graphs = [r for r in graphs if r.subject != EXITING]
        return any(r.passed for r in rules or graphs or self.subjects) and not self.failures

    @property
    def passed(self) -> int:
        """The number of cases that passed."""
        return sum(result.passed for result in self.subjects)

    @property
    def failed(self) -> int:
        """The number of cases that failed."""
        return sum(result.failed for result in self.subjects)

    @property
    def declined(self) -> int:
        """The number of cases that the backend's engine declined."""
        return sum(result.declined for result in self.subjects)

    @property
    def pair_share(self) -> float | None:
        """The share of the pairs of traits drawn that met in a case, if any rule was checked."""
        drawn = sum(result.pairs_drawn for result in self.subjects)
        return sum(result.pairs_covered for result in self.subjects) / drawn if drawn else None

    @property
    def skipped(self) -> int:
        """The number of cases skipped until the failures are fixed."""
        return sum(result.skipped for result in self.subjects)

    @property
    def failures(self) -> tuple[Failure, ...]:
        """Each way in which each subject fails."""
        return tuple(failure for result in self.subjects for failure in result.failures)

    @property
    def unexercised(self) -> tuple[str, ...]:
        """The claims that no case tried, for people."""
        return tuple(f"{r.subject}: {claim}" for r in self.subjects for claim in r.unexercised)

    def to_dict(self) -> dict[str, Any]:
        """The report as `nnplug check --json` gives it."""
        return document(
            self,
            conforms=self.conforms,
            passed=self.passed,
            failed=self.failed,
            skipped=self.skipped,
            declined=self.declined,
            pair_share=self.pair_share,
            failures=[failure.to_dict() for failure in self.failures],
            unexercised=self.unexercised,
            subjects=[
                attrs.asdict(r) | {"failed": r.failed, "declined": r.declined}
                for r in self.subjects
            ],
        )

    def __bool__(self) -> bool:
        """The same as `conforms`, or `assert check(...)` could never fail."""
        return self.conforms


def describe_failure(failure: Failure, plugin_folders: Iterable[Path] = ()) -> str:
    """Describe a failure, under a line that names it."""
    return "\n  ".join([f"{failure.subject}: {failure.kind}", *details(failure, plugin_folders)])


def details(failure: Failure, plugin_folders: Iterable[Path]) -> Iterator[str]:
    """Yield the lines that explain a failure."""
    yield from failure.message.splitlines()
    if failure.probe in _PROBE_DESCRIPTIONS:
        yield f"run {_PROBE_DESCRIPTIONS[Probe(failure.probe)]}"
    yield from failure.layers[:_LAYERS_SHOWN]
    if len(failure.layers) > _LAYERS_SHOWN:
        yield f"and {counted(len(failure.layers) - _LAYERS_SHOWN, 'more layer')}"
    yield from (f"under the rule {rule}" for rule in failure.rules)
    if failure.reproducer:
        yield replay_command(failure.reproducer, plugin_folders, failure.replay_options)
    if failure.onnx_model:
        yield f"as ONNX, with its data: {failure.onnx_model}"


def replay_command(
    reproducer: Path, plugin_folders: Iterable[Path], options: Iterable[str] = ()
) -> str:
    """The command that replays a case, ready to paste into a shell."""
    flags = [word for folder in plugin_folders for word in ("--plugin-folder", str(folder))]
    flags += [word for option in options for word in ("--option", option)]
    return shlex.join(["nnplug", "replay", str(reproducer), *flags])


def describe_node(node: Node) -> str:
    """Describe a layer with its parameters and its tensors."""
    inputs = ", ".join(map(describe_tensor, node.inputs))
    outputs = ", ".join(map(describe_tensor, node.outputs))
    fields = ", ".join(f"{name}={value}" for name, value in parameters(node.layer).items())
    return f"{node.name} = {type(node.layer).__name__}({fields}) of {inputs} -> {outputs}"


def describe_tensor(tensor: Tensor) -> str:
    """Describe a tensor's type and shape."""
    return f"{'constant ' * tensor.is_constant}{tensor.info}"


def parameters(layer: Layer) -> dict[str, Any]:
    """A layer's fields, with enumerations by name."""
    return {
        name: value.name if isinstance(value, enum.Enum) else value
        for name, value in attrs.asdict(layer, recurse=False).items()
        if name != "outputs"
    }
