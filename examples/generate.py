"""Continues a text with a language model. The prompt and every sampled token are one compiled call.

The same seed gives the same text. It needs `torch` and `transformers`.

    python examples/generate.py "The lighthouse keeper" --model distilbert/distilgpt2 --seed 1
"""

import argparse
import sys

import numpy as np
import torch
import transformers as hf

import relayish as ry
from relayish import ops


def sampler(net, top_k):
    """A model that draws each token from the `top_k` likeliest, until one ends the text."""
    step = ry.from_torch(net, {"input_ids": torch.tensor([[1, 2, 3]]), "cache": hf.DynamicCache()})
    ends = net.generation_config.eos_token_id
    ends = np.array(-1 if ends is None else ends)

    @ry.function
    def generate(key, tokens, count, temperature):
        cache, made = step.initial_state, []
        for _ in range(count):
            out = step(tokens, cache)
            best, ids = ops.top_k(out.logits[0, -1], top_k)
            key, draw = ry.random.split(key)
            token = ids[ry.random.categorical(draw, best / temperature) if temperature > 0 else 0]
            if ops.any(token == ends):
                break
            tokens, cache = token[None, None], out.cache
            made.append(token)
        return made

    return generate


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    parser.add_argument("--tokens", type=int, default=50, help="the most to add; default 50")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--int8", action="store_true", help="quantize the weights")
    args = parser.parse_args(argv)
    try:
        net = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
        tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    except OSError as cause:
        sys.exit(f"cannot load {args.model}: {cause}")
    prompt = tokenizer.encode(args.prompt) or [tokenizer.bos_token_id]
    if (room := net.config.max_position_embeddings - len(prompt)) < 1:
        sys.exit(f"the prompt has {len(prompt)} tokens, which leaves the model no room for more")
    model = sampler(net, int(np.clip(args.top_k, 1, net.config.vocab_size)))
    run = ry.compile(ry.quantize(model) if args.int8 else model)
    key, count = ry.random.key(args.seed), min(args.tokens, room)
    made = run(key, np.array([prompt]), count, args.temperature)
    print(tokenizer.decode([*prompt, *map(int, made)], skip_special_tokens=True))


if __name__ == "__main__":
    main()
