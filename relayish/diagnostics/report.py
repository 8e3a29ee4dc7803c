"""Reports as data: an `Error` holds diagnostics, and a diagnostic holds labelled spans."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

from relayish.diagnostics import render
from relayish.diagnostics.spans import Span, caller_span, is_library
from relayish.immutable import immutable


@immutable(slots=True)
class Label:
    span: Span
    message: str = ""


@immutable(slots=True, eq=False)
class Origin:
    """Where a size, a rank or a dtype came from.

    `what` names the thing there ("weight `u`"). A computed size lists what it was computed from,
    and is `unchanged` if it is just that number. `trace` finds nearer places than `span`, the
    best first; it reads source, so it is called only for a report.
    """

    span: Span
    what: str = ""
    parents: tuple[Origin, ...] = ()
    unchanged: bool = False
    trace: Callable[[], list[Span]] | None = None


@immutable(slots=True)
class Diagnostic:
    """One mistake. `code` names its entry in docs/errors.md, and the first label is the primary."""

    code: str
    message: str
    labels: Sequence[Label] = ()
    notes: Sequence[str] = ()
    hint: str | None = None

    def __str__(self) -> str:
        return render.plain([self])


class Error(Exception):
    """Base of every relayish error. `str()` is the full report."""

    def __init__(self, *diagnostics: Diagnostic | str) -> None:
        self.diagnostics = [
            Diagnostic("raised", d, [Label(caller_span())]) if isinstance(d, str) else d
            for d in diagnostics
        ]
        super().__init__(*self.diagnostics)
        if not _Uncaught.installed:
            sys.excepthook = _Uncaught(sys.excepthook)

    def __str__(self) -> str:
        return render.plain(self.diagnostics)

    def at(self, span: Span) -> Error:
        """The same error, with its primary labels moved to `span`."""
        return Error(*(replace(d, labels=[Label(span), *d.labels[1:]]) for d in self.diagnostics))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return render.ansi(self.diagnostics).splitlines()

    def _repr_html_(self) -> str:
        return render.html(self.diagnostics)


class _Uncaught:
    """Shows an uncaught `Error` under the user's own frames only. `python -X dev` shows them all.

    It takes over `sys.excepthook` when the first `Error` is made, and passes all else on.
    """

    installed = False

    def __init__(self, previous: Callable[..., Any]) -> None:
        self.previous = previous
        _Uncaught.installed = True

    def __call__(self, kind: type, cause: BaseException, trace: TracebackType | None) -> None:
        default = self.previous is sys.__excepthook__
        if not isinstance(cause, Error) or not default or sys.flags.dev_mode:
            self.previous(kind, cause, trace)
            return
        frames = traceback.extract_tb(trace)
        own = list(itertools.takewhile(lambda frame: not is_library(frame.filename), frames))
        if own:
            print("Traceback (most recent call last):", file=sys.stderr)
            print("".join(traceback.format_list(own)), end="", file=sys.stderr)
        print("relayish.Error:", file=sys.stderr)
        render.show(cause.diagnostics, sys.stderr)


def error(
    code: str,
    message: str,
    span: Span | None = None,
    label: str = "",
    *,
    hint: str | None = None,
    also: Iterable[Label] = (),
    notes: Sequence[str] = (),
) -> Error:
    """An error with one diagnostic, at `span` or else at the user's current line."""
    primary = Label(span or caller_span(), label)
    return Error(Diagnostic(code, message, [primary, *also], list(notes), hint))


def suggest(name: str, known: Iterable[Any]) -> str | None:
    """A hint that names the nearest known spelling, if one is near."""
    import difflib

    close = difflib.get_close_matches(name, [k for k in known if isinstance(k, str)], 1, 0.65)
    return f"did you mean `{close[0]}`?" if close else None
