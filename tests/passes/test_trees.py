import numpy as np
import pytest

import relayish as ry
from relayish import ops
from tests.compare import assert_same, every_way


class Term(ry.Data): ...


class Word(Term):
    token: int


class Blank(Term): ...


class Scaled(Term):
    by: float
    inner: Term


class Pair(Term):
    left: Term
    right: Term


@ry.function
def encode(term, table, w, u):
    match term:
        case Word(token):
            return ops.tanh(table[token]) @ u, 1
        case Blank():
            return ops.zeros(5), 0
        case Scaled(by, inner):
            h, words = encode(inner, table, w, u)
            return h * by, words
        case Pair(left, right):
            (a, m), (b, n) = encode(left, table, w, u), encode(right, table, w, u)
            gate, new = ops.split(ops.concatenate([a, b]) @ w, 2)
            return ops.sigmoid(gate) * ops.tanh(new) + a / 2, m + n


def reference(term, table, w, u):
    match term:
        case Word(token):
            return np.tanh(table[token]) @ u, 1
        case Blank():
            return np.zeros(5, np.float32), 0
        case Scaled(by, inner):
            h, words = reference(inner, table, w, u)
            return h * by, words
        case Pair(left, right):
            (a, m), (b, n) = reference(left, table, w, u), reference(right, table, w, u)
            gate, new = np.split(np.concatenate([a, b]) @ w, 2)
            return np.tanh(new) / (1 + np.exp(-gate)) + a / 2, m + n


def random_term(rng, size):
    if size <= 1:
        return Word(int(rng.integers(-4, 4))) if rng.random() < 0.8 else Blank()
    if rng.random() < 0.2:
        return Scaled(0.75, random_term(rng, size - 1))
    left = int(rng.integers(1, size))
    return Pair(random_term(rng, left), random_term(rng, size - left))


@pytest.fixture
def params(normal):
    return {"table": normal(4, 3), "w": normal(10, 10) / 3, "u": normal(3, 5)}


def test_a_fold_is_batched_by_height(params):
    rng = np.random.default_rng(0)
    term = random_term(rng, 12)
    run = every_way(encode, term, params=params, expected=reference(term, **params))
    assert run.explain().count("batched over the nodes of one height") == 2
    for other in [Blank(), Word(1), Pair(term, term), *(random_term(rng, n) for n in (2, 3, 300))]:
        assert_same(run(other), reference(other, **params))
    with pytest.raises(ry.Error, match="index 4 is out of range"):
        run(Pair(Word(0), Word(4)))


def test_a_batched_tree_50000_deep(params):
    term = Word(0)
    for _ in range(50_000):
        term = Pair(term, Word(1))
    shallow = term
    for _ in range(49_700):
        shallow = shallow.left
    state, words = ry.compile(encode, params)(term)
    # The state has long since settled.
    assert_same((state, words), (reference(shallow, **params)[0], 50_001))


def test_a_fold_that_branches_is_left_alone_and_says_why(normal):
    @ry.function
    def fold(term, w):
        match term:
            case Pair(left, right):
                h = fold(left, w)
                return h if h[0] > 0 else ops.tanh(fold(right, w) @ w)
            case _:
                return w[0]

    term = random_term(np.random.default_rng(1), 9)
    run = every_way(fold, term, params={"w": -abs(normal(3, 3))})
    assert "not batched over the tree" in run.explain()
