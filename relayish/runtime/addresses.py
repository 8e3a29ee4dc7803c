"""Reads and writes native memory from Python."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

# The whole address space as one buffer: reading a word there costs far less than a ctypes call.
BYTES: Any = (ctypes.c_char * (1 << 56)).from_address(8)
WORDS = memoryview(BYTES).cast("B").cast("q")


def word_at(address: int, slot: int = 0) -> int:
    return WORDS[(address >> 3) + slot - 1]


def _data_field(x: np.ndarray) -> int:
    """NumPy's C interface puts the address of the data right after the object's header."""
    return WORDS[(id(x) + object.__basicsize__ >> 3) - 1]


_probe = np.empty(1)
address_of = _data_field if _data_field(_probe) == _probe.ctypes.data else lambda x: x.ctypes.data
