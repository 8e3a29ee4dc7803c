"""Attention, and other chains of two products, taken a few rows at a time."""

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import Tensor, ops
from tests.compare import assert_same

TILED = "run in tiles"


def test_attention_with_masks_and_shared_keys(normal):
    @ry.function
    def attend(
        q: Tensor[None, 2, None, 8],
        k: Tensor[None, 1, None, 8],
        v: Tensor[None, 1, None, 5],
        bias: Tensor[None, None],
        mask: Tensor[None, 1, 1, None, bool],
    ):
        return ops.softmax(q @ ops.swapaxes(k, 2, 3) / 8**0.5 + bias, mask=mask) @ v

    run = ry.compile(attend)
    for batch, rows, columns in (2, 101, 70), (1, 48, 32), (3, 1, 40), (1, 30, 3), (0, 60, 60):
        q, k, v = normal(batch, 2, rows, 8), *(normal(batch, 1, columns, n) for n in (8, 5))
        bias, mask = normal(rows, columns), normal(batch, 1, 1, columns) > -1
        mask[..., 0] = True
        tensors = map(torch.tensor, (q, k, v, np.where(mask, bias, -np.inf)))
        expected = torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True)
        assert_same(run(q, k, v, bias, mask), expected.numpy())
    assert TILED in run.explain()
    q, k, v, mask = normal(1, 2, 60, 8), normal(1, 1, 60, 8), normal(1, 1, 60, 5), np.ones(60, bool)
    with pytest.raises(ry.Error, match="61"):
        run(q, k, v, normal(61, 60), mask[None, None, None])


def by_rows(q, k, v):
    scores = np.abs(q @ k)
    return scores / scores.sum(-1, keepdims=True) @ v


def by_columns(q, k, v):
    scores = np.abs(q @ k)
    return scores / scores.sum(0, keepdims=True) @ v


def with_its_scores(q, k, v):
    scores = np.abs(q @ k)
    return scores / scores.sum(-1, keepdims=True) @ v, scores


@pytest.mark.parametrize("chain", [by_rows, by_columns, with_its_scores])
def test_only_work_along_the_rows_is_cut(chain, normal):
    args, run = (normal(100, 8), normal(8, 64), normal(64, 3)), ry.compile(ry.function(chain))
    assert_same(run(*args), chain(*args))
    assert (TILED in run.explain()) == (chain is by_rows)
