"""Places in source text. Lines and columns count characters from 1; the end column is exclusive."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import sys
from collections.abc import Sequence
from dataclasses import field
from types import CodeType, FrameType

from relayish.immutable import immutable

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def is_library(file: str) -> bool:
    return file.startswith(_PACKAGE)


class Source:
    """The text of one file or cell, kept so that a report shows what was read."""

    def __init__(self, name: str, lines: Sequence[str]) -> None:
        self.name = name
        self.lines = [line.rstrip("\r\n") for line in lines]
        if self.lines:
            self.lines[0] = self.lines[0].removeprefix("\ufeff")

    @classmethod
    def of_text(cls, name: str, text: str) -> Source:
        # Not splitlines(): Python ends a line only at these three.
        return cls(name, text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""

    def span(self, line: int, offset: int, end_line: int, end_offset: int) -> Span:
        """The span between two UTF-8 byte offsets, as `ast` and code objects count them."""
        start, end = self._column(line, offset), self._column(end_line, end_offset)
        return Span(self.name, line, start, end_line, end, self)

    def _column(self, line: int, offset: int) -> int:
        text = self.line(line)
        if text.isascii():
            return offset + 1
        return len(text.encode(errors="replace")[:offset].decode(errors="ignore")) + 1


@immutable(slots=True)
class Span:
    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    source: Source | None = field(default=None, compare=False, repr=False)

    @property
    def in_library(self) -> bool:
        """True for relayish's own code, which reports leave out."""
        return self.line == 0 or is_library(self.file)

    def __str__(self) -> str:
        return f"{self.short_file}:{self.line}:{self.column}" if self.line else self.short_file

    @property
    def short_file(self) -> str:
        try:
            return self.file.removeprefix(os.getcwd() + os.sep)
        except OSError:
            return self.file


NOWHERE = Span("<unknown>", 0, 0, 0, 0)


def caller_span() -> Span:
    """The expression that the nearest frame outside relayish is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):  # relayish itself is being imported
            break
        if not is_library(file) and frame.f_globals.get("__name__") != "contextlib":
            return _position(file, frame.f_code, frame.f_lasti)
        frame = frame.f_back
    return NOWHERE


@functools.lru_cache(maxsize=4096)
def _position(file: str, code: CodeType, instruction: int) -> Span:
    line, end_line, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
    if line is None or end_line is None:
        line = end_line = code.co_firstlineno
    return cached_source(file).span(line, start or 0, end_line, end or 0)


_sources: dict[str, tuple[list[str], Source]] = {}


def cached_source(file: str, module_globals: dict[str, object] | None = None) -> Source:
    """The text that `linecache` holds for a file, a notebook cell or a prompt."""
    linecache.checkcache(file)
    lines = linecache.getlines(file, module_globals)
    known = _sources.get(file)
    if known is None or known[0] is not lines:
        known = _sources[file] = (lines, Source(file, lines))
    return known[1]
