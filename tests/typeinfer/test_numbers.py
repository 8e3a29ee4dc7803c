"""Python's numbers in a model, against the same source as plain Python on NumPy."""

import math

import numpy as np
import pytest

import relayish as ry
from relayish import ops

ENGINES = pytest.mark.parametrize("make", [ry.interpret, ry.compile])
LARGEST = 2**63 - 1
X = np.float32([0.5, -1])


def congruential(x, seed):
    for _ in range(5):
        seed = (seed * 1103515245 + 12345) % 2147483648
        x = x + seed / 2147483648
    return x, seed


def mixed_bits(x, seed):
    seed = (seed ^ seed // 128) % 4294967296
    return x * (seed / 4294967296), seed


def in_a_tuple(x, state):
    seed, scale = state
    return x[seed % 2] * scale + seed % 3, seed + 1


def index_and_factor(x, i):
    return x[i] * i


def difference(x, a, b):
    return x + (a - b)


def fraction(x, n):
    return x + (n / 3 - n // 3), int(n / 2)


def compared(x, n):
    return x + 1 if n / 2 > n // 2 else x


def elapsed(x, now, deadline):
    return x + 1 if now > deadline else x


def size_in_a_tuple(x):
    def both(n, y):
        return n + 1, y

    n, x = both(len(x), x)
    return x * (n / 4)


def series(x, n):
    total, factorial = x * 0, 1
    for k in range(1, n):
        factorial *= k
        total = total + x**k / factorial
    return total


def counted(x, n):
    count = 16777216
    for _ in range(n):
        count += 1
    return x * (count % 2), count


@ENGINES
@pytest.mark.parametrize(
    ("function", "args"),
    [
        (congruential, (42,)),
        (mixed_bits, (2**32 - 5,)),
        (in_a_tuple, ((2**24 + 1, 0.5),)),
        (index_and_factor, (1,)),
        (difference, (2**40 + 1, 2**40)),
        (difference, (1.7e9 + 1, 1.7e9)),
        (fraction, (2**25 + 2,)),
        (compared, (2**25 + 1,)),
        (elapsed, (1.7e9 + 1, 1.7e9)),
        (size_in_a_tuple, ()),
        (series, (25,)),
        (counted, (3,)),
    ],
)
def test_an_int_is_exact_until_it_meets_a_float(make, function, args):
    got, expected = make(ry.function(function))(X, *args), function(X, *args)
    pairs = zip(got, expected, strict=True) if type(expected) is tuple else [(got, expected)]
    for a, e in pairs:
        if type(e) is int:
            assert a.dtype == np.int64 and a == e
        else:
            assert a.dtype == np.float32
            np.testing.assert_allclose(a, e, 1e-6)


def test_a_tensor_that_is_both_an_index_and_a_float_is_still_a_mistake():
    run = ry.interpret(ry.function(lambda x, i: x[i] * ops.tanh(i)))
    with pytest.raises(ry.Error, match="dtype-mismatch"):
        run(X, np.float32([0, 1]))


@ENGINES
@pytest.mark.parametrize(
    "unit",
    [
        lambda d: d @ ops.eye(2),
        lambda d: d * ops.array([1.0, 1.0]),
        lambda d: d * 2 / float(len(d)),
        lambda d: d * ops.ones(2) + ops.zeros(2),
        lambda d: d * ops.full((2,), 0.1) * 10,
    ],
)
def test_a_constant_never_rounds_float64_data(make, unit):
    unit = ry.function(unit)
    got = make(ry.function(lambda t: unit(t[1:] - t[:-1])))(1.7e9 + np.array([0.0, 1.0, 3.0]))
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, [1, 2], 1e-14)


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


@ENGINES
def test_int64_wraps(make):
    run = make(ry.function(lambda a: (a + 1 > a, a * a % 1000, -a - 2 < 0, abs(a + 1) < 0)))
    for a in (LARGEST, 3037000500, 7):
        after = wrapped(a + 1)
        assert run(a) == (after > a, wrapped(a * a) % 1000, wrapped(-a - 2) < 0, after == -(2**63))


def visited(start, stop, step):
    count, last = 0, 0
    for i in range(start, stop, step):
        count, last = count + 1, i
    return count, last


@ENGINES
def test_a_range_ends_at_the_limits_of_int64(make):
    run = make(ry.function(visited))
    for bounds in [
        (LARGEST - 5, LARGEST, 3),
        (-LARGEST + 4, -LARGEST - 1, -4),
        (-LARGEST, LARGEST, 2**62),
        (LARGEST, -LARGEST, -LARGEST),
        (LARGEST, -LARGEST, 1),
    ]:
        assert run(*bounds) == visited(*bounds)


@ENGINES
def test_a_python_float_keeps_its_digits_beside_float64(make):
    assert make(ry.function(lambda x, k: x * k + math.pi))(np.ones(1), 0.1) == 0.1 + math.pi
