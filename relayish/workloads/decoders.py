"""Workloads that generate: each step's input is the token that the step before chose.

Sampling is the argmax of the logits plus Gumbel noise. The noise is an input, so a run is exactly
repeatable on any runtime, and its length sets the number of steps.
"""

from __future__ import annotations

import numpy as np

from relayish.diagnostics import error
from relayish.ir.data import Record
from relayish.workloads import models
from relayish.workloads.weights import Weights
from relayish.workloads.workload import MOST_LAYERS, Workload, checked, factory, whole_number

_PEAKED = 8.0
"""A gain that makes an untrained model prefer some tokens, as a trained one does."""


@factory
def char_rnn(
    *, steps: int = 100, batch: int = 1, vocabulary: int = 65, input: int = 64, hidden: int = 128,
    seed: int = 0,
) -> Workload:  # fmt: skip
    """Samples text from an LSTM. Gives the tokens [steps, batch] and the last h [batch, hidden]."""
    random = Weights(seed)
    params = {
        "embedding": random.embedding(vocabulary, input),
        "cell": random.cell(4, input, hidden),
        "head": random.dense(hidden, vocabulary, _PEAKED),
    }
    inputs = (random.tokens(vocabulary, batch), random.gumbel(steps, batch, vocabulary))
    return checked(models.char_rnn, params, inputs)


@factory
def seq2seq(
    *, steps: int = 20, length: int = 20, beam: int = 4, vocabulary: int = 256, input: int = 64,
    hidden: int = 128, seed: int = 0,
) -> Workload:  # fmt: skip
    """A GRU reads `steps` tokens; a beam search over a GRU with attention writes up to `length`.

    Gives, best first, the tokens [beam, N], their lengths [beam] and log-probabilities [beam].
    """
    whole_number("vocabulary", vocabulary, least=max(2, beam))
    random = Weights(seed)

    def reader() -> dict[str, Record]:
        embedding = random.embedding(vocabulary, input)
        return {"embedding": embedding, "cell": random.cell(3, input, hidden)}

    mix, head = random.dense(2 * hidden, hidden, 3), random.dense(hidden, vocabulary, _PEAKED)
    params = {"encoder": Record(**reader()), "decoder": Record(**reader(), mix=mix, head=head)}
    inputs = (random.tokens(vocabulary, steps), np.array(length, np.int64))
    return checked(models.seq2seq, params, inputs, options={"beam": beam})


@factory
def attention(
    *, steps: int = 32, batch: int = 1, vocabulary: int = 256, hidden: int = 128, heads: int = 4,
    layers: int = 2, seed: int = 0,
) -> Workload:  # fmt: skip
    """Samples from a pre-norm transformer decoder, with a cache of keys and values that grows.

    Gives the tokens [steps, batch] and the last step's features [batch, hidden].
    """
    if hidden % heads:
        message = f"`hidden` must be a multiple of `heads`, but they are {hidden} and {heads}"
        raise error("bad-argument", message)
    whole_number("layers", layers, most=MOST_LAYERS)
    random = Weights(seed)

    def block() -> Record:
        weight, bias = random.dense(hidden, 3 * hidden, 2)
        out = random.dense(hidden, hidden)
        return Record(
            norm1=random.layer_norm(hidden),
            self_attn=Record(in_proj_weight=weight, in_proj_bias=bias, out_proj=out),
            norm2=random.layer_norm(hidden),
            linear1=random.dense(hidden, 4 * hidden),
            linear2=random.dense(4 * hidden, hidden),
        )

    embedding, blocks = random.embedding(vocabulary, hidden), tuple(block() for _ in range(layers))
    pair, odd = np.divmod(np.arange(hidden), 2)
    # Few bits keep `step * frequency` exact, so a fused multiply-add cannot change the angle.
    frequency = (1e-4 ** (2 * pair / hidden)).astype(np.float16).astype(np.float32)
    params = {
        "embedding": embedding,
        "position": Record(frequency=frequency, phase=(odd * np.pi / 2).astype(np.float32)),
        "blocks": blocks,
        "norm": random.layer_norm(hidden),
        "head": random.dense(hidden, vocabulary, 3),
    }
    inputs = (random.tokens(vocabulary, batch), random.gumbel(steps, batch, vocabulary))
    return checked(models.attention, params, inputs, options={"layers": layers, "heads": heads})
