"""Luong's, Bahdanau's and multi-head attention."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from relayish import ops
from relayish.formats.from_keras.layers.activations import masked_softmax
from relayish.formats.from_keras.rules import Call, Options, rule

_PROJECTIONS = ("query", "key", "value", "output")


def _all_of(*masks: Any) -> Any:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, present) if present else None


def _widened(mask: Any, axis: int) -> Any:
    return None if mask is None else ops.expand_dims(mask, axis)


def _causal(query: Any, value: Any) -> Any:
    return ops.expand_dims(ops.arange(query.shape[-2]), 1) >= ops.arange(value.shape[-2])


def _scales(options: Options) -> list[str]:
    joined = options.get("score_mode") == "concat"
    return ["scale"] * bool(options.get("use_scale")) + ["concat_score_weight"] * joined


@rule("Attention", "AdditiveAttention", slots=_scales, masks="own", score_mode=["dot", "concat"])
def _attention(
    call: Call, inputs: Sequence[Any], mask: Any = None, *, use_scale: bool = False,
    score_mode: str = "dot", causal: bool = False, use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> Any:  # fmt: skip
    query, value, key = [*inputs, inputs[1]][:3]
    query_mask, value_mask = map(call.mask, (query, value), mask or (None, None))

    def scaled(x: Any) -> Any:
        return x * call.weight("scale") if use_scale else x

    sums = ops.expand_dims(query, -2) + ops.expand_dims(key, -3)
    if call.layer.kind == "AdditiveAttention":
        scores = ops.sum(scaled(ops.tanh(sums)), -1)
    elif score_mode == "concat":
        scores = call.weight("concat_score_weight") * ops.sum(ops.tanh(scaled(sums)), -1)
    else:
        scores = scaled(query @ ops.swapaxes(key, -1, -2))
    order = _causal(query, value) if causal or use_causal_mask else None
    shares = masked_softmax(call, scores, -1, _all_of(_widened(value_mask, -2), order))
    shares = call.b.value(shares)
    y = shares @ value
    if query_mask is not None:
        y = ops.where(_widened(query_mask, -1), y, 0)
    y = call.masked(y, query_mask)
    return [y, shares] if return_attention_scores else y


def _projections(options: Options) -> list[str]:
    slots = ("kernel", "bias") if options.get("use_bias", True) else ("kernel",)
    return [f"{part}/{slot}" for part in _PROJECTIONS for slot in slots]


def _projected(call: Call, x: Any, part: str, axes: int) -> Any:
    """A product over the kernel's first `axes` axes, which `x` has as its last one."""
    kernel = call.array(f"{part}/kernel")
    matrix = kernel.reshape(-1, kernel[(0,) * axes].size).T
    bias = None
    if f"{part}/bias" in call.layer.weights:
        bias = call.constant(f"{part}/bias", call.array(f"{part}/bias").reshape(len(matrix)))
    y = ops.dense(x, call.constant(f"{part}/kernel", matrix), bias)
    return ops.reshape(y, [*call.b.sizes(x)[:2], *kernel.shape[axes:]])


@rule("MultiHeadAttention", slots=_projections, masks="own", attention_axes=[None, [1]])
def _multi_head(
    call: Call, query: Any, value: Any, key: Any = None, *, num_heads: int, key_dim: int,
    value_dim: Any = None, use_bias: bool = True, output_shape: Any = None, dropout: float = 0,
    softmax_robust_masking: bool = False, query_mask: Any = None, value_mask: Any = None,
    key_mask: Any = None, attention_mask: Any = None, use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> Any:  # fmt: skip
    if query.rank != 3:
        message = f"MultiHeadAttention is supported on [batch, steps, size], not on {query.type}"
        raise call.b.error("unsupported-operator", message)
    query_mask = call.mask(query, query_mask)
    allowed = _all_of(
        _widened(query_mask, -1), _widened(call.mask(value, value_mask), -2),
        _widened(call.mask(key, key_mask), -2), call.mask(None, attention_mask),
        _causal(query, value) if use_causal_mask else None,
    )  # fmt: skip
    if allowed is not None and call.b.value(allowed).rank == 3:
        allowed = ops.expand_dims(allowed, 1)
    inputs = {"query": query, "key": value if key is None else key, "value": value}
    q, k, v = (ops.swapaxes(_projected(call, x, part, 1), 1, 2) for part, x in inputs.items())
    scores = (q * key_dim**-0.5) @ ops.swapaxes(k, 2, 3)
    if allowed is not None and not dropout and not return_attention_scores:
        # Keras 3's fused attention also shares equally where nothing is allowed.
        scores, allowed = ops.where(allowed, scores, -1e9), None
    shares = call.b.value(masked_softmax(call, scores, -1, allowed))
    heads = call.b.value(ops.swapaxes(shares @ v, 1, 2))
    batch, steps, count, size = call.b.sizes(heads)
    joined = call.b.value(ops.reshape(heads, [batch, steps, count * size]))
    y = call.masked(_projected(call, joined, "output", 2), query_mask)
    if call.release >= (3, 8):  # which takes the masks off its inputs, for later layers too
        for x in inputs.values():
            x.mask = None
    return [y, shares] if return_attention_scores else y
