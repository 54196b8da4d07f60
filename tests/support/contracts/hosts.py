"""Released hosts, taken from the project's history, and plugins installed for any host to load."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from attrs import frozen

import nnplug
from nnplug.versioning.compat.targets import find_plugins

ROOT = Path(__file__).parents[3]
RELEASES = {"1.0": "bc2fb27"}
"""The commit of each earlier release."""


@frozen
class Host:
    """A host's source, which runs on this environment's libraries."""

    package: Path
    paths: tuple[Path, ...] = ()

    def attempt(self, sites):
        """Return its API version, and what `try_host.attempt` finds in each folder."""
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("try_host.py"), *sites],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, self.paths))},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        answer = json.loads(done.stdout.splitlines()[-1])
        assert Path(answer["host"]).parent == self.package
        return answer["api"], answer["results"]


def host_of(api, folder):
    """This host, or an earlier one unpacked into the folder."""
    if api == nnplug.API_VERSION.dotted:
        return Host(Path(nnplug.__file__).parent)
    parts = "spec", "registry", "plugins"
    command = ["git", "-C", ROOT, "archive", RELEASES[api], "pyproject.toml", *parts]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"host {api} is commit {RELEASES[api]}, and this copy lacks that history")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    write_metadata(folder, project["name"], project["version"], project["entry-points"])
    return Host(folder / "registry/nnplug", (folder, *(folder / part for part in parts)))


def write_metadata(site, name, version, groups):
    """Write a distribution's `.dist-info`."""
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (folder / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in points.items())
            for group, points in groups.items()
        )
    )


def install(target):
    """Return a folder that holds a wheel unpacked, or a project as a link and its entry points."""
    site = target.with_name(f"{target.name}.site")
    if target.suffix == ".whl":
        with zipfile.ZipFile(target) as wheel:
            wheel.extractall(site)
        return site
    with contextlib.ExitStack() as cleanup:
        (found,) = find_plugins([str(target)], [], cleanup)
    write_metadata(site, "acme", "1", {found.source.group: {found.source.id: found.source.target}})
    code = found.home if found.home.is_dir() else found.home.with_suffix(".py")
    (site / f"{target.name}{code.suffix}").symlink_to(code)
    return site
