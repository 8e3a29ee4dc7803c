"""A whole call from Python as one C function: check the arguments, run, and build the results.

It takes a tuple of arguments, and gives None unless each is exactly what the table says.
"""

from __future__ import annotations

from dataclasses import dataclass

from relayish.backend.kernels import heap, lists, pool
from relayish.backend.kernels.arguments import DATA, ITEMS, LENGTH, Arguments, kept
from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt
from relayish.runtime import abi
from relayish.runtime.parts import (
    ARRAY_OVER,
    ASSEMBLE,
    EMPTY_ARRAY,
    FAIL,
    IDLE,
    MAIN,
    NDARRAY,
    NONE,
    SET_BASE,
    Part,
    Result,
)

_OWN_AND_WRITABLE = 0x501


@dataclass(frozen=True)
class Entry(Kernel):
    """`shape` says what becomes of the tuple of results: its "only" item is given, or the
    "tuple" itself, or what a Python function "assembles" from it."""

    arguments: tuple[Part, ...]
    results: tuple[Result, ...]
    shape: str
    arity = 2

    def needs(self) -> tuple[Kernel, ...]:
        return (
            heap.take,
            heap.begin,
            heap.allocate,
            heap.detach,
            pool.rest,
            lists.stackable,
            lists.stack,
        )

    def emit(self, k: Code, *args: Value) -> None:
        table, given = k.load(k.load(args[0], ITEMS), DATA), args[1]
        with k.when(k.load(given, LENGTH) != len(self.arguments)):
            k.give(kept(k, k.load(table, NONE)))
        with k.when((ws := k.call(heap.take, k.load(table, IDLE))) == 0):
            k.give(kept(k, k.load(table, NONE)))
        call = _Call(k, table, ws)
        k.call(heap.begin, ws)
        words = [
            word
            for slot, part in enumerate(self.arguments, ITEMS)
            for word in call.read(part, k.load(given, slot))
        ]
        for slot, word in enumerate(words, abi.REGISTERS):
            k.store(ws, slot, word)
        k.store(ws, abi.BEGUN, 1)
        state = k.call("PyEval_SaveThread")
        status = k.call_address(k.load(table, MAIN), ws, 0)
        k.call("PyEval_RestoreThread", state)
        with k.when(status != 0, False):
            call.leave(call.python(FAIL))
        if self.shape == "only":
            call.leave(call.result(self.results[0]))
            return
        made = k.call("PyTuple_New", len(self.results))
        with k.when(made == 0, False):
            call.leave(0)
        for slot, result in enumerate(self.results, ITEMS):
            k.store(made, slot, item := call.result(result))
            with k.when(item == 0, False):
                k.call("Py_DecRef", made)
                call.leave(0)
        if self.shape == "assembles":
            flat, made = made, k.call("PyObject_CallOneArg", k.load(table, ASSEMBLE), made)
            k.call("Py_DecRef", flat)
        call.leave(made)


class _Call(Arguments):
    def python(self, at: int) -> Value:
        """Calls a Python function on the workspace's address."""
        k = self.k
        address = k.call("PyLong_FromLongLong", self.ws)
        result = k.variable(0)
        with k.when(address != 0):
            result.set(k.call("PyObject_CallOneArg", self.word(at), address))
            k.call("Py_DecRef", address)
        return result.get()

    def result(self, part: Result) -> Value:
        """A new reference, or 0 with an exception set."""
        if part.dtype is None:
            return self.python(part.at)
        k, first = self.k, self.ws + 8 * (abi.REGISTERS + part.word)
        made = k.variable(0)
        if not part.rows:
            owner, address, shape = k.load(first), k.load(first, 1), first + 16
            with k.either((chunk := k.call(heap.detach, self.ws, owner)) != 0) as (whole, copied):
                with whole:
                    made.set(self.adopted(part, chunk, address, shape))
                with copied:
                    made.set(self.empty(part, part.rank, shape))
                    with k.when(made.get() != 0):
                        k.copy(k.load(made.get(), DATA), address, self.bytes(part, shape))
            return made.get()
        cell = k.load(first)
        count = k.call(lists.stackable, cell, part.rank)
        plain = k.variable(count > 0)
        with k.when(plain.get()):
            size = self.bytes(part, cell + 8 * abi.SIZES)
            plain.set(size <= k.load(self.ws, abi.LIMIT) / count)
        with k.either(plain.get()) as (stacked, otherwise):
            with stacked:
                made.set(self.stacked(part, cell, count))
            with otherwise:
                made.set(self.python(part.at))
        return made.get()

    def bytes(self, part: Result, shape: Value) -> Value:
        size = self.k.number(dt.of(part.dtype or "").itemsize)
        for axis in range(part.rank):
            size = size * self.k.load(shape, axis)
        return size

    def empty(self, part: Result, rank: int, shape: Value) -> Value:
        dtype = kept(self.k, self.word(part.at + 1))
        return self.k.call_address(self.word(EMPTY_ARRAY), rank, shape, dtype, 0)

    def adopted(self, part: Result, chunk: Value, address: Value, shape: Value) -> Value:
        """An array over memory from `malloc`, which is freed with it."""
        k = self.k
        made = k.variable(0)
        base = k.call("PyCapsule_New", chunk, 0, k.address_of(_free_capsule(k)))
        with k.when(base != 0):
            dtype = kept(k, self.word(part.at + 1))
            layout = (part.rank, shape, 0, address, _OWN_AND_WRITABLE, 0)
            made.set(k.call_address(self.word(ARRAY_OVER), self.word(NDARRAY), dtype, *layout))
            with k.when(made.get() != 0):
                k.call_address(self.word(SET_BASE), made.get(), kept(k, base))
            k.call("Py_DecRef", base)
        return made.get()

    def stacked(self, part: Result, cell: Value, count: Value) -> Value:
        k, sizes = self.k, cell + 8 * abi.SIZES
        made = k.variable(0)
        k.store(self.scratch, 0, count)
        k.copy(self.scratch + 8, sizes, 8 * part.rank)
        with k.when((rows := self.empty(part, part.rank + 1, self.scratch)) != 0):
            size, out = self.bytes(part, sizes), k.load(rows, DATA)
            k.call(lists.stack, cell, abi.ITEM, part.rank, count, size, out)
            made.set(view := k.call("PyType_GenericAlloc", self.word(part.at + 2), 0))
            with k.when(view != 0):
                status = k.call("PyObject_GenericSetAttr", view, self.word(part.at + 3), rows)
                with k.when(status.astype(dt.INT32) != 0):
                    k.call("Py_DecRef", view)
                    made.set(0)
            k.call("Py_DecRef", rows)
        return made.get()


def _free_capsule(outer: Code) -> str:
    if (name := "free_capsule") not in outer.builder.module.globals:
        k, (capsule,) = outer.function(name, 1)
        k.call("free", k.call("PyCapsule_GetPointer", capsule, 0))
        k.give()
    return name
