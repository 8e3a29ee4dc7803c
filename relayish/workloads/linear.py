"""Recurrences whose state enters linearly, written as one would write them in NumPy.

Sequences are [steps, batch, features], and so are the results.
"""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

import numpy as np

from relayish import nn, ops
from relayish.diagnostics import error
from relayish.dsl.functions import function
from relayish.ir.data import Record
from relayish.workloads.weights import Weights
from relayish.workloads.workload import Workload, checked, factory

_TAPS = 4


@function
def selective_scan(h, xs, deltas, bs, cs, a):
    ys = []
    for x, delta, b, c in zip(xs, deltas, bs, cs):  # noqa: B905
        h = ops.exp(delta[..., None] * a) * h + (delta * x)[..., None] * b[:, None]
        ys.append(ops.einsum("bdn,bn->bd", h, c))
    return h, ops.stack(ys)


@function
def mamba_block(xs, w):
    x, z = ops.split(nn.dense(xs, w.in_proj), 2, axis=-1)
    padded = ops.pad(x, ((_TAPS - 1, 0), (0, 0), (0, 0)))
    taps = [padded[k : k - _TAPS + 1 or None] * w.conv.weight[k] for k in range(_TAPS)]
    x = ops.silu(sum(taps) + w.conv.bias)
    deltas = ops.softplus(nn.dense(nn.dense(x, w.to_rank), w.to_delta))
    bs, cs = ops.split(nn.dense(x, w.to_state), 2, axis=-1)
    h = ops.zeros((xs.shape[1], *w.a_log.shape))
    _, ys = selective_scan(h, x, deltas, bs, cs, -ops.exp(w.a_log))
    return nn.dense((ys + w.skip * x) * ops.silu(z), w.out_proj)


@function
def minimal_gru(xs, w):
    h, hs = ops.zeros((xs.shape[1], len(w.gate.bias))), []
    for x in xs:
        z = ops.sigmoid(nn.dense(x, w.gate))
        h = (1 - z) * h + z * nn.dense(x, w.candidate)
        hs.append(h)
    return ops.stack(hs)


@function
def matrix_lstm(xs, w, *, heads):
    batch, size = xs.shape[1], len(w.output.bias) // heads
    c, n = ops.zeros((batch, heads, size, size)), ops.zeros((batch, heads, size))
    m, hs = ops.zeros((batch, heads)), []
    for x in xs:
        q, k, v = [nn.dense(x, part).reshape(batch, heads, size) for part in (w.q, w.k, w.v)]
        k = k * size**-0.5
        log_i, log_f = nn.dense(x, w.input), -ops.softplus(-nn.dense(x, w.forget))
        largest = ops.maximum(log_f + m, log_i)
        i, f, m = ops.exp(log_i - largest), ops.exp(log_f + m - largest), largest
        c = f[..., None, None] * c + (i[..., None] * v)[..., None] * k[..., None, :]
        n = f[..., None] * n + i[..., None] * k
        scale = ops.maximum(abs((n * q).sum(-1)), ops.exp(-m))
        h = ops.einsum("bhvk,bhk->bhv", c, q) / scale[..., None]
        hs.append(ops.sigmoid(nn.dense(x, w.output)) * h.reshape(batch, heads * size))
    return ops.stack(hs)


@factory
def mamba(
    *, steps: int = 256, batch: int = 1, hidden: int = 64, state: int = 16, seed: int = 0
) -> Workload:
    """A Mamba block, twice as wide inside as `hidden`."""
    random, inner, rank = Weights(seed), 2 * hidden, -(-hidden // 16)
    rates = np.log(np.arange(1, state + 1, dtype=np.float32))
    steps_of = Record(weight=random.dense(rank, inner).weight, bias=random.uniform((inner,), 1, -3))
    w = Record(
        in_proj=random.dense(hidden, 2 * inner),
        conv=Record(weight=random.uniform((_TAPS, inner), 0.5), bias=random.uniform((inner,), 0.5)),
        to_rank=random.dense(inner, rank),
        to_delta=steps_of,
        to_state=random.dense(inner, 2 * state),
        a_log=rates + random.uniform((inner, state), 0.1),
        skip=random.uniform((inner,), 0.1, 1),
        out_proj=random.dense(inner, hidden),
    )
    return checked(mamba_block, {"w": w}, (random.normal(steps, batch, hidden),))


@factory
def min_gru(
    *, steps: int = 256, batch: int = 1, input: int = 64, hidden: int = 128, seed: int = 0
) -> Workload:
    """A GRU whose gate and candidate see only the input."""
    random = Weights(seed)
    w = Record(gate=random.dense(input, hidden), candidate=random.dense(input, hidden))
    return checked(minimal_gru, {"w": w}, (random.normal(steps, batch, input),))


@factory
def mlstm(
    *, steps: int = 256, batch: int = 1, input: int = 64, hidden: int = 128, heads: int = 4,
    seed: int = 0,
) -> Workload:  # fmt: skip
    """xLSTM's cell with a matrix for each head's memory, and stabilised exponential gates."""
    if hidden % heads:
        raise error("bad-argument", f"`hidden` must be a multiple of `heads`, but is {hidden}")
    random = Weights(seed)
    w = {name: random.dense(input, hidden) for name in ("q", "k", "v", "output")}
    w |= {name: random.dense(input, heads) for name in ("input", "forget")}
    inputs = (random.normal(steps, batch, input),)
    return checked(matrix_lstm, {"w": Record(**w)}, inputs, options={"heads": heads})
