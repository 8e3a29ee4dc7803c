"""Products that only a loop's outputs need are batched behind it."""

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, ops
from tests.compare import assert_same, every_way


@ry.function
def tagger(xs, h, u, head, bias):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            h = ops.tanh(x + h @ u)
            scores = h @ head + bias
            return Cons((ops.argmax(scores, -1), scores * x[0]), tagger(rest, h, u, head, bias))


@ry.function
def feeds_back(xs, h, u, head, bias):
    ys = Nil()
    for x in xs:
        y = h @ head
        h, ys = ops.tanh(x + h @ u + y[:16]), Cons(y + bias, ys)
    return ys


@pytest.fixture
def params(normal):
    return {"u": normal(16, 16) / 8, "head": normal(16, 300) / 8, "bias": normal(300)}


def test_at_lengths_around_the_chunk(params, normal):
    run = every_way(tagger, normal(100, 16), normal(16), params=params)
    assert "put off" in run.explain() and "batched, about" in run.explain()
    for steps in (0, 1, 96, 192, 193):
        xs, h, expected = normal(steps, 16), normal(16), []
        result = run(xs, h)
        for x in xs:
            h = np.tanh(x + h @ params["u"])
            scores = h @ params["head"] + params["bias"]
            expected.append((scores.argmax(), scores * x[0]))
        assert_same(result, expected)


def test_a_product_that_the_next_step_reads_stays(params, normal):
    run = every_way(feeds_back, normal(5, 16), normal(16), params=params)
    assert "put off" not in run.explain()
