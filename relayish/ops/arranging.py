"""NumPy's ways to repeat, order and pick out elements, in terms of the primitive operators."""

from __future__ import annotations

from typing import Any

from relayish.ir import control
from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ir.lists import element_of
from relayish.ops import reduction, sequences
from relayish.ops.create import arange, concatenate, ones_like, stack, typed, zeros, zeros_like
from relayish.ops.elementwise import astype, astype_like, equal, maximum, minimum, where
from relayish.ops.indexing import take, take_along_axis
from relayish.ops.record import (
    Context,
    as_tuple,
    axis_of,
    derived,
    integer,
    is_axes,
    is_axis,
    is_flag,
    is_int,
    macro,
    public,
)
from relayish.ops.view import broadcast_to, expand_dims, moveaxis, ravel, reshape, transpose


def _sizes(c: Context, x: Any) -> list[Any]:
    return [x.shape[axis] for axis in range(c.tensor(0).rank)]


def _needs_rank(c: Context, name: str, least: int) -> int:
    c.gives(c.dtype(0))
    if (x := c.tensor(0)).rank < least:
        c.fail("rank-mismatch", f"`{name}` needs a rank of {least} or more, not {x.rank}", x.extent)
    return x.rank


def _above(m: Any) -> Any:
    """How far each element is above the diagonal."""
    return arange(m.shape[-1]) - arange(m.shape[-2])[:, None]


@derived()
def tril(c: Context, m: Any, k: Any = 0) -> Any:
    """The last two axes, with zeros above the diagonal `k`."""
    _needs_rank(c, "tril", 2)
    return where(_above(m) <= k, m, astype_like(0, m))


@derived()
def triu(c: Context, m: Any, k: Any = 0) -> Any:
    """The last two axes, with zeros below the diagonal `k`."""
    _needs_rank(c, "triu", 2)
    return where(_above(m) >= k, m, astype_like(0, m))


def diagonal(x: Any, k: int = 0) -> Any:
    """Of the last two axes."""
    x = x[..., max(-k, 0) :, max(k, 0) :] if k else x
    rows, columns = x.shape[-2], x.shape[-1]
    flat = reshape(x, prim("join_tuples", x.shape[:-2], (rows * columns,)))
    return take(flat, arange(minimum(rows, columns)) * (columns + 1), -1)


@derived(k=is_int)
def diag(c: Context, v: Any, k: int = 0) -> Any:
    """A matrix's diagonal `k`, or the matrix that has a vector there."""
    if (rank := _needs_rank(c, "diag", 1)) > 2:
        c.fail("rank-mismatch", "`diag` takes a vector or a matrix", c.tensor(0).extent)
    if rank == 2:
        return diagonal(v, k)
    v = concatenate([v, astype_like(zeros(abs(k)), v)]) if k else v
    positions = arange(v.shape[0])
    on_it = positions - positions[:, None] == k
    return where(on_it, v[:, None] if k > 0 else v, astype_like(0, v))


@derived(offset=is_int, axis1=is_int, axis2=is_int)
def trace(c: Context, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """The sum along a diagonal."""
    last = [axis_of(c, c.tensor(0), axis) for axis in (axis1, axis2)]
    order = [*(axis for axis in range(c.tensor(0).rank) if axis not in last), *last]
    return reduction.sum(diagonal(transpose(a, order), offset), -1)


@derived(axis=is_axis, descending=is_flag)
def sort(c: Context, a: Any, axis: int | None = -1, *, descending: bool = False) -> Any:
    """The elements in order along an axis. NaN is the largest."""
    if axis is None:
        a, axis = ravel(a), 0
    return take_along_axis(a, reduction.argsort(a, axis, descending=descending), axis)


@derived(axis=is_axis)
def cumprod(c: Context, a: Any, axis: int | None = None) -> Any:
    """Running products along an axis, or along the flattened tensor."""
    if not (kinds := c.candidates(dtype := c.dtype(0))) <= ty.FLOATS:
        c.candidates(dtype, wait=bool(kinds & ty.FLOATS))
        a = astype(a, ty.int64)
    a = ravel(a) if axis is None else moveaxis(a, axis, 0)

    def step(row: Any, product: Any, made: Any) -> Any:
        return (product := product * row), sequences.cons(product, made)

    first = ones_like(reduction.sum(a[:0], 0))
    made = control.for_each(sequences.rows(a), step, first, [])[1]
    products = reshape(stack(sequences.reverse(made)), a.shape)
    return products if axis is None else moveaxis(products, 0, axis)


@derived(axis=is_axes)
def roll(c: Context, a: Any, shift: Any, axis: Any = None) -> Any:
    """Move the elements along some axes, or along the flattened tensor, and round to the start."""
    given = c.type(1)
    shifts = sequences.fields_of(shift, given) if isinstance(given, ty.TupleType) else [shift]
    for part in ty.children(given) or [given]:
        integer(c, part, "a shift")
    axes = axis if isinstance(axis, tuple) else (axis or 0,) * len(shifts)
    if len(shifts) not in (1, len(axes)):
        c.fail("arity", f"`roll` has {len(shifts)} shifts for {len(axes)} axes")
    x = ravel(a) if axis is None else a
    for by, along in zip(shifts * len(axes), axes, strict=False):
        size = x.shape[along]
        x = take(x, (arange(size) - by) % maximum(size, 1), along)
    return reshape(x, a.shape) if axis is None else x


@derived(axis=is_axis)
def repeat(c: Context, a: Any, repeats: Any, axis: int | None = None) -> Any:
    """Each item along an axis so many times: one count for all, or a vector of counts."""
    if axis is None:
        return repeat(ravel(a), repeats, 0)
    c.gives(c.dtype(0))
    sizes, axis = _sizes(c, a), axis_of(c, c.tensor(0), axis)
    if isinstance(c.type(1), ty.TupleType):
        return repeat(a, stack(repeats), axis)
    if c.tensor(1, ty.INTS).rank:
        counts = broadcast_to(repeats, (sizes[axis],))
        places = searchsorted(reduction.cumsum(counts), arange(counts.sum()), "right")
        return control.checked((counts >= 0).all(), "a count is negative", take(a, places, axis))
    before, after = sizes[:axis], sizes[axis + 1 :]
    spread = broadcast_to(expand_dims(a, axis + 1), [*before, sizes[axis], repeats, *after])
    return reshape(spread, [*before, sizes[axis] * repeats, *after])


@derived()
def tile(c: Context, A: Any, reps: Any) -> Any:
    """The whole tensor so many times along each of its last axes."""
    c.gives(c.dtype(0))
    given, sizes = c.type(1), _sizes(c, A)
    counts = sequences.fields_of(reps, given) if isinstance(given, ty.TupleType) else [reps]
    rank = max(len(sizes), len(counts))
    pairs = list(zip(*([1] * (rank - len(x)) + x for x in (counts, sizes)), strict=True))
    apart = reshape(A, [part for _, size in pairs for part in (1, size)])
    spread = broadcast_to(apart, [part for pair in pairs for part in pair])
    return reshape(spread, [count * size for count, size in pairs])


@derived(side=lambda side: side in ("left", "right"))
def searchsorted(c: Context, a: Any, v: Any, side: str = "left") -> Any:
    """Where each of `v` would go in the sorted vector `a`: before its equals, or after them."""
    c.gives(ty.int64)
    if c.tensor(0).rank != 1:
        c.fail("rank-mismatch", "`searchsorted` looks in a vector", c.tensor(0).extent)
    if isinstance(c.type(1), ty.TupleType):
        return searchsorted(a, stack(v), side)
    start = zeros_like(v, ty.int64)

    def is_before(positions: Any) -> Any:
        x = take(a, positions, 0)
        return (x <= v) | (v != v) if side == "right" else (x < v) | ((v != v) & (x == x))

    def halve(low: Any, width: Any) -> Any:
        middle = low + width // 2
        return where(is_before(middle), middle, low), width - width // 2

    def search() -> Any:
        low = control.while_loop(lambda _, width: width > 1, halve, start, a.shape[0])[0]
        return low + is_before(low)

    return control.cond(a.shape[0] > 0, search, lambda: start)


@macro("linspace", 3, endpoint=is_flag)
def _linspace(c: Context, start: Any, stop: Any, num: Any, endpoint: bool) -> Any:
    low, high = (astype(bound, ty.float64) for bound in (start, stop))
    rank = max(c.tensor(0).rank, c.tensor(1).rank)
    count = reshape(astype(arange(num), ty.float64), (num, *[1] * rank))
    steps = maximum(num - 1, 1) if endpoint else maximum(num, 1)
    made = where(count == steps, high, low + count * ((high - low) / steps))
    bounds = (x for i, x in enumerate((start, stop)) if c.candidates(c.dtype(i)) <= ty.FLOATS)
    return astype_like(made, next(bounds, 0.0))


@public
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None) -> Any:
    """`num` evenly spaced floats from `start` to `stop`."""
    bounds = (typed(b, ty.float64) if isinstance(b, float) and dtype else b for b in (start, stop))
    made = prim("linspace", *bounds, num, endpoint=endpoint)
    return made if dtype is None else astype(made, dtype)


@public
def one_hot(x: Any, num_classes: Any, dtype: Any = float, axis: int = -1) -> Any:
    """A new axis that is 1 at each integer of `x`. One outside the classes gives all zeros."""
    hot = astype(equal(expand_dims(prim("whole_numbers", x), -1), arange(num_classes)), dtype)
    return hot if axis == -1 else moveaxis(hot, -1, axis)


@macro("whole_numbers")
def _whole_numbers(c: Context, x: Any) -> Any:
    c.dtype(0, allowed=ty.INTS)
    return astype(x, ty.int64)


@macro("side_by_side", across=is_flag)
def _side_by_side(c: Context, items: Any, across: bool) -> Any:
    given = c.type(0)
    if (element := element_of(given)) is not None:
        rank = c.tensor(element).rank
        if rank >= 2 - across:
            return concatenate(items, int(across and rank > 1))
        return stack(items) if across or rank else stack(items)[:, None]
    if not isinstance(given, ty.TupleType) or not given.fields:
        return concatenate(items)
    ranks = [c.tensor(field).rank for field in given.fields]
    pairs = zip(sequences.fields_of(items, given), ranks, strict=True)
    parts = [x[(None,) * missing] if (missing := 2 - across - rank) > 0 else x for x, rank in pairs]
    return concatenate(parts, int(across and ranks[0] > 1))


@public
def hstack(tup: Any) -> Any:
    """Join along the second axis, or vectors end to end."""
    return prim("side_by_side", as_tuple(tup), across=True)


@public
def vstack(tup: Any) -> Any:
    """Join along the first axis, with a vector as one row."""
    return prim("side_by_side", as_tuple(tup), across=False)
