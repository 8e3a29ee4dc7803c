"""Keeps, in the spans of inlined code, the calls that led to it, for run-time reports."""

from __future__ import annotations

from dataclasses import dataclass, replace

from relayish.diagnostics import Span
from relayish.ir import nodes as ir
from relayish.ir import walk

_MOST_CALLERS = 7


@dataclass(frozen=True, slots=True)
class InlinedSpan(Span):
    """`calls` are each function that was entered, innermost first, with the place of the call."""

    calls: tuple[tuple[str, Span], ...] = ()


def entered_from(body: ir.Block, function: str, site: Span) -> ir.Block:
    """The body of `function`, as it stands inlined at `site`."""
    outer = ((function, site), *getattr(site, "calls", ()))
    marked: dict[Span, Span] = {}

    def mark(span: Span) -> Span:
        if span not in marked:
            calls = (*getattr(span, "calls", ()), *outer)[: _MOST_CALLERS + 1]
            place = (span.file, span.line, span.column, span.end_line, span.end_column, span.source)
            marked[span] = InlinedSpan(*place, calls)
        return marked[span]

    def block(inner: ir.Block) -> ir.Block:
        lets = (replace(walk.map_blocks(let, block), span=mark(let.span)) for let in inner.lets)
        return ir.Block(tuple(lets), replace(inner.exit, span=mark(inner.exit.span)))

    return block(body)


def chain(span: Span, outermost: str) -> list[str]:
    """The note for a failure at `span`, which stands in the function `outermost`."""
    calls = getattr(span, "calls", ())
    names = [name for name, _ in calls] + [outermost]
    # Library code has taken the place of the user's call, and so adds no step of its own.
    places = zip(names, [span, *(site for _, site in calls)], strict=True)
    frames = [(name, place) for name, place in list(places)[: _MOST_CALLERS + 1] if name]
    steps = [f"called from {name} ({at.short_file}:{at.line})" for name, at in frames[1:]]
    return [", ".join([f"in {frames[0][0]}", *steps])] if steps else []


def title(function: ir.Function) -> str:
    """The user's name for a function, and none for the library's."""
    return "" if function.span.in_library else function.title or function.name
