"""Resize and Upsample, one axis at a time. Coordinates are float32, as in onnxruntime."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relayish import ops
from relayish.formats.from_onnx.node import Node, converts
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt


def _half_pixel(at: Any, scale: Any, old: Any, new: Any) -> Any:
    return (at + 0.5) / scale - 0.5


_SOURCES: dict[str, Callable[[Any, Any, Any, Any], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda at, scale, old, new: (
        old / 2 * (1 - new / (scale * old)) + _half_pixel(at, scale, old, new)
    ),
    "pytorch_half_pixel": lambda at, scale, old, new: ops.where(
        new > 1, _half_pixel(at, scale, old, new), 0
    ),
    "align_corners": lambda at, scale, old, new: at * (old - 1) / ops.maximum(new - 1, 1),
    "asymmetric": lambda at, scale, old, new: at / scale,
    "tf_half_pixel_for_nn": lambda at, scale, old, new: ops.where(
        scale == 1, at, (at + 0.5) / scale
    ),
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: ops.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: ops.floor(at + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


def _is_given(x: Any) -> bool:
    return x is not None and (not isinstance(x, Traced) or x.dims != (0,))


@converts(
    "Resize", "Upsample", mode=("nearest", "linear"), nearest_mode=tuple(_ROUNDINGS),
    coordinate_transformation_mode=tuple(_SOURCES), antialias=(0,),
    keep_aspect_ratio_policy=("stretch",),
)  # fmt: skip
def _resize(
    n: Node, x: Traced, roi: Any = None, scales: Any = None, sizes: Traced | None = None, *,
    antialias: int = 0, axes: list[int] | None = None, cubic_coeff_a: float = -0.75,
    coordinate_transformation_mode: str = "half_pixel", exclude_outside: int = 0,
    extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
) -> Any:  # fmt: skip
    """`roi`, the coefficient and the handling of outside points concern only refused modes."""
    if n.opset < 11:
        scales, coordinate_transformation_mode = roi if scales is None else scales, "asymmetric"
    named = [n.axis(axis, x.rank) for axis in axes or range(x.rank)]
    if _is_given(scales) == _is_given(sizes):
        raise n.invalid("exactly one of `scales` and `sizes` is needed")
    if sizes is not None and _is_given(sizes):
        targets = n.items(sizes)
    else:
        targets = n.b.items(scales) if isinstance(scales, Traced) else scales
    if len(targets) != len(named):
        raise n.b.error("shape-mismatch", f"there are {len(targets)} numbers for {len(named)} axes")
    for axis, target in zip(named, targets, strict=True):
        old = n.b.sizes(x)[axis]
        if _is_given(sizes):
            new, scale = target, n.cast(target, dt.FLOAT32) / n.cast(old, dt.FLOAT32)
        elif isinstance(target, float) and target.is_integer():
            new, scale = old * int(target), target
        else:
            new, scale = n.item(n.cast(n.cast(old, dt.FLOAT32) * target, dt.INT64)), target
        unchanged = _is_given(sizes) or (isinstance(target, float) and target == 1)
        if unchanged and n.b.dim(new) == x.dims[axis] and not x.dims[axis].unknown:
            continue
        reals = (n.cast(v, dt.FLOAT32) for v in (ops.arange(new), scale, old, new))
        at = _SOURCES[coordinate_transformation_mode](*reals)
        if mode == "linear":
            x = _interpolated(n, x, axis, ops.clip(at, 0, n.cast(old - 1, dt.FLOAT32)))
            continue
        if n.opset < 11:
            at = ops.where(ops.less(scale, 1), ops.ceil(at), ops.floor(at))
        nearest = n.cast(_ROUNDINGS[nearest_mode](at), dt.INT64)
        x = n.b.value(ops.take(x, ops.clip(nearest, 0, old - 1), axis))
    return x


def _interpolated(n: Node, x: Traced, axis: int, at: Any) -> Traced:
    below, above = (ops.take(x, n.cast(f(at), dt.INT64), axis) for f in (ops.floor, ops.ceil))
    if not x.element.is_float:
        raise n.b.error("unsupported-operator", "a linear Resize of integers is not supported")
    share = n.cast(at - ops.floor(at), x.element)[:, *[None] * (x.rank - 1 - axis)]
    return n.b.value(below * (1 - share) + above * share)
