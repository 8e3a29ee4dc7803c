"""Links object files into the machine code of an artefact.

For x86-64 ELF that is a flat image, which loads without LLVM: importing LLVM takes longer than all
the rest of a warm start. The large code model leaves only one kind of relocation, a whole address.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from relayish.runtime.image import Image, MachineCode, Objects

_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_RELOCATION, _WORD = struct.Struct("<QIIq"), struct.Struct("<q")
_X86_64_ELF = b"\x7fELF", b"\x3e\x00"
_CONTENT, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITABLE, _LOADED = 1, 2
_ADDRESS = 1  # R_X86_64_64
_CACHE_LINE = 64


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Unusual(Exception):
    """The file needs more of a linker than this is."""


def link(files: Sequence[bytes], exports: Mapping[str, str]) -> MachineCode:
    """`exports` gives a name to each symbol that is called from outside."""
    try:
        parts = [_laid_out(file) for file in files]
    except _Unusual:
        return Objects(tuple(files), tuple(exports.items()))
    code, defined, fixups = bytearray(), dict[str, int](), list[tuple[int, str]]()
    for part in parts:
        code += bytes(-len(code) % _CACHE_LINE)
        start = len(code)
        code += part.code
        defined.update((symbol, start + offset) for symbol, offset in part.exports)
        for offset, symbol in part.fixups:
            fixups.append((start + offset, symbol))
            if not symbol:
                _add(code, start + offset, start)
    for number, (offset, symbol) in enumerate(fixups):
        if symbol in defined:
            _add(code, offset, defined[symbol])
            fixups[number] = (offset, "")
    named = tuple((name, defined[symbol]) for name, symbol in exports.items())
    return Image(bytes(code), tuple(fixups), named)


def _add(code: bytearray, offset: int, amount: int) -> None:
    _WORD.pack_into(code, offset, _WORD.unpack_from(code, offset)[0] + amount)


@functools.lru_cache(maxsize=256)
def _laid_out(file: bytes) -> Image:
    """One object file as an image, which exports its global symbols."""
    if (file[:4], file[18:20]) != _X86_64_ELF:
        raise _Unusual
    (table,), (count,) = _WORD.unpack_from(file, 40), struct.unpack_from("<H", file, 60)
    sections = [
        _Section(*_SECTION.unpack_from(file, table + i * _SECTION.size)) for i in range(count)
    ]

    def content(section: _Section) -> bytes:
        return file[section.offset : section.offset + section.size]

    code, starts = bytearray(), dict[int, int]()
    for number, section in enumerate(sections):
        if section.flags & _WRITABLE or section.alignment > _CACHE_LINE:
            raise _Unusual
        if section.kind == _CONTENT and section.flags & _LOADED:
            code += bytes(-len(code) % max(section.alignment, 1))
            starts[number] = len(code)
            code += content(section)

    def symbols() -> Iterator[tuple[str, int | None, bool]]:
        """Each one's name, its offset if it is defined here, and whether others can see it."""
        (listing,) = (section for section in sections if section.kind == _SYMBOLS)
        names = content(sections[listing.link])
        for at, info, _, home, value, _ in _SYMBOL.iter_unpack(content(listing)):
            name = names[at : names.index(0, at)].decode()
            yield name, starts[home] + value if home in starts else None, info >> 4 != 0

    known, fixups = list(symbols()), []
    for section in sections:
        if section.kind == _RELOCATIONS and section.info in starts:
            for at, kind, symbol, addend in _RELOCATION.iter_unpack(content(section)):
                name, offset, visible = known[symbol]
                if kind != _ADDRESS or (offset is None and not visible):
                    raise _Unusual
                _WORD.pack_into(code, starts[section.info] + at, addend + (offset or 0))
                fixups.append((starts[section.info] + at, name if offset is None else ""))
    exports = tuple((name, at) for name, at, visible in known if visible and at is not None)
    return Image(bytes(code), tuple(fixups), exports)
