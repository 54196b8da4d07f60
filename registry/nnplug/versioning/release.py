"""Updating, releasing and checking the shipped snapshots. `python -m nnplug.api` runs these."""

import ast
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import nnplug
import nnplug_spec
from nnplug.output.files import writing
from nnplug.versioning.catalogue import SNAPSHOTS, Catalogue, snapshot_path
from nnplug.versioning.diff import Bump, diff, required_bump
from nnplug.versioning.dump import dump
from nnplug.versioning.snapshot import Role, Snapshot
from nnplug_spec import API_VERSION, BackendVersion, Error

CHECKSUMS: Final = "released.sha256"
MAJOR: Final = 1
"""Raising the major locks out every existing plugin, so it takes a second edit here."""

_SHOWN_CHANGES = 10
_PRIVATE_IN_1_0 = {
    "ConstTensorHandle": {"_array"},
    "DynamicTensorHandle": {"_declared"},
    "ITensorHandle": {"_memory", "_offset", "_owner", "_released", "_require_alive"},
    "RuleSupport": {"_by_layer", "_rules"},
}


def update(folder: Path = SNAPSHOTS) -> Path:
    """Write the snapshot of the current version, unless that version is released."""
    path = snapshot_path(API_VERSION, folder)
    if path.name in _released(folder):
        raise Error(f"API {API_VERSION.dotted} is released. Raise API_VERSION's minor first.")
    others = (other for other in folder.glob("*.json") if other != path)  # It may be damaged.
    text = dump(Catalogue(map(Snapshot.read, others))).to_text()
    with writing(path) as file:
        file.write(text.encode())
    return path


def release(folder: Path = SNAPSHOTS) -> Path:
    """Record the checksum of the current version's snapshot. From then on it cannot change."""
    path = snapshot_path(API_VERSION, folder)
    if found := list(faults(folder)):
        raise Error("\n".join(found))
    checksums = _released(folder) | {path.name: _checksum(path)}
    with writing(folder / CHECKSUMS) as file:
        file.write("".join(f"{value}  {name}\n" for name, value in checksums.items()).encode())
    return path


def faults(folder: Path = SNAPSHOTS) -> Iterator[str]:
    """Say each way in which the contract, its version and its snapshots disagree."""
    if API_VERSION.major != MAJOR:
        yield f"API_VERSION is {API_VERSION.dotted}, but the major stays at {MAJOR}."
    released = _released(folder)
    for name, checksum in released.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            yield f"the released snapshot {name} was edited or deleted. Restore it."
    snapshots = {path: Snapshot.read(path) for path in folder.glob("*.json")}
    for path, snapshot in sorted(snapshots.items()):
        if path != snapshot_path(snapshot.version, folder) or snapshot.version > API_VERSION:
            yield f"{path.name} holds API {snapshot.version.dotted}, which does not belong there."
        elif snapshot.version < API_VERSION and path.name not in released:
            yield f"{path.name} was never released, yet API_VERSION has moved past it."
    for minor in range(API_VERSION.minor):
        path = snapshot_path(BackendVersion(API_VERSION.major, minor), folder)
        if path not in snapshots:
            yield f"{path.name} is missing, so later additions cannot be dated. Restore it."
    in_order = sorted(snapshots.values(), key=lambda snapshot: snapshot.version)
    for old, new in itertools.pairwise(in_order):
        made = Bump.between(old.version, new.version)
        if required_bump(diff(old, new)) > made:
            yield (
                f"{old.version.dotted} to {new.version.dotted} is too small a bump. Make these "
                f"changes in a way that keeps plugins working:{_listed(old, new, above=made)}"
            )
    path, current = snapshot_path(API_VERSION, folder), dump(Catalogue.shipped(folder))
    stored = snapshots.get(path)
    if stored != current:
        first = "raise API_VERSION's minor, then " if path.name in released else ""
        yield (
            f"the contract differs from {path.name}. If that is meant, {first}run "
            f"`python -m nnplug.api update`.{_listed(stored, current) if stored else ''}"
        )
    yield from _direct_reads(current)
    yield from _replaceable_privates(current)


def _replaceable_privates(contract: Snapshot) -> Iterator[str]:
    """Find private members of interfaces that a plugin's own, of the same name, would replace."""
    root = Path(nnplug_spec.__path__[0])
    for path in sorted(root.rglob("*.py")):
        for cls in ast.parse(path.read_bytes()).body:
            if isinstance(cls, ast.ClassDef) and contract.role(cls.name) is Role.INTERFACE:
                names = set(vars(getattr(nnplug_spec, cls.name))) - {"_abc_impl"}
                for node in ast.walk(cls):
                    match node:
                        case ast.Attribute(ast.Name("self"), name, ast.Store()):
                            names.add(name)
                for name in sorted(names - _PRIVATE_IN_1_0.get(cls.name, set())):
                    if name.startswith("_") and not name.startswith(("__", f"_{cls.name}__")):
                        yield (
                            f"{cls.name}.{name} is new, and a plugin's subclass may already have a "
                            f'member of that name. Call it "_{name}".'
                        )


def _direct_reads(contract: Snapshot) -> Iterator[str]:
    """Find reads of a newer interface member, which an older plugin may have defined for itself.

    Matching by name alone misses none, but means that a new member's name must be unique.
    """
    newer = {
        name: f"{owner}.{name} arrived in API {symbol.since.dotted}"
        for owner, cls in contract.members("").items()
        for name, symbol in contract.members(owner).items()
        if cls.role is Role.INTERFACE and symbol.since > cls.since
    }
    for package in (nnplug, nnplug_spec) if newer else ():
        root = Path(package.__path__[0])
        for path in sorted(root.rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                match node:
                    case (
                        ast.Attribute(attr=name)
                        | ast.Call(
                            func=ast.Name(id="getattr"), args=[_, ast.Constant(str(name)), *_]
                        )
                    ) if name in newer:
                        yield (
                            f"{path.relative_to(root.parent).as_posix()}:{node.lineno} uses "
                            f'"{name}" directly, but {newer[name]}, and an older plugin may have '
                            "its own. Read it with version_gate.member_of, or rename it."
                        )


def _listed(old: Snapshot, new: Snapshot, above: Bump = Bump.NONE) -> str:
    changes = [change for change in diff(old, new) if change.bump > above]
    return "".join(f"\n  {c.bump}: {c.symbol}: {c.detail}" for c in changes[:_SHOWN_CHANGES])


def _released(folder: Path) -> dict[str, str]:
    path = folder / CHECKSUMS
    words = path.read_text("utf-8").split() if path.exists() else []
    return dict(zip(words[1::2], words[::2], strict=False))


def _checksum(path: Path) -> str:
    """Line ends are left out of it, since a checkout may convert them."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
