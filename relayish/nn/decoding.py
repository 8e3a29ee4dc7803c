"""From scores to tokens. A decoder's `step(token, state)` gives `(logits, state)`."""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

import math

from relayish import ops, prelude
from relayish.ir.lists import Cons, Nil
from relayish.ir.types import int64
from relayish.nn.definitions import layer
from relayish.nn.sequences import in_order, live_steps
from relayish.ops.nested import first_tensor, join_shapes, take_rows


@layer
def greedy_decode(step, state, start, end, max_steps):
    """Feed back the likeliest token until it is `end`, at most `max_steps` times.

    Gives the tokens [N], without `start` or `end`. If `start` is a batch [B] they are [B, N], and a
    row that ends early is filled with `end`.
    """
    token, tokens = ops.astype(start, int64), Nil()
    done = ops.zeros(token.shape, bool)
    for _ in range(max_steps):
        logits, state = step(token, state)
        token = ops.where(done, end, ops.argmax(logits, axis=-1))
        done = token == end
        if ops.all(done):
            break
        tokens = Cons(token, tokens)
    rows = ops.stack(prelude.reverse(tokens))
    return ops.moveaxis(ops.reshape(rows, join_shapes((len(rows),), token.shape)), 0, -1)


@layer
def beam_search(step, state, start, end, max_steps, *, width=4, length_penalty=0.0):
    """Keep the `width` likeliest sequences until all have ended, for at most `max_steps` steps.

    Each tensor of `state` is a batch of one; `step` gets a batch of `width`. Gives, best first,
    `(tokens [width, N], lengths [width], scores [width])`. Tokens past a length are `end`. A score
    is a log-probability, `end` included, over `count ** length_penalty` for `count` scored tokens.
    It is -inf where there are fewer than `width` sequences.
    """
    beams = ops.arange(width)
    assert len(first_tensor(state)) == 1, "the state of a beam search must be a batch of one"
    state = take_rows(state, ops.zeros_like(beams))
    token, lengths = ops.full(width, start, int64), ops.zeros_like(beams)
    scores, done, trail = ops.where(beams == 0, 0.0, -math.inf), beams > 0, Nil()
    for _ in range(max_steps):
        logits, state = step(token, state)
        count = logits.shape[1]
        assert (end >= 0) & (end < count), "`end` is not one of the tokens that `step` scores"
        # A sequence that has ended goes on in one way only, at no cost.
        ended = ops.where(ops.arange(count) == end, 0.0, -math.inf)
        gains = ops.where(done[:, None], ended, ops.log_softmax(logits))
        scores, picks = ops.top_k(ops.ravel(scores[:, None] + gains), width)
        parents = picks // count
        token = ops.where(scores == -math.inf, end, picks % count)
        done = token == end
        lengths = lengths[parents] + ops.where(done, 0, 1)
        state, trail = take_rows(state, parents), Cons((token, parents), trail)
        if ops.all(done):
            break
    if length_penalty != 0:
        scored = ops.maximum(lengths + ops.where(done, 1, 0), 1)
        scores, beams = ops.top_k(scores / ops.astype_like(scored, scores) ** length_penalty, width)
    lengths, tokens = lengths[beams], Nil()
    for token, parents in trail:
        tokens, beams = Cons(token[beams], tokens), parents[beams]
    return ops.stack(tokens, axis=1)[:, : ops.max(lengths)], lengths, scores


@layer
def ctc_decode(logits, lengths=None, *, blank=0, time_major=True):
    """The best path through `logits` [T, ..., classes], with repeats merged and blanks dropped.

    Gives the labels [..., T], filled with -1, and how many each row has [...].
    """
    steps = in_order(logits, time_major=time_major, reverse=False)
    classes = steps.shape[-1]
    assert (blank >= -classes) & (blank < classes), "`blank` is not one of the classes"
    best, at = ops.moveaxis(ops.argmax(steps, axis=-1), 0, -1), ops.arange(len(steps))
    changed = (at == 0) | (best != ops.take(best, ops.maximum(at - 1, 0), axis=-1))
    kept = changed & (best != blank % classes)
    if lengths is not None:
        live = live_steps(steps, lengths, None, time_major=True, reverse=False)
        kept = kept & ops.moveaxis(live, 0, -1)
    order = ops.argsort(ops.where(kept, 0, 1))
    return ops.take_along_axis(ops.where(kept, best, -1), order), ops.sum(kept, axis=-1)
