"""Hands freed activations back to the system.

glibc often cannot fit an aligned block into the hole that one of the same size has left, so a
process grows with each layer although torch frees every tensor.
"""

from __future__ import annotations

import ctypes
import platform
from typing import Any

import torch

from relayish.formats.from_torch.nesting import leaves

_BYTES_BETWEEN_TRIMS = 48 << 20


class Trimmer:
    def __init__(self) -> None:
        self._made = 0

    def count(self, result: Any) -> Any:
        """Takes the result of each call to torch, and gives it back."""
        dense = (x for x in leaves(result, torch.Tensor) if x.layout == torch.strided)
        self._made += sum(x.numel() * x.element_size() for x in dense if x._base is None)
        if self._made >= _BYTES_BETWEEN_TRIMS and platform.libc_ver()[0] == "glibc":
            self._made = 0
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
        return result
