"""What every exporter shares: a module becomes a graph of tensors, branches and loops.

A target supplies rules for a small set of operations and for the composites that it can fuse, and
turns the graph into bytes.
"""

from __future__ import annotations

from pathlib import Path

from relayish.formats.exporting.lowering import Request
from relayish.formats.exporting.report import Report
from relayish.formats.importing import notice
from relayish.storage.files import replacing

__all__ = ["Report", "Request", "store", "warn"]


def store(data: bytes, path: Path) -> None:
    with replacing(path) as file:
        file.write(data)


def warn(report: Report) -> None:
    """What `relayish convert` would print, as far as a caller of `ry.save` must know it."""
    unfused = [str(outcome) for outcome in report.outcomes if outcome.why]
    for message in dict.fromkeys([*unfused, *report.warnings]):
        notice(message)
