"""The flags that commands share: which model on which backends, and what to feed it."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import click

from nnplug.arguments import PLACEMENTS
from nnplug.bundles.bundle import Bundle
from nnplug.cli.feeds.feed import Preparation
from nnplug.cli.values import PATH, timeout_option
from nnplug.limits import Limits
from nnplug.network import Network
from nnplug.planning.settings import Optimizations
from nnplug.runtime import Runtime, load_opened
from nnplug_spec import Shape
from nnplug_spec.errors import did_you_mean

Function: TypeAlias = Callable[..., Any]

_SWITCHES = {field.name.replace("_", "-"): field.name for field in attrs.fields(Optimizations)}


@attrs.frozen(kw_only=True)
class ModelOptions:
    """The arguments of `Runtime.load`, as the flags gave them."""

    backends: str | None = None
    pins: Mapping[str, str] = attrs.field(factory=dict)
    shapes: Mapping[str, Shape] = attrs.field(factory=dict)
    options: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict)
    strict: bool = False
    signature: str | None = None
    limits: Limits = attrs.field(factory=Limits)
    optimizations: Optimizations = attrs.field(factory=Optimizations)
    isolate: Mapping[str, str | None] = attrs.field(factory=dict)
    timeout: float | None = None
    placement: str | None = None
    trust: bool = False
    allow_compile: bool = True

    def load(self, runtime: Runtime, model: Path | Bundle, **more: Any) -> Network:
        """Load a model with these options. `more` adds to them, or overrides them."""
        return load_opened(runtime, model, **(attrs.asdict(self, recurse=False) | more))


@attrs.frozen(kw_only=True)
class InputOptions:
    """Each `--input`, and what may be done to make it fit."""

    given: tuple[str, ...] = ()
    seed: int = 0
    preparation: Preparation = attrs.field(factory=Preparation)


def _pairs(flag: click.Parameter, values: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Split at the last `=`, since the names in a model may hold one."""
    for text in values:
        key, _, value = text.rpartition("=")
        if not key:
            raise click.BadParameter(f'"{text}" is not of the form {flag.metavar}.')
        yield key, value


def parse_backends(_: click.Context, __: click.Parameter, values: Iterable[str]) -> str | None:
    """Join the uses of `--backends`. An empty one, as from an unset variable, is an error."""
    if any(not text.strip(", ") for text in values):
        raise click.BadParameter("it names no backend. `nnplug backends` lists them.")
    return ",".join(values) or None


def _pins(_: click.Context, flag: click.Parameter, values: Iterable[str]) -> dict[str, str]:
    return dict(_pairs(flag, values))


def _lengths(text: str, what: str = "a shape such as 1,3,224,224") -> Shape:
    lengths = [word for word in re.split(r"[\s,x]+", text.strip("[]() ")) if word]
    if not all(word.isdecimal() for word in lengths):
        raise click.BadParameter(f'"{text}" is not {what}.')
    return tuple(map(int, lengths))


def _shapes(_: click.Context, flag: click.Parameter, values: Iterable[str]) -> dict[str, Shape]:
    return {name: _lengths(text) for name, text in _pairs(flag, values)}


def _shape_sets(
    _: click.Context, flag: click.Parameter, values: Iterable[str]
) -> list[dict[str, Shape]]:
    """An input's first shape goes in the first set, and so on. Its last serves for the rest."""
    given: dict[str, list[Shape]] = {}
    for name, text in _pairs(flag, values):
        given.setdefault(name, []).append(_lengths(text))
    return [
        {name: shapes[min(index, len(shapes) - 1)] for name, shapes in given.items()}
        for index in range(max(map(len, given.values()), default=0))
    ]


def _capacities(_: click.Context, flag: click.Parameter, values: Iterable[str]) -> dict[str, Shape]:
    capacities: dict[str, Shape] = {}
    for name, text in _pairs(flag, values):
        capacities[name] = capacities.get(name, ()) + _lengths(text, "a list such as 32,128")
    return capacities


def parse_backend_options(
    _: click.Context, flag: click.Parameter, values: Iterable[str]
) -> dict[str, dict[str, str]]:
    """Group each `ID.KEY=VALUE` by backend, whatever the letter case of its id."""
    options: dict[str, dict[str, str]] = {}
    spellings: dict[str, str] = {}
    for text in values:
        if not (match := re.fullmatch(r"([^.=]+)\.([^=]+)=(.*)", text, re.DOTALL)):
            raise click.BadParameter(
                f'"{text}" is not of the form ID.KEY=VALUE. `nnplug backends ID` lists the keys.'
            )
        backend_id, key, value = match.groups()
        options.setdefault(spellings.setdefault(backend_id.lower(), backend_id), {})[key] = value
    return options


def _limits(_: click.Context, flag: click.Parameter, values: Iterable[str]) -> Limits:
    limits, known = {}, attrs.fields_dict(Limits)
    for key, text in _pairs(flag, values):
        if (name := key.replace("-", "_")) not in known:
            raise click.BadParameter(
                f'there is no limit "{key}".{did_you_mean(key, known)} Limits: {", ".join(known)}.'
            )
        plain = re.sub("[,_]", "", text.upper())
        if not (match := re.fullmatch(r"(\d+) ?(?:([KMGT])(?:IB)?)?", plain)):
            raise click.BadParameter(f'"{text}" is not a whole number, such as 5000, 8G or 8GiB.')
        limits[name] = int(match[1]) * 1024 ** " KMGT".index(match[2] or " ")
    return Limits(**limits)


def _switches(_: click.Context, flag: click.Parameter, values: Iterable[str]) -> Optimizations:
    words = [word.strip().replace("_", "-") for text in values for word in text.split(",")]
    for word in words:
        if word not in _SWITCHES and word != "all":
            raise click.BadParameter(f'"{word}" is not one of {", ".join(_SWITCHES)}, all.')
    off = _SWITCHES if "all" in words else words
    return Optimizations(**{_SWITCHES[word]: False for word in off})


def _numbers(_: click.Context, flag: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        numbers = tuple(map(float, text.strip("[]() ").split(",")))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)) or (flag.name == "range" and len(numbers) != 2):
        raise click.BadParameter(f'"{text}" is not of the form {flag.metavar}, in numbers.')
    if flag.name == "range" and numbers[0] == numbers[1]:
        raise click.BadParameter(f'"{text}" would give every element the same value.')
    if flag.name == "std" and 0 in numbers:
        raise click.BadParameter("values are divided by it, so it cannot be 0.")
    return numbers


def _commands(
    _: click.Context, __: click.Parameter, values: Iterable[str]
) -> dict[str, str | None]:
    """Split at the first `=`, since a command may hold one."""
    parts = (text.partition("=") for text in values)
    return {backend_id: command if sign else None for backend_id, sign, command in parts}


_repeated = functools.partial(click.option, multiple=True)

isolate_option = _repeated(
    "--isolate",
    metavar="ID[=COMMAND]",
    callback=_commands,
    help="Run a backend in a worker process. COMMAND starts its Python: `ssh board python3`.",
)

backend_option = _repeated(
    "--option",
    "options",
    metavar="ID.KEY=VALUE",
    callback=parse_backend_options,
    help="Set one of a backend's options.",
)

_shape_option = _repeated(
    "--shape",
    "shapes",
    metavar="NAME=1,3,224,224",
    callback=_shapes,
    help="The shape of an input with symbolic lengths. A * in NAME stands for any text.",
)

_MODEL_FLAGS = [
    _repeated(
        "--backends",
        metavar="A,B",
        callback=parse_backends,
        help="Backends, best first. By default NNPLUG_BACKENDS, else OpenCL if it has a device.",
    ),
    _repeated(
        "--pin",
        "pins",
        metavar="LAYER_OR_TYPE=ID",
        callback=_pins,
        help="Put a layer, or every layer of a type, on a backend.",
    ),
    _shape_option,
    backend_option,
    click.option("--strict", is_flag=True, help="Fail rather than fall back to CpuRef."),
    click.option("--signature", metavar="NAME", help="Which TFLite signature to load."),
    _repeated(
        "--limit",
        "limits",
        metavar="KEY=VALUE",
        callback=_limits,
        help=f"Change a bound on the model: {', '.join(attrs.fields_dict(Limits))}.",
    ),
    _repeated(
        "--disable",
        "optimizations",
        metavar="A,B",
        callback=_switches,
        help=f"Switch off optimizations: {', '.join(_SWITCHES)}, or all.",
    ),
    click.option(
        "--placement",
        type=click.Choice(PLACEMENTS, case_sensitive=False),
        help="Place layers by the order of --backends, the default, or by their measured time.",
    ),
    isolate_option,
    timeout_option(help="When an isolated backend counts as hung. By default after 60 s."),
]

_BUNDLE_FLAGS = [
    click.option(
        "--trust", is_flag=True, help="Use a bundle's compiled parts, which are native code."
    ),
    click.option(
        "--no-compile",
        "allow_compile",
        flag_value=False,
        default=True,
        help="Fail if a bundle does not supply every compiled part.",
    ),
]

_COMPILE_FLAGS = [
    _repeated(
        "--shape",
        "shape_sets",
        metavar="NAME=1,3,224,224",
        callback=_shape_sets,
        help="The shape of an input with symbolic lengths. Repeat a NAME to compile several.",
    ),
    _repeated(
        "--capacity",
        "capacities",
        metavar="LENGTH=32,128",
        callback=_capacities,
        help="Capacities to pad a length to, by the model's name for it.",
    ),
    click.option(
        "--trust", is_flag=True, help="No effect: an earlier bundle's parts are not used."
    ),
    *(flag for flag in _MODEL_FLAGS if flag is not _shape_option),
]

_INPUT_FLAGS = [
    _repeated(
        "--input",
        "given",
        metavar="NAME=FILE",
        help="An input: .npy, .npz, .pb, raw binary, an image, WAV, numbers such as sr=16000, "
        "`zeros` or `random`. NAME= is optional where there is no doubt.",
    ),
    click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="Seeds random inputs."
    ),
    click.option(
        "--resize",
        type=click.Choice(["stretch", "crop", "pad"], case_sensitive=False),
        help="How to fit an image or a sound of another size.",
    ),
    click.option(
        "--channels",
        type=click.Choice(["rgb", "bgr", "gray", "mono"], case_sensitive=False),
        help="The channels that the model takes.",
    ),
    click.option(
        "--layout",
        type=click.Choice(["nhwc", "nchw"], case_sensitive=False),
        help="The order of an image input's axes, where its shape leaves a doubt.",
    ),
    click.option(
        "--range",
        metavar="LOW,HIGH",
        callback=_numbers,
        help="Scale pixels or samples to span this range, such as 0,1 or -1,1.",
    ),
    click.option("--mean", metavar="M[,M,M]", callback=_numbers, help="Then subtract this."),
    click.option("--std", metavar="S[,S,S]", callback=_numbers, help="Then divide by this."),
    click.option(
        "--quantize", is_flag=True, help="Quantize real values with the input's own scale."
    ),
    click.option("--cast", is_flag=True, help="Convert values to the input's type."),
    click.option("--reshape", is_flag=True, help="Give an array the input's shape."),
]

model_argument = click.argument("model", type=PATH)
"""The model's path, as the argument `model`."""


def model_options(function: Function) -> Function:
    """Add the flags about loading, and pass them as the argument `options`, a `ModelOptions`."""
    return _with_flags(_gathering_options(function), _MODEL_FLAGS + _BUNDLE_FLAGS)


def compile_options(function: Function) -> Function:
    """Do the same for `compile`, which also gets the arguments `shape_sets` and `capacities`."""
    return _with_flags(_gathering_options(function), _COMPILE_FLAGS)


def _gathering_options(function: Function) -> Function:
    @functools.wraps(function)
    def gathered(*arguments: Any, **flags: Any) -> Any:
        options = ModelOptions(**_take(flags, attrs.fields_dict(ModelOptions)))
        cli = click.get_current_context().obj
        cli.isolate, cli.timeout = options.isolate, options.timeout
        return function(*arguments, options=options, **flags)

    return gathered


def input_options(function: Function) -> Function:
    """Add the flags about inputs, and pass them as the argument `inputs`, an `InputOptions`."""

    @functools.wraps(function)
    def gathered(*arguments: Any, **flags: Any) -> Any:
        preparation = Preparation(**_take(flags, attrs.fields_dict(Preparation)))
        inputs = InputOptions(preparation=preparation, **_take(flags, ["given", "seed"]))
        return function(*arguments, inputs=inputs, **flags)

    return _with_flags(gathered, _INPUT_FLAGS)


def _take(flags: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: flags.pop(name) for name in names if name in flags}


def _with_flags(function: Function, flags: list[Any]) -> Function:
    for flag in reversed(flags):
        function = flag(function)
    return function
