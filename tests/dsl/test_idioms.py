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
