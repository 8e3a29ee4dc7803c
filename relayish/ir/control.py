"""Branches and loops as graph nodes, for operators that are defined in terms of others.

Each side is a Python function, which runs as the node is emitted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from relayish.diagnostics import Span
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir.graph import Node
from relayish.ir.lists import CONS, NIL
from relayish.ir.lowering import Lowering

Side = Callable[..., Any]


class Failure:
    """What a side gives in place of a value, to stop the model."""

    def __init__(self, message: str) -> None:
        self.message = message


def _block(lowering: Lowering, span: Span, jump: ir.Jump, values: Side, *bound: ir.Var) -> ir.Block:
    with lowering.nested(span) as lets, graph.staging(span):
        made = values(*map(graph.wrap, bound))
        if isinstance(made, Failure):
            exit_ = ir.Exit(ir.Jump.RAISE, (), span, made.message)
        else:
            given = [made] if jump is ir.Jump.YIELD else made
            exit_ = ir.Exit(jump, tuple(lowering.atom(one, span) for one in given), span)
    return ir.Block(tuple(lets), exit_)


def _variables(count: int, span: Span) -> tuple[ir.Var, ...]:
    return tuple(ir.Var("", None, span) for _ in range(count))


def cond(test: Any, then: Side, otherwise: Side) -> Node:
    def make(lowering: Lowering, node: Node) -> ir.Atom:
        condition = lowering.atom(test, node.span)
        sides = (_block(lowering, node.span, ir.Jump.YIELD, side) for side in (then, otherwise))
        return lowering.bind(ir.If((condition,), *sides), node.span)

    return Node(make, [test])


def checked(test: Any, message: str, value: Any) -> Node:
    """`value`, which is computed only after the running model has found that `test` holds."""

    def make(lowering: Lowering, node: Node) -> ir.Atom:
        lowering.require(lowering.atom(test, node.span), message, node.span)
        return lowering.atom(value, node.span)

    return Node(make, [test])


def match(subject: Any, cases: dict[Any, Side]) -> Node:
    """Each side, under its constructor, is given the fields."""

    def make(lowering: Lowering, node: Node) -> ir.Atom:
        atom, span, arms = lowering.atom(subject, node.span), node.span, []
        for constructor, side in cases.items():
            fields = _variables(len(constructor.field_names), span)
            body = _block(lowering, span, ir.Jump.YIELD, side, *fields)
            arms.append(ir.Arm(ir.Destructure(constructor, fields, span), body))
        return lowering.bind(ir.Match((atom,), tuple(arms)), span)

    return Node(make, [subject])


def _loop(first: Sequence[Any], body: Callable[..., ir.Expr], skipped: int) -> Sequence[Node]:
    """`body` gives the branch that goes on or ends. The first `skipped` values are no results."""

    def make(lowering: Lowering, node: Node) -> ir.Atom:
        span = node.span
        args = tuple(lowering.atom(one, span) for one in first)
        params, results = _variables(len(args), span), _variables(len(args) - skipped, span)
        done = ir.Block((), ir.Exit(ir.Jump.BREAK, params[skipped:], span))
        with lowering.nested(span) as lets, graph.staging(span):
            lets.append(ir.Let((), body(lowering, span, done, *params), span))
        step = ir.Block(tuple(lets), ir.Exit(ir.Jump.NONE, (), span))
        lowering.lets.append(ir.Let(results, ir.Loop(args, params, step), span))
        return lowering.bind(ir.Pack(results), span)

    whole = Node(make, first)
    return [whole[i] for i in range(len(first) - skipped)]


def while_loop(test: Side, step: Side, *state: Any) -> Sequence[Node]:
    """`while test(*state): state = step(*state)`."""

    def body(lowering: Lowering, span: Span, done: ir.Block, *params: ir.Var) -> ir.Expr:
        condition = lowering.atom(test(*map(graph.wrap, params)), span)
        return ir.If((condition,), _block(lowering, span, ir.Jump.CONTINUE, step, *params), done)

    return _loop(state, body, 0)


def for_each(items: Any, step: Side, *state: Any) -> Sequence[Node]:
    """`for item in items: state = step(item, *state)`, over a `List`."""

    def body(lowering: Lowering, span: Span, done: ir.Block, *params: ir.Var) -> ir.Expr:
        item, rest = _variables(2, span)
        again = _block(
            lowering, span, ir.Jump.CONTINUE, lambda *x: (rest, *step(*x)), item, *params[1:]
        )
        cases = ir.Destructure(NIL, (), span), ir.Destructure(CONS, (item, rest), span)
        return ir.Match(params[:1], tuple(map(ir.Arm, cases, (done, again))))

    return _loop((items, *state), body, 1)
