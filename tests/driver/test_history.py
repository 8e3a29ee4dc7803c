"""No result or error depends on earlier calls, on what `id()` is reused, or on a guessed size."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, Some, ops
from tests.generated.agreement import difference

ENGINES = pytest.mark.parametrize("make", [ry.interpret, ry.compile])
ONES = np.ones(3, np.float32)


@ry.function
def scale(k, x):
    return k * x


@ry.function
def apply(f, x):
    return f(x)


def closure(k):
    return ry.function(lambda x: x * k)


def with_default(k):
    return ry.function(lambda x, k=k: x * k)


@ENGINES
@pytest.mark.parametrize("function_of", [partial(partial, scale), closure, with_default])
@pytest.mark.parametrize("holder", [float, partial(np.full, 3, dtype=np.float32)])
def test_each_call_uses_the_function_that_it_is_given(make, function_of, holder):
    run = make(apply)
    assert [run(function_of(holder(k)), ONES)[0] for k in (1, 2, 3, 1)] == [1, 2, 3, 1]


@ENGINES
def test_a_function_argument_is_read_as_it_stands_at_the_call(make):
    run, k = make(apply), ONES.copy()
    function = closure(k)
    assert run(function, ONES)[0] == 1
    k *= 5
    assert run(function, ONES)[0] == 5


@ENGINES
def test_what_a_model_names_is_read_when_it_is_made(make):
    w, settings, layers = ONES.copy(), SimpleNamespace(k=2.0), [ONES * 3]

    @ry.function
    def f(x, gain=1.0, deep=False):
        if deep:
            x = x * layers[0]
        return x * w * settings.k * gain

    run = make(f)
    w *= 10
    settings.k, layers[0] = 5.0, ONES * 7
    assert [run(ONES)[0], run(ONES, 1.0)[0], run(ONES, deep=True)[0]] == [2, 2, 6]
    assert make(f)(ONES, deep=True)[0] == 350


class Layer(ry.Data):
    w: ry.Tensor[3]


@ENGINES
@pytest.mark.parametrize(
    ("hold", "take"),
    [
        (Layer, lambda x, p: x * p.w),
        (Some, lambda x, p: x * ry.prelude.value_or(p, x)),
        (lambda w: Cons(Layer(w), Nil()), lambda x, p: x * p[0].w),
        (lambda w: {"inner": (w[::-1],)}, lambda x, p: x * p.inner[0]),
    ],
)
def test_weights_are_copied_wherever_they_lie(make, hold, take):
    w = ONES * 2
    run = make(ry.function(take), {"p": hold(w)})
    w[:] = 0
    assert run(ONES).tolist() == [2, 2, 2]


@ENGINES
def test_a_guessed_size_refuses_no_call(make):
    change = ry.function(lambda x: x[1] - x[0] if len(x) > 1 else x[0])
    assert make(change)(np.ones((1, 3), np.float32)).tolist() == [1, 1, 1]


def recurrent(xs, h, squash, k=1, reverse=False):
    assert k < 3, "k is too large"
    for x in xs[::-1] if reverse else xs:
        h = squash(x * k + h)
    return h[1] - h[0] if len(h) > 1 else h[0]


def joined(xs, h, squash, k=1, reverse=False):
    both = ops.concatenate([xs[0], h], 0)
    return squash(both[2 * k] + (xs[-1] if reverse else xs[0]).sum())


def outcome(run, args, options):
    try:
        return [np.asarray(run(*args, **options))]
    except ry.Error as failure:
        return [str(failure)]


@pytest.mark.parametrize("model", [recurrent, joined])
@pytest.mark.parametrize(("make", "calls"), [(ry.interpret, 100), (ry.compile, 14)])
def test_a_sequence_of_calls_equals_fresh_models(model, make, calls):
    rng, model = random.Random(0), ry.function(model)
    functions = [lambda: ops.tanh, lambda: partial(scale, rng.choice([0.5, 0.25]))]
    live, failures = make(model), 0
    for seed in range(calls):
        normal = np.random.default_rng(seed).standard_normal
        rows, width = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 4])
        dtype, state = rng.choice(["f4", "f4", "f4", "f8"]), rng.choice([rows, rows, rows, 1, 5])
        xs, h = normal((rng.choice([1, 2, 5]), rows, width)), normal((state, width))
        args = xs.astype(dtype), h.astype(dtype), rng.choice(functions)()
        options = rng.choice([{}, {}, {"k": 1}, {"k": 3}, {"reverse": True}])
        got, expected = (outcome(run, args, options) for run in (live, make(model)))
        assert not difference(got, expected, 1e-5), (seed, got, expected)
        failures += isinstance(got[0], str)
    assert 0 < failures < calls
