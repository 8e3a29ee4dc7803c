"""The debug mode: every load and store is checked against a map of the bytes that it may touch.

The map has a byte for each byte of memory, in pages that are made on first use. Nothing is allowed
until it is marked, and every tensor is followed by a gap that is not. New memory is filled with
NaN. A bad access is reported and ends the process. With the mode off, all here does nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from llvmlite import ir as ll

from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.kernel import routine
from relayish.backend.kernels.vectors import WORD, Value
from relayish.ir import dtypes as dt
from relayish.runtime.abi import DEBUG, GAP
from relayish.runtime.debug import ADDRESS_BITS, NOTHING, PAGE_BITS, REPORT, TABLE, WRITE

_NAN = 0xFF  # in every byte, for both float dtypes


@contextlib.contextmanager
def _pieces(k: Code, address: Value, size: Value) -> Iterator[tuple[Value, Value]]:
    """For each page that a range lies in: where its part of the map is, and how long."""
    k.checked = False
    module = k.builder.module
    table = module.globals.get(TABLE) or ll.Function(module, ll.FunctionType(WORD, []), TABLE)
    at = k.variable(address)
    with k.forever():
        k.leave_if((here := at.get()) >= address + size)
        number = here >> PAGE_BITS & (1 << ADDRESS_BITS - PAGE_BITS) - 1
        slot = k.word(k.builder.ptrtoint(table, WORD)) + 8 * number
        with k.when(k.watch(slot, 0) == 0, False):
            page = k.call("calloc", 1, (1 << PAGE_BITS) + 8)
            pointer = k.builder.inttoptr(slot.raw, WORD.as_pointer())
            k.builder.cmpxchg(pointer, WORD(0), page.raw, "seq_cst")
        inside = here & (1 << PAGE_BITS) - 1
        count = (address + size - here).minimum((1 << PAGE_BITS) - inside)
        yield k.watch(slot, 0) + inside, count
        at.set(here + count)


@routine()
def mark(k: Code, address: Value, size: Value, rights: Value) -> None:
    with _pieces(k, address, size) as (marks, count):
        k.call("memset", marks, rights, count)


@routine()
def unmark_block(k: Code, address: Value) -> None:
    """As far as its gap."""
    with _pieces(k, address, k.number(1 << ADDRESS_BITS)) as (marks, count):
        length = k.call("strnlen", marks, count)
        k.call("memset", marks, NOTHING, length)
        with k.when(length < count):
            k.give()


@routine()
def check_range(k: Code, address: Value, size: Value, rights: Value, kernel: Value) -> None:
    wanted, missing = rights * 0x0101010101010101, k.variable((size < 0).to_word())
    with _pieces(k, address, size) as (marks, count):
        with k.loop(count >> 3) as word:
            missing.set(missing.get() | wanted & ~k.load(marks, word))
        rest = (k.number(1) << (count & 7) * 8) - 1  # a page has a spare word for this read
        missing.set(missing.get() | wanted & ~k.load(marks, count >> 3) & rest)
        k.leave_if(missing.get() != 0)
    with k.when(missing.get() != 0, False):
        k.call(REPORT, address, size, rights, kernel)


@routine(check_range)
def check_lanes(
    k: Code, list_: Value, lanes: Value, size: Value, rights: Value, kernel: Value
) -> None:
    """An address of -1 is that of a lane that is masked off."""
    k.checked = False
    with k.loop(lanes) as lane, k.when((address := k.load(list_, lane)) != -1):
        k.call(check_range, address, size, rights, kernel)


def _name(k: Code) -> Value:
    """The address of the running function's name."""
    module, name = k.builder.module, k.builder.module.name.removeprefix("relayish_")
    if (text := module.globals.get("kernel.name")) is None:
        content = bytearray(
            f"the kernel {name}" if name != module.name else "control code", "ascii"
        )
        type_ = ll.ArrayType(ll.IntType(8), len(content) + 1)
        text = ll.GlobalVariable(module, type_, "kernel.name")
        text.initializer, text.linkage = type_(content + b"\0"), "private"
        text.global_constant = True
    return k.word(k.builder.ptrtoint(text, WORD))


def check_bytes(k: Code, address: Int, size: Int, rights: int) -> None:
    k.call(check_range, address, size, rights, _name(k))


def check(
    k: Code,
    rights: int,
    address: Int,
    offset: Int,
    dtype: str,
    lanes: int,
    mask: Value | None,
    stride: Int,
) -> None:
    """An access as `Code.load` describes one."""
    size = dt.of(dtype).itemsize
    first = k.number(offset) * size + address
    if not lanes or (mask is None and isinstance(stride, int) and stride == 1):
        return check_bytes(k, first, size * max(lanes, 1), rights)
    places = k.counting(lanes) * (k.number(stride) * size) + first
    k.checked = False
    list_ = k.stack(8 * lanes)
    k.store(list_, 0, places if mask is None else mask.select(places, k.number(-1, lanes=lanes)))
    k.checked = True
    k.call(check_lanes, list_, lanes, size, rights, _name(k))
    return None


def fresh(k: Code, address: Int, size: Int) -> None:
    """Memory that is now in use, holds nothing yet, and has a gap after it."""
    if DEBUG:
        k.call("memset", address, _NAN, size)
        k.call(mark, address, size, WRITE)
        k.call(mark, k.number(address) + size, GAP, NOTHING)


def freed(k: Code, address: Value, size: Value | None = None) -> None:
    """With no size, as far as the next gap."""
    if DEBUG:
        k.call(unmark_block, address) if size is None else k.call(mark, address, size, NOTHING)
