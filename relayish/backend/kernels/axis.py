"""Kernels along the middle axis of a dense [outer, length, inner] tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.vectors import Value
from relayish.backend.target import Vectors
from relayish.ir import dtypes as dt

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add, "prod": operator.mul, "any": operator.or_, "all": operator.and_,
    "max": Value.maximum, "min": Value.minimum, "argmax": Value.maximum, "argmin": Value.minimum,
}  # fmt: skip
_UNROLL = 4


def _wide(dtype: str) -> str:
    return dt.of(dtype).sums_in


@dataclass(frozen=True)
class _Along(Kernel):
    dtype: str
    arity = 5  # outer, length, inner, source, target


@dataclass(frozen=True)
class Reduce(_Along):
    """With `last`, inner is 1 and the vectors run along the axis; else they run across it."""

    op: str
    last: bool
    vectors: Vectors

    @property
    def title(self) -> str:
        return self.op

    def _identity(self) -> Any:
        if not self.op.endswith(("max", "min")):
            return int(self.op in ("prod", "all"))
        if self.dtype == dt.BOOL:
            return int(self.op.endswith("min"))
        top = (
            math.inf
            if dt.of(self.dtype).is_float
            else 2 ** (8 * dt.of(self.dtype).itemsize - 1) - 1
        )
        return top if self.op.endswith("min") else -top - 1

    def emit(self, k: Code, *args: Value) -> None:
        outer, length, inner, source, target = args
        dtype, combine, finds = self.dtype, _COMBINE[self.op], self.op.startswith("arg")
        held = _wide(dtype) if self.op in ("sum", "prod") else dtype
        stored = dtype if dt.of(dtype).is_float else held
        lanes = self.vectors.lanes(max(4, dt.of(dtype).itemsize))
        identity = k.number(self._identity(), held, lanes)

        def read(offset: Value, mask: Value | None) -> Value:
            value = k.load(source, offset, dtype, lanes, mask).astype(held)
            return value if mask is None else mask.select(value, identity)

        def is_it(value: Value, best: Value) -> Value:
            return (value == best) | (value != value)

        with k.loop(outer) as row:
            if not self.last:
                for index, mask in k.chunks(inner, lanes):
                    first, total = row * length * inner + index, k.variable(identity)
                    with k.loop(length) as step:
                        total.set(combine(total.get(), read(first + step * inner, mask)))
                    result = total.get().astype(stored)
                    if finds:
                        found = k.variable(k.number(0, lanes=lanes))
                        with k.loop(length) as step:
                            back = length - 1 - step
                            hit = is_it(read(first + back * inner, mask), result)
                            found.set(hit.select(back.splat(lanes), found.get()))
                        result = found.get()
                    k.store(target, row * inner + index, result, mask)
                return
            first, totals = row * length, [k.variable(identity) for _ in range(_UNROLL)]
            with k.loop(whole := length & -(lanes * _UNROLL), step=lanes * _UNROLL) as index:
                for part, total in enumerate(totals):
                    total.set(combine(total.get(), read(first + index + part * lanes, None)))
            total = totals[0]
            with k.when(whole > 0):
                for other in totals[1:]:
                    total.set(combine(total.get(), other.get()))
            for index, mask in k.chunks(length, lanes, whole):
                total.set(combine(total.get(), read(first + index, mask)))
            result = total.get().fold(combine).astype(stored)
            if finds:
                found = k.variable(0)
                with k.loop(length - lanes + 1, step=lanes) as index:
                    k.leave_if(is_it(read(first + index, None), result.splat(lanes)).any())
                    found.set(index + lanes)
                with k.loop(length, found.get()) as index:
                    found.set(index)
                    k.leave_if(is_it(k.load(source, first + index, dtype), result))
                result = found.get()
            k.store(target, row, result)


class CumulativeSum(_Along):
    def emit(self, k: Code, *args: Value) -> None:
        outer, length, inner, source, target = args
        held = _wide(self.dtype)
        with k.nest([outer, inner]) as (row, column):
            total = k.variable(k.number(0, held))
            with k.loop(length) as step:
                at = (row * length + step) * inner + column
                total.set(total.get() + k.load(source, at, self.dtype).astype(held))
                k.store(
                    target, at, total.get().astype(self.dtype if dt.of(held).is_float else held)
                )


@dataclass(frozen=True)
class Argsort(_Along):
    """A heapsort of positions. Ties go by position, which makes it stable.

    One more argument says how many to give: the heap holds only the best so many.
    """

    descending: bool
    arity = 6

    def emit(self, k: Code, *args: Value) -> None:
        outer, length, inner, source, target, count = args
        with k.when(count > 0), k.nest([outer, inner]) as (row, column):
            given, base = row * length * inner + column, row * count * inner + column

            def at(slot: Value) -> Value:
                return k.load(target, base + slot * inner)

            def before(i: Value, j: Value) -> Value:
                a, b = (k.load(source, given + p * inner, self.dtype) for p in (i, j))
                a, b = (
                    v.astype(dt.INT32) if v.dtype == dt.BOOL else v
                    for v in ((b, a) if self.descending else (a, b))
                )
                tie = (a == b) | (a != a) & (b != b)
                return tie.select(i < j, (a < b) | (b != b))

            def sink(item: Value, top: Value, size: Value) -> None:
                hole = k.variable(top)
                with k.forever():
                    k.leave_if((left := hole.get() * 2 + 1) >= size)
                    right = (left + 1).minimum(size - 1)
                    child = before(at(left), at(right)).select(right, left)
                    k.leave_if(before(at(child), item))
                    k.store(target, base + hole.get() * inner, at(child))
                    hole.set(child)
                k.store(target, base + hole.get() * inner, item)

            with k.loop(count) as step:
                sink(count - 1 - step, count - 1 - step, count)
            with k.loop(length, count) as item, k.when(before(item, at(k.number(0))), False):
                sink(item, k.number(0), count)
            with k.loop(count, 1) as step:
                size = count - step
                item = at(size)
                k.store(target, base + size * inner, at(k.number(0)))
                sink(item, k.number(0), size)


@dataclass(frozen=True)
class Arange(Kernel):
    """With `counts`, gives the length from start, stop and step, or -1. Else fills that many."""

    dtype: str
    counts: bool
    arity = 4

    def emit(self, k: Code, *args: Value) -> None:
        start, step = (word.from_word(self.dtype) for word in args[:2])
        if not self.counts:
            with k.loop(args[2]) as index:
                k.store(args[3], index, start + index.astype(self.dtype) * step)
            return
        start, step, stop = (
            v.astype(_wide(self.dtype)) for v in (start, step, args[2].from_word(self.dtype))
        )
        with k.when(step == 0):
            k.give(-1)
        if not start.is_float:
            k.give((-((start - stop) // step)).maximum(0))
            return
        count = ((stop - start) / step).ceil()
        k.give((abs(count) < math.inf).select(count.astype(dt.INT64).maximum(0), -1))
