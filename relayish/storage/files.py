"""Opening and replacing files, with the failures that all formats share as reports."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from relayish.diagnostics import Error, error, suggest

_LFS_POINTER = b"version https://git-lfs"


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise error("bad-argument", f"a file's path is needed, not this {type(path).__name__}")
    return Path(os.path.expanduser(os.fsdecode(path)))


def unreadable(path: Path, cause: str, hint: str | None = None) -> Error:
    return error("bad-file", f"cannot read {path}: {cause}", hint=hint)


def undecodable(path: Path | str, cause: UnicodeDecodeError) -> Error:
    line = cause.object.count(b"\n", 0, cause.start) + 1
    message = f"cannot read {path}: line {line} is not {cause.encoding.upper()} text"
    return error("bad-file", message, hint="save it as UTF-8")


def read_start(path: Path, count: int = 64) -> bytes:
    """The first bytes of a file, once it is known to be a real one that holds something."""
    try:
        if path.exists() and not path.is_file():
            raise unreadable(path, "it is a folder" if path.is_dir() else "it is not a plain file")
        with path.open("rb") as file:
            start = file.read(count)
    except FileNotFoundError:
        raise unreadable(path, "there is no such file", _similar(path)) from None
    except OSError as cause:
        raise unreadable(path, _reason(cause)) from None
    if not start:
        raise unreadable(path, "it is empty")
    if start.startswith(_LFS_POINTER):
        raise unreadable(path, "it is a Git LFS pointer, not the file", "run `git lfs pull`")
    return start


def _similar(path: Path) -> str | None:
    try:
        return suggest(path.name, os.listdir(path.parent))
    except OSError:
        return None


def _reason(cause: OSError) -> str:
    return (cause.strerror or str(cause)).lower()


@contextlib.contextmanager
def within_memory(action: str, path: Path) -> Iterator[None]:
    """Reports running out of memory. The `action` is "read" or "write"."""
    try:
        yield
    except MemoryError:
        raise error("limit", f"cannot {action} {path}: there is not enough memory") from None


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` only once all of it is on the disk."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the file
    draft = target.parent / f".relayish-{os.urandom(8).hex()}.tmp"
    try:
        if target.exists() and not target.is_file():
            what = "a folder" if target.is_dir() else "not a plain file"
            raise error("bad-file", f"cannot write {path}: it is {what}")
        draft.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        draft.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
        yield draft
        with draft.open("r+b") as file:
            draft.chmod(mode)  # A library may have put a file of its own there.
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as cause:
        reason = _reason(cause) if os.path.isdir(target.parent) else "its folder does not exist"
        raise error("bad-file", f"cannot write {path}: {reason}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`drafting`, as an open file."""
    with drafting(path) as draft, draft.open("wb") as file:
        yield file
