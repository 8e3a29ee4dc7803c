"""Reads comparisons, and the expressions that choose: `and`, `or`, `not` and `a if c else b`."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any

from relayish import ops
from relayish.diagnostics import Span
from relayish.diagnostics.spans import is_library
from relayish.dsl import refusals
from relayish.dsl.expressions import POISON, Expressions, is_dynamic, texts
from relayish.dsl.held import Growing, Maybe, Unusable
from relayish.ir import control, graph
from relayish.ir import nodes as ir
from relayish.ir.data import Record
from relayish.ir.graph import Node


class Comparisons(Expressions):
    asks_types = True
    """Whether `x is None` asks the type of a value of the model, or is taken to be false."""
    has_asked = assigns_in_expressions = False

    def tested(self, node: ast.expr) -> Any:
        """A value of which only the truth matters."""
        if isinstance(node, ast.BoolOp):
            return self._read_boolop(node, self.tested)
        value = self.raw(node)
        return value.cells if isinstance(value, Growing) else self.use(value)

    def _read_unaryop(self, node: ast.UnaryOp) -> Any:
        span = self.span(node)
        if isinstance(node.op, ast.Not):
            return self._negated(self.tested(node.operand), span)
        value = self.read(node.operand)
        return value if isinstance(node.op, ast.UAdd) else self.operate(node.op, [value], span)

    def _negated(self, value: Any, span: Span) -> Any:
        return self.emit(span, ops.logical_not, value) if is_dynamic(value) else not value

    def _read_compare(self, node: ast.Compare) -> Any:
        span, sides = self.span(node), [node.left, *node.comparators]

        def rest(left: Any, position: int) -> Any:
            operator, right = node.ops[position], self.raw(sides[position + 1])
            of_shapes = all(map(_is_shape, sides[position : position + 2]))
            test = self._compare(operator, left, right, of_shapes, span)
            if position + 1 == len(node.ops):
                return test
            return self.choose(test, lambda: rest(right, position + 1), lambda: False, span)

        return rest(self.raw(node.left), 0)

    def _compare(
        self, operator: ast.cmpop, left: Any, right: Any, of_shapes: bool, span: Span
    ) -> Any:
        if isinstance(operator, ast.Is | ast.IsNot):
            if left is not None and right is not None:
                raise refusals.unsupported("`is`", span, "compare with `==`, or use `match`")
            found = self._is_none(right if left is None else left, span)
            return found if isinstance(operator, ast.Is) else self._negated(found, span)
        left, right = self.use(left), self.use(right)
        if isinstance(operator, ast.In | ast.NotIn):
            found = self._contains(right, left, span)
            return found if isinstance(operator, ast.In) else self._negated(found, span)
        is_whole = of_shapes or any(type(side) in (tuple, str) for side in (left, right))
        if (
            isinstance(operator, ast.Eq | ast.NotEq)
            and is_whole
            and graph.is_symbolic([left, right])
        ):
            found = self.emit(span, lambda: graph.prim("same_items", *texts(left, right)))
            return found if isinstance(operator, ast.Eq) else self._negated(found, span)
        return self.operate(operator, [left, right], span)

    def _is_none(self, value: Any, span: Span) -> Any:
        if isinstance(value, Maybe):
            return self.emit(span, value.is_none)
        if not isinstance(value, Node) or is_library(self.source.name):
            return value is None
        self.has_asked, test = True, self.emit(span, graph.prim, "is_none", value)
        if self.asks_types:
            return test
        message = "this is None, which the function can take only as an argument of its own"
        self.operand(self.emit(span, lambda: control.checked(~test, message, False)), span)
        return False

    def _contains(self, container: Any, item: Any, span: Span) -> Any:
        if isinstance(container, str) and isinstance(item, str):
            return item in container
        if isinstance(container, Mapping | Record):
            container = tuple(container.keys())
        if is_dynamic(container) or isinstance(container, str):
            return self.emit(span, lambda: graph.prim("contains", *texts(container, item)))
        if not isinstance(container, tuple | list | range) or len(container) > _MOST_COMPARED:
            raise refusals.unsupported("`in`", span, "write ops.any(xs == x), or use `or`")
        if is_dynamic(item) and container and all(isinstance(one, str) for one in container):
            return self.emit(span, lambda: graph.prim("contains", tuple(texts(*container)), item))
        tests = [self.operate(ast.Eq(), [item, one], span) for one in container]
        if not any(map(is_dynamic, tests)):
            return any(tests)
        return self.emit(span, functools.reduce, ops.logical_or, tests)

    def _read_boolop(self, node: ast.BoolOp, read: Callable[[ast.expr], Any] | None = None) -> Any:
        """With `read`, only the truth of the result matters."""
        span, settles = self.span(node), isinstance(node.op, ast.Or)

        def later(operand: ast.expr) -> Any:
            value = (read or self.read)(operand)
            if read is None or not isinstance(operand, ast.Name):
                return value
            return self.emit(span, graph.prim, "truth", value) if is_dynamic(value) else bool(value)

        value = (read or self.read)(node.values[0])
        for operand in node.values[1:]:
            sides: list[Callable[[], Any]] = [functools.partial(later, operand), lambda: settles]
            if is_dynamic(value):
                value = self.choose(value, sides[settles], sides[not settles], span)
            elif bool(value) != settles:
                value = (read or self.read)(operand)
        return value

    def _read_ifexp(self, node: ast.IfExp) -> Any:
        return self.use(self.chosen(node, self.read))

    def chosen(self, node: ast.IfExp, read: Callable[[ast.expr], Any]) -> Any:
        then, otherwise = (functools.partial(read, side) for side in (node.body, node.orelse))
        return self.choose(self.tested(node.test), then, otherwise, self.span(node))

    def choose(
        self, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any], span: Span
    ) -> Any:
        """If either side may be None, the result is a `Maybe`."""
        if not is_dynamic(test):
            return then() if test else otherwise()
        condition, sides = self.operand(test, span), []
        before = dict(self.env) if self.assigns_in_expressions else None
        for side in (then, otherwise):
            with self.nested(span) as lets:
                value = side()
                is_open = value is None or isinstance(value, Maybe)
                sides.append(
                    (lets, value if is_open else graph.wrap(self.operand(self.use(value), span)))
                )
        blocks, is_maybe = [], not all(isinstance(value, Node) for _, value in sides)
        for lets, value in sides:
            with self.nested(span) as more, graph.staging(span):
                result = self.atom(Maybe.of("", value).parts[0] if is_maybe else value, span)
            blocks.append(ir.Block((*lets, *more), ir.Exit(ir.Jump.YIELD, (result,), span)))
        if before is not None:
            self._forget_changes(before, span)
        chosen = graph.wrap(self.bind(ir.If((condition,), *blocks), span))
        return Maybe("this value", [chosen]) if is_maybe else chosen

    def _forget_changes(self, before: Mapping[Any, Any], span: Span) -> None:
        changed = [key for key, value in self.env.items() if before.get(key, self) is not value]
        for key in (key for key in changed if self.env[key] is not POISON):
            what = f"reading `{key[1]}` after a part of this expression may have changed it"
            self.env[key] = Unusable(refusals.unsupported(what, span, "use an `if` statement"))


_MOST_COMPARED = 1024


def _is_shape(node: ast.expr) -> bool:
    """`x.shape`, or a slice of it."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
        node = node.value
    return isinstance(node, ast.Attribute) and node.attr == "shape"
