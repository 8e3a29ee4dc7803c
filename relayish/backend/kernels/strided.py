"""Kernels that loop over a shape, with each operand at strides of its own.

Sizes and strides that are constant are part of the description. Each that is None comes as an
argument: first the sizes, then for each operand its address and its strides.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from relayish.backend.kernels import heap
from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.vectors import Value
from relayish.backend.target import Vectors
from relayish.ir import dtypes as dt
from relayish.ir.types import DType
from relayish.ops.record import REGISTRY

Sizes = tuple[int | None, ...]
_IN_CACHE = 1 << 14  # elements, which can be walked in any order
_SLOW = {"exp", "tanh", "sigmoid", "log", "log1p", "expm1", "erf", "sin", "cos", "power"}


@dataclass(frozen=True)
class Operand:
    """With no strides, a scalar that comes as a word."""

    dtype: str
    strides: Sizes | None


@dataclass(frozen=True)
class Step:
    """One operator. An argument is an earlier value's number, or a constant's dtype and word."""

    op: str
    args: tuple[int | tuple[str, int], ...]
    dtype: str | None = None

    def apply(
        self, k: Code, values: Sequence[Value] | Mapping[int, Value], lanes: int = 0
    ) -> Value:
        args = [
            values[a] if isinstance(a, int) else k.number(a[1]).from_word(a[0]).splat(lanes)
            for a in self.args
        ]
        lowering = REGISTRY[self.op].lanes
        assert lowering is not None
        return lowering(*args, **({"dtype": DType(self.dtype)} if self.dtype else {}))


def work_of(steps: Sequence[Step], operands: int) -> int:
    """About how many multiply-adds take as long as one element."""
    return 4 * operands + sum(20 if step.op in _SLOW else 1 for step in steps)


@dataclass(frozen=True)
class Strided(Kernel):
    vectors: Vectors
    sizes: Sizes
    operands: tuple[Operand, ...]

    @property
    def arity(self) -> int:
        return self.sizes.count(None) + sum(
            1 + (o.strides or ()).count(None) for o in self.operands
        )

    def unpack(self, args: Iterator[Value]) -> tuple[list[Int], list[tuple[Value, list[Int]]]]:
        def filled(sizes: Sizes) -> list[Int]:
            return [next(args) if size is None else size for size in sizes]

        return filled(self.sizes), [(next(args), filled(o.strides or ())) for o in self.operands]


def offset_of(indices: Sequence[Value], strides: Sequence[Int]) -> Any:
    return sum((index * stride for index, stride in zip(indices, strides, strict=True)), 0)


@dataclass(frozen=True)
class Map(Strided):
    """Runs `steps` on each element. The last operands take the values numbered in `results`, each
    in its own dtype.

    It gives 1 if an operator met a value that it cannot take.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def title(self) -> str:
        names = list(dict.fromkeys(step.op for step in self.steps))
        return "copy" if not names else names[0] if len(self.steps) == 1 else "fused"

    def emit(self, k: Code, *args: Value) -> None:
        sizes, places = self.unpack(iter(args))
        widest = max(4, *(dt.of(o.dtype).itemsize for o in self.operands))
        lanes = self.vectors.lanes(widest) if sizes else 0
        count = len(self.operands) - len(self.results)
        failed = k.variable(k.number(0, dt.BOOL))
        start, stop = k.portion(sizes[0], 4 * lanes) if len(sizes) == 1 else (0, 0)
        split, steady = self._interchange()

        def read(number: int, at: Sequence[Any], mask: Value | None) -> Value:
            operand, (address, strides) = self.operands[number], places[number]
            if operand.strides is None:
                return address.from_word(operand.dtype).splat(lanes)
            step = strides[-1] if strides else 1
            return k.load(address, offset_of(at, strides), operand.dtype, lanes, mask, step)

        def compute(at: Sequence[Value], mask: Value | None, held: Mapping[int, Value]) -> None:
            values = [held[n] if n in held else read(n, at, mask) for n in range(count)]
            for operator in self.steps:
                values.append(operator.apply(k, values, lanes))
            outputs = zip(self.results, self.operands[count:], places[count:], strict=True)
            for result, output, (address, strides) in outputs:
                value, step = values[result].astype(output.dtype), strides[-1] if strides else 1
                k.store(address, offset_of(at, strides), value, mask, step)
            while k.faults:
                fault = k.faults.pop()
                failed.set(failed.get() | (fault if mask is None else fault & mask).any())

        with k.nest(sizes[:split], shared=True) as outer:
            length, middle = sizes[-1] if sizes[1:] else stop, sizes[split:-1]
            for index, mask in k.chunks(length, lanes, start) if sizes else [(None, None)]:
                last = [] if index is None else [index]
                held = {n: read(n, [*outer, *[0] * len(middle), *last], mask) for n in steady}
                with k.nest(middle, shared=not outer) as inner:
                    compute([*outer, *inner, *last], mask, held)
        k.give(failed.get().to_word())

    def _interchange(self) -> tuple[int, list[int]]:
        """How many axes loop outside the last one, and the operands that the others leave alone.

        Where several operands hold one number for each channel, they then stay in registers.
        """
        for split in range(len(self.sizes) - 1):
            steady = [
                number
                for number, operand in enumerate(self.operands)
                if operand.strides and set(operand.strides[split:-1]) == {0}
            ]
            small = math.prod(size or math.inf for size in self.sizes[split:]) <= _IN_CACHE
            if small and len(steady) > 2:
                return split, steady
        return max(len(self.sizes) - 1, 0), []


@dataclass(frozen=True)
class Indexed(Strided):
    """Reads, sets or adds to a table at positions. The operands are positions, table and values.

    Three more arguments are the workspace, and the size and stride of the table's indexed axis.
    It gives 1 for a position out of range, and leaves that in the workspace.
    """

    mode: str

    @property
    def arity(self) -> int:
        return super().arity + 3

    def emit(self, k: Code, *args: Value) -> None:
        sizes, ((positions, position_strides), *places) = self.unpack(iter(args))
        ws, length, stride = args[-3:]
        dtype, known = self.operands[1].dtype, self.operands[0].strides
        # Where a position holds for a whole row, the row moves as vectors.
        lanes = self.vectors.lanes(max(4, dt.of(dtype).itemsize)) if known and known[-1] == 0 else 0
        with k.nest(sizes[:-1] if lanes else sizes) as outer:
            offset = offset_of(outer, position_strides[: len(outer)])
            position = k.load(positions, offset, self.operands[0].dtype).astype(dt.INT64)
            with k.when((position < -length) | (position >= length), False):
                k.store(ws, heap.FAULT_A, position)
                k.give(1)
            row = (position < 0).select(position + length, position) * stride
            for index, mask in k.chunks(sizes[-1], lanes) if lanes else [(None, None)]:
                at = outer if index is None else [*outer, index]
                table, values = (
                    (address, offset_of(at, strides) + shift, strides[-1] if lanes else 1)
                    for (address, strides), shift in zip(places, (row, 0), strict=True)
                )
                source, target = (table, values) if self.mode == "read" else (values, table)
                value = k.load(source[0], source[1], dtype, lanes, mask, source[2])
                if self.mode == "add":
                    value = value + k.load(target[0], target[1], dtype, lanes, mask, target[2])
                k.store(target[0], target[1], value.astype(self.operands[2].dtype), mask, target[2])
