"""Runs the user's Python, and turns its exceptions into reports with no library frames."""

from __future__ import annotations

import ast
import linecache
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable
from importlib.util import decode_source
from pathlib import Path
from typing import TypeVar

import relayish
from relayish.diagnostics import NOWHERE, Diagnostic, Error, Label, Source, Span, error, suggest
from relayish.diagnostics.spans import cached_source
from relayish.storage.files import read_start, unreadable

T = TypeVar("T")
_OURS = os.path.dirname(os.path.abspath(relayish.__file__)) + os.sep
_INSTALLED = tuple(sysconfig.get_path(key) + os.sep for key in ("stdlib", "purelib", "platlib"))
_PLACED = "<placed>"
_MODULE_PREFIX = "relayish_model_"


def remember(name: str, text: str) -> Source:
    """Keep text that is in no file where the DSL reader and reports will look for it."""
    linecache.cache[name] = (len(text), None, [line + "\n" for line in text.split("\n")], name)
    return cached_source(name)


def placed(name: str, text: str, action: Callable[[], T]) -> T:
    """Run `action` as if the line `text` had called it, so that reports point there.

    An error with no place of its own is put at the nearest frame outside relayish, which would
    otherwise be the launcher script.
    """
    remember(name, text)
    tree = ast.Expression(ast.Call(ast.Name("action", ast.Load()), [], []))
    call = tree.body
    call.lineno = call.end_lineno = 1
    call.col_offset, call.end_col_offset = 0, len(text.split("\n")[0].encode(errors="replace"))
    # Places are cached by code object, so each text needs one that is equal to no other.
    code = compile(ast.fix_missing_locations(tree), name, "eval").replace(co_name=_PLACED + text)
    result: T = eval(code, {"action": action})
    return result


def run_file(path: Path) -> dict[str, object]:
    """The globals of a Python file, run as an import would: its `__main__` block is skipped."""
    read_start(path)
    try:
        text = decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError, LookupError) as cause:
        raise unreadable(path, f"it is not Python text: {cause}", "save it as UTF-8") from None
    file = os.path.abspath(path)
    module = types.ModuleType(_MODULE_PREFIX + path.stem)
    module.__file__ = file
    if (folder := os.path.dirname(file)) not in sys.path:
        sys.path.insert(0, folder)
    linecache.cache.pop(file, None)
    arguments, sys.argv = sys.argv, [file]
    sys.modules[module.__name__] = module
    try:
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as cause:
        raise report_of(cause, file) from cause
    finally:
        sys.argv = arguments
    return vars(module)


def report_of(cause: BaseException, file: str = "") -> Error:
    """An exception as a report, at the user's innermost line. `file` counts as theirs anywhere."""
    if isinstance(cause, Error):
        return cause
    if os.environ.get("RELAYISH_TRACEBACK"):
        traceback.print_exception(cause)
    if isinstance(cause, SyntaxError) and cause.filename and cause.lineno:
        return _syntax_report(cause, cause.filename, cause.lineno)
    frames = traceback.extract_tb(cause.__traceback__)
    own = [f for f in frames if f.filename == file or _is_users(f)]
    text = "".join(traceback.format_exception_only(cause)).strip().split("\n")
    if isinstance(cause, SystemExit):
        text = [f"the code exits, with {cause.code!r}"]
    labels = [Label(_span(own[-1]) if own else NOWHERE)]
    if not own and not isinstance(cause, OSError | MemoryError):
        place = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
        hint = "this is a fault in relayish; RELAYISH_TRACEBACK=1 shows the traceback to report"
        return Error(Diagnostic("raised", text[0] + place, labels, text[1:], hint))
    callers = dict.fromkeys(f"{_span(f).short_file}:{f.lineno}" for f in own[-2::-1][:50])
    notes = text[1:] + [f"called from {', '.join(list(callers)[:6])}"] * bool(callers)
    return Error(Diagnostic("raised", text[0], labels, notes, _hint(cause)))


def _is_users(frame: traceback.FrameSummary) -> bool:
    library = frame.filename.startswith((_OURS, "<frozen", "<string>", *_INSTALLED))
    return (
        not library
        and not frame.name.startswith(_PLACED)
        and bool(linecache.getlines(frame.filename))
    )


def _span(frame: traceback.FrameSummary) -> Span:
    line = frame.lineno or 1
    source = cached_source(frame.filename)
    return source.span(line, frame.colno or 0, frame.end_lineno or line, frame.end_colno or 0)


def _syntax_report(cause: SyntaxError, file: str, line: int) -> Error:
    column = max(cause.offset or 1, 1)
    end = max(cause.end_offset or 0, column + 1) if cause.end_lineno == line else column + 1
    return error("syntax", cause.msg, Span(file, line, column, line, end, cached_source(file)))


def _hint(cause: BaseException) -> str | None:
    if isinstance(cause, SystemExit):
        return 'put what runs the file as a script under `if __name__ == "__main__":`'
    if isinstance(cause, AttributeError) and cause.name:
        return suggest(cause.name, dir(cause.obj))
    if isinstance(cause, NameError) and cause.name:
        *_, (frame, _) = traceback.walk_tb(cause.__traceback__)
        return suggest(cause.name, [*frame.f_locals, *frame.f_globals, *frame.f_builtins])
    return None
