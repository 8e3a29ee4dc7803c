"""Fourier transforms, whose complex numbers have a last axis for their parts, and mel filters."""

from __future__ import annotations

from typing import Any

from relayish import ops
from relayish.formats.from_onnx.file import HELD
from relayish.formats.from_onnx.node import Node, converts
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ir.graph import prim


def _numbers(n: Node, x: Traced) -> Traced:
    if x.rank < 2 or x.dims[-1].value not in (1, 2):
        message = f"a signal's last axis has 1 real or 2 complex parts, unlike {x.type}"
        raise n.b.error("shape-mismatch", message)
    return n.b.value(x[..., 0] if x.dims[-1] == 1 else prim("of_pairs", x))


@converts("DFT", inverse=(0, 1), onesided=(0, 1))
def _dft(
    n: Node, x: Traced, dft_length: Traced | None = None, axis: Any = None, *,
    inverse: int = 0, onesided: int = 0,
) -> Any:  # fmt: skip
    signal, length = _numbers(n, x), None if dft_length is None else n.item(dft_length)
    axis = (1 if n.opset < 20 else -2) if axis is None else n.item(axis)
    transform = getattr(ops.fft, "i" * inverse + "r" * onesided + "fft")

    def along(axis: int) -> list[Any]:
        result = transform(signal, length, axis)
        return [result[..., None] if inverse and onesided else prim("as_pairs", result)]

    def among(first: int, *others: int) -> list[Any]:
        if not others:
            n.b.check(axis % x.rank == first, "there is no transform along this `axis`")
            return along(first)
        return n.b.branch(axis % x.rank == first, lambda: along(first), lambda: among(*others))

    if isinstance(axis, int):
        return along(n.axis(n.axis(axis, x.rank), signal.rank))[0]
    n.b.check((axis >= -x.rank) & (axis < x.rank), "`axis` is out of range")
    too_short = () if length is not None else (0, inverse * onesided)
    return among(*(i for i, size in enumerate(signal.dims) if size not in too_short))[0]


@converts("STFT", onesided=(0, 1))
def _stft(
    n: Node, signal: Traced, frame_step: Traced, window: Traced | None = None,
    frame_length: Traced | None = None, *, onesided: int = 1,
) -> Any:  # fmt: skip
    # torch leaves out the axis of the parts.
    x, step = signal if signal.rank == 2 else _numbers(n, signal), n.item(frame_step)
    length = n.b.sizes(x)[1]
    size = length if window is None else n.b.sizes(window)[0]
    size = size if frame_length is None else n.item(frame_length)
    n.b.check(
        ops.logical_and(ops.greater(step, 0), ops.less_equal(size, length)),
        "no frame fits this signal",
    )
    if isinstance(size, int) and isinstance(step, int):
        frames = ops.sliding_window_view(x, size, 1)[:, ::step]
    else:
        starts = ops.arange((length - size) // step + 1) * step
        frames = ops.take(x, starts[:, None] + ops.arange(size), 1)
    transform = ops.fft.rfft if onesided else ops.fft.fft
    return prim("as_pairs", transform(frames if window is None else frames * window))


@converts("MelWeightMatrix")
def _mel(
    n: Node, num_mel_bins: Traced, dft_length: Traced, sample_rate: Traced,
    lower_edge_hertz: Traced, upper_edge_hertz: Traced, *, output_datatype: int = 1,
) -> Any:  # fmt: skip
    """Triangles whose corners are evenly spaced in mels, and then rounded down to whole bins."""
    count, size = n.item(num_mel_bins), n.item(dft_length)
    points, rate, *edges = (
        n.cast(n.scalar(x), dt.FLOAT64)
        for x in (dft_length, sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    low, high = (ops.log1p(edge / 700) for edge in edges)
    shares = n.cast(ops.arange(count + 2), dt.FLOAT64) / n.cast(count + 2, dt.FLOAT64)
    corners = ops.floor((points + 1) * 700 * ops.expm1(low + shares * (high - low)) / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    at = n.cast(ops.arange(size // 2 + 1), dt.FLOAT64)[:, None]
    side = ops.where(at < peak, peak - left, right - peak)
    slope = ops.maximum(side - ops.abs(at - peak), 0) / ops.maximum(side, 1)
    return n.cast(ops.where(at == peak, 1, slope), HELD[output_datatype])
