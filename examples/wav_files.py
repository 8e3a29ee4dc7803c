"""Reads and writes WAV files as the speech examples want them: mono floats at 16 kHz."""

import sys
import wave

import numpy as np

RATE = 16_000


def read_wav(path):
    """A PCM file of any width, rate and number of channels."""
    try:
        with wave.open(str(path)) as file:
            width, channels, rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
            raw = np.frombuffer(file.readframes(file.getnframes()), np.uint8)
        raw = raw[: len(raw) - len(raw) % (width * channels)].reshape(-1, width)
        words = np.zeros((len(raw), 4), np.uint8)
        words[:, 4 - width :] = raw ^ 0x80 if width == 1 else raw  # Only 8 bits are unsigned.
        samples = words.view("<i4").reshape(-1, channels).mean(1) / 2**31
        count = len(samples) * RATE // rate
    except (OSError, EOFError, ValueError, ZeroDivisionError, wave.Error) as cause:
        sys.exit(f"cannot read {path} as a PCM WAV file: {str(cause) or 'it is cut off'}")
    if count and rate != RATE:
        samples = np.fft.irfft(np.fft.rfft(samples), count) * (count / len(samples))
    return samples[:count].astype(np.float32)


def write_wav(path, samples):
    with open(path, "wb") as stream, wave.open(stream, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.clip(np.round(samples * 2**15), -(2**15), 2**15 - 1).astype("<i2"))
