"""What reading a model does besides giving it: the files that it opens, and its warnings."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from relayish.diagnostics.spans import Span, is_library


class Reading:
    def __init__(self) -> None:
        self.files: dict[str, tuple[int, ...]] = {}
        self.notices: list[str] = []

    def is_unchanged(self) -> bool:
        return all(_stamp(name) == stamp for name, stamp in self.files.items())


_record = contextvars.ContextVar[Reading | None]("record", default=None)


@contextlib.contextmanager
def recorded() -> Iterator[Reading]:
    token = _record.set(record := Reading())
    try:
        yield record
    finally:
        _record.reset(token)


def _stamp(name: str) -> tuple[int, ...]:
    with contextlib.suppress(OSError):
        status = os.stat(name)
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def depends_on(path: Path) -> None:
    """An importer calls this before it reads any file other than the one that it was given."""
    if (record := _record.get()) and str(path) not in record.files:
        record.files[str(path)] = _stamp(str(path))


class Notice(UserWarning):
    """A model loaded, but not quite as its file describes it."""


def notice(message: str, span: Span | None = None) -> None:
    """Warn, at `span` or else at the user's own line."""
    if record := _record.get():
        record.notices.append(message)
    if span is not None:
        warnings.warn_explicit(message, Notice, span.file, span.line)
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and is_library(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)
