"""Reads `for` and `while`. Every name that a loop assigns is a parameter and a result of it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

from relayish.diagnostics import Source, Span
from relayish.dsl import refusals, scopes
from relayish.dsl.branches import Branches, Forms
from relayish.dsl.expressions import is_dynamic
from relayish.dsl.held import Form, Growing, Maybe
from relayish.dsl.iteration import iteration
from relayish.dsl.scopes import Key
from relayish.dsl.source import header_span
from relayish.dsl.statements import Ending
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir.linker import Linker
from relayish.ir.lists import CONS, NIL

_IN_TUPLE_LOOP = "in a loop over a tuple", "loop over a List, a tensor or a range"
_IN_ELSE = "in the `else` of a loop", "set a flag there, and test it after the loop"
_OUTSIDE = "outside a loop", "use `return`"


@dataclass
class _Loop:
    forms: Forms
    orelse: list[ast.stmt]
    rest: Callable[[], Ending] | None = None
    """For a first step that is read apart: reads the loop of all the others."""
    broke: bool = False


class Loops(Branches):
    def __init__(self, linker: Linker, source: Source, names: Mapping[str, Any]) -> None:
        super().__init__(linker, source, names)
        self.loop: _Loop | tuple[str, str] = _OUTSIDE
        """The loop that `break` would leave, or why it cannot be used here and what to do."""
        self._unset: set[ir.Atom] = set()
        """Parameters for names that had no value before their loop."""

    def _inside(self, loop: _Loop | tuple[str, str], body: Callable[[], Ending]) -> Ending:
        outer, self.loop = self.loop, loop
        try:
            return body()
        finally:
            self.loop = outer

    def _leave(self, jump: ir.Jump, span: Span) -> ir.Exit:
        if not isinstance(self.loop, _Loop):
            where, hint = self.loop
            raise refusals.unsupported(f"`{jump.value}` {where}", span, hint)
        if jump is ir.Jump.CONTINUE and self.loop.rest is not None:
            saved = dict(self.env)
            ending, self.env = self.loop.rest() or self._leave(ir.Jump.BREAK, span), saved
            return ending
        self.loop.broke |= jump is ir.Jump.BREAK
        return ir.Exit(jump, self.current(self.loop.forms, span, self.env), span)

    def _run_break(self, node: ast.Break) -> Ending:
        return self._leave(ir.Jump.BREAK, self.span(node))

    def _run_continue(self, node: ast.Continue) -> Ending:
        return self._leave(ir.Jump.CONTINUE, self.span(node))

    def _run_out(self, span: Span) -> ir.Exit:
        """The loop ends without a `break`. What its `else` assigns is seen only after the loop."""
        assert isinstance(loop := self.loop, _Loop)
        saved = dict(self.env) if loop.orelse else self.env
        ending = self._inside(_IN_ELSE, lambda: self.statements(loop.orelse))
        ending, self.env = ending or self._leave(ir.Jump.BREAK, span), saved
        return ending

    def _loop(
        self, node: ast.For | ast.While, keys: list[Key], body: Callable[[], Ending]
    ) -> Ending:
        span = header_span(node, self.source)
        inside = [*([node.test] if isinstance(node, ast.While) else []), *node.body, *node.orelse]
        keys = list(dict.fromkeys(keys + self.keys(inside)))
        self.before_branching(inside, span)
        was_growing = {key for key in keys if isinstance(self.env.get(key), Growing)}

        def repeated() -> Ending:
            return self._steps(_Loop(self._forms(keys, inside), node.orelse), body, span)

        if any(self.env.get(key, self) is None for key in keys):
            # In the first step what is None is known to be, as it is in Python.
            ending = self._steps(
                _Loop(self._forms(keys, inside), node.orelse, repeated), body, span
            )
        else:
            ending = repeated()
        for key in () if ending else keys:
            if isinstance(self.env[key], Growing) and key not in was_growing:
                count, self.place = len(self.lets), span
                self.env[key] = self.use(self.env[key])
                self.scaffolding.update(let.targets[0] for let in self.lets[count:])
        return ending

    def _forms(self, keys: list[Key], inside: list[Any]) -> Forms:
        forms, given_none, growth = {}, scopes.given_none(inside), scopes.growth(inside)
        for key in keys:
            value = self.env.get(key, self)
            forms[key] = Form(Maybe) if key[1] in given_none else self.form_of(key, [value])
            if key[1] in growth and not forms[key].kind:
                if self.is_list(value) or (is_dynamic(value) and growth[key[1]]):
                    forms[key] = Form(Growing, key[1] in self.measured)
        return forms

    def _steps(self, loop: _Loop, body: Callable[[], Ending], span: Span) -> Ending:
        carried = {} if loop.rest else loop.forms
        first = self.current(carried, span, self.env)
        # An annotation just above the loop is for its parameter if the name has a value already,
        # and else for its result.
        owners = [key for key, form in carried.items() for _ in range(form.width)]
        unset = [atom in self.absent or atom in self._unset for atom in first]
        declared = {k: self.declared.pop(k) for k in compress(owners, unset) if k in self.declared}
        params = self.variables(carried, span)
        self._unset.update(compress(params, unset))
        with self.nested(span) as lets:
            ending = self._inside(loop, lambda: body() or self._leave(ir.Jump.CONTINUE, span))
        assert ending is not None
        self.declared |= declared
        made = ir.Loop(first, params, ir.Block(tuple(lets), ending))
        self.join(loop.forms if loop.broke else {}, made, span)
        return None if loop.broke else ir.Exit(ir.Jump.NONE, (), span)

    def _stop_unless(self, test: Any, span: Span) -> Ending:
        if not is_dynamic(test):
            return None if test else self._run_out(span)
        condition = self.operand(test, span)
        bodies = [lambda: None, lambda: self._run_out(span)]
        return self.branch(bodies, [], span, lambda blocks: ir.If((condition,), *blocks))

    def _run_while(self, node: ast.While) -> Ending:
        def body() -> Ending:
            for test in self.conjuncts(node.test):
                if stopped := self._stop_unless(self.checked(test), self.span(test)):
                    return stopped
            return self.statements(node.body)

        return self._loop(node, [], body)

    def _run_for(self, node: ast.For) -> Ending:
        span = header_span(node, self.source)
        plan = iteration(self, node.iter, loop=node)
        if isinstance(plan, list):
            if isinstance(node.iter, ast.Name) and node.iter.id in scopes.growth(node.body):
                if node.iter.id in scopes.updates(node.body) and self.is_list(self.raw(node.iter)):
                    what = "changing the length of a list in a loop over it"
                    raise refusals.unsupported(what, span, "loop over a copy: list(ys)")
            ending = self._inside(_IN_TUPLE_LOOP, lambda: self._written_out(node, plan))
            return ending or self.statements(node.orelse)
        cursors: list[Key] = [(node, f"_{i}") for i in range(len(plan.steps))]
        self.env.update(zip(cursors, (step.first for step in plan.steps), strict=True))

        def advance(items: list[Any]) -> Ending:
            if len(items) == len(cursors):
                self.assign_existing(node.target, plan.item(iter(items)), span)
                return self.statements(node.body) or self._leave(ir.Jump.CONTINUE, span)
            step, key = plan.steps[len(items)], cursors[len(items)]
            if step.more is None:
                return self._next_cell(key, node.target, span, lambda x: advance([*items, x]))
            count = self.env[key]
            stopped = self._stop_unless(self.emit(span, step.more, count), span)
            self.env[key] = self.emit(
                span, graph.prim, "advance" if step.may_overflow else "add", count, step.by
            )
            return stopped or advance([*items, count])

        return self._loop(node, cursors + self.keys([node.target]), lambda: advance([]))

    def _next_cell(
        self, key: Key, target: ast.expr, span: Span, then: Callable[[Any], Ending]
    ) -> Ending:
        item = ir.Var(target.id if isinstance(target, ast.Name) else "", None, self.span(target))
        cell, rest = self.operand(self.env[key], span), ir.Var("", None, span)

        def body() -> Ending:
            self.env[key] = graph.wrap(rest)
            return then(graph.wrap(item))

        rows = ir.Destructure(NIL, (), span), ir.Destructure(CONS, (item, rest), span)
        return self.branch(
            [lambda: self._run_out(span), body],
            [],
            span,
            lambda blocks: ir.Match((cell,), tuple(map(ir.Arm, rows, blocks))),
        )

    def _written_out(self, node: ast.For, items: list[Any]) -> Ending:
        for item in items:
            self.assign_existing(node.target, item, header_span(node, self.source))
            if ending := self.statements(node.body):
                return ending
        return None
