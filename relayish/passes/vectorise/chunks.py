"""Does the work that was taken out of a loop, for so many steps at a time as memory allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, element_of, list_of
from relayish.passes import speculation, traits
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.variance import Variance
from relayish.passes.vectorise import layouts
from relayish.passes.vectorise.fission import Fission
from relayish.passes.vectorise.layouts import LISTED, SHARED, STACKED, Batch, Layout
from relayish.passes.vectorise.lockstep import Lockstep
from relayish.passes.vectorise.scope import Scope, reads

_CHUNK = 1 << 16  # elements of the largest value of fixed size, so that it stays in cache
_ENOUGH_ROWS = 64  # for a product to be quick, even once most of the items have left
_MOST_ELEMENTS = 1 << 23  # of any one value, unless that is one item's


class Chunked(NamedTuple):
    is_worth: ir.Atom | None
    """False for sequences that would go one at a time: alone, one needs no memory for its steps."""
    work: list[ir.Let]
    rest: list[ir.Let]


def in_chunks(
    out: Code, fission: Fission, lockstep: Lockstep, made: dict[ir.Atom, ir.Let], whole: bool
) -> Chunked:
    """Emit what lists the inputs and sizes the chunks."""
    variance, span = Variance(fission.loop), out.span
    total, lists = _inputs(out, fission, variance)
    start, size = (ir.Var(name, ty.INT, span) for name in ("start", "size"))
    rests = [ir.Var("", one.type, span) for one in lists]
    tails: list[ir.Atom] = []

    def write() -> Scope:
        scope = Scope(step := Code(span), size)
        halves = [step.taken(rest, size) for rest in rests]
        tails[:] = (rest for _, rest in halves)
        columns = (step.reverse(backwards) for backwards, _ in halves)
        for var in fission.inputs:
            if not lists:
                bounds = start, step.prim("add", [start, size], ty.INT), integer(1)
                scope.env[var] = Batch(step.prim("arange", bounds, layouts.INTS), STACKED, ty.INT)
            elif _is_row(var, variance, made):
                row = Batch(next(columns), LISTED, ir.type_of(var))
                scope.env[var] = layouts.converted(step, row, STACKED, size)
            else:
                scope.env[var] = layouts.from_lists(step, ir.type_of(var), columns, size)
        lockstep.made += scope.env.values()
        lockstep.lets([*fission.steady, *fission.work], scope)
        scope.flush()
        return scope

    scope = lockstep.settled(write)
    step = scope.out
    values = [scope.value(x, _kept(scope.layout(x), ir.type_of(x))) for x in fission.outputs]
    results = layouts.varying(step, values)
    piles = [ir.Var("", list_of(ir.type_of(x.atom)), span) for x in results]
    following = [*tails, *(step.cons(x.atom, p) for x, p in zip(results, piles, strict=True))]
    most = _most_items(out, fission, lockstep, lists)

    is_worth = None
    if isinstance(most, ir.Var) and not lockstep.functions:
        is_worth = out.computed(lambda total, most: (total > 1) & (most > 1), total, most)

    out = Code(span)
    # The chunks are of about one size, so that the last is not left with a few items.
    number = out.computed(lambda n, most: (n + most - 1) // most, total, most)
    turn, head = ir.Var("", ty.INT, span), Code(span)
    bounds = [
        head.computed(lambda i, n, k, j=j: (i + j) * n // k, turn, total, number) for j in (0, 1)
    ]
    head.copy(start, bounds[0])
    head.copy(size, head.prim("subtract", [bounds[1], start], ty.INT))
    head.lets += step.lets
    first = [*lists, *(out.nil(ir.type_of(pile)) for pile in piles)]
    done = out.counted(number, first, [*rests, *piles], head, following, turn)[len(rests) :]
    columns = [_all_items(out, x, pile) for x, pile in zip(results, done, strict=True)]
    return Chunked(is_worth, out.lets, _rest(fission, columns, made))


def _inputs(out: Code, fission: Fission, variance: Variance) -> tuple[ir.Atom, list[ir.Atom]]:
    """The number of steps, and a list for each leaf of the inputs: none, if they are just that."""
    loop, spine = fission.loop, {block for block, _ in variance.spine}
    for cursor in variance.counters.values():
        stop, first = variance.bound(cursor), loop.args[loop.params.index(cursor.param)]
        counts = cursor.step == 1 and isinstance(first, ir.Const) and first.value == 0
        if stop and counts and fission.inputs == [cursor.param] and fission.block in spine:
            if len(variance.again) == 1:
                return out.prim("maximum", [stop, integer(0)], ty.INT), []
    total, *lists = fission.collect(out)
    return total, [out.reverse(one) for one in lists]


def _is_row(var: ir.Var, variance: Variance, made: dict[ir.Atom, ir.Let]) -> bool:
    """Whether it walks the rows of one tensor, which have one shape whatever their type says."""
    if (cursor := variance.cursor_of.get(var)) is None or cursor.paths.get(var) != ():
        return False
    source = made.get(variance.loop.args[variance.loop.params.index(cursor.param)])
    is_rows = source is not None and traits.is_op(source.expr, "unstack")
    return is_rows and source is not None and type(source.expr.args[0].type) is ty.TensorType


def _kept(layout: Layout, type_: ty.Type) -> Layout:
    if isinstance(type_, ty.TupleType):
        return layouts.of_fields([_kept(*part) for part in layouts.parts(layout, type_)])
    return STACKED if layout in (SHARED, STACKED) and isinstance(type_, ty.TensorType) else LISTED


def _most_items(
    out: Code, fission: Fission, lockstep: Lockstep, lists: Sequence[ir.Atom]
) -> ir.Atom:
    """A value of open size is taken to be as long as the longest that the items are given."""
    extents = [speculation.extent(ir.Var("", x.type)) for x in lockstep.made]
    fixed = max((n for axes, n in extents if not axes), default=1) or 1
    width = max((n for axes, n in extents if axes), default=0)
    has_rows = any(lockstep.products.values())
    most = max(_CHUNK // fixed, min(_ENOUGH_ROWS * has_rows, _MOST_ELEMENTS // fixed), 1)
    if not width:
        return integer(most)
    tables = (x for x in reads(*fission.steady, *fission.work) if x not in fission.inputs)
    lengths = [_length(out, x, skipped=1) for x in tables if type(x.type) is ty.TensorType]
    for items in lists:
        longer = lambda c, x, so_far: [c.prim("maximum", [_length(c, x), so_far], ty.INT)]  # noqa: E731
        lengths += out.each(items, [integer(1)], longer)
    longest = _folded(out, "maximum", lengths)
    room = out.prim("floor_divide", [integer(_MOST_ELEMENTS // width), longest], ty.INT)
    room = out.prim("minimum", [room, integer(min(most, _ENOUGH_ROWS))], ty.INT)
    return out.prim("maximum", [room, integer(1)], ty.INT)


def _length(out: Code, x: ir.Atom, skipped: int = 0) -> ir.Atom:
    """The product of its sizes that are open, but for those of the first axes."""
    if element_of(x.type) is not None:
        return out.prim("len", [x], ty.INT)
    sizes = out.sizes(x)[skipped:] if isinstance(x.type, ty.TensorType) else ()
    return _folded(out, "multiply", [size for size in sizes if isinstance(size, ir.Var)])


def _folded(out: Code, op: str, numbers: Sequence[ir.Atom]) -> ir.Atom:
    whole: ir.Atom = integer(1)
    for number in numbers:
        whole = out.prim(op, [whole, number], ty.INT)
    return whole


def _all_items(out: Code, x: Batch, pile: ir.Atom) -> ir.Atom:
    """The list of the items of all the chunks, which are listed last first."""
    type_ = ir.type_of(x.atom)
    if x.layout is LISTED:
        return out.each(pile, [out.nil(type_)], lambda c, a, b: [c.onto(c.reverse(a), b)])[0]

    def several(side: Code, *_: ir.Var) -> list[ir.Atom]:
        return [side.prim("concatenate", [side.reverse(pile)], type_, axis=0)]

    def some(side: Code, only: ir.Var, others: ir.Var) -> Sequence[ir.Atom]:
        return side.match(others, [type_], {NIL: lambda _: [only], CONS: several})

    (stacked,) = out.match(pile, [type_], {NIL: several, CONS: some})
    return out.prim("unstack", [stacked], list_of(x.type), axis=0, reverse=False)


def _rest(
    fission: Fission, columns: Sequence[ir.Atom], made: dict[ir.Atom, ir.Let]
) -> list[ir.Let]:
    out, plan = Code(fission.let.span), fission.only_lists()
    if plan is None or any(isinstance(x.type, ty.TupleType) for x in fission.outputs):
        fission.rest(out, columns)
        (loop,) = out.lets
        return [replace(loop, expr=walk.Renamer().expr(loop.expr))]
    for target, (position, first) in zip(fission.let.targets, plan, strict=True):
        is_empty = first in made and getattr(made[first].expr, "constructor", None) is NIL
        column = columns[position]
        out.copy(target, out.reverse(column) if is_empty else out.onto(column, first))
    return out.lets
