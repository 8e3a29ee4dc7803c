"""Convolution, pooling, resampling and normalisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_torch.rules.call import Call, listed, rule
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.nn import composites


def _family(pattern: str) -> str:
    return " ".join(pattern.format(n) for n in (1, 2, 3))


def _spatial(c: Call) -> int:
    return next(int(letter) for letter in c.name.base if letter.isdigit())


def _each(c: Call, option: Any) -> tuple[Any, ...]:
    """An option for each spatial axis."""
    items = listed([c.fixed(option)])
    return tuple(items * _spatial(c) if len(items) == 1 else items)


def _batched(c: Call, x: Traced, layer: Callable[[Any], Any]) -> Any:
    """torch also takes one item with no batch axis."""
    return layer(x) if x.rank == _spatial(c) + 2 else layer(x[None])[0]


@rule(_family("conv{}d"))
def _conv(
    c: Call, x: Traced, weight: Traced, bias: Any = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: Any = 1,
) -> Any:  # fmt: skip
    padding = padding if isinstance(padding, str) else _each(c, padding)
    options = _each(c, stride), padding, _each(c, dilation), c.fixed(groups)
    return _batched(c, x, lambda x: ops.conv(x, weight, bias, *options))


@rule(_family("conv_transpose{}d"))
def _conv_transpose(
    c: Call, x: Traced, weight: Traced, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: Any = 1, dilation: Any = 1,
) -> Any:  # fmt: skip
    edges = _each(c, padding), _each(c, output_padding)
    options = _each(c, stride), *edges, c.fixed(groups), _each(c, dilation)
    return _batched(c, x, lambda x: ops.conv_transpose(x, weight, bias, *options))


def _covers(c: Call, x: Traced, kernel_size: Any, *plain: Any) -> bool:
    """Whether the window is written as the whole of an open axis: `max_pool1d(x, x.size(2))`."""
    kernel = listed([kernel_size])
    if len(kernel) != _spatial(c) or not any(isinstance(n, Traced) for n in kernel):
        return False
    pairs = zip(kernel, x.dims[-len(kernel) :], strict=True)
    return all(plain) and all(c.b.dim(n) == size and not size.unknown for n, size in pairs)


def _last(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def _stride(c: Call, stride: Any) -> Any:
    return None if stride is None else _each(c, stride) or None


@rule(_family("max_pool{}d"))
def _max_pool(
    c: Call, x: Traced, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    padding, dilation = _each(c, padding), _each(c, dilation)
    if _covers(c, x, kernel_size, not any(padding), max(dilation) == 1):
        return ops.max(x, _last(_spatial(c)), True)
    options = _each(c, kernel_size), _stride(c, stride), padding, dilation, bool(ceil_mode)
    return _batched(c, x, lambda x: ops.max_pool(x, *options))


@rule(_family("avg_pool{}d"))
def _avg_pool(
    c: Call, x: Traced, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
) -> Any:  # fmt: skip
    if divisor_override is not None:
        raise c.refuse("with divisor_override")
    padding = _each(c, padding)
    if _covers(c, x, kernel_size, not any(padding)):
        return ops.mean(x, _last(_spatial(c)), True)
    options = _each(c, kernel_size), _stride(c, stride), padding, bool(ceil_mode)
    return _batched(c, x, lambda x: ops.avg_pool(x, *options, bool(count_include_pad)))


@rule(_family("adaptive_avg_pool{0}d adaptive_max_pool{0}d"), whole=True)
def _adaptive_pool(c: Call, x: Traced, output_size: Any, return_indices: bool = False) -> Any:
    if return_indices:
        raise c.refuse("with return_indices")
    wanted, largest = listed([output_size]), "max" in c.name.base
    wanted = wanted * _spatial(c) if len(wanted) == 1 else wanted
    for axis, n in zip(_last(len(wanted)), map(c.number, wanted), strict=True):
        if isinstance(n, int) and n == 1:
            x = c.b.value((ops.max if largest else ops.mean)(x, axis, True))
        elif n is not None:
            size, bins = c.size(x, axis), ops.arange(n)[:, None]
            starts, ends = bins * size // n, ((bins + 1) * size + n - 1) // n
            at = starts + ops.arange((size + n - 1) // n + 1)
            windows = ops.take(ops.moveaxis(x, axis, -1), ops.minimum(at, ends - 1), -1)
            if largest:
                pooled = ops.max(windows, -1)
            else:
                widths = c.cast((ends - starts)[:, 0])
                pooled = ops.sum(ops.where(at < ends, windows, 0), -1) / widths
            x = c.b.value(ops.moveaxis(pooled, -1, axis))
    return x


def _times(c: Call, size: Any, factor: float) -> Any:
    if factor == int(factor):
        return size * int(factor)
    return c.cast(c.cast(size, dt.FLOAT64) * factor, dt.INT64)


def _drops_factor(mode: str, old: Any, new: Any, news: list[Any]) -> Any:
    """Whether torch's CPU kernel goes by an axis's two sizes, and not by the factor it is given."""
    if mode.endswith("linear"):
        return ops.equal(new, old)
    if mode == "nearest" and len(news) == 2:
        return (ops.equal(new, old) | ops.equal(new, 2 * old)) & ops.less_equal(sum(news), 128)
    return False


@rule("interpolate", whole=True)
def _interpolate(
    c: Call, x: Traced, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: Any = None, recompute_scale_factor: Any = None, antialias: bool = False,
) -> Any:  # fmt: skip
    if antialias or not mode.endswith(("nearest", "nearest-exact", "linear")):
        raise c.refuse("with antialias" if antialias else f"with mode={mode!r}")
    given = listed([c.fixed(scale_factor) if size is None else size])
    given = given * (x.rank - 2) if len(given) == 1 else given
    olds = c.b.sizes(x)[2:]
    pairs = zip(olds, given, strict=True)
    news = [_times(c, old, n) if size is None else c.number(n) for old, n in pairs]
    for axis, (n, old, new) in enumerate(zip(given, olds, news, strict=True), 2):
        # Positions are worked out as torch does, in the same precision, since they are rounded.
        by_factor = size is None and not recompute_scale_factor
        step = c.cast(1 / n) if by_factor else c.cast(old) / c.cast(new)
        if by_factor and n != int(n):
            step = ops.where(_drops_factor(mode, old, new, news), c.cast(old) / c.cast(new), step)
        at = c.cast(ops.arange(new))
        if mode.startswith("nearest"):
            source = at * step if mode == "nearest" else (at + 0.5) * step
            x = c.b.value(ops.take(x, ops.minimum(ops.astype(source, np.int64), old - 1), axis))
            continue
        if align_corners:
            source = at * (c.cast(old - 1) / ops.maximum(c.cast(new) - 1, 1))
        else:
            source = ops.relu((at + 0.5) * step - 0.5)
        below = ops.minimum(ops.astype(source, np.int64), old - 1)
        share = (source - c.cast(below))[(..., *[None] * (x.rank - 1 - axis))]
        low, high = ops.take(x, below, axis), ops.take(x, ops.minimum(below + 1, old - 1), axis)
        x = c.b.value(low * (1 - share) + high * share)
    return x


def _by_channel(x: Traced, vector: Any) -> Any:
    return vector[(..., *[None] * (x.rank - 2))] if x.rank > 2 else vector


def _affine(x: Traced, y: Any, weight: Any, bias: Any) -> Any:
    y = y if weight is None else y * _by_channel(x, weight)
    return y if bias is None else y + _by_channel(x, bias)


def _normalised(
    x: Any, axes: tuple[int, ...], eps: float, weight: Any = None, bias: Any = None
) -> Any:
    axis = axes[0] if len(axes) == 1 else axes
    return composites.layer_norm(x, weight, bias, axis=axis, eps=float(eps))


@rule("batch_norm instance_norm")
def _batch_norm(
    c: Call, x: Traced, weight: Any, bias: Any, running_mean: Any, running_var: Any,
    own_statistics: bool, momentum: Any, eps: float, cudnn_enabled: bool = False,
) -> Any:  # fmt: skip
    if own_statistics:
        axes = (*([0] if c.name.base == "batch_norm" else []), *range(2, x.rank))
        return _affine(x, _normalised(x, axes, eps), weight, bias)
    scale = (1 if weight is None else weight) / ops.sqrt(running_var + eps)
    return _affine(x, x - _by_channel(x, running_mean), scale, bias)


@rule("layer_norm")
def _layer_norm(
    c: Call, x: Traced, normalized_shape: Any, weight: Any = None, bias: Any = None,
    eps: float = 1e-5, cudnn_enable: bool = True,
) -> Any:  # fmt: skip
    return _normalised(x, _last(len(listed([normalized_shape]))), eps, weight, bias)


@rule("group_norm", whole=True)
def _group_norm(
    c: Call, x: Traced, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    sizes = c.b.sizes(x)
    groups = ops.reshape(x, [sizes[0], num_groups, sizes[1] // num_groups, *sizes[2:]])
    return _affine(x, ops.reshape(_normalised(groups, _last(x.rank - 1), eps), sizes), weight, bias)


@rule("rms_norm")
def _rms_norm(
    c: Call, x: Traced, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    eps = float(np.finfo(x.element).eps) if eps is None else eps
    y = x / ops.sqrt(ops.mean(x * x, _last(len(listed([normalized_shape]))), True) + eps)
    return y if weight is None else y * weight
