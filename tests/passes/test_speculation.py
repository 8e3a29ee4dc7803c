"""Work that a pass moves changes no result, no error's message and no need for memory."""

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, ops
from tests.compare import every_way


@pytest.fixture
def weights(normal):
    return {"table": normal(10, 8), "w": normal(8, 8)}


@ry.function
def guarded(ids, h, table, w):
    for i in ids:
        assert i < 10, "unknown word"
        h = ops.tanh(ops.tanh(table[i]) @ w + h)
    return h


def test_a_lookup_does_not_overtake_the_assert_that_guards_it(weights, normal):
    run = ry.compile(guarded, weights)
    with pytest.raises(ry.Error) as caught:
        run(np.array([3, 4, 100]), normal(8))
    assert "unknown word" in caught.value.diagnostics[0].message
    assert "batched" in run.explain()


@ry.function
def until_the_end(ids, h, table, w):
    match ids:
        case Nil():
            raise ValueError("no end token")
        case Cons(i, rest):
            if i == 0:
                return h
            return until_the_end(rest, ops.tanh(ops.tanh(table[i]) @ w + h), table, w)


def test_items_past_an_exit_are_not_looked_up(weights, normal):
    expected = h = normal(8)
    for i in (3, 4):
        expected = np.tanh(np.tanh(weights["table"][i]) @ weights["w"] + expected)
    every_way(until_the_end, np.array([3, 4, 0, -100, 99]), h, params=weights, expected=expected)


@ry.function
def seldom(xs, y, use):
    h = xs[0]
    for x in xs:
        if use:
            h = h + ops.tanh(y[:, None] * y[None, :]).sum(0)[:2]
        h = h + x
    return h


def test_a_branch_that_no_step_takes_needs_no_memory():
    vast = np.ones(2**20, np.float32)
    assert ry.compile(seldom)(np.ones((3, 2), np.float32), vast, False).tolist() == [4, 4]


@ry.function
def chosen_scores(ids, h, k, order, head):
    ys = Nil()
    for i in ids:
        assert i < 7
        h = ops.tanh(h + 1)
        ys = Cons((h @ head)[order[k]], ys)
    return ops.stack(ys)


def test_work_that_is_put_off_keeps_a_lookup_that_stays_in_the_step(normal):
    h, head = normal(16), normal(16, 256)
    first = np.tanh(h + 1)
    expected = np.stack([np.tanh(first + 1), first]) @ head[:, 5]
    args = np.array([1, 2]), h, 1, np.array([0, 5])
    every_way(chosen_scores, *args, params={"head": head}, expected=expected)
