"""The prompt on a terminal: highlighting, completion, history and editing of whole blocks."""

from __future__ import annotations

import builtins
import functools
import keyword
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from prompt_toolkit.output import ColorDepth
from pygments.lexers import PythonLexer

from relayish import ops
from relayish.repl.reading import is_complete

_INDENT = "    "
_DOTTED = re.compile(r"((?:[^\W\d]\w*\.)*)(\w*)$")
_LEAVES = re.compile(r"\s*(return|break|continue|pass|raise)\b")


class NameCompleter(Completer):
    """Commands, paths after `:load`, names and attributes. It calls nothing of the user's."""

    def __init__(self, names: Callable[[], Mapping[str, Any]], commands: Iterable[str]) -> None:
        self._names, self._commands = names, sorted(commands)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        if re.fullmatch(r":\w*", before):
            yield from _starting(before[1:], self._commands)
        elif before.startswith(":load "):
            paths = PathCompleter(expanduser=True)
            yield from paths.get_completions(Document(before[6:].lstrip()), event)
        elif (found := _DOTTED.search(document.current_line_before_cursor)) and found[0]:
            yield from _starting(found[2], self._members(found[1].split(".")[:-1]))

    def _members(self, path: list[str]) -> Iterable[str]:
        names = {**vars(builtins), **self._names()}
        if not path:
            return [*names, *keyword.kwlist]
        try:
            owner = functools.reduce(getattr, path[1:], names[path[0]])
            return ops.__all__ if owner is ops else dir(owner)
        except Exception:  # the user's own properties may raise anything
            return ()


def _starting(prefix: str, names: Iterable[str]) -> Iterator[Completion]:
    for name in sorted(set(names)):
        if name.startswith(prefix) and (prefix or not name.startswith("_")):
            yield Completion(name, -len(prefix))


def _history() -> History:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(os.environ.get("RELAYISH_HISTORY") or Path(state, "relayish", "history"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


class TerminalReader:
    def __init__(self, completer: Completer) -> None:
        self._indented: str | None = None
        """The entry as it was right after the prompt indented a new line."""
        self._session: PromptSession[str] = PromptSession(
            lexer=PygmentsLexer(PythonLexer),
            completer=completer,
            complete_while_typing=False,
            history=_history(),
            multiline=True,
            prompt_continuation=lambda width, line, wrapped: ("" if wrapped else "... ").rjust(
                width
            ),
            key_bindings=self._keys(),
            color_depth=ColorDepth.MONOCHROME if os.environ.get("NO_COLOR") else None,
        )

    def read(self, prompt: str) -> str:
        return self._session.prompt(prompt).rstrip()

    def _keys(self) -> KeyBindings:
        keys, editing = KeyBindings(), has_focus("DEFAULT_BUFFER")

        @Condition
        def in_margin() -> bool:
            before = self._session.default_buffer.document.current_line_before_cursor
            return not before.strip()

        @Condition
        def in_indent() -> bool:
            return self._session.default_buffer.document.text_before_cursor.endswith(_INDENT)

        @Condition
        def just_indented() -> bool:
            return self._session.default_buffer.text == self._indented

        @keys.add("enter", filter=editing)
        def enter(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            line, text = buffer.document.current_line_before_cursor, buffer.text
            if "\n" not in text or buffer.document.on_last_line:
                if is_complete(text.rstrip(" \t")):
                    buffer.text = text.rstrip()
                    return buffer.validate_and_handle()
                if "\n" not in text:
                    buffer.cursor_position, line = len(text), text
            margin = buffer.document.leading_whitespace_in_current_line
            if line.split("#")[0].rstrip().endswith(":"):
                margin += _INDENT
            elif _LEAVES.match(line):
                margin = margin.removesuffix(_INDENT)
            buffer.insert_text("\n" + margin)
            self._indented = buffer.text

        @keys.add(" ", filter=editing & in_margin & just_indented)
        def own_indent(event: KeyPressEvent) -> None:
            """Someone who types or pastes their own indentation does not want it twice."""
            buffer, self._indented = event.current_buffer, None
            buffer.delete_before_cursor(buffer.document.cursor_position_col)
            buffer.insert_text(" ")

        @keys.add("tab", filter=editing & in_margin)
        def indent(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text(_INDENT)

        @keys.add("backspace", filter=editing & in_margin & in_indent)
        def dedent(event: KeyPressEvent) -> None:
            event.current_buffer.delete_before_cursor(len(_INDENT))

        return keys
