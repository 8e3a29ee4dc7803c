"""Removes the noise from speech, by Nils Westhausen's DTLN (MIT): samples in, samples out.

The folder or hub repository holds model_1.onnx and model_2.onnx, which are `pretrained_model` in
github.com/breizhn/DTLN. It needs the `onnx` extra, and wav_files.py beside it.

    python examples/denoise.py FOLDER noisy.wav clean.wav --save dtln.rly
    relayish build dtln.rly dtln.a 'Tensor[None]'     # the same, as a C library
"""

import argparse
import sys
from pathlib import Path

from wav_files import read_wav, write_wav

import relayish as ry
from relayish import ops

BLOCK, HOP = 512, 128
DELAY = BLOCK - HOP


def denoiser(folder):
    """One network masks each block's spectrum, and the other refines its samples."""
    masker, refiner = (ry.load(Path(folder, f"model_{n}.onnx")) for n in (1, 2))

    @ry.function
    def denoise(samples):
        padded = ops.concatenate([ops.zeros(DELAY), samples, ops.zeros(BLOCK)])
        first = second = ops.zeros((1, 2, 128, 2))
        overlap, hops = ops.zeros(DELAY), []
        for block in ops.sliding_window_view(padded, BLOCK, 0)[::HOP]:
            spectrum = ops.fft.rfft(block[None, None])
            mask, first = masker(ops.abs(spectrum), first)
            clean, second = refiner(ops.fft.irfft(spectrum * mask), second)
            added = clean[0, 0] + ops.concatenate([overlap, ops.zeros(HOP)])
            overlap = added[HOP:]
            hops.append(added[:HOP])
        return ops.stack(hops).reshape(-1)[DELAY : DELAY + len(samples)]

    return denoise


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a hub name")
    parser.add_argument("noisy", help="a PCM WAV file")
    parser.add_argument("clean", help="the WAV file to write, in mono at 16 kHz")
    parser.add_argument("--save", metavar="FILE.rly", help="also save the whole model")
    args = parser.parse_args(argv)
    samples, folder = read_wav(args.noisy), args.model
    try:
        if not Path(folder).is_dir():
            from huggingface_hub import snapshot_download

            folder = snapshot_download(args.model, allow_patterns="model_?.onnx")
    except (ImportError, OSError, ValueError) as cause:
        sys.exit(f"{args.model} is no folder, and cannot be fetched from the hub: {cause}")
    try:
        model = denoiser(folder)
        write_wav(args.clean, ry.compile(model)(samples))
        if args.save:
            ry.save(model, args.save)
    except (ry.Error, OSError) as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
