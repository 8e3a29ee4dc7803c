import numpy as np
import pytest
import torch

from relayish import ops
from tests.ops.expansions import check, fails_at_run_time, refusal


@pytest.mark.parametrize(("k", "axis", "largest"), [(2, -1, True), (4, 0, False), (0, 1, True)])
def test_top_k_matches_torch(k, axis, largest, normal):
    x = normal(4, 5, 6)
    expected = tuple(torch.topk(torch.from_numpy(x), k, axis, largest))
    check(lambda x: ops.top_k(x, k, axis, largest), [x], expected)
    check(lambda x, k: ops.top_k(x, k, axis, largest), [x, k], expected)


def test_ties_keep_their_order_and_nan_is_largest():
    x = np.array([1, 3, np.nan, 3, 1], np.float32)
    check(lambda x: ops.top_k(x, 4)[1], [x], [2, 1, 3, 0])
    check(lambda x: ops.top_k(x, 3, largest=False)[1], [x], [0, 4, 1])


@pytest.mark.parametrize("k", [-1, 4])
def test_a_bad_k_is_never_clamped(k, normal):
    assert f"cannot take {k} elements" in refusal(lambda x: ops.top_k(x, k), normal(3))
    fails_at_run_time(ops.top_k, [normal(3), 2], [normal(3), k])


def test_gather_reads_what_scatter_wrote(normal):
    x, rows, at = normal(5, 3), normal(2, 3), np.array([4, 1])
    check(lambda x, at: ops.gather(ops.scatter(x, at, rows), at), [x, at], rows)
    check(lambda x: ops.gather(x, [[2], [0]], axis=1), [x], x[:, [[2], [0]]])
