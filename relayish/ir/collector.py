"""Keeps Python's cycle collector from scanning a large program over and over as it grows."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_MANY = 100_000  # objects, which take the collector about 50 ms
_MOST_UNSEEN = 2_000_000
_unseen = [0]


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """If many objects are made inside, they are taken as old, without the scan that is due."""
    if not gc.isenabled():
        yield
        return
    if _unseen[0] > _MOST_UNSEEN:
        collect()
    gc.disable()
    try:
        yield
    finally:
        if (made := gc.get_count()[0]) > _MANY and not gc.get_freeze_count():
            _unseen[0] += made
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def collect() -> None:
    _unseen[0] = 0
    gc.collect()
