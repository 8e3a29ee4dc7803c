"""How the values that many items have for one variable are held, and moved between those ways.

A batch always has at least one item.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from relayish.immutable import immutable
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.lists import element_of, list_of
from relayish.passes import traits
from relayish.passes.code import Code
from relayish.passes.emit import integer

_MOST_COPIED = 8192  # elements of one item: a larger tensor stays where it is as items part ways
INTS = traits.with_rows(ty.INT)


class Leaf(enum.Enum):
    SHARED = "one value for all the items"
    STACKED = "a tensor with a leading axis of items"
    LISTED = "a list with a value for each item"


@immutable()
class Spine:
    """Lists of one length, as one list whose cells hold a batch."""

    item: Layout


Layout: TypeAlias = "Leaf | Spine | tuple[Layout, ...]"
SHARED, STACKED, LISTED = Leaf


class Batch(NamedTuple):
    """`type` is that of one item's value."""

    atom: ir.Atom
    layout: Layout
    type: ty.Type


def shared(atom: ir.Atom) -> Batch:
    return Batch(atom, SHARED, ir.type_of(atom))


def of_fields(layouts: Sequence[Layout]) -> Layout:
    return SHARED if all(one is SHARED for one in layouts) else tuple(layouts)


def spine(item: Layout) -> Layout:
    return SHARED if item is SHARED else Spine(item)


def parts(layout: Layout, type_: ty.Type) -> list[tuple[Layout, ty.Type]]:
    """Of a tuple's fields."""
    types = ty.children(type_)
    return list(zip(layout if type(layout) is tuple else [layout] * len(types), types, strict=True))


def leaves(layout: Layout) -> list[Layout]:
    return [x for one in layout for x in leaves(one)] if type(layout) is tuple else [layout]


def apart(type_: ty.Type) -> Layout:
    """For values that nothing says are of one shape."""
    if isinstance(type_, ty.TupleType):
        return of_fields([apart(field) for field in type_.fields])
    if not isinstance(type_, ty.TensorType) or any(size.value is None for size in type_.shape):
        return LISTED
    return STACKED if math.prod(size.value or 0 for size in type_.shape) <= _MOST_COPIED else LISTED


def portable(layout: Layout, type_: ty.Type) -> Layout:
    """One in which choosing some of the items takes a bounded time for each."""
    if type(layout) is tuple:
        return tuple(portable(*part) for part in parts(layout, type_))
    return SHARED if layout is SHARED else apart(type_)


def join(a: Layout, b: Layout) -> Layout:
    if a == b or SHARED in (a, b):
        return b if a is SHARED else a
    if type(a) is tuple and type(b) is tuple:
        return tuple(map(join, a, b))
    return Spine(join(a.item, b.item)) if isinstance(a, Spine) and isinstance(b, Spine) else LISTED


def held_type(layout: Layout, type_: ty.Type) -> ty.Type:
    if type(layout) is tuple:
        assert isinstance(type_, ty.TupleType)
        return ty.TupleType(tuple(held_type(*part) for part in parts(layout, type_)), type_.names)
    if isinstance(layout, Spine):
        return list_of(held_type(layout.item, ty.children(type_)[0]))
    if layout is STACKED:
        assert isinstance(type_, ty.TensorType)
        return traits.with_rows(type_)
    return list_of(type_) if layout is LISTED else type_


def fields(out: Code, x: Batch) -> list[Batch]:
    pairs = zip(out.unpack(x.atom), parts(x.layout, x.type), strict=True)
    return [Batch(atom, *part) for atom, part in pairs]


def packed(out: Code, values: Sequence[Batch], names: tuple[str, ...] | None = None) -> Batch:
    type_ = ty.TupleType(tuple(x.type for x in values), names)
    whole = out.pack([x.atom for x in values], names)
    return Batch(whole, of_fields([x.layout for x in values]), type_)


def varying(out: Code, values: Sequence[Batch]) -> list[Batch]:
    """The leaves that are not shared."""
    found: list[Batch] = []
    for x in values:
        if type(x.layout) is tuple:
            found += varying(out, fields(out, x))
        elif x.layout is not SHARED:
            found.append(x)
    return found


def rebuilt(out: Code, x: Batch, new: Iterator[Batch]) -> Batch:
    """`x` with others for the leaves that `varying` gives."""
    if type(x.layout) is not tuple:
        return x if x.layout is SHARED else next(new)
    inner = [rebuilt(out, field, new) for field in fields(out, x)]
    return packed(out, inner, getattr(x.type, "names", None))


def leafwise(out: Code, values: Sequence[Batch], change: Callable[..., ir.Atom]) -> Batch:
    """`change` takes a leaf of each of these values, which have one layout."""
    columns = zip(*(varying(out, [x]) for x in values), strict=True)
    new = [leaf[0]._replace(atom=change(*leaf)) for leaf in columns]
    return rebuilt(out, values[0], iter(new))


def converted(out: Code, x: Batch, layout: Layout, count: ir.Atom) -> Batch:
    if x.layout == layout:
        return x
    if type(layout) is tuple:
        pairs = zip(fields(out, x), layout, strict=True)
        inner = [converted(out, field, wanted, count) for field, wanted in pairs]
        return packed(out, inner, getattr(x.type, "names", None))
    type_ = held_type(layout, x.type)
    if isinstance(layout, Spine):
        atom = _with_items(out, x, layout, count)
    elif layout is STACKED and x.layout is LISTED:
        atom = out.prim("stack", [x.atom], type_, axis=0)
    elif layout is STACKED:
        atom = out.prim("broadcast_to", [x.atom, out.pack([count, *out.sizes(x.atom)])], type_)
    elif x.layout is STACKED:
        atom = out.prim("unstack", [x.atom], type_, axis=0, reverse=False)
    elif x.layout is SHARED:
        (atom,) = out.repeat(count, [out.nil(type_)], lambda c, _, made: [c.cons(x.atom, made)])
    else:
        atom = _as_lists(out, x, count)
    return Batch(atom, layout, x.type)


def item_of(items: Batch, head: ir.Atom) -> Batch:
    """What a cell of a shared list or of a spine holds."""
    return Batch(head, getattr(items.layout, "item", SHARED), ty.children(items.type)[0])


def _with_items(out: Code, x: Batch, layout: Spine, count: ir.Atom) -> ir.Atom:
    def step(inner: Code, head: ir.Var, made: ir.Var) -> list[ir.Atom]:
        return [inner.cons(converted(inner, item_of(x, head), layout.item, count).atom, made)]

    return out.reverse(out.each(x.atom, [out.nil(held_type(layout, x.type))], step)[0])


def _as_lists(out: Code, x: Batch, count: ir.Atom) -> ir.Atom:
    def step(inner: Code, head: ir.Var, made: ir.Var) -> list[ir.Atom]:
        given = [item_of(x, head), Batch(made, LISTED, x.type)]
        return [one_by_one(inner, count, given, lambda c, *cell: [c.cons(*cell)])[0].atom]

    empty = converted(out, shared(out.nil(x.type)), LISTED, count)
    return out.each(out.reverse(x.atom), [empty.atom], step)[0]


def one_by_one(
    out: Code, count: ir.Atom, inputs: Sequence[Batch], build: Callable[..., Sequence[ir.Atom]]
) -> list[Batch]:
    """A loop over the items. `build` writes its step, given one item's values for the `inputs`."""
    given = [converted(out, x, LISTED, count) for x in varying(out, inputs)]
    step, rests = Code(out.span), [ir.Var("", x.atom.type, out.span) for x in given]
    cells = [step.popped(rest) for rest in rests]
    heads = (shared(head) for head, _ in cells)
    results = build(step, *[rebuilt(step, x, heads).atom for x in inputs])
    made = step.leaves(*results)
    lists = [ir.Var("", list_of(ir.type_of(leaf)), out.span) for leaf in made]
    following = [*(tail for _, tail in cells), *map(step.cons, made, lists)]
    first = [*(x.atom for x in given), *(out.nil(ir.type_of(one)) for one in lists)]
    done = out.counted(count, first, [*rests, *lists], step, following)[len(rests) :]
    columns = (out.reverse(one) for one in done)
    return [from_lists(out, ir.type_of(result), columns, count) for result in results]


def from_lists(out: Code, type_: ty.Type, columns: Iterator[ir.Atom], count: ir.Atom) -> Batch:
    if isinstance(type_, ty.TupleType):
        inner = [from_lists(out, field, columns, count) for field in type_.fields]
        return packed(out, inner, type_.names)
    return converted(out, Batch(next(columns), LISTED, type_), apart(type_), count)


def positions(out: Code, count: ir.Atom) -> Batch:
    return Batch(out.prim("arange", [integer(0), count, integer(1)], INTS), STACKED, ty.INT)


def where(out: Code, tags: ir.Atom, tag: ir.Atom, count: ir.Atom) -> ir.Var:
    """The positions at which a vector has this value."""

    def step(inner: Code, at: ir.Var, found: ir.Var) -> list[ir.Atom]:
        own = inner.prim("getitem", [tags, at], ir.type_of(tag), index=("i",))
        test = inner.prim("equal", [own, tag], ty.BOOL)
        return [
            inner.choose(test, list_of(ty.INT), lambda c: [c.cons(at, found)], lambda c: [found])
        ]

    (found,) = out.repeat(count, [out.nil(list_of(ty.INT))], step)
    return out.prim("stack", [out.reverse(found)], INTS, axis=0)


def picked(out: Code, x: Batch, chosen: ir.Atom) -> ir.Atom:
    """Of a leaf that is stacked or listed, the items at these positions, which rise."""
    type_ = ir.type_of(x.atom)
    if x.layout is STACKED:
        return out.prim("take", [x.atom, chosen], type_, axis=0)

    def step(inner: Code, j: ir.Var, at: ir.Var, rest: ir.Var, made: ir.Var) -> list[ir.Atom]:
        wanted = inner.prim("getitem", [chosen, j], ty.INT, index=("i",))
        gap = inner.prim("subtract", [wanted, at], ty.INT)
        head, tail = inner.popped(inner.repeat(gap, [rest], lambda c, _, xs: c.popped(xs)[1:])[0])
        return [inner.plus(wanted, 1), tail, inner.cons(head, made)]

    first = [integer(0), x.atom, out.nil(type_)]
    return out.reverse(out.repeat(out.sizes(chosen)[0], first, step)[2])


def joined(out: Code, *values: Batch) -> ir.Atom:
    """Of leaves that are stacked or listed, all their items in turn."""
    type_ = ir.type_of(values[0].atom)
    if values[0].layout is STACKED:
        return out.prim("concatenate", [out.pack([x.atom for x in values])], type_, axis=0)
    whole = values[-1].atom
    for x in values[-2::-1]:
        whole = out.onto(out.reverse(x.atom), whole)
    return whole


def first_and_rest(out: Code, x: Batch, count: ir.Atom) -> tuple[ir.Atom, ir.Atom]:
    """Of a leaf that is stacked or listed, so many items, and the others."""
    type_ = ir.type_of(x.atom)
    if x.layout is STACKED:
        first = out.prim("getitem", [x.atom, count], type_, index=((False, True, 1),))
        return first, out.prim("getitem", [x.atom, count], type_, index=((True, False, 1),))
    backwards, rest = out.taken(x.atom, count)
    return out.reverse(backwards), rest


def merged(out: Code, a: Batch, b: Batch) -> Batch:
    """Two tuples whose first fields are the items' positions, as one in which those rise."""
    own, other = (fields(out, x)[0].atom for x in (a, b))
    both = out.prim("concatenate", [out.pack([own, other])], INTS, axis=0)
    order = out.prim("argsort", [both], INTS, axis=0, descending=False)
    (boundary,), (total,) = out.sizes(own), out.sizes(order)

    def step(inner: Code, j: ir.Var, *lists: ir.Var) -> Sequence[ir.Atom]:
        def side(which: int) -> Callable[[Code], list[ir.Atom]]:
            def take(c: Code) -> list[ir.Atom]:
                (head, tail), state = c.popped(lists[which]), list[ir.Atom](lists)
                state[which], state[2] = tail, c.cons(head, lists[2])
                return state

            return take

        source = inner.prim("getitem", [order, j], ty.INT, index=("i",))
        test = inner.prim("less", [source, boundary], ty.BOOL)
        return inner.branch(test, [ir.type_of(one) for one in lists], side(0), side(1))

    def leaf(x: Batch, y: Batch) -> ir.Atom:
        type_ = ir.type_of(x.atom)
        if element_of(type_) is None:
            return out.prim("take", [joined(out, x, y), order], type_, axis=0)
        return out.reverse(out.repeat(total, [x.atom, y.atom, out.nil(type_)], step)[2])

    return leafwise(out, [a, b], leaf)
