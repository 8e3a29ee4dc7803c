"""Complex numbers and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relayish import ops
from relayish.formats.from_torch.rules.call import Call, rule
from relayish.formats.importing import Traced
from relayish.ir.graph import prim
from relayish.ops.complex_numbers import PART_OF, joined

rule("real")(lambda c, x: ops.real(x))
rule("imag")(lambda c, x: ops.imag(x))
rule("conj conj_physical _conj")(lambda c, x: ops.conj(x))
rule("resolve_conj resolve_neg")(lambda c, x: x)
rule("angle")(lambda c, x: ops.angle(x if x.element in PART_OF else c.cast(x)))
rule("view_as_real")(lambda c, x: prim("as_pairs", x))
rule("view_as_complex")(lambda c, x: prim("of_pairs", x))
rule("complex")(lambda c, real, imag: joined(*c.aligned(real, imag)))
rule("atan2 arctan2")(lambda c, x, other: ops.arctan2(*c.promoted(x, other)))


@rule("polar")
def _polar(c: Call, abs: Traced, angle: Traced) -> Any:
    size, angle = c.aligned(abs, angle)
    return joined(size * ops.cos(angle), size * ops.sin(angle))


def _of_one_axis(transform: Callable[..., Any]) -> Callable[..., Any]:
    return lambda c, x, n=None, dim=-1, norm=None: transform(x, c.number(n), c.fixed(dim), norm)


def _of_several(transform: Callable[..., Any], axes: Any) -> Callable[..., Any]:
    def convert(c: Call, x: Traced, s: Any = None, dim: Any = axes, norm: Any = None) -> Any:
        dim = c.fixed((dim,) if isinstance(dim, int) else dim)
        sizes = [c.number(n) for n in s or ()]
        for i, axis in enumerate(dim or range(-len(sizes), 0) if sizes else ()):
            if isinstance(sizes[i], int) and sizes[i] == -1:
                is_halved = transform.__name__.startswith("ir") and i == len(sizes) - 1
                sizes[i] = 2 * (c.size(x, axis) - 1) if is_halved else c.size(x, axis)
        return transform(x, sizes, dim, norm)

    return convert


for _name in ("fft", "ifft", "rfft", "irfft"):
    rule(f"fft_{_name}2")(_of_several(getattr(ops.fft, f"{_name}2"), (-2, -1)))
    rule(f"fft_{_name}n")(_of_several(getattr(ops.fft, f"{_name}n"), None))
for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    rule(f"fft_{_name}")(_of_one_axis(getattr(ops.fft, _name)))
rule("fft_fftshift")(lambda c, x, dim=None: ops.fft.fftshift(x, c.fixed(dim)))
rule("fft_ifftshift")(lambda c, x, dim=None: ops.fft.ifftshift(x, c.fixed(dim)))
rule("fft_fftfreq")(lambda c, n, d=1.0: ops.fft.fftfreq(c.number(n), c.fixed(d)))
rule("fft_rfftfreq")(lambda c, n, d=1.0: ops.fft.rfftfreq(c.number(n), c.fixed(d)))


@rule("stft", whole=True)
def _stft(
    c: Call, x: Traced, n_fft: Any, hop_length: Any = None, win_length: Any = None,
    window: Any = None, center: bool = True, pad_mode: str = "reflect", normalized: bool = False,
    onesided: bool | None = None, return_complex: bool | None = None, align_to_window: Any = None,
) -> Any:  # fmt: skip
    if align_to_window:
        raise c.refuse("with `align_to_window`")
    (size, hop, span), is_complex = c.fixed((n_fft, hop_length, win_length)), c.dtype in PART_OF
    return ops.stft(x, size, hop, span, window, center, pad_mode, normalized, onesided, is_complex)


@rule("istft")
def _istft(
    c: Call, x: Traced, n_fft: Any, hop_length: Any = None, win_length: Any = None,
    window: Any = None, center: bool = True, normalized: bool = False, onesided: bool | None = None,
    length: Any = None, return_complex: bool = False,
) -> Any:  # fmt: skip
    size, hop, span = c.fixed((n_fft, hop_length, win_length))
    return ops.istft(
        x, size, hop, span, window, center, normalized, onesided, c.number(length), return_complex
    )
