"""A whole call from Python as one C function: check the arguments, run, and build the results.

It takes a tuple of arguments, and gives None unless each is exactly what the table says.
"""

from __future__ import annotations

from dataclasses import dataclass

from relayish.backend.kernels import heap, lists, pool
from relayish.backend.kernels.code import Code, Int, Variable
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
    Array,
    Fields,
    Number,
    Part,
    Result,
    Tree,
)

_HEAD = object.__basicsize__ // 8
_CLASS, _LENGTH, _ITEMS = _HEAD - 1, _HEAD, tuple.__basicsize__ // 8
# NumPy's array, as its C interface fixes it.
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (_HEAD + slot for slot in (0, 1, 2, 5, 6))
_C_ORDERED, _OWN_AND_WRITABLE = 1, 0x501
_EQ = 2
_MOST_NODES = 1 << 21  # shared subtrees are walked again, so past this Python does it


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
        table, given = k.load(k.load(args[0], _ITEMS), _DATA), args[1]
        with k.when(k.load(given, _LENGTH) != len(self.arguments)):
            k.give(_kept(k, k.load(table, NONE)))
        with k.when((ws := k.call(heap.take, k.load(table, IDLE))) == 0):
            k.give(_kept(k, k.load(table, NONE)))
        call = _Call(k, table, ws)
        k.call(heap.begin, ws)
        words = [
            word
            for slot, part in enumerate(self.arguments, _ITEMS)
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
        for slot, result in enumerate(self.results, _ITEMS):
            k.store(made, slot, item := call.result(result))
            with k.when(item == 0, False):
                k.call("Py_DecRef", made)
                call.leave(0)
        if self.shape == "assembles":
            flat, made = made, k.call("PyObject_CallOneArg", k.load(table, ASSEMBLE), made)
            k.call("Py_DecRef", flat)
        call.leave(made)


def _kept(k: Code, thing: Value) -> Value:
    k.call("Py_IncRef", thing)
    return thing


class _Call:
    def __init__(self, k: Code, table: Value, ws: Value) -> None:
        self.k, self.table, self.ws = k, table, ws
        self.scratch = k.stack(8 * 68)
        self.outcome = k.variable(0)
        self.missed, self.end = (k.builder.append_basic_block() for _ in range(2))
        with k.builder.goto_block(self.missed):
            self.leave(_kept(k, self.word(NONE)))
        with k.builder.goto_block(self.end):
            k.call(pool.rest, self.word(IDLE), ws)
            k.give(self.outcome.get())

    def word(self, at: int) -> Value:
        return self.k.load(self.table, at)

    def leave(self, outcome: Int) -> None:
        self.outcome.set(outcome)
        self.k.builder.branch(self.end)

    def require(self, holds: Value) -> None:
        with self.k.when(~holds, False):
            self.k.builder.branch(self.missed)

    def python(self, at: int) -> Value:
        """Calls a Python function on the workspace's address."""
        k = self.k
        address = k.call("PyLong_FromLongLong", self.ws)
        result = k.variable(0)
        with k.when(address != 0):
            result.set(k.call("PyObject_CallOneArg", self.word(at), address))
            k.call("Py_DecRef", address)
        return result.get()

    def attribute(self, thing: Value, at: int) -> Value:
        """Borrowed: records and data values never change."""
        found = self.k.call("PyObject_GenericGetAttr", thing, self.word(at))
        with self.k.when(found == 0, False):
            self.k.call("PyErr_Clear")
            self.k.builder.branch(self.missed)
        self.k.call("Py_DecRef", found)
        return found

    def read(self, part: Part, thing: Value) -> list[Int]:
        k = self.k
        if isinstance(part, Array):
            return self.array(part, thing)
        if isinstance(part, Number):
            return [self.number(part, thing)]
        if isinstance(part, Tree):
            return [self.tree(part, thing)]
        self.require(k.load(thing, _CLASS) == self.word(part.at))
        return [
            word
            for field, value in zip(part.parts, self.fields(part, thing), strict=True)
            for word in self.read(field, value)
        ]

    def fields(self, part: Fields, thing: Value) -> list[Value]:
        k, count = self.k, len(part.parts)
        items = k.variable(thing + 8 * _ITEMS)
        if part.named:
            with k.when(self.word(part.at + 1) != 0):
                items.set(self.values(part, self.attribute(thing, part.at + 1)))
        with k.when(items.get() == thing + 8 * _ITEMS):
            self.require(k.load(thing, _LENGTH) == count)
        return [k.load(items.get(), number) for number in range(count)]

    def values(self, part: Fields, holder: Value) -> Value:
        """Where the values of a record's dict have been put."""
        k, count = self.k, len(part.parts)
        self.require(k.load(holder, _LENGTH) == count)
        place = k.stack(16 + 8 * count)  # for a position, a key and the values
        k.store(place, 0, 0)
        with k.loop(count) as number:
            k.call("PyDict_Next", holder, place, place + 8, place + 16 + number * 8)
            key, wanted = k.load(place, 1), k.load(self.table, number + (part.at + 2))
            self.require(k.call("PyObject_RichCompareBool", key, wanted, _EQ).astype(dt.INT32) == 1)
        return place + 16

    def array(self, part: Array, thing: Value) -> list[Int]:
        k = self.k
        self.require(k.load(thing, _CLASS) == self.word(NDARRAY))
        # After the scalar class come three letters: the kind, the type and the byte order.
        letters = k.load(k.load(thing, _DTYPE), _HEAD + 1) >> 8 & 0xFFFF
        dtype = dt.of(part.dtype).numpy
        self.require(
            (letters == ord(dtype.char) | ord(dtype.byteorder) << 8)
            & (k.load(thing + 8 * _RANK, 0, dt.INT32) == part.rank)
            & ((k.load(thing + 8 * _FLAGS, 0, dt.INT32) & _C_ORDERED) != 0)
        )
        address, shape = k.load(thing, _DATA), k.load(thing, _SHAPE)
        sizes = [self.word(part.at + axis) for axis in range(part.rank)]
        for axis, size in enumerate(sizes):
            self.require(k.load(shape, axis) == size)
        if part.rank == part.rows:
            first = k.load(address, 0, part.dtype).to_word()
        if not part.rows:
            return [0, address, *sizes] if sizes else [first]
        count, *sizes = sizes
        step = k.number(dt.of(part.dtype).itemsize)
        for size in sizes:
            step = step * size
        rest = (count - 1, step, address, 0 if sizes else step)
        cell = self.cell(abi.WIDTH + 1 + len(sizes), abi.RUN_HEADER)
        for slot, word in enumerate((abi.RUN, 0, address if sizes else first, *sizes, *rest), 2):
            k.store(cell, slot, word)
        return [cell]

    def cell(self, words: int, header: int) -> Value:
        cell = self.k.call(heap.allocate, self.ws, 8 * words, header)
        self.require(cell >= 0)
        return cell

    def number(self, part: Number, thing: Value) -> Value:
        k, class_ = self.k, self.k.load(thing, _CLASS)
        word = k.variable(0)
        with k.either(class_ == self.word(part.at)) as (python, numpy):
            with python:
                if dt.of(part.dtype).is_float:
                    word.set(k.load(thing, _HEAD, dt.FLOAT64).astype(part.dtype).to_word())
                else:
                    word.set(k.call("PyLong_AsLongLongAndOverflow", thing, self.scratch))
                    self.require(k.load(self.scratch, 0, dt.INT32) == 0)
            with numpy, k.either(class_ == self.word(part.at + 1)) as (scalar, array):
                with scalar:
                    word.set(k.load(thing + 8 * _HEAD, 0, part.dtype).to_word())
                with array:
                    self.require(class_ == self.word(part.at + 2))
                    word.set(self.array(Array(part.at, part.dtype, 0), thing)[0])
        return word.get()

    def tree(self, tree: Tree, root: Value) -> Value:
        """Cells that are still to be filled queue through their first words, with the Python
        value in their second."""
        k = self.k
        waiting, count = k.variable(0), k.variable(0)
        top = self.node(tree, root, waiting)
        with k.forever():
            k.leave_if((cell := waiting.get()) == 0)
            count.set(count.get() + 1)
            self.require(count.get() < _MOST_NODES)
            waiting.set(k.load(cell))
            thing = k.load(cell, 1)
            for case in (case for case in tree.cases if case.parts):
                with k.when(k.load(thing, _CLASS) == self.word(case.at)):
                    k.store(cell, 0, abi.IMMORTAL)
                    k.store(cell, 1, case.header)  # it is never released, so it needs no class
                    slots = iter(case.slots)
                    for at, part in enumerate(case.parts, case.at + 1):
                        value = self.attribute(thing, at)
                        words = (
                            self.read(part, value) if part else [self.node(tree, value, waiting)]
                        )
                        for word in words:
                            k.store(cell, next(slots), word)
        return top

    def node(self, tree: Tree, thing: Value, waiting: Variable) -> Value:
        k = self.k
        found = k.variable(-1)
        for case in tree.cases:
            with k.when(k.load(thing, _CLASS) == self.word(case.at)):
                found.set(cell := self.cell(case.words, 0) if case.parts else case.tag)
                if case.parts:
                    k.store(cell, 0, waiting.get())
                    k.store(cell, 1, thing)
                    waiting.set(cell)
        self.require(found.get() >= 0)
        return found.get()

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
                        k.copy(k.load(made.get(), _DATA), address, self.bytes(part, shape))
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
        dtype = _kept(self.k, self.word(part.at + 1))
        return self.k.call_address(self.word(EMPTY_ARRAY), rank, shape, dtype, 0)

    def adopted(self, part: Result, chunk: Value, address: Value, shape: Value) -> Value:
        """An array over memory from `malloc`, which is freed with it."""
        k = self.k
        made = k.variable(0)
        base = k.call("PyCapsule_New", chunk, 0, k.address_of(_free_capsule(k)))
        with k.when(base != 0):
            dtype = _kept(k, self.word(part.at + 1))
            layout = (part.rank, shape, 0, address, _OWN_AND_WRITABLE, 0)
            made.set(k.call_address(self.word(ARRAY_OVER), self.word(NDARRAY), dtype, *layout))
            with k.when(made.get() != 0):
                k.call_address(self.word(SET_BASE), made.get(), _kept(k, base))
            k.call("Py_DecRef", base)
        return made.get()

    def stacked(self, part: Result, cell: Value, count: Value) -> Value:
        k, sizes = self.k, cell + 8 * abi.SIZES
        made = k.variable(0)
        k.store(self.scratch, 0, count)
        k.copy(self.scratch + 8, sizes, 8 * part.rank)
        with k.when((rows := self.empty(part, part.rank + 1, self.scratch)) != 0):
            size, out = self.bytes(part, sizes), k.load(rows, _DATA)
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
