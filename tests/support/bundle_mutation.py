"""Seeded mutations of a bundle. Each must give the right answer or an `nnplug.Error`, within caps.

    PYTHONPATH=tests python -m support.bundle_mutation FIRST_SEED COUNT

A third damage the file's bytes, and a third its members inside a sound archive. The rest change
the manifest and mend its checksum, so that they reach the code that interprets it.
"""

import json
import math
import os
import random
import struct
import sys
import tempfile
import warnings
from pathlib import Path

import onnx

import nnplug
from support import mutation
from support.bundles import Acme, assert_right, members_of, repack, small_model

VALUES = [*mutation.AWKWARD, 2**70, 0.5, math.nan, True, None, "", "x", "CpuRef", "../x", "\x1b"]
VALUES += [[], {}, [[]], [0], {"x": []}, {"x": [2**40, 8]}, {"rows": [2**40]}, {"*": "Acme"}]


def _damage(data, rng):
    raw, at, how = bytearray(data), rng.randrange(len(data)), rng.random()
    if how < 0.1:
        del raw[at:]
    elif how < 0.2:
        raw[at : at + rng.choice([0, 1, 64])] = rng.randbytes(rng.choice([0, 1, 64]))
    elif how < 0.6:
        for _ in range(rng.choice([1, 1, 4, 32])):
            raw[rng.randrange(len(raw))] ^= 1 << rng.randrange(8)
    else:  # A number in one of the archive's headers, if it has any.
        headers = [i for i in range(len(raw) - 1) if raw[i : i + 2] == b"PK"] or [at]
        at = rng.choice(headers) + 2 * rng.randrange(23)
        raw[at : at + 4] = struct.pack("<I", rng.choice(mutation.AWKWARD) % 2**32)
    return bytes(raw)


def _places(document):
    keys = document if isinstance(document, dict) else range(len(document))
    for key in keys:
        yield document, key
        if isinstance(document[key], dict | list):
            yield from _places(document[key])


def write_mutant(seed, original, path):
    rng, members = random.Random(seed), members_of(original)
    name = rng.choice(list(members))
    if seed % 3 == 0:
        path.write_bytes(_damage(original.read_bytes(), rng))
    elif seed % 3 == 1:
        other = rng.choice(list(members))
        changes = [
            {name: _damage(members[name], rng)},
            {name: _damage(members[name], rng)},
            {name: members[other], other: members[name]},
            {name: None},
            {name: None, name + "0": members[name]},
        ]
        members |= rng.choice(changes)
        repack(path, {name: data for name, data in members.items() if data is not None})
    else:
        manifest = json.loads(members["manifest.json"])
        holder, key = rng.choice(list(_places(manifest)))
        alike = [value for value in VALUES if type(value) is type(holder[key])]
        if rng.random() < 0.15:
            del holder[key]
        else:
            holder[key] = rng.choice(rng.choice([VALUES, alike or VALUES, alike or VALUES]))
        repack(path, members | {"manifest.json": json.dumps(manifest).encode()}, seal=True)


def main(first, count):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"NNPLUG_CACHE_DIR": str(folder / "cache"), "NNPLUG_BACKENDS": "CpuRef"}
        acme, path = Acme.install(folder), folder / "mutant.nnplug"
        external = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
        onnx.save(small_model(), folder / "small.onnx", **external)
        original = nnplug.compile(
            folder / "small.onnx",
            ["Acme"],
            output=folder / "original.nnplug",
            shapes={"x": (3, 8)},
            capacities={"rows": 10},
            pins={"ElementwiseUnary": "Acme"},
            plugin_folders=[acme],
        )

        def attempt(runtime, seed):
            write_mutant(seed, original, path)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    with runtime.load(path, trust=True, limits=mutation.LIMITS) as network:
                        for rows in (3, 5):
                            assert_right(network, rows)
                except nnplug.BackendError:
                    raise  # The plugin has been handed a part that is not its own.
                except nnplug.Error:
                    return "refused"
            return "recompiled" if caught else "ran"

        seeds = range(int(first), int(first) + int(count))
        return mutation.try_seeds(seeds, attempt, lambda seed: original.name, plugin_folders=[acme])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
