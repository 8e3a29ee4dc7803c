"""What the debugger prints."""

from __future__ import annotations

import ast
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from relayish.diagnostics import Diagnostic, Label, Span, render
from relayish.diagnostics.provenance import around, span_of
from relayish.display.code import show_code
from relayish.display.values import summary
from relayish.dsl.statics import OPERATORS
from relayish.interp.debugger import Breakpoint, Debugger, Stop, float_tensors

_MOST_FRAMES = 20


def breakpoint_text(point: Breakpoint) -> str:
    place = point.function or f"{Span(point.file, 0, 0, 0, 0).short_file}:{point.line}"
    condition = f" if {point.condition}" if point.condition else ""
    hits = f" (hit {point.hits} time{'s' * (point.hits > 1)})" if point.hits else ""
    return f"breakpoint {point.number} at {place}{condition}{hits}"


def show_stop(debugger: Debugger, stop: Stop) -> None:
    last = len(stop.stack) - 1
    if stop.failure is not None:
        render.show(stop.failure.diagnostics, sys.stdout)
    elif stop.made is not None:
        _show_nan(debugger, stop, stop.made)
        return
    elif stop.breakpoint is not None:
        print(f"breakpoint {stop.breakpoint.number}, ", end="")
    show_place(debugger, last)
    if stop.reason == "return":
        print(f"returns {summary(stop.value)}")


def _show_nan(debugger: Debugger, stop: Stop, made: np.ndarray) -> None:
    index = tuple(int(i) for i in np.unravel_index(made.argmax(), made.shape))
    value, count = np.asarray(stop.value)[index], np.count_nonzero(made)
    what = "a NaN" if np.isnan(value) else "an infinity"
    label = f"{value} at {list(index)}, the first of {count}" if index else str(value)
    call = stop.stack[-1]
    notes = [f"in {call.title}"]
    notes += [f"at step {n} of {where}" for n, where in debugger.steps(len(stop.stack) - 1)][:4]
    for number, (name, operand) in enumerate(stop.operands[:6], 1):
        same_shape = index and isinstance(operand, np.ndarray) and operand.shape == made.shape
        there = (
            f"; {operand[index]:.5g} at {list(index)}" if same_shape and stop.elementwise else ""
        )
        notes.append(f"{name or f'operand {number}'} = {summary(operand)}{there}")
    culprit = f"`{stop.operator}`"
    if any(frame.is_backward for frame in stop.stack):
        written = _written_operator(call.span)
        culprit = f"the gradient of `{written}`" if written else "the gradient of this"
    report = Diagnostic("arithmetic", f"{culprit} made {what}", [Label(call.span, label)], notes)
    render.show([report], sys.stdout)


def _written_operator(span: Span) -> str | None:
    """The function or the operator of the expression there."""
    # Inlining makes a span of another class, which equals none that is read from the source.
    source, place = (
        span.source,
        Span(span.file, span.line, span.column, span.end_line, span.end_column),
    )
    for node in around(span.line, source) if source else ():
        if source and isinstance(node, ast.expr | ast.AugAssign) and span_of(node, source) == place:
            match node:
                case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name)):
                    return name
                case ast.BinOp(op=op) | ast.AugAssign(op=op):
                    return OPERATORS[type(op)][0]
    return None


def show_tainted(arguments: Mapping[str, Any]) -> None:
    """Name what holds a NaN or an infinity before any operation has run."""
    for name, value in arguments.items():
        if bad := sum(np.count_nonzero(~np.isfinite(t)) for t in float_tensors(value)):
            print(f"`{name}` holds NaN or infinity before the run starts: {bad} of its elements")


def _where(debugger: Debugger, index: int) -> str:
    call = debugger.stack[index]
    step = next(debugger.steps(index), None)
    return f"{call.title} at {call.span.short_file}:{call.span.line}" + (
        f", step {step[0]}" if step else ""
    )


def show_place(debugger: Debugger, index: int) -> None:
    print(f"in {_where(debugger, index)}")
    show_lines(debugger.stack[index].span, around=0)


def show_lines(span: Span, around: int) -> None:
    lines = span.source.lines if span.source else []
    for number in range(max(span.line - around, 1), min(span.line + around, len(lines)) + 1):
        text = "".join(c if c.isprintable() else " " for c in lines[number - 1].expandtabs(4))
        print(f"{'->' if number == span.line else '  '} {number:>3} | ", end="")
        show_code(text, sys.stdout)


def show_backtrace(debugger: Debugger, selected: int) -> None:
    """Innermost first. Of a deep stack, only the two ends and the selected frame."""
    count, half = len(debugger.stack), _MOST_FRAMES // 2
    ends = itertools.chain(range(min(half, count)), range(max(count - half, 0), count), [selected])
    previous = count
    for index in sorted(set(ends), reverse=True):
        if previous - index > 1:
            print(f"   ... {previous - index - 1} more calls")
        print(
            f"{'->' if index == selected else '  '} #{count - 1 - index} {_where(debugger, index)}"
        )
        previous = index


def show_values(values: Iterable[tuple[str, Any]]) -> None:
    print("\n".join(f"{name} = {summary(value)}" for name, value in values) or "no variables")
