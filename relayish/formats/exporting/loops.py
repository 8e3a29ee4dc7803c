"""Loops that carry tensors.

The state of a loop is the way that its last pass ended, so every exit is a case of one `Variant`.
A test at the top of the body becomes the loop's condition, or its count where a counter rises to a
fixed bound. A list that each pass adds one item to, and none reads, becomes stacked rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from relayish.formats.exporting import values
from relayish.formats.exporting.branches import Failure, branch, is_case, variant, without
from relayish.formats.exporting.graph import Body, Node, Spec, Tensor, next_serial, reads
from relayish.formats.exporting.tensors import Tensors, known, plain
from relayish.formats.exporting.values import Seq, Value, Variant
from relayish.ir import dtypes as dt

YIELD, BREAK, CONTINUE, RETURN = range(4)
"""The ways that a block can end."""
_DEEPEST = 5
State = Sequence[Value]


@dataclass(frozen=True)
class Steps:
    """`test` says whether a pass runs, and `leave` is what happens if not. Each takes the state."""

    step: Callable[[State], Variant | Failure]
    test: Callable[[State], Tensor]
    leave: Callable[[State], Variant | Failure] | None


def loop(g: Tensors, first: State, steps: Steps) -> tuple[Variant | Failure, bool]:
    """How the loop ends, and whether that took a loop node."""
    span, first = g.span, tuple(_prepared(g, value) for value in first)
    go = steps.test(first)
    if steps.leave and plain(go) is False:
        return steps.leave(first), False
    mark, carried = next_serial(), tuple(map(_carried, first))

    def fixed(x: Tensor) -> bool:
        return x.value is not None or x.serial < mark

    while True:
        with g.inside(body := Body()):
            params = [Tensor(*spec) for spec in values.slots(carried)]
            state = values.filled(carried, params)
            test, ending = steps.test(state), steps.step(state)
        g.span = span
        if isinstance(ending, Failure) or CONTINUE not in ending.cases:
            sides = (functools.partial(f, first) for f in (steps.step, steps.leave or steps.step))
            return branch(g, go, *sides), False
        wider = values.joined(g, carried, ending.cases[CONTINUE], fixed)
        if wider == carried:
            break
        if values.depth(carried := wider) > values.depth(first) + _DEEPEST:
            raise g.refuse("a loop that builds a tree, or a function, whose depth has no bound")
    exits = {key: values.opened(v, fixed) for key, v in ending.cases.items() if key != CONTINUE}
    tag = Spec(dt.INT32, ()) if exits else g.constant(CONTINUE, dt.INT32)
    template = Variant(tag, dict(sorted({**exits, CONTINUE: carried}.items())))
    last = _Emitter(g, body, template, fixed).emit(first, state, ending, test, steps)
    if (leave_ := steps.leave) is None:
        if not exits:
            raise g.refuse("a loop that never ends")
        return without(g, last, CONTINUE), True
    ran_out = is_case(g, last, CONTINUE)
    after = branch(
        g, ran_out, lambda: leave_(last.cases[CONTINUE]), lambda: without(g, last, CONTINUE)
    )
    return after, True


def _prepared(g: Tensors, value: Value) -> Value:
    return values.tabled(g, value) if isinstance(value, Seq) and value.front else value


def _carried(value: Value) -> Value:
    """A first guess: all changes from pass to pass, but the tables of lists."""
    if isinstance(value, Seq):
        return replace(value, front=values.opened(value.front), skip=values.opened(value.skip))
    if isinstance(value, tuple):
        return tuple(map(_carried, value))
    return values.opened(value)


def _is_size(x: Tensor) -> bool:
    """Whether this is read from a tensor's shape."""
    while made := x.source("take", "astype"):
        x = made.inputs[0]
    return x.source("sizes") is not None


class _Emitter:
    def __init__(self, g: Tensors, body: Body, template: Variant, fixed: values.Fixed) -> None:
        self.g, self.body, self.template, self.fixed = g, body, template, fixed
        self.number = Tensor(g.target.counter, ())
        self.first: dict[Tensor, Tensor] = {}
        self.next: dict[Tensor, Tensor] = {}

    def emit(
        self, first: State, state: State, ending: Variant, test: Tensor, steps: Steps
    ) -> Variant:
        g, body, template = self.g, self.body, self.template
        growing = self._growing(state, ending)
        carried, again = template.cases[CONTINUE], list(ending.cases[CONTINUE])
        rows: dict[Tensor, Tensor] = {}
        with g.inside(body):
            for k in growing:
                row = values.row_of(g, again[k].front[0], carried[k])
                rows.update(zip(values.leaves(state[k].table), row, strict=True))
                again[k] = state[k]
            following = replace(ending, cases=ending.cases | {CONTINUE: tuple(again)})
            outputs = values.spread(g, following, template)
        blank = values.filled(template, [Tensor(*spec) for spec in values.slots(template)])
        params = values.spread(g, replace(blank, cases=blank.cases | {CONTINUE: state}), template)
        starts = values.spread(g, variant(g, CONTINUE, *first), template)
        self.first, self.next = (dict(zip(params, xs, strict=True)) for xs in (starts, outputs))
        count = self._count(test)
        with g.inside(body):
            go = is_case(g, ending, CONTINUE)
            if count is None:
                later = ending.cases[CONTINUE]
                go = branch(g, go, lambda: steps.test(later), lambda: g.constant(False))
        start = g.constant(True) if count else steps.test(first)
        finals = self._node(count, start, go, rows)
        ended: Variant = values.filled(template, [finals[param] for param in params])
        return ended

    def _growing(self, state: State, ending: Variant) -> list[int]:
        if len(ending.cases) > 1:
            return []
        again, read, found = ending.cases[CONTINUE], set(reads(self.body)), []
        for k, (old, new) in enumerate(zip(state, again, strict=True)):
            if isinstance(old, Seq) and isinstance(new, Seq) and len(new.front) == 1:
                columns = values.leaves(old.table)
                others = {*values.leaves((*again[:k], new.front, *again[k + 1 :])), *read}
                own = columns and not any(map(self.fixed, columns)) and others.isdisjoint(columns)
                found += [k] if own and replace(new, front=()) == old else []
        return found

    def _count(self, test: Tensor) -> Tensor | None:
        """The number of passes, if the test is `counter < bound` and each pass adds 1."""
        g, negated = self.g, test.source("logical_not")
        made = negated.inputs[0].source("greater_equal") if negated else test.source("less")
        if made is None:
            return None
        counter, bound = made.inputs
        rise = self.next[counter].source("add") if counter in self.next else None
        if rise is None or not self.fixed(bound) or not dt.of(counter.dtype).is_int:
            return None
        if rise.inputs[0] is not counter or plain(rise.inputs[1]) != 1:
            return None
        start = self.first[counter]
        left = bound if plain(start) == 0 else g.each("subtract", bound, start)
        if not _is_size(left):
            left = g.each("maximum", left, 0)
            if left.dtype == dt.INT64 != g.target.counter:
                left = g.each("minimum", left, 2**31 - 1)
        return g.cast(left, g.target.counter)

    def _node(
        self, count: Tensor | None, start: Tensor, go: Tensor, rows: dict[Tensor, Tensor]
    ) -> dict[Tensor, Tensor]:
        """Add the node, and give each parameter's last value."""
        g, body = self.g, self.body
        length = None if count is None else known(count)
        before = {column: self.first.pop(column) for column in rows}
        finals = {param: Tensor(*param.spec) for param in self.first}
        stacks = {column: Tensor(row.dtype, (length, *row.shape)) for column, row in rows.items()}
        if not g.target.stacks:
            for column, row in rows.items():
                finals[self._buffer(row, count)] = stacks[column]
            rows = {}
        body.inputs = [self.number, *self.first]
        body.outputs = [go, *(self.next[param] for param in self.first), *rows.values()]
        outputs = [*finals.values(), *(stacks[column] for column in rows)]
        inputs: list[Tensor | None] = [count, start, *self.first.values()]
        g.bodies[-1].nodes.append(Node("Loop", inputs, outputs, bodies=[body]))
        for column, stack in stacks.items():
            finals[column] = g.concatenate(
                [stack] if before[column].shape[0] == 0 else [before[column], stack], 0
            )
        return finals

    def _buffer(self, row: Tensor, count: Tensor | None) -> Tensor:
        """Carry the rows in a tensor: made beforehand if its size is known, and else growing."""
        g, sizes = self.g, [size or 0 for size in row.shape]
        # A count that is no tensor's size may well be 0, and some runtimes cannot carry no rows.
        whole = count is not None and (count.value is not None or _is_size(count))
        whole = whole and None not in row.shape
        empty = g.zeros([count if count and whole else 0, *sizes], row.dtype)
        param = Tensor(row.dtype, (empty.shape[0] if whole else None, *row.shape))
        with g.inside(self.body):
            if whole:
                self.next[param] = g.apply("write_row", param.spec, param, self.number, row)
            else:
                self.next[param] = values.extended(g, param, [row], flipped=True)
        self.first[param] = empty
        return param
