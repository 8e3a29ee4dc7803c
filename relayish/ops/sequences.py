"""What Python does with lists and tuples, on values whose types only inference knows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from relayish.ir import control, graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import prim
from relayish.ir.lists import CONS, NIL, element_of
from relayish.ops.record import Context, integer, is_int, is_text, macro

NO_SUCH_ITEM = "this index is out of range for the list"
_MOST_COUNTED = 1024


def cons(item: Any, rest: Any) -> Any:
    return graph.simple(lambda args: ir.Construct(args, CONS), item, rest)


def reverse(items: Any) -> Any:
    return prim("unstack", items, axis=0, reverse=True)


def rows(x: Any) -> Any:
    return prim("unstack", x, axis=0, reverse=False)


def has_items(items: Any) -> Any:
    return control.match(items, {NIL: lambda: False, CONS: lambda *_: True})


def head_and_tail(items: Any, message: str = NO_SUCH_ITEM) -> tuple[Any, Any]:
    pair = control.match(items, {NIL: lambda: control.Failure(message), CONS: lambda *both: both})
    return pair[0], pair[1]


def onto(items: Any, rest: Any) -> Any:
    """`items`, last first, and then `rest`."""
    return control.for_each(items, lambda item, made: [cons(item, made)], rest)[0]


def fields_of(whole: Any, type_: ty.Type) -> list[Any]:
    return graph.unpacked(whole, len(ty.children(type_)))


def _is_list(c: Context, operand: int) -> bool:
    return element_of(c.type(operand)) is not None


@macro("truth")
def _truth(c: Context, x: Any) -> Any:
    c.gives(ty.bool_)
    if not c.lenient and not c.known(0):
        return x
    if isinstance(given := c.type(0), ty.TupleType):
        return bool(given.fields) if (text := ty.text_of(given)) is None else bool(text)
    return has_items(x) if _is_list(c, 0) else x


@macro("listed", what=is_text)
def _listed(c: Context, items: Any, what: str) -> Any:
    if c.known(0) and not _is_list(c, 0):
        hint = "list(x) makes a list of a tensor's rows, or of a tuple's items"
        c.fail("type-mismatch", f"{what} needs a list", c.type(0), hint=hint)
    c.is_list(0)
    return items


@macro("as_list")
def _as_list(c: Context, x: Any) -> Any:
    """Python's `list(x)`. A tuple's items may differ in type, so it stays as it is."""
    return rows(x) if isinstance(c.type(0), ty.TupleType) else prim("copy", rows(x))


@macro("no_items")
def _no_items(c: Context, sequences: Any) -> Any:
    """What a tuple or a dict starts as, if a loop over these builds it."""
    if c.lenient and not c.knows_arguments:
        c.type(ty.TypeVar())
    if not any(isinstance(c.type(one), ty.TupleType) for one in ty.children(c.type(0))):
        message = "the length of a tuple, and the keys of a dict, must be known beforehand"
        c.fail("type-mismatch", message, hint="make a list")
    return ()


@macro("count_up", 3)
def _count_up(c: Context, *bounds: Any) -> Any:
    """A `range` as a tuple, where types decide it."""
    numbers = [getattr(c.static(i), "value", None) for i in range(3)]
    if None in numbers or not numbers[2] or len(counts := range(*numbers)) > _MOST_COUNTED:  # type: ignore[arg-type]
        message = "this loop makes keys of its counter, so its range must be a small constant"
        c.fail("unsupported-python", message, hint="keep the items in a list or a tuple")
    return tuple(counts)


@macro("plus", 2)
def _plus(c: Context, a: Any, b: Any) -> Any:
    """`a + b`, of lists or of tuples."""
    if any(isinstance(c.known(i), ty.TupleType) for i in range(2)):
        return prim("join_tuples", a, b)
    c.is_list(0)
    c.is_list(1)
    return onto(reverse(a), prim("copy", b))


@macro("plus_items", 2, first=lambda first: isinstance(first, bool))
def _plus_items(c: Context, x: Any, items: Any, first: bool) -> Any:
    """`x + [a, b]`, or with `first` `[a, b] + x`. The items come as a tuple."""
    given, written = c.type(0), fields_of(items, c.type(1))
    if isinstance(given, ty.TensorType):
        return x + prim("stack", items, axis=0)
    if isinstance(given, ty.TupleType):
        return prim("join_tuples", *((items, x) if first else (x, items)))
    made = prim("copy", x if first else reverse(x))
    for item in written[:: -1 if first else 1]:
        made = cons(item, made)
    return made if first else reverse(made)


@macro("times", 2)
def _times(c: Context, a: Any, b: Any) -> Any:
    """`items * count`."""
    first = _is_list(c, 0)
    if c.candidates(c.dtype(int(first))).isdisjoint(ty.INTS) or c.tensor(int(first)).rank:
        hint = "ops.array or ops.stack turns a list into a tensor"
        c.fail("type-mismatch", "a list can be multiplied only by one integer", hint=hint)
    backwards, count = (reverse(a), b) if first else (reverse(b), a)
    return control.while_loop(
        lambda left, made: left > 0, lambda left, made: (left - 1, onto(backwards, made)), count, []
    )[1]


@macro("same_items", 2)
def _same_items(c: Context, a: Any, b: Any) -> Any:
    """`x.shape == y.shape`, or a comparison of strings."""
    c.gives(ty.bool_)
    left, right = c.type(0), c.type(1)
    if ty.text_of(left) is not None or ty.text_of(right) is not None:
        return ty.text_of(left) == ty.text_of(right)
    for side in (left, right):
        if not isinstance(side, ty.TupleType) or side.names:
            hint = "compare tensors with tensors: ops.all(x == ops.array(items))"
            c.fail("type-mismatch", "a tuple can be compared only with a tuple", side, hint=hint)
    if len(ty.children(left)) != len(ty.children(right)):
        return False
    tests = [x == y for x, y in zip(fields_of(a, left), fields_of(b, right), strict=True)]
    return functools.reduce(lambda x, y: prim("logical_and", x, y), tests) if tests else True


@macro("spread", before=is_int, after=lambda after: after is None or is_int(after))
def _spread(c: Context, x: Any, before: int, after: int | None) -> Any:
    """The tuple for `a, b = x`; or with `after`, for `a, *rest, z = x`."""
    given, count = c.type(0), before + (after or 0)
    message = f"this does not unpack into {count} names{' and the rest' * (after is not None)}"
    last = range(-(after or 0), 0)
    if _is_list(c, 0):
        return _spread_list(x, before, after, message)
    if isinstance(given, ty.TupleType):
        size = Dim.of(len(given.fields))
    elif isinstance(given, ty.TensorType) and c.tensor(0).rank:
        size = c.tensor(0).shape[0]
    else:
        c.fail("type-mismatch", message, given)
    if size.value is not None and (size.value != count if after is None else size.value < count):
        c.fail("arity", f"{message}: there are {size} items", size)
    made = [x[i] for i in range(before)]
    if after is not None:
        rest = x[before : -after or None]
        made.append(rest if isinstance(given, ty.TupleType) else rows(rest))
    made += [x[i] for i in last]
    if size.value is not None:
        return tuple(made)
    return control.checked(
        x.shape[0] == count if after is None else x.shape[0] >= count, message, tuple(made)
    )


def _spread_list(items: Any, before: int, after: int | None, message: str) -> Any:
    def some(rest: Any, count: int) -> tuple[list[Any], Any]:
        heads = []
        for _ in range(count):
            head, rest = head_and_tail(rest, message)
            heads.append(head)
        return heads, rest

    first, rest = some(items, before)
    if after is None:
        return control.checked(prim("logical_not", has_items(rest)), message, tuple(first))
    last, backwards = some(reverse(rest), after)
    return (*first, prim("copy", reverse(backwards) if after else rest), *last[::-1])


@macro("apply_spread", 2)
def _apply_spread(c: Context, function: Any, args: Any) -> Any:
    """`f(*args)`, for a function that is a value."""
    if not isinstance(c.type(0), ty.FuncType):
        c.fail("type-mismatch", "only a function can be called", c.type(0))
    count = len(ty.children(c.type(0))) - 1
    items = prim("spread", args, before=count, after=None)
    return function(*(items[i] for i in range(count)))


def first_position(key: slice, size: Any) -> Any:
    """Where a slice starts, on an axis of this size."""
    low = 0 if key.step > 0 else -1
    if key.start is None:
        return 0 if key.step > 0 else size - 1
    start = prim("astype", key.start, dtype=ty.int64)
    start = prim("where", start < 0, start + size, start)
    return prim("minimum", prim("maximum", start, low), size + low)


def slice_length(key: slice, size: Any) -> Any:
    return prim("broadcast_to", False, (size,))[key].shape[0]


def slice_of_list(items: Any, key: slice) -> Any:
    start = getattr(getattr(key.start, "atom", None), "value", None)
    if key.stop is None and key.start is None and abs(key.step) == 1:
        return prim("copy", items if key.step > 0 else reverse(items))
    if key.stop is None and key.step == 1 and start is not None and 0 <= start <= 8:
        for _ in range(start):
            items = control.match(items, {NIL: list, CONS: lambda _, rest: rest})
        return prim("copy", items)
    size = prim("len", items)
    first, count = first_position(key, size), slice_length(key, size)

    def step(item: Any, position: Any, kept: Any) -> Sequence[Any]:
        gap = position - first
        number = gap // key.step
        inside = (gap % key.step == 0) & (number >= 0) & (number < count)
        return position + 1, control.cond(inside, lambda: cons(item, kept), lambda: kept)

    kept = control.for_each(items, step, 0, [])[1]
    return reverse(kept) if key.step > 0 else kept


def with_item(items: Any, position: Any, value: Any) -> Any:
    size = prim("len", items)

    def step(item: Any, count: Any, made: Any) -> Sequence[Any]:
        here = (count == position) | (count - size == position)
        return count + 1, cons(control.cond(here, lambda: value, lambda: item), made)

    made = reverse(control.for_each(items, step, 0, [])[1])
    return control.checked((position >= -size) & (position < size), NO_SUCH_ITEM, made)


def item_of_tuple(c: Context, whole: Any, position: Any) -> Any:
    """At a position that the model computes, so the items must be of one type."""
    fields = ty.children(c.type(0))
    integer(c, 1, "an index")
    if not fields or len({_outline(c, field) for field in fields}) > 1:
        hint = "loop over the tuple itself, with `zip` or `enumerate`, or stack its items"
        message = "the index of a tuple whose items differ in type must be a constant"
        c.fail("type-mismatch", message, hint=hint)
    count = len(fields)
    at = position % count

    def among(low: int, high: int) -> Any:
        middle = (low + high) // 2
        if middle == low:
            return whole[low]
        return control.cond(at < middle, lambda: among(low, middle), lambda: among(middle, high))

    inside = (position >= -count) & (position < count)
    message = f"this index is out of range for a tuple of {count}"
    return control.checked(inside, message, among(0, count))


def _outline(c: Context, type_: ty.Type) -> Any:
    if isinstance(given := c.type(type_), ty.TensorType):
        return tuple(size.value for size in c.tensor(given).shape)
    inner = tuple(_outline(c, child) for child in ty.children(given))
    return type(given), getattr(given, "names", None), inner
