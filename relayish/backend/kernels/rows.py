"""Elementwise operators and reductions along the last axis, a row at a time while it is in cache.

A row takes one loop, and one more after each reduction that something waits for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.strided import Step, Strided, offset_of
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt

REDUCTIONS = ("sum", "max", "min", "max_or_lowest")
_NEVER_NEGATIVE = ("exp", "abs", "square", "sigmoid")
_RUN = 16  # vectors that are summed in their own dtype, where nothing can cancel


@dataclass(frozen=True)
class Rows(Strided):
    """As `Map`, but a step may be one of REDUCTIONS. An operand whose last stride is 0 has one
    value for each row. One more argument is the address of room for the `kept` rows of each
    part: a word an element, and 16 more."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def arity(self) -> int:
        return super().arity + 1

    @property
    def inputs(self) -> int:
        return len(self.operands) - len(self.results)

    def sources(self, number: int) -> list[int]:
        step = self.steps[number - self.inputs] if number >= self.inputs else None
        return [arg for arg in step.args if isinstance(arg, int)] if step else []

    def reduces(self, number: int) -> bool:
        return number >= self.inputs and self.steps[number - self.inputs].op in REDUCTIONS

    @cached_property
    def varies(self) -> list[bool]:
        """For each value, whether it changes along a row."""
        found = [bool(o.strides) and o.strides[-1] != 0 for o in self.operands[: self.inputs]]  # type: ignore[index]
        for number in range(self.inputs, self.inputs + len(self.steps)):
            found.append(not self.reduces(number) and any(found[a] for a in self.sources(number)))
        return found

    @cached_property
    def phases(self) -> list[int]:
        """For each value, how many loops must have ended before it is known."""
        found = [0] * self.inputs
        for number in range(self.inputs, self.inputs + len(self.steps)):
            latest = max((found[a] for a in self.sources(number)), default=0)
            found.append(latest + self.reduces(number))
        return found

    def is_whole_row(self, output: int) -> bool:
        strides = self.operands[self.inputs + output].strides
        return bool(strides) and strides[-1] != 0  # type: ignore[index]

    def wanted(self, phase: int) -> list[int]:
        """The values that the loop of this phase reduces or writes."""
        everything = range(len(self.phases))
        summed = [self.sources(n)[0] for n in everything if self.reduces(n)]
        written = [n for i, n in enumerate(self.results) if self.is_whole_row(i)]
        return [n for n in (*summed, *written) if self.phases[n] == phase]

    @cached_property
    def kept(self) -> list[int]:
        """The values that one loop leaves for a later one, as they cost more than a load."""
        computed: set[int] = set()
        kept: set[int] = set()
        for phase in range(max(self.phases) + 1):
            now, stack = set[int](), self.wanted(phase)
            while stack:
                if (number := stack.pop()) in now or not self.varies[number]:
                    continue
                if number in computed and not self._is_cheap(number):
                    kept.add(number)
                else:
                    now.add(number)
                    stack += self.sources(number)
            computed |= now
        return sorted(kept)

    def _is_cheap(self, number: int) -> bool:
        if number < self.inputs:
            return True
        simple = self.steps[number - self.inputs].op in ("add", "subtract", "multiply")
        varying = [a for a in self.sources(number) if self.varies[a]]
        return simple and len(varying) == 1 and varying[0] < self.inputs

    def is_never_negative(self, number: int) -> bool:
        if number < self.inputs:
            return False
        step = self.steps[number - self.inputs]
        return step.op in _NEVER_NEGATIVE or (step.op == "multiply" and len(set(step.args)) == 1)

    def emit(self, k: Code, *args: Value) -> None:
        sizes, places = self.unpack(iter(args))
        with k.nest(sizes[:-1], shared=True) as outer:
            row = _Row(self, k, sizes[-1], outer, places, args[-1])
            for phase in range(max(self.phases) + 1):
                row.run(phase)


class _Row:
    def __init__(
        self,
        kernel: Rows,
        k: Code,
        length: Int,
        outer: Sequence[Value],
        places: Sequence[tuple[Value, list[Int]]],
        scratch: Value,
    ) -> None:
        self.kernel, self.k, self.length, self.scratch = kernel, k, length, scratch
        self.lanes = kernel.vectors.lanes(
            max(4, *(dt.of(o.dtype).itemsize for o in kernel.operands))
        )
        self.places = [
            (address, offset_of(outer, strides[:-1]), strides[-1]) if strides else (address, 0, 0)
            for address, strides in places
        ]
        self.steady: dict[int, Value] = {}
        self.saved: dict[int, str] = {}

    def step(self, number: int, known: dict[int, Value], lanes: int) -> Value:
        return self.kernel.steps[number - self.kernel.inputs].apply(self.k, known, lanes)

    def settle(self, phase: int) -> None:
        """Compute what is now known and is the same along the row."""
        kernel, k = self.kernel, self.k
        for number, when in enumerate(kernel.phases):
            if when != phase or kernel.varies[number] or number in self.steady:
                continue
            if number >= kernel.inputs:
                self.steady[number] = self.step(number, self.steady, 0)
                continue
            operand, (address, first, _) = kernel.operands[number], self.places[number]
            self.steady[number] = (
                address.from_word(operand.dtype)
                if operand.strides is None
                else k.load(address, first, operand.dtype)
            )
        for output, number in enumerate(kernel.results):
            if kernel.phases[number] == phase and not kernel.is_whole_row(output):
                address, first, _ = self.places[kernel.inputs + output]
                k.store(address, first, self.steady[number])

    def room(self, number: int) -> Value:
        words = (self.k.number(self.length) + 16) & -16
        kept = self.kernel.kept
        return self.scratch + words * (self.k.part * len(kept) + kept.index(number)) * 8

    def value(self, number: int, known: dict[int, Value], at: Value, mask: Value | None) -> Value:
        kernel, k = self.kernel, self.k
        if number in known:
            return known[number]
        if not kernel.varies[number]:
            made = self.steady[number].splat(self.lanes)
        elif number in self.saved:
            made = k.load(self.room(number), at, self.saved[number], self.lanes)
        elif number < kernel.inputs:
            address, first, stride = self.places[number]
            dtype = kernel.operands[number].dtype
            made = k.load(address, at * stride + first, dtype, self.lanes, mask, stride)
        else:
            for source in kernel.sources(number):
                self.value(source, known, at, mask)
            made = self.step(number, known, self.lanes)
            if number in kernel.kept:
                k.store(self.room(number), at, made)
        known[number] = made
        return made

    def run(self, phase: int) -> None:
        kernel, k = self.kernel, self.k
        self.settle(phase)
        if not (wanted := kernel.wanted(phase)):
            return
        totals = {
            number: _Total(k, step, self.lanes, kernel.is_never_negative(kernel.sources(number)[0]))
            for number, step in enumerate(kernel.steps, kernel.inputs)
            if kernel.reduces(number) and kernel.phases[number] == phase + 1
        }
        length, run = k.number(self.length), _RUN * self.lanes
        if not any(total.in_runs for total in totals.values()):
            run = 1 << 60
        with k.loop(length, step=run) as start:
            for at, mask in k.chunks(length.minimum(start + run), self.lanes, start):
                known: dict[int, Value] = {}
                for number in wanted:
                    self.value(number, known, at, mask)
                for number, total in totals.items():
                    total.add(known[kernel.sources(number)[0]], mask)
                for output, number in enumerate(kernel.results):
                    if kernel.phases[number] == phase and kernel.is_whole_row(output):
                        address, first, stride = self.places[kernel.inputs + output]
                        k.store(address, at * stride + first, known[number], mask, stride)
            for total in totals.values():
                total.end_run()
        self.saved.update((n, known[n].dtype) for n in kernel.kept if n in known)
        self.steady.update((number, total.result()) for number, total in totals.items())


class _Total:
    """A reduction of floats under way. Sums are in 64 bits, as in `axis.Reduce`."""

    def __init__(self, k: Code, step: Step, lanes: int, never_negative: bool) -> None:
        assert step.dtype is not None
        self.op, self.dtype, self.sums = step.op, step.dtype, step.op == "sum"
        self.in_runs = self.sums and never_negative
        self.nothing = 0.0 if self.sums else math.inf if step.op == "min" else -math.inf
        self.near = k.variable(k.number(self.nothing, self.dtype, lanes))
        self.wide = k.variable(k.number(0, dt.FLOAT64, lanes))
        self.unordered = k.variable(k.number(0, dt.BOOL, lanes))

    def better(self, a: Value, b: Value) -> Value:
        return ((a < b) if self.op == "min" else (a > b)).select(a, b)

    def add(self, value: Value, mask: Value | None) -> None:
        value = value if mask is None else mask.select(value, self.nothing)
        if self.in_runs:
            self.near.set(self.near.get() + value)
        elif self.sums:
            self.wide.set(self.wide.get() + value.astype(dt.FLOAT64))
        else:
            self.near.set(self.better(value, self.near.get()))
            self.unordered.set(self.unordered.get() | (value != value))

    def end_run(self) -> None:
        if self.in_runs:
            self.wide.set(self.wide.get() + self.near.get().astype(dt.FLOAT64))
            self.near.set(0)

    def result(self) -> Value:
        if self.sums:
            return self.wide.get().fold(Value.__add__).astype(self.dtype)
        best = self.near.get().fold(self.better)
        return self.unordered.get().any().select(best.of(math.nan), best)
