"""Reads what a `for` loop runs over: lists, tensors, `range`, `zip`, `enumerate` and `reversed`."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Span, error
from relayish.dsl import refusals, scopes
from relayish.dsl.calls import Calls
from relayish.dsl.expressions import Given, is_dynamic, texts
from relayish.dsl.statics import placed
from relayish.ir import graph
from relayish.ir.graph import Node
from relayish.ir.lists import List

_NEAR = 1 << 61
_FEW = 16
_MOST_WRITTEN_OUT = 256


class WrittenOut(list[Any]):
    """The items of a loop that has been planned already."""


@dataclass
class Step:
    """A cursor. It walks a list, or if `more` tests it, counts in steps of `by`."""

    first: Any
    more: Callable[[Any], Any] | None = None
    by: Any = 1
    may_overflow: bool = False


@dataclass
class Plan:
    steps: list[Step]
    length: Callable[[], Any]
    item: Callable[[Iterator[Any]], Any] = next
    """Puts the loop's item together from the cursors' items."""


def iteration(
    reader: Calls,
    node: ast.expr,
    backwards: bool = False,
    loop: ast.For | None = None,
    most_written_out: int = 0,
) -> Plan | list[Any]:
    """A plan for a loop, or for a tuple, whose items may differ in type, the items themselves.

    A constant range is written out too if it is short enough, or if `loop` needs a constant.
    """
    span = reader.span(node)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | Given):
        callee = reader.read(node.func)
        if callee is builtins.range:
            args, kwargs = reader.arguments(node)
            if kwargs or not 1 <= len(args) <= 3:
                raise error("arity", "`range` takes one to three arguments, by position", span)
            bounds = {1: [0, *args, 1], 2: [*args, 1], 3: args}[len(args)]
            makes_keys, picks = _uses_of_counter(reader, loop) if loop else (False, False)
            if all(isinstance(bound, int) for bound in bounds) and bounds[2] and not _leaves(loop):
                most = _MOST_WRITTEN_OUT if makes_keys or picks else most_written_out
                if most and not (counts := range(*bounds))[most:]:
                    return [placed(count, span) for count in counts][:: -1 if backwards else 1]
            if makes_keys:
                counts = reader.emit(span, graph.prim, "count_up", *bounds)
                return _cells(reader, counts, backwards, span)
            return _range(reader, bounds, backwards, span)
        if callee is builtins.reversed and len(node.args) == 1:
            return iteration(reader, node.args[0], not backwards, loop, most_written_out)
        if (callee is builtins.zip or callee is builtins.enumerate) and node.args:
            if backwards:
                what = f"reversing `{callee.__name__}`"
                raise refusals.unsupported(what, span, "reverse each of its inputs")
            if callee is builtins.zip:
                parts = [iteration(reader, arg) for arg in _spread(reader, node.args)]
                if any(k.arg == "strict" and reader.read(k.value) is True for k in node.keywords):
                    _check_lengths(reader, parts, span)
                return _zip(reader, parts, span, as_tuples=not _leaves(loop))
            extra = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
            start, inner = reader.read(extra[0]) if extra else 0, iteration(reader, node.args[0])
            if isinstance(inner, list):
                return [
                    (reader.operate(ast.Add(), [start, i], span), x) for i, x in enumerate(inner)
                ]
            return _zip(reader, [Plan([Step(start, lambda _: True)], inner.length), inner], span)
    value = reader.read(node)
    if isinstance(value, Plan) or (isinstance(node, Given) and isinstance(value, WrittenOut)):
        return value
    if isinstance(value, Mapping):
        value = tuple(value)
    if isinstance(value, range):
        return _range(reader, [value.start, value.stop, value.step], backwards, span)
    if isinstance(value, Node) and value.length:
        value = tuple(reader.items(value, span) or ())
    if isinstance(value, tuple) or (isinstance(value, list) and not _uniform(value)):
        return list(value)[:: -1 if backwards else 1]
    if not is_dynamic(value) and not isinstance(value, list | List):
        what = f"a loop over a Python {type(value).__name__.removeprefix('Placed').lower()}"
        raise refusals.unsupported(what, span, "loop over a List, a tensor, a tuple or a range")
    return _cells(reader, value, backwards, span)


def _leaves(loop: ast.For | None) -> bool:
    inside = scopes.own_nodes(loop.body) if loop else ()
    return any(isinstance(node, ast.Break | ast.Continue) for node in inside)


def _spread(reader: Calls, nodes: Sequence[ast.expr]) -> Iterator[ast.expr]:
    for node in nodes:
        if not isinstance(node, ast.Starred):
            yield node
        elif (items := reader.items(reader.read(node.value), reader.span(node))) is not None:
            yield from (ast.copy_location(Given(item), node) for item in items)
        else:
            raise refusals.unsupported("`zip(*...)` here", reader.span(node), "use prelude.unzip")


def _uses_of_counter(reader: Calls, loop: ast.For) -> tuple[bool, bool]:
    """Whether it is put in a key, and whether it picks among things that are no `List`."""
    nodes, counter = list(scopes.own_nodes(loop.body)), getattr(loop.target, "id", None)

    def has_counter(node: ast.AST | None) -> bool:
        inner = () if node is None else ast.walk(node)
        return any(isinstance(name, ast.Name) and name.id == counter for name in inner)

    def is_unlike(node: ast.expr) -> bool:
        key = reader.key(node.id) if isinstance(node, ast.Name) else None
        value = key and (reader.env.get(key) if key[0] else reader.names.get(key[1]))
        return isinstance(value, tuple) or (isinstance(value, list) and _are_layers(value))

    reads = [node for node in nodes if isinstance(node, ast.Subscript)]
    keys = [node.slice for node in reads]
    keys += [key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key]
    keys += [node.left for node in nodes if isinstance(node, ast.Compare)]
    keys += [node.value for node in nodes if isinstance(node, ast.Assign)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    keys += [a for call in calls if getattr(call.func, "attr", "") == "get" for a in call.args]
    makes_keys = any(isinstance(key, ast.JoinedStr) and has_counter(key) for key in keys)
    return makes_keys, any(is_unlike(n.value) and has_counter(n.slice) for n in reads)


def _are_layers(items: list[Any]) -> bool:
    """Whether the items of a list differ in type, for all that the reader can tell."""
    return bool(items) and not _uniform(items) and not graph.is_symbolic(items)


def _cells(reader: Calls, value: Any, backwards: bool, span: Span) -> Plan:
    cells = reader.emit(span, ops.unstack, value, reverse=backwards)
    return Plan([Step(cells)], lambda: reader.emit(span, graph.prim, "len", cells))


def _check_lengths(reader: Calls, parts: list[Plan | list[Any]], span: Span) -> None:
    first, *others = [len(part) if isinstance(part, list) else part.length() for part in parts]
    for other in others:
        same = reader.operate(ast.Eq(), [first, other], span)
        _require(reader, same, "shape-mismatch", "the inputs of `zip` differ in length", span)


def _require(reader: Calls, test: Any, code: str, message: str, span: Span) -> None:
    if is_dynamic(test):
        reader.require(reader.operand(test, span), message, span)
    elif not test:
        raise error(code, message, span)


def _uniform(items: list[Any]) -> bool:
    """Whether a Python list is plainly a `List`: numbers, or arrays of one shape and dtype."""
    kinds = {
        (x.shape, x.dtype) if isinstance(x, np.ndarray) else type(x).__mro__[-2] for x in items
    }
    return len(kinds) == 1 and all(isinstance(x, np.ndarray | int | float) for x in items)


def _zip(
    reader: Calls, parts: list[Plan | list[Any]], span: Span, as_tuples: bool = False
) -> Plan | list[Any]:
    """With `as_tuples`, a few items that are written out may differ in type."""
    if len(written := [part for part in parts if isinstance(part, list)]) == len(parts):
        return list(zip(*written, strict=False))

    def planned(items: list[Any]) -> Plan:
        is_tuple = any(isinstance(x, str) for x in items) or (as_tuples and len(items) <= _FEW)
        whole = reader.emit(span, lambda: tuple(texts(*items))) if is_tuple else items
        return _cells(reader, whole, False, span)

    plans = [planned(part) if isinstance(part, list) else part for part in parts]
    return Plan(
        [step for plan in plans for step in plan.steps],
        lambda: reader.emit(span, functools.reduce, ops.minimum, [p.length() for p in plans]),
        lambda items: tuple([plan.item(items) for plan in plans]),
    )


def _range(reader: Calls, args: list[Any], backwards: bool, span: Span) -> Plan:
    start, stop, step = args
    if any(isinstance(bound, float) for bound in args):
        raise error("dtype-mismatch", "`range` takes integers", span, hint="use ops.arange or //")

    def apply(operator: type[ast.AST], *operands: Any) -> Any:
        return reader.operate(operator(), list(operands), span)

    _require(reader, apply(ast.NotEq, step, 0), "arithmetic", "the step of `range` is 0", span)
    is_unit = isinstance(step, int) and abs(step) == 1
    # With these nothing overflows but a length beyond int64.
    is_near = all(isinstance(x, int) and abs(x) < _NEAR for x in (start, stop, step))
    is_usual = is_near or (is_unit and isinstance(start, int) and start == 0)

    def before(end: Any, by: Any) -> Callable[[Any], Any]:
        if isinstance(by, int):
            return lambda count: graph.prim("less" if by > 0 else "greater", count, end)
        return lambda count: ops.where(ops.greater(by, 0), count < end, count > end)

    def length() -> Any:
        if is_near:
            return len(range(start, stop, step))
        if is_usual and step == 1:
            return reader.emit(span, ops.maximum, stop, 0)
        rests = apply(ast.Sub, apply(ast.Mod, start, step), apply(ast.Mod, stop, step))
        whole = apply(ast.Sub, apply(ast.FloorDiv, stop, step), apply(ast.FloorDiv, start, step))
        first = graph.wrap(reader.operand(start, span))
        count = apply(ast.Sub, whole, apply(ast.FloorDiv, rests, step))
        return reader.emit(span, ops.where, reader.emit(span, before(stop, step), first), count, 0)

    if not backwards:
        return Plan([Step(start, before(stop, step), step, not is_near and not is_unit)], length)
    back, count = apply(ast.USub, step), length()
    if is_usual and step == 1:
        # With no items `stop` may be the least integer, from which one cannot be taken.
        last = apply(ast.Sub, stop if is_near else count, 1)
    else:
        last = apply(ast.Add, start, apply(ast.Mult, apply(ast.Sub, count, 1), step))
    if is_usual:
        return Plan([Step(last, before(start - step, back), back)], length)
    steps = [
        Step(count, lambda left: graph.prim("not_equal", left, 0), -1),
        Step(last, lambda _: True, back),
    ]
    return Plan(steps, length, lambda items: (next(items), next(items))[1])
