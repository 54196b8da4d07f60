"""A command's output streams. Text from models and plugins is never treated as markup."""

import contextlib
import ctypes
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.measure import Measurement, measure_renderables
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from nnplug.output.wording import printable, shortened

_UNWRAPPED_WIDTH = 10_000
_NARROWEST_COLUMN = 12
_GUTTER = 2


class Terminal:
    """Results go to stdout and remarks to stderr. No string is read as markup."""

    def __init__(self, stdout: TextIO, stderr: TextIO) -> None:
        self.stdout = stdout
        self._remarks = _Console(stderr)
        self.print = _Console(stdout).show
        """Writes a line, a `Text` or a table to stdout."""
        self.remark = self._remarks.show
        """Writes the same to stderr."""

    @contextlib.contextmanager
    def progress(self, description: str) -> Iterator[Callable[[int, int], None]]:
        """Yield a function of the steps done and their total, drawn if stderr is a terminal."""
        if not self._remarks.is_terminal:
            yield lambda done, total: None
            return
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        with Progress(*columns, console=self._remarks, transient=True) as bar:
            task = bar.add_task(printable(description), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)


def table(*headers: str, numeric: tuple[str, ...] = (), elastic: tuple[str, ...] = ()) -> Table:
    """Return an empty borderless table. With no headers, it has a label and a value column.

    If some columns are named as `elastic`, only they shrink on a narrow terminal.
    """
    columns = [
        Column(
            header,
            justify="right" if header in numeric else "left",
            overflow="fold",
            no_wrap=bool(elastic) and header not in elastic,
        )
        for header in headers
    ] or [Column(style="dim", no_wrap=True), Column(overflow="fold")]
    return Table(
        *columns,
        box=None,
        show_header=bool(headers),
        header_style="dim",
        padding=(0, 0, 0, _GUTTER),
    )


class Name:
    """A table cell that stays on one line, by losing its middle if it must."""

    def __init__(self, name: str, max_width: int) -> None:
        self._name = printable(name)
        self._max_width = max_width

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, min(cell_len(self._name), self._max_width))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(shortened(self._name, options.max_width), no_wrap=True, overflow="ellipsis")


def heading(title: str) -> Text:
    """Return the title of a section."""
    return Text(title, style="bold")


@contextlib.contextmanager
def open_terminal(*, until_exit: bool) -> Iterator[Terminal]:
    """Reserve stdout for the command's result: what native code writes there goes to stderr.

    `until_exit` keeps the redirection, since a library may still print while the process ends.
    """
    original = sys.stdout
    if _descriptor(original) != 1 or _descriptor(sys.stderr) != 2:
        # A stream that the caller closed is None, which Rich would take to mean stdout.
        yield Terminal(original or io.StringIO(), sys.stderr or io.StringIO())
        return
    original.flush()
    private = os.fdopen(os.dup(1), "w", encoding=original.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = private
    try:
        yield Terminal(private, sys.stderr)
    finally:
        sys.stdout = original
        if not until_exit:
            original.flush()
            if os.name == "posix":
                ctypes.CDLL(None).fflush(None)  # C's streams have buffers of their own.
            os.dup2(private.fileno(), 1)
        with contextlib.suppress(OSError):
            private.close()


def _descriptor(stream: TextIO) -> int | None:
    try:
        return stream.fileno()
    except (AttributeError, io.UnsupportedOperation, ValueError):
        return None


class _Console(Console):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(file=stream, markup=False, emoji=False, highlight=False)
        if not self.is_terminal:
            self.width = _UNWRAPPED_WIDTH  # One row on one line, for grep.

    def show(self, content: RenderableType = "") -> None:
        # The terminal wraps prose itself, so that a copied command or path stays in one piece.
        self.print(_Sanitized(content), soft_wrap=isinstance(content, str | Text), crop=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which here is a verdict.


def _least_width(rows: Table, console: Console) -> int:
    options, total = console.options.update_width(_UNWRAPPED_WIDTH), 0
    for column in rows.columns:
        widest = measure_renderables(console, options, [column.header, *column.cells]).maximum
        total += _GUTTER + (widest if column.no_wrap else min(widest, _NARROWEST_COLUMN))
    return total


class _Sanitized:
    """Escapes any control character that is left in the content, and drops trailing blanks."""

    def __init__(self, content: RenderableType) -> None:
        self._content = content

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if console.is_terminal and isinstance(self._content, Table):
            # Rich would crop cells and drop columns. A line that the terminal wraps loses nothing.
            needed = _least_width(self._content, console)
            options = options.update_width(max(options.max_width, needed))
        for line in Segment.split_lines(console.render(self._content, options)):
            while line and not line[-1].text.strip(" "):
                line.pop()
            for index, (text, style, _) in enumerate(line, start=1):
                yield Segment(printable(text.rstrip(" ") if index == len(line) else text), style)
            yield Segment.line()
