"""Everyday Python gives what it gives as plain Python on NumPy, in every engine."""

import copy
import inspect

import numpy as np
import pytest

import relayish as ry
from relayish.ir.data import record_items
from tests.compare import every_way
from tests.dsl.idioms import CASES, EXAMPLES


def arguments(function):
    return [copy.deepcopy(EXAMPLES[name]) for name in inspect.signature(function).parameters]


def assert_as_python(actual, expected, where="result"):
    if expected is None:
        assert actual is None, where
    elif (fields := record_items(expected)) is not None:
        assert set(actual.keys()) == set(fields), where
        for key, field in fields.items():
            assert_as_python(actual[key], field, f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, ry.List if isinstance(expected, list) else tuple), where
        assert len(actual) == len(expected), where
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_as_python(*pair, f"{where}[{position}]")
    else:
        assert np.shape(actual) == np.shape(expected), where
        assert np.asarray(actual).dtype.kind == np.asarray(expected).dtype.kind, where
        np.testing.assert_allclose(actual, expected, 2e-5, 2e-5, err_msg=where)


@pytest.mark.parametrize("name", CASES)
def test_an_idiom_gives_what_python_gives(name):
    plain, model = CASES[name], ry.function(CASES[name])
    args, expected = arguments(plain), plain(*arguments(plain))
    assert_as_python(model(*args), expected)
    assert_as_python(every_way(model, *args)(*args), expected)
    module = ry.Module(model)
    assert_as_python(ry.parse(str(module), module.weights)(*args), expected)


def is_float(x):
    return isinstance(x, np.ndarray | np.generic | float) and np.asarray(x).dtype.kind == "f"


def moves(function):
    """One result is too large to square, and another holds a list with no item to give a type."""
    is_plain = function.__name__ not in ("limits_of_dtypes", "list_slices")
    return is_plain and any(map(is_float, ry.leaves(arguments(function))))


@pytest.mark.parametrize("name", [name for name, plain in CASES.items() if moves(plain)])
def test_an_idioms_gradient_is_the_slope_of_plain_python(name):
    plain, random, step = CASES[name], np.random.default_rng(1), 1e-6
    args = arguments(plain)
    way = ry.map_leaves(lambda x: random.standard_normal(np.shape(x)) * is_float(x), args)

    def moved(by):
        there = ry.map_leaves(lambda x, d: x + by * d if is_float(x) else x, args, way)
        return sum(np.sum(np.square(y)) for y in ry.leaves(plain(*there)) if is_float(y))

    value, pull = ry.vjp(ry.function(plain), *args)
    shares = pull(ry.map_leaves(lambda y: 2 * y if is_float(y) else y, value))
    slope = sum(ry.leaves(ry.map_leaves(lambda d, g: np.sum(d * g), way, list(shares))))
    assert slope == pytest.approx((moved(step) - moved(-step)) / (2 * step), rel=2e-3, abs=2e-3)
