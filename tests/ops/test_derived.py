"""The operators that are defined by others: values at the edges, gradients and mistakes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import relayish as ry
from relayish import ops
from relayish.ops import linalg
from tests.compare import assert_same, every_way
from tests.dsl.oracles import mistake
from tests.ops.expansions import check, refusal, traced
from tests.passes.gradient.checks import check_gradient

EDGES = np.float32([0, -0.0, 1, -1, 0.3, -2.5, 40, -40, 1e30, -1e30, np.inf, -np.inf, np.nan])


def test_smooth_functions_at_their_edges():
    @ry.function
    def f(x, y):
        rows = ops.stack([ops.broadcast_to(x, (13, 13)), ops.broadcast_to(y, (13, 13))])
        near = x[:8]
        return (
            *(ops.arctan2(x, y), ops.logaddexp(x, y), ops.logsumexp(rows, 0), ops.softplus(x)),
            *(ops.rsqrt(x), ops.silu(near), ops.gelu(near), ops.gelu(near, "tanh")),
            ops.logsumexp(x[:0], keepdims=True),
        )

    x, y = torch.tensor(EDGES), torch.tensor(EDGES)[:, None]
    expected = (
        *(torch.atan2(x, y), *[torch.logaddexp(x, y)] * 2, functional.softplus(x), x.rsqrt()),
        *(functional.silu(x[:8]), functional.gelu(x[:8])),
        *(functional.gelu(x[:8], approximate="tanh"), torch.tensor([-np.inf])),
    )
    every_way(f, EDGES, EDGES[:, None], expected=tuple(part.numpy() for part in expected))


def test_arctan2_has_all_the_digits_of_float64():
    y, x = np.random.default_rng(0).standard_normal((2, 1000))
    np.testing.assert_allclose(ops.arctan2(y, x), np.arctan2(y, x), 1e-15)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_shifts_without_native_code(dtype):
    a = np.array([0, 1, -1, 5, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)[:, None]
    b = np.array([0, 1, 30, 31, 32, 62, 63, 64, -1], dtype)
    check(lambda a, b: (a << b, a >> b, a >> 3), (a, b), (a << b, a >> b, a >> 3))


def test_one_hot():
    x = np.array([[0, 2], [-1, 3]], np.int32)
    expected = np.float32(x[..., None] == np.arange(3))
    check(lambda x: ops.one_hot(x, 3), (x,), expected)
    check(lambda x: ops.one_hot(x, 3, ry.int32, 0), (x,), np.int32(np.moveaxis(expected, -1, 0)))


@st.composite
def contractions(draw):
    terms = draw(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=3))
    letters = draw(st.permutations(sorted(set("".join(terms)))))
    return terms, "".join(letters[: draw(st.integers(0, len(letters)))])


@settings(max_examples=120)
@given(contractions())
def test_any_einsum(contraction):
    (terms, result), rng = contraction, np.random.default_rng(0)
    args = [rng.standard_normal([2 + "abcd".index(letter) for letter in term]) for term in terms]
    subscripts = f"{','.join(terms)}->{result}"
    function = traced(lambda *xs: ops.einsum(subscripts, *xs), len(args))
    assert_same(function(*args), np.einsum(subscripts, *args), 1e-9)


ITEMS = [0, -1, slice(None), slice(1, None), slice(None, None, -2), None, [1, 0], [[1], [-1]], "m"]


@settings(max_examples=120)
@given(st.lists(st.sampled_from(ITEMS), min_size=1, max_size=4), st.booleans())
def test_any_index_reads_and_writes_as_numpy_does(items, from_the_end):
    x = np.arange(81.0).reshape(3, 3, 3, 3)
    key = tuple(np.array([True, False, True]) if item == "m" else item for item in items)
    key = (..., *key) if from_the_end else key
    expected = x.copy()
    np.add.at(expected, key, 2 * x[key])

    @ry.function
    def f(x):
        return x[key], x.at[key].add(2 * x[key])

    assert_same(f(x), (x[key], expected))


def spd(a):
    return a @ a.mT + ops.eye(a.shape[-1])


GRADIENTS = {
    "solve": lambda a, b: linalg.solve(a, b[0]) * linalg.solve(a[0], b[0, 0]),
    "inv": lambda a, b: linalg.inv(a) * b,
    "cholesky": lambda a, b: linalg.cholesky(spd(a)) * b,
    "determinants": lambda a, b: linalg.det(a) * linalg.slogdet(b).logabsdet,
    "norms": lambda a, b: linalg.norm(a, axis=0) * linalg.norm(b[0], 1) + linalg.norm(b, 3, -1)[0],
    "smooth": lambda a, b: ops.arctan2(a, b) + ops.logaddexp(a, b) * ops.logsumexp(a, 1, True),
    "orders": lambda a, b: ops.sort(a) * ops.cumprod(b * (b > -1), 1) + ops.roll(a, 1, 2),
    "triangles": lambda a, b: ops.tril(a) * ops.diag(ops.diag(b[0])) + ops.trace(b[1]),
    "einsum": lambda a, b: ops.einsum("bij,bkj,k->bi", a, b, a[0, 0]),
    "picks": lambda a, b: (
        a[[0, 1], :, [2, 0]].sum() * b[b > 0] + a.at[:, 1, 1:].set(b[0, 0, 0]).std()
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    a, b = np.random.default_rng(1).standard_normal((2, 2, 3, 3))
    body = GRADIENTS[name]
    check_gradient(ry.function(lambda a, b: ops.sin(body(a, b)).sum()), a, b)


@pytest.fixture(scope="module")
def factorise():
    @ry.function
    def f(a, b):
        return linalg.solve(a, b), linalg.cholesky(spd(a)), linalg.slogdet(a)[1], linalg.det(a)

    return ry.compile(f).prepare(*(ry.Tensor[None, "N", n, ry.float64] for n in ("N", None)))


@pytest.mark.parametrize(
    ("batch", "size", "columns"), [(2, 1, 1), (3, 7, 2), (1, 21, 9), (2, 0, 3)]
)
def test_native_linear_algebra_at_any_size(factorise, batch, size, columns):
    rng = np.random.default_rng(size)
    a, b = rng.standard_normal((batch, size, size)), rng.standard_normal((batch, size, columns))
    root = np.linalg.cholesky(a @ a.swapaxes(1, 2) + np.eye(size))
    expected = np.linalg.solve(a, b), root, np.linalg.slogdet(a)[1], np.linalg.det(a)
    assert_same(factorise(a, b), expected, 1e-8)


@pytest.mark.parametrize("engine", [ry.interpret, ry.compile])
def test_a_singular_matrix_is_a_located_error(engine):
    @ry.function
    def f(a, fails):
        if fails == 1:
            return linalg.inv(a)[0, 0]
        return linalg.cholesky(a)[0, 0] if fails == 2 else linalg.det(a)

    run, singular = engine(f), np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    for fails, words in ((1, "singular"), (2, "positive definite")):
        found = mistake(run, singular, fails)
        span = found.labels[0].span
        assert words in found.message and "linalg." in span.source.line(span.line)
    assert run(singular, 0) == 0
    assert np.isclose(run(np.diag(np.float32([1e-20, 1, 1e20])), 1), 1e20)
    assert np.isnan(run(singular * np.nan, 1))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda x: ops.einsum("ij,jk", x, x), "`j` in this einsum"),
        (lambda x: ops.einsum("ijk", x), "rank 2"),
        (lambda x: ops.einsum("ij->k", x), "`k`"),
        (lambda x: ops.einsum("i j -> 3", x), "not an einsum"),
        (lambda x: linalg.inv(x), "square"),
        (lambda x: linalg.norm(x, 2), "no order 2"),
        (lambda x: x[x[0] > 0], "mask"),
        (lambda x: ops.searchsorted(x, 1.0), "vector"),
    ],
)
def test_mistakes(build, words):
    assert words in refusal(build, np.ones((2, 3), np.float32))
