import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import relayish as ry
from relayish import Cons, Nil, nn, ops, prelude
from tests.nn.oracles import seeded, to_torch
from tests.ops.expansions import assert_close, check, refusal


@pytest.mark.parametrize(("causal", "scale"), [(False, None), (True, 0.3)])
def test_attention(causal, scale, normal):
    args = normal(2, 3, 4), normal(2, 5, 4), normal(2, 5, 6)
    expected = scaled_dot_product_attention(*to_torch(args), is_causal=causal, scale=scale)
    check(lambda *a: nn.attention(*a, causal=causal, scale=scale), args, expected)


def test_a_query_that_may_look_nowhere_gives_zeros(normal):
    mask = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
    args = normal(2, 3, 4), normal(2, 5, 4), normal(2, 5, 6), mask
    check(nn.attention, args, scaled_dot_product_attention(*to_torch(args)))
    assert not nn.attention(*args)[:, 1].any()


@pytest.mark.parametrize("bias", [True, False])
def test_several_heads(bias, normal):
    theirs = seeded(torch.nn.MultiheadAttention, 6, 2, bias=bias, batch_first=True)
    x, memory, real = normal(2, 3, 6), normal(2, 5, 6), np.arange(5) < np.array([[5], [2]])
    expected, _ = theirs(*to_torch((x, memory, memory, ~real)))
    args = [x, memory, nn.load_weights(theirs), real[:, None]]
    check(lambda *a: nn.multi_head_attention(*a, heads=2), args, expected)
    flat = dict(theirs.state_dict())
    assert "nn.load_weights" in refusal(nn.multi_head_attention, x, memory, flat)
    assert "4 equal parts" in refusal(lambda *a: nn.multi_head_attention(*a, heads=4), *args)


@ry.function
def stepwise(xs, w):
    cache, ys = nn.empty_cache(xs[0]), Nil()
    for x in xs:
        y, cache = nn.cached_attention(x, cache, w, heads=2)
        ys = Cons(y, ys)
    return ops.stack(prelude.reverse(ys))


@pytest.mark.parametrize("shape", [(5, 3, 6), (5, 6)])
def test_a_cache_carried_by_a_loop_is_causal_attention(shape, normal):
    theirs, xs = seeded(torch.nn.MultiheadAttention, 6, 2), normal(*shape)
    future = torch.ones(5, 5, dtype=bool).triu(1)
    expected, _ = theirs(*to_torch((xs, xs, xs)), attn_mask=future)
    check(stepwise, [xs, w := nn.load_weights(theirs)], expected)
    rows = np.moveaxis(xs, 0, -2)
    whole = nn.multi_head_attention(rows, rows, w, heads=2, causal=True)
    assert_close(np.moveaxis(whole, -2, 0), expected)
