"""The table of layers, and what a layer's rule is given to build with.

A rule is a function of a `Call`, the layer's inputs, and its options and call keywords by Keras's
names. Its signature is the list of what it supports: `survey` refuses any other that is set.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from relayish import ops
from relayish.formats.from_keras.description import Layer
from relayish.formats.importing import Builder, Traced
from relayish.formats.importing.state import State
from relayish.ir import dtypes as dt

F = TypeVar("F", bound=Callable[..., Any])
Options = Mapping[str, Any]
Slots = Callable[[Options], Sequence[str]]
Masks = Literal["keep", "keep in 3", "drop", "own"]
DTYPES: dict[str, str] = {
    **{name: name for name in (dt.FLOAT32, dt.FLOAT64, dt.INT32, dt.INT64, dt.BOOL)},
    **dict.fromkeys(("float16", "bfloat16"), dt.FLOAT32),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), dt.INT32),
    "uint32": dt.INT64,
}
"""What holds each of Keras's dtypes."""


@dataclass(frozen=True)
class Rule:
    """`slots` names the weights, in the order saved. `choices` limits the values of options.

    `masks` says whether outputs keep the first input's mask, perhaps only in Keras 3, or have one
    that the rule gave them.
    """

    function: Callable[..., Any]
    slots: Slots
    masks: Masks
    choices: Mapping[str, Sequence[Any]]
    takes: frozenset[str]


RULES: dict[str, Rule] = {}


def rule(
    *kinds: str, slots: Slots = lambda _: (), masks: Masks = "drop", **choices: Sequence[Any]
) -> Callable[[F], F]:
    def register(function: F) -> F:
        takes = frozenset(list(inspect.signature(function).parameters)[1:])
        RULES.update(dict.fromkeys(kinds, Rule(function, slots, masks, choices, takes)))
        return function

    return register


def ranked(*patterns: str) -> list[str]:
    return [pattern.format(f"{rank}D") for pattern in patterns for rank in (1, 2, 3)]


def with_bias(*kernels: str) -> Slots:
    return lambda options: [*kernels, "bias"] if options.get("use_bias", True) else kernels


class Masked(Traced):
    """A value with Keras's mask: a bool for each of its rows, or None if all count.

    `narrow` is its dtype in Keras, if the model holds it in a wider one.
    """

    __slots__ = ("mask", "narrow")

    def __init__(self, value: Traced, mask: Traced | None, narrow: str | None = None) -> None:
        super().__init__(value.atom, value._folder)
        self.mask = mask
        self.narrow: str | None = narrow or narrow_of(value)


def narrow_of(x: Any) -> str | None:
    return x.narrow if isinstance(x, Masked) else None


@dataclass
class Call:
    """One use of a layer. `apply` runs a layer inside it."""

    b: Builder
    layer: Layer
    release: tuple[int, int]
    apply: Callable[..., Any]
    made: dict[tuple[int, str], Traced] = field(default_factory=dict)
    state: State = field(default_factory=State)

    @property
    def version(self) -> int:
        return self.release[0]

    @property
    def hands_masks_on(self) -> bool:
        """Whether recurrent layers and TimeDistributed give their outputs a mask."""
        return self.release < (3, 16)

    @property
    def dtype(self) -> str:
        return dt.FLOAT64 if self.layer.policy == dt.FLOAT64 else dt.FLOAT32

    @property
    def spatial(self) -> int:
        """The number in a name such as Conv2D."""
        return next(int(letter) for letter in self.layer.kind if letter.isdigit())

    def of(self, part: Layer) -> Call:
        return Call(self.b, part, self.release, self.apply, self.made)

    def floats(self, x: Any) -> Traced:
        """As the dtype that the layer computes in."""
        value = self.b.value(x)
        return value if value.element == self.dtype else self.b.value(ops.astype(x, self.dtype))

    def array(self, slot: str, *shape: int | None) -> np.ndarray:
        """A weight as it was saved. A `shape` is checked, but not where it has None."""
        found = self.layer.weights[slot]
        fits = found.ndim == len(shape) and all(
            map(lambda a, b: b in (a, None), found.shape, shape)
        )
        if shape and not fits:
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"its {slot} has the shape {list(found.shape)}, not [{wanted}]")
        return found

    def constant(self, name: str, array: Any) -> Traced:
        """Made once, however often the layer is called."""
        key = id(self.layer.weights), name
        if key not in self.made:
            dense = np.asarray(array, self.dtype, order="C")
            self.made[key] = self.b.constant(dense, f"{self.layer.path}/{name}")
        return self.made[key]

    def weight(self, slot: str, *shape: int | None) -> Any:
        """None if the layer has none of this name."""
        return self.constant(slot, self.array(slot, *shape)) if slot in self.layer.weights else None

    def masked(self, x: Any, mask: Any) -> Masked:
        return Masked(self.b.value(x), None if mask is None else self.b.value(mask))

    def mask(self, x: Any, given: Any = None) -> Any:
        """The mask that was passed by keyword, or else the one that came with `x`."""
        found = given if given is not None else x.mask if isinstance(x, Masked) else None
        if found is None or self.b.value(found).element == dt.BOOL:
            return found
        return self.b.value(ops.not_equal(found, 0))
