"""Complex numbers and Fourier transforms, beside NumPy's and torch's."""

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import ops
from tests.formats.exporting import runtimes

ENGINES = pytest.mark.parametrize("engine", [ry.interpret, ry.compile])


def real(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def drawn(*shape, dtype=np.float32):
    return real(2, *shape, dtype=dtype)[0] + 1j * real(2, *shape, dtype=dtype)[1]


def assert_near(got, expected, tolerance=2e-6):
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_near(*pair, tolerance)
        return
    expected = expected.detach().numpy() if torch.is_tensor(expected) else np.asarray(expected)
    if expected.dtype == bool:
        return np.testing.assert_array_equal(got, expected, strict=True)
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, strict=True)


FILTER = drawn(4)


def arithmetic(z, w, x):
    turned = np.abs(z) * np.exp(1j * np.angle(w))
    mixed = x * z + 2 - w / x + (x - z) / w - 1.5j + -z * FILTER + 2j * np.pi * x
    powers = z**2 + z**0.5 + np.sqrt(w) + np.log(z) + 2.0**w
    chosen = np.where(x > 0, z.conj(), x) + z.real - np.imag(w) + np.zeros_like(z)
    sums = z.sum(0) + np.mean(w) + np.cumsum(z, axis=1)[1]
    return (
        turned,
        mixed,
        powers,
        chosen,
        sums,
        z @ w.T,
        x @ z.T,
        z == w[::-1],
        np.isfinite(z),
        z[0, 0],
    )


def movement(z, w, x):
    out = np.zeros((3, 4), np.complex64)
    out[1] = z[0]
    out[2, 1:] = x[0, :3]
    left, right = np.split(w, 2, axis=-1)
    joined = np.concatenate([right, left, x.astype(np.complex64)], axis=-1)
    picked = np.take(z, np.array([3, 0]), axis=-1)
    padded = np.pad(z, ((0, 1), (2, 0)))
    return out, joined, picked, padded, np.stack([z, w], -1).reshape(-1, 2).T, np.roll(z, 1, 1)


def recurrence(z, w, x):
    h, hs = np.zeros(4, np.complex64), []
    for row in x:
        h = h * w[0] + row
        hs.append(h if h[0].real > 0 else z[0])
    return np.stack(hs), hs, np.einsum("ij,kj->ik", z, w)


@ENGINES
@pytest.mark.parametrize("f", [arithmetic, movement, recurrence])
def test_complex_numbers_are_numpys(f, engine):
    args = drawn(3, 4), drawn(1, 3, 4)[0], real(3, 4)
    assert_near(engine(ry.function(f))(*args), f(*args))


def test_a_model_with_complex_constants_is_saved(tmp_path):
    args = drawn(3, 4), drawn(1, 3, 4)[0], real(3, 4)
    model = ry.function(arithmetic)
    for module in (
        ry.Module(model, {"w": args[1]}),
        ry.decompose(ry.Module(model, {"w": args[1]}), *args[::2]),
    ):
        ry.save(module, tmp_path / "m.rly")
        assert_near(ry.load(tmp_path / "m.rly")(*args[::2]), arithmetic(*args))
    assert_near(ry.compile(model, params={"w": args[1]})(*args[::2]), arithmetic(*args))


@pytest.mark.parametrize(
    "f",
    [
        lambda z: z < z,
        lambda z: z.max(),
        lambda z: ops.sort(z),
        lambda z: z.astype(ry.float32),
        lambda z: ops.fft.rfft(z),
    ],
)
def test_what_needs_real_numbers_says_so(f):
    with pytest.raises(ry.Error, match="complex|real"):
        ry.interpret(ry.Function([z := ry.var("z")], f(z)))(drawn(3))


def transforms(x, z):
    return np.fft.fft(z), np.fft.ifft(z), np.fft.rfft(x), np.fft.irfft(z, x.shape[-1])


LENGTHS = [1, 2, 3, 8, 15, 49, 77, 97, 400, 512, 1009, 4100]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_compile_takes_any_length(dtype):
    types = ry.Tensor["B", "N", dtype], ry.Tensor["B", "N", drawn(1, dtype=dtype).dtype]
    run = ry.compile(ry.function(transforms)).prepare(*types)
    for n in LENGTHS:
        for rows in (0, 1, 3, 37):
            args = real(rows, n, dtype=dtype), drawn(rows, n, dtype=dtype)
            assert_near(run(*args), transforms(*args), 30 * np.finfo(dtype).eps)


@ENGINES
@pytest.mark.parametrize("n", [400, 512, 106])
def test_a_fixed_length(n, engine):
    args = real(19, n), drawn(19, n)
    assert_near(engine(ry.function(transforms))(*args), transforms(*args))


def options(x, z):
    return (
        *(
            np.fft.fft(x, 9, 0, "ortho"),
            np.fft.ifft(z, 3, norm="forward"),
            np.fft.rfft(x, n=3, axis=1),
        ),
        *(np.fft.irfft(z), np.fft.irfft(z, 5, 0), np.fft.irfft(z, 17), np.fft.irfft(x)),
        *(np.fft.hfft(z), np.fft.ihfft(x), np.fft.fft2(x), np.fft.ifftn(z, (3, 4), (0, 2))),
        *(np.fft.rfft2(x), np.fft.irfftn(z), np.fft.fftshift(z), np.fft.ifftshift(x, -1)),
    )


@ENGINES
def test_numpys_options(engine):
    args = real(4, 6, 5), drawn(4, 6, 5)
    assert_near(engine(ry.function(options))(*args), options(*args))


def test_outside_a_model():
    assert_near(ops.fft.rfft(real(10, dtype=np.float64)), np.fft.rfft(real(10, dtype=np.float64)))
    assert_near(ops.fft.fft(np.arange(4)), np.fft.fft(np.arange(4)).astype(np.complex64))
    for n in (4, 5):
        assert_near(ops.fft.fftfreq(n, 0.1), np.fft.fftfreq(n, 0.1).astype(np.float32))
        assert_near(ops.fft.rfftfreq(n), np.fft.rfftfreq(n).astype(np.float32))
    with pytest.raises(ry.Error, match="at least one point"):
        ops.fft.fft(real(0))


FRAMINGS = [
    {"n_fft": 16},
    {"n_fft": 15, "hop_length": 4, "win_length": 13, "normalized": True},
    {"n_fft": 16, "hop_length": 5, "center": False, "onesided": False},
]


@ENGINES
@pytest.mark.parametrize("framing", FRAMINGS)
def test_stft_and_istft_are_torchs(framing, engine):
    x, window = real(2, 70), torch.hamming_window(framing.get("win_length", framing["n_fft"]))
    spectra = torch.stft(torch.tensor(x), window=window, return_complex=True, **framing)
    changed = spectra * torch.tensor(real(*spectra.shape))
    expected = [torch.istft(changed, window=window, length=n, **framing) for n in (None, 60, 72)]
    signal, z = ry.var("x"), ry.var("z")
    made = [ops.istft(z, window=window.numpy(), length=n, **framing) for n in (None, 60, 72)]
    model = ry.Function([signal, z], (ops.stft(signal, window=window.numpy(), **framing), *made))
    assert_near(engine(model)(x, changed), (spectra, *expected))


def test_signals_that_cannot_be_transformed():
    with pytest.raises(ry.Error, match="too short"):
        ops.stft(real(8), 16)
    with pytest.raises(ry.Error, match="uncovered"):
        ops.istft(drawn(9, 4), 16, window=np.hanning(16), center=False)


def loss(m, x, gain, z):
    spectra = m.stft(x, 16, 4, return_complex=True) * gain
    y = m.istft(spectra, 16, 4, length=x.shape[-1])
    wide = m.fft.irfft(m.fft.rfft(y, 53) * z, 53)
    return (wide * wide).sum() + m.abs(m.fft.fft(x * z[0], 7)).sum() + m.angle(z).sum()


@ENGINES
@pytest.mark.filterwarnings("ignore:A window was not provided")
def test_gradients_are_torchs(engine):
    args = real(2, 40), real(9, 1), drawn(27)
    tensors = [torch.tensor(x, requires_grad=True) for x in args]
    expected = torch.autograd.grad(loss(torch, *tensors), tensors)
    inputs = [*map(ry.var, "xgz")]
    gradient = ry.grad(ry.Function(inputs, loss(ops, *inputs)), argnums=(0, 1, 2))
    assert_near(engine(gradient)(*args), expected, 1e-5)


def test_jvp_and_vmap():
    @ry.function
    def spectrum(x):
        return ops.fft.rfft(x * x)

    x, dx = real(3, 12), real(1, 3, 12)[0]
    assert_near(ry.jvp(spectrum, (x,), (dx,))[1], np.fft.rfft(2 * x * dx))
    assert_near(ry.compile(ry.vmap(spectrum))(x), np.fft.rfft(x * x))


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_file_holds_pairs(suffix, tmp_path):
    args = real(3, 12), drawn(3, 12)
    runtimes.write(ry.function(transforms), path := tmp_path / f"m{suffix}", *args)

    def pairs(z):
        return np.stack([z.real, z.imag], -1) if z.dtype.kind == "c" else z

    assert_near(runtimes.runner(path)(*map(pairs, args)), [*map(pairs, transforms(*args))], 1e-5)
