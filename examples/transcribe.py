"""Prints what is said in a WAV file, by OpenAI's Whisper.

Each half minute goes from samples to tokens in one compiled call. It needs `torch`, `transformers`,
and wav_files.py beside it.

    python examples/transcribe.py recording.wav --model openai/whisper-tiny
"""

import argparse
import sys

import numpy as np
import rich.console
import rich.progress
import torch
import transformers as hf
from wav_files import RATE, read_wav

import relayish as ry
from relayish import ops


def transcriber(net, front, language):
    """A model from samples to tokens, around the network's encoder and one step of its decoder."""
    config = net.generation_config
    prompt = [config.decoder_start_token_id, config.no_timestamps_token_id]
    if getattr(config, "is_multilingual", False):
        if f"<|{language}|>" not in config.lang_to_id:
            sys.exit(f"the model has no language {language!r}; give a code such as en or de")
        prompt[1:1] = config.lang_to_id[f"<|{language}|>"], config.task_to_id["transcribe"]
    prompt, end = np.array([prompt]), config.eos_token_id
    longest = net.config.max_target_positions - prompt.size
    banned = np.zeros((2, net.config.vocab_size), np.float32)  # for the first token, and the rest
    banned[:, config.suppress_tokens or []] = -np.inf
    banned[0, config.begin_suppress_tokens or []] = -np.inf

    features = torch.zeros(1, front.feature_size, front.nb_max_frames)
    encode = ry.from_torch(net.model.encoder, features)
    example = {
        "decoder_input_ids": torch.tensor(prompt),
        "encoder_outputs": (torch.zeros(1, net.config.max_source_positions, net.config.d_model),),
        "cache": hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache()),
    }
    step = ry.from_torch(net, example)
    length, size, hop = front.n_samples, front.n_fft, front.hop_length
    window, filters = torch.hann_window(size).numpy(), front.mel_filters.astype(np.float32)

    @ry.function
    def transcribe(samples):
        padded = ops.concatenate([samples, ops.zeros(length - len(samples))]).reshape(length)
        power = ops.abs(ops.stft(padded, size, hop, window=window)[:, :-1]) ** 2
        levels = ops.log(ops.maximum(power.T @ filters, 1e-10)).T[None] / np.log(10)
        heard = encode((ops.maximum(levels, levels.max() - 8) + 4) / 4).last_hidden_state
        tokens, cache, made = prompt, step.initial_state, []
        while len(made) < longest:
            out = step(tokens, (heard,), cache)
            token = ops.argmax(out.logits[0, -1] + banned[min(len(made), 1)])
            if token == end:
                break
            tokens, cache = token[None, None], out.cache
            made.append(token)
        return made

    return transcribe


def pieces(samples, longest):
    """Cut where the last sixth of each is quietest, which is seldom within a word."""
    while len(samples) > longest:
        start, tenth = longest - longest // 6, RATE // 10
        loudness = np.convolve(samples[start:longest] ** 2, np.ones(tenth), "valid")
        piece, samples = np.split(samples, [start + loudness.argmin() + tenth // 2])
        yield piece
    yield samples


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wav", help="a PCM WAV file")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a hub name, or a folder")
    parser.add_argument("--language", default="en", help="the code of the language that is spoken")
    parser.add_argument("--int8", action="store_true", help="faster, but some words change")
    args = parser.parse_args(argv)
    samples = read_wav(args.wav)
    try:
        net = hf.WhisperForConditionalGeneration.from_pretrained(args.model).eval()
        processor = hf.WhisperProcessor.from_pretrained(args.model)
    except OSError as cause:
        sys.exit(f"cannot load {args.model}: {cause}")
    model = transcriber(net, processor.feature_extractor, args.language)
    run = ry.compile(ry.quantize(model) if args.int8 else model)
    heard = [
        piece for piece in pieces(samples, processor.feature_extractor.n_samples) if piece.any()
    ]
    progress = rich.progress.track(heard, "Transcribing", console=rich.console.Console(stderr=True))
    tokens = [int(token) for piece in progress for token in run(piece)]
    print(processor.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
