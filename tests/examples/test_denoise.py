import numpy as np
import onnxruntime
import pytest

import relayish as ry
from examples import denoise
from tests.deploy.running import Call, Program, assert_arrays


def block_by_block(folder, samples):
    """In onnxruntime, with NumPy's transforms."""
    models = [onnxruntime.InferenceSession(folder / f"model_{n}.onnx") for n in (1, 2)]
    states, padded = [np.zeros((1, 2, 128, 2), np.float32)] * 2, np.pad(samples, (384, 512))

    def through(n, x):
        names = (port.name for port in models[n].get_inputs())
        y, states[n] = models[n].run(
            None, dict(zip(names, (x[None, None], states[n]), strict=True))
        )
        return y[0, 0]

    clean = np.zeros_like(padded)
    for start in range(0, len(padded) - 511, 128):
        spectrum = np.fft.rfft(padded[start : start + 512])
        clean[start : start + 512] += through(1, np.fft.irfft(spectrum * through(0, abs(spectrum))))
    return clean[384:-512]


def test_samples_to_samples_in_python_and_in_c(assets, tmp_path):
    folder, noisy = assets / "models/dtln", assets / "data/speech/gtcrn_mix.wav"
    words = folder, noisy, tmp_path / "clean.wav", "--save", tmp_path / "dtln.rly"
    denoise.main(list(map(str, words)))
    expected = block_by_block(folder, samples := denoise.read_wav(noisy))
    assert 0.01 < expected.std() < samples.std()
    np.testing.assert_allclose(denoise.read_wav(tmp_path / "clean.wav"), expected, atol=1e-4)
    program = Program(tmp_path, ry.load(tmp_path / "dtln.rly"), ry.Tensor[None])
    calls = [Call((samples[:n],), block_by_block(folder, samples[:n])) for n in (20_001, 5, 0)]
    for call, outcome in zip(calls, program(*calls), strict=True):
        assert_arrays(outcome.arrays, call.result, 1e-4)


def test_a_folder_without_the_model(assets, tmp_path):
    with pytest.raises(SystemExit, match="model_1.onnx"):
        denoise.main([str(tmp_path), str(assets / "data/speech/gtcrn_mix.wav"), "clean.wav"])
