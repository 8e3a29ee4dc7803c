"""Builds one function's control code: words, checks, tensors, and values as words."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.backend import control as c
from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.kernels import heap, pool
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.matrix import Repeat
from relayish.backend.kernels.strided import Map, Operand, Step, work_of
from relayish.backend.kernels.transpose import Transpose
from relayish.backend.layout import Held, Tensor
from relayish.backend.unit import Packing, Unit
from relayish.backend.words import WS, Term, Word
from relayish.diagnostics import NOWHERE
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.quantized import Stored
from relayish.ops.record import SIZES_DIFFER
from relayish.runtime.abi import NO_MEMORY
from relayish.runtime.artefact import Site

_MOST_NODES = 6  # of a term that is written out wherever it is used
_SHORTEST_TURNED = 6


class Builder:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.statements: list[c.Statement] = []
        self.owned: set[str] = set()
        self.lenders: dict[str, str] = {}
        self.span, self.title, self.label = NOWHERE, "", ""
        self.count = [0]
        self.only_reader: dict[object, str] = {}
        """For an expression with one use, as an operator's first operand: that operator."""
        self.spread: set[Word] = set()
        """The owners of tensors that threads wrote together, which lie in several caches."""
        self._sizes: set[Term] = set()
        self._known: dict[object, Word] = {}
        """The terms named and the pairs of sizes compared on the way to the current line."""

    def fresh(self) -> str:
        self.count[0] += 1
        label = re.sub(r"\W", "", self.label, flags=re.ASCII)[:16]
        return f"v{self.count[0]}_{label}" if label else f"v{self.count[0]}"

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[c.Statement]]:
        outer, count = self.statements, len(self._known)
        self.statements = []
        yield self.statements
        self.statements = outer
        while len(self._known) > count:
            self._known.popitem()

    def do(self, line: Term, holds: Iterable[Word] = (), takes: Iterable[Word] = ()) -> None:
        """`holds` are the owners of memory that the line reads."""
        uses = line.names | w.names_in(*holds)
        self.statements.append(c.Do(line, uses, takes=taken(takes), span=self.span))

    def let(
        self,
        value: Word,
        holds: Iterable[Word] = (),
        takes: Iterable[Word] = (),
        pure: bool = False,
        owns: bool = False,
        size: int | None = None,
    ) -> Term:
        name, uses = self.fresh(), w.names_in(value, *holds)
        self.statements.append(c.Do(value, uses, name, taken(takes), pure, size, self.span))
        if owns:
            self.owned.add(name)
        return w.named(name)

    def short(self, word: Word) -> Word:
        """A name for a long term, the same each time, so that equal sizes still look equal."""
        if w.is_product(word) or w.nodes(word) <= _MOST_NODES:
            return word
        if word not in self._known:
            self._known[word] = self.let(word, pure=True)
        return self._known[word]

    def is_size(self, word: Word) -> bool:
        """Whether it is certainly not negative."""
        if isinstance(word, int):
            return word >= 0
        return word.offset >= 0 and (word.base in self._sizes or w.is_product(word.base))

    def known_size(self, word: Word) -> Word:
        if isinstance(word, Term) and not word.offset:
            self._sizes.add(word)
        return word

    def site(self, code: str, message: str, *shown: Any) -> int:
        return self.unit.sites.setdefault(
            Site(code, message, self.span, self.title, *shown), len(self.unit.sites)
        )

    def check(self, holds: Word, code: str, message: str, a: Word = 0, b: Word = 0) -> None:
        if holds != 1 and (holds == 0 or ("holds", holds) not in self._known):
            self._known["holds", holds] = holds
            self.do(w.apply("check", WS, self.site(code, message), holds, a, b))

    def same(self, a: Word, b: Word, message: str = SIZES_DIFFER) -> Word:
        if a != b and (pair := frozenset((a, b))) not in self._known:
            self._known[pair] = a
            self.do(w.apply("same", WS, self.site("shape-mismatch", message), a, b))
        return b if isinstance(b, int) and not isinstance(a, int) else a

    def call(self, kernel: Kernel, *args: Word) -> Term:
        assert len(args) == kernel.arity, kernel
        return w.apply(self.unit.kernel(kernel), *args)

    def shared(
        self,
        kernel: Kernel,
        work: Word,
        *args: Word,
        pieces: int = 1,
        writes: Sequence[Tensor] = (),
    ) -> Term:
        """A call that threads take parts of, if `work` multiply-adds or the like are worth it."""
        if self.unit.threads == 1 or (isinstance(work, int) and work < 2 * pool.LEAST_PART):
            return self.call(kernel, *args)
        if isinstance(work, int):
            self.spread.update(x.owner for x in writes)
        return self.call(
            pool.Shared(kernel, pool.LEAST_PART, pieces), *args, WS, work, self.unit.threads
        )

    def new(self, call: Term, **effects: Any) -> Term:
        """The reference that a kernel gives, unless it ran out of memory."""
        checked = w.apply("need", WS, self.site("limit", NO_MEMORY), call)
        return self.let(checked, owns=True, **effects)

    def helper(self, name: str, definition: str, *args: Word) -> Term:
        self.unit.helpers[name] = definition
        return w.apply(name, *args)

    def constant(self, value: Stored, packing: Packing | None = None) -> Tensor:
        made, base = self.unit.constant(value, packing), w.named("constants")
        if made.place >= 0:
            address = w.add(base, made.place)
        else:
            address = w.apply("load", base, made.place)
        return layout.dense(made.dtype.name, 0, address, made.shape)

    def empty(self, dtype: str, shape: Sequence[Word]) -> Tensor:
        size = w.times(*shape, dt.of(dtype).itemsize)
        call = self.call(heap.allocate, WS, w.add(size, heap.HEADER), 0)
        owner = self.new(call, size=size if isinstance(size, int) else None)
        return layout.dense(dtype, owner, w.add(owner, heap.HEADER), shape)

    def empty_like(self, dtype: str, shape: Sequence[Word], order: Sequence[int]) -> Tensor:
        """A new tensor whose axes lie in memory in the given order."""
        return layout.permuted(
            self.empty(dtype, [shape[axis] for axis in order]), np.argsort(order).tolist()
        )

    def tensor(self, value: Held, dtype: str) -> Tensor:
        """A scalar gets a place in memory. Memory is little-endian, so its word serves as it is."""
        if isinstance(value, Tensor):
            return value
        assert not isinstance(value, tuple)
        place = self.empty(dt.INT64, ())
        self.do(w.apply("store", place.address, 0, value))
        return Tensor(dtype, place.owner, place.address, (), ())

    def result(self, tensor: Tensor) -> Held:
        """A tensor with no axes becomes a word."""
        if tensor.shape:
            return tensor
        read = self.helper(f"element_{tensor.dtype}", f"element({tensor.dtype!r})", tensor.address)
        return self.let(read, [tensor.owner], pure=True)

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.is_dense:
            return tensor
        copy = self.empty(tensor.dtype, tensor.shape)
        self.copy(copy, tensor)
        return copy

    def converted(self, value: Held, dtype: str) -> Held:
        """To or from a narrow dtype. A scalar's word serves for both."""
        if not isinstance(value, Tensor) or value.dtype == dtype:
            return value
        self.copy(copy := self.empty(dtype, value.shape), value)
        return copy

    def copy(self, target: Tensor, source: Tensor) -> None:
        if 0 in target.shape:
            return
        call = self._transposing(target, source)
        call = call or self.map(target.shape, [source], [target], (), (0,))
        self.do(call, [source.owner, target.owner])

    def _transposing(self, target: Tensor, source: Tensor) -> Term | None:
        """For a copy whose two sides are dense along different axes, neither of them short."""
        order = layout.memory_order(target)
        axes = _merged(
            [target.shape[i] for i in order], [layout.permuted(x, order) for x in (source, target)]
        )
        across = next((axis for axis in axes[:-1] if axis[1][0] == 1), None)
        turns = source.itemsize >= 4 and source.dtype == target.dtype
        if across is None or axes[-1][1][1] != 1 or axes[-1][1][0] in (0, 1) or not turns:
            return None
        (rows, (step, _)), (columns, (_, target_step)) = axes[-1], across
        if any(isinstance(size, int) and size < _SHORTEST_TURNED for size in (rows, columns)):
            return None
        kernel: Kernel = Transpose(source.dtype, self.unit.vectors)
        args = [rows, columns, source.address, step, target.address, target_step]
        for size, steps in (axis for axis in axes[-2::-1] if axis is not across):
            kernel = Repeat(kernel, (2, 4))
            args += [size, *(w.scale(one, source.itemsize) for one in steps)]
        return self.call(kernel, *args)

    def map(
        self,
        shape: Sequence[Word],
        inputs: Sequence[Tensor | tuple[str, Word]],
        outputs: Sequence[Tensor],
        steps: Sequence[Step],
        results: Sequence[int],
        can_fail: bool = False,
    ) -> Term:
        order = layout.memory_order(outputs[0])
        turned = [
            layout.permuted(x, order) if isinstance(x, Tensor) else x for x in (*inputs, *outputs)
        ]
        sizes, operands, args = strided([shape[axis] for axis in order], turned)
        kernel = Map(self.unit.vectors, sizes, operands, tuple(steps), tuple(results))
        each = work_of(steps, len(operands))
        if any(isinstance(x, Tensor) and x.owner in self.spread for x in inputs):
            each = max(each, pool.FETCH)
        work = 0 if can_fail else w.times(*shape, each)
        return self.shared(kernel, work, *args, writes=outputs)

    def conform(self, value: Held, type_: ty.Type) -> Held:
        """Check the sizes that the type fixes, and from then on know them."""
        if isinstance(type_, ty.TupleType) and isinstance(value, tuple):
            return tuple(self.conform(v, t) for v, t in zip(value, type_.fields, strict=True))
        if not isinstance(value, Tensor) or not isinstance(type_, ty.TensorType):
            return value
        shape = []
        for actual, size in zip(value.shape, type_.shape, strict=True):
            if size.value is not None:
                self.same(actual, size.value)
            shape.append(self.known_size(self.short(actual)) if size.value is None else size.value)
        strides = (
            layout.dense_strides(shape) if value.is_dense else tuple(map(self.short, value.strides))
        )
        return replace(
            value, address=self.short(value.address), shape=tuple(shape), strides=strides
        )

    def flatten(self, value: Held, type_: ty.Type) -> list[Word]:
        """The words of a value as it is stored, in the order of `layout.references`."""
        if isinstance(type_, ty.NeverType):
            return []
        if isinstance(value, tuple):
            pairs = zip(value, ty.children(type_), strict=True)
            return [word for part, field in pairs for word in self.flatten(part, field)]
        value = self.conform(value, type_)
        if not isinstance(value, Tensor):
            return [value]  # type: ignore[list-item]
        value = self.dense(value)
        return [value.owner, value.address, *value.shape]

    def assemble(self, words: Iterator[Word], type_: ty.Type) -> Held:
        if isinstance(type_, ty.TupleType):
            return tuple(self.assemble(words, field) for field in type_.fields)
        if isinstance(type_, ty.TensorType) and type_.rank:
            owner, address, *shape = (next(words) for _ in range(type_.rank + 2))
            return self.conform(layout.dense(type_.element, owner, address, shape), type_)
        return 0 if isinstance(type_, ty.NeverType) else next(words)

    def read(self, base: Word, slots: Iterable[int], type_: ty.Type, lender: Term | None) -> Held:
        """Load a value. Its references are borrowed from `lender`, or with none taken over."""
        words = []
        for slot, counted in zip(slots, layout.references(type_), strict=True):
            owns = counted and lender is None
            words.append(word := self.let(w.apply("load", base, slot), pure=not owns, owns=owns))
            if counted and lender is not None:
                self.lenders[word.op] = lender.op
        return self.assemble(iter(words), type_)

    def write(
        self, base: Word, slots: Iterable[int], words: Sequence[Word], type_: ty.Type
    ) -> None:
        """Store a value's words, and with them a reference to each block."""
        triples = list(zip(slots, words, layout.references(type_), strict=True))
        for slot, word, _ in triples:
            self.do(w.apply("store", base, slot, word))
        if counted := taken(word for _, word, flag in triples if flag):
            self.statements.append(c.Do(None, takes=counted))

    def registers(self, type_: ty.Type) -> range:
        count = len(layout.references(type_))
        self.unit.registers = max(self.unit.registers, count)
        return range(heap.REGISTERS, heap.REGISTERS + count)

    def cell(self, cell: layout.Cell, fields: Held) -> Term:
        whole = ty.TupleType(cell.fields)
        words = self.flatten(fields, whole)
        block = self.new(self.call(heap.allocate, WS, 8 * cell.words, cell.header))
        for slot in cell.spare:
            self.do(w.apply("store", block, slot, 0))
        self.write(block, cell.slots, words, whole)
        self.statements.append(c.Do(None, block.names))  # not released before it is whole
        return block


def taken(words: Iterable[Word]) -> tuple[str, ...]:
    return tuple(word.op for word in words if isinstance(word, Term))


def _merged(
    shape: Sequence[Word], tensors: Sequence[Tensor], keep_last: bool = False
) -> list[tuple[Word, list[Word]]]:
    """As few axes as the strides allow, each with its size and every tensor's stride."""
    axes: list[tuple[Word, list[Word]]] = []
    for axis, size in enumerate(shape):
        steps = [tensor.strides[axis] for tensor in tensors]
        apart = keep_last and axis == len(shape) - 1
        if size == 1 and not apart:
            continue
        forward = not apart and all(not isinstance(step, int) or step >= 0 for step in steps)
        if axes and forward and axes[-1][1] == [w.times(step, size) for step in steps]:
            size = w.times(axes.pop()[0], size)
        axes.append((size, steps))
    return axes


def strided(
    shape: Sequence[Word], operands: Sequence[Tensor | tuple[str, Word]], keep_last: bool = False
) -> tuple[tuple[int | None, ...], tuple[Operand, ...], list[Word]]:
    """Describe a loop over `shape` for a kernel."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    axes = _merged(shape, tensors, keep_last)
    sizes, described, number = [size for size, _ in axes], [], 0
    args = moving(sizes)
    for operand in operands:
        if isinstance(operand, Tensor):
            strides = [steps[number] for _, steps in axes]
            args += [operand.address, *moving(strides)]
            described.append(Operand(operand.dtype, fixed(strides)))
            number += 1
        else:
            args.append(operand[1])
            described.append(Operand(operand[0], None))
    return fixed(sizes), tuple(described), args


def fixed(words: Sequence[Word]) -> tuple[int | None, ...]:
    """What a kernel's description holds of these words. The others, `moving`, are arguments."""
    return tuple(word if isinstance(word, int) else None for word in words)


def moving(words: Sequence[Word]) -> list[Word]:
    return [word for word in words if isinstance(word, Term)]
