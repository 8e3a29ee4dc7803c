"""The folder of compiled code. A key covers all that the code depends on, so none goes stale.

An entry carries a checksum and is replaced in one step. One that is damaged is made again, and a
folder that cannot be written is done without.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path

import llvmlite

from relayish.backend import host


def folder() -> Path:
    if chosen := os.environ.get("RELAYISH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "relayish"


@functools.cache
def _toolchain() -> bytes:
    backend = Path(__file__).parent
    settings = sys.version, llvmlite.__version__, host.processor(), host.DEBUG
    digest = hashlib.sha256(repr(settings).encode())
    for file in [*sorted(backend.rglob("*.py")), backend.parent / "ops" / "elementwise.py"]:
        digest.update(file.read_bytes())
    return digest.digest()


def key(description: str) -> str:
    return hashlib.sha256(_toolchain() + description.encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:32], stored[32:]
    return content if hashlib.sha256(name.encode() + content).digest() == checksum else None


def write(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=folder(), suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(name.encode() + content).digest() + content)
            os.replace(draft, folder() / name)
        except OSError:
            os.unlink(draft)
