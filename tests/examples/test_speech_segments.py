import wave

import numpy as np
import pytest

from examples import speech_segments as example


def write_wav(path, samples, rate=16_000, width=2):
    """`samples` is [time, channels]."""
    whole = (samples * 2.0**31).astype("<i4")[..., None].view(np.uint8)[..., 4 - width :]
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes((whole ^ 0x80 if width == 1 else whole).tobytes())
    return path


@pytest.mark.parametrize(("rate", "width"), [(8_000, 1), (16_000, 2), (44_100, 3), (48_000, 4)])
def test_any_pcm_file_is_read_as_16_khz_mono(tmp_path, rate, width):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    path = write_wav(tmp_path / "tone.wav", tone(rate)[:, None] * [0.5, 1.5], rate, width)
    np.testing.assert_allclose(example.read_wav(path), tone(16_000), atol=2**-6)


def test_it_finds_the_speech_between_silences(assets, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(example, "FRAMES_A_CALL", 70)
    speech, silence = example.read_wav(assets / "data/speech/librivox_0880.wav"), np.zeros(32_000)
    path = write_wav(tmp_path / "twice.wav", np.concatenate([silence, speech] * 2)[:, None])
    example.main([str(assets / "models/silero/silero_vad.onnx"), str(path)])
    printed = [line.split()[::3] for line in capsys.readouterr().out.splitlines()]
    np.testing.assert_allclose(np.array(printed, float), [[2, 5], [7, 10]], atol=0.4)


def test_another_kind_of_file_is_named(tmp_path):
    (path := tmp_path / "song.wav").write_bytes(b"ID3" * 20)
    with pytest.raises(SystemExit, match="cannot read .*song.wav as a PCM WAV file"):
        example.main(["silero_vad.onnx", str(path)])
