"""What a native call takes from outside: `print`, fresh keys, and Python's signal handlers."""

from __future__ import annotations

from relayish.backend.kernels import system
from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import routine
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt
from relayish.runtime import abi

PASSES_BETWEEN_LOOKS = 32
ON_WORKER, CANCELLED = 1, 2
"""The roles of a task's workspace. Where the caller runs the task, it is the caller's workspace."""


@routine()
def handle_signals(k: Code, ws: Value) -> None:
    """At most once a second, since it takes the GIL. Gives 1 if a handler raised."""
    with k.when((role := k.watch(ws, abi.ROLE)) != 0), k.when(role < abi.SMALL):
        k.give((role == CANCELLED).to_word())
    ws = (role != 0).select(role, ws)
    now = system.seconds(k)
    with k.when(now == k.load(ws, abi.CLOCK), True):
        k.give(0)
    k.store(ws, abi.CLOCK, now)
    held = k.call("PyGILState_Ensure")
    raised = k.call("PyErr_CheckSignals").astype(dt.INT32) != 0
    with k.when(raised):
        k.call("PyErr_Fetch", *(ws + 8 * (abi.EXCEPTION + part) for part in range(3)))
    k.call("PyGILState_Release", held)
    k.give(raised.to_word())


@routine()
def show(k: Code, ws: Value, site: Value) -> None:
    """Has Python show the values in the registers. Gives -1 if the call must stop."""
    k.give(k.call_address(k.load(ws, abi.SHOW), site))


@routine()
def fresh_key(k: Code, ws: Value) -> None:
    """A built model's count starts at 0, and only its address tells it from another's."""
    k.store(ws, abi.DRAWS, count := k.load(ws, abi.DRAWS) + 1)
    k.give(count + (ws << 24))
