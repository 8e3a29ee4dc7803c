"""Reads what a `for` loop runs over: lists, tensors, `range`, `zip`, `enumerate` and `reversed`."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Span, error
from relayish.dsl import refusals
from relayish.dsl.expressions import Expressions, is_dynamic
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir.graph import Node
from relayish.ir.lists import List


@dataclass
class Step:
    """A cursor. It walks a list, or if `more` tests it, counts in steps of `by`."""

    first: Any
    more: Callable[[Any], Any] | None = None
    by: Any = 1


@dataclass
class Plan:
    steps: list[Step]
    item: Callable[[Iterator[Any]], Any] = next
    """Puts the loop's item together from the cursors' items."""


def iteration(reader: Expressions, node: ast.expr, backwards: bool = False) -> Plan | list[Any]:
    """A plan for a loop, or for a tuple, whose items may differ in type, the items themselves."""
    span = reader.span(node)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        callee = reader.read(node.func)
        if callee is builtins.range:
            args, kwargs = reader.arguments(node)
            if kwargs or not 1 <= len(args) <= 3:
                raise error("arity", "`range` takes one to three arguments, by position", span)
            return _range(reader, args, backwards, span)
        if callee is builtins.reversed and len(node.args) == 1:
            return iteration(reader, node.args[0], not backwards)
        if (callee is builtins.zip or callee is builtins.enumerate) and node.args:
            if backwards or (callee is builtins.zip and node.keywords):
                what = f"this use of `{callee.__name__}`"
                raise refusals.unsupported(what, span, "reverse each input, and give no `strict`")
            if callee is builtins.zip:
                return _zip(reader, [iteration(reader, arg) for arg in node.args], span)
            extra = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
            start, inner = reader.read(extra[0]) if extra else 0, iteration(reader, node.args[0])
            if isinstance(inner, list):
                return [
                    (reader.operate(ast.Add(), [start, i], span), x) for i, x in enumerate(inner)
                ]
            return _zip(reader, [Plan([Step(start, lambda _: True)]), inner], span)
    value = reader.read(node)
    if isinstance(value, range):
        return _range(reader, [value.start, value.stop, value.step], backwards, span)
    if isinstance(value, Node) and value.length:
        value = reader.emit(span, tuple, value)
    if isinstance(value, tuple) or (isinstance(value, list) and not _uniform(value)):
        return list(value)[:: -1 if backwards else 1]
    if not is_dynamic(value) and not isinstance(value, list | List):
        what = f"a loop over a Python {type(value).__name__.removeprefix('Placed').lower()}"
        raise refusals.unsupported(what, span, "loop over a List, a tensor, a tuple or a range")
    return Plan([Step(reader.emit(span, ops.unstack, value, reverse=backwards))])


def _uniform(items: list[Any]) -> bool:
    """Whether a Python list is plainly a `List`: numbers, or arrays of one shape and dtype."""
    kinds = {
        (x.shape, x.dtype) if isinstance(x, np.ndarray) else type(x).__mro__[-2] for x in items
    }
    return len(kinds) == 1 and all(isinstance(x, np.ndarray | int | float) for x in items)


def _zip(reader: Expressions, parts: list[Plan | list[Any]], span: Span) -> Plan | list[Any]:
    if all(isinstance(part, list) for part in parts):
        return list(zip(*parts, strict=False))  # type: ignore[arg-type]
    plans = [
        Plan([Step(reader.emit(span, ops.unstack, p))]) if isinstance(p, list) else p for p in parts
    ]
    steps = [step for plan in plans for step in plan.steps]
    return Plan(steps, lambda items: tuple([plan.item(items) for plan in plans]))


def _range(reader: Expressions, args: list[Any], backwards: bool, span: Span) -> Plan:
    start, stop, step = {1: [0, *args, 1], 2: [*args, 1], 3: args}[len(args)]
    if any(isinstance(bound, float) for bound in args):
        raise error("dtype-mismatch", "`range` takes integers", span, hint="use ops.arange or //")
    if isinstance(step, int) and step == 0:
        raise error("arithmetic", _ZERO_STEP, span)
    if not isinstance(step, int):
        zero = reader.operand(reader.emit(span, ops.equal, step, 0), span)
        failure = ir.Block((), ir.Exit(ir.Jump.RAISE, (), span, _ZERO_STEP))
        onward = ir.Block((), ir.Exit(ir.Jump.YIELD, (), span))
        reader.lets.append(ir.Let((), ir.If((zero,), failure, onward), span))

    def apply(operator: type[ast.AST], *operands: Any) -> Any:
        return reader.operate(operator(), list(operands), span)

    if backwards:
        back = apply(ast.USub, step)
        count = apply(ast.USub, apply(ast.FloorDiv, apply(ast.Sub, start, stop), step))
        end = apply(ast.Add, start, apply(ast.Mult, count, step))
        start, stop, step = apply(ast.Add, end, back), apply(ast.Add, start, back), back

    def more(count: Any) -> Any:
        if isinstance(step, int):
            return graph.prim("less" if step > 0 else "greater", count, stop)
        return ops.where(ops.greater(step, 0), count < stop, count > stop)

    return Plan([Step(start, more, step)])


_ZERO_STEP = "the step of `range` is 0"
