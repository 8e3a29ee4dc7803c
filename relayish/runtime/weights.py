"""Large constants, laid out as kernels read them. Each is named by its content, so a process holds
it once, and the cache stores it once, however many versions and models use it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from relayish import cache
from relayish.ir import collector
from relayish.runtime import abi, system

_WORTH_COLLECTING = 80 << 20


class Packed(NamedTuple):
    entry: str
    size: int


_resident: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


def make(
    wanted: Sequence[Packed], write: Callable[[Packed, np.ndarray], None]
) -> tuple[np.ndarray, ...]:
    """`write` lays out, over zeros, each one that this process does not hold yet."""
    memory, missing = _places(wanted)
    for one in missing:
        write(one, memory[one])
        _resident[one.entry] = memory[one]
    for one in wanted:
        if one in missing or not cache.has(one.entry):
            cache.write(one.entry, memory[one].data)
    return tuple(memory[one] for one in wanted)


def fetch(wanted: Sequence[Packed]) -> tuple[np.ndarray, ...] | None:
    """From this process or from the cache, unless one is in neither."""
    memory, missing = _places(wanted)
    for one in missing:
        if not cache.read_into(one.entry, memory[one].data):
            return None
        _resident[one.entry] = memory[one]
    return tuple(memory[one] for one in wanted)


def tidy(size: int) -> None:
    """Gives the system back the copies that were made on the way to so many bytes of weights."""
    if size > _WORTH_COLLECTING:
        collector.collect()
    system.return_memory()


def _places(wanted: Sequence[Packed]) -> tuple[dict[Packed, np.ndarray], dict[Packed, None]]:
    """Those that are missing share one new block, which is large enough to get huge pages."""
    memory = {one: held for one in wanted if (held := _resident.get(one.entry)) is not None}
    missing = dict.fromkeys(one for one in wanted if one not in memory)
    starts = [0, *itertools.accumulate(abi.padded(one.size) for one in missing)]
    block = system.aligned(starts.pop())
    for one, start in zip(missing, starts, strict=True):
        memory[one] = block[start : start + one.size]
    return memory, missing
