"""Keeps what `ry.load` made of a file, so that the next start needs no importer.

An entry is the weights, each as it lies in memory, then the pickled program, then a header and the
header's length. The module reads its weights from that entry, which takes no memory until they are
used, and it reads its program only if something must be compiled.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import mmap
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relayish import cache
from relayish.diagnostics import Source
from relayish.driver.recall import settings
from relayish.formats import reading
from relayish.ir import collector, frozen
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.linker import Parameters
from relayish.ir.module import Module, Stored, of_stored, program_in
from relayish.runtime import weights

_ALIGNMENT = 64
_LENGTH = 8


class _Header(NamedTuple):
    files: Mapping[str, tuple[str, bytes]]
    """For each file that was read: where its links lead, and its digest."""
    notices: Sequence[str]
    parameters: Parameters
    digest: bytes | None
    program: frozen.Block
    digests: Mapping[frozen.Block, bytes]


def load(path: Path, read: Callable[[Path], Module], *options: str) -> Module:
    """What `read` gives, now or at an earlier time when the files held the same."""
    if not os.path.isfile(path):
        return read(path)
    entry = cache.name("module", str(path), os.path.realpath(path), settings(), *options)
    if (found := _opened(entry)) and _is_current(found[1]):
        for message in found[1].notices:
            reading.notice(message)
        return _module(*found)
    with reading.recorded() as record, collector.paused():
        reading.depends_on(path)
        module = read(path)
    with contextlib.suppress(OSError):
        files = {name: (os.path.realpath(name), _digest(name)) for name in record.files}
        if record.is_unchanged():
            digest = _write(entry, module, files, record.notices)
            # Another process may have replaced the entry since.
            if (found := _opened(entry)) and found[1].files == files and found[1].digest == digest:
                module = _module(*found)
    weights.tidy(sum(stamp[1] for stamp in record.files.values() if stamp))
    return module


def _digest(name: str) -> bytes:
    with open(name, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_current(header: _Header) -> bool:
    with contextlib.suppress(OSError):
        return all(
            os.path.isfile(name) and os.path.realpath(name) == target and _digest(name) == digest
            for name, (target, digest) in header.files.items()
        )
    return False


def _write(
    entry: str, module: Module, files: Mapping[str, tuple[str, bytes]], notices: Sequence[str]
) -> bytes | None:
    pieces: list[bytes | memoryview] = []
    blocks: dict[bytes, frozen.Block] = {}
    end, has_classes = 0, False

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            nonlocal end, has_classes
            has_classes |= type(thing) is ty.DataDef and not thing.builtin
            if type(thing) is not np.ndarray or thing.nbytes < frozen.WORTH_SHARING:
                return None
            content, digest = frozen.stored(array := frozen.freeze(thing))
            if digest not in blocks:
                blocks[digest] = (end, len(content))
                pieces.extend((content, bytes(-len(content) % _ALIGNMENT)))
                end += len(content) + len(pieces[-1])
            return array.shape, array.dtype, blocks[digest][0], array.strides

    with collector.paused():
        Pickler(program := io.BytesIO()).dump(program_in(module))
    if has_classes:
        return None  # Each load of such a file makes classes of its own.
    digest = hashlib.sha256(b"".join([program.getvalue(), *blocks])).digest()
    parameters = module.parameters
    if source := parameters.span.source:
        heading = Source(source.name, source.lines[: parameters.span.end_line])
        parameters = replace(parameters, span=replace(parameters.span, source=heading))
    digests = {block: known for known, block in blocks.items()}
    header = pickle.dumps(
        _Header(files, notices, parameters, digest, (end, program.tell()), digests)
    )
    cache.write(entry, *pieces, program.getbuffer(), header, len(header).to_bytes(_LENGTH))
    return digest


def _opened(entry: str) -> tuple[mmap.mmap | bytes, _Header] | None:
    if (memory := cache.mapped(entry)) is None:
        return None
    return memory, pickle.loads(memory[-_LENGTH - int.from_bytes(memory[-_LENGTH:]) : -_LENGTH])


def _module(memory: mmap.mmap | bytes, header: _Header) -> Module:
    @functools.cache
    def program() -> ir.Program:
        whole, (start, length) = frozen.over(memory, header.digests), header.program

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: Any) -> np.ndarray:
                shape, dtype, offset, strides = place
                return np.ndarray(shape, dtype, whole, offset, strides)

        with collector.paused():
            made: ir.Program = Unpickler(io.BytesIO(memory[start : start + length])).load()
        return made

    return of_stored(Stored(header.parameters, header.digest, program))
