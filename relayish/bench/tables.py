"""A report as tables, for a terminal or in Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from relayish.bench.results import Entry, Report, Result

_STATUS = {
    "missing": "not installed",
    "unsupported": "cannot run",
    "failed": "failed",
    "wrong": "wrong result",
}
_NONE = "-"
_LONGEST_REASON = 200


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def _percent(share: float | None) -> str:
    return _NONE if share is None else f"{share:.0%}"


def _times(ratio: float | None) -> str:
    return _NONE if ratio is None else f"{ratio:.2f}x"


def _start(entry: Entry) -> list[str]:
    memory = _NONE if entry.peak_memory is None else f"{entry.peak_memory / 2**20:.0f} MiB"
    return [duration(entry.cold_start), duration(entry.warm_start), memory]


def _has_starts(report: Report) -> bool:
    return any(entry.cold_start for result in report.results for entry in result.entries)


def conditions(report: Report) -> str:
    peak = f"; measured peak {report.peak_flops / 1e9:.0f} GFLOP/s" if report.peak_flops else ""
    peak += f"; integer products by {report.instructions}" if report.instructions else ""
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    return (
        f"{report.processor}, {report.threads} thread{'s' * (report.threads != 1)}, "
        f"{report.rounds} round{'s' * (report.rounds != 1)}{peak}. {versions}."
    )


def _notes(result: Result) -> list[str]:
    notes = [result.note] if result.note else []
    own, peer = result.own, next((e for e in result.entries if e.engine == "onnxruntime"), None)
    if peer and own.warm_start and peer.warm_start and own.peak_memory and peer.peak_memory:
        time, memory = own.warm_start / peer.warm_start, own.peak_memory / peer.peak_memory
        notes.append(
            f"A warm start takes {time:.2f}x onnxruntime's time and {memory:.2f}x its memory."
        )
    for entry in result.entries:
        if entry.status not in ("ok", "missing"):
            reason = " ".join(entry.reason.split())
            if len(reason) > _LONGEST_REASON:
                reason = reason[:_LONGEST_REASON] + "..."
            notes.append(f"{entry.engine}: {_STATUS[entry.status]}: {reason}")
    return notes


def show(report: Report, console: Console) -> None:
    """One table a case. Names and reasons are never read as rich's markup."""
    columns = ["median", "spread", "speed", "of peak"]
    columns += ["cold", "warm", "memory"] * _has_starts(report)
    for result in report.results:
        console.print(Text.assemble((result.name, "bold"), "  ", (result.sizes, "dim")))
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
        table.add_column("engine")
        for column in columns:
            table.add_column(column, justify="right")
        for entry in result.entries:
            if entry.status != "ok":
                table.add_row(entry.engine, _STATUS[entry.status], style="dim")
                continue
            ratio = result.ratio(entry)
            colour = ("green" if ratio >= 1 else "red") if ratio and entry is result.own else ""
            cells: list[str | Text] = [
                duration(entry.median),
                _percent(entry.spread),
                Text(_times(ratio), colour),
                _percent(result.share(entry, report.peak_flops)),
                *_start(entry),
            ]
            style = "bold" if entry is result.own else ""
            table.add_row(entry.engine, *cells[: len(columns)], style=style)
        console.print(table)
        for note in _notes(result):
            console.print(Text(f" {note}", "dim"))
        console.print()
    console.print(Text("Speed is the fastest peer's time over this one's: above 1x is faster."))
    console.print(Text(conditions(report)))


def _escape(text: str) -> str:
    # An underscore inside a word is not emphasis, and names are full of them.
    return re.sub(r"[\\`*|<>\[\]&]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", "---", *["---:"] * (len(header) - 2)]
    lines = [header, rule, *([_escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _timing(entry: Entry | None) -> str:
    if entry is None or entry.status != "ok":
        return _STATUS[entry.status] if entry else _NONE
    spread = "" if entry.spread is None else f" ({_percent(entry.spread)})"
    return duration(entry.median) + spread


def _starting(entry: Entry | None) -> str:
    return " / ".join(_start(entry)) if entry and entry.median and entry.cold_start else _NONE


def markdown(report: Report) -> str:
    """One row a case and one column an engine: a table of speeds, then one of start-ups."""
    engines = list(dict.fromkeys(e.engine for result in report.results for e in result.entries))
    speeds, starts, notes = [], [], []
    for result in report.results:
        entries = {entry.engine: entry for entry in result.entries}
        ratio, share = result.ratio(result.own), result.share(result.own, report.peak_flops)
        timings = [_timing(entries.get(engine)) for engine in engines]
        speeds.append([result.name, result.sizes, _times(ratio), _percent(share), *timings])
        starts.append([result.name, result.sizes, *(_starting(entries.get(e)) for e in engines)])
        notes += [f"- {_escape(f'{result.name}: {note}')}" for note in _notes(result)]
    parts = [
        _escape(conditions(report)),
        _table(["Model", "Sizes", "Speed", "Of peak", *engines], speeds),
        "\n".join(dict.fromkeys(notes)),
    ]
    if _has_starts(report):
        parts += ["Cold start / warm start / peak memory:"]
        parts += [_table(["Model", "Sizes", *engines], starts)]
    return "\n\n".join(filter(None, parts)) + "\n"
