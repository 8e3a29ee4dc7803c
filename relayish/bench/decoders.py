"""The `decoders` suite: published speech and text models, which it fetches from Hugging Face."""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

import atexit
import functools
import json
import os
import shutil
import tempfile
import wave
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import relayish as ry
from relayish import ops
from relayish.bench import cases
from relayish.bench.cases import Case
from relayish.diagnostics import error
from relayish.formats.importing import require

WHISPER, GPT2 = "openai/whisper-tiny", "distilbert/distilgpt2"
_MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_CLIP = "data/speech/librivox_0880.wav"
_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."
PROMPTS, TOKENS = (12, 512), 32


def _both(
    name: str, sizes: str, model: Any, example: Sequence[Any], job: dict[str, Any]
) -> Iterator[Case]:
    """In float32, and then quantized beside onnxruntime's int8. A worker starts from a file."""
    job = {**job, "model": "transformers", "examples": [tuple(map(cases.plain, example))]}

    def case(title: str, module: ry.Module, **options: Any) -> Case:
        if not (path := Path(job["folder"], f"{title}.rly")).exists():
            ry.save(module, path)
        build = functools.partial(ry.load, path)
        return Case(title, sizes, build(), {}, [tuple(example)], build, job | options)

    yield (wide := case(name, ry.Module(model)))
    yield replace(case(f"{name}, int8", ry.quantize(model), int8=True), wide=wide)


def whisper(folder: Path, samples: np.ndarray, name: str = WHISPER) -> Iterator[Case]:
    """From samples to tokens: the spectrogram, the encoder, and greedy decoding of English."""
    import torch
    import transformers as hf

    net = hf.WhisperForConditionalGeneration.from_pretrained(name).eval()
    front, config = hf.WhisperFeatureExtractor.from_pretrained(name), net.generation_config
    encode = ry.from_torch(
        net.model.encoder, torch.zeros(1, front.feature_size, front.nb_max_frames)
    )
    heard = (torch.zeros(1, net.config.max_source_positions, net.config.d_model),)
    empty = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
    start = [config.decoder_start_token_id, config.lang_to_id["<|en|>"]]
    prompt = np.array([[*start, config.task_to_id["transcribe"], config.no_timestamps_token_id]])
    example = {"decoder_input_ids": torch.tensor(prompt), "encoder_outputs": heard, "cache": empty}
    step, bias = ry.from_torch(net, example), np.zeros((2, net.config.vocab_size), np.float32)
    bias[:, config.suppress_tokens] = bias[0, config.begin_suppress_tokens] = -np.inf
    window, filters = torch.hann_window(400).numpy(), front.mel_filters.astype(np.float32)
    length, end, count = front.n_samples, config.eos_token_id, net.config.max_target_positions - 4

    @ry.function
    def transcribe(samples):
        padded = ops.concatenate([samples, ops.zeros(length - len(samples))]).reshape(length)
        power = ops.abs(ops.stft(padded, 400, 160, window=window)[:, :-1]) ** 2
        levels = ops.log(ops.maximum(power.T @ filters, 1e-10)).T[None] / np.log(10)
        heard = encode((ops.maximum(levels, levels.max() - 8) + 4) / 4).last_hidden_state
        tokens, cache, made = prompt, step.initial_state, []
        while len(made) < count:
            out = step(tokens, (heard,), cache)
            token = ops.argmax(out.logits[0, -1] + bias[min(len(made), 1)])
            if token == end:
                break
            tokens, cache = token[None, None], out.cache
            made.append(token)
        return ops.stack(made)

    job = {"kind": "whisper", "name": name, "folder": str(folder), "prompt": prompt, "bias": bias}
    job |= {"window": window, "filters": filters, "samples": length, "end": end, "count": count}
    return _both(
        Path(name).name, f"{len(samples) / 16_000:.1f} s of speech", transcribe, [samples], job
    )


def gpt2(
    folder: Path, seed: int, name: str = GPT2, prompts: Sequence[int] = PROMPTS
) -> Iterator[Case]:
    """Greedy tokens, from the cache that a prompt has left."""
    import torch
    import transformers as hf

    net = hf.AutoModelForCausalLM.from_pretrained(name).eval()
    step = ry.from_torch(net, {"input_ids": torch.tensor([[1, 2, 3]]), "cache": hf.DynamicCache()})

    @ry.function
    def generate(token, cache):
        made = []
        for _ in range(TOKENS):
            out = step(token, cache)
            token, cache = ops.argmax(out.logits, -1), out.cache
            made.append(token[0, 0])
        return ops.stack(made)

    job = {"kind": "gpt2", "name": name, "folder": str(folder), "count": TOKENS}
    for length in prompts:
        prompt = np.random.default_rng(seed).integers(0, net.config.vocab_size, (1, length))
        example = prompt[:, -1:], step(prompt[:, :-1], step.initial_state).cache
        sizes = f"{TOKENS} tokens after a prompt of {length}"
        yield from _both(Path(name).name, sizes, generate, example, job)


def _fetched(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def _files(folder: Path, seed: int) -> Iterator[Case]:
    ones = np.ones((1, 512), np.int64)
    ids = np.random.default_rng(seed).integers(1000, 2000, ones.shape)
    path = Path(shutil.copy(_fetched(*_MINILM), folder / "minilm.onnx"))
    yield cases.of_file("MiniLM", path, ry.load(path), [(ids, ones, 0 * ones)])
    table = json.loads(_fetched(_PIPER[0], f"{_PIPER[1]}.json").read_bytes())["phoneme_id_map"]
    ids = np.array([[n for sound in f"^{_PHONEMES}$" for n in (*table[sound], 0)]])
    path = Path(shutil.copy(_fetched(*_PIPER), folder / "piper.onnx"))
    # The noise is drawn, but scaled by 0, so that the engines can be compared.
    example = ids, np.array([ids.size]), np.array([0, 1, 0], np.float32)
    yield replace(cases.of_file("Piper", path, ry.load(path), [example]), tolerance=1e-3)


def decoders(assets: Path | None, seed: int, say: Callable[[str], None]) -> Iterator[Case]:
    for package in ("torch", "transformers"):
        require(package, "bench,torch", "this suite")
    atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="relayish-bench-")))
    try:
        if (clip := Path(assets or os.environ.get("RELAYISH_ASSETS", ""), _CLIP)).is_file():
            with wave.open(str(clip)) as file:
                samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
            yield from whisper(folder, samples / np.float32(2**15))
        else:
            say(f"skipped: Whisper, which needs {_CLIP} in --assets FOLDER")
        yield from gpt2(folder, seed)
        yield from _files(folder, seed)
    except OSError as cause:
        raise error("bad-file", f"cannot fetch a model: {cause}") from None
