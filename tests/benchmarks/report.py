"""Results as Markdown tables and as a plot."""

from xml.sax.saxutils import escape

_COLOURS = ("#2b6cb0", "#a0aec0", "#cbd5e0", "#e2e8f0")
_BAR, _GAP, _LABELS, _SCALE = 15, 12, 230, 330


def markdown(results):
    """Return tables of the times, the loads and the host's costs, for whichever were measured."""
    rows, machine = results["rows"], results["machine"]
    heads = ["Row", "nnplug, ms", "Peer", "Peer, ms", "Ratio", "Also, ms (ratio)"]
    loads = ["Cold load, s", "Warm load, s", "Peer's load, s"]
    parts = [
        "; ".join(f"{key}: {value}" for key, value in machine.items()),
        _table(heads, map(_times, rows)),
        _table(["Row", *loads, "Warm peak, MB", "Cold peak", "Peer's peak"], map(_loads, rows)),
        _table(["Host", "Measured"], map(_host, results["host"])),
        "\n".join(f"- {name} failed: {reason}" for name, reason in results["failed"].items()),
    ]
    return "\n\n".join(part for part in parts if part) + "\n"


def _table(heads, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    return (
        "\n".join([f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *lines]) if lines else ""
    )


def _spread(engine):
    low, high = engine["quartiles_ms"]
    return f"{_number(engine['median_ms'])} ({_number(low)} to {_number(high)})"


def _number(value):
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _times(row):
    ours, peer, *others = row["engines"]
    also = [
        f"{o['name']}: {_number(o['median_ms'])} ({ours['median_ms'] / o['median_ms']:.2f})"
        for o in others
    ]
    ratio = f"{row['ratio']:.2f}"
    return [row["name"], _spread(ours), peer["name"], _spread(peer), ratio, "; ".join(also)]


def _loads(row):
    ours, peer, *_ = row["engines"]
    seconds = ours.get("cold_load_s"), ours["load_s"], peer["load_s"]
    peaks = ours["peak_bytes"], ours.get("cold_peak_bytes"), peer["peak_bytes"]
    return [
        row["name"],
        *("" if value is None else f"{value:.2f}" for value in seconds),
        *("" if value is None else f"{value / 1e6:,.0f}" for value in peaks),
    ]


def _host(figure):
    return [figure["name"], f"{figure['value']:.3g} {figure['unit']}"]


def svg(rows):
    """Draw a bar for each engine, with each row scaled to its slowest."""
    shapes, top = [_text(10, 20, "Median time, host array to host array. Shorter is better.")], 36
    for row in rows:
        engines = row["engines"]
        slowest = max(engine["median_ms"] for engine in engines)
        shapes.append(_text(10, top + 11, row["name"]))
        for engine, colour in zip(engines, _COLOURS, strict=False):
            width = _SCALE * engine["median_ms"] / slowest
            label = f"{engine['name']}  {_number(engine['median_ms'])} ms"
            shapes += [
                f'<rect x="{_LABELS}" y="{top}" width="{width:.1f}" height="{_BAR - 2}" '
                f'fill="{colour}"/>',
                _text(_LABELS + width + 6, top + 11, label),
            ]
            top += _BAR
        top += _GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LABELS + _SCALE + 200}" height="{top}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([head, *shapes, "</svg>\n"])


def _text(x, y, text):
    return f'<text x="{x:.1f}" y="{y}">{escape(text)}</text>'
