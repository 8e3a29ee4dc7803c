"""What native code takes from the process around it."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from relayish.runtime.abi import HEADER

provided: dict[str, int] = {}
"""The addresses of symbols that relayish defines in Python."""


def function(name: str, result: Any, *params: Any) -> Any:
    """One of Python's C functions, or on a POSIX system one of any library that Python links."""
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


def address(name: str) -> int:
    return provided.get(name) or ctypes.cast(function(name, None), ctypes.c_void_p).value or 0


def lasting(size: int) -> int:
    """Zeros that are never freed, since a worker may look at them while the process exits."""
    calloc = function("PyMem_RawCalloc", ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t)
    if not (start := int(calloc(1, size))):
        raise MemoryError
    return start


def aligned(size: int) -> np.ndarray:
    """So many bytes of zeros, at the start of a cache line."""
    raw = np.zeros(size + HEADER, np.uint8)
    return raw[-raw.ctypes.data % HEADER :][:size]


def return_memory() -> None:
    """glibc keeps what is freed in the middle of its heap, unless it is asked."""
    if hasattr(ctypes.pythonapi, "malloc_trim"):
        function("malloc_trim", ctypes.c_int, ctypes.c_size_t)(0)


@functools.cache
def processor() -> str:
    """Differs between processors that may need different code. Asking LLVM means loading it."""
    core = np._core if hasattr(np, "_core") else np.core
    facts = [name for name, has in core._multiarray_umath.__cpu_features__.items() if has]
    try:
        with open("/proc/cpuinfo", "rb") as file:
            first = file.read(8192).partition(b"\n\n")[0].splitlines()
    except OSError:
        import platform

        return repr([facts, platform.machine(), platform.processor()])
    fixed = (b"vendor_id", b"cpu family", b"model", b"flags", b"Features", b"CPU ", b"isa")
    return repr([facts, [line for line in first if line.startswith(fixed)]])
