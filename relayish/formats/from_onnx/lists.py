"""How an ONNX sequence is held.

As a value it is a list with the last item first, so that appending takes constant time. While the
importer still knows its items, or the tensor whose slices they are, it is a `Listed`: reading an
item then needs no list at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relayish import ops
from relayish.formats.importing import Builder, Traced
from relayish.ir.lists import element_of


class Listed:
    def emit(self, b: Builder) -> Traced:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Items(Listed):
    items: tuple[Traced, ...]

    def emit(self, b: Builder) -> Traced:
        return b.value(b.join(*self.items[::-1]) if self.items else [])


@dataclass(frozen=True, eq=False)
class Slices(Listed):
    """The slices of `whole` along its first axis."""

    whole: Traced

    def emit(self, b: Builder) -> Traced:
        return b.value(ops.unstack(self.whole, reverse=True))


def emitted(b: Builder, values: Sequence[Any]) -> list[Traced]:
    return [value.emit(b) if isinstance(value, Listed) else value for value in values]


def is_sequence(value: Any) -> bool:
    return isinstance(value, Listed) or element_of(value.type) is not None


def turned(b: Builder, value: Any) -> Traced:
    """A value on its way in or out of the model, where a list is in its own order."""
    (value,) = emitted(b, [value])
    return b.value(ops.unstack(value, reverse=True)) if is_sequence(value) else value
