"""The discrete Fourier transform on real and imaginary parts, which `ops.fft` is written in.

`fourier(re, im, points, count)` gives the first `count` frequencies along the last axis, as
[..., 2, count]. `points` is an `arange`, whose type has their number where that is fixed. A part
that is shorter is padded with zeros, so a real signal has an empty `im`. Neither may be longer.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from relayish.ir import control
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import prim
from relayish.ops import elementwise as each
from relayish.ops.complex_numbers import times
from relayish.ops.create import arange, concatenate, stack, typed
from relayish.ops.record import Context, Family, Fault, define, shaped, size_of

NO_POINTS = "a Fourier transform needs at least one point"
_SMALL_PRIMES = math.prod((2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47))


def _rule(c: Context) -> ty.Type:
    c.gives(dtype := c.dtype(0, 1, allowed=ty.FLOATS))
    re, im = c.tensor(0), c.tensor(1)
    if not re.rank or re.rank != im.rank:
        c.fail("rank-mismatch", "a Fourier transform needs an axis", re.extent)
    pairs = zip(re.shape[:-1], im.shape[:-1], strict=True)
    batch = [c.same(*pair, "the sizes of the two parts") for pair in pairs]
    return shaped((*batch, Dim.of(2), size_of(c, 3, "a count")), dtype)


def _fourier_rule(c: Context) -> ty.Type:
    result = _rule(c)
    if (points := c.tensor(2, ty.INTS)).rank != 1 or points.shape[0] == 0:
        c.fail("empty", NO_POINTS, points.extent)
    return result


def _passes_rule(c: Context) -> ty.Type:
    c.dtype(0, 2)
    if c.tensor(2).rank != 2:
        c.fail("rank-mismatch", "the roots of unity are two rows", c.tensor(2).extent)
    return _rule(c)


def is_norm(norm: Any) -> bool:
    return norm in (None, "backward", "ortho", "forward")


def _evaluate(re: Any, im: Any, n: int, count: Any, norm: Any = None) -> Any:
    if n < 1:
        raise Fault("empty", NO_POINTS)
    if not 0 <= count <= n or re.shape[:-1] != im.shape[:-1]:
        raise ValueError
    z = np.zeros((*re.shape[:-1], n), np.result_type(re, np.complex64))
    z.real[..., : re.shape[-1]], z.imag[..., : im.shape[-1]] = re, im
    z = np.fft.fft(z, norm=norm)[..., :count]
    return np.stack([z.real, z.imag], -2)


def _circle(turns: Any, dtype: ty.DType) -> tuple[Any, Any]:
    """exp(-2 pi i turns), for float64 turns."""
    angle = turns * typed(-2 * math.pi, ty.float64)
    return each.astype(each.cos(angle), dtype), each.astype(each.sin(angle), dtype)


def _passes(re: Any, im: Any, n: Any, count: Any, dtype: ty.DType) -> Any:
    turns = each.astype(arange(n), ty.float64) / each.astype(n, ty.float64)
    return prim("fourier_passes", re, im, stack(_circle(turns, dtype)), count)


def _by_chirp(re: Any, im: Any, n: Any, count: Any, dtype: ty.DType) -> Any:
    """Bluestein's method: a convolution, whose length can be a power of 2."""
    if isinstance(n, int):
        size: Any = 1 << (2 * n - 2).bit_length()
    else:
        (size,) = control.while_loop(lambda m: m < 2 * n - 1, lambda m: [2 * m], typed(1, ty.int64))

    def chirp(at: Any) -> tuple[Any, Any]:
        return _circle(
            each.astype(at * at % (2 * n), ty.float64) / each.astype(2 * n, ty.float64), dtype
        )

    def spread(x: Any) -> Any:
        zeros = prim("broadcast_to", typed(0, dtype), prim("join_tuples", x.shape[:-1], (n,)))
        return concatenate([x, zeros], -1)[..., :n]

    def transformed(z: Any, count: Any = size) -> tuple[Any, Any]:
        both = _passes(*z, size, count, dtype)  # type: ignore[call-arg]
        return both[..., 0, :], both[..., 1, :]

    at = arange(size)
    (filter_re, filter_im), scale = chirp(each.minimum(at, size - at)), each.astype(size, dtype)
    product = times(
        transformed(times((spread(re), spread(im)), chirp(arange(n)))),
        transformed((filter_re / scale, -filter_im / scale)),
    )
    # With its parts exchanged, before and after, a transform is its own inverse.
    return stack(times(transformed(product[::-1], count)[::-1], chirp(arange(count))), -2)


def _expand(re: Any, im: Any, points: Any, count: Any, types: Any, result: Any, norm: Any) -> Any:
    dtype, n = types[0].dtype, types[2].shape[0].value or points.shape[0]
    both = _unscaled(re, im, n, result.shape[-1].value or count, dtype)
    if norm in (None, "backward"):
        return both
    size = each.astype(n, dtype)
    return both * (1 / (each.sqrt(size) if norm == "ortho" else size))


def _unscaled(re: Any, im: Any, n: Any, count: Any, dtype: ty.DType) -> Any:
    """The passes take time in proportion to the prime factors, so large ones go another way."""
    if isinstance(n, int):
        is_smooth = pow(_SMALL_PRIMES, 64, n) == 0
        return (_passes if is_smooth else _by_chirp)(re, im, n, count, dtype)
    n = control.checked(n > 0, NO_POINTS, n)
    rest = _SMALL_PRIMES % n
    for _ in range(5):
        rest = rest * rest % n
    sides = (lambda way=way: way(re, im, n, count, dtype) for way in (_passes, _by_chirp))
    return control.cond(rest == 0, *sides)


def _as_product(re: Any, im: Any, roots: Any, count: Any, types: Any) -> Any:
    """For a file whose format has no transform of its own."""
    n = roots.shape[1]

    def matrices(x: Any) -> Any:
        at = arange(x.shape[-1])[:, None] * arange(count) % n
        return [x @ prim("take", roots[i], at, axis=0) for i in range(2)]

    re_cos, re_sin = matrices(re)
    if types[1].shape[-1] == 0:
        return stack([re_cos, re_sin], -2)
    im_cos, im_sin = matrices(im)
    return stack([re_cos - im_sin, re_sin + im_cos], -2)


define(
    "fourier", Family.GATHER, _fourier_rule,
    lambda re, im, points, count, result, norm: _evaluate(re, im, len(points), count, norm),
    arity=4, attrs={"norm": is_norm}, expand=_expand, sees_type=True, fails=True,
)  # fmt: skip
# The same, given the roots of unity in place of their number.
define(
    "fourier_passes", Family.GATHER, _passes_rule,
    lambda re, im, roots, count: _evaluate(re, im, roots.shape[1], count),
    arity=4, expand=_as_product, native=True,
)  # fmt: skip
