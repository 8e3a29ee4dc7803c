"""Each operator's type rule, NumPy meaning and native code, against NumPy itself.

Native code is made once for each case, dtype and rank, and serves every size that Hypothesis draws.
"""

import functools
import math
import types

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import relayish as ry
from relayish import internal, ops
from relayish.backend.operators import LOWERINGS
from relayish.ir import types as ty
from relayish.ops.record import REGISTRY, Family
from tests.compare import assert_same

DTYPES = ["float32", "float64", "int32", "int64", "bool"]
SIZES = st.sampled_from([0, 1, 2, 3, 5, 8, 17, 33, 70])
SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 2.5, -2.5, 90.0, -90.0]


def array(seed, shape, dtype, special=False):
    rng = np.random.default_rng(seed)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if "int" in dtype:
        return rng.integers(-9, 10, shape).astype(dtype)
    x = rng.standard_normal(shape) * 3
    if special:
        x = np.where(rng.random(shape) < 0.3, rng.choice(SPECIAL, shape), x)
    return x.astype(dtype)


def _scatter(a, indices, values, axis=0, mode="set"):
    out, key = a.copy(), (slice(None),) * axis + (indices,)
    if mode == "add":
        np.add.at(out, key, values)
    else:
        out[key] = values
    return out


def _put(arr, indices, values, axis):
    np.put_along_axis(out := arr.copy(), indices, values, axis)
    return out


NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in ops.__all__ if hasattr(np, name)}
    | {
        "relu": lambda x: np.maximum(x, 0),
        "sigmoid": lambda x: (1 / (1 + np.exp(-x.astype(float)))).astype(x.dtype),
        "erf": lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
        "dense": lambda x, w, b: x @ w.T + b,
        "scatter": _scatter,
        "put_along_axis": _put,
        "argsort": lambda x, axis: np.argsort(x, axis, kind="stable"),
        "split": lambda *args, **kwargs: tuple(np.split(*args, **kwargs)),
        "unstack": lambda x, axis=0: list(np.moveaxis(x, axis, 0)),
        "sliding_window_view": np.lib.stride_tricks.sliding_window_view,
    }
)


@functools.cache
def built(body, count):
    params = [ry.var(f"x{i}") for i in range(count)]
    function = ry.Function(params, body(ops, *params))
    return function, ry.compile(function)


def agree(body, *args, tolerance=2e-5):
    function, native = built(body, len(args))
    with np.errstate(all="ignore"):
        expected = body(NUMPY, *args)
    result = ry.infer(function, *args).result
    parts = (
        zip(result.fields, expected, strict=True)
        if type(expected) is tuple
        else [(result, expected)]
    )
    for type_, value in parts:
        if isinstance(type_, ty.TensorType):
            assert type_.dtype.name == np.asarray(value).dtype.name
            assert all(
                d.unknown or d == n for d, n in zip(type_.shape, np.shape(value), strict=True)
            )
    assert_same(ry.interpret(function)(*args), expected, tolerance)
    assert_same(native(*args), expected, tolerance)


def test_every_operator_has_native_code_or_an_expansion():
    primitive = (op for op in REGISTRY.values() if not op.expand and op.family is not Family.MACRO)
    left = {op.name for op in primitive if op.name not in LOWERINGS}
    paired = {"complex", "real_part", "imaginary_part", "as_pairs", "of_pairs"}  # by their pass
    assert left == {"field", "poison", "value_and_grad", "custom_vjp", "custom_call", *paired}


def chain(name, combine):
    plain = lambda g, x: np.where(g == 0, g, combine(g, x))[()]  # noqa: E731
    return lambda m: getattr(internal, name) if m is ops else plain


INTERNAL = {
    "chain_multiply": chain("chain_multiply", np.multiply),
    "chain_divide": chain("chain_divide", np.divide),
    "advance": lambda m: internal.advance if m is ops else np.add,
}


@functools.cache
def elementwise_body(dtype):
    """All that take this dtype at once, on tensors and on scalars."""
    chosen = [
        op
        for op in REGISTRY.values()
        if op.family is Family.ELEMENTWISE
        and dtype in op.allowed
        and not op.attrs
        and op.arity < 3
        and op.name != "threefry"  # see test_random.py
        and not op.name.startswith(("round_to_", "fixed_", "whole"))  # see test_quantization.py
    ]

    def body(m, a, b):
        if "int" in dtype:
            b = m.where(b == 0, b + 3, b)
        results = [m.where(m.equal(a, b), a, b)]
        for op in chosen:
            second = m.abs(b) if op.name == "power" and "int" in dtype else b
            results.append(
                (getattr(m, op.name, None) or INTERNAL[op.name](m))(*(a, second)[: op.arity])
            )
        return tuple(results)

    return body


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=12)
@given(seed=st.integers(0, 999), rows=SIZES, columns=SIZES)
def test_elementwise_on_tensors(dtype, seed, rows, columns):
    a, b = array(seed, (rows, columns), dtype, True), array(seed + 1, (columns,), dtype, True)
    agree(elementwise_body(dtype), a, b)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(seed=st.integers(0, 9999))
def test_elementwise_on_scalars(dtype, seed):
    agree(elementwise_body(dtype), *array(seed, (2,), dtype, True))


def _casts(m, x):
    return tuple(value.astype(dtype) for value in (x, x[0]) for dtype in DTYPES)


def _reductions(m, x):
    results = [m.cumsum(x, 1), m.argsort(x, 1), m.argmax(x), m.sum(x, (0, 2), keepdims=True)]
    for name in ("sum", "max", "min", "argmax", "argmin"):
        results += [getattr(m, name)(x, axis) for axis in (1, -1)]
    return (*results, m.any(x != x[0], 0), m.all(x == x[0]), m.prod(x[:, :, :3], 2))


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=12)
@given(seed=st.integers(0, 999), shape=st.tuples(st.integers(1, 3), SIZES, SIZES))
def test_casts_and_reductions(dtype, seed, shape):
    assume(0 not in shape)
    agree(_casts, array(seed, shape[1], dtype))
    agree(_reductions, array(seed, shape, dtype, special=seed % 3 == 0), tolerance=1e-4)


CASES = {
    "moments": (
        lambda m, x: (m.mean(x), m.mean(x, 1), m.var(x, 0), m.std(x, -1, keepdims=True)),
        "AB",
    ),
    "products": (
        lambda m, a, b, v: (a @ b, v @ b, a @ v, v @ v, m.dot(a, b), m.outer(v, v)),
        "ab bc b",
    ),
    "dense": (lambda m, x, w, b: (m.dense(x, w, b), x[:, ::2] @ w.T[::-1]), "2ab cb c"),
    "batches": (
        lambda m, a, b, c: (a @ b, a @ m.swapaxes(a, -1, -2), c @ b, c[0] @ b),
        "32ab 2bc Ab",
    ),
    "reshapes": (
        lambda m, x: (
            x.reshape(-1),
            m.reshape(x.T, (x.shape[0], -1, 2)),
            m.expand_dims(x, (0, 2)),
            m.ravel(x),
        ),
        "Ab2",
    ),
    "orders": (
        lambda m, x: (
            m.transpose(x, (1, 2, 0)),
            m.moveaxis(x, 0, -1),
            m.flip(x),
            m.flip(x, 1),
            m.squeeze(x[:, None], 1),
        ),
        "ab3",
    ),
    "slices": (
        lambda m, x: (x[1:], x[:, -3:], x[::-2, 1:9:3], x[..., None, :-1], x[-99:2, 5:1:-1]),
        "ab",
    ),
    "splits": (
        lambda m, x: (*m.split(x, 2), *m.split(x, 3, axis=-1), *m.split(x, [1, 4], axis=1)),
        "4a6",
    ),
    "joins": (
        lambda m, a, b: (
            m.concatenate([a, b, a]),
            m.concatenate((a.T, b.T), axis=-1),
            m.stack([a, a * 2], 1),
        ),
        "ab cb",
    ),
    "lists": (lambda m, x: (m.stack(m.unstack(x, 1), 2), m.concatenate(m.unstack(x), 1)), "AB3"),
    "windows": (lambda m, x: m.max(m.sliding_window_view(x, 3, 1), -1), "a6b"),
    "fills": (
        lambda m, x: (
            m.zeros(x.shape, "int32"),
            m.ones_like(x),
            m.full((2, x.shape[0]), 7),
            m.arange(x.shape[1]),
            m.broadcast_to(x, (2, *(x.shape[i] for i in (0, 1)))),
            m.clip(x, -1, 1),
        ),
        "ab",
    ),
}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=10)
@given(seed=st.integers(0, 999), sizes=st.lists(SIZES, min_size=3, max_size=3))
def test_shapes(name, seed, sizes):
    """In a shape, a digit is itself, a letter is drawn, and a capital is at least 1."""
    body, shapes = CASES[name]
    known = dict(zip("abc", sizes, strict=True))
    known |= {letter.upper(): max(size, 1) for letter, size in known.items()}
    args = [
        array(seed + i, [known.get(c) if c in known else int(c) for c in shape], "float32")
        for i, shape in enumerate(shapes.split())
    ]
    agree(body, *args, tolerance=2e-4)


def _indexing(m, x, i, at, n):
    along = m.broadcast_to(at[:, None], (at.shape[0], x.shape[1]))
    return (
        x[i],
        x[i, 0],
        x[:, -1],
        x[i:n],
        x[n:i:-1],
        x[at],
        x.T[:, at],
        m.take(x, at, axis=0),
        m.take(x, i),
        m.take_along_axis(x, along, 0),
        m.scatter(x, i, x[0]),
        m.scatter(x, at, 1, mode="add"),
        m.put_along_axis(x, along, 5, 0),
        m.arange(i, n),
        m.arange(n, i, -2),
    )


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@settings(max_examples=20)
@given(seed=st.integers(0, 999), rows=SIZES, columns=SIZES, count=SIZES, n=st.integers(-80, 80))
def test_indexing_at_run_time(dtype, seed, rows, columns, count, n):
    assume(rows and columns)
    i, *at = np.random.default_rng(seed).integers(-rows, rows, count + 1)
    agree(_indexing, array(seed, (rows, columns), dtype), i, np.array(at, np.int32), np.int64(n))


def test_a_float_that_no_integer_holds_saturates():
    x = np.float32([np.nan, np.inf, -1e20, 2.9, -2.9])
    cast = ry.function(lambda x: x.astype(ry.int32))
    for run in (ry.interpret(cast), ry.compile(cast)):
        assert list(run(x)) == [0, 2**31 - 1, -(2**31), 2, -2]
