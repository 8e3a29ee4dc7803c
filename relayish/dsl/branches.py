"""Reads `if` and `match`.

Every name that a branch changes becomes one of its results; `prune` then drops those that nothing
reads.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from relayish.diagnostics import Error, Span, error
from relayish.dsl import patterns
from relayish.dsl.expressions import POISON, is_dynamic
from relayish.dsl.held import Form, Growing, Held, Maybe, Unusable
from relayish.dsl.scopes import Key
from relayish.dsl.source import header_span
from relayish.dsl.statements import Ending, Statements, display_name
from relayish.dsl.updates import Updates
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.typeinfer.exhaustive import is_reachable

_LEAVING = ast.Return | ast.Break | ast.Continue | ast.Raise
_UNSET = object()
Forms = Mapping[Key, Form]


class Branches(Updates):
    def current(self, forms: Forms, span: Span, values: Mapping[Key, Any]) -> tuple[ir.Atom, ...]:
        """The value of each name, to pass to a branch's or a loop's variables."""
        count, given = len(self.lets), ((key, values.get(key, _UNSET)) for key in forms)
        atoms = tuple(
            [x for key, value in given for x in self._passed(key, value, forms[key], span)]
        )
        self.scaffolding.update(target for let in self.lets[count:] for target in let.targets)
        return atoms

    def _passed(self, key: Key, value: Any, form: Form, span: Span) -> list[ir.Atom]:
        failure = None
        if value is _UNSET:
            message = f"`{key[1]}` is used later, but is not assigned on every path through this"
            failure = error("unknown-name", message, span, hint="give it a value beforehand")
        elif value is not POISON:
            try:
                with graph.staging(span):
                    parts = form.split(key[1], self._standing(value, check=True))
                return [self.operand(part, span) for part in parts]
            except Error as cause:
                failure = cause
        self.absent[stand_in := self.poison(span)] = failure
        return [stand_in] * form.width

    def _standing(self, value: Any, check: bool = False) -> Any:
        """A variable's value as it stands now, which for a nested function has what it captures."""
        return value if isinstance(value, Held if check else Held | Unusable) else self.use(value)

    def form_of(self, key: Key, values: Sequence[Any]) -> Form:
        if any(value is None or isinstance(value, Maybe) for value in values):
            return Form(Maybe)
        if any(isinstance(value, Growing) for value in values):
            return Form(Growing, key[1] in self.measured)
        return Form()

    def variables(self, forms: Forms, span: Span) -> tuple[ir.Var, ...]:
        """New bindings of these names, which take their places from here on."""
        made: list[ir.Var] = []
        for key, form in forms.items():
            if form.kind is Maybe:
                self.declared.pop(key, None)
            own = [self.variable(key, span), *(ir.Var("", None, span) for _ in range(form.counted))]
            self.env[key] = form.whole(key[1], own)
            made += own
        return tuple(made)

    def _restore(self, keys: Sequence[Key], saved: Mapping[Key, Any]) -> None:
        for key in keys:
            self.env.pop(key, None)
        self.env.update(saved)

    def branch(
        self,
        bodies: Sequence[Callable[[], Ending]],
        keys: list[Key],
        span: Span,
        build: Callable[[list[ir.Block]], ir.Expr],
    ) -> Ending:
        saved = {key: self.env[key] for key in keys if key in self.env}
        declared = {key: self.declared.pop(key) for key in keys if key in self.declared}
        read: list[tuple[list[ir.Let], Ending, dict[Key, Any]]] = []
        changed: set[Key] = set()
        for body in bodies:
            with self.nested(span) as lets:
                ending = body()
                passing = [] if ending else keys
                changed.update(
                    k for k in passing if self.env.get(k, _UNSET) is not saved.get(k, _UNSET)
                )
                values = {k: self._standing(self.env[k]) for k in passing if k in self.env}
            read.append((lets, ending, values))
            self._restore(keys, saved)
        self.declared |= declared
        arriving = [values for _, ending, values in read if ending is None]
        forms, blocks = dict[Key, Form](), []
        for key in filter(changed.__contains__, keys):
            given = [values.get(key, _UNSET) for values in arriving]
            if any(value is not None for value in given):
                forms[key] = self.form_of(key, given)
            else:
                self.env[key] = None
        for lets, ending, values in read:
            with self.nested(span) as more:
                ending = ending or ir.Exit(ir.Jump.YIELD, self.current(forms, span, values), span)
            blocks.append(ir.Block((*lets, *more), ending))
        self.join(forms, build(blocks), span)
        return None if arriving else ir.Exit(ir.Jump.NONE, (), span)

    def join(self, forms: Forms, expr: ir.Expr, span: Span) -> None:
        self.lets.append(ir.Let(self.variables(forms, span), expr, span))

    def _run_if(self, node: ast.If) -> Ending | list[ast.stmt]:
        tested, negated = node.test, False
        if len(tests := self.conjuncts(tested)) > 1:
            body = node.body
            for one in reversed(tests):
                body = [ast.copy_location(ast.If(one, body, node.orelse), node)]
            return body
        if isinstance(tested, ast.UnaryOp) and isinstance(tested.op, ast.Not):
            tested, negated = tested.operand, True
        test, span = self.checked(tested), self.span(node.test)
        if not is_dynamic(test):
            return node.body if bool(test) != negated else node.orelse
        # An `elif` after a branch that always leaves is read flat, so a long chain does not nest.
        chained = len(node.orelse) == 1 and node.orelse[0].col_offset == node.col_offset
        flat = chained and isinstance(node.body[-1], _LEAVING)
        bodies = [node.body, [] if flat else node.orelse]
        condition, keys = self.operand(test, span), self.keys(bodies[0] + bodies[1])
        self.before_branching(bodies[0] + bodies[1], span)

        def side(number: int) -> Ending:
            match tested:
                case ast.Compare(
                    ast.Name(name), [ast.Is() | ast.IsNot() as how], [ast.Constant(None)]
                ):
                    key, has_value = self.key(name), number ^ negated == isinstance(how, ast.Is)
                    if has_value and key in keys and isinstance(self.env.get(key), Maybe):
                        self.env[key] = self.use(self.env[key])
            return self.statements(bodies[number])

        ending = self.branch(
            [partial(side, number) for number in range(2)],
            keys,
            span,
            lambda blocks: ir.If((condition,), *(blocks[::-1] if negated else blocks)),
        )
        return node.orelse if flat else ending

    def conjuncts(self, test: ast.expr) -> list[ast.expr]:
        """`a and (y := b)` is tested in steps, so that the body sees `y`."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            if self.assigns_in_expressions and self.keys(test.values[1:]):
                return test.values
        return [test]

    def _run_match(self, node: ast.Match) -> Ending:
        span = header_span(node, self.source)
        subject = self.operand(self.checked(node.subject, False), self.span(node.subject))
        self.before_branching(node.cases, span)
        cases = [(p, c) for c in node.cases for p in patterns.alternatives(self, c.pattern)]
        guards: dict[int, ir.Atom] = {}
        for number, (_, case) in enumerate(cases):
            if case.guard is not None:
                guards[number] = self._guard(subject, cases[: number + 1], guards, span)
        scrutinee, rows = self._guarded(subject, [p for p, _ in cases], guards, span)
        names = {self.key(v.name) for pattern in rows for v in walk.pattern_vars(pattern)}
        types = {key: self.declared.pop(key) for key in names if key in self.declared}
        bound: list[ir.Pattern] = []

        def arm(pattern: ir.Pattern, case: ast.match_case) -> Ending:
            bound.append(_Binder(self, types).pattern(pattern))
            return self.statements(case.body)

        return self.branch(
            [partial(arm, row, case) for row, (_, case) in zip(rows, cases, strict=True)],
            self.keys(node.cases),
            span,
            lambda blocks: ir.Match((scrutinee,), tuple(map(ir.Arm, bound, blocks))),
        )

    def _guarded(
        self, subject: ir.Atom, rows: list[ir.Pattern], guards: Mapping[int, ir.Atom], span: Span
    ) -> tuple[ir.Atom, list[ir.Pattern]]:
        """Match on the subject together with the guards' outcomes: the IR has no guards."""
        if not guards:
            return subject, rows
        wide: list[ir.Pattern] = []
        for number, row in enumerate(rows):
            tests = [ir.Const(True, span) if n == number else ir.Wildcard(span) for n in guards]
            wide.append(ir.Destructure(None, (row, *tests), row.span))
        return self.bind(ir.Pack((subject, *guards.values())), span), wide

    def _guard(
        self,
        subject: ir.Atom,
        cases: Sequence[tuple[ir.Pattern, ast.match_case]],
        guards: Mapping[int, ir.Atom],
        span: Span,
    ) -> ir.Atom:
        """Whether the last of `cases` is reached, fits, and passes its guard."""
        scrutinee, rows = self._guarded(subject, [p for p, _ in cases], guards, span)
        keys, guard = self.keys([case.pattern for _, case in cases]), cases[-1][1].guard
        saved = {key: self.env[key] for key in keys if key in self.env}
        arms: list[ir.Arm] = []
        for row in [*rows, ir.Wildcard(span)]:
            if is_reachable([arm.pattern for arm in arms], row):
                with self.nested(span) as lets:
                    pattern = _Binder(self, {}).pattern(row)
                    passed = self.checked(guard) if guard and row is rows[-1] else False
                    result = self.operand(passed, self.span(guard) if guard else span)
                self._restore(keys, saved)
                body = ir.Block(tuple(lets), ir.Exit(ir.Jump.YIELD, (result,), span))
                arms.append(ir.Arm(pattern, body))
        return self.bind(ir.Match((scrutinee,), tuple(arms)), span)


class _Binder(walk.Renamer):
    """Copies a pattern, and assigns its variables."""

    def __init__(self, reader: Statements, types: Mapping[Key, Any]) -> None:
        super().__init__()
        self.reader, self.types = reader, types

    def bind(self, var: ir.Var) -> ir.Var:
        key = self.reader.key(var.name)
        type_, type_span = self.types.get(key, (None, None))
        fresh = ir.Var(display_name(var.name), type_, var.span, type_span)
        self.reader.env[key] = graph.wrap(fresh)
        return fresh
