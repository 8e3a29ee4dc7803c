"""Copies a result out of the registers and the heap, into room that outlasts the next call.

It counts the bytes that it needs, and writes only while they fit. So it can be run again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relayish.backend.kernels import lists
from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.vectors import Value
from relayish.backend.standalone import tensors
from relayish.backend.standalone.reports import Reports
from relayish.boundary import flat, ports
from relayish.diagnostics import Span
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.lists import CONS, element_of
from relayish.runtime import abi, cells

Leaves = list[tuple[ty.Type, list[Value]]]


class Writer(tensors.Converter):
    def __init__(
        self, k: Code, ws: Value, reports: Reports, span: Span, room: Value, capacity: Value
    ) -> None:
        super().__init__(k, ws, reports, span)
        self.room, self.capacity, self.used = room, capacity, k.variable(0)

    def result(self, type_: ty.Type) -> Value:
        """Its ports are at the start of the room. Gives the bytes that are needed."""
        words = range(abi.REGISTERS, abi.REGISTERS + len(cells.references(type_)))
        self.value(
            type_, self.loaded(self.ws, words), self.place(tensors.BYTES * flat.count(type_))
        )
        self.work_off()
        return self.used.get()

    def loaded(self, base: Value, slots: Sequence[int]) -> Iterator[Value]:
        return iter([self.k.load(base, slot) for slot in slots])

    def place(self, size: Int, alignment: int = 8) -> Value:
        start = self.used.get() + (alignment - 1) & -alignment
        self.used.set(start + size)
        self.fail(self.used.get() > self.k.target.most_bytes, "limit", abi.NO_MEMORY)
        return self.room + start

    def if_it_fits(self) -> Any:
        return self.k.when(self.used.get() <= self.capacity, True)

    def of_no_item(self, size: Dim) -> Int:
        """An empty list has the sizes that its type and the inputs give it."""
        decided = self.is_decided(size)
        return 0 if decided is None else decided.select(self.size(size).maximum(0), 0)

    def leaves(self, type_: ty.Type, words: Iterator[Value]) -> Leaves:
        if (parts := flat.fields(type_)) is None:
            own = [next(words) for _ in cells.references(type_)]
            return [(type_, own)] * bool(own)
        if isinstance(type_, ty.DataType):
            layout = cells.constructor_cell(type_, type_.data.constructors[0])
            words = self.loaded(next(words), layout.slots)
        return [leaf for _, part in parts for leaf in self.leaves(part, words)]

    def value(self, type_: ty.Type, words: Iterator[Value], first: Value) -> None:
        each = tensors.row(first)
        for part, own in self.leaves(type_, words):
            if isinstance(part, ty.TensorType):
                data = self.declare(next(each), part, own[2:])
                with self.if_it_fits():
                    self.copy(data, part, own)
            elif isinstance(part, ty.DataType) and element_of(part) is None:
                self.data(part, own[0], next(each))
            elif isinstance(part, ty.DataType):
                self.list(part, own[0], each)

    def declare(self, port: Value, type_: ty.TensorType, sizes: Sequence[Int]) -> Value:
        """Gives the place of its data."""
        shape, total = self.place(8 * len(sizes)), self.bytes_of(sizes, type_.element.itemsize)
        data = self.place(total, abi.HEADER if sizes else 8)
        with self.if_it_fits():
            tensors.write(self.k, port, data, len(sizes), shape)
            for axis, size in enumerate(sizes):
                self.k.store(shape, axis, size)
        return data

    def copy(self, data: Value, type_: ty.TensorType, words: Sequence[Value]) -> None:
        if type_.rank:
            self.k.copy(data, words[1], self.bytes_of(words[2:], type_.element.itemsize))
        else:
            held = words[0].from_word(ports.held_in(type_.element))
            self.k.store(data, 0, held.astype(type_.element))

    def data(self, type_: ty.DataType, word: Value, port: Value) -> None:
        k, tag, room = self.k, self.k.variable(word), self.k.variable(0)
        with k.when(word >= abi.SMALL):
            tag.set(k.load(word, 1) >> 32)
        for case in type_.data.constructors:

            def fields(cell: Value, first: Value, case: ty.Constructor = case) -> None:
                slots = cells.constructor_cell(type_, case).slots
                self.value(ty.TupleType(type_.fields(case)), self.loaded(cell, slots), first)

            if count := flat.count(ty.TupleType(type_.fields(case))):
                with k.when(tag.get() == case.tag):
                    room.set(self.place(tensors.BYTES * count))
                    self.later((type_, case), fields, word, room.get())
        with self.if_it_fits():
            tensors.write(k, port, room.get(), tensors.rank_of_case(tag.get()), 0)

    def each(self, first: Value, body: Callable[[Value, Value], None]) -> None:
        """`body(cell, number)` for a list that holds no run."""
        k, cell, number = self.k, self.k.variable(first), self.k.variable(0)
        with k.forever():
            k.leave_if((here := cell.get()) == 0)
            body(here, number.get())
            cell.set(k.load(here, abi.TAIL))
            number.set(number.get() + 1)

    def list(self, type_: ty.DataType, first: Value, each: Iterator[Value]) -> None:
        k, (item,) = self.k, type_.args
        count = k.call(lists.length, first, cells.item_rank(type_))
        slots = cells.constructor_cell(type_, CONS).slots
        if isinstance(item, ty.TensorType):
            return self.rows(item, first, count, next(each))
        if flat.stacks(item):
            return self.stacks(item, slots, first, count, each)
        step = tensors.BYTES * flat.count(item)
        room = self.apart(next(each), count, step)

        def head(cell: Value, ports: Value) -> None:
            self.value(item, self.loaded(cell, slots), ports)

        self.each(first, lambda cell, at: self.later((type_, CONS), head, cell, room + at * step))

    def apart(self, port: Value, count: Value, step: int) -> Value:
        """A list of items. Gives the place of their ports."""
        shape, room = self.place(8), self.place(count * step)
        with self.if_it_fits():
            self.k.store(shape, 0, count)
            tensors.write(self.k, port, room, tensors.ITEMS, shape)
        return room

    def rows(self, item: ty.TensorType, first: Value, count: Value, port: Value) -> None:
        k, rank = self.k, item.rank
        with k.either(k.call(lists.stackable, first, rank) >= 0) as (alike, ragged):
            with alike:
                sizes = [
                    k.call(lists.first_word, first, abi.SIZES + axis, self.of_no_item(size))
                    for axis, size in enumerate(item.shape)
                ]
                data = self.declare(port, item, [count, *sizes])
                with self.if_it_fits():
                    size = self.bytes_of(sizes, item.element.itemsize)
                    k.call(lists.stack, first, abi.ITEM, rank, count, size, data)
            with ragged:
                at = k.variable(self.apart(port, count, tensors.BYTES))
                with lists.items(k, first, abi.ITEM, k.number(rank)) as (address, shape):
                    words = [address, address, *self.loaded(shape, range(rank))]
                    self.value(item, iter(words), at.get())
                    at.set(at.get() + tensors.BYTES)

    def stacks(
        self, item: ty.Type, slots: Sequence[int], first: Value, count: Value, each: Iterator[Value]
    ) -> None:
        k, parts = self.k, [port.type for port in flat.ports("", item)]
        types = [part for part in parts if isinstance(part, ty.TensorType)]
        shapes = [[k.variable(self.of_no_item(size)) for size in part.shape] for part in types]

        def measure(cell: Value, number: Value) -> None:
            for shape, (_, words) in zip(
                shapes, self.leaves(item, self.loaded(cell, slots)), strict=True
            ):
                for known, size in zip(shape, words[2:], strict=True):
                    known.set((number == 0).select(size, known.get()))
                    message = "the items of a list that is a result differ in a size: {} and {}"
                    self.fail(size != known.get(), "shape-mismatch", message, known.get(), size)

        self.each(first, measure)
        rooms = [
            self.declare(next(each), part, [count, *(size.get() for size in shape)])
            for part, shape in zip(types, shapes, strict=True)
        ]

        def copy(cell: Value, number: Value) -> None:
            leaves = self.leaves(item, self.loaded(cell, slots))
            for room, part, (_, words) in zip(rooms, types, leaves, strict=True):
                step = self.bytes_of(words[2:], part.element.itemsize)
                self.copy(room + number * step, part, words)

        with self.if_it_fits():
            self.each(first, copy)
