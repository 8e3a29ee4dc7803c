"""Lists in native code.

A `Cons` cell has its tail in word `TAIL`. For a scalar or a tensor, the item's owner, its value or
address, and its sizes follow. A *run* is such a cell that stands for all the remaining rows of an
array: its tail is the marker `RUN`, and after the sizes it holds how many rows are left, the step
between them, the address of this one, and for scalars their width. So an array enters as a list in
constant time and memory. `rank` is the items' rank, or -1 if they are no tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from relayish.backend.kernels import heap
from relayish.backend.kernels.code import Code
from relayish.backend.kernels.heap import allocate, release
from relayish.backend.kernels.kernel import routine
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt
from relayish.runtime.abi import (
    ADDRESS,
    ITEM,
    LEFT,
    OWNER,
    RUN,
    RUN_HEADER,
    SIZES,
    STEP,
    TAIL,
    WIDTH,
)


def _item_at(k: Code, address: Value, width: Value) -> Value:
    """A tensor's address, where `width` is 0, or else the scalar there as a word."""
    item = k.variable(address)
    for size, dtype in ((1, dt.BOOL), (4, dt.INT32), (8, dt.INT64)):
        with k.when(width == size):
            item.set(k.load(address, 0, dtype).to_word())
    return item.get()


@routine(allocate, release)
def start_run(
    k: Code,
    ws: Value,
    owner: Value,
    address: Value,
    count: Value,
    step: Value,
    rank: Value,
    width: Value,
) -> None:
    """The list of `count` rows, whose sizes are in the first registers. It takes over `owner`."""
    with k.when(count == 0):
        k.call(release, ws, owner)
        k.give(0)
    cell = k.call(allocate, ws, (rank + WIDTH + 1) * 8, RUN_HEADER)
    with k.when(cell >= 0):
        for slot, word in ((TAIL, RUN), (OWNER, owner), (ITEM, _item_at(k, address, width))):
            k.store(cell, slot, word)
        with k.loop(rank) as axis:
            k.store(cell, axis + SIZES, k.load(ws, axis + heap.REGISTERS))
        for slot, word in ((LEFT, count - 1), (STEP, step), (ADDRESS, address), (WIDTH, width)):
            k.store(cell, rank + slot, word)
    k.give(cell)


def _next_row(k: Code, cell: Value, left: Value, rank: Value) -> None:
    address = k.load(cell, rank + ADDRESS) + k.load(cell, rank + STEP)
    k.store(cell, rank + LEFT, left - 1)
    k.store(cell, rank + ADDRESS, address)
    k.store(cell, ITEM, _item_at(k, address, k.load(cell, rank + WIDTH)))


@routine(allocate)
def tail(k: Code, ws: Value, cell: Value, rank: Value) -> None:
    """A new reference to the rest of the list, or -1."""
    rest = k.load(cell, TAIL)
    with k.when(rest != RUN):
        heap.add_reference(k, rest)
        k.give(rest)
    left = k.load(cell, rank + LEFT)
    with k.when(left == 0):
        k.give(0)
    following = k.call(allocate, ws, (rank + WIDTH + 1) * 8, RUN_HEADER)
    with k.when(following >= 0):
        with k.loop(rank + WIDTH + 1, TAIL) as slot:
            k.store(following, slot, k.load(cell, slot))
        heap.add_reference(k, k.load(cell, OWNER))
        _next_row(k, following, left, rank)
    k.give(following)


@routine(tail)
def advance(k: Code, ws: Value, cell: Value, rank: Value) -> None:
    """`tail`, for a cell that its holder will not read again. If none other can, a run moves on."""
    with k.when((k.load(cell, TAIL) == RUN) & (k.load(cell) == 1)):
        with k.when((left := k.load(cell, rank + LEFT)) > 0):
            _next_row(k, cell, left, rank)
            k.store(cell, 0, k.number(2))
            k.give(cell)
    k.give(k.call(tail, ws, cell, rank))


@contextlib.contextmanager
def items(k: Code, first: Value, slot: Value | int, rank: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over the word at `slot` of each item, with the address of the sizes after it."""
    cell, row = k.variable(first), k.variable(0)
    with k.forever():
        k.leave_if((here := cell.get()) == 0)
        item, rest, position = k.variable(k.load(here, slot)), k.load(here, TAIL), row.get()
        cell.set(rest)
        with k.when(rest == RUN):
            address = k.load(here, rank + ADDRESS) + position * k.load(here, rank + STEP)
            item.set(_item_at(k, address, k.load(here, rank + WIDTH)))
            cell.set((position < k.load(here, rank + LEFT)).select(here, 0))
            row.set(position + 1)
        yield item.get(), here + (k.number(slot) + 1) * 8


def _differs(k: Code, sizes: Value, others: Value, rank: Value, skip: Value | int = -1) -> Value:
    found = k.variable(k.number(0, dt.BOOL))
    with k.loop(rank) as axis:
        found.set(found.get() | (axis != skip) & (k.load(sizes, axis) != k.load(others, axis)))
    return found.get()


def _product(k: Code, sizes: Value, start: Value | int, stop: Value) -> Value:
    total = k.variable(1)
    with k.loop(stop, start) as axis:
        total.set(total.get() * k.load(sizes, axis))
    return total.get()


@routine()
def length(k: Code, first: Value, rank: Value) -> None:
    cell, count = k.variable(first), k.variable(0)
    with k.forever():
        k.leave_if((here := cell.get()) == 0)
        cell.set(k.load(here, TAIL))
        count.set(count.get() + 1)
        with k.when(cell.get() == RUN):
            k.give(count.get() + k.load(here, rank + LEFT))
    k.give(count.get())


@routine()
def first_word(k: Code, cell: Value, slot: Value, default: Value) -> None:
    with k.when(cell == 0):
        k.give(default)
    k.give(k.load(cell, slot))


@routine()
def alike(k: Code, cell: Value, slot: Value, rank: Value, most: Value) -> None:
    """How many items, up to `most`, have the shape of the first, before one does not."""
    with k.when(cell != 0), k.when(k.load(cell, TAIL) == RUN):
        k.give((k.load(cell, rank + LEFT) + 1).minimum(most))
    count = k.variable(0)
    with items(k, cell, slot, rank) as (_, sizes):
        k.leave_if((count.get() == most) | _differs(k, sizes, cell + (slot + 1) * 8, rank))
        count.set(count.get() + 1)
    k.give(count.get())


@routine()
def stackable(k: Code, cell: Value, rank: Value) -> None:
    """The number of items, or -1 if they differ in shape."""
    count = k.variable(0)
    with items(k, cell, ITEM, rank) as (_, sizes):
        with k.when(_differs(k, sizes, cell + SIZES * 8, rank)):
            k.give(-1)
        count.set(count.get() + 1)
    k.give(count.get())


@routine()
def stack(
    k: Code, cell: Value, slot: Value, rank: Value, count: Value, size: Value, out: Value
) -> None:
    """Copy `count` items of `size` bytes each, one after another."""
    with k.when(cell != 0), k.when(k.load(cell, TAIL) == RUN):
        with k.when(k.load(cell, rank + STEP) == size):
            k.copy(out, k.load(cell, rank + ADDRESS), count * size)
            k.give()
    done = k.variable(0)
    with items(k, cell, slot, rank) as (item, _):
        k.leave_if(done.get() == count)
        target = out + done.get() * size
        with k.when(rank > 0):
            k.copy(target, item, size)
        for width, dtype in ((1, dt.BOOL), (4, dt.INT32), (8, dt.INT64)):
            with k.when((rank == 0) & (size == width)):
                k.store(target, 0, item.astype(dtype))
        done.set(done.get() + 1)


@routine()
def joined_size(k: Code, cell: Value, rank: Value, axis: Value) -> None:
    """The sum of the items' sizes on `axis`, or -1 if they differ on another."""
    total = k.variable(0)
    with items(k, cell, ITEM, rank) as (_, sizes):
        with k.when(_differs(k, sizes, cell + SIZES * 8, rank, axis)):
            k.give(-1)
        total.set(total.get() + k.load(sizes, axis))
    k.give(total.get())


@routine()
def join(
    k: Code, cell: Value, rank: Value, axis: Value, itemsize: Value, total: Value, out: Value
) -> None:
    done = k.variable(0)
    with items(k, cell, ITEM, rank) as (item, sizes):
        inner, size = _product(k, sizes, axis + 1, rank) * itemsize, k.load(sizes, axis)
        with k.loop(_product(k, sizes, 0, axis)) as row:
            k.copy(
                out + (row * total + done.get()) * inner, item + row * size * inner, size * inner
            )
        done.set(done.get() + size)


@routine(tail, release)
def drop(k: Code, ws: Value, first: Value, rank: Value, count: Value) -> None:
    """A new reference to the list after `count` items: 0 if it is no longer than that, or -1."""
    cell = k.variable(first)
    heap.add_reference(k, first)
    with k.loop(count):
        k.leave_if((here := cell.get()) <= 0)
        cell.set(k.call(tail, ws, here, rank))
        k.call(release, ws, here)
    k.give(cell.get())


@routine(allocate, tail, release)
def reverse(k: Code, ws: Value, first: Value, rank: Value, words: Value) -> None:
    """Take a list whose cells have so many `words`, and give it reversed, or -1.

    A cell that nothing else can see is turned round in place.
    """
    cell, done = k.variable(first), k.variable(0)
    with k.forever():
        k.leave_if((here := cell.get()) == 0)
        turned = k.variable(here)
        cell.set(k.load(here, TAIL))
        with k.when((k.load(here) != 1) | (cell.get() == RUN)):
            bits = k.load(here, 1) & ~255
            turned.set(copy := k.call(allocate, ws, words * 8, bits))
            cell.set(k.call(tail, ws, here, rank))
            with k.when((copy < 0) | (cell.get() < 0)):
                k.give(-1)
            with k.loop(words, OWNER) as slot:
                k.store(copy, slot, k.load(here, slot))
            with k.loop((bits >> 8 & 0xFFFFFF) + TAIL, OWNER) as slot:
                heap.add_reference(k, k.load(here, slot))
            k.call(release, ws, here)
        k.store(turned.get(), TAIL, done.get())
        done.set(turned.get())
    k.give(done.get())
