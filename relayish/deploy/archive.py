"""A static library of one object file, with the index of symbols that a linker needs."""

from __future__ import annotations

import itertools
import struct

from relayish.deploy.built import Built

_MAGIC, _HEADER_BYTES = b"!<arch>\n", 60


def _member(name: str, content: bytes | bytearray) -> list[bytes | bytearray]:
    """With no date and no owner, so that equal builds are equal files."""
    header = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n".encode()
    return [header, content, b"\n" * (len(content) % 2)]


def _gnu(model: Built) -> list[bytes | bytearray]:
    names = b"".join(symbol.encode() + b"\0" for symbol in model.symbols)
    count, names = len(model.symbols), names + bytes(len(names) % 2)
    offset = len(_MAGIC) + _HEADER_BYTES + 4 * (1 + count) + len(names)
    index = struct.pack(f">{1 + count}I", count, *[offset] * count) + names
    return [*_member("/", index), *_member("model.o/", model.object_file)]


def _bsd(model: Built) -> list[bytes | bytearray]:
    """Each member's name comes before its content, and leaves that on a multiple of 8."""
    spelt = [f"_{symbol}\0".encode() for symbol in model.symbols]
    names = b"".join(spelt)
    names += bytes(-len(names) % 8)
    offset = len(_MAGIC) + _HEADER_BYTES + 12 + 8 * (1 + len(spelt)) + len(names)
    starts = itertools.accumulate(map(len, spelt[:-1]), initial=0)
    entries = b"".join(struct.pack("<2I", start, offset) for start in starts)
    index = struct.pack("<I", len(entries)) + entries + struct.pack("<I", len(names)) + names
    code = b"model.o".ljust(12, b"\0") + model.object_file + bytes(-len(model.object_file) % 8)
    return [*_member("#1/12", b"__.SYMDEF".ljust(12, b"\0") + index), *_member("#1/12", code)]


def of(model: Built) -> bytes:
    return b"".join([_MAGIC, *(_bsd if "apple" in model.target.triple else _gnu)(model)])
