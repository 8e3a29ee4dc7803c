"""Fourier transforms of any length, with the names and defaults of `numpy.fft`."""

from __future__ import annotations

from typing import Any

from relayish.ir import types as ty
from relayish.ir.graph import is_symbolic, prim
from relayish.ops import elementwise as each
from relayish.ops.arranging import roll
from relayish.ops.complex_numbers import COMPLEX_OF, conj, is_complex, joined, parts
from relayish.ops.create import arange
from relayish.ops.fourier import is_norm
from relayish.ops.record import (
    Context,
    axes_of,
    axis_of,
    derived,
    is_axes,
    is_flag,
    is_int,
    macro,
    public,
)
from relayish.ops.view import moveaxis

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip
_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward"}
_OPTIONS = {"norm": is_norm, "inverse": is_flag, "real": is_flag}


@macro("fft", None, axis=is_int, **_OPTIONS)
def _transform(
    c: Context, a: Any, *given: Any, axis: int, norm: Any, inverse: bool, real: bool
) -> Any:
    if real and not inverse and is_complex(c, 0):
        hint = "use ops.fft.fft, or take ops.real of it"
        c.fail("dtype-mismatch", "`rfft` takes real numbers", c.dtype(0), hint=hint)
    if not (real and inverse):
        is_float = c.candidates(c.dtype(0)) <= ty.FLOATS
        c.gives(c.paired(c.dtype(0), COMPLEX_OF) if is_float else c.fresh(ty.COMPLEXES))
    is_last = axis_of(c, x := c.tensor(0), axis) == x.rank - 1
    re, im = parts(c, 0, a if is_last else moveaxis(a, axis, -1))
    im = re[..., :0] if im is None else im
    length = re.shape[-1]
    n = given[0] if given else 2 * (length - 1) if real and inverse else length
    bins = n // 2 + 1
    if real and inverse:
        # Each frequency but the first and the middle also stands for its mirror image.
        re, im = re[..., :bins], im[..., :bins]
        at, other = arange(re.shape[-1]), arange(im.shape[-1])
        re = each.where((at == 0) | (2 * at == n), re, re + re)
        im = each.where((other == 0) | (2 * other == n), 0, im + im)
    elif given:
        re, im = re[..., :n], im[..., :n]
    # With its parts exchanged, before and after, a transform is its own inverse.
    sides, norm = ((im, re), _OPPOSITE.get(norm, norm)) if inverse else ((re, im), norm)
    both = prim("fourier", *sides, arange(n), bins if real and not inverse else n, norm=norm)
    re, im = both[..., int(inverse), :], both[..., 1 - inverse, :]
    result = re if real and inverse else joined(re, im)
    return result if is_last else moveaxis(result, -1, axis)


@macro("fftn", None, axes=is_axes, **_OPTIONS)
def _along_each(
    c: Context, a: Any, *sizes: Any, axes: Any, norm: Any, inverse: bool, real: bool
) -> Any:
    axes = axes_of(c, c.tensor(0), tuple(range(-len(sizes), 0)) if sizes and axes is None else axes)
    if sizes and len(sizes) != len(axes):
        c.fail("bad-attribute", f"there are {len(sizes)} sizes for {len(axes)} axes")
    # The real transform is along the last of the axes: first on the way there, and last back.
    for i in range(len(axes))[:: 1 if inverse else -1]:
        options = {"norm": norm, "inverse": inverse, "real": real and i == len(axes) - 1}
        a = prim("fft", a, *sizes[i : i + 1], axis=axes[i], **options)
    return a


def _named(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return public(function)


def _family(stem: str, inverse: bool, real: bool, doc: str) -> tuple[Any, Any, Any]:
    def one(a: Any, n: Any = None, axis: int = -1, norm: str | None = None) -> Any:
        given = () if n is None else (n,)
        return prim("fft", a, *given, axis=axis, norm=norm, inverse=inverse, real=real)

    def many(a: Any, s: Any = None, axes: Any = None, norm: str | None = None) -> Any:
        return prim("fftn", a, *(s or ()), axes=axes, norm=norm, inverse=inverse, real=real)

    def two(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None) -> Any:
        return many(a, s, axes, norm)

    return (
        _named(one, stem, doc),
        _named(two, f"{stem}2", f"`{stem}` over two axes."),
        _named(many, f"{stem}n", f"`{stem}` over several axes, by default all."),
    )


fft, fft2, fftn = _family("fft", False, False, "The transform, of `a` cut or padded to `n`.")
ifft, ifft2, ifftn = _family("ifft", True, False, "The inverse of `fft`.")
rfft, rfft2, rfftn = _family("rfft", False, True, "The `n // 2 + 1` frequencies of a real signal.")
irfft, irfft2, irfftn = _family("irfft", True, True, "The inverse of `rfft`: `n` real samples.")


@public
def hfft(a: Any, n: Any = None, axis: int = -1, norm: str | None = None) -> Any:
    """The real transform of a signal whose first half this is, and which is its own conjugate."""
    return irfft(conj(a), n, axis, _OPPOSITE.get(norm, norm))


@public
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: str | None = None) -> Any:
    """The inverse of `hfft`."""
    return conj(rfft(a, n, axis, _OPPOSITE.get(norm, norm)))


def _shifted(c: Context, x: Any, axes: Any, sign: int) -> Any:
    for axis in axes_of(c, c.tensor(0), axes):
        x = roll(x, sign * (x.shape[axis] // 2), axis)
    return x


@derived(axes=is_axes)
def fftshift(c: Context, x: Any, axes: Any = None) -> Any:
    """With the frequency 0 in the middle."""
    return _shifted(c, x, axes, 1)


@derived(axes=is_axes)
def ifftshift(c: Context, x: Any, axes: Any = None) -> Any:
    """The inverse of `fftshift`."""
    return _shifted(c, x, axes, -1)


def _frequencies(cycles: Any, n: Any, d: Any) -> Any:
    return each.divide(
        each.astype(cycles, float), each.multiply(d, n) if is_symbolic([n, d]) else d * n
    )


@public
def fftfreq(n: Any, d: Any = 1.0) -> Any:
    """The frequency of each result of `fft`, for samples that are `d` apart."""
    return _frequencies(each.subtract(each.remainder(each.add(arange(n), n // 2), n), n // 2), n, d)


@public
def rfftfreq(n: Any, d: Any = 1.0) -> Any:
    """The frequency of each result of `rfft`."""
    return _frequencies(arange(n // 2 + 1), n, d)
