"""A report as a bar chart."""

from __future__ import annotations

import importlib.util
import textwrap
from pathlib import Path
from typing import Any

from relayish.bench.results import OWN, Report
from relayish.bench.tables import conditions, duration
from relayish.diagnostics import error

_FORMATS = (".svg", ".png", ".pdf")
_COLOURS = {
    OWN: "#d55e00",
    "onnxruntime": "#0072b2",
    "openvino": "#56b4e9",
    "torch": "#009e73",
    "jax": "#cc79a7",
}


def check_path(path: Path) -> None:
    """Refuse now what could not be drawn after minutes of measuring."""
    if path.suffix.lower() not in _FORMATS:
        raise error("bad-argument", f"a chart's name ends in {', '.join(_FORMATS)}, unlike {path}")
    if not path.parent.is_dir():
        raise error("bad-file", f"cannot write {path}: there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        hint = 'pip install ".[matplotlib]"'
        raise error("missing-dependency", "a chart needs matplotlib", hint=hint)


def draw(report: Report) -> Any:
    """A matplotlib figure: for each case, every engine's speed beside the fastest peer's."""
    from matplotlib.figure import Figure

    rows = [(r, [e for e in r.entries if e.median]) for r in report.results if r.own.median]
    bars = sum(len(entries) + 1 for _, entries in rows)
    figure = Figure(figsize=(9, 1.8 + 0.15 * max(bars, 4 * len(rows))), layout="constrained")
    axes = figure.subplots()
    top, ticks, legend = 0, [], {}
    for result, entries in rows:
        for offset, entry in enumerate(entries):
            ratio, colour = result.ratio(entry), _COLOURS.get(entry.engine, "#999999")
            legend[entry.engine] = bar = axes.barh(top + offset, ratio or 1, 0.9, color=colour)
            label = duration(entry.median)
            if entry is result.own:
                label = f"{ratio:.2f}x, {label}" if ratio else f"{label}, no peer"
            axes.bar_label(bar, [label], padding=3, fontsize=7)
        ticks.append(top + (len(entries) - 1) / 2)
        top += len(entries) + 1
    names = [f"{result.name}\n{textwrap.fill(result.sizes, 44)}" for result, _ in rows]
    axes.set_yticks(ticks, names, fontsize=8, parse_math=False)
    axes.invert_yaxis()
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle=":", zorder=0)
    axes.margins(x=0.18, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed relative to the fastest peer (longer is faster)")
    figure.suptitle(textwrap.fill(conditions(report), 130), fontsize=8, parse_math=False)
    if legend:
        figure.legend(
            legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False
        )
    return figure


def save(report: Report, path: Path) -> None:
    try:
        draw(report).savefig(path, dpi=150)
    except OSError as cause:
        raise error("bad-file", f"cannot write {path}: {cause.strerror}") from None
