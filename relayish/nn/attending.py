"""Attention: scaled dot products, several heads, and one step at a time with a cache."""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from relayish import ops
from relayish.dsl.functions import function
from relayish.nn.definitions import layer
from relayish.nn.feedforward import dense
from relayish.ops.nested import any_size, field_or, join_shapes, with_fields


@layer
def attention(query, key, value, mask=None, *, causal=False, scale=None):
    """`softmax(query @ key.mT * scale) @ value`, on [..., L, E], [..., S, E] and [..., S, V].

    The bool `mask` broadcasts to [..., L, S], true where a query may look; one that may look
    nowhere gives zeros. With `causal`, query i sees keys 0 to i. `scale` is by default 1 / sqrt(E).
    """
    if scale is None:
        scores = query @ key.mT / ops.sqrt(ops.astype_like(query.shape[-1], query))
    else:
        scores = query @ key.mT * scale
    if mask is not None:
        # A weight of 0 would not hide a NaN in a value that no query may look at.
        seen = ops.any(mask & ops.ones((1, 1), bool), -2)
        value = ops.where(seen[..., None], value, 0)
    if causal:
        earlier = ops.arange(key.shape[-2]) <= ops.arange(query.shape[-2])[:, None]
        mask = earlier if mask is None else mask & earlier
    return ops.softmax(scores, mask=mask) @ value


@function
def _projections(w):
    w = with_fields(w, ("in_proj_weight", "out_proj"), ("in_proj_bias",))
    zeros = ops.zeros(len(w.in_proj_weight), w.in_proj_weight.dtype)
    return w.in_proj_weight, field_or(w, "in_proj_bias", zeros)


@function
def _by_head(x, *, heads):
    """[..., L, E] as [..., heads, L, E / heads]."""
    size = ops.split(x, heads, axis=-1)[0].shape[-1]
    return ops.swapaxes(ops.reshape(x, join_shapes(x.shape[:-1], (heads, size))), -2, -3)


@function
def _attend(query, key, value, mask, *, heads, causal):
    mixed = attention(
        _by_head(query, heads=heads),
        _by_head(key, heads=heads),
        _by_head(value, heads=heads),
        None if mask is None else mask[..., None, :, :],
        causal=causal,
    )
    return ops.reshape(ops.swapaxes(mixed, -2, -3), query.shape)


@layer
def multi_head_attention(x, memory, w, mask=None, *, heads=1, causal=False):
    """`torch.nn.MultiheadAttention`, batch first: [..., L, E] looks at `memory` [..., S, E].

    `w` has `in_proj_weight` [3E, E], perhaps `in_proj_bias`, and the dense layer `out_proj`. `mask`
    is [..., L, S] or [..., 1, S], true where a query may look.
    """
    weight, bias = _projections(w)
    (w_q, w_k, w_v), (b_q, b_k, b_v) = ops.split(weight, 3), ops.split(bias, 3)
    key, value = ops.dense(memory, w_k, b_k), ops.dense(memory, w_v, b_v)
    mixed = _attend(ops.dense(x, w_q, b_q), key, value, mask, heads=heads, causal=causal)
    return dense(mixed, w.out_proj)


@layer
def empty_cache(x):
    """The cache that `cached_attention` starts from, for steps shaped like `x` [..., E]."""
    nothing = ops.zeros(join_shapes(x.shape[:-1], (0, x.shape[-1])), x.dtype)
    return nothing, nothing


@function
def _appended(rows, row):
    return any_size(ops.concatenate([rows, row[..., None, :]], axis=-2), -2)


@layer
def cached_attention(x, cache, w, *, heads=1):
    """One step of causal self-attention on `x` [..., E]. Gives the output and the longer cache.

    The cache is the keys and the values so far, each [..., steps, E]; `w` is as in
    `multi_head_attention`.
    """
    weight, bias = _projections(w)
    query, key, value = ops.split(ops.dense(x, weight, bias), 3, axis=-1)
    keys, values = cache
    keys, values = _appended(keys, key), _appended(values, value)
    mixed = _attend(query[..., None, :], keys, values, None, heads=heads, causal=False)
    return dense(mixed[..., 0, :], w.out_proj), (keys, values)
