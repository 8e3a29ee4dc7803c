"""Convolution and its transpose, in PyTorch's layouts.

Both expand to one matrix product, with channels last: the result is a view, so a chain of
convolutions copies whole runs of channels and never transposes in memory.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import prim
from relayish.ops.create import typed
from relayish.ops.indexing import scatter
from relayish.ops.padding import pad_axis, sizes
from relayish.ops.record import Context, Family, Fault, broadcast, define, is_int, public, shaped
from relayish.ops.view import along, broadcast_to, moveaxis, reshape, transpose
from relayish.ops.windows import (
    Slide,
    array_windows,
    each_axis,
    is_counts,
    is_padding,
    larger,
    node_windows,
    slides,
    spatial_rank,
    tap_positions,
    window_counts,
)

_MOST_TAPS = 49
_NO_OUTPUT = "the padding of this transposed convolution leaves an axis of size {}"
_NO_TAPS = "the kernel of a convolution cannot be empty"


def _operands(c: Context, layout: str) -> tuple[ty.TensorType, ty.TensorType]:
    if c.count not in (2, 3):
        c.fail("arity", "a convolution takes an input, a weight, and perhaps a bias")
    c.gives(c.dtype(*range(c.count), allowed=ty.FLOATS))
    x, weight = c.tensor(0), c.tensor(1)
    spatial_rank(c, x)
    if weight.rank != x.rank:
        message = f"the input and the weight differ in rank: {x.rank} and {weight.rank}"
        hint = f"the input is [batch, channels, ...sizes], and the weight {layout}"
        c.fail("rank-mismatch", message, x.extent, weight.extent, hint=hint)
    for taps in weight.shape[2:]:
        if taps == 0:
            c.fail("empty", _NO_TAPS, taps)
    groups = c.attrs["groups"]
    message = f"{weight.shape[0]} channels do not split into {groups} groups"
    c.multiple(weight.shape[0], Dim.of(groups), "uneven-split", message)
    return x, weight


def _channels_out(c: Context, channels: Dim) -> Dim:
    if c.count == 2:
        return channels
    bias = c.tensor(2)
    if bias.rank != 1:
        c.fail("rank-mismatch", "the bias must have one number for each channel", bias.extent)
    return c.same(channels, bias.shape[0], "the output channels and the size of the bias")


def _conv_rule(c: Context) -> ty.Type:
    x, weight = _operands(c, "[out, in / groups, ...kernel]")
    groups = c.attrs["groups"]
    wanted = weight.shape[1] if groups == 1 else weight.shape[1] * groups
    hint = "channels come first: try ops.moveaxis(x, -1, 1)" if x.shape[-1] == wanted else None
    what = "the channels of the input and of the weight" + " times `groups`" * (groups > 1)
    c.same(x.shape[1], wanted, what, hint)
    counts = window_counts(c, slides(x.shape[2:], weight.shape[2:], c.attrs))
    return shaped((x.shape[0], _channels_out(c, weight.shape[0]), *counts), x.dtype)


def _biased(result: np.ndarray, bias: Sequence[np.ndarray]) -> np.ndarray:
    return result + bias[0].reshape(result.shape[1], *[1] * (result.ndim - 2)) if bias else result


def _conv(x: Any, weight: Any, *bias: Any, groups: int, **attrs: Any) -> Any:
    if 0 in weight.shape[2:]:
        raise Fault("empty", _NO_TAPS)
    windows = array_windows(x, slides(x.shape[2:], weight.shape[2:], attrs), 0, 0)
    summed = ((1, *range(x.ndim, windows.ndim)), tuple(range(1, x.ndim)))
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    parts = [np.tensordot(part, kernels, summed) for part, kernels in pairs]
    return _biased(np.moveaxis(np.concatenate(parts, -1), -1, 1), bias)


def _grouped_product(rows: Any, matrices: Any, groups: int) -> Any:
    """[rows, groups, in] by [groups, in, out], as [rows, groups, out] or as a view of that."""
    if groups == 1:
        return rows[:, 0] @ matrices[0]
    return transpose(transpose(rows, (1, 0, 2)) @ matrices, (1, 0, 2))


def _term_rule(c: Context) -> ty.Type:
    c.gives(dtype := c.dtype(0, 1, 2, allowed=ty.NUMBERS))
    return shaped(broadcast(c, *(c.tensor(i).shape for i in range(3))), dtype)


# A term of a sum of products, which may be rounded once or twice.
define(
    "multiply_add", Family.ELEMENTWISE, _term_rule, lambda a, b, c: a * b + c, arity=3,
    allowed=ty.NUMBERS, native=True, lanes=lambda a, b, c: a.fma(b, c),
    expand=lambda a, b, c, types: a * b + c,
)  # fmt: skip


def _has_few_outputs(weight: ty.TensorType, moves: Sequence[Slide]) -> bool:
    """Too few to fill a vector, from channels enough to be worth a product for each tap."""
    out, inner, *taps = (size.value or math.inf for size in weight.shape)
    dense = all(move.stride == 1 for move in moves)
    return dense and out < 4 and 8 <= inner < math.inf and 1 < math.prod(taps) <= _MOST_TAPS


def _expand_conv(x: Any, weight: Any, *bias: Any, types: Any, groups: int, **attrs: Any) -> Any:
    batch, channels, *lengths = sizes(x, types[0])
    out, inner, *taps = sizes(weight, types[1])
    moves, rank = slides(lengths, taps, attrs), len(taps)
    x, shape = moveaxis(x, 1, -1), [batch, *lengths, channels]
    for axis, move in enumerate(moves, 1):
        x = pad_axis(x, shape, axis, *move.edges, typed(0, types[0].dtype))
    area, counts = math.prod(taps), [move.count for move in moves]
    if groups == 1 and _has_few_outputs(types[1], moves):
        # The taps become the columns of one product, and its shifted columns are added.
        matrix = reshape(moveaxis(weight, 0, -1), (inner, area * out))
        x = reshape(x @ matrix, (*shape[:-1], *taps, out))
        for axis, move in enumerate(moves, 1):
            x = node_windows(x, axis, move)
        shifted = (x[..., *at, :, *at] for at in itertools.product(*map(range, taps)))
        return moveaxis(functools.reduce(operator.add, [*shifted, *bias]), -1, 1)
    for axis, move in enumerate(moves, 1):
        x = node_windows(x, axis, move)
    depthwise = types[1].shape[:2] == (groups, 1) and types[0].shape[1] == groups > 1
    if depthwise and isinstance(area, int) and area <= _MOST_TAPS:
        # A matrix for each channel would be a single column; shifted products fill the vectors.
        kernels = moveaxis(weight, 0, -1)[0]
        first, *terms = ((x[..., *at], kernels[at]) for at in itertools.product(*map(range, taps)))
        result = prim("multiply_add", *first, *bias) if bias else operator.mul(*first)
        for term in terms:
            result = prim("multiply_add", *term, result)
        return moveaxis(result, -1, 1)
    total, kernel_axes = batch * math.prod(counts), range(rank + 3, 2 * rank + 3)
    if groups == 1:
        rows = reshape(moveaxis(x, rank + 1, -1), (total, area * inner))
        result = rows @ reshape(moveaxis(weight, 1, -1), (out, area * inner)).T
    else:
        x = reshape(x, (batch, *counts, groups, inner, *taps))
        x = transpose(x, (*range(rank + 2), *kernel_axes, rank + 2))
        matrices = reshape(moveaxis(weight, 1, -1), (groups, out // groups, area * inner)).mT
        result = _grouped_product(reshape(x, (total, groups, area * inner)), matrices, groups)
        result = reshape(result, (total, out))
    result = result + bias[0] if bias else result
    return moveaxis(reshape(result, (batch, *counts, out)), -1, 1)


def _kept(moves: Sequence[Slide], output_padding: Any) -> list[tuple[Any, Any]]:
    """For each axis of a transposed convolution: where the result starts, and its size."""
    found = []
    for move, extra in zip(moves, each_axis(output_padding, len(moves)), strict=True):
        before, after = move.shared_out(larger(move.span + extra - move.stride, 0))
        if move.padding in ("same", "same_lower"):
            found.append((before, move.size * move.stride))
        else:
            found.append((before, _reach(move) + extra - before - after))
    return found


def _reach(move: Slide) -> Any:
    return (move.size - 1) * move.stride + move.span


def _transpose_rule(c: Context) -> ty.Type:
    x, weight = _operands(c, "[in, out / groups, ...kernel]")
    c.same(x.shape[1], weight.shape[0], "the channels of the input and of the weight")
    moves = slides(x.shape[2:], weight.shape[2:], c.attrs)
    lengths = [size for _, size in _kept(moves, c.attrs["output_padding"])]
    for size, move in zip(lengths, moves, strict=True):
        if size.value is not None and size.value < 0:
            c.fail("shape-mismatch", _NO_OUTPUT.format(size), move.size)
    channels = _channels_out(c, weight.shape[1] * c.attrs["groups"])
    return shaped((x.shape[0], channels, *lengths), x.dtype)


def _conv_transpose(
    x: Any, weight: Any, *bias: Any, groups: int, output_padding: Any, **attrs: Any
) -> Any:
    if 0 in weight.shape[2:]:
        raise Fault("empty", _NO_TAPS)
    moves = slides(x.shape[2:], weight.shape[2:], attrs)
    kept = _kept(moves, output_padding)
    if (least := min(size for _, size in kept)) < 0:
        raise Fault("shape-mismatch", _NO_OUTPUT.format(least))
    whole = [max(_reach(move), sum(part)) for move, part in zip(moves, kept, strict=True)]
    result = np.zeros((len(x), *whole, weight.shape[1] * groups), x.dtype)
    for tap in np.ndindex(*weight.shape[2:]):
        pairs = zip(np.split(x, groups, 1), np.split(weight[..., *tap], groups), strict=True)
        place = (
            slice(t * m.dilation, t * m.dilation + m.size * m.stride, m.stride)
            for t, m in zip(tap, moves, strict=True)
        )
        result[:, *place] += np.concatenate([np.tensordot(a, b, (1, 0)) for a, b in pairs], -1)
    result = result[:, *(slice(start, start + size) for start, size in kept)]
    return _biased(np.moveaxis(result, -1, 1), bias)


def _expand_conv_transpose(
    x: Any, weight: Any, *bias: Any, types: Any, groups: int, output_padding: Any, **attrs: Any
) -> Any:
    """Each input element gives a whole window of products; overlapping windows are added."""
    batch, _, *lengths = sizes(x, types[0])
    channels, part, *taps = sizes(weight, types[1])
    moves, rank, out = slides(lengths, taps, attrs), len(taps), part * groups
    rows = reshape(moveaxis(x, 1, -1), (batch * math.prod(lengths), groups, channels // groups))
    matrices = reshape(
        moveaxis(weight, 1, -1), (groups, channels // groups, math.prod(taps) * part)
    )
    x = reshape(_grouped_product(rows, matrices, groups), (batch, *lengths, groups, *taps, part))
    paired = [axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i)]
    shape = [batch, *itertools.chain(*zip(lengths, taps, strict=True)), out]
    x = reshape(transpose(x, (0, *paired, rank + 1, 2 * rank + 2)), shape)
    kept = _kept(moves, output_padding)
    for axis, (move, (start, size)) in enumerate(zip(moves, kept, strict=True), 1):
        shape[axis : axis + 2] = [larger(_reach(move), start + size)]
        empty = broadcast_to(typed(0, types[0].dtype), list(shape))
        x = scatter(empty, tap_positions(x.shape[axis], move), x, axis, "add")
        shape[axis] = size
        # The broadcast changes nothing, but fails on a negative size, which a slice would clamp.
        x = broadcast_to(x[along(axis, slice(start, start + size))], list(shape))
    return moveaxis(x + bias[0] if bias else x, -1, 1)


_ATTRS = {
    "stride": is_counts,
    "padding": is_padding,
    "dilation": is_counts,
    "groups": lambda groups: is_int(groups) and groups > 0,
}
define("conv", Family.CONTRACTION, _conv_rule, _conv, arity=None, attrs=_ATTRS, expand=_expand_conv)
define(
    "conv_transpose", Family.CONTRACTION, _transpose_rule, _conv_transpose, arity=None,
    attrs=_ATTRS | {"output_padding": lambda extra: is_counts(extra, 0)},
    expand=_expand_conv_transpose,
)  # fmt: skip


@public
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """Convolve [batch, in, ...sizes] with [out, in / groups, ...kernel], as PyTorch does.

    `stride`, `dilation` and `padding` are one number, or one for each spatial axis. An axis's
    padding may be a (before, after) pair. "same" keeps ceil(size / stride) windows, with any odd
    element of padding at the end; "same_lower" puts it at the start; "valid" is none.
    """
    operands = (x, weight) if bias is None else (x, weight, bias)
    return prim("conv", *operands, stride=stride, padding=padding, dilation=dilation, groups=groups)


@public
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """The transpose of `conv`, on [batch, in, ...sizes] and [in, out / groups, ...kernel].

    `padding` is cut from the result and `output_padding` added at its end. "same" and "same_lower"
    give size * stride.
    """
    operands = (x, weight) if bias is None else (x, weight, bias)
    return prim(
        "conv_transpose", *operands, stride=stride, padding=padding,
        output_padding=output_padding, groups=groups, dilation=dilation,
    )  # fmt: skip
