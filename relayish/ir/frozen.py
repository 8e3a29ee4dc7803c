"""Arrays that never change, so that whoever wants a weight may share it and none need copy it.

An array is frozen if its memory is a `bytes` object or has been registered here. Only views of
registered memory are handed out, and NumPy will not make those writable.
"""

from __future__ import annotations

import hashlib
import mmap
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

Block = tuple[int, int]
"""Where a run of bytes starts in its owner's memory, and how long it is."""

WORTH_SHARING = 1 << 16  # bytes: a smaller view is copied, so that it keeps nothing large alive
_digests: dict[int, dict[Block, bytes]] = {}
"""For each registered owner of memory, by `id`, the digests that are known."""


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _register(owner: np.ndarray) -> dict[Block, bytes]:
    if id(owner) not in _digests:
        _digests[id(owner)] = {}
        weakref.finalize(owner, _digests.pop, id(owner), None).atexit = False
    return _digests[id(owner)]


def _in_memory_order(array: np.ndarray) -> np.ndarray:
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def is_frozen(array: np.ndarray) -> bool:
    owner = _owner(array)
    return id(owner) in _digests or isinstance(owner.base, bytes)


def freeze(value: Any) -> np.ndarray:
    """The value as a frozen array with no gaps: in C order, or a transpose of one that is."""
    if type(value) is np.ndarray and value.nbytes >= WORTH_SHARING and is_frozen(value):
        if value.flags.aligned and _in_memory_order(value).flags.c_contiguous:
            return value
    return adopt(np.array(value, order="C"))


def in_c_order(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else adopt(np.ascontiguousarray(array))


def adopt(array: np.ndarray) -> np.ndarray:
    """Freezes, with no copy, an array that nothing else refers to."""
    owner = _owner(array)
    array.flags.writeable = owner.flags.writeable = False
    if array.nbytes >= WORTH_SHARING:
        _register(owner)
    return array.view()


def over(memory: mmap.mmap | bytes, digests: Mapping[Block, bytes]) -> np.ndarray:
    """The bytes of read-only memory, for which these digests are known."""
    owner = np.frombuffer(memory, np.uint8)
    _register(owner).update(digests)
    return owner


def stored(array: np.ndarray) -> tuple[memoryview, bytes]:
    """A frozen array's bytes in the order in which they lie, and their digest."""
    content = _in_memory_order(array).reshape(-1).view(np.uint8).data
    known, block = dict[Block, bytes](), (0, array.nbytes)
    if array.nbytes >= WORTH_SHARING and is_frozen(array):
        known = _register(owner := _owner(array))
        block = (array.ctypes.data - owner.ctypes.data, array.nbytes)
    if block not in known:
        known[block] = hashlib.sha256(content).digest()
    return content, known[block]


def identity(array: np.ndarray) -> tuple[Any, ...]:
    """Equal, in any process, only for frozen arrays that are the same bit for bit."""
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return array.dtype.str, array.shape, *steps, stored(array)[1]


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


def release(array: np.ndarray) -> None:
    """If it lies in a mapped file, gives back the pages of that file until they are next read."""
    memory = getattr(_owner(array).base, "obj", None)
    if is_frozen(array) and isinstance(memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        memory.madvise(mmap.MADV_DONTNEED)
