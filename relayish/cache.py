"""The folder that holds what is slow to make. A key covers all that an entry depends on, relayish's
own source included, so none goes stale.

An entry ends in a checksum and appears in one step, and it is never changed, only unlinked. So any
number of processes may read, write and trim at once. One that is damaged or gone is made again, and
a folder that cannot be written is done without.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import mmap
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from relayish import limits

_NAME = r"relayish_([a-z]+)_\w*[0-9a-f]{32}\w*(\.\w+\.part)?"
_CHECKSUM = 4
_PIECE = 1 << 20
_WORTH_MAPPING = 4 << 20
_ABANDONED = 3600  # seconds after which a draft's writer is taken to be dead
_TRIMS_TO_FILL = 64
_written_since_trim: dict[str, int] = {}


class Entry(NamedTuple):
    used: float
    size: int
    kind: str
    path: str


def folder() -> str:
    if chosen := os.environ.get("RELAYISH_CACHE"):
        return chosen
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "relayish")


@functools.cache
def _toolchain() -> bytes:
    digest = hashlib.sha256(f"{sys.version} {sys.platform} {np.__version__}".encode())
    for parent, folders, files in os.walk(os.path.dirname(__file__)):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for file in sorted(file for file in files if file.endswith(".py")):
            with open(os.path.join(parent, file), "rb", buffering=0) as source:
                digest.update(source.read())
    return digest.digest()


def name(kind: str, *description: object) -> str:
    """The entry for what these values, by their `repr`, describe."""
    digest = hashlib.sha256(_toolchain() + ascii(description).encode())
    return f"relayish_{kind}_{digest.hexdigest()[:32]}"


@contextlib.contextmanager
def _opened(entry: str) -> Iterator[BinaryIO]:
    with open(path := os.path.join(folder(), entry), "rb") as file:
        with contextlib.suppress(OSError):
            os.utime(path)
        yield file


def _checksum(entry: str, pieces: Any) -> bytes:
    total = zlib.crc32(entry.encode())
    for piece in pieces:
        total = zlib.crc32(piece, total)
    return total.to_bytes(_CHECKSUM, "little")


def has(entry: str) -> bool:
    with contextlib.suppress(OSError), _opened(entry):
        return True
    return False


def read(entry: str) -> bytes | None:
    with contextlib.suppress(OSError), _opened(entry) as file:
        content = file.read(max(os.fstat(file.fileno()).st_size - _CHECKSUM, 0))
        if file.read() == _checksum(entry, [content]):
            return content
    return None


def read_into(entry: str, buffer: memoryview) -> bool:
    """Whether the entry was whole, and just filled `buffer`."""

    def pieces(file: Any) -> Iterator[memoryview]:
        for start in range(0, len(buffer), _PIECE):
            piece = buffer[start : start + _PIECE]
            yield piece[: file.readinto(piece)]

    with contextlib.suppress(OSError), _opened(entry) as file:
        return _checksum(entry, pieces(file)) == file.read() != b""
    return False


def mapped(entry: str) -> mmap.mmap | bytes | None:
    """A checked entry that outlives its file. A large one takes no memory until it is read."""
    with contextlib.suppress(OSError), _opened(entry) as file:
        size = os.fstat(file.fileno()).st_size - _CHECKSUM
        if size < _WORTH_MAPPING:  # A mapping takes one of the process's open files.
            return read(entry)
        pieces = (file.read(min(_PIECE, size - start)) for start in range(0, size, _PIECE))
        if _checksum(entry, pieces) == file.read():
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    return None


def write(entry: str, *pieces: bytes | memoryview) -> None:
    size, limit, place = sum(map(len, pieces)), limits.CACHE.value, folder()
    if size > limit:
        return
    path = os.path.join(place, entry)
    draft = f"{path}.{os.urandom(8).hex()}.part"
    try:
        os.makedirs(place, mode=0o700, exist_ok=True)
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.writelines([*pieces, _checksum(entry, pieces)])
        os.replace(draft, path)
    except OSError:
        _remove(draft)
        return
    # Listing the folder at every write would take longer than compiling.
    written = _written_since_trim[place] = _written_since_trim.get(place, limit) + size
    if written > limit // _TRIMS_TO_FILL:
        _written_since_trim[place] = 0
        trim(limit - limit // _TRIMS_TO_FILL)


def entries() -> list[Entry]:
    """The least recently used first. Files that others keep in the folder are not among them."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as files:
        for file in files:
            if named := re.fullmatch(_NAME, file.name):
                with contextlib.suppress(OSError):
                    status = file.stat(follow_symlinks=False)
                    kind = "draft" if named[2] else named[1]
                    found.append(Entry(status.st_mtime, status.st_size, kind, file.path))
    return sorted(found)


def trim(limit: int) -> None:
    """Removes the least recently used, until the rest take at most `limit` bytes."""
    listed, now = entries(), time.time()
    total = sum(entry.size for entry in listed)
    for entry in listed:
        if now - entry.used > _ABANDONED if entry.kind == "draft" else total > limit or not limit:
            _remove(entry.path)
            total -= entry.size


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
