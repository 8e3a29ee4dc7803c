"""A constant that is stored in fewer bits than it is computed in.

Its meaning is `widened()`, an ordinary array. So code that does not know of it gives the right
numbers, and code that does can keep it small.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.immutable import immutable
from relayish.ir import dtypes as dt
from relayish.ir import frozen

PARTS = ("scale", "zero")
FEWEST_PER_SCALE = 4  # with more scales than this allows, float32 is no larger


@immutable(slots=True, eq=False)
class Quantized:
    """`(codes - zero) * scale`, as float32. Integer codes with no scale are int32.

    `scale` and `zero` have the rank of `codes`, and a size of 1 wherever they do not vary. With
    `rounds`, a product with this constant rounds its other operand to 8 bits.
    """

    codes: np.ndarray
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None
    rounds: bool = False

    @property
    def stored(self) -> dt.Element:
        return dt.of(self.codes.dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(dt.FLOAT32 if self.stored.is_float or self.scale is not None else dt.INT32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return self.codes.size

    @property
    def parts(self) -> dict[str, np.ndarray]:
        """The arrays beside the codes."""
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    @property
    def channels(self) -> set[int]:
        """The axes along which the scale or the zero varies."""
        return {axis for x in self.parts.values() for axis, size in enumerate(x.shape) if size > 1}

    def widened(self) -> np.ndarray:
        values = self.codes.astype(self.dtype)
        if self.zero is not None:
            values -= self.zero.astype(self.dtype)
        if self.scale is not None:
            with np.errstate(over="ignore"):
                values *= self.scale
        return frozen.adopt(values)

    def __reduce__(self) -> Any:
        return quantized, (self.codes, self.scale, self.zero, self.rounds)


Stored = np.ndarray | Quantized


def quantized(codes: Any, scale: Any = None, zero: Any = None, rounds: bool = False) -> Quantized:
    """`scale` and `zero` broadcast against `codes`."""
    codes = frozen.freeze(codes)

    def beside(part: Any, dtype: str) -> np.ndarray:
        return frozen.freeze(_compact(np.broadcast_to(np.asarray(part, dtype), codes.shape)))

    scale = None if scale is None else beside(scale, dt.FLOAT32)
    return Quantized(codes, scale, beside(zero, dt.INT32) if np.any(zero) else None, rounds)


def symmetric(value: np.ndarray, over: Sequence[int], rounds: bool = False) -> Quantized:
    """As int8. The elements that differ only in the axes `over` share a scale."""
    largest = np.maximum(*(abs(f(value, tuple(over), keepdims=True)) for f in (np.min, np.max)))
    scale = np.where(largest > 0, np.maximum(largest / 127, np.finfo(np.float32).tiny), 1)
    codes = frozen.adopt(np.rint(value / scale).astype(np.int8, order="C"))
    return quantized(codes, scale, rounds=rounds)


def fault_in(codes: np.ndarray, scale: np.ndarray | None, zero: np.ndarray | None) -> str | None:
    """What is wrong with these, as a file or a user gave them."""
    stored = dt.of(codes.dtype)
    if (stored.is_float and scale is not None) or (scale is None and zero is not None):
        return "only integers take a scale, and only those with a scale a zero point"
    for name, part in zip(("scale", "zero point"), (scale, zero), strict=True):
        shape = () if part is None else np.shape(part)
        sizes = zip(shape[::-1], codes.shape[::-1], strict=False)
        if len(shape) > codes.ndim or any(own not in (1, size) for own, size in sizes):
            return f"a {name} of shape {list(shape)} does not fit {list(codes.shape)}"
    if zero is not None and not dt.holds(stored, zero):
        return f"a zero point does not fit in {stored}"
    return None if scale is None else fault_in_scale(scale)


def fault_in_scale(scale: np.ndarray) -> str | None:
    bad = np.asarray(scale)[~(np.isfinite(scale) & (scale > 0))]
    return f"a scale must be positive and finite, not {bad.flat[0]:g}" if bad.size else None


def same_bits(a: Stored, b: Stored) -> bool:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        pairs = zip((a.codes, *a.parts.values()), (b.codes, *b.parts.values()), strict=False)
        alike = (a.rounds, a.parts.keys()) == (b.rounds, b.parts.keys())
        return alike and all(frozen.same_bits(*pair) for pair in pairs)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and frozen.same_bits(a, b)


def widened(value: Any) -> Any:
    """A constant, or a tuple of them, with nothing quantized in it."""
    if type(value) is tuple:
        return tuple(map(widened, value))
    return value.widened() if isinstance(value, Quantized) else value


def rearranged(move: Callable[[Any], Any], source: Any) -> Any:
    """What `move`, which only moves elements, makes of one constant or of a tuple of them.

    The result is quantized if all of `source` is so alike, and its scales stay few.
    """
    given = source if type(source) is tuple else (source,)
    kinds = {(x.stored, x.dtype, x.rounds) if type(x) is Quantized else None for x in given}
    if len(kinds) != 1 or None in kinds:
        return move(widened(source))

    def moved(name: str, default: Any = None) -> Any:
        parts = [default if (part := getattr(x, name)) is None else part for x in given]
        if name != "codes" and all(part is default for part in parts):
            return None
        whole = tuple(np.broadcast_to(p, x.shape) for p, x in zip(parts, given, strict=True))
        return move(whole if given is source else whole[0])

    def made(codes: Any, scale: Any, zero: Any) -> Any:
        result = quantized(codes, scale, zero, given[0].rounds)
        most = max((part.size for part in result.parts.values()), default=1)
        small = result.ndim and most * FEWEST_PER_SCALE <= result.size
        return result if small else replace(result, codes=np.asarray(codes)).widened()[()]

    codes, *others = moved("codes"), moved("scale"), moved("zero", np.int32(0))
    if isinstance(codes, tuple | list):
        pieces = (other or [None] * len(codes) for other in others)
        return type(codes)(map(made, codes, *pieces))
    return made(codes, *others)


def joined(parts: Sequence[Stored], axis: int) -> Stored:
    made: Stored = rearranged(functools.partial(np.concatenate, axis=axis), tuple(parts))
    return made


def _compact(array: np.ndarray) -> np.ndarray:
    """With a size of 1 on each axis along which it does not vary."""
    axes = sorted(range(array.ndim), key=lambda axis: array.strides[axis] != 0)
    for axis in axes:
        first = array[(*[slice(None)] * axis, slice(1))]
        if not array.strides[axis] or np.all(array == first):
            array = first
    return array
