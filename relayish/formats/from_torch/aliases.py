"""What each of the example's tensors stands for in the model.

A tensor that depends on no input is a constant, and torch alone computes it. The IR has no
mutation, so a write gives the tensor that owns the memory a new value, and its views are then
derived from that again.

No activation is kept alive: an entry lasts as long as its tensor's memory does.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from relayish import ops
from relayish.formats.from_torch.quantized import stored_of
from relayish.formats.importing import Builder, Traced
from relayish.ir import dtypes as dt

DTYPES = {
    torch.float32: dt.FLOAT32, torch.float64: dt.FLOAT64, torch.int32: dt.INT32,
    torch.int64: dt.INT64, torch.bool: dt.BOOL, torch.float16: dt.FLOAT32,
    torch.bfloat16: dt.FLOAT32, torch.complex64: dt.COMPLEX64, torch.complex128: dt.COMPLEX128,
}  # fmt: skip
HALVES = {torch.float16: dt.FLOAT16, torch.bfloat16: dt.BFLOAT16}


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
        hint = "the dtypes are the four floats, int32, int64, bool, complex64 and complex128"
        raise Refused(f"{tensor.dtype} is not supported", hint, "dtype-mismatch")
    return DTYPES[tensor.dtype]


def _is_dense(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def memory_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata) if _is_dense(tensor) else id(tensor)


def hollow(leaf: Any) -> Any:
    """A tensor of the same shape and dtype that takes no memory, for a rule to keep."""
    if not isinstance(leaf, torch.Tensor) or not _is_dense(leaf) or leaf.dtype not in DTYPES:
        return leaf
    return _hollow(tuple(leaf.shape), leaf.dtype)


@functools.lru_cache(maxsize=256)
def _hollow(shape: tuple[int, ...], dtype: Any) -> Any:
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device="cpu")


def count(sizes: Any) -> Any:
    return functools.reduce(operator.mul, sizes) if len(sizes) else 1


def updated(b: Builder, whole: Traced, part: Callable[[Traced], Any], new: Any) -> Traced:
    """`whole` with `new` in place of the elements that `part` picks from it."""
    sizes = b.sizes(whole)
    positions = part(b.value(ops.reshape(ops.arange(count(sizes)), sizes)))
    return b.value(ops.reshape(ops.scatter(ops.ravel(whole), positions, new), sizes))


@dataclass(eq=False)
class Slot:
    tensor: Callable[[], Any]
    """Gives None once Python has dropped the tensor, though others may still share its memory."""
    depth: int
    """How many branches and loops it was made inside."""
    number: int
    """How many were made before it."""
    name: str = "constant"
    value: Traced | None = None
    parent: Slot | None = None
    derive: Callable[[Traced], Traced] | None = None
    """For a view: its value from its parent's."""
    writes: int = 0
    """For an owner, the number of writes so far. For a view, the number that `value` reflects."""
    lost: bool = False
    memory: Callable[[], Any] = lambda: None
    geometry: tuple[Any, ...] = ()
    copy: tuple[int, Traced] | None = None
    """For a constant: its contents, as they were after that number of writes."""

    def contents(self) -> Any:
        if (tensor := self.tensor()) is not None:
            return tensor
        (dtype, shape, strides, offset), memory = self.geometry, self.memory()
        return torch.empty(0, dtype=dtype, device=memory.device).set_(
            memory, offset, shape, strides
        )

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


class Aliases:
    def __init__(self, b: Builder, weights: Mapping[str, Any]) -> None:
        self.b, self.depth, self.count = b, 0, 0
        self._slots = weakref.WeakValueDictionary[int, Slot]()
        self._by_memory = weakref.WeakKeyDictionary[Any, list[Slot]]()
        self._sparse: list[Slot] = []
        self.weight_in = {memory_of(tensor): name for name, tensor in weights.items()}
        for name, tensor in weights.items():
            if id(tensor) not in self._slots:
                # torch cannot swap a parameter that has a weak reference.
                self.add(tensor, name=name).tensor = _held(tensor)

    def add(self, tensor: Any, **fields: Any) -> Slot:
        slot = self._slots[id(tensor)] = Slot(weakref.ref(tensor), self.depth, self.count, **fields)
        self.count += 1
        slot.writes = slot.owner.writes
        if _is_dense(tensor):
            memory = tensor.untyped_storage()
            slot.memory, slot.geometry = weakref.ref(memory), _geometry(tensor)
            self._by_memory.setdefault(memory, []).append(slot)
        else:
            self._sparse.append(slot)
        return slot

    def slot(self, tensor: Any) -> Slot:
        """A tensor that no traced call made is a constant, unless it is another one's memory."""
        if (known := self._slots.get(id(tensor))) and known.tensor() is tensor:
            return known
        sharing = self._by_memory.get(tensor.untyped_storage(), []) if _is_dense(tensor) else []
        for other in sharing:
            if other.geometry == _geometry(tensor):
                return self.add(tensor, name=other.name, parent=other, derive=lambda same: same)
        return self.add(tensor, parent=sharing[0].owner if sharing else None)

    def read(self, slot: Slot) -> Traced:
        writes = slot.owner.writes
        if any(link.lost for link in slot.chain()):
            raise Lost
        if not slot.traced:
            if slot.copy is None or slot.copy[0] != writes:
                element_of(tensor := slot.contents())
                slot.copy = writes, self._constant(tensor, slot.name)
            return slot.copy[1]
        if slot.value is not None and slot.writes == writes:
            return slot.value
        assert slot.parent is not None
        return _derive(slot, self.read(slot.parent))

    def _constant(self, tensor: Any, name: str) -> Traced:
        if stored := stored_of(tensor):
            return self.b.constant(stored, name)
        bits = tensor.detach().view(torch.int16) if tensor.dtype in HALVES else tensor
        array = np.array(bits.numpy(force=True), order="C")
        return self.b.stored(
            array if bits is tensor else array.view(HALVES[tensor.dtype].numpy), name
        )

    def write(self, slot: Slot, new: Traced, before: Traced) -> None:
        """`before` is what the owner of the memory held."""
        owner = slot.owner
        if owner.depth < self.depth:
            message = "a branch or a loop body cannot change an outer tensor in place"
            raise Refused(message, "change a .clone() of it, and return that")
        if slot is not owner:
            views = list(slot.chain())[-2::-1]

            def part(whole: Traced) -> Traced:
                return functools.reduce(lambda value, view: _derive(view, value), views, whole)

            owner.value = updated(self.b, before, part, new)
        owner.writes += 1
        slot.value, slot.writes = new, owner.writes


def _held(tensor: Any) -> Callable[[], Any]:
    return lambda: tensor


def _derive(view: Slot, parent: Traced) -> Traced:
    if view.derive is None:
        raise Refused("this tensor shares its memory with another, in a way that is not supported")
    return view.derive(parent)


def _geometry(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
