"""What each of the example's tensors stands for in the model.

A tensor that depends on no input is a constant, and torch alone computes it. The IR has no
mutation, so a write gives the tensor that owns the memory a new value, and its views are then
derived from that again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from relayish import ops
from relayish.formats.importing import Builder, Value

DTYPES = {
    torch.float32: "float32", torch.float64: "float64", torch.int32: "int32",
    torch.int64: "int64", torch.bool: "bool",
}  # fmt: skip


class Refused(Exception):
    """The model does something that the IR cannot. The tracer adds where."""

    def __init__(
        self, message: str, hint: str | None = None, code: str = "unsupported-operator"
    ) -> None:
        self.message, self.hint, self.code = message, hint, code


class Lost(Exception):
    """An operand comes from a call that has been refused already."""


def element_of(tensor: Any) -> str:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise Refused("sparse, nested and meta tensors are not supported")
    if tensor.dtype not in DTYPES:
        hint = "the dtypes are float32, float64, int32, int64 and bool"
        if tensor.is_floating_point():
            hint = "convert the module and the example with .float()"
        raise Refused(f"{tensor.dtype} is not supported", hint, "dtype-mismatch")
    return DTYPES[tensor.dtype]


def memory_of(tensor: Any) -> int:
    plain = tensor.layout == torch.strided
    return int(tensor.untyped_storage()._cdata) if plain else id(tensor)


def count(sizes: Any) -> Any:
    return functools.reduce(operator.mul, sizes) if len(sizes) else 1


def updated(b: Builder, whole: Value, part: Callable[[Value], Any], new: Any) -> Value:
    """`whole` with `new` in place of the elements that `part` picks from it."""
    sizes = b.sizes(whole)
    positions = part(b.value(ops.reshape(ops.arange(count(sizes)), sizes)))
    return b.value(ops.reshape(ops.scatter(ops.ravel(whole), positions, new), sizes))


@dataclass(eq=False)
class Slot:
    tensor: Any
    depth: int
    """How many branches and loops it was made inside."""
    name: str = "constant"
    value: Value | None = None
    parent: Slot | None = None
    derive: Callable[[Value], Value] | None = None
    """For a view: its value from its parent's."""
    writes: int = 0
    """For an owner, the number of writes so far. For a view, the number that `value` reflects."""
    lost: bool = False

    def chain(self) -> Iterator[Slot]:
        slot: Slot | None = self
        while slot is not None:
            yield slot
            slot = slot.parent

    @property
    def owner(self) -> Slot:
        return list(self.chain())[-1]

    @property
    def traced(self) -> bool:
        return any(slot.value is not None or slot.lost for slot in self.chain())


class Ledger:
    def __init__(self, b: Builder, weights: Mapping[str, Any]) -> None:
        self.b, self.depth = b, 0
        self._slots: dict[int, Slot] = {}
        self._by_memory: dict[int, list[Slot]] = {}
        self._constants: dict[Slot, tuple[int, Value]] = {}
        self.weight_in = {memory_of(tensor): name for name, tensor in weights.items()}
        for name, tensor in weights.items():
            if id(tensor) not in self._slots:
                self.add(tensor, name=name)

    def add(self, tensor: Any, **fields: Any) -> Slot:
        slot = self._slots[id(tensor)] = Slot(tensor, self.depth, **fields)
        slot.writes = slot.owner.writes
        self._by_memory.setdefault(memory_of(tensor), []).append(slot)
        return slot

    def slot(self, tensor: Any) -> Slot:
        """A tensor that no traced call made is a constant, unless it is another one's memory."""
        if id(tensor) in self._slots:
            return self._slots[id(tensor)]
        sharing = self._by_memory.get(memory_of(tensor), [])
        for other in sharing:
            if _geometry(other.tensor) == _geometry(tensor):
                return self.add(tensor, name=other.name, parent=other, derive=lambda same: same)
        return self.add(tensor, parent=sharing[0].owner if sharing else None)

    def read(self, slot: Slot) -> Value:
        writes = slot.owner.writes
        if any(link.lost for link in slot.chain()):
            raise Lost
        if not slot.traced:
            if self._constants.get(slot, (None,))[0] != writes:
                element_of(slot.tensor)
                array = np.array(slot.tensor.numpy(force=True), order="C")
                self._constants[slot] = writes, self.b.constant(array, slot.name)
            return self._constants[slot][1]
        if slot.value is not None and slot.writes == writes:
            return slot.value
        assert slot.parent is not None
        return _derive(slot, self.read(slot.parent))

    def write(self, slot: Slot, new: Value, before: Value) -> None:
        """`before` is what the owner of the memory held."""
        owner = slot.owner
        if owner.depth < self.depth:
            message = "a branch or a loop body cannot change an outer tensor in place"
            raise Refused(message, "change a .clone() of it, and return that")
        if slot is not owner:
            views = list(slot.chain())[-2::-1]

            def part(whole: Value) -> Value:
                return functools.reduce(lambda value, view: _derive(view, value), views, whole)

            owner.value = updated(self.b, before, part, new)
        owner.writes += 1
        slot.value, slot.writes = new, owner.writes


def _derive(view: Slot, parent: Value) -> Value:
    if view.derive is None:
        raise Refused("this tensor shares its memory with another, in a way that is not supported")
    return view.derive(parent)


def _geometry(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
