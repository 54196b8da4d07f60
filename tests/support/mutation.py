"""Seeded mutations of model files. Each must give a result or an `nnplug.Error`, within caps.

    PYTHONPATH=tests python -m support.mutation FIRST_SEED COUNT [BACKEND]

It prints a line for each finding, and `mutant(seed)` makes that file again.

The caps are 2 GB and 10 s, and nnplug's limits are lowered to match.
"""

import functools
import json
import math
import os
import random
import resource
import signal
import struct
import sys
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import nnplug
from nnplug.limits import require_within

MEMORY_CAP = 2 << 30
SECONDS_CAP = 10
# A service under those caps would set limits to match.
LIMITS = nnplug.Limits(
    tensor_bytes=128 << 20, folded_bytes=256 << 20, memory_bytes=512 << 20, operations=10**10
)
AWKWARD = [-(2**31), -2, -1, 0, 1, 2, 3, 5, 7, 64, 255, 1000, 2**16, 2**24, 2**31 - 1]


@functools.cache
def originals():
    folder = Path(os.environ["NNPLUG_MODELS"])
    models = json.loads((folder / "index.json").read_text())["models"]
    return [(model["file"], (folder / model["file"]).read_bytes()) for model in models]


@functools.cache
def _small_words(index):
    """Where a flatbuffer has indices, shapes and offsets, rather than weights."""
    data = originals()[index][1]
    words = np.frombuffer(data, np.int32, len(data) // 4)
    return np.flatnonzero(np.abs(words.astype(np.int64)) < 1 << 20) * 4


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _messages(child)


def _mutate_proto(data, rng):
    model = onnx.load_from_string(data)
    messages = list(_messages(model))
    names = [name for node in model.graph.node for name in node.output] + [""]
    operators = sorted(
        {node.op_type for node in model.graph.node} | {"Loop", "If", "Tile", "Range"}
    )
    for message in rng.sample(messages, rng.choice([1, 1, 2, 4])):
        if not message.ListFields():
            continue
        field, value = rng.choice(message.ListFields())
        if field.is_repeated and (field.message_type or rng.random() < 0.3):
            del value[rng.randrange(len(value))]
        elif field.message_type or rng.random() < 0.1:
            message.ClearField(field.name)
        else:
            old = value[(at := rng.randrange(len(value)))] if field.is_repeated else value
            if isinstance(old, bytes):
                word = struct.pack("<q", rng.choice([*AWKWARD, 2**62]))
                new = rng.choice([old[: len(old) // 2], word + old[8:], old[:-8] + word])
            elif isinstance(old, str):
                new = rng.choice(operators if field.name == "op_type" else names)
            elif isinstance(old, float):
                new = rng.choice([0.0, -1.0, 1e30, math.inf, math.nan])
            else:
                new = rng.choice(
                    list(field.enum_type.values_by_number) if field.enum_type else AWKWARD
                )
            if field.is_repeated:
                value[at] = new
            else:
                setattr(message, field.name, new)
    return model.SerializeToString()


def mutant(seed):
    """Return the name of the original, and the mutated bytes."""
    rng = random.Random(seed)
    index = rng.randrange(len(originals()))
    name, data = originals()[index]
    how, raw = rng.random(), bytearray(data)
    if how < 0.05:
        return name, data[: rng.randrange(len(data))]
    if how < 0.2:
        for _ in range(rng.choice([1, 4, 32])):
            near_an_end = rng.choice([1, -1]) * rng.randrange(min(len(raw), 8192))
            raw[near_an_end] = rng.randrange(256)
        return name, bytes(raw)
    if name.endswith(".onnx"):
        return name, _mutate_proto(data, rng)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = int(rng.choice(_small_words(index)))
        [old] = struct.unpack_from("<i", raw, at)
        new = rng.choice([*AWKWARD, *[old + step for step in (-4, -1, 1, 4)] * 3])
        struct.pack_into("<I", raw, at, new % 2**32)
    return name, bytes(raw)


def try_model(runtime, data, backend):
    """Load and run, on inputs of the stated shapes. Return "ran" or "refused"."""
    try:
        with runtime.load(data, [backend], limits=LIMITS) as network:
            inputs = {}
            for spec in network.inputs:
                guess = [
                    n if isinstance(n, int) else 64 if i else 1
                    for i, n in enumerate(spec.shape or ())
                ]
                value = np.array(1, spec.dtype.numpy)
                if spec.name == "sr":
                    value = np.array(16000).astype(spec.dtype.numpy)
                require_within(
                    LIMITS, "tensor_bytes", math.prod(guess) * value.itemsize, "an input"
                )
                inputs[spec.name] = np.broadcast_to(value, spec.default_shape or guess)
            network.run(inputs)
    except nnplug.BackendError as error:
        # A bundled backend that fails on what it accepted is a finding, however well it is named.
        if not isinstance(error.__cause__, nnplug.Error | MemoryError):
            raise
        return "refused"
    except nnplug.Error:
        return "refused"
    return "ran"


class TooSlow(BaseException):
    pass


def _too_slow(*_):
    raise TooSlow(f"over {SECONDS_CAP} s of processor time")


def main(first, count, backend="CpuRef"):
    return try_seeds(
        range(int(first), int(first) + int(count)),
        lambda runtime, seed: try_model(runtime, mutant(seed)[1], backend),
        lambda seed: mutant(seed)[0],
    )


def try_seeds(seeds, attempt, name_of, **arguments):
    """Call `attempt(runtime, seed)` under the caps, print what it raises, and count the rest."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGPROF, _too_slow)
    outcomes = Counter()
    with nnplug.Runtime(**arguments) as runtime:
        for seed in seeds:
            try:
                signal.setitimer(signal.ITIMER_PROF, SECONDS_CAP)
                outcomes[attempt(runtime, seed)] += 1
            except (Exception, TooSlow) as error:
                outcomes["findings"] += 1
                where = traceback.extract_tb((error.__cause__ or error).__traceback__)
                ours = [frame for frame in where if "nnplug" in frame.filename] or where
                place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
                print(f"seed {seed} {name_of(seed)} {place} {error!r:.200}", flush=True)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(outcomes))
    return 1 if outcomes["findings"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
