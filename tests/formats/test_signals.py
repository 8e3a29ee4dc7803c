"""Fourier transforms and complex numbers in imported models."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import relayish as ry
from tests.formats.exporting import runtimes
from tests.formats.from_onnx.models import one_node
from tests.formats.from_torch.checks import Forward
from tests.ops.test_signals import assert_near, drawn, real


def masked(self, x):
    spectra = torch.stft(x, 16, 4, window=self.window, return_complex=True)
    gains = self.gain(spectra.abs().transpose(1, 2)).sigmoid().transpose(1, 2)
    changed = torch.polar(spectra.abs() * gains, spectra.angle()) + 0.5j * spectra.conj()
    return torch.istft(changed, 16, 4, window=self.window, length=x.size(1)), spectra


def convolved(self, x):
    n = 2 * x.size(-1)
    product = torch.fft.rfft(x, n) * torch.fft.rfft(self.window, n=n)
    both = torch.fft.fftshift(torch.fft.fft2(x, norm="ortho"), -1)
    return torch.fft.irfft(product, n)[..., : x.size(-1)], both.real - both.imag


def rotary(self, x):
    pairs = torch.view_as_complex(x[:, :32].reshape(x.size(0), 16, 2))
    return torch.view_as_real(pairs * self.turns).flatten(1), torch.complex(x, -x).sum(1)


@pytest.mark.parametrize("forward", [masked, convolved, rotary])
def test_torch(forward, tmp_path):
    parts = {"window": torch.hann_window(16), "turns": torch.tensor(drawn(16))}
    module = Forward(forward, gain=torch.nn.Linear(9, 9), **parts)
    ry.save(ry.from_torch(module, torch.tensor(real(2, 40))), tmp_path / "m.rly")
    x = real(3, 58)
    assert_near(ry.compile(ry.load(tmp_path / "m.rly"))(x), module(torch.tensor(x)), 1e-5)


def test_tflite():
    """TensorFlow 2.22 made the file of `tf.signal.stft` and `tf.signal.rfft2d`."""
    path, x = Path(__file__).with_name("converted") / "spectra.tflite", real(1, 64)
    got, expected = ry.compile(ry.load(path))(x), runtimes.runner(path)(x)
    assert_near(*(sorted(results, key=np.sum) for results in (got, expected)))


@pytest.mark.parametrize("parts", [1, 2])
def test_onnxs_stft_takes_any_length(parts, tmp_path):
    weights, path = {"step": np.int64(5), "window": real(12)}, tmp_path / "m.onnx"
    model = one_node("STFT", {"x": real(2, 40, parts)}, weights, onesided=2 - parts)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "samples"
    onnx.save(model, path)
    x = real(2, 71, parts)
    signal = x[..., 0] + (1j * x[..., 1] if parts == 2 else 0)
    frames = np.lib.stride_tricks.sliding_window_view(signal, 12, 1)[:, ::5] * real(12)
    spectra = (np.fft.rfft if parts == 1 else np.fft.fft)(frames)
    assert_near(ry.compile(ry.load(path))(x), np.stack([spectra.real, spectra.imag], -1))
