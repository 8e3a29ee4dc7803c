"""Gathers lines into entries: a command, a simple statement, or a whole block."""

from __future__ import annotations

import codeop
import re
import warnings
from typing import Protocol, TextIO

_CONTINUES = re.compile(r"(else|elif|except|finally)\b")
_DEFINES = re.compile(r"@|(def|class)\b")


class Reader(Protocol):
    def read(self, prompt: str) -> str:
        """The next entry. Raises EOFError at the end, and KeyboardInterrupt if it is given up."""


def is_complete(text: str) -> bool:
    """Whether more lines would add nothing, as at Python's prompt. A mistake is complete."""
    if text.lstrip().startswith(":"):
        return True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return codeop.compile_command(text.lstrip(" \t")) is not None
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return True


class PipeReader:
    """Reads a script. A block also ends at a line that is not indented, so needs no blank line
    after it, and a definition may have blank lines inside."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._ahead: str | None = None

    def _line(self) -> str | None:
        line, self._ahead = self._ahead, None
        if line is None and (raw := self._stream.readline()):
            return raw.rstrip("\r\n").removeprefix("\ufeff")
        return line

    def read(self, prompt: str) -> str:
        text = self._line()
        if text is None:
            raise EOFError
        if is_complete(text):
            return text
        while (line := self._line()) is not None:
            closed = is_complete(text + "\n")
            block = text.split("\n")[0].split("#")[0].rstrip().endswith(":") or _DEFINES.match(text)
            if line.strip():
                outside = line[0] not in " \t#" and not _CONTINUES.match(line)
                if outside and (closed or line[0] == ":" and block):
                    self._ahead = line
                    break
            elif closed and not _DEFINES.match(text):
                break
            text += "\n" + line
            if not block and is_complete(text):
                break
        return text.rstrip()
