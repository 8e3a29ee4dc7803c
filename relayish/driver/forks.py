"""Locks that `fork` waits for. A child forked in mid-compile would find them held for ever."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from typing import Any

_locks: dict[int, weakref.ref[Any]] = {}
_serial = itertools.count()
_forking = threading.local()


def new_lock() -> Any:
    lock, number = threading.RLock(), next(_serial)
    _locks[number] = weakref.ref(lock, lambda _: _locks.pop(number, None))
    return lock


def _take_all() -> None:
    """Oldest first, as a model does that makes another while it compiles."""
    _forking.held, newest = [], -1
    while waiting := sorted(item for item in _locks.copy().items() if item[0] > newest):
        newest = waiting[-1][0]
        for _, reference in waiting:
            if (lock := reference()) is not None:
                lock.acquire()
                _forking.held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
