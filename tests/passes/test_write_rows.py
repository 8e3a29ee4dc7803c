"""A tensor that is rebuilt around one row, against the interpreter on the loop as written."""

import pytest

import relayish as ry
from relayish import ops
from tests.passes.forms.checks import assert_same, composites, count, loops, normal

W, U = normal(3, 4), normal(4, 4)


@ry.function
def filled(xs, h):
    ys = ops.zeros((len(xs), *h.shape))
    for t in range(len(xs)):
        h = ops.tanh(xs[t] @ W + h @ U)
        ys = ops.concatenate([ys[:t], h[None], ys[t + 1 :]])
    return ys


@ry.function
def overwritten(ys, row, start, stop):
    for t in range(start, stop):
        ys = ops.concatenate([ys[:, :t], row[:, None] * 2, ys[:, t + 1 :]], 1)
    return ys


@ry.function
def shifted(ys, row):
    for t in range(2):
        ys = ops.concatenate([ys[:t], row[None], ys[t + 2 :]])
    return ys


def test_a_cell_that_rebuilds_its_output_is_fused():
    args = normal(5, 2, 3), normal(2, 4)
    module = ry.recognise(filled, *args)
    assert [found["composite"] for found in composites(module)] == ["rnn"] and not loops(module)
    assert_same(module, filled, *args)


@pytest.mark.parametrize(("start", "stop"), [(0, 5), (1, 3), (-2, 1), (3, 8)])
def test_a_position_outside_the_tensor_keeps_its_meaning(start, stop):
    args = normal(2, 5, 3), normal(2, 3), start, stop
    module = ry.recognise(overwritten, *args)
    assert count(module, "scatter") == 1
    assert_same(module, overwritten, *args)


def test_other_slices_are_no_row_write():
    args = normal(5, 3), normal(3)
    module = ry.recognise(shifted, *args)
    assert not count(module, "scatter")
    assert_same(module, shifted, *args)
