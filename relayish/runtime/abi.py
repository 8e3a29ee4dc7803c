"""The places in memory that native code and its callers agree on. `kernels/heap.py` explains the
workspace and its blocks, `kernels/lists.py` the cells of a list, and `kernels/pool.py` the pool."""

from __future__ import annotations

import os

DEBUG = os.environ.get("RELAYISH_DEBUG", "0") not in ("", "0")
"""Whether native code checks every access. It holds for the whole process."""
GAP = 64 if DEBUG else 0
"""The bytes after each tensor that nothing may touch."""

# The words of a workspace.
BUMP, END, CHUNKS, TOTAL, LIMIT, WANTED, CONSTANTS, DEPTH, FAULT, FAULT_A, FAULT_B = range(11)
PASSES, CLOCK, EXCEPTION = 11, 12, 13  # the exception takes three words
BEGUN, NEXT_IDLE, APART, APART_BYTES = range(16, 20)
POOL, WORK, PARTNER, TASKS, TASK, OFFERED, ROLE, FAILED = range(20, 28)
DRAWS = 28  # counts fresh keys, from a number that chance chose
ALLOCATED, SHOW, WAS_LARGE = 29, 30, 31  # the first counts the bytes of a call's blocks
FREE_LISTS, CLASSES = 32, 192
REGISTERS = FREE_LISTS + CLASSES
INTERRUPTED = -1  # in place of a failure's site

# Blocks.
HEADER = 64
SMALL = 1 << 16
IMMORTAL = 1 << 60


def header(references: int, tag: int = 0) -> int:
    return references << 8 | tag << 32


def padded(size: int) -> int:
    """The room that a tensor of `size` bytes takes beside others."""
    return -(-size // HEADER) * HEADER + GAP


# The words of a list's cell.
TAIL, OWNER, ITEM, SIZES = range(2, 6)
LEFT, STEP, ADDRESS, WIDTH = range(SIZES, SIZES + 4)  # each plus the rank
RUN = 1
RUN_HEADER = header(2, tag=1)

MOST_THREADS, SLOT_BYTES = 64, 128
NO_MEMORY = "there is not enough memory for this"
