"""Machine code, and how it gets into this process. Once there it stays, since a worker thread may
be waiting in it."""

from __future__ import annotations

import ctypes
import mmap
import struct
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from relayish.runtime import system


class Image(NamedTuple):
    """Code that has been linked, but for its own address and those of the system's functions.

    A fixup adds the address of a symbol, or with "" of the image, to the word at an offset.
    """

    code: bytes
    fixups: tuple[tuple[int, str], ...]
    exports: tuple[tuple[str, int], ...]


class Objects(NamedTuple):
    """Object files that only LLVM can link. Each export has a name and a symbol."""

    files: tuple[bytes, ...]
    exports: tuple[tuple[str, str], ...]


MachineCode: TypeAlias = Image | Objects
_WORD = struct.Struct("<q")
_lock = threading.RLock()
_loaded: dict[MachineCode, Mapping[str, int]] = {}
_first: dict[str, int] = {}


def load(code: MachineCode) -> Mapping[str, int]:
    """The address of each export."""
    with _lock:
        if code not in _loaded:
            _loaded[code] = _mapped(code) if isinstance(code, Image) else _through_llvm(code)
            for name, address in _loaded[code].items():
                _first.setdefault(name, address)
        return _loaded[code]


def routine(name: str, arity: int, keep_gil: bool = False) -> Callable[..., int]:
    """A support routine. Every artefact has them all, so the first that was loaded serves."""
    return callable_at(_first[name], arity, keep_gil)


def callable_at(address: int, arity: int, keep_gil: bool = False) -> Callable[..., int]:
    convention = ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE
    return convention(ctypes.c_int64, *[ctypes.c_int64] * arity)(address)


def _mapped(image: Image) -> dict[str, int]:
    code, word = bytearray(image.code), ctypes.c_int64
    flags, writable = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ | mmap.PROT_WRITE
    base = system.function("mmap", word, *[word] * 6)(0, len(code), writable, flags, -1, 0)
    if base == -1:
        raise MemoryError
    addresses = {name: system.address(name) for name in {name for _, name in image.fixups} if name}
    for offset, name in image.fixups:
        _WORD.pack_into(
            code, offset, _WORD.unpack_from(code, offset)[0] + addresses.get(name, base)
        )
    ctypes.memmove(base, bytes(code), len(code))
    protect = system.function("mprotect", ctypes.c_int, word, word, word)
    if protect(base, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
        raise PermissionError
    return {name: base + offset for name, offset in image.exports}


def _through_llvm(objects: Objects) -> dict[str, int]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name, address in system.provided.items():
        llvm.add_symbol(name, address)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine: Any = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    for file in objects.files:
        engine.add_object_file(llvm.ObjectFileRef.from_data(file))
    engine.finalize_object()
    addresses = {name: engine.get_function_address(symbol) for name, symbol in objects.exports}
    engine.detach()  # so that it is never disposed of
    return addresses
