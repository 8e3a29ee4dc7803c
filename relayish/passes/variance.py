"""Labels each value in a loop *invariant*, *per element* or *carried*.

A per-element value depends only on invariants and on one item of a sequence that the loop steps
through: the head of a list that it walks, or the row of a tensor at a counter.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS
from relayish.ops.indexing import keyed
from relayish.passes import traits

_ONWARD = (ir.Jump.CONTINUE, ir.Jump.YIELD)
# By whether a counter rises, and whether the loop goes on while the test holds.
_TESTS = {
    (True, True): "less", (True, False): "greater_equal",
    (False, True): "greater", (False, False): "less_equal",
}  # fmt: skip


@dataclass(eq=False)
class Cursor:
    """A loop parameter that walks a list, or that counts in steps of `step`."""

    param: ir.Var
    step: int | None = None
    paths: dict[ir.Atom, tuple[int, ...]] = field(default_factory=dict)
    """For a list: its head and the fields inside that, each with the way to it."""
    rows: dict[ir.Atom, tuple[ir.Atom, int]] = field(default_factory=dict)
    """For a counter: each row read at it, with the tensor and the axis."""


class Variance:
    def __init__(self, loop: ir.Loop) -> None:
        self.loop = loop
        self.inside = walk.defined(loop.body) | set(loop.params)
        self.again = list(walk.exits(loop.body, ir.Jump.CONTINUE))
        self.spine: list[tuple[ir.Block, ir.Let]] = []
        """The bindings that run on every pass that is followed by another."""
        self.cursor_of: dict[ir.Atom, Cursor] = {}
        self.counters: dict[ir.Atom, Cursor] = {}
        self.steady: dict[ir.Atom, ir.Let] = {}
        """The same at every step, but still in the loop because making them can fail."""
        if self.again:
            self._follow(loop.body)
            self._label()

    def invariant(self, atom: ir.Atom) -> bool:
        return atom not in self.inside or atom in self.steady

    def carried(self, atom: ir.Atom) -> bool:
        return not self.invariant(atom) and atom not in self.cursor_of

    def _follow(self, block: ir.Block) -> None:
        for let in block.lets:
            self.spine.append((block, let))
            sides = () if isinstance(let.expr, ir.Loop) else walk.blocks_of(let.expr)
            going_on = [side for side in sides if any(walk.exits(side, ir.Jump.CONTINUE))]
            if going_on:
                if len(going_on) == 1 and not walk.arrivals(let):
                    self._follow(going_on[0])
                return

    def _next(self, param: ir.Atom) -> set[ir.Atom]:
        if not isinstance(param, ir.Var) or param not in self.loop.params:
            return set()
        return {exit_.args[self.loop.params.index(param)] for exit_ in self.again}

    def _label(self) -> None:
        made = traits.definitions(self.loop.body)
        counters = {
            param: Cursor(param, steps.pop())
            for param in self.loop.params
            if len(steps := {_step(made.get(n), param) for n in self._next(param)}) == 1
            and 0 not in steps
        }
        self.counters.update(counters.items())
        for _, let in self.spine:
            expr = let.expr
            if isinstance(expr, ir.Match) and isinstance(subject := expr.args[0], ir.Var):
                for arm in expr.arms:
                    if isinstance(arm.pattern, ir.Destructure) and arm.pattern.constructor is CONS:
                        head, rest = walk.pattern_vars(arm.pattern)
                        if self._next(subject) == {rest}:
                            self.cursor_of[head] = Cursor(subject, paths={head: ()})
            elif (row := self._row(expr, counters)) is not None:
                cursor = self.cursor_of[let.targets[0]] = counters[row[0]]
                cursor.rows[let.targets[0]] = (expr.args[0], row[1])
            elif isinstance(
                expr, ir.Prim | ir.Unpack | ir.Pack | ir.Copy
            ) and not traits.has_effect(expr):
                varying = [arg for arg in expr.args if not self.invariant(arg)]
                cursors = {self.cursor_of.get(arg) for arg in varying}
                if not cursors:
                    self.steady.update(dict.fromkeys(let.targets, let))
                elif len(cursors) == 1 and (only := cursors.pop()) is not None:
                    self.cursor_of.update(dict.fromkeys(let.targets, only))
                    if (
                        isinstance(expr, ir.Unpack)
                        and (path := only.paths.get(expr.args[0])) is not None
                    ):
                        only.paths.update((t, (*path, i)) for i, t in enumerate(let.targets))

    def _row(self, expr: ir.Expr, counters: dict[ir.Var, Cursor]) -> tuple[ir.Var, int] | None:
        """The counter and the axis, if this reads one whole row of an invariant tensor."""
        if (
            not isinstance(expr, ir.Prim)
            or expr.op not in ("getitem", "take")
            or len(expr.args) != 2
        ):
            return None
        source, counter = expr.args
        if not isinstance(source.type, ty.TensorType) or source in self.inside:
            return None
        if not isinstance(counter, ir.Var) or counter not in counters:
            return None
        if expr.op == "take":
            return counter, expr.attrs["axis"] % source.type.rank
        key = keyed(expr.attrs["index"], [counter], source.type.rank)
        others = [item for item in key if item is not counter]
        whole = len(others) == len(key) - 1 and all(item == slice(None, None, 1) for item in others)
        return (counter, key.index(counter)) if whole else None

    def visits_all(self, cursor: Cursor) -> bool:
        """Whether the loop ends only when this list does, or in an error."""
        jumps = (ir.Jump.BREAK, ir.Jump.RETURN)
        at_its_end = {
            exit_
            for _, let in self.spine
            if isinstance(let.expr, ir.Match) and let.expr.args[0] is cursor.param
            for arm in let.expr.arms
            if getattr(arm.pattern, "constructor", None) is not CONS
            for exit_ in walk.exits(arm.body, *jumps)
        }
        return cursor.step is None and at_its_end.issuperset(walk.exits(self.loop.body, *jumps))

    def limits(self, before: ir.Let) -> Iterator[tuple[Cursor, ir.Atom]]:
        """The counters that are tested on the way to a binding, each with where it stops."""
        tests: dict[ir.Atom, ir.Prim] = {}
        for _, let in itertools.takewhile(lambda place: place[1] is not before, self.spine):
            if isinstance(expr := let.expr, ir.Prim):
                tests[let.targets[0]] = expr
            elif isinstance(expr, ir.If) and (test := tests.get(expr.args[0])):
                goes_on = [any(walk.exits(b, *_ONWARD)) for b in (expr.then, expr.otherwise)]
                cursor = self.counters.get(test.args[0])
                if cursor and sum(goes_on) == 1 and test.args[-1] not in self.inside:
                    if test.op == _TESTS[(cursor.step or 0) > 0, goes_on[0]]:
                        yield cursor, test.args[1]

    def bound(self, cursor: Cursor) -> ir.Atom | None:
        """Where a counter stops, if testing it comes first and is the only way out of the loop."""
        test, branch, *_ = (*self.loop.body.lets, None, None)
        leaving = list(walk.exits(self.loop.body, ir.Jump.BREAK, ir.Jump.RETURN))
        if cursor.step is None or not test or not branch or not isinstance(branch.expr, ir.If):
            return None
        counts = traits.is_op(test.expr, "less" if cursor.step > 0 else "greater")
        if (
            not counts
            or branch.expr.args != test.targets
            or leaving != [branch.expr.otherwise.exit]
        ):
            return None
        counter, stop = test.expr.args
        return stop if counter is cursor.param and stop not in self.inside else None


def _step(let: ir.Let | None, param: ir.Var) -> int:
    if (
        let is None
        or not traits.is_op(let.expr, "add", "advance", "subtract")
        or param.type != ty.INT
    ):
        return 0
    base, amount = let.expr.args
    if base is not param or not isinstance(amount, ir.Const):
        return 0
    return int(amount.value) * (-1 if traits.is_op(let.expr, "subtract") else 1)
