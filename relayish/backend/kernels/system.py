"""The few calls to the operating system, as the target spells them."""

from __future__ import annotations

from llvmlite import ir as ll

from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.vectors import WORD, Value, call
from relayish.ir import dtypes as dt

_PAGE_SIZE, _PHYSICAL_PAGES = 30, 85


def _on_windows(k: Code) -> bool:
    return "windows" in k.target.triple


def allocate(k: Code, size: Int) -> Value:
    """Gives 0 if there is not so much."""
    pointer, size = ll.IntType(8 * k.target.pointer_bytes), k.number(size)
    block = k.variable(0)
    with k.when(size <= k.target.most_bytes, True):
        made = call(k.builder, "malloc", pointer, [k.builder.trunc(size.raw, pointer)])
        block.set(k.word(k.builder.zext(made, WORD)))
    return block.get()


def free(k: Code, block: Value) -> None:
    pointer = k.builder.trunc(block.raw, ll.IntType(8 * k.target.pointer_bytes))
    call(k.builder, "free", ll.VoidType(), [pointer])


def half_of_memory(k: Code) -> Value:
    """Only Linux hands out memory that it lacks, and then ends the process."""
    most = k.number(k.target.most_bytes)
    if not k.target.triple.endswith(("linux-gnu", "linux-musl")):
        return most
    half = k.call("sysconf", _PHYSICAL_PAGES) * k.call("sysconf", _PAGE_SIZE) >> 1
    return (half > 0).select(half, most)


def give_way(k: Code) -> None:
    k.call("SwitchToThread" if _on_windows(k) else "sched_yield")


def nap(k: Code) -> None:
    k.call(*(("Sleep", 1) if _on_windows(k) else ("usleep", 50)))


def seconds(k: Code) -> Value:
    return k.call("_time64" if _on_windows(k) else "time", 0)


def start_thread(k: Code, function: Value, argument: Value, handle: Value) -> Value:
    """Whether it started. `handle` is the address of a spare word."""
    if _on_windows(k):
        return k.call("CreateThread", 0, 0, function, argument, 0, handle) != 0
    return k.call("pthread_create", handle, 0, function, argument).astype(dt.INT32) == 0
