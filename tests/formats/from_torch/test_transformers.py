"""Tiny random models of `transformers`, imported as they are."""

import numpy as np
import pytest
import torch
import transformers as hf

import relayish as ry
from relayish import ops
from tests.compare import assert_same
from tests.formats.from_torch.checks import THOROUGH, seeded

WORDS, STEPS = 50, 6
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "vocab_size": WORDS}
ENDLESS = {"eos_token_id": None, "bos_token_id": 1, "pad_token_id": 0}
DECODERS = {
    "gpt2": lambda: hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=WORDS, **ENDLESS),
    "llama": lambda: hf.LlamaConfig(num_key_value_heads=2, **SIZES, **ENDLESS),
    "bloom": lambda: hf.BloomConfig(hidden_size=16, n_head=2, vocab_size=WORDS, **ENDLESS),
    "mistral": lambda: hf.MistralConfig(
        num_key_value_heads=2, sliding_window=8, **SIZES, **ENDLESS
    ),
}


def ids(*shape):
    return torch.randint(2, WORDS, shape, generator=torch.Generator().manual_seed(sum(shape)))


def logits_of(net, *args, **options):
    """Each greedy step's, by the package's own loop."""
    options |= {"max_new_tokens": STEPS, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(net.generate(*args, do_sample=False, **options).logits).numpy()


def empty_cache(step, batch):
    return ry.map_leaves(lambda x: x.repeat(batch, 0) if np.ndim(x) else x, step.initial_state)


@pytest.mark.parametrize("name", DECODERS)
def test_one_import_serves_the_prompt_and_the_steps(name):
    net = seeded(hf.AutoModelForCausalLM.from_config(DECODERS[name]()))
    step = ry.from_torch(net, {"input_ids": ids(1, 3), "cache": hf.DynamicCache(config=net.config)})

    @ry.function
    def generate(tokens, cache):
        seen = []
        for _ in range(STEPS):
            out = step(tokens, cache)
            tokens, cache = ops.argmax(out.logits[:, -1:], -1), out.cache
            seen.append(out.logits[:, -1])
        return ops.stack(seen)

    run = (ry.compile if THOROUGH else ry.interpret)(generate)
    for prompt in ids(1, 3), ids(1, 1), ids(2, 9):
        cache = empty_cache(step, len(prompt))
        assert_same(run(prompt.numpy(), cache), logits_of(net, prompt), 1e-4)


def test_bert_with_a_mask():
    net = seeded(hf.BertModel(hf.BertConfig(**SIZES)))
    example = {"input_ids": ids(1, 4), "attention_mask": torch.ones(1, 4, dtype=torch.int64)}
    run = ry.interpret(ry.from_torch(net, example))
    mask = (torch.arange(7) < torch.tensor([[7], [2], [5]])).long()
    got, expected = run(ids(3, 7), mask), net(ids(3, 7), attention_mask=mask)
    assert_same(got.last_hidden_state, expected.last_hidden_state.detach().numpy(), 1e-4)
    assert_same(got.pooler_output, expected.pooler_output.detach().numpy(), 1e-4)


def test_t5_decodes_what_it_has_encoded():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, eos_token_id=None, **sizes)
    net, start = seeded(hf.T5ForConditionalGeneration(config)), np.zeros((1, 1), np.int64)
    encode = ry.from_torch(net.encoder, ids(1, 4))
    example = {"encoder_outputs": (torch.randn(1, 4, 16),), "decoder_input_ids": ids(1, 2)}
    empty = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
    step = ry.from_torch(net, {**example, "cache": empty})

    @ry.function
    def translate(source):
        heard, tokens, cache, seen = encode(source).last_hidden_state, start, step.initial_state, []
        for _ in range(STEPS):
            out = step(decoder_input_ids=tokens, encoder_outputs=(heard,), cache=cache)
            tokens, cache = ops.argmax(out.logits[:, -1:], -1), out.cache
            seen.append(out.logits[:, -1])
        return ops.stack(seen)

    run = (ry.compile if THOROUGH else ry.interpret)(translate)
    for source in ids(1, 4), ids(1, 11):
        assert_same(run(source.numpy()), logits_of(net, source), 1e-4)
