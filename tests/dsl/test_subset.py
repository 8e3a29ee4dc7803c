"""The subset means what it means in Python."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dsl import programs
from tests.dsl.generated import sources
from tests.dsl.oracles import as_plain_python, assert_same, define

PLAIN = as_plain_python(programs)


@pytest.mark.parametrize("name", programs.CASES)
def test_a_model_gives_what_plain_python_gives(name):
    (model, calls), (plain, plain_calls) = programs.CASES[name], PLAIN.CASES[name]
    assert model is not plain and not hasattr(plain, "link")
    for args, plain_args in zip(calls, plain_calls, strict=True):
        assert_same(model(*args), plain(*plain_args))


@settings(max_examples=60)
@given(sources(), st.integers(-3, 3), st.integers(-3, 3))
def test_generated_programs_give_what_plain_python_gives(source, a, b):
    v, w = np.float32([0.5, -1, 2]), np.float32([1, 0.25, -3])
    plain_ry = SimpleNamespace(function=lambda f: f, Record=SimpleNamespace)
    expected = define(source, W=w, ry=plain_ry, ops=np).main(a, b, v)
    assert_same(define(source, W=w).main(a, b, v), expected)
