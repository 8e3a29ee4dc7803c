"""JAX: one `jit` a model, with `lax.scan` over time and the input projection taken out of it.

Weights are constants of the compiled function, already transposed. Convolutions run channels last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from . import Job, choose
from .numerics import END, EPSILON, START, as_cell, folded, with_labels

Model = Callable[..., Any]


def version() -> str:
    return str(jax.__version__)


def _times(x: Any, weight: Any) -> Any:
    return x @ (np.ascontiguousarray(weight.T) if isinstance(weight, np.ndarray) else weight.T)


def _dense(x: Any, w: Any) -> Any:
    return _times(x, w["weight"]) + w["bias"]


def _norm(x: Any, w: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    scale = lax.rsqrt((centred * centred).mean(-1, keepdims=True) + EPSILON)
    return centred * scale * w["weight"] + w["bias"]


def _embed(token: Any, w: Any) -> Any:
    return jnp.asarray(w["weight"])[token]


def _conv(x: Any, weight: np.ndarray, bias: np.ndarray, stride: int = 1) -> Any:
    kernel, pad = np.ascontiguousarray(weight.transpose(2, 3, 1, 0)), weight.shape[-1] // 2
    layouts = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, kernel, (stride,) * 2, [(pad, pad)] * 2, None, None, layouts)
    return y + bias


def _zeros(batch: int, cell: Any) -> Any:
    return jnp.zeros((batch, cell["weight_hh"].shape[1]))


def _lstm_input(x: Any, cell: Any) -> Any:
    return _times(x, cell["weight_ih"]) + (cell["bias_ih"] + cell["bias_hh"])


def _lstm_step(cell: Any, state: Any, projected: Any) -> Any:
    h, c = state
    i, f, g, o = jnp.split(projected + _times(h, cell["weight_hh"]), 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def _lstm(xs: Any, cell: Any, state: Any = None, reverse: bool = False) -> Any:
    state = state or (_zeros(xs.shape[1], cell),) * 2
    step = functools.partial(_lstm_step, cell)
    return lax.scan(step, state, _lstm_input(xs, cell), reverse=reverse)


def _both_ways(xs: Any, w: Any) -> Any:
    halves = _lstm(xs, w["forward"])[1], _lstm(xs, w["backward"], reverse=True)[1]
    return jnp.concatenate(halves, -1)


def _gru_input(x: Any, cell: Any) -> Any:
    return _times(x, cell["weight_ih"]) + cell["bias_ih"]


def _gru_step(cell: Any, h: Any, projected: Any) -> Any:
    x_r, x_z, x_n = jnp.split(projected, 3, -1)
    h_r, h_z, h_n = jnp.split(_times(h, cell["weight_hh"]) + cell["bias_hh"], 3, -1)
    z = jax.nn.sigmoid(x_z + h_z)
    h = z * h + (1 - z) * jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
    return h, h


def _gru(xs: Any, cell: Any) -> Any:
    step = functools.partial(_gru_step, cell)
    return lax.scan(step, _zeros(xs.shape[1], cell), _gru_input(xs, cell))


def recursive_lstm(w: Any, sizes: Any, xs: Any, h: Any, c: Any) -> Any:
    return (_lstm(xs, as_cell(w), (h, c))[1],)


def lstm(w: Any, sizes: Any, xs: Any) -> Any:
    return (_dense(_lstm(xs, w["cell"])[0][0], w["head"]),)


def ragged_lstm(w: Any, sizes: Any, xs: Any, lengths: Any) -> Any:
    return (_lstm(xs, w["cell"])[1][lengths - 1, jnp.arange(len(lengths))],)


def example_gradients(w: Any, sizes: Any, cell: Any, xs: Any) -> Any:
    gradient = jax.grad(lambda cell, xs: (_lstm(xs[:, None], cell)[0][0] ** 2).sum())
    found = jax.vmap(gradient, (None, 0))(cell, xs)
    return [found[name] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]


def gru(w: Any, sizes: Any, xs: Any) -> Any:
    return (_dense(_gru(xs, w["cell"])[0], w["head"]),)


def bilstm(w: Any, sizes: Any, xs: Any) -> Any:
    return (_both_ways(xs, w["cells"]),)


def layernorm_lstm(w: Any, sizes: Any, xs: Any) -> Any:
    cell = w["cell"]

    def step(state: Any, projected: Any) -> Any:
        h, c = state
        gates = projected + _norm(_times(h, cell["weight_hh"]), cell["norm_hh"])
        i, f, g, o = jnp.split(gates, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(_norm(c, cell["norm_c"]))
        return (h, c), h

    projected = _norm(_times(xs, cell["weight_ih"]), cell["norm_ih"])
    return (lax.scan(step, (_zeros(xs.shape[1], cell),) * 2, projected)[1],)


def leaky_cell(w: Any, sizes: Any, xs: Any, h: Any) -> Any:
    def step(h: Any, projected: Any) -> Any:
        x_z, x_n, x_m = jnp.split(projected, 3, -1)
        h_z, h_n = jnp.split(h @ w["u"], 2, -1)
        z = jax.nn.sigmoid(x_z + h_z)
        h = w["decay"] * z * h + (1 - z) * jax.nn.soft_sign(x_n + jnp.tanh(x_m) * h_n)
        return h, h

    return (lax.scan(step, h, xs @ w["w"] + w["b"])[1],)


def mamba(w: Any, sizes: Any, xs: Any) -> Any:
    w = w["w"]
    x, z = jnp.split(_dense(xs, w["in_proj"]), 2, -1)
    taps, a = w["conv"]["weight"], -jnp.exp(w["a_log"])
    padded = jnp.pad(x, ((len(taps) - 1, 0), (0, 0), (0, 0)))
    x = jax.nn.silu(
        sum(padded[k : k + len(x)] * tap for k, tap in enumerate(taps)) + w["conv"]["bias"]
    )
    deltas = jax.nn.softplus(_dense(_dense(x, w["to_rank"]), w["to_delta"]))

    def step(h: Any, given: Any) -> Any:
        pushed, delta, b, c = given
        h = jnp.exp(delta[..., None] * a) * h + pushed[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    given = (deltas * x, deltas, *jnp.split(_dense(x, w["to_state"]), 2, -1))
    ys = lax.scan(step, jnp.zeros((xs.shape[1], *a.shape)), given)[1]
    return (_dense((ys + w["skip"] * x) * jax.nn.silu(z), w["out_proj"]),)


def min_gru(w: Any, sizes: Any, xs: Any) -> Any:
    z = jax.nn.sigmoid(_dense(xs, w["w"]["gate"]))
    given = 1 - z, z * _dense(xs, w["w"]["candidate"])
    return (lax.scan(lambda h, g: (g[0] * h + g[1],) * 2, jnp.zeros(z.shape[1:]), given)[1],)


def mlstm(w: Any, sizes: Any, xs: Any) -> Any:
    w, shape = w["w"], (xs.shape[1], sizes["heads"], sizes["hidden"] // sizes["heads"])
    q, k, v = (_dense(xs, w[name]).reshape(-1, *shape) for name in "qkv")
    gates = _dense(xs, w["input"]), jax.nn.log_sigmoid(_dense(xs, w["forget"]))

    def step(state: Any, given: Any) -> Any:
        (c, n, m), (q, k, v, log_i, log_f) = state, given
        largest = jnp.maximum(log_f + m, log_i)
        i, f = jnp.exp(log_i - largest)[..., None], jnp.exp(log_f + m - largest)[..., None]
        c, n = f[..., None] * c + (i * v)[..., None] * k[..., None, :], f * n + i * k
        scale = jnp.maximum(abs((n * q).sum(-1)), jnp.exp(-largest))
        return (c, n, largest), (c * q[..., None, :]).sum(-1) / scale[..., None]

    first = jnp.zeros((*shape, shape[-1])), jnp.zeros(shape), jnp.zeros(shape[:2])
    hs = lax.scan(step, first, (q, k * shape[-1] ** -0.5, v, *gates))[1]
    return (jax.nn.sigmoid(_dense(xs, w["output"])) * hs.reshape(*xs.shape[:2], -1),)


def crnn(w: Any, sizes: Any, images: Any) -> Any:
    x = images.transpose(0, 2, 3, 1)
    for conv, across in zip(w["convs"], (2, 2, 1), strict=True):
        window = (1, 2, across, 1)
        x = lax.reduce_window(_conv(x, **conv), -jnp.inf, lax.max, window, window, "VALID")
        x = jax.nn.relu(x)
    ys = x.transpose(2, 0, 3, 1).reshape(x.shape[2], len(x), -1)
    for layer in w["lstms"]:
        ys = _both_ways(ys, layer)
    return (_dense(ys, w["head"]),)


def char_rnn(w: Any, sizes: Any, token: Any, noise: Any) -> Any:
    def step(carry: Any, gumbel: Any) -> Any:
        token, state = carry
        projected = _lstm_input(_embed(token, w["embedding"]), w["cell"])
        state, h = _lstm_step(w["cell"], state, projected)
        token = (_dense(h, w["head"]) + gumbel).argmax(-1)
        return (token, state), token

    (_, (h, _)), tokens = lax.scan(step, (token, (_zeros(len(token), w["cell"]),) * 2), noise)
    return tokens, h


def seq2seq(w: Any, sizes: Any, source: Any, length: Any) -> Any:
    encoder, decoder, beam, count = w["encoder"], w["decoder"], sizes["beam"], sizes["vocabulary"]
    h, ys = _gru(_embed(source, encoder["embedding"])[:, None], encoder["cell"])
    memory, ended = ys[:, 0], jnp.where(jnp.arange(count) == END, 0.0, -jnp.inf)

    def going(carry: Any) -> Any:
        return (carry[0] < length) & (carry[1] != END).any()

    def step(carry: Any) -> Any:
        at, token, h, scores, history = carry
        projected = _gru_input(_embed(token, decoder["embedding"]), decoder["cell"])
        h, _ = _gru_step(decoder["cell"], h, projected)
        context = jax.nn.softmax(h @ memory.T * sizes["hidden"] ** -0.5) @ memory
        mixed = jnp.tanh(_dense(jnp.concatenate([h, context], -1), decoder["mix"]))
        gains = jax.nn.log_softmax(_dense(mixed, decoder["head"]))
        totals = scores[:, None] + jnp.where((token == END)[:, None], ended, gains)
        scores, picks = lax.top_k(totals.ravel(), beam)
        parents, token = jnp.divmod(picks, count)
        return at + 1, token, h[parents], scores, history[parents].at[:, at].set(token)

    scores = jnp.where(jnp.arange(beam) == 0, 0.0, -jnp.inf)
    history = jnp.full((beam, sizes["length"]), END)
    first = (0, jnp.full(beam, START), jnp.repeat(h, beam, 0), scores, history)
    *_, scores, history = lax.while_loop(going, step, first)
    return history, scores


def attention(w: Any, sizes: Any, token: Any, noise: Any) -> Any:
    """The cache has its full length from the start, and what is not yet written is masked."""
    batch, heads, steps = len(token), sizes["heads"], jnp.arange(len(noise))
    size = sizes["hidden"] // heads

    def block(x: Any, cache: Any, at: Any, w: Any) -> Any:
        inner = w["self_attn"]
        parts = _times(_norm(x, w["norm1"]), inner["in_proj_weight"]) + inner["in_proj_bias"]
        query, *new = jnp.unstack(parts.reshape(batch, 3, heads, 1, size), axis=1)
        keys, values = (
            lax.dynamic_update_slice_in_dim(old, row, at, 2)
            for old, row in zip(cache, new, strict=True)
        )
        scores = jnp.where(steps <= at, query @ keys.mT * size**-0.5, -jnp.inf)
        x += _dense((jax.nn.softmax(scores) @ values).reshape(x.shape), inner["out_proj"])
        x += _dense(jax.nn.relu(_dense(_norm(x, w["norm2"]), w["linear1"])), w["linear2"])
        return x, (keys, values)

    def step(carry: Any, given: Any) -> Any:
        (token, _, caches), (at, wave, gumbel) = carry, given
        x, longer = _embed(token, w["embedding"]) + wave, []
        for weights, cache in zip(w["blocks"], caches, strict=True):
            x, cache = block(x, cache, at, weights)
            longer.append(cache)
        x = _norm(x, w["norm"])
        token = (_dense(x, w["head"]) + gumbel).argmax(-1)
        return (token, x, longer), token

    waves = jnp.sin(steps[:, None] * w["position"]["frequency"] + w["position"]["phase"])
    empty = jnp.zeros((batch, heads, len(noise), size))
    first = (token, jnp.zeros((batch, sizes["hidden"])), [(empty, empty)] * len(w["blocks"]))
    (_, x, _), tokens = lax.scan(step, first, (steps, waves, noise))
    return tokens, x


def mlp(w: Any, sizes: Any, x: Any) -> Any:
    for layer in w["hidden"]:
        x = jax.nn.relu(_dense(x, layer))
    return (jax.nn.softmax(_dense(x, w["head"])),)


def resnet(w: Any, sizes: Any, images: Any) -> Any:
    x = jax.nn.relu(_conv(images.transpose(0, 2, 3, 1), *folded(w["stem"])))
    for block in (block for stage in w["stages"] for block in stage):
        halves = "shortcut" in block
        y = jax.nn.relu(_conv(x, *folded(block["first"]), 1 + halves))
        shortcut = _conv(x, *folded(block["shortcut"]), 2) if halves else x
        x = jax.nn.relu(_conv(y, *folded(block["second"])) + shortcut)
    return (_dense(x.mean((1, 2)), w["head"]),)


def softmax(w: Any, sizes: Any, x: Any) -> Any:
    return (jax.nn.softmax(x),)


MODELS: dict[str, Model] = {
    model.__name__: model
    for model in (
        recursive_lstm, lstm, gru, bilstm, layernorm_lstm, crnn, char_rnn, seq2seq, attention, mlp,
        resnet, softmax, leaky_cell, mamba, min_gru, mlstm, ragged_lstm, example_gradients,
    )
}  # fmt: skip


def configure(cache: str | None) -> None:
    """The worker's environment sets the threads, which XLA reads once."""
    # Handing a call to another thread only adds to its latency.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def load(job: Job, threads: int, cache: str | None) -> tuple[Model, list[Any]]:
    configure(cache)
    model = jax.jit(functools.partial(choose(MODELS, job), job["weights"], job["options"]))

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        return tuple([np.asarray(result) for result in model(*args)])

    return with_labels(job, call), job["examples"]
