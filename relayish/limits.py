"""The limits that a user may adjust, each by one variable of the environment.

docs/reliability.md lists them. A variable is read when its limit is next needed.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from relayish.diagnostics import Span, error
from relayish.immutable import immutable

if TYPE_CHECKING:
    from zipfile import ZipFile

_SUFFIXES = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


@immutable()
class Limit:
    variable: str
    default: int
    highest: int = 1 << 46

    @property
    def value(self) -> int:
        if not (given := os.environ.get(self.variable)):
            return self.default
        parts = re.fullmatch(r"([0-9]{1,30})([KMG]?)", given.strip().upper())
        if parts is None:
            message = f"{self.variable} must be a number, such as 5000 or 2G, not {given!r}"
            raise error("bad-argument", message)
        return min(int(parts[1]) * _SUFFIXES[parts[2]], self.highest)

    @property
    def advice(self) -> str:
        return f"{self.variable} sets this limit"

    def check_bytes(self, count: int, what: str, span: Span | None = None) -> None:
        if count > self.value:
            message = f"{what} needs {count:,} bytes, and the limit is {self.value:,}"
            raise error("limit", message, span, hint=self.advice)


@contextlib.contextmanager
def reporting_memory(purpose: str) -> Iterator[None]:
    """Running out of memory inside is a `ry.Error`. It also serves as a decorator."""
    try:
        yield
    except MemoryError:
        raise error("limit", f"there is not enough memory {purpose}") from None


def check_archive(archive: ZipFile, name: object) -> None:
    """Read each member by its stated size, which is all that this can vouch for."""
    packed = (member for member in archive.infolist() if member.compress_type)
    ARCHIVE.check_bytes(sum(member.file_size for member in packed), f"unpacking {name}")


def _half_of_memory() -> int:
    """Of the machine's, or of the container's if that is less."""
    try:
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    except (AttributeError, ValueError, OSError):
        sizes = [1 << 47]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            with open(f"/sys/fs/cgroup/{name}") as file:
                sizes.append(int(file.read()))
        except (OSError, ValueError):
            continue
    return min(sizes) // 2


NESTING = Limit("RELAYISH_NESTING_LIMIT", 80, highest=120)  # walks recurse on it
UNROLL = Limit("RELAYISH_UNROLL_LIMIT", 200_000)
TENSOR = Limit("RELAYISH_TENSOR_LIMIT", 2 << 30)
ARCHIVE = Limit("RELAYISH_ARCHIVE_LIMIT", 1 << 30)
MEMORY = Limit("RELAYISH_MEMORY_LIMIT", _half_of_memory())
CACHE = Limit("RELAYISH_CACHE_LIMIT", 4 << 30)
NATIVE_DEPTH = Limit("RELAYISH_DEPTH_LIMIT", 20_000_000)
INTERPRETED_DEPTH = Limit("RELAYISH_DEPTH_LIMIT", 2_000_000)
