"""Lets Python's signal handlers run during a long native call, so that Ctrl-C stops it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from relayish.backend.kernels import heap
from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import routine
from relayish.backend.kernels.vectors import Value

INTERRUPTED = -1  # in place of a failure's site
PASSES_BETWEEN_LOOKS = 32
ON_WORKER, CANCELLED = 1, 2
"""The roles of a task's workspace. Where the caller runs the task, it is the caller's workspace."""


@routine()
def handle_signals(k: Code, ws: Value) -> None:
    """At most once a second, since it takes the GIL. Gives 1 if a handler raised."""
    with k.when((role := k.watch(ws, heap.ROLE)) != 0), k.when(role < heap.SMALL):
        k.give((role == CANCELLED).to_word())
    ws = (role != 0).select(role, ws)
    now = k.call("time", 0)
    with k.when(now == k.load(ws, heap.CLOCK), True):
        k.give(0)
    k.store(ws, heap.CLOCK, now)
    held = k.call("PyGILState_Ensure")
    raised = k.call("PyErr_CheckSignals").astype("int32") != 0
    with k.when(raised):
        k.call("PyErr_Fetch", *(ws + 8 * (heap.EXCEPTION + part) for part in range(3)))
    k.call("PyGILState_Release", held)
    k.give(raised.to_word())


def fetched(workspace: Sequence[int]) -> BaseException:
    """What the handler raised. ctypes raises an exception that a C function leaves set."""
    restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
    try:
        restore(*workspace[heap.EXCEPTION : heap.EXCEPTION + 3])
    except BaseException as raised:
        return raised
    raise AssertionError("no exception was fetched")
