"""Highlights Python source, which is what IR prints as."""

from __future__ import annotations

import os
from typing import TextIO

from pygments import highlight
from pygments.formatters import HtmlFormatter, TerminalFormatter
from pygments.lexers import PythonLexer


def uses_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show_code(text: str, stream: TextIO) -> None:
    if uses_colour(stream):
        text = highlight(text, PythonLexer(), TerminalFormatter())
    print(text.rstrip("\n"), file=stream)


def code_html(text: str) -> str:
    return highlight(text, PythonLexer(), HtmlFormatter(noclasses=True, nobackground=True))
