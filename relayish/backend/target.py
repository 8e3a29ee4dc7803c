"""The processor that code is made for, as a value."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from relayish.diagnostics import error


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


@dataclass(frozen=True)
class Target:
    """In LLVM's terms. `vector_bits`, if given, replaces the width of the processor's own.

    `standalone` code runs with no Python, and `title` names the instructions that it needs.
    """

    triple: str
    cpu: str
    features: str
    vector_bits: int | None = None
    standalone: bool = False
    title: str = ""

    @property
    def pointer_bytes(self) -> int:
        """A word is 8 bytes all the same."""
        return 4 if self.triple.startswith("wasm32") else 8

    @property
    def most_bytes(self) -> int:
        return min(1 << 46, (1 << 8 * self.pointer_bytes) - (1 << 28))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @functools.cached_property
    def vectors(self) -> Vectors:
        bits = self.vector_bits or (512 if self.has("avx512f") else 256 if self.has("avx") else 128)
        many = bits == 512 or self.triple.startswith(("aarch64", "arm64"))
        return Vectors(bits // 8, 32 if many else 16)


@functools.cache
def processor() -> tuple[str, str, str]:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def host() -> Target:
    """This machine, as RELAYISH_VECTOR_BITS and RELAYISH_WITHOUT change it."""
    bits = os.environ.get("RELAYISH_VECTOR_BITS")
    if bits not in (None, "128", "256", "512"):
        raise error("bad-argument", f"RELAYISH_VECTOR_BITS must be 128, 256 or 512, not {bits!r}")
    triple, cpu, features = processor()
    for lacking in filter(None, os.environ.get("RELAYISH_WITHOUT", "").split(",")):
        features = features.replace(f"+{lacking}", f"-{lacking}")
    return Target(triple, cpu, features, int(bits) if bits else None)
