"""One use of an operator, as its lowering sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from relayish.backend.builder import Builder
from relayish.backend.layout import Held, Tensor
from relayish.backend.words import Word
from relayish.ir import nodes as ir
from relayish.ir import types as ty


@dataclass
class Use:
    b: Builder
    expr: ir.Prim
    result: ty.Type
    lookup: Callable[[ir.Atom], Held]

    def type(self, operand: int) -> ty.TensorType:
        return ir.tensor_of(self.expr.args[operand])

    def value(self, operand: int) -> Any:
        return self.lookup(self.expr.args[operand])

    def tensor(self, operand: int) -> Tensor:
        return self.b.tensor(self.value(operand), self.type(operand).element)

    def axis(self) -> int:
        return int(self.expr.attrs["axis"]) % self.type(0).rank


Lowering = Callable[[Use], Held]
LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def joint_shape(b: Builder, operands: Sequence[tuple[Sequence[Word], Sequence[Any]]]) -> list[Word]:
    """The shape that operands broadcast to, each given as its shape and its type's sizes."""
    shape: list[Word | None] = [None] * max((len(sizes) for sizes, _ in operands), default=0)
    for sizes, declared in operands:
        for axis in range(-len(sizes), 0):
            if declared[axis] != 1:
                known = shape[axis]
                shape[axis] = sizes[axis] if known is None else b.same(known, sizes[axis])
    return [1 if size is None else size for size in shape]


def stretch(b: Builder, tensor: Tensor, declared: Sequence[Any], shape: Sequence[Word]) -> Tensor:
    """A view in `shape`. Only an axis whose declared size is 1 repeats; the others are checked."""
    strides: list[Word] = [0] * len(shape)
    for axis in range(-len(tensor.shape), 0):
        if declared[axis] != 1:
            b.same(tensor.shape[axis], shape[axis])
            strides[axis] = tensor.strides[axis]
    return replace(tensor, shape=tuple(shape), strides=tuple(strides), panels=None)
