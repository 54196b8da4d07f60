"""The projects in strangers.txt, each of which can be written right or with its one fault."""

import re
from pathlib import Path

from attrs import frozen

from nnplug_spec import API_VERSION

_METADATA = ("pyproject.toml", "setup.py")
_PLAIN = '[project]\nname = "{0}"\nversion = "1"\n[project.entry-points."nnplug.api.1.0"]\n'


@frozen
class Stranger:
    name: str
    words: str
    text: str

    def write(self, folder, *, faulty):
        text = re.sub(r"(?s)<<(.*?)\|\|(.*?)>>", r"\2" if faulty else r"\1", self.text)
        _, *parts = re.split(r"(?m)^--- (.*)\n", text)
        files = dict(zip(parts[::2], parts[1::2], strict=True))
        if not any(heading.startswith(_METADATA) for heading in files):
            files["pyproject.toml"] = (_PLAIN + 'Acme = "{0}"\n').format(self.name)
        for heading, content in files.items():
            name, *manner = heading.split()
            path = folder / self.name / name
            path.parent.mkdir(parents=True, exist_ok=True)
            newline = "\r\n" if "crlf" in manner else "\n"
            path.write_text(content, manner[0] if manner else "utf-8", newline=newline)
        return folder / self.name


def _read():
    text = Path(__file__).with_suffix(".txt").read_text("utf-8")
    text = text.replace("{host}", API_VERSION.dotted)
    _, *parts = re.split(r"(?m)^=== (\w+): (.*)\n", text)
    return {parts[i]: Stranger(*parts[i : i + 3]) for i in range(0, len(parts), 3)}


STRANGERS = _read()
