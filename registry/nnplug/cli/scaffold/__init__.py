"""Writing a new plugin project from the templates beside this file."""

import re
import string
from importlib import resources
from pathlib import Path, PurePosixPath

from attrs import field, frozen

from nnplug.plugins.discovery import discover
from nnplug_spec import BackendVersion, Error
from nnplug_spec.declaration import validate_backend_id
from nnplug_spec.errors import did_you_mean


@frozen
class Template:
    """A kind of project. `modules` are the files of its package, under `templates/`."""

    summary: str
    modules: tuple[str, ...]
    api_version: BackendVersion = field(default=BackendVersion(1, 0))
    """The lowest version that its code needs, so that the most hosts load it."""


_LAYERS = ("common/rules.py", "common/kernels.py")
TEMPLATES = {
    "arrays": Template("one function for each layer, on host arrays", ("arrays/__init__.py",)),
    "device": Template(
        "one workload for each layer, in the device's own memory",
        ("device/__init__.py", "device/memory.py", "device/driver.py", *_LAYERS),
    ),
    "subgraph": Template(
        "whole partitions, compiled for an engine",
        ("subgraph/__init__.py", "subgraph/engine.py", *_LAYERS),
    ),
}


@frozen
class Project:
    """What `create_project` wrote."""

    id: str
    folder: Path
    package: str
    files: tuple[Path, ...]


def create_project(backend_id: str, folder: str | Path, template: str = "arrays") -> Project:
    """Write a working plugin into a folder, which need not exist. No file is ever overwritten."""
    validate_backend_id(backend_id)
    if template not in TEMPLATES:
        raise Error(
            f'there is no template "{template}".{did_you_mean(template, TEMPLATES)} '
            f"Choose one of {', '.join(TEMPLATES)}."
        )
    package = _package_name(backend_id)
    distribution = package.replace("_", "-")
    for source in discover():
        if source.id.lower() == backend_id.lower() and source.project != distribution:
            raise Error(f"{source.provider} already has a backend {source.id}. Choose another id.")

    chosen, folder = TEMPLATES[template], Path(folder)
    sources = {
        "pyproject.toml": "common/pyproject.toml",
        "README.md": "common/README.md",
        ".github/workflows/nnplug.yml": "common/workflow.yml",
        f"tests/test_{package}.py": "common/test.py",
        **{f"{package}/{PurePosixPath(module).name}": module for module in chosen.modules},
    }
    values = {
        "id": backend_id,
        "package": package,
        "distribution": distribution,
        "summary": chosen.summary,
        "api_major": chosen.api_version.major,
        "api_minor": chosen.api_version.minor,
        "guide": _read(f"{template}/guide.md").template.strip(),
    }
    texts = {folder / path: _read(name).substitute(values) for path, name in sources.items()}
    _write_all(texts)
    return Project(backend_id, folder, package, tuple(texts))


def _package_name(backend_id: str) -> str:
    """AcmeNPU gives acme_npu_backend. The suffix keeps an id such as Numpy from hiding numpy."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", backend_id)
    words = re.findall(r"[a-z0-9]+", spaced.lower())
    return "_".join(words).removesuffix("_backend") + "_backend"


def _read(name: str) -> string.Template:
    path = resources.files(__name__).joinpath(f"templates/{name}.tmpl")
    return string.Template(path.read_text("utf-8"))


def _write_all(texts: dict[Path, str]) -> None:
    """Write every file or none."""
    written: list[Path] = []
    try:
        if taken := [str(path) for path in texts if path.exists() or path.is_symlink()]:
            raise Error(
                f"{', '.join(taken)} would be overwritten, so nothing was written. "
                "Choose another folder."
            )
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                written.append(path)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise Error(
            f"cannot write {error.filename}: {error.strerror}. Choose another folder."
        ) from None
