"""Runs the code of one item for a batch of them, each product once for all that reach it.

While the items agree on a branch, it stays a branch. Once they can part, each side runs on the
items that take it, gathered together, and an exit only adds its items to a list of *pieces*. Where
they meet again the pieces are merged. So an item that has left costs nothing more. What has no
product to share is left to each item, in a loop over them.

Layouts are found by writing the code again until they stop changing.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, list_of
from relayish.passes import traits
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.vectorise import layouts, nesting, operators
from relayish.passes.vectorise.fission import LEAVING, escapes
from relayish.passes.vectorise.layouts import LISTED, SHARED, STACKED, Batch, Layout, Spine
from relayish.passes.vectorise.scope import Scope, reads
from relayish.passes.vectorise.worth import Worth

T = TypeVar("T")
_NEVER = "no item gets here"


class _Parts(Exception):
    """The items may take different sides of a branch."""


@dataclass(eq=False)
class _Join:
    """Where exits of one kind lead. If items come apart, each piece has their `position` among
    those that set out, then the exit's own values, then the `passed` variables."""

    key: Hashable
    variables: Sequence[ir.Var]
    position: ir.Var | None = None
    passed: Sequence[ir.Var] = ()
    differing: Sequence[bool] = ()
    """For each variable, whether two pieces may have it from different places. Empty if there is
    only ever one piece."""

    @property
    def all(self) -> list[ir.Var]:
        return [*filter(None, [self.position]), *self.variables, *self.passed]


Joins = dict[ir.Jump, _Join]


def _differing(exits: Sequence[ir.Exit]) -> list[bool]:
    columns = zip(*(exit_.args for exit_ in exits), strict=True)
    return [False, *(len(set(column)) > 1 for column in columns)] if len(exits) > 1 else []


@dataclass
class Lockstep:
    program: ir.Program
    worth: Worth
    taken: set[str]
    functions: dict[str, ir.Function] = field(default_factory=dict)
    products: dict[ir.Let, bool] = field(default_factory=dict)
    """Those that it met, each with whether the items share it."""
    made: list[Batch] = field(default_factory=list)
    """The tensors that exist for all the items at once."""
    _layouts: dict[Hashable, list[Layout]] = field(default_factory=dict)
    _parting: set[Hashable] = field(default_factory=set)
    _names: dict[Hashable, str] = field(default_factory=dict)
    _rewritten: dict[Hashable, Any] = field(default_factory=dict)
    _is_settled = True

    def settled(self, write: Callable[[], Scope]) -> Scope:
        while True:
            self._is_settled = True
            self.functions, self.products, self.made, self._names = {}, {}, [], {}
            scope = write()
            if self._is_settled:
                return scope

    def remembered(self, purpose: str, let: ir.Let, scope: Scope, make: Callable[[], T]) -> T:
        """New code for a binding must stay the same objects, or its layouts would never settle."""
        key = let, purpose, tuple(scope.layout(var) is SHARED for var in reads(let))
        if key not in self._rewritten:
            self._rewritten[key] = make()
        found: T = self._rewritten[key]
        return found

    def lets(self, lets: Sequence[ir.Let], scope: Scope) -> None:
        """No exit leaves them, except to fail."""
        for group in nesting.sibling_calls(lets, self.worth):
            scope.out.span = group[0].span
            self._let(group[0], scope) if len(group) == 1 else self.calls(group, scope)

    def _let(self, let: ir.Let, scope: Scope) -> None:
        held = {leaf for var in reads(let) for leaf in layouts.leaves(scope.layout(var))}
        is_costly, is_plain = self.worth.is_costly(let), not walk.blocks_of(let.expr)
        if held <= {SHARED}:
            scope.once(let)
        elif isinstance(let.expr, ir.Call) and is_costly:
            self.calls([let], scope)
        elif (is_plain or traits.is_assertion(let)) and operators.batched(let, scope):
            if traits.is_op(let.expr, "matmul"):
                self.products[let] = scope.layout(let.expr.args[1]) is SHARED
            self.made += map(scope.value, let.targets if isinstance(let.expr, ir.Prim) else ())
        elif is_plain or (LISTED in held and not is_costly):
            self._alone(let, scope)
        elif (
            is_costly
            and LISTED in held
            and nesting.flattened(self, let, scope)
            or self._attempt(let, scope, lambda: self._together(let, scope, {}))
        ):
            pass
        elif is_costly:
            own = self._split(let, scope, {})
            if walk.arrivals(let):
                self._bind(own, scope, *scope.out.popped(self._pieces(own, scope)))
        else:
            self._alone(let, scope)

    def _alone(self, let: ir.Let, scope: Scope) -> None:
        if traits.is_op(let.expr, "matmul"):
            self.products[let] = False
        scope.for_each_item(let)

    def _attempt(self, key: Hashable, scope: Scope, write: Callable[[], None]) -> bool:
        """Whether the items stay together through what `write` writes."""
        if key in self._parting:
            return False
        scope.flush()
        count = len(scope.out.lets)
        try:
            write()
        except _Parts:
            self._parting.add(key)
            self._is_settled = False
            del scope.out.lets[count:]
        return key not in self._parting

    # Calls

    def calls(self, group: Sequence[ir.Let], scope: Scope) -> None:
        """Calls of one function, none of which needs another, as one on all their items."""
        out, call, args = scope.out, group[0].expr, []
        assert isinstance(call, ir.Call)
        callee = self.program.functions[call.function]
        for param, *given in zip(callee.params, *(x.expr.args for x in group), strict=True):
            type_ = ir.type_of(param)
            layout = layouts.apart(type_)
            if len(set(given)) == 1:
                layout = layouts.portable(scope.layout(given[0]), type_)
            values = [self._as(scope, arg, layout, type_) for arg in given]
            args.append(layouts.leafwise(out, values, functools.partial(layouts.joined, out)))
        total = out.prim("multiply", [scope.count, integer(len(group))], ty.INT)
        type_ = callee.result or ty.NEVER
        name, layout = self._function(callee, tuple(x.layout for x in args)), layouts.apart(type_)
        atom = out.let(
            ir.Call((total, *(x.atom for x in args)), name), layouts.held_type(layout, type_)
        )
        rest = Batch(atom, layout, type_)
        for let in group[:-1]:
            given = layouts.varying(out, [rest])
            halves = [(x, layouts.first_and_rest(out, x, scope.count)) for x in given]
            own, rest = (
                layouts.rebuilt(out, rest, (x._replace(atom=pair[i]) for x, pair in halves))
                for i in range(2)
            )
            scope.define(let.targets[0], own)
        scope.define(group[-1].targets[0], rest)

    def _function(self, function: ir.Function, held: tuple[Layout, ...]) -> str:
        if (key := (function.name, held)) in self._names:
            return self._names[key]
        taken = {*self.taken, *self._names.values()}
        self._names[key] = name = walk.unique(f"{function.name}_batch", taken)
        count, type_ = ir.Var("count", ty.INT, function.span), function.result or ty.NEVER
        scope, result = Scope(Code(function.span), count), ir.Var("", type_, function.span)
        params, bodies = scope.bind(function.params, held), list[ir.Block]()
        own = _Join(function.name, [result], differing=[True])
        joins = {ir.Jump.RETURN: own}
        if not self._attempt(
            key, scope, lambda: bodies.append(self._block(function.body, scope, joins))
        ):
            joins = {ir.Jump.RETURN: (own := self._opened(key, [result], [False, True], scope))}
            if not (failure := self._scattered(function.body, scope, joins)):
                self._bind(own, scope, *scope.out.popped(self._pieces(own, scope)))
            exit_ = failure or ir.Exit(ir.Jump.RETURN, (scope.value(result).atom,), function.span)
            bodies.append(ir.Block(tuple(scope.out.lets), exit_))
        self.functions[name] = replace(
            function,
            name=name,
            params=(count, *params),
            body=bodies[0],
            result=layouts.held_type(layouts.apart(type_), type_),
            attrs={"batched": True},
            title=function.title or function.name,
        )
        return name

    # Joins

    def _held(self, join: _Join) -> list[Layout]:
        first = [*[STACKED] * bool(join.position), *[SHARED] * len([*join.variables, *join.passed])]
        return self._layouts.setdefault(join.key, list[Layout](first))

    def _as(self, scope: Scope, atom: ir.Atom, layout: Layout, type_: ty.Type) -> Batch:
        value = scope.value(atom, layout)
        return Batch(scope.out.typed(value.atom, layouts.held_type(layout, type_)), layout, type_)

    def _arriving(self, join: _Join, atoms: Sequence[ir.Atom], scope: Scope) -> tuple[ir.Atom, ...]:
        atoms, held = [*filter(None, [join.position]), *atoms, *join.passed], self._held(join)
        types = [ir.type_of(var) for var in join.all]
        for i, (atom, type_) in enumerate(zip(atoms, types, strict=True)):
            layout = layouts.join(held[i], scope.layout(atom))
            if join.differing:
                differs = i < len(join.differing) and join.differing[i]
                layout = layouts.apart(type_) if differs else layouts.portable(layout, type_)
            self._is_settled &= held[i] == layout
            held[i] = layout
        return tuple(self._as(scope, *one).atom for one in zip(atoms, held, types, strict=True))

    # Items that stay together

    def _block(self, block: ir.Block, scope: Scope, joins: Joins) -> ir.Block:
        for run, last, _ in _stretches(block):
            self.lets(run, scope)
            if last:
                self._together(last, scope, joins)
        exit_ = block.exit
        if exit_.jump in joins:
            exit_ = replace(exit_, args=self._arriving(joins[exit_.jump], exit_.args, scope))
        elif exit_.jump is ir.Jump.NONE:
            exit_ = ir.Exit(ir.Jump.RAISE, (), exit_.span, _NEVER)
        scope.flush()
        return ir.Block(tuple(scope.out.lets), exit_)

    def _together(self, let: ir.Let, scope: Scope, joins: Joins) -> None:
        expr, own = let.expr, _Join((let, "together"), let.targets)
        if isinstance(expr, ir.Loop):
            again = _Join((expr, "together"), expr.params)
            first, inner = self._arriving(again, expr.args, scope), scope.inner()
            params = inner.bind(expr.params, self._held(again))
            joins = {**joins, ir.Jump.BREAK: own, ir.Jump.CONTINUE: again}
            expr = ir.Loop(first, params, self._block(expr.body, inner, joins))
        elif not _agree(scope.layout(expr.args[0])):
            raise _Parts
        else:
            joins = {**joins, ir.Jump.YIELD: own}
            expr = _branch(let, scope, lambda side, inner: self._block(side, inner, joins))
        scope.out.lets.append(ir.Let(scope.bind(let.targets, self._held(own)), expr, let.span))

    # Items that part

    def _opened(
        self, key: Hashable, variables: Sequence[ir.Var], differing: Sequence[bool], scope: Scope
    ) -> _Join:
        position = ir.Var("position", ty.INT, scope.out.span)
        scope.env[position] = layouts.positions(scope.out, scope.count)
        join = _Join(key, variables, position, differing=differing)
        scope.pieces[join] = scope.out.nil(list_of(self._piece(join)))
        return join

    def _piece(self, join: _Join) -> ty.TupleType:
        pairs = zip(self._held(join), join.all, strict=True)
        return ty.TupleType(tuple(layouts.held_type(x, ir.type_of(var)) for x, var in pairs))

    def _pieces(self, join: _Join, scope: Scope) -> ir.Atom:
        return scope.out.typed(scope.pieces[join], list_of(self._piece(join)))

    def _merged(
        self, join: _Join, out: Code, first: ir.Atom, others: ir.Atom
    ) -> tuple[ir.Var, ...]:
        """The latest come first, so merging costs no more than the steps that they took."""
        type_ = ty.TupleType(tuple(map(ir.type_of, join.all)))

        def step(inner: Code, *pair: ir.Var) -> list[ir.Atom]:
            a, b = (Batch(x, tuple(self._held(join)), type_) for x in pair)
            return [layouts.merged(inner, a, b).atom]

        return out.unpack(out.each(others, [first], step)[0] if join.differing else first)

    def _bind(self, join: _Join, scope: Scope, first: ir.Atom, others: ir.Atom) -> None:
        atoms = self._merged(join, scope.out, first, others)
        for var, atom, layout in zip(join.all, atoms, self._held(join), strict=True):
            scope.env[var] = Batch(atom, layout, ir.type_of(var))

    def _scattered(self, block: ir.Block, scope: Scope, joins: Joins) -> ir.Exit | None:
        """Every item ends in some piece, unless this gives the exit at which they fail."""
        run, last, rest = next(_stretches(block))
        self.lets(run, scope)
        if last:
            own = self._split(last, scope, joins)
            if walk.arrivals(last):
                self._resume(own, ir.Block(block.lets[rest:], block.exit), scope, joins)
        elif join := joins.get(block.exit.jump):
            piece = scope.out.pack(self._arriving(join, block.exit.args, scope))
            scope.pieces[join] = scope.out.cons(piece, self._pieces(join, scope))
        scope.flush()
        return block.exit if block.exit.jump is ir.Jump.RAISE and not last else None

    def _resume(self, own: _Join, rest: ir.Block, scope: Scope, joins: Joins) -> None:
        """Go on with the items that have not left, if there are any."""
        reached, needed = _needs(rest, joins)
        pieces, inner = self._pieces(own, scope), scope.inner()
        cell = ir.Var("", self._piece(own), scope.out.span), ir.Var("", pieces.type, scope.out.span)
        self._bind(own, inner, *cell)
        values = {var: inner.portable(var) for var in needed if var not in own.all}
        assert own.position is not None
        going = inner.narrowed(values, inner.value(own.position).atom)
        going.out = inner.out
        arms = (
            ir.Arm(ir.Destructure(NIL, ()), _side(scope.inner(), reached)),
            ir.Arm(
                ir.Destructure(CONS, cell),
                _side(going, reached, self._scattered(rest, going, joins)),
            ),
        )
        _gather(scope, reached, ir.Match((pieces,), arms))

    def _split(self, let: ir.Let, scope: Scope, joins: Joins) -> _Join:
        """Emit a branch or a loop whose exits all go to pieces. Gives the join of its own."""
        expr, out = let.expr, scope.out
        out.span = let.span
        if isinstance(expr, ir.Loop):
            own = self._opened(let, let.targets, [False, *[True] * len(let.targets)], scope)
            self._split_loop(expr, own, scope, joins)
            return own
        own = self._opened(let, let.targets, _differing(walk.arrivals(let)), scope)
        joins, sides = {**joins, ir.Jump.YIELD: own}, walk.blocks_of(expr)
        if _agree(scope.layout(expr.args[0])):
            reached = list(dict.fromkeys(j for side in sides for j in _needs(side, joins)[0]))

            def write(side: ir.Block, inner: Scope) -> ir.Block:
                return _side(inner, reached, self._scattered(side, inner, joins))

            _gather(scope, reached, _branch(let, scope, write))
            return own
        tag, numbering, cases = self.remembered("cases", let, scope, lambda: _cases(let))
        for step in numbering:
            scope.for_each_item(step)
        tags = scope.value(tag).atom
        plans = [(side, *_needs(side, joins)) for _, side in cases]
        values = {var: scope.portable(var) for _, _, needed in plans for var in needed}
        # All are picked before any side runs, so that a side holds its tensors alone.
        scopes = [
            scope.narrowed(
                {x: values[x] for x in needed}, layouts.where(out, tags, tag, scope.count)
            )
            for (tag, _), (_, _, needed) in zip(cases, plans, strict=True)
        ]
        for inner, (side, reached, _) in zip(scopes, plans, strict=True):
            inner.pieces = dict(scope.pieces)
            some = out.prim("greater", [inner.count, integer(0)], ty.BOOL)
            then = _side(inner, reached, self._scattered(side, inner, joins))
            _gather(scope, reached, ir.If((some,), then, _side(scope.inner(), reached)))
        return own

    def _split_loop(self, loop: ir.Loop, own: _Join, scope: Scope, joins: Joins) -> None:
        span = scope.out.span
        outer: Joins = {jump: join for jump, join in joins.items() if jump is ir.Jump.RETURN}
        reached, needed = _needs(loop.body, {**outer, ir.Jump.BREAK: own})
        outside = [x for x in needed if x not in (*loop.params, own.position)]
        differs = tuple(scope.layout(x) is not SHARED for x in outside)
        passed = list(itertools.compress(outside, differs))
        exits = list(walk.exits(loop.body, ir.Jump.CONTINUE))
        again = _Join((loop, differs), loop.params, own.position, passed, _differing(exits))
        first = (*self._arriving(again, loop.args, scope), *(scope.pieces[j] for j in reached))
        inner = scope.inner()
        params = inner.bind(again.all, self._held(again))
        (inner.count,) = inner.out.sizes(params[0])
        lists = [ir.Var("", scope.pieces[j].type, span) for j in reached]
        inner.pieces.update(zip(reached, lists, strict=True))
        inner.pieces[again] = inner.out.nil(list_of(self._piece(again)))
        joins = {**outer, ir.Jump.BREAK: own, ir.Jump.CONTINUE: again}
        if not (exit_ := self._scattered(loop.body, inner, joins)):
            pieces, onward = self._pieces(again, inner), Code(span)
            cell = ir.Var("", self._piece(again), span), ir.Var("", pieces.type, span)
            done, values = [inner.pieces[j] for j in reached], self._merged(again, onward, *cell)
            arms = (
                ir.Arm(ir.Destructure(NIL, ()), Code(span).block(ir.Jump.BREAK, *done)),
                ir.Arm(ir.Destructure(CONS, cell), onward.block(ir.Jump.CONTINUE, *values, *done)),
            )
            inner.out.lets.append(ir.Let((), ir.Match((pieces,), arms), span))
        body = ir.Block(tuple(inner.out.lets), exit_ or ir.Exit(ir.Jump.NONE, (), span))
        _gather(scope, reached, ir.Loop(first, (*params, *lists), body))


def _agree(subject: Layout) -> bool:
    return subject is SHARED or isinstance(subject, Spine)


def _stretches(block: ir.Block) -> Iterator[tuple[Sequence[ir.Let], ir.Let | None, int]]:
    """Runs of bindings, each with the one after it that an exit leaves, and the next position."""
    start = 0
    for position, let in enumerate(block.lets):
        if escapes(let):
            yield block.lets[start:position], let, (start := position + 1)
    yield block.lets[start:], None, len(block.lets)


def _needs(block: ir.Block, joins: Joins) -> tuple[list[_Join], list[ir.Var]]:
    """The joins that its exits reach, and every variable that it and they read."""
    jumps = (exit_.jump for exit_ in walk.exits(block, ir.Jump.YIELD, *LEAVING))
    reached = list(dict.fromkeys(joins[jump] for jump in jumps if jump in joins))
    implied = (var for join in reached for var in (join.position, *join.passed) if var)
    return reached, list(dict.fromkeys([*walk.free_vars(block), *implied]))


def _side(scope: Scope, reached: Sequence[_Join], failure: ir.Exit | None = None) -> ir.Block:
    given = tuple(scope.pieces[join] for join in reached)
    return ir.Block(tuple(scope.out.lets), failure or ir.Exit(ir.Jump.YIELD, given, scope.out.span))


def _gather(scope: Scope, reached: Sequence[_Join], expr: ir.Expr) -> None:
    targets = tuple(ir.Var("", scope.pieces[join].type, scope.out.span) for join in reached)
    scope.out.lets.append(ir.Let(targets, expr, scope.out.span))
    scope.pieces.update(zip(reached, targets, strict=True))


def _branch(let: ir.Let, scope: Scope, write: Callable[[ir.Block, Scope], ir.Block]) -> ir.Expr:
    """The same branch, on a subject on which the items agree."""
    expr, subject = let.expr, scope.value(let.expr.args[0])
    if not isinstance(expr, ir.Match):
        return ir.If((subject.atom,), *(write(b, scope.inner()) for b in walk.blocks_of(expr)))
    arms = []
    for arm in expr.arms:
        inner, pattern = scope.inner(), arm.pattern
        if isinstance(pattern, ir.Destructure) and (bound := walk.pattern_vars(pattern)):
            held: list[Layout] = [SHARED] * len(bound)
            if isinstance(subject.layout, Spine):
                held = [subject.layout.item, subject.layout]
            pattern = replace(pattern, fields=inner.bind(bound, held))
        arms.append(ir.Arm(pattern, write(arm.body, inner)))
    return ir.Match((subject.atom,), tuple(arms))


def _cases(let: ir.Let) -> tuple[ir.Atom, list[ir.Let], list[tuple[ir.Const, ir.Block]]]:
    """An item's tag, and what makes it; and each tag, with a side that reads its own fields."""
    expr, span = let.expr, let.span
    if not isinstance(expr, ir.Match):
        tags = (ir.Const(np.True_), ir.Const(np.False_))
        return expr.args[0], [], [*zip(tags, walk.blocks_of(expr), strict=True)]
    tag, cases, numbered = ir.Var("", ty.INT, span), [], []
    for number, arm in enumerate(expr.arms):
        side, own = arm.body, walk.Renamer().pattern(arm.pattern)
        numbered.append(ir.Arm(own, Code(span).block(ir.Jump.YIELD, integer(number))))
        if bound := tuple(walk.pattern_vars(arm.pattern)):
            own = walk.Renamer().pattern(arm.pattern)
            arms = [ir.Arm(own, Code(span).block(ir.Jump.YIELD, *walk.pattern_vars(own)))]
            if len(expr.arms) > 1:
                arms.append(
                    ir.Arm(ir.Wildcard(), ir.Block((), ir.Exit(ir.Jump.RAISE, (), span, _NEVER)))
                )
            opening = ir.Let(bound, replace(expr, arms=tuple(arms)), span)
            side = replace(side, lets=(opening, *side.lets))
        cases.append((integer(number), side))
    return tag, [ir.Let((tag,), replace(expr, arms=tuple(numbered)), span)], cases
