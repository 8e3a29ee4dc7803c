"""How many threads a model may use, and the memory of the pool that they come from."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os

from relayish.diagnostics import error
from relayish.runtime import debug, system
from relayish.runtime.abi import MOST_THREADS, SLOT_BYTES

_MOST_UNASKED = 4


def cores() -> int:
    """Those that this process may run on, within its container's share of them."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as share:
        quota, period = map(int, share.read().split())
        return min(count or 1, math.ceil(quota / period))
    return count or 1


def thread_count(asked: int | None) -> int:
    if asked is None:
        given = os.environ.get("RELAYISH_THREADS") or str(_MOST_UNASKED)
        if not given.isdecimal() or not int(given):
            message = f"RELAYISH_THREADS must be a positive integer, not {given!r}"
            raise error("bad-argument", message)
        asked = int(given)
    return min(asked, cores(), MOST_THREADS)


@functools.cache
def pool_address() -> int:
    size = MOST_THREADS * SLOT_BYTES
    address = (system.lasting(size + SLOT_BYTES) + SLOT_BYTES) & -SLOT_BYTES
    debug.allow(address, size)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: ctypes.memset(address, 0, size))
    return address
