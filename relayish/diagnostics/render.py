"""Lays diagnostics out as styled pieces, and writes those as plain text, ANSI or HTML."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from relayish.diagnostics.report import Diagnostic, Label

_ANSI = {"error": "1;31", "title": "1", "margin": "34", "origin": "36", "hint": "32"}
_CSS = {
    "error": "color:#d32f2f;font-weight:bold",
    "title": "font-weight:bold",
    "margin": "color:#5c7cba",
    "origin": "color:#00838f",
    "hint": "color:#2e7d32",
}
_WIDEST = 160
Piece = tuple[str, str]


def plain(diagnostics: Sequence[Diagnostic]) -> str:
    return "".join(text for _, text in _pieces(diagnostics)).rstrip("\n")


def ansi(diagnostics: Sequence[Diagnostic]) -> str:
    if os.environ.get("NO_COLOR"):
        return plain(diagnostics)
    pieces = _pieces(diagnostics)
    return "".join(f"\x1b[{_ANSI[s]}m{t}\x1b[0m" if s else t for s, t in pieces).rstrip("\n")


def html(diagnostics: Sequence[Diagnostic]) -> str:
    from html import escape

    body = "".join(
        f'<span style="{_CSS[style]}">{escape(text)}</span>' if style else escape(text)
        for style, text in _pieces(diagnostics)
    )
    return f"<pre>{body}</pre>"


def show(diagnostics: Sequence[Diagnostic], stream: TextIO) -> None:
    """Print a report, in colour only on a terminal."""
    colour = stream.isatty() and os.environ.get("TERM") != "dumb"
    print(ansi(diagnostics) if colour else plain(diagnostics), file=stream)


def _pieces(diagnostics: Sequence[Diagnostic]) -> Iterator[Piece]:
    for number, diagnostic in enumerate(diagnostics):
        if number:
            yield "", "\n"
        yield "error", f"error[{diagnostic.code}]"
        yield "title", f": {_printable(diagnostic.message)}"
        yield "", "\n"
        gutter = max([2, *(len(str(label.span.line)) for label in diagnostic.labels)])
        for index, label in enumerate(diagnostic.labels):
            is_again = index > 0 and label.span == diagnostic.labels[index - 1].span
            yield from _label(label, gutter, index == 0, is_again)
        for note in diagnostic.notes:
            yield "margin", " " * gutter + "= "
            yield "", _printable(note) + "\n"
        if diagnostic.hint:
            yield "margin", " " * gutter + "= "
            yield "hint", "hint: " + _printable(diagnostic.hint)
            yield "", "\n"


def _label(label: Label, gutter: int, primary: bool, is_again: bool) -> Iterator[Piece]:
    """A label on the span of the one before adds only its marks."""
    span, message = label.span, _printable(label.message)
    style = "error" if primary else "origin"
    text = span.source.line(span.line) if span.source else ""
    if not (text and is_again):
        yield "margin", " " * gutter + "--> "
        yield "", _printable(str(span))
    if not text:
        yield style, f": {message}" if message else ""
        yield "", "\n"
        return
    start = max(span.column - 1, 0)
    end = max(span.end_column - 1, start) if span.end_line == span.line else len(text)
    before, marked, after = (_printable(t) for t in (text[:start], text[start:end], text[end:]))
    if len(text) > _WIDEST:
        third = _WIDEST // 3
        before = before if len(before) <= third else "..." + before[-third:]
        marked = marked if len(marked) <= third else marked[:third] + "..."
        after = after if len(after) <= third else after[:third] + "..."
    if not is_again:
        yield "", "\n"
        yield "margin", f"{span.line:>{gutter}} | "
        yield "", before + marked + after + "\n"
    yield "margin", " " * gutter + " | "
    yield "", " " * _width(before)
    yield style, (("^" if primary else "-") * max(_width(marked), 1) + " " + message).rstrip()
    yield "", "\n"


def _printable(text: str) -> str:
    """Tabs become spaces and control characters escapes, so users' text cannot drive a terminal."""
    text = text.replace("\t", "    ")
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )
