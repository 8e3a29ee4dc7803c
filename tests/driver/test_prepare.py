"""When a call compiles, and when it must not."""

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, List, Nil, Tensor, ops
from relayish.driver import compiled

B, PAST = "batch", "past"


@pytest.fixture
def made(monkeypatch):
    """Every version that is compiled, or fetched from the cache, from now on."""
    versions, version_of = [], compiled.version_of

    def counted(*args):
        if version := version_of(*args):
            versions.append(version)
        return version

    monkeypatch.setattr(compiled, "version_of", counted)
    return versions


def rnn(xs, h, w):
    for x in xs:
        h = np.tanh(x @ w + h)
    return h


@ry.function
def model(xs, h, w):
    for x in xs:
        h = ops.tanh(x @ w + h)
    return h


@ry.function
def recursive(xs, h, w):
    match xs:
        case Nil():
            return h
        case Cons(x, rest):
            return recursive(rest, ops.tanh(x @ w + h), w)


@pytest.mark.parametrize("function", [model, recursive])
@pytest.mark.parametrize(
    "types",
    [
        (Tensor["T", "B", 3], Tensor["B", 4]),
        (Tensor[None, None, 3], Tensor[None, 4]),
        (List[Tensor["B", 3]], Tensor["B", 4]),
    ],
)
def test_no_call_that_fits_compiles_after_prepare(function, types, made, normal):
    run = ry.compile(function, {"w": (w := normal(3, 4))})
    assert run.prepare(*types) is run
    count = len(made)
    for steps, batch in [(1, 1), (5, 2), (2, 9), (0, 1)]:
        xs, h = normal(steps, batch, 3), normal(batch, 4)
        np.testing.assert_allclose(run(xs, h), rnn(xs, h, w), atol=1e-5)
    assert run.prepare(*types) is run and len(made) == count > 0


def test_examples_and_annotations_prepare_too(made, normal):
    run = ry.compile(model, {"w": normal(3, 4)}).prepare(normal(5, 2, 3), normal(2, 4))
    run(normal(7, 2, 3), normal(2, 4))

    @ry.function
    def scaled(x: Tensor[B, 2], k: int):
        return x * float(k)

    run, count = ry.compile(scaled).prepare(), len(made)
    assert run(np.ones((1, 2), np.float32), 3).tolist() == [[3, 3]]
    assert run(np.ones((4, 2), np.float32), np.int64(2)).sum() == 16 and len(made) == count


def test_prepare_reports_what_it_cannot_compile(normal):
    run = ry.compile(model, {"w": normal(3, 4)})
    with pytest.raises(ry.Error, match="shape-mismatch"):
        run.prepare(Tensor["T", "B", 5], Tensor["B", 4])
    with pytest.raises(ry.Error, match="needs the rank of every tensor in `h`"):
        run.prepare(Tensor["T", "B", 3], Tensor)


def test_an_axis_that_is_named_is_not_guessed_except_a_batch_of_one(made, normal):
    @ry.function
    def grown(k: Tensor[B, 2, 1, 4], cache: Tensor[B, 2, PAST, 4]):
        return ops.concatenate([cache, k], 2)

    run, cache = ry.compile(grown), normal(1, 2, 1, 4)
    for _ in range(3):
        cache = run(normal(1, 2, 1, 4), cache)
    assert cache.shape == (1, 2, 4, 4) and len(made) == 1
    for batch in (2, 3, 1):
        run(normal(batch, 2, 1, 4), normal(batch, 2, 5, 4))
    assert len(made) == 2


def test_explain_says_why_a_call_compiled_again(normal):
    run = ry.compile(ry.function(lambda x, twice=False: x * 2 if twice else x))
    run(normal(1, 3))
    assert "compiled again" not in run.explain()
    run(normal(2, 3))
    assert "compiled again: `x` is Tensor[2, 3], and the code before it takes" in run.explain()
    run(normal(2, 3), twice=True)
    assert "compiled again: it has other options (`twice`)" in run.explain()
