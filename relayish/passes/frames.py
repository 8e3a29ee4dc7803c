"""Keeps, in the spans of inlined code, the calls that led to it, for run-time reports."""

from __future__ import annotations

from dataclasses import replace

from relayish.diagnostics import Span
from relayish.diagnostics.calls import MOST_CALLERS, InlinedSpan
from relayish.ir import nodes as ir
from relayish.ir import walk


def entered_from(body: ir.Block, function: str, site: Span) -> ir.Block:
    """The body of `function`, as it stands inlined at `site`."""
    outer = ((function, site), *getattr(site, "calls", ()))
    marked: dict[Span, Span] = {}

    def mark(span: Span) -> Span:
        if span not in marked:
            calls = (*getattr(span, "calls", ()), *outer)[: MOST_CALLERS + 1]
            place = (span.file, span.line, span.column, span.end_line, span.end_column, span.source)
            marked[span] = InlinedSpan(*place, calls)
        return marked[span]

    def block(inner: ir.Block) -> ir.Block:
        lets = (replace(walk.map_blocks(let, block), span=mark(let.span)) for let in inner.lets)
        return ir.Block(tuple(lets), replace(inner.exit, span=mark(inner.exit.span)))

    return block(body)


def title(function: ir.Function) -> str:
    """The user's name for a function, and none for the library's."""
    return "" if function.span.in_library else function.title or function.name
