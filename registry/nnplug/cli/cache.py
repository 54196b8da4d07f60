"""`nnplug cache`."""

import datetime

import click

from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.terminal import heading, table
from nnplug.output.wording import counted, printable, size
from nnplug.services.cache import CacheEntry, CompileCache


@subcommand("cache")
@click.argument(
    "action", type=click.Choice(["show", "clear"]), default="show", metavar="[show|clear]"
)
def command(cli: Invocation, action: str) -> None:
    """Show or clear what backends have compiled. NNPLUG_CACHE_DIR moves the folder."""
    cache = CompileCache()
    if cache.folder is None:
        cli.print(heading("Compile cache"))
        cli.print("  There is no home folder, so nothing is cached. Set NNPLUG_CACHE_DIR.")
    else:
        cli.print(heading(printable(f"Compile cache in {cache.folder}")))
    removed = 0
    if action == "clear":
        freed = _total(cache.entries())
        removed = cache.clear()
        cli.print(f"  Removed {counted(removed, 'entry', 'entries')}, {size(freed)}.")

    entries = cache.entries()
    by_backend: dict[str, list[CacheEntry]] = {}
    for entry in entries:
        by_backend.setdefault(entry.backend, []).append(entry)
    rows = table("backend", "entries", "size", "last used", numeric=("entries", "size"))
    backends = []
    for backend, own in sorted(by_backend.items()):
        used = datetime.datetime.fromtimestamp(own[-1].last_used).astimezone()
        rows.add_row(backend, f"{len(own):,}", size(_total(own)), f"{used:%Y-%m-%d %H:%M}")
        backends.append({"id": backend, **_usage(own), "last_used": used.isoformat("T", "seconds")})
    if entries:
        cli.print(rows)
        cli.print(f"  {size(_total(entries))} used of {size(cache.max_bytes)}.")
    elif cache.folder and not removed:
        cli.print("  It is empty.")
    facts = {"max_bytes": cache.max_bytes, "removed": removed, "backends": backends}
    cli.emit({"folder": cache.folder, **_usage(entries), **facts})


def _usage(entries: list[CacheEntry]) -> dict[str, int]:
    return {"entries": len(entries), "bytes": _total(entries)}


def _total(entries: list[CacheEntry]) -> int:
    return sum(entry.nbytes for entry in entries)
