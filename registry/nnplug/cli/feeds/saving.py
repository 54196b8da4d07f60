"""Saving outputs so that `numpy.load` gives them back under their own names."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nnplug.output.files import writing
from nnplug_spec import Array, Error

_MAX_KEY = 4096


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> dict[str, str]:
    """Write an `.npz` file, or one array as `.npy`. Return the keys that differ from the names."""
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise Error(f"{path} can hold one array, and there are {len(arrays)}. Name it .npz.")
        with writing(path) as file:
            np.lib.format.write_array(file, _portable(*arrays.values()), allow_pickle=False)
        return {}
    keys = _keys(list(arrays))
    # numpy.savez takes the names as keywords, where "file" and "allow_pickle" mean other things.
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{keys[name]}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _portable(array), allow_pickle=False)
    return {name: key for name, key in keys.items() if key != name}


def _keys(names: list[str]) -> dict[str, str]:
    """A name is its own key, unless zip cannot store it or numpy would take it for another."""
    keys: dict[str, str] = {}
    taken: set[str] = set()
    for name in sorted(names, key=len):
        key = name.encode(errors="backslashreplace").decode().replace("\0", r"\0")[:_MAX_KEY]
        while key in taken or (key != name and key in names):
            key += "_"
        taken |= {key, f"{key}.npy"}
        keys[name] = key
    return keys


def _portable(array: Array) -> Array:
    """The format has no bfloat16, and float32 holds every value of it."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
