"""transcribe.py and generate.py, on tiny random models and, thoroughly, on the published ones."""

import os
import string

import numpy as np
import pytest
import torch
import transformers as hf

from examples import generate, transcribe
from tests.examples.test_speech_segments import write_wav

published = pytest.mark.skipif(
    not os.environ.get("RELAYISH_THOROUGH"), reason="it fetches a model: set RELAYISH_THOROUGH"
)
END = "<|endoftext|>"
LETTERS = {text: i for i, text in enumerate([END, "Ġ", *string.ascii_letters])}
MARKS = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"


def tiny_gpt2(folder, positions=24):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": positions}
    sizes |= {"vocab_size": len(LETTERS), "initializer_range": 0.5}
    config = hf.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    net, tokenizer = hf.GPT2LMHeadModel(config).eval(), hf.GPT2Tokenizer(LETTERS, [])
    for part in net, tokenizer:
        part.save_pretrained(folder)
    return net, tokenizer


def tiny_whisper(folder):
    """It hears a second at a time."""
    torch.manual_seed(0)
    tokenizer = hf.WhisperTokenizer(LETTERS, [], extra_special_tokens=list(MARKS))
    start, english, task, plain = marks = tokenizer.convert_tokens_to_ids(list(MARKS))
    tokens = {"decoder_start_token_id": start, "suppress_tokens": marks}
    tokens |= {"begin_suppress_tokens": [0, 1], "eos_token_id": 0, "pad_token_id": 0}
    sizes = {"d_model": 16, "max_source_positions": 50, "max_target_positions": 16, "init_std": 0.5}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    config = hf.WhisperConfig(vocab_size=len(tokenizer), bos_token_id=0, **tokens, **sizes)
    net = hf.WhisperForConditionalGeneration(config).eval()
    tokens |= {"lang_to_id": {"<|en|>": english}, "task_to_id": {"transcribe": task}}
    net.generation_config = hf.GenerationConfig(
        is_multilingual=True, no_timestamps_token_id=plain, max_length=16, **tokens
    )
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer)
    for part in net, processor:
        part.save_pretrained(folder)
    return net, processor


def greedy(net, tokenizer, text, count):
    tokens = net.generate(torch.tensor([tokenizer.encode(text)]), max_new_tokens=count)
    return tokenizer.decode(tokens[0], skip_special_tokens=True) + "\n"


def test_generating_follows_the_seed_and_stays_within_the_positions(tmp_path, capsys):
    def text(prompt, *options):
        generate.main([prompt, "--model", str(tmp_path), *options])
        return capsys.readouterr().out

    net, tokenizer = tiny_gpt2(tmp_path)
    assert text("the sea", "--temperature", "0") == greedy(net, tokenizer, "the sea", 17)
    assert text("a", "--seed", "1") == text("a", "--seed", "1") != text("a", "--seed", "2")
    with pytest.raises(SystemExit, match="the prompt has 30 tokens"):
        text("a" * 30)


def test_transcribing_a_long_stereo_file(tmp_path, capsys, normal):
    net, processor = tiny_whisper(tmp_path)
    path = write_wav(tmp_path / "noise.wav", normal(50_000, 2) / 8, rate=22_050, width=3)
    transcribe.main([str(path), "--model", str(tmp_path)])
    pieces = list(transcribe.pieces(samples := transcribe.read_wav(path), 16_000))
    assert len(pieces) == 3 and np.array_equal(np.concatenate(pieces), samples)
    heard = (processor(x, sampling_rate=16_000, return_tensors="pt") for x in pieces)
    tokens = torch.cat([net.generate(**features, language="en")[0] for features in heard])
    expected, printed = processor.decode(tokens, skip_special_tokens=True), capsys.readouterr()
    assert len(expected) > 3 and printed.out == expected.strip() + "\n" and "100%" in printed.err
    with pytest.raises(SystemExit, match="no language 'xx'"):
        transcribe.main([str(path), "--model", str(tmp_path), "--language", "xx"])


@published
def test_distilgpt2(capsys):
    name, prompt = "distilbert/distilgpt2", "The lighthouse keeper"
    generate.main([prompt, "--temperature", "0", "--tokens", "20"])
    parts = hf.AutoModelForCausalLM.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    assert capsys.readouterr().out == greedy(*parts, prompt, 20)


@published
def test_whisper_tiny(assets, capsys):
    name, path = "openai/whisper-tiny", assets / "data/speech/librivox_0880.wav"
    transcribe.main([str(path)])
    net, processor = (
        kind.from_pretrained(name)
        for kind in (hf.WhisperForConditionalGeneration, hf.WhisperProcessor)
    )
    features = processor(transcribe.read_wav(path), sampling_rate=16_000, return_tensors="pt")
    expected = processor.decode(
        net.generate(**features, language="en")[0], skip_special_tokens=True
    )
    assert capsys.readouterr().out == expected.strip() + "\n"
