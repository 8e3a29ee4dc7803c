"""Python's side of the debug mode: it marks the memory that it lends to native code, and reports a
bad access. `kernels/shadow.py` has the checks. With the mode off, all here does nothing."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from relayish.runtime import image, system
from relayish.runtime.abi import DEBUG, GAP

NOTHING, READ, WRITE = 0, 1, 3
PAGE_BITS, ADDRESS_BITS = 24, 48
TABLE, REPORT = "relayish_shadow_table", "relayish_shadow_report"
Buffer = TypeVar("Buffer")


def _report(address: int, size: int, rights: int, kernel: bytes) -> None:
    import traceback

    action = "reads" if rights == READ else "writes"
    traceback.print_stack(sys._getframe().f_back)
    print(f"relayish: {kernel.decode()} {action} {size} bytes at {address:#x}", file=sys.stderr)
    print("that are not its own. This is a fault in relayish.", file=sys.stderr, flush=True)
    os.abort()


@functools.cache
def _marker() -> Callable[..., int]:
    return image.routine("mark", 3)


def allow(address: int, size: int, rights: int = WRITE, owner: object = None) -> None:
    """For as long as `owner` lives, or for good."""
    if DEBUG:
        _marker()(address, size, rights)
        if owner is not None:
            weakref.finalize(owner, _marker(), address, size, NOTHING).atexit = False


def lent(buffer: Buffer, rights: int = WRITE) -> Buffer:
    """An array, which native code may now use."""
    if DEBUG:
        view = np.asarray(buffer)
        allow(view.ctypes.data, view.nbytes, rights, buffer)
    return buffer


def enclosed(array: np.ndarray) -> np.ndarray:
    """A copy of an argument, between two gaps, that native code may only read."""
    if not DEBUG:
        return array
    room = np.empty(array.nbytes + 2 * GAP, np.uint8)
    copy = room[GAP:-GAP].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return lent(copy, READ)


if DEBUG:
    _reporter = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, ctypes.c_char_p)(_report)
    system.provided[REPORT] = ctypes.cast(_reporter, ctypes.c_void_p).value or 0
    system.provided[TABLE] = system.lasting(8 << ADDRESS_BITS - PAGE_BITS)
