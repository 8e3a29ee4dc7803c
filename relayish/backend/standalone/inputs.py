"""Checks a C caller's inputs, and leaves them in the registers. Tensors are not copied."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from relayish.backend.kernels import heap, lists
from relayish.backend.kernels.code import Int
from relayish.backend.kernels.vectors import Value
from relayish.backend.standalone import tensors
from relayish.boundary import flat
from relayish.diagnostics import Span
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.lists import CONS, element_of
from relayish.runtime import abi, cells

Words = list[Int]
Leaf = Callable[[str, ty.Type], Words]


def _quoted(name: str) -> str:
    return "`" + name.replace("{", "{{").replace("}", "}}") + "`"


class Reader(tensors.Converter):
    def arguments(
        self,
        params: Sequence[tuple[str, ty.Type, Span]],
        equations: Sequence[tuple[Dim, Dim]],
        given: Value,
    ) -> None:
        k, ports, words = self.k, tensors.row(given), Words()
        types = [type_ for _, type_, _ in params]
        fields = (
            field
            for data in flat.data_types(types)
            for case in data.data.constructors
            for field in data.fields(case)
        )
        for type_ in (*types, *fields):
            self.named |= {size: k.variable(-1) for size in _open_sizes(type_)}
        for name, type_, self.span in params:
            if flat.count(type_):
                self.fail(given == 0, "bad-argument", "`inputs` is NULL")
            words += self.value(name, type_, ports)
        self.work_off()
        for left, right in (*equations, *((size, size) for size in self.named if not size.factor)):
            self.related(left, right)
        for slot, word in enumerate(words, abi.REGISTERS):
            k.store(self.ws, slot, word)

    def related(self, left: Dim, right: Dim) -> None:
        """`left` as it was seen, or else as its names decide it, must be `right` as they do."""
        if (first := self.is_decided(left)) is None or (second := self.is_decided(right)) is None:
            return
        a, b = self.named[left].get() if left in self.named else self.size(left), self.size(right)
        seen = first & second & (a >= 0)
        message = f"the inputs' sizes do not fit: {left} is {{}}, where {{}} is needed"
        self.fail(seen & (a != b), "shape-mismatch", message, a, b)

    def built(self, name: str, type_: ty.Type, leaf: Leaf) -> Words:
        if (parts := flat.fields(type_)) is None:
            return [] if isinstance(type_, ty.NeverType) else leaf(name, type_)
        words = [word for key, part in parts for word in self.built(f"{name}.{key}", part, leaf)]
        if not isinstance(type_, ty.DataType):
            return words
        layout = cells.constructor_cell(type_, type_.data.constructors[0])
        return [self.cell(layout, words) if parts else 0]

    def cell(self, layout: cells.Cell, words: Words = []) -> Value:  # noqa: B006
        made = self.needed(self.k.call(heap.allocate, self.ws, 8 * layout.words, layout.header))
        for slot in layout.spare:
            self.k.store(made, slot, 0)
        self.fill(made, layout, words)
        return made

    def fill(self, cell: Value, layout: cells.Cell, words: Words) -> None:
        for slot, word in zip(layout.slots, words, strict=False):
            self.k.store(cell, slot, word)

    def value(self, name: str, type_: ty.Type, ports: Iterator[Value]) -> Words:
        def leaf(name: str, type_: ty.Type) -> Words:
            if isinstance(type_, ty.TensorType):
                return self.words(type_, *self.checked(name, type_, next(ports), False))
            assert isinstance(type_, ty.DataType)
            if (item := element_of(type_)) is None:
                return [self.data(name, type_, next(ports))]
            count = flat.count(item) if flat.stacks(item) else 1
            return [self.list(name, type_, [next(ports) for _ in range(count)])]

        return self.built(name, type_, leaf)

    def checked(
        self, name: str, type_: ty.TensorType, port: Value, stacked: bool
    ) -> tuple[Value, Sequence[Value]]:
        """Its data and its sizes."""
        k, (data, rank, shape), what = self.k, tensors.read(self.k, port), f"input {_quoted(name)}"
        wanted = type_.rank + stacked
        self.fail(rank != wanted, "rank-mismatch", f"{what} needs rank {wanted}, not {{}}", rank)
        if wanted:
            self.fail(shape == 0, "bad-argument", f"the shape of {what} is NULL")
        sizes = [k.load(shape, axis) for axis in range(wanted)]
        for axis, size in enumerate(sizes):
            self.fail(size < 0, "shape-mismatch", f"{what} has a size of {{}}", size)
            if axis < stacked or (declared := type_.shape[axis - stacked]).unknown:
                continue
            known, label = k.number(declared.value or 0), "{}"
            if declared.value is None:
                seen, label = self.named[declared], f"{{}} ({declared})"
                seen.set(known := (seen.get() < 0).select(size, seen.get()))
            message = f"axis {axis} of {what} needs the size {label}, not {{}}"
            self.fail(size != known, "shape-mismatch", message, known, size)
        total = self.bytes_of(sizes, type_.element.itemsize)
        self.fail(total > k.target.most_bytes, "limit", f"{what} is too large for any memory")
        self.fail((data == 0) & (total > 0), "bad-argument", f"the data of {what} is NULL")
        return data, sizes

    def words(self, type_: ty.TensorType, data: Value, sizes: Sequence[Value]) -> Words:
        return [0, data, *sizes] if sizes else [self.k.load(data, 0, type_.element).to_word()]

    def list(self, name: str, type_: ty.DataType, ports: Sequence[Value]) -> Value:
        k, (item,) = self.k, type_.args
        if not flat.stacks(item):
            return self.items(name, type_, ports[0])
        if not isinstance(item, ty.TensorType):
            return self.stacks(name, type_, ports)
        first = k.variable(0)
        with k.either(tensors.read(k, ports[0])[1] == tensors.ITEMS) as (apart, stacked):
            with apart:
                first.set(self.items(name, type_, ports[0]))
            with stacked:
                data, (count, *sizes) = self.checked(name, item, ports[0], True)
                for slot, size in enumerate(sizes, abi.REGISTERS):
                    k.store(self.ws, slot, size)
                step, width = self.bytes_of(sizes, item.element.itemsize), item.element.itemsize
                args = (0, data, count, step, item.rank, 0 if sizes else width)
                first.set(self.needed(k.call(lists.start_run, self.ws, *args)))
        return first.get()

    def stacks(self, name: str, type_: ty.DataType, ports: Sequence[Value]) -> Value:
        k, (item,), found = self.k, type_.args, []
        for port, (own, part, _) in zip(ports, flat.ports(name, item), strict=True):
            assert isinstance(part, ty.TensorType)
            found.append(self.checked(own, part, port, True))
            count, length = found[0][1][0], found[-1][1][0]
            message = (
                f"input {_quoted(own)} needs {{}} items, as the rest of its list has, not {{}}"
            )
            self.fail(length != count, "shape-mismatch", message, count, length)
        rest, each = k.variable(0), iter(found)
        with k.loop(count) as back:

            def leaf(_: str, part: ty.Type) -> Words:
                assert isinstance(part, ty.TensorType)
                data, (_count, *sizes) = next(each)
                step = self.bytes_of(sizes, part.element.itemsize)
                return self.words(part, data + (count - 1 - back) * step, sizes)

            words = [*self.built(name, item, leaf), rest.get()]
            rest.set(self.cell(cells.constructor_cell(type_, CONS), words))
        return rest.get()

    def items(self, name: str, type_: ty.DataType, port: Value) -> Value:
        k, (item,), what = self.k, type_.args, f"input {_quoted(name)}"
        (data, rank, shape), layout = tensors.read(k, port), cells.constructor_cell(type_, CONS)
        self.fail(rank != tensors.ITEMS, "rank-mismatch", f"{what} needs a list of items")
        self.fail(shape == 0, "bad-argument", f"the shape of {what} is NULL")
        count, step, rest = k.load(shape), tensors.BYTES * flat.count(item), k.variable(0)
        most = 0 if isinstance(item, ty.NeverType) else k.target.most_bytes // abi.HEADER
        self.fail(
            (count < 0) | (count > most), "shape-mismatch", f"{what} cannot have {{}} items", count
        )
        self.fail((data == 0) & (count * step > 0), "bad-argument", f"the data of {what} is NULL")

        def head(cell: Value, ports: Value) -> None:
            self.fill(cell, layout, self.value(f"{name}[]", item, tensors.row(ports)))

        with k.loop(count) as back:
            k.store(cell := self.cell(layout), abi.TAIL, rest.get())
            self.later((type_, CONS), head, cell, data + (count - 1 - back) * step)
            rest.set(cell)
        return rest.get()

    def data(self, name: str, type_: ty.DataType, port: Value) -> Value:
        k, (data, rank, _), what = self.k, tensors.read(self.k, port), f"input {_quoted(name)}"
        word = k.variable(tag := tensors.rank_of_case(rank))
        unknown = (tag < 0) | (tag >= len(type_.data.constructors))
        self.fail(unknown, "bad-argument", f"{what} needs a case of {_quoted(type_.data.name)}")
        for case in type_.data.constructors:
            layout, parts = cells.constructor_cell(type_, case), flat.fields_in(type_, case)

            def fields(cell: Value, ports: Value, case: ty.Constructor = case) -> None:
                each, named = tensors.row(ports), flat.fields_in(type_, case)
                words = [w for key, t in named for w in self.value(f"{case.name}.{key}", t, each)]
                self.fill(cell, cells.constructor_cell(type_, case), words)

            if parts:
                with k.when(tag == case.tag):
                    if any(flat.count(part) for _, part in parts):
                        self.fail(data == 0, "bad-argument", f"the data of {what} is NULL")
                    word.set(self.cell(layout))
                    self.later((type_, case), fields, word.get(), data)
        return word.get()


def _open_sizes(type_: ty.Type) -> Iterator[Dim]:
    for port in flat.ports("", type_):
        if isinstance(port.type, ty.TensorType):
            yield from (size for size in port.type.shape if size.value is None and not size.unknown)
        elif (item := element_of(port.type)) is not None:
            yield from _open_sizes(item)
