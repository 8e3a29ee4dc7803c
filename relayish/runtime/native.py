"""An artefact in this process, with the workspaces that it runs in."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayish import limits
from relayish.boundary.describe import Misfit
from relayish.diagnostics import calls, error
from relayish.ir import types as ty
from relayish.ops import effects
from relayish.ops.record import Fault
from relayish.runtime import abi, calling, cells, debug, image, system, threads
from relayish.runtime.addresses import BYTES
from relayish.runtime.artefact import Artefact, Site
from relayish.runtime.decode import decoder
from relayish.runtime.encode import encoder

Reader = Callable[[int], Any]
_REGISTERS = 8 * abi.REGISTERS


def _words(type_: ty.Type) -> struct.Struct:
    return struct.Struct(f"{len(cells.references(type_))}q")


def reader(type_: ty.Type, word: int = 0) -> Reader:
    """Reads the part of a workspace's result that starts at `word`.

    An empty list has no item to tell its sizes, so it takes them from `type_`.
    """
    decode, receive = decoder(type_), _words(type_).unpack_from

    def read(ws: int) -> Any:
        try:
            return decode(receive(BYTES, ws - 8 + _REGISTERS + 8 * word), ws)
        except MemoryError:
            raise error("limit", abi.NO_MEMORY) from None
        except Misfit as cause:
            raise error(cause.code, cause.message) from None

    return read


def _discard(kernel: Callable[[int], int], address: int, memory: np.ndarray) -> None:
    """`memory` holds the list of chunks, so it must live until now."""
    kernel(address)


def _show(sites: Sequence[Site], workspace: Callable[[], Any], number: int) -> int:
    site, ws = sites[number], workspace()
    try:
        effects.show(reader(site.shows or ty.UNIT)(ws.address), site.message, site.raises)
    except BaseException as raised:
        ws.stopped = raised
        return -1
    return 0


class Workspace:
    def __init__(self, artefact: Artefact, constants: int) -> None:
        below = artefact.workspace_bytes
        memory = debug.lent(system.aligned(below + 8 * (abi.REGISTERS + artefact.registers)))
        self.words = memory[below:].data.cast("q")
        self.address = memory.ctypes.data + below
        self.words[abi.CONSTANTS] = constants
        self.words[abi.LIMIT] = limits.MEMORY.value
        self.words[abi.DRAWS] = int.from_bytes(os.urandom(7))
        self.words[abi.POOL] = threads.pool_address()
        self.partner: Workspace | None = None
        """Where a task runs, beside this one."""
        self.stopped: BaseException | None = None
        """What showing a value raised."""
        if any(site.shows for site in artefact.sites):
            show = functools.partial(_show, artefact.sites, weakref.ref(self))
            self._show = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(show)
            self.words[abi.SHOW] = ctypes.cast(self._show, ctypes.c_void_p).value or 0
        discard = image.routine("discard", 1)
        weakref.finalize(self, _discard, discard, self.address, memory).atexit = False


class Native:
    """Any thread may call it."""

    def __init__(self, artefact: Artefact) -> None:
        self.artefact, self._exports = artefact, image.load(artefact.code)
        self.encoders = [encoder(type_) for type_ in artefact.params]
        self._send = _words(ty.TupleType(artefact.params)).pack_into
        self._main = image.callable_at(self._exports["main"], 2)
        self._take = image.routine("take", 1, keep_gil=True)
        self._rest = image.routine("rest", 2, keep_gil=True)
        tasks = [self._exports[f"task_{number}"] for number in range(artefact.tasks)]
        self._tasks = debug.lent(np.array(tasks, np.int64), debug.READ)
        self._block, self._constants = _constants(artefact)
        self.workspaces: dict[int, Workspace] = {}
        self._first_idle = debug.lent(np.zeros(1, np.int64))
        self._idle = self._first_idle.ctypes.data
        self._rest(self._idle, self._workspace().address)

    def run(self, words: Sequence[int], read: Reader) -> Any:
        """Call it on its arguments' words."""
        ws = self._workspace()
        try:
            self._send(ws.words, _REGISTERS, *words)
            if not self._main(ws.address, 0):
                return read(ws.address)
            raise self._failure(ws)
        finally:
            self._rest(self._idle, ws.address)

    def quick_call(
        self, described: Sequence[ty.Type], examples: Sequence[Any], result: ty.Type
    ) -> calling.Quick | None:
        """A call with no Python in it, for arguments that need no converting and are as
        `described`, with the classes of `examples`. For others, or while no workspace is idle, it
        gives None."""
        if abi.DEBUG or "entry" not in self._exports:
            return None  # in the debug mode, arguments are copied to where they can be watched
        return calling.quick_call(
            self.artefact.params, described, examples, result, entry=self._exports["entry"],
            main=self._exports["main"], idle=self._idle, fail=self._fail, decoder=reader,
        )  # fmt: skip

    def _workspace(self) -> Workspace:
        if address := self._take(self._idle):
            return self.workspaces[address]
        ws = Workspace(self.artefact, self._constants)
        if self.artefact.tasks:
            ws.partner = Workspace(self.artefact, self._constants)
            ws.words[abi.PARTNER] = ws.partner.address
            ws.words[abi.TASKS] = self._tasks.ctypes.data
        self.workspaces[ws.address] = ws
        return ws

    def _fail(self, ws: int) -> None:
        raise self._failure(self.workspaces[ws])

    def _failure(self, ws: Workspace) -> BaseException:
        if ws.words[abi.FAULT] == abi.INTERRUPTED:
            return _interruption(ws).with_traceback(None)
        site = self.artefact.sites[ws.words[abi.FAULT]]
        if site.shows:
            stopped = ws.stopped or (ws.partner and ws.partner.stopped)
            for one in filter(None, (ws, ws.partner)):
                one.stopped = None
            if not isinstance(stopped, Fault):
                return stopped or AssertionError("nothing stopped the call")
            message = stopped.message
        else:
            message = site.message.format(ws.words[abi.FAULT_A], ws.words[abi.FAULT_B])
        return error(site.code, message, site.span, notes=calls.chain(site.span, site.function))


def _constants(artefact: Artefact) -> tuple[np.ndarray, int]:
    """The memory of the small constants and of the weights' table, and the address between them."""
    table = np.array(
        [debug.lent(one, debug.READ).ctypes.data for one in artefact.weights], np.int64
    )
    middle = abi.padded(table.nbytes)
    block = system.aligned(middle + len(artefact.constants))
    block[middle - table.nbytes : middle].view(np.int64)[::-1] = table
    block[middle:] = np.frombuffer(artefact.constants, np.uint8)
    debug.allow(block.ctypes.data + middle - table.nbytes, table.nbytes, debug.READ, block)
    for offset, size in artefact.extents:
        debug.allow(block.ctypes.data + middle + offset, size, debug.READ, block)
    return block, block.ctypes.data + middle


def _interruption(ws: Workspace) -> BaseException:
    """What a signal's handler raised. ctypes raises an exception that a C function leaves set."""
    restore = system.function("PyErr_Restore", None, *[ctypes.c_void_p] * 3)
    try:
        restore(*ws.words[abi.EXCEPTION : abi.EXCEPTION + 3])
    except BaseException as raised:
        return raised
    raise AssertionError("no exception was fetched")
