"""The fenced blocks in the manual's pages, and the marks that say how to test them.

A mark is an HTML comment on the line before a fence, so readers do not see it:

    <!-- not run: REASON -->    only parsed
    <!-- needs MODEL... -->     run where these public models are at hand, and parsed everywhere
    <!-- exit 1 -->             its last command gives a negative verdict
    <!-- output -->             a text block that the block before it prints; `...` skips
"""

import re
import textwrap
from pathlib import Path

from attrs import frozen

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]

_FENCE = re.compile(
    r"^(?: *<!-- *(?P<mark>[^\n]*?) *-->\n+)?"
    r"(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<code>.*?)^(?P=indent)(?P=fence)$",
    re.DOTALL | re.MULTILINE,
)
_SNIPPET = re.compile(r'^--8<-- "(.+)"\n', re.MULTILINE)
_QUOTATION = re.compile(r"# (\S+\.(?:py|toml))\n")


@frozen
class Block:
    page: Path
    line: int
    language: str
    code: str
    mark: str = ""

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def excuse(self):
        """Why it cannot be run, if the page says so."""
        return self._after("not run:")

    @property
    def needs(self):
        return self._after("needs ").split()

    @property
    def status(self):
        return int(self._after("exit ") or 0)

    @property
    def is_output(self):
        return self.mark == "output"

    @property
    def quoted_file(self):
        """The project's file that its first line names, as `# path/in/project.py`."""
        match = _QUOTATION.match(self.code) if self.language == "python" else None
        return match and match[1]

    def _after(self, prefix):
        return self.mark.removeprefix(prefix).strip() if self.mark.startswith(prefix) else ""


def blocks(page):
    """Return a page's blocks in order, with the files that they include written out."""
    text = page.read_text("utf-8")
    return [
        Block(
            page,
            text.count("\n", 0, match.start("code")),
            match["language"].strip(),
            _SNIPPET.sub(
                lambda snippet: (ROOT / snippet[1]).read_text("utf-8"),
                textwrap.dedent(match["code"]) if match["indent"] else match["code"],
            ),
            match["mark"] or "",
        )
        for match in _FENCE.finditer(text)
    ]


def code_blocks(page, language):
    return [block.code for block in blocks(DOCS / page) if block.language == language]


def inline_code(page):
    """Return what stands between backticks in the prose."""
    prose = _FENCE.sub("", page.read_text("utf-8"))
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
