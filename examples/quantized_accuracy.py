"""Counts the answers of two published models that each scheme of `ry.quantize` changes.

    python examples/quantized_accuracy.py g2p_en-2.1.0-py3-none-any.whl words.txt \\
        silero_vad.onnx recording.wav ...

`g2p.py` and `speech_segments.py` say where the models are published.
"""

import argparse
from pathlib import Path

import g2p
import numpy as np
import speech_segments

import relayish as ry

SCHEMES = ("int8", "int8-weights", "float16", "bfloat16")


def pronunciations(module, words):
    run = ry.compile(module)
    return [list(run(g2p.spell(word))) for word in words]


def probabilities(module, clips):
    return np.concatenate([speech_segments.speech_probabilities(module, clip) for clip in clips])


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("g2p", "words", "silero"):
        parser.add_argument(name, type=Path)
    parser.add_argument("wavs", nargs="+", type=Path)
    args = parser.parse_args(argv)
    speller, listener = ry.Module(g2p.pronounce, g2p.load_weights(args.g2p)), ry.load(args.silero)
    words, clips = (
        args.words.read_text("utf-8").split(),
        [*map(speech_segments.read_wav, args.wavs)],
    )
    said, heard = pronunciations(speller, words), probabilities(listener, clips)
    for scheme in SCHEMES:
        again = pronunciations(ry.quantize(speller, scheme), words)
        same = sum(a == b for a, b in zip(said, again, strict=True))
        narrow = probabilities(ry.quantize(listener, scheme), clips)
        agreed = np.sum((narrow > 0.5) == (heard > 0.5))
        print(
            f"{scheme}: {same} of {len(words)} words and {agreed} of {len(heard)} frames are as in "
            f"float32; no probability moves by more than {abs(narrow - heard).max():.3f}"
        )


if __name__ == "__main__":
    main()
