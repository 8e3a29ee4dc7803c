"""The few calls to the operating system, as the target spells them."""

from __future__ import annotations

from relayish.backend.kernels.code import Code
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt


def _on_windows(k: Code) -> bool:
    return "windows" in k.builder.module.target.triple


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
