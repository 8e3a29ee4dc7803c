"""The calls that led to a place in inlined code, for run-time reports."""

from __future__ import annotations

import os

from relayish.diagnostics.spans import Span
from relayish.immutable import immutable

MOST_CALLERS = 7


@immutable(slots=True)
class InlinedSpan(Span):
    """`calls` are each function that was entered, innermost first, with the place of the call."""

    calls: tuple[tuple[str, Span], ...] = ()


def chain(span: Span, outermost: str, folders: bool = True) -> list[str]:
    """The note for a failure at `span`, which stands in the function `outermost`."""
    calls = getattr(span, "calls", ())
    names = [name for name, _ in calls] + [outermost]
    # Library code has taken the place of the user's call, and so adds no step of its own.
    places = zip(names, [span, *(site for _, site in calls)], strict=True)
    frames = [(name, place) for name, place in list(places)[: MOST_CALLERS + 1] if name]
    steps = [
        f"called from {name} ({at.short_file if folders else os.path.basename(at.file)}:{at.line})"
        for name, at in frames[1:]
    ]
    return [", ".join([f"in {frames[0][0]}", *steps])] if steps else []
