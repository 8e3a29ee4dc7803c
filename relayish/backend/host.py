"""The processor that code is made for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from relayish.diagnostics import error

DEBUG = os.environ.get("RELAYISH_DEBUG", "0") not in ("", "0")
"""Whether native code checks every access. It holds for the whole process."""


@dataclass(frozen=True)
class Vectors:
    """The vector unit that a kernel is laid out for. Any layout runs on any processor."""

    bytes: int
    registers: int

    def lanes(self, itemsize: int) -> int:
        return self.bytes // itemsize

    @property
    def tile(self) -> tuple[int, int]:
        """Rows, and vectors a row, of the accumulators that fit beside their operands."""
        return (6, 4) if self.registers >= 32 else (6, 2)


@functools.cache
def processor() -> tuple[str, str, str]:
    """The target triple, the CPU's name and its features."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def has(feature: str) -> bool:
    return f"+{feature}" in processor()[2].split(",")


def vectors() -> Vectors:
    """The host's, or as RELAYISH_VECTOR_BITS says."""
    triple = processor()[0]
    native = "512" if has("avx512f") else "256" if has("avx") else "128"
    bits = os.environ.get("RELAYISH_VECTOR_BITS", native)
    if bits not in ("128", "256", "512"):
        raise error("bad-argument", f"RELAYISH_VECTOR_BITS must be 128, 256 or 512, not {bits!r}")
    many = bits == "512" or triple.startswith(("aarch64", "arm64"))
    return Vectors(int(bits) // 8, 32 if many else 16)
