"""Reads Python's values in native code, for the `Entry` kernel. Any surprise ends the call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from relayish.backend.kernels import heap, pool
from relayish.backend.kernels.code import Code, Int, Variable
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt
from relayish.runtime import abi
from relayish.runtime.parts import (
    CONS,
    DICT,
    HEAD,
    IDLE,
    LIST,
    NDARRAY,
    NIL,
    NONE,
    TAIL,
    Array,
    Fields,
    Items,
    Layout,
    Node,
    Number,
    Part,
    Tree,
)

_HEAD = object.__basicsize__ // 8
_CLASS, LENGTH, ITEMS = _HEAD - 1, _HEAD, tuple.__basicsize__ // 8
# NumPy's array, as its C interface fixes it.
DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (_HEAD + slot for slot in (0, 1, 2, 5, 6))
_C_ORDERED, _EQ = 1, 2
_MOST_NODES = 1 << 21  # shared subtrees are walked again, so past this Python does it


def kept(k: Code, thing: Value) -> Value:
    k.call("Py_IncRef", thing)
    return thing


class Arguments:
    def __init__(self, k: Code, table: Value, ws: Value) -> None:
        self.k, self.table, self.ws = k, table, ws
        self.scratch = k.stack(8 * 68)
        self.outcome, self.copies, self.count = (k.variable(0) for _ in range(3))
        self.walking: tuple[Tree, list[Variable]] = Tree(()), []
        self.missed, self.end = (k.builder.append_basic_block() for _ in range(2))
        with k.builder.goto_block(self.missed):
            self.leave(kept(k, self.word(NONE)))
        with k.builder.goto_block(self.end):
            k.call(pool.rest, self.word(IDLE), ws)
            k.call("Py_DecRef", self.copies.get())
            k.give(self.outcome.get())

    def word(self, at: int) -> Value:
        return self.k.load(self.table, at)

    def leave(self, outcome: Int) -> None:
        self.outcome.set(outcome)
        self.k.builder.branch(self.end)

    def require(self, holds: Value) -> None:
        with self.k.when(~holds, False):
            self.k.builder.branch(self.missed)

    def succeeded(self, holds: Value) -> None:
        with self.k.when(~holds, False):
            self.k.call("PyErr_Clear")
            self.k.builder.branch(self.missed)

    def attribute(self, thing: Value, at: int) -> Value:
        """Borrowed: records and data values never change."""
        found = self.k.call("PyObject_GenericGetAttr", thing, self.word(at))
        self.succeeded(found != 0)
        self.k.call("Py_DecRef", found)
        return found

    def copied(self, how: str, thing: Value) -> Value:
        """Of a list or a dict, which another thread could change, and so free an array."""
        k = self.k
        with k.when(self.copies.get() == 0):
            self.copies.set(k.call("PyList_New", 0))
        self.succeeded(self.copies.get() != 0)
        self.succeeded((copy := k.call(how, thing)) != 0)
        status = k.call("PyList_Append", self.copies.get(), copy)
        k.call("Py_DecRef", copy)
        self.succeeded(status.astype(dt.INT32) == 0)
        return copy

    def read(self, part: Part, thing: Value) -> list[Int]:
        k = self.k
        if isinstance(part, Array):
            return self.array(part, thing)
        if isinstance(part, Number):
            return [self.number(part, thing)]
        if isinstance(part, Tree):
            return [self.tree(part, thing)]
        if isinstance(part, Node):
            return [self.node(part.kind, thing)]
        if isinstance(part, Items):
            return [self.items(part, thing)]
        self.require(k.load(thing, _CLASS) == self.word(part.at))
        return [
            word
            for field, value in zip(part.parts, self.fields(part, thing), strict=True)
            for word in self.read(field, value)
        ]

    def fields(self, part: Fields, thing: Value) -> list[Value]:
        k, count = self.k, len(part.parts)
        holder, items = k.variable(thing), k.variable(0)
        with k.when(self.word(part.at) == self.word(LIST)):
            holder.set(self.copied("PyList_AsTuple", thing))
        if part.named:
            with k.when(self.word(part.at + 1) != 0):
                with k.either(self.word(part.at) == self.word(DICT)) as (plain, record):
                    with plain:
                        holder.set(self.copied("PyDict_Copy", thing))
                    with record:
                        holder.set(self.attribute(thing, part.at + 1))
                items.set(self.values(part, holder.get()))
        self.require(k.load(holder.get(), LENGTH) == count)
        first = (items.get() == 0).select(holder.get() + 8 * ITEMS, items.get())
        return [k.load(first, number) for number in range(count)]

    def items(self, part: Items, thing: Value) -> Value:
        k, first = self.k, self.k.stack(8)
        k.store(first, 0, 0)
        with k.either(k.load(thing, _CLASS) == self.word(part.at)) as (rows, others):
            with rows:
                if part.rows:
                    k.store(first, 0, self.array(part.rows, thing)[0])
            with others:
                self.cells(part, thing, k.variable(first))
        self.require((k.load(first) != 0) | (self.word(part.at + 3) != 0))
        return k.load(first)

    def cells(self, part: Items, thing: Value, link: Variable) -> None:
        """Of a list, a tuple or a chain of `Cons`. `link` is the address for the next cell."""
        k, class_ = self.k, self.k.load(thing, _CLASS)
        rest, at, item = k.variable(thing), k.variable(0), k.variable(0)
        with k.when(is_list := class_ == self.word(part.at + 1)):
            rest.set(self.copied("PyList_AsTuple", thing))
        is_sequence = is_list | (class_ == self.word(part.at + 2))
        with k.forever():
            with k.either(is_sequence) as (sequence, chain):
                with sequence:
                    k.leave_if(at.get() == k.load(rest.get(), LENGTH))
                    item.set(k.load(rest.get(), at.get() + ITEMS))
                    at.set(at.get() + 1)
                with chain:
                    k.leave_if(k.load(rest.get(), _CLASS) == self.word(NIL))
                    self.require(k.load(rest.get(), _CLASS) == self.word(CONS))
                    item.set(self.attribute(rest.get(), HEAD))
                    rest.set(self.attribute(rest.get(), TAIL))
            words = self.read(part.item, item.get())
            k.store(link.get(), 0, cell := self.counted_cell(part.cell.words))
            self.fill(cell, part.cell, [*words, 0])
            link.set(cell + 8 * abi.TAIL)

    def counted_cell(self, words: int) -> Value:
        self.count.set(self.count.get() + 1)
        self.require(self.count.get() < _MOST_NODES)
        return self.cell(words, 0)

    def fill(self, cell: Value, layout: Layout, words: Iterable[Int]) -> None:
        """It is never released, so its header needs no class of size."""
        fixed: Sequence[tuple[int, Int]] = [(0, abi.IMMORTAL), (1, layout.header)]
        spare = ((slot, 0) for slot in layout.spare)
        for slot, word in (*fixed, *spare, *zip(layout.slots, words, strict=True)):
            self.k.store(cell, slot, word)

    def values(self, part: Fields, holder: Value) -> Value:
        """Where the values of a record's dict have been put."""
        k, count = self.k, len(part.parts)
        self.require(k.load(holder, LENGTH) == count)
        place = k.stack(16 + 8 * count)  # for a position, a key and the values
        k.store(place, 0, 0)
        with k.loop(count) as number:
            field = k.load(self.table, number + (part.at + 2 + count))
            k.call("PyDict_Next", holder, place, place + 8, place + 16 + field * 8)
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
        address, shape = k.load(thing, DATA), k.load(thing, _SHAPE)
        sizes = [k.load(shape, axis) for axis in range(part.rank)]
        for at, size in enumerate(sizes, part.at):
            self.require((self.word(at) == size) | (self.word(at) < 0))
        if part.rows:
            self.require(sizes[0] > 0)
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
        value in their second. Each kind has a queue."""
        k, queues = self.k, [self.k.variable(0) for _ in tree.kinds]
        self.walking = tree, queues
        top = self.node(0, root)
        with k.forever():
            k.leave_if(sum((queue.get() for queue in queues), k.number(0)) == 0)
            for cases, queue in zip(tree.kinds, queues, strict=True):
                with k.when((cell := queue.get()) != 0):
                    queue.set(k.load(cell))
                    thing = k.load(cell, 1)
                    for case in (case for case in cases if case.parts):
                        with k.when(k.load(thing, _CLASS) == self.word(case.at)):
                            words = [
                                word
                                for at, part in enumerate(case.parts, case.at + 1)
                                for word in self.read(part, self.attribute(thing, at))
                            ]
                            self.fill(cell, case.cell, words)
        return top

    def node(self, kind: int, thing: Value) -> Value:
        k, (tree, queues) = self.k, self.walking
        found = k.variable(-1)
        for case in tree.kinds[kind]:
            with k.when(k.load(thing, _CLASS) == self.word(case.at)):
                found.set(cell := self.counted_cell(case.cell.words) if case.parts else case.tag)
                if case.parts:
                    k.store(cell, 0, queues[kind].get())
                    k.store(cell, 1, thing)
                    queues[kind].set(cell)
        self.require(found.get() >= 0)
        return found.get()
