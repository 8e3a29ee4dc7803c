import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from relayish import ops
from tests.ops.expansions import check, fails_at_run_time, refusal


@settings(max_examples=40)
@given(st.data(), st.integers(1, 2), st.booleans(), st.sampled_from(["max", "avg"]))
def test_pools_match_torch(data, rank, ceil_mode, kind):
    def each(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(rank))

    sizes, taps = each(2, 12), each(1, 4)
    padding = tuple(min(pad, k // 2) for pad, k in zip(each(0, 2), taps, strict=True))
    options = {"stride": each(1, 3), "padding": padding, "ceil_mode": ceil_mode}
    if kind == "max":
        options["dilation"] = each(1, 2)
    else:
        options["count_include_pad"] = data.draw(st.booleans())
    x = np.random.default_rng(0).standard_normal((2, 3, *sizes)).astype(np.float32)
    try:
        expected = getattr(F, f"{kind}_pool{rank}d")(torch.from_numpy(x), taps, **options)
    except RuntimeError:
        assume(False)
    check(lambda x: getattr(ops, f"{kind}_pool")(x, taps, **options), [x], expected)


def test_wide_windows_and_the_default_stride(normal):
    x = normal(2, 3, 31)
    check(lambda x: ops.max_pool(x, 10), [x], F.max_pool1d(torch.from_numpy(x), 10))
    check(lambda x: ops.avg_pool(x, 10), [x], F.avg_pool1d(torch.from_numpy(x), 10))


def test_same_padding_matches_jax(normal):
    x, window = normal(2, 3, 7, 8), ((1, 1, 3, 3), (1, 1, 2, 2), "SAME")
    largest = lax.reduce_window(x, -np.inf, lax.max, *window)
    check(lambda x: ops.max_pool(x, 3, 2, "same"), [x], largest)
    total, count = (lax.reduce_window(a, 0.0, lax.add, *window) for a in (x, np.ones_like(x)))
    check(lambda x: ops.avg_pool(x, 3, 2, "same", count_include_pad=False), [x], total / count)


def test_padding_never_wins_and_nan_always_does():
    check(lambda x: ops.max_pool(x, 2, padding=1), [np.array([[[-5, -7]]])], [[[-5, -7]]])
    x = np.array([[[1, np.nan, np.nan, 2, 3, 4]]], np.float32)
    check(lambda x: ops.max_pool(x, 2), [x], [[[np.nan, np.nan, 4]]])


@pytest.mark.parametrize("pool", [ops.max_pool, ops.avg_pool])
def test_mistakes(pool, normal):
    assert "does not fit" in refusal(lambda x: pool(x, 4), normal(1, 2, 3))
    assert "`kernel_size` has 2 items" in refusal(lambda x: pool(x, (2, 2)), normal(1, 2, 3))
    assert "has rank 2" in refusal(lambda x: pool(x, 2), normal(4, 4))
    fails_at_run_time(lambda x: pool(x, 4), [normal(2, 3, 9)], [normal(2, 3, 3)])
