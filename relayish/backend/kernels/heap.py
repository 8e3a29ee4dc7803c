"""The workspace, and the counted blocks that it recycles.

A workspace is the memory of one running call. It starts with the words named in `abi`, followed by
registers for arguments and results, and then the planned temporaries. Whatever has no planned
place is a block: cells, stack frames, and tensors that escape or whose size is not fixed. A freed
block goes on a list for its size, so a loop asks the system for nothing after its first passes.

A block's first word counts its references. Its second holds the size class, the number of
references that come next, and the constructor's tag. A tensor's data starts `HEADER` bytes in.
A word below `SMALL` is no block: it is a constructor without fields, or the owner of borrowed data.
"""

from __future__ import annotations

from relayish.backend.kernels import shadow, system
from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import routine
from relayish.backend.kernels.vectors import Value, call
from relayish.ir import dtypes as dt
from relayish.runtime.abi import (  # noqa: F401
    ALLOCATED,
    APART,
    APART_BYTES,
    BEGUN,
    BUMP,
    CHUNKS,
    CLASSES,
    CONSTANTS,
    DEBUG,
    DEPTH,
    END,
    FAULT,
    FAULT_A,
    FAULT_B,
    FREE_LISTS,
    GAP,
    HEADER,
    IMMORTAL,
    LIMIT,
    NEXT_IDLE,
    PARTNER,
    PASSES,
    REGISTERS,
    SMALL,
    TOTAL,
    WANTED,
    WAS_LARGE,
    WORK,
)

LARGEST = 1 << 46
SATURATED = 1 << 58  # where a product of sizes stops growing, with room to be made bytes
_HELD = -1  # in place of the first idle workspace, while a thread changes the list
_FIRST_CHUNK = 1 << 18
_SLOW_TO_FILL = 1 << 20
_WORTH_ADOPTING = SATURATED if DEBUG else 1 << 15
_KEPT_BYTES = 64 << 20  # that an idle workspace may hold on to


def times(k: Code, a: Value, b: Value) -> Value:
    """The product of two sizes, which stops growing far beyond any memory."""
    pair = k.builder.umul_with_overflow(a.raw, b.raw)
    product, over = k.word(k.builder.extract_value(pair, 0)), k.builder.extract_value(pair, 1)
    large = product.like(over, dt.BOOL) | (product < 0) | (product > SATURATED)
    return large.select(k.number(SATURATED), product)


@routine()
def grow(k: Code, ws: Value, size: Value) -> None:
    """Start a new chunk with room for `size` bytes. Gives 0 past the limit."""
    total, limit = k.load(ws, TOTAL), k.load(ws, LIMIT) - k.load(ws, APART_BYTES)
    needed = size + 2 * HEADER
    room = needed.maximum(
        (total >> 1).maximum(k.load(ws, WANTED)).maximum(_FIRST_CHUNK).minimum(limit - total)
    )
    with k.when(total + room > limit):
        k.give(0)
    chunk = system.allocate(k, room)
    with k.when(chunk == 0):
        k.give(0)
    k.checked = False  # a chunk's first words, and a free block's, are the allocator's alone
    k.store(chunk, 0, k.load(ws, CHUNKS))
    k.store(chunk, 1, room)
    k.store(ws, CHUNKS, chunk)
    k.store(ws, TOTAL, total + room)
    k.store(ws, WANTED, 0)
    k.store(ws, BUMP, (chunk + HEADER + 8) & -HEADER)
    k.store(ws, END, chunk + room)
    k.give(1)


@routine(grow)
def allocate(k: Code, ws: Value, size: Value, bits: Value) -> None:
    """A block of `size` bytes in all, with one reference, or -1. `bits` come from `header`."""
    with k.when((size > LARGEST) | (size < 0), False):
        k.give(-1)
    with k.when(size > _SLOW_TO_FILL, False):
        k.store(ws, PASSES, -1)  # so that the next pass looks for signals
    # Whole cache lines up to 8 of them, and then four classes for each doubling.
    k.checked = False
    last = (size + (GAP - 1)) >> 6
    zeros = call(
        k.builder, "llvm.ctlz.i64", last.raw.type, [(last | 4).raw, k.number(1, dt.BOOL).raw]
    )
    shift = 61 - k.word(zeros)
    size_class = shift * 4 + (last >> shift)
    block = k.variable(k.load(ws, FREE_LISTS + size_class))
    with k.either(block.get() != 0) as (recycled, fresh):
        with recycled:
            k.store(ws, FREE_LISTS + size_class, k.load(block.get()))
        with fresh:
            rounded = ((last >> shift) + 1) << (shift + 6)
            with k.when(k.load(ws, BUMP) + rounded > k.load(ws, END), False):
                with k.when(k.call(grow, ws, rounded) == 0):
                    k.give(-1)
            block.set(k.load(ws, BUMP))
            k.store(ws, BUMP, block.get() + rounded)
    k.store(ws, ALLOCATED, k.load(ws, ALLOCATED) + size)
    shadow.fresh(k, block.get(), size)
    k.store(block.get(), 0, 1)
    k.store(block.get(), 1, bits | size_class)
    k.give(block.get())


@routine(allocate)
def allocate_result(k: Code, ws: Value, size: Value, bits: Value) -> None:
    """As `allocate`, but a large block gets a chunk of its own, which Python can take over."""
    taken = k.load(ws, APART_BYTES) + size
    with k.when((size < _WORTH_ADOPTING) | (taken + k.load(ws, TOTAL) > k.load(ws, LIMIT))):
        k.give(k.call(allocate, ws, size, bits))
    with k.when((chunk := system.allocate(k, size + 2 * HEADER)) == 0):
        k.give(-1)
    k.store(chunk, 0, k.load(ws, APART))
    k.store(ws, APART, chunk)
    k.store(ws, APART_BYTES, taken)
    k.store(ws, ALLOCATED, k.load(ws, ALLOCATED) + size)
    k.store(block := (chunk + HEADER + 8) & -HEADER, 0, IMMORTAL)
    k.give(block)


@routine()
def detach(k: Code, ws: Value, block: Value) -> None:
    """The chunk of a block from `allocate_result`, which the caller must now free, or else 0."""
    link = k.variable(ws + 8 * APART)
    with k.forever():
        k.leave_if((chunk := k.load(link.get())) == 0)
        with k.when(((chunk + HEADER + 8) & -HEADER) == block):
            k.store(link.get(), 0, k.load(chunk))
            k.give(chunk)
        link.set(chunk)


def add_reference(k: Code, block: Value) -> None:
    with k.when(block >= SMALL):
        k.store(block, 0, k.load(block) + 1)


@routine()
def retain(k: Code, block: Value) -> None:
    add_reference(k, block)


@routine()
def release(k: Code, ws: Value, block: Value) -> None:
    """Drop a reference. Dead blocks queue through their first words, so no depth is too great."""
    dead = k.variable(0)

    def drop(target: Value) -> None:
        with k.when(target >= SMALL):
            left = k.load(target) - 1
            k.store(target, 0, (left == 0).select(dead.get(), left))
            dead.set((left == 0).select(target, dead.get()))

    drop(block)
    with k.forever():
        k.leave_if((freed := dead.get()) == 0)
        dead.set(k.load(freed))
        bits = k.load(freed, 1)
        with k.loop(bits >> 8 & 0xFFFFFF) as slot:
            drop(k.load(freed, slot + 2))
        k.store(freed, 0, k.load(ws, FREE_LISTS + (bits & 255)))
        k.store(ws, FREE_LISTS + (bits & 255), freed)
        shadow.freed(k, freed)


@routine(allocate, release)
def writable(k: Code, ws: Value, owner: Value, data: Value, size: Value) -> None:
    """Take a reference to a tensor, and give a block with its data that nothing else can see."""
    with k.when((owner >= SMALL) & (data == owner + HEADER)), k.when(k.load(owner) == 1):
        k.give(owner)
    block = k.call(allocate, ws, size + HEADER, 0)
    with k.when(block >= 0):
        k.copy(block + HEADER, data, size)
        k.call(release, ws, owner)
    k.give(block)


def _free_chunks(k: Code, ws: Value, first: int) -> None:
    k.checked = False
    with k.forever():
        k.leave_if((chunk := k.load(ws, first)) == 0)
        k.store(ws, first, k.load(chunk))
        shadow.freed(k, chunk, k.load(chunk, 1))
        system.free(k, chunk)


@routine()
def discard(k: Code, ws: Value) -> None:
    """Give every chunk back to the system."""
    _free_chunks(k, ws, CHUNKS)
    for slot in (BUMP, END, TOTAL):
        k.store(ws, slot, 0)


def _hold(k: Code, idle: Value) -> Value:
    """The first idle workspace. Others wait until one is published in its place: there may be no
    lock of Python's to keep them out."""
    first = k.variable(0)
    with k.forever():
        first.set(k.swap(idle, 0, _HELD))
        k.leave_if(first.get() != _HELD)
        system.give_way(k)
    return first.get()


@routine()
def take(k: Code, idle: Value) -> None:
    """A workspace from the list at `idle`, or 0."""
    with k.when((ws := _hold(k, idle)) == 0, False):
        k.publish(idle, 0, 0)
        k.give(0)
    k.publish(idle, 0, k.load(ws, NEXT_IDLE))
    k.give(ws)


def put_back(k: Code, idle: Value, ws: Value) -> None:
    k.store(ws, NEXT_IDLE, _hold(k, idle))
    k.publish(idle, 0, ws)


@routine(discard)
def trim(k: Code, ws: Value) -> None:
    """Free what an idle workspace should not hold on to, once its results have been read."""
    _free_chunks(k, ws, APART)
    k.store(ws, APART_BYTES, 0)
    # Where one large call follows another, as in training, asking again would take long.
    total = k.load(ws, TOTAL)
    large = 2 * (total - k.load(ws, END) + k.load(ws, BUMP)) > total.maximum(_KEPT_BYTES)
    habit = large & (k.load(ws, WAS_LARGE) != 0)
    k.store(ws, WAS_LARGE, large.to_word())
    with k.when((total > k.load(ws, LIMIT) >> 1) | (total > _KEPT_BYTES) & ~habit):
        k.call(discard, ws)


@routine(discard)
def begin(k: Code, ws: Value) -> None:
    """Forget all that the last call left, however it ended. Several chunks become one.

    A caller that has begun already, to make cells for the arguments, says so in BEGUN.
    """
    with k.when(k.load(ws, BEGUN) != 0):
        k.store(ws, BEGUN, 0)
        k.give()
    chunk, k.checked = k.load(ws, CHUNKS), False
    with k.when(chunk != 0):
        shadow.freed(k, chunk, k.load(ws, BUMP) - chunk)
        k.store(ws, BUMP, (chunk + HEADER + 8) & -HEADER)
        with k.when(k.load(chunk) != 0):
            k.store(ws, WANTED, k.load(ws, TOTAL))
            k.call(discard, ws)
    k.store(ws, DEPTH, 0)
    k.store(ws, WORK, 0)
    k.store(ws, ALLOCATED, 0)
    with k.loop(CLASSES, step=8) as size_class:
        k.store(ws, FREE_LISTS + size_class, k.number(0, lanes=8))
