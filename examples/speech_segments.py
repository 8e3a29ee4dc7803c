"""Prints where a WAV file holds speech, by streaming a published voice activity model over it.

The model is Silero VAD, by the Silero Team (MIT). It is `silero_vad/data/silero_vad.onnx` in their
PyPI package, `silero-vad`. Reading it needs the `onnx` extra, and wav_files.py beside it.

    python examples/speech_segments.py silero_vad.onnx recording.wav
"""

import argparse
import sys

import numpy as np
from wav_files import RATE, read_wav

import relayish as ry

HOP, CONTEXT = 512, 64  # Each frame is 512 new samples, after 64 old ones.
FRAMES_A_CALL = 2_000


def speech_probabilities(model, samples):
    """One for each frame. The state that a call returns starts the next."""
    run = ry.compile(ry.stream(model, state={"state": "stateN"}), params={"sr": RATE})
    padded = np.pad(samples, (CONTEXT, -len(samples) % HOP if len(samples) else HOP))
    frames = np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + HOP)[::HOP, None]
    state, chunks = np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(frames), FRAMES_A_CALL):
        probabilities, state = run(frames[start : start + FRAMES_A_CALL], state)
        chunks.append(probabilities.ravel())
    return np.concatenate(chunks)


def segments(probabilities, threshold=0.5, least_silence=0.2, least_speech=0.1):
    """Start and end times in seconds. Speech goes on until it falls well below the threshold."""
    found, speaking = [], False
    for frame, probability in enumerate(probabilities):
        start, end = frame * HOP / RATE, (frame + 1) * HOP / RATE
        speaking = probability >= (0.7 * threshold if speaking else threshold)
        if speaking and found and start - found[-1][1] < least_silence:
            found[-1] = (found[-1][0], end)
        elif speaking:
            found.append((start, end))
    return [(start, end) for start, end in found if end - start >= least_speech]


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="silero_vad.onnx")
    parser.add_argument("wav", help="a PCM WAV file")
    parser.add_argument("--threshold", type=float, default=0.5, help="from 0 to 1; default 0.5")
    args = parser.parse_args(argv)
    samples = read_wav(args.wav)
    try:
        found = segments(speech_probabilities(ry.load(args.model), samples), args.threshold)
    except ry.Error as failure:
        sys.exit(str(failure))
    for start, end in found:
        print(f"{start:7.2f} s to {min(end, len(samples) / RATE):7.2f} s")
    if not found:
        print("no speech")


if __name__ == "__main__":
    main()
