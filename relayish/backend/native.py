"""A program as native code, with its constants and the workspaces that it runs in."""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayish.backend import intrinsics, jit, layout
from relayish.backend.addresses import address_of
from relayish.backend.builder import NO_MEMORY, Unit
from relayish.backend.decode import decoder
from relayish.backend.encode import encoder, run_cell
from relayish.backend.kernels import heap, lists, signals
from relayish.backend.lower import lower
from relayish.boundary.describe import Misfit
from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.lists import element_of
from relayish.passes import frames

Runner = Callable[[Sequence[Any]], Any]
_REGISTERS = 8 * heap.REGISTERS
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
    def __init__(self, unit: Unit, constants: np.ndarray, spare: int) -> None:
        memory = _aligned(unit.workspace_bytes + 8 * (heap.REGISTERS + unit.registers + spare))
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
        self.encoders = [encoder(ir.type_of(param)) for param in self.main.params]
        result = self.main.result or ty.NEVER
        self._decode = decoder(result)
        self._receive = struct.Struct(f"{len(layout.references(result))}q").unpack_from
        self._types = [ir.type_of(param) for param in self.main.params]
        self._send = struct.Struct(
            f"{len(layout.references(ty.TupleType(tuple(self._types))))}q"
        ).pack_into
        items = (element_of(type_) for type_ in self._types)
        # After the registers, room for a cell for each array that may be given as a list.
        self._spare = sum(
            lists.WIDTH + 1 + item.rank for item in items if isinstance(item, ty.TensorType)
        )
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
        ws = self._workspace()
        self._send(ws.words, _REGISTERS, *words)
        return self._call(ws)

    def for_arrays(self, like: Sequence[Any], otherwise: Runner) -> Runner:
        """A quicker way to call it on arrays with the shapes and dtypes of `like`, if they need no
        converting: every word but their addresses is worked out now."""
        words: list[int] = []
        cells: list[int] = []
        addresses: list[tuple[int, int]] = []  # an argument, and a word that is its address
        pointers: list[tuple[int, int]] = []  # a word, and the place of the cell that it points to
        for number, (x, type_) in enumerate(zip(like, self._types, strict=True)):
            item = element_of(type_) or type_
            exact = (
                type(x) is np.ndarray
                and isinstance(item, ty.TensorType)
                and x.dtype == item.element
            )
            if not exact or not isinstance(item, ty.TensorType) or not item.rank or not x.size:
                return otherwise
            if item is type_:
                addresses.append((number, len(words) + 1))
                words += (0, 0, *x.shape)
            else:
                at = self.unit.registers + len(cells)
                addresses += ((number, at + lists.ITEM), (number, at + lists.ADDRESS + item.rank))
                pointers.append((len(words), _REGISTERS + 8 * at))
                words.append(0)
                cells += run_cell(x)
        words += [0] * (self.unit.registers - len(words)) + cells
        send, workspace, call = (
            struct.Struct(f"{len(words)}q").pack_into,
            self._workspace,
            self._call,
        )

        def run(arrays: Sequence[Any]) -> Any:
            filled = words.copy()
            for number, slot in addresses:
                if not (x := arrays[number]).flags.c_contiguous:
                    return otherwise(arrays)
                filled[slot] = address_of(x)
            ws = workspace()
            for slot, offset in pointers:
                filled[slot] = ws.address + offset
            send(ws.words, _REGISTERS, *filled)
            return call(ws)

        return run

    def _workspace(self) -> Workspace:
        try:
            return self.idle.pop()
        except IndexError:
            return Workspace(self.unit, self._constants, self._spare)

    def _call(self, ws: Workspace) -> Any:
        assert self._entry is not None
        try:
            self._entry(ws.address, 0)
            return self._decode(self._receive(ws.words, _REGISTERS), ws.address)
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
