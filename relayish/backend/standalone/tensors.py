"""The C struct `ry_tensor`, and what both directions of a call do with it and with cells."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from relayish.backend.kernels import heap
from relayish.backend.kernels.code import Code, Int, Variable
from relayish.backend.kernels.vectors import Value
from relayish.backend.standalone.reports import Reports
from relayish.diagnostics import Span
from relayish.ir import dtypes as dt
from relayish.ir.dims import Dim, Factor, Least, Quotient
from relayish.runtime import abi

BYTES = 24
ITEMS = -1
"""The rank of a list whose `data` holds the ports of each item in turn."""


def rank_of_case(tag: Any) -> Any:
    """The rank of a data value, whose `data` holds the ports of its fields."""
    return -2 - tag


def row(first: Value) -> Iterator[Value]:
    """The addresses in an array of them."""
    return (first + BYTES * number for number in itertools.count())


def _pointer(k: Code) -> str:
    return dt.UINT32 if k.target.pointer_bytes == 4 else dt.INT64


def read(k: Code, port: Value) -> tuple[Value, Value, Value]:
    """Its data, rank and shape."""
    data, shape = (k.load(port + at, 0, _pointer(k)).astype(dt.INT64) for at in (0, 16))
    return data, k.load(port, 1), shape


def write(k: Code, port: Value, *words: Int) -> None:
    """A short pointer is followed by padding, so a whole word serves for it."""
    for slot, word in enumerate(words):
        k.store(port, slot, word)


class Converter:
    """Writes a function that gives 0, or 1 once it has left a site's number in the workspace.

    Nested values wait as jobs on the workspace's heap, so no depth is too great.
    """

    _NEXT, _KIND, _CELL, _PORTS = range(2, 6)

    def __init__(self, k: Code, ws: Value, reports: Reports, span: Span) -> None:
        self.k, self.ws, self.reports, self.span = k, ws, reports, span
        self.named: dict[Dim, Variable] = {}
        """Each size of the inputs that is not a number, as it was first seen, or -1."""
        self._top = k.variable(0)
        self._kinds: dict[Hashable, int] = {}
        self._bodies: list[tuple[Callable[[Value, Value], None], Span]] = []

    def fail(self, condition: Value, code: str, message: str, *numbers: Int) -> None:
        k = self.k
        with k.when(condition, False):
            for slot, word in enumerate([self.reports.site(code, message, self.span), *numbers]):
                k.store(self.ws, abi.FAULT + slot, word)
            k.give(1)

    def needed(self, block: Value) -> Value:
        self.fail(block < 0, "limit", abi.NO_MEMORY)
        return block

    def bytes_of(self, sizes: Sequence[Int], itemsize: int) -> Value:
        total = self.k.number(itemsize)
        for size in sizes:
            total = heap.times(self.k, total, self.k.number(size))
        return total

    def is_decided(self, size: Dim) -> Value | None:
        """Whether the inputs gave each name in it. None if they never could."""
        names = [Dim.of(name) for name in size.variables()]
        if size.unknown or any(name not in self.named for name in names):
            return None
        seen = (self.named[name].get() >= 0 for name in names)
        return functools.reduce(operator.and_, seen, self.k.number(1, dt.BOOL))

    def size(self, size: Dim) -> Value:
        def factor(one: Factor) -> Value:
            if not isinstance(one, Quotient | Least):
                return self.named[Dim.of(one)].get()
            left, right = self.size(one.left), self.size(one.right)
            return left.minimum(right) if isinstance(one, Least) else left // right

        terms = (math.prod(map(factor, ones), start=times) for ones, times in size.terms or ())
        return self.k.number(sum(terms))

    def later(
        self, kind: Hashable, body: Callable[[Value, Value], None], cell: Value, ports: Value
    ) -> None:
        """Has `body(cell, ports)` run. Its code is written once for each `kind`."""
        if kind not in self._kinds:
            self._kinds[kind] = len(self._bodies)
            self._bodies.append((body, self.span))
        job = self.needed(self.k.call(heap.allocate, self.ws, 8 * (self._PORTS + 1), 0))
        words: list[Int] = [self._top.get(), self._kinds[kind], cell, ports]
        for slot, word in enumerate(words, self._NEXT):
            self.k.store(job, slot, word)
        self._top.set(job)

    def work_off(self) -> None:
        k = self.k
        with k.forever():
            k.leave_if((job := self._top.get()) == 0)
            below, kind, cell, ports = (
                k.load(job, at) for at in range(self._NEXT, self._PORTS + 1)
            )
            self._top.set(below)
            k.call(heap.release, self.ws, job)
            for number, (body, span) in enumerate(self._bodies):
                self.span = span
                with k.when(kind == number):
                    body(cell, ports)
