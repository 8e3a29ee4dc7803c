"""The geometry that convolution and pooling share: a window that slides along spatial axes.

The arithmetic is written once, for sizes that are numbers (the NumPy meaning), `Dim`s (the type
rule) or graph nodes (the expansion).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relayish.immutable import immutable
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import Node
from relayish.ops.create import arange
from relayish.ops.elementwise import maximum
from relayish.ops.indexing import take
from relayish.ops.record import Context, Fault, is_int, is_ints
from relayish.ops.view import SHORT_AXIS, along, moveaxis, sliding_window_view

PADDINGS = ("valid", "same", "same_lower")


def larger(a: Any, b: Any) -> Any:
    if isinstance(a, Node) or isinstance(b, Node):
        return maximum(a, b)
    return Dim.of(a).max(b) if isinstance(a, Dim) or isinstance(b, Dim) else max(a, b)


def smaller(a: Any, b: Any) -> Any:
    return a + b - larger(a, b)


def is_counts(value: Any, least: int = 1) -> bool:
    """One number for every spatial axis, or one for each."""
    numbers = value if isinstance(value, tuple) else (value,)
    return is_ints(numbers) and all(n >= least for n in numbers)


def is_padding(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(is_counts(item, 0) and (is_int(item) or len(item) == 2) for item in value)
    return value in PADDINGS or is_counts(value, 0)


def each_axis(value: Any, count: int) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,) * count


@immutable()
class Slide:
    """How a window of `taps` elements moves along an axis of `size`."""

    size: Any
    taps: Any
    stride: int
    dilation: int
    padding: Any
    ceil: bool = False

    @property
    def span(self) -> Any:
        return (self.taps - 1) * self.dilation + 1

    def shared_out(self, total: Any) -> tuple[Any, Any]:
        """The padding before and after, where `total` is what "same" has to place."""
        if self.padding == "valid":
            return 0, 0
        if not isinstance(self.padding, str):
            before, after = each_axis(self.padding, 2)
            return before, after
        less = total // 2
        return (less, total - less) if self.padding == "same" else (total - less, less)

    @property
    def edges(self) -> tuple[Any, Any]:
        if self.stride == 1:
            return self.shared_out(self.span - 1)
        last = (self.size - 1) // self.stride * self.stride
        return self.shared_out(larger(last + self.span - self.size, 0))

    @property
    def padded(self) -> Any:
        before, after = self.edges
        return self.size + before + after

    @property
    def count(self) -> Any:
        """The number of windows. Below 1, the axis is too short."""
        if self.padding in ("same", "same_lower"):
            return (self.size + (self.stride - 1)) // self.stride
        whole = (self.padded - self.span + self.stride) // self.stride
        if not self.ceil or self.stride == 1:
            return whole
        # A last window may hang over the end, but it may not start in the padding.
        hanging = (self.padded - self.span + 2 * self.stride - 1) // self.stride
        starts = (self.size + self.edges[0] + (self.stride - 1)) // self.stride
        return larger(whole, smaller(hanging, starts))

    @property
    def overhang(self) -> Any:
        """How far the last window reaches past the padding."""
        if not self.ceil or self.stride == 1:
            return 0
        return larger((self.count - 1) * self.stride + self.span - self.padded, 0)


def slides(sizes: Sequence[Any], taps: Sequence[Any], attrs: Mapping[str, Any]) -> list[Slide]:
    options = [each_axis(attrs[name], len(sizes)) for name in ("stride", "dilation", "padding")]
    return [
        Slide(size, width, stride, dilation, padding, attrs.get("ceil_mode", False))
        for size, width, stride, dilation, padding in zip(sizes, taps, *options, strict=True)
    ]


def spatial_rank(c: Context, x: ty.TensorType) -> int:
    """Check that the input has spatial axes, and that each attribute fits their number."""
    if x.rank < 3:
        message = f"the input must be [batch, channels, ...sizes], but has rank {x.rank}"
        c.fail("rank-mismatch", message, x.extent, hint="x[None] adds a batch axis")
    for name, value in c.attrs.items():
        if isinstance(value, tuple) and len(value) != x.rank - 2:
            message = f"`{name}` has {len(value)} items, for {x.rank - 2} spatial axes"
            hint = "uneven padding is a pair for each axis: ((before, after),)"
            c.fail("rank-mismatch", message, x.extent, hint=hint if name == "padding" else None)
    return x.rank - 2


def window_counts(c: Context, moves: Sequence[Slide]) -> list[Dim]:
    for move in moves:
        if move.count.value is not None and move.count.value < 1:
            c.fail("shape-mismatch", SHORT_AXIS.format(move.span, move.padded), move.size)
    return [move.count for move in moves]


def array_windows(x: np.ndarray, moves: Sequence[Slide], fill: Any, beyond: Any) -> np.ndarray:
    """[N, C, *sizes] as [N, C, *counts, *taps]. `fill` pads, and `beyond` lies past that."""
    for axis, move in enumerate(moves, 2):
        if move.count < 1:
            raise Fault("shape-mismatch", SHORT_AXIS.format(move.span, move.padded))
        for pair, value in ((move.edges, fill), ((0, move.overhang), beyond)):
            widths = [pair if i == axis else (0, 0) for i in range(x.ndim)]
            x = np.pad(x, widths, constant_values=value)
        x = np.lib.stride_tricks.sliding_window_view(x, move.span, axis)
        x = x[along(axis, slice(None, None, move.stride))][..., :: move.dilation]
    return x


def tap_positions(count: Any, move: Slide) -> Any:
    """[count, taps]: the position that each tap of each window reads."""
    return (arange(count) * move.stride)[:, None] + arange(move.taps) * move.dilation


def node_windows(x: Any, axis: int, move: Slide) -> Any:
    """The windows along one padded axis, with their taps as a new last axis."""
    if not isinstance(move.taps, int):
        # Reading at least one window makes an axis that is too short fail.
        return moveaxis(take(x, tap_positions(larger(move.count, 1), move), axis), axis + 1, -1)
    x = sliding_window_view(x, move.span, axis)
    if move.stride > 1:
        x = x[along(axis, slice(None, None, move.stride))]
    return x[..., :: move.dilation] if move.dilation > 1 else x
