"""A program as native code, with its constants and the workspaces that it runs in."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayish import limits
from relayish.backend import calling, host, intrinsics, jit, layout, threads
from relayish.backend.addresses import BYTES
from relayish.backend.builder import NO_MEMORY, Unit
from relayish.backend.decode import decoder
from relayish.backend.encode import encoder
from relayish.backend.kernels import heap, pool, shadow, signals
from relayish.backend.lower import lower
from relayish.boundary.describe import Misfit
from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.passes import frames

Reader = Callable[[int], Any]
_REGISTERS = 8 * heap.REGISTERS


def _aligned(size: int) -> np.ndarray:
    raw = np.zeros(size + heap.HEADER, np.uint8)
    return raw[-raw.ctypes.data % heap.HEADER :][:size]


def _words(type_: ty.Type) -> struct.Struct:
    return struct.Struct(f"{len(layout.references(type_))}q")


def reader(type_: ty.Type, word: int = 0) -> Reader:
    """Reads the part of a workspace's result that starts at `word`.

    An empty list has no item to tell its sizes, so it takes them from `type_`.
    """
    decode, receive = decoder(type_), _words(type_).unpack_from

    def read(ws: int) -> Any:
        try:
            return decode(receive(BYTES, ws - 8 + _REGISTERS + 8 * word), ws)
        except MemoryError:
            raise error("limit", NO_MEMORY) from None
        except Misfit as cause:
            raise error(cause.code, cause.message) from None

    return read


def _discard(kernel: Callable[[int], int], address: int, memory: np.ndarray) -> None:
    """`memory` holds the list of chunks, so it must live until now."""
    kernel(address)


class Workspace:
    def __init__(self, unit: Unit, constants: np.ndarray) -> None:
        memory = _aligned(unit.workspace_bytes + 8 * (heap.REGISTERS + unit.registers))
        self.words = memory[unit.workspace_bytes :].data.cast("q")
        self.address = memory.ctypes.data + unit.workspace_bytes
        shadow.lent(memory)
        self.words[heap.CONSTANTS] = constants.ctypes.data
        self.words[heap.LIMIT] = limits.MEMORY.value
        self.words[heap.POOL] = threads.pool_address()
        self.partner: Workspace | None = None
        """Where a task runs, beside this one."""
        weakref.finalize(
            self, _discard, heap.discard.from_python(), self.address, memory
        ).atexit = False


class Native:
    """Lowering happens at once, and compiling at the first call. Any thread may call it."""

    def __init__(self, program: ir.Program, threads: int = 1) -> None:
        self.main, self.unit = program.main, Unit(threads)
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
        self._types = [ir.type_of(param) for param in self.main.params]
        self.encoders = [encoder(type_) for type_ in self._types]
        self.result = self.main.result or ty.NEVER
        self._send = _words(ty.TupleType(tuple(self._types))).pack_into
        self._entry: Callable[[int, int], int] | None = None
        self.workspaces: dict[int, Workspace] = {}
        self._first_idle = shadow.lent(np.zeros(1, np.int64))
        self._idle = self._first_idle.ctypes.data

    def load(self, report: Callable[[str], None] = lambda step: None) -> None:
        if self._entry is None:
            self._constants = _aligned(self.unit.constant_bytes)
            for offset, value in self.unit.constants.values():
                self._constants[offset : offset + value.nbytes] = value.reshape(-1).view(np.uint8)
                address = self._constants.ctypes.data + offset
                shadow.allow(address, value.nbytes, shadow.READ, self._constants)
            self.unit.constants.clear()
            for number, kernel in enumerate(self.unit.kernels, 1):
                report(f"kernel {number} of {len(self.unit.kernels)}")
                kernel.load()
            report("control code")
            self._take, self._rest = (k.from_python(keep_gil=True) for k in (heap.take, pool.rest))
            entry, addresses = jit.compile_source(self.source, ["main", *self.unit.tasks.values()])
            self._address, self._tasks = addresses[0], np.array(addresses[1:], np.int64)
            shadow.lent(self._tasks, shadow.READ)
            self._rest(self._idle, self._workspace().address)
            self._entry = entry

    def run(self, words: Sequence[int], read: Reader) -> Any:
        """Call it on its arguments' words."""
        assert self._entry is not None
        ws = self._workspace()
        try:
            self._send(ws.words, _REGISTERS, *words)
            self._entry(ws.address, 0)
            return read(ws.address)
        except intrinsics.Failure:
            failure = self._failure(ws)
        finally:
            self._rest(self._idle, ws.address)
        raise failure

    def quick_call(self, examples: Sequence[Any], result: ty.Type) -> calling.Quick | None:
        """A call with no Python in it, for arguments that need no converting and have the classes
        and shapes of `examples`. It gives None for others, and while no workspace is idle."""
        if host.DEBUG:
            return None  # arguments must be copied to where they can be watched
        return calling.quick_call(
            self._types, examples, result,
            main=self._address, idle=self._idle, fail=self._fail, decoder=reader,
        )  # fmt: skip

    def _workspace(self) -> Workspace:
        if address := self._take(self._idle):
            return self.workspaces[address]
        ws = Workspace(self.unit, self._constants)
        if self.unit.tasks:
            ws.partner = Workspace(self.unit, self._constants)
            ws.words[heap.PARTNER] = ws.partner.address
            ws.words[heap.TASKS] = self._tasks.ctypes.data
        self.workspaces[ws.address] = ws
        return ws

    def _fail(self, ws: int) -> None:
        raise self._failure(self.workspaces[ws])

    def _failure(self, ws: Workspace) -> BaseException:
        if ws.words[heap.FAULT] == signals.INTERRUPTED:
            return signals.fetched(ws.words).with_traceback(None)
        site = list(self.unit.sites)[ws.words[heap.FAULT]]
        message = site.message.format(ws.words[heap.FAULT_A], ws.words[heap.FAULT_B])
        return error(site.code, message, site.span, notes=frames.chain(site.span, site.function))
