"""Spelling to phonemes with a published model: a GRU encoder and a greedy GRU decoder.

The weights are by Kyubyong Park and Jongseok Kim (Apache-2.0), in their PyPI package:

    pip download --no-deps g2p-en==2.1.0
    python examples/g2p.py g2p_en-2.1.0-py3-none-any.whl compiler recursion

Give the wheel, or the `checkpoint20.npz` inside it. Nothing in the package is run.
"""

import argparse
import io
import statistics
import string
import sys
import time
import zipfile

import numpy as np

import relayish as ry
from relayish import Cons, Nil, ops

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW".split()  # noqa: SIM905
OTHERS = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH".split()  # noqa: SIM905
PHONEMES = [
    "<pad>",
    "<unk>",
    "<s>",
    "</s>",
    *sorted(OTHERS + [v + s for v in VOWELS for s in "012"]),
]
LETTERS_END, START, STOP, LONGEST = 2, 2, 3, 20


@ry.function
def gru(token, h, layer):
    """One step on an embedded token, by PyTorch's convention."""
    xr, xz, xn = ops.split(ops.dense(layer.emb[token], layer.w_ih, layer.b_ih), 3)
    hr, hz, hn = ops.split(ops.dense(h, layer.w_hh, layer.b_hh), 3)
    r, z = ops.sigmoid(xr + hr), ops.sigmoid(xz + hz)
    return (1 - z) * ops.tanh(xn + r * hn) + z * h


@ry.function
def encode(letters, h, layer):
    match letters:
        case Nil():
            return gru(LETTERS_END, h, layer)
        case Cons(letter, rest):
            return encode(rest, gru(letter, h, layer), layer)


@ry.function
def decode(token, h, left, layer, out):
    if left == 0:
        return Nil()
    h = gru(token, h, layer)
    token = ops.argmax(ops.dense(h, out.w, out.b))
    if token == STOP:
        return Nil()
    return Cons(token, decode(token, h, left - 1, layer, out))


@ry.function
def pronounce(letters, enc, dec, fc):
    """A list of letters in, a list of phonemes out."""
    h = encode(letters, ops.zeros(enc.w_hh.shape[1]), enc)
    return decode(START, h, LONGEST, dec, fc)


def pronounce_with_numpy(letters, enc, dec, fc):
    """The same model, as one would write it without a compiler."""

    def step(token, h, layer):
        x = layer["w_ih"] @ layer["emb"][token] + layer["b_ih"]
        y = layer["w_hh"] @ h + layer["b_hh"]
        n = len(h)
        gates = 1 / (1 + np.exp(-(x[: 2 * n] + y[: 2 * n])))
        r, z = gates[:n], gates[n:]
        return (1 - z) * np.tanh(x[2 * n :] + r * y[2 * n :]) + z * h

    h = np.zeros(enc["w_hh"].shape[1], np.float32)
    for token in [*letters, LETTERS_END]:
        h = step(token, h, enc)
    phonemes, token = [], START
    for _ in range(LONGEST):
        h = step(token, h, dec)
        token = np.argmax(fc["w"] @ h + fc["b"])
        if token == STOP:
            break
        phonemes.append(token)
    return phonemes


def load_weights(path):
    """The three layers, each a dict of arrays."""
    with zipfile.ZipFile(path) as archive:
        inner = "g2p_en/checkpoint20.npz"
        source = io.BytesIO(archive.read(inner)) if inner in archive.namelist() else path
    with np.load(source) as arrays:
        return {
            layer: {k.removeprefix(layer + "_"): arrays[k] for k in arrays if k.startswith(layer)}
            for layer in ("enc", "dec", "fc")
        }


def spell(word):
    return [LETTERS.index(c if c in LETTERS else "<unk>") for c in word.lower()]


def microseconds_a_word(models, words, rounds=15):
    """The median for each model, timed in turn."""
    times = [[] for _ in models]
    for _ in range(rounds):
        for model, taken in zip(models, times, strict=True):
            start = time.perf_counter()
            for word in words:
                list(model(word))
            taken.append((time.perf_counter() - start) / len(words) * 1e6)
    return [statistics.median(taken) for taken in times]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("weights", help="g2p-en's wheel, or its checkpoint20.npz")
    parser.add_argument("words", nargs="*", default=["compiler", "recursion", "tensor", "relayish"])
    args = parser.parse_args()
    try:
        weights = load_weights(args.weights)
    except (OSError, ValueError, zipfile.BadZipFile) as cause:
        sys.exit(f"cannot read {args.weights}: {cause}")
    if not all(weights.values()):
        sys.exit(f"{args.weights} does not hold g2p-en's weights")

    print("pronounce:", ry.infer(ry.Module(pronounce, weights), [3, 1, 20]), end="\n\n")
    run = ry.compile(pronounce, params=weights, threads=1)
    words = [spell(word) for word in args.words]
    for text, word in zip(args.words, words, strict=True):
        print(f"{text:>16}  {' '.join(PHONEMES[p] for p in run(word))}")
    ours, theirs = microseconds_a_word([run, lambda w: pronounce_with_numpy(w, **weights)], words)
    print(f"\n{ours:.0f} us a word compiled, {theirs:.0f} us with NumPy: {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
