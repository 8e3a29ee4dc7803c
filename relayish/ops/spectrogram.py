"""The short-time Fourier transform and its inverse, as torch defines them."""

from __future__ import annotations

from typing import Any

from relayish.ir import control
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import prim
from relayish.ops import elementwise as each
from relayish.ops import fft, reduction
from relayish.ops.complex_numbers import is_complex, real
from relayish.ops.create import concatenate, full
from relayish.ops.padding import pad
from relayish.ops.record import Context, is_flag, is_int, macro, public
from relayish.ops.view import broadcast_to, reshape, sliding_window_view, swapaxes

_PADS = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}
_LEAST_COVER = 1e-11
TOO_SHORT = "this signal is too short to be padded by half of `n_fft`"
UNCOVERED = "the windows leave a sample uncovered, so the transform cannot be undone"


def _is_count(value: Any) -> bool:
    return is_int(value) and value > 0


_OPTIONS = {
    "n_fft": _is_count,
    "hop_length": lambda n: n is None or _is_count(n),
    "win_length": lambda n: n is None or _is_count(n),
    "center": is_flag,
    "normalized": is_flag,
    "onesided": lambda flag: flag is None or is_flag(flag),
}


def _framing(c: Context, window: Any, like: Any) -> tuple[int, int, Any]:
    """The size of a frame, the hop, and the window in the middle of a frame."""
    size = c.attrs["n_fft"]
    hop, length = c.attrs["hop_length"] or size // 4, c.attrs["win_length"] or size
    if length > size or not hop:
        c.fail("bad-attribute", "`win_length` is at most `n_fft`, and `hop_length` at least 1")
    if window is None:
        window = full(length, 1, each.DTypeOf(like))
    else:
        if (given := c.tensor(c.count - 1)).rank != 1:
            c.fail("rank-mismatch", "a window has one axis", given.extent)
        c.same(given.shape[0], Dim.of(length), "the window's length and `win_length`")
        window = window if is_complex(c, c.count - 1) else each.astype_like(window, like)
    before = (size - length) // 2
    return size, hop, pad(window, (before, size - length - before)) if length < size else window


@macro("stft", None, pad_mode=lambda mode: mode in _PADS, **_OPTIONS)
def _stft(c: Context, x: Any, window: Any = None, **options: Any) -> Any:
    c.gives(c.fresh(ty.COMPLEXES))
    if not (rank := c.tensor(0).rank):
        c.fail("rank-mismatch", "a signal needs an axis", c.tensor(0).extent)
    is_real = not any(is_complex(c, i) for i in range(c.count))
    x = x if is_complex(c, 0) or c.candidates(c.dtype(0)) <= ty.FLOATS else each.astype(x, float)
    size, hop, window = _framing(c, window, real(x))
    if options["center"]:
        if options["pad_mode"] == "reflect":
            x = control.checked(x.shape[-1] > size // 2, TOO_SHORT, x)
        x = pad(x, [(0, 0)] * (rank - 1) + [(size // 2,) * 2], _PADS[options["pad_mode"]])
    frames = sliding_window_view(x, size, -1)[..., ::hop, :] * window
    transform = (
        fft.rfft if (is_real if options["onesided"] is None else options["onesided"]) else fft.fft
    )
    return swapaxes(transform(frames, norm="ortho" if options["normalized"] else None), -1, -2)


@public
def stft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = True,
) -> Any:
    """The spectra of overlapping frames, as [..., frequencies, frames]."""
    spectra = prim(
        "stft", input, *(() if window is None else (window,)),
        n_fft=n_fft, hop_length=hop_length, win_length=win_length, center=center,
        pad_mode=pad_mode, normalized=normalized, onesided=onesided,
    )  # fmt: skip
    return prim("as_pairs", spectra) if return_complex is False else spectra


def overlap_add(frames: Any, rank: int, size: int, hop: int) -> Any:
    """The sum of [..., frames, size], each `hop` later than the one before.

    Each frame is cut into hops. Rows that are read one shorter than they were written slide by one
    each, which lines up the pieces that fall on the same samples.
    """
    pieces, batch = -(-size // hop), [frames.shape[i] for i in range(rank - 2)]
    count, outer = frames.shape[-2], [(0, 0)] * (rank - 2)
    frames = pad(frames, [*outer, (0, 0), (0, pieces * hop - size)])
    rows = swapaxes(reshape(frames, (*batch, count, pieces, hop)), -2, -3)
    rows = pad(rows, [*outer, (0, 0), (0, pieces), (0, 0)])
    length = (count + pieces - 1) * hop
    slid = reshape(rows, (*batch, pieces * (length + hop)))[..., : pieces * length]
    total = reduction.sum(reshape(slid, (*batch, pieces, length)), -2)
    return total[..., : (count - 1) * hop + size]


@macro("istft", None, has_length=is_flag, return_complex=is_flag, **_OPTIONS)
def _istft(c: Context, z: Any, *rest: Any, has_length: bool, **options: Any) -> Any:
    c.dtype(0, allowed=ty.COMPLEXES)
    if (spectra := c.tensor(0)).rank < 2:
        c.fail("rank-mismatch", "`istft` takes [..., frequencies, frames]", spectra.extent)
    size, hop, window = _framing(c, rest[-1] if rest[has_length:] else None, real(z))
    onesided = options["onesided"]
    onesided = spectra.shape[-2] != size if onesided is None else onesided
    c.same(
        spectra.shape[-2],
        Dim.of(size // 2 + 1 if onesided else size),
        "the frequencies and `n_fft`'s",
    )
    z, norm = swapaxes(z, -1, -2), "ortho" if options["normalized"] else None
    if options["return_complex"]:
        if onesided:
            c.fail("bad-attribute", "one side of a spectrum gives a real signal")
        frames = fft.ifft(z, norm=norm)
    else:
        frames = fft.irfft(z, size, norm=norm)
    signal = overlap_add(frames * window, spectra.rank, size, hop)
    squares = broadcast_to(each.square(abs(window)), (z.shape[-2], size))
    cover, start = overlap_add(squares, 2, size, hop), size // 2 * options["center"]
    stop = start + rest[0] if has_length else cover.shape[0] - start
    signal, cover = signal[..., start:stop], cover[start:stop]
    signal = control.checked(reduction.all(cover > _LEAST_COVER), UNCOVERED, signal) / cover
    if not has_length:
        return signal
    batch = [signal.shape[i] for i in range(spectra.rank - 2)]
    zeros = full((*batch, rest[0] - signal.shape[-1]), 0, each.DTypeOf(signal))
    return reshape(concatenate([signal, zeros], -1), (*batch, rest[0]))


@public
def istft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """The signal whose `stft` is nearest to `input`, cut or padded to `length`."""
    return prim(
        "istft", input, *(x for x in (length, window) if x is not None),
        n_fft=n_fft, hop_length=hop_length, win_length=win_length, center=center,
        normalized=normalized, onesided=onesided, has_length=length is not None,
        return_complex=return_complex,
    )  # fmt: skip
