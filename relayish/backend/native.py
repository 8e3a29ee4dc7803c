"""A program as native code, with its constants and the workspaces that it runs in."""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayish.backend import intrinsics, jit, layout, marshal
from relayish.backend.builder import NO_MEMORY, Unit
from relayish.backend.kernels import heap, signals
from relayish.backend.lower import lower
from relayish.boundary.describe import Misfit
from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.passes import frames

_KEPT_BYTES = 64 << 20  # that an idle workspace may hold on to


def memory_limit() -> int:
    """The bytes that one call may allocate: RELAYISH_MEMORY_LIMIT, or half of the machine's."""
    if given := os.environ.get("RELAYISH_MEMORY_LIMIT"):
        if not given.isdigit():
            raise error(
                "bad-argument", f"RELAYISH_MEMORY_LIMIT must be a number of bytes, not {given!r}"
            )
        return min(int(given), heap.LARGEST)
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError, OSError):
        return heap.LARGEST


def _aligned(size: int) -> np.ndarray:
    raw = np.zeros(size + heap.HEADER, np.uint8)
    return raw[-raw.ctypes.data % heap.HEADER :][:size]


class Workspace:
    def __init__(self, unit: Unit, constants: np.ndarray) -> None:
        memory = _aligned(unit.workspace_bytes + 8 * (heap.REGISTERS + unit.registers))
        self.words = memory[unit.workspace_bytes :].data.cast("q")
        self.address = memory.ctypes.data + unit.workspace_bytes
        self.words[heap.CONSTANTS], self.words[heap.LIMIT] = constants.ctypes.data, memory_limit()
        discard, address = heap.discard.from_python(), self.address
        self.discard = lambda memory=memory: discard(address)
        weakref.finalize(self, self.discard).atexit = False


class Native:
    """Lowering happens at once, and compiling at the first call. Any thread may call it."""

    def __init__(self, program: ir.Program) -> None:
        self.main, self.unit = program.main, Unit()
        functions = lower(program, self.unit)
        kernels = [
            f'{name} = kernel("{k.symbol}", {k.arity})' for k, name in self.unit.kernels.items()
        ]
        helpers = [f"{name} = {definition}" for name, definition in self.unit.helpers.items()]
        opening = [
            "# Made by relayish. `native` is numba.njit on int64 words, through relayish's cache.",
            f"from {intrinsics.__name__} import *",
            "",
        ]
        self.source = "\n".join([*opening, *kernels, *helpers, *functions]) + "\n"
        self.encoders = [marshal.encoder(ir.type_of(param)) for param in self.main.params]
        self._result = self.main.result or ty.NEVER
        self._results = heap.REGISTERS + len(layout.references(self._result))
        count = sum(len(layout.references(ir.type_of(param))) for param in self.main.params)
        self._send = struct.Struct(f"{count}q").pack_into
        self._entry: Callable[[int, int], int] | None = None
        self.idle: list[Workspace] = []

    def load(self) -> None:
        if self._entry is None:
            self._constants = _aligned(self.unit.constant_bytes)
            for offset, value in self.unit.constants.values():
                self._constants[offset : offset + value.nbytes] = value.reshape(-1).view(np.uint8)
            self.unit.constants.clear()
            for kernel in self.unit.kernels:
                kernel.load()
            self._entry = jit.compile_source(self.source)

    def run(self, words: Sequence[int]) -> Any:
        """Call it on its arguments' words."""
        assert self._entry is not None
        try:
            ws = self.idle.pop()
        except IndexError:
            ws = Workspace(self.unit, self._constants)
        try:
            self._send(ws.words, 8 * heap.REGISTERS, *words)
            self._entry(ws.address, 0)
            return marshal.decode(
                iter(ws.words[heap.REGISTERS : self._results]), self._result, ws.address
            )
        except intrinsics.Failure:
            failure = self._failure(ws)
        except MemoryError:
            raise error("limit", NO_MEMORY) from None
        except Misfit as cause:
            raise error(cause.code, cause.message) from None
        finally:
            if ws.words[heap.TOTAL] > _KEPT_BYTES:
                ws.discard()
            self.idle.append(ws)
        raise failure

    def _failure(self, ws: Workspace) -> BaseException:
        if ws.words[heap.FAULT] == signals.INTERRUPTED:
            return signals.fetched(ws.words).with_traceback(None)
        site = list(self.unit.sites)[ws.words[heap.FAULT]]
        message = site.message.format(ws.words[heap.FAULT_A], ws.words[heap.FAULT_B])
        return error(site.code, message, site.span, notes=frames.chain(site.span, site.function))
