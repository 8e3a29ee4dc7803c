"""Views around a recurrent call, and results that only repeat a state."""

import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, nn, ops
from tests.passes.forms.checks import assert_same, composites, loops, normal

W = {"weight_ih": normal(9, 3), "weight_hh": normal(9, 3, seed=1), "bias_ih": normal(9)}
U, V, START = normal(3, 3), normal(3, 3, seed=1), np.zeros((2, 3), np.float32)


@ry.function
def around(xs: Tensor[3, 3, 3], *, flip, row):
    ys, _ = nn.gru(ops.flip(ops.transpose(xs, (1, 0, 2)), flip), W)
    return ops.transpose(ys, (1, 0, 2))[:, row]


@pytest.mark.parametrize("flip", [0, 1, 2])
@pytest.mark.parametrize("row", [-1, 0, 1, 2])
def test_views_become_options_only_where_they_are_one(flip, row):
    @ry.function
    def f(xs):
        return around(xs, flip=flip, row=row)

    module = ry.recognise(f, xs := normal(3, 3, 3))
    (found,) = composites(module)
    assert found["reverse"] == (flip == 0) and found["time_major"] == (flip != 0)
    assert found["return_sequences"] == (row in (0, 1))
    assert_same(module, f, xs)


@ry.function
def keeps_the_last(xs, h: Tensor[2, 3]):
    last = ops.zeros((1, 2, 3))
    for x in xs:
        h = ops.tanh(x @ U + h @ V)
        last = h[None]
    return last


@ry.function
def keeps_the_last_beside_a_constant(xs):
    h, last = START, ops.zeros((2, 2, 3))
    for x in xs:
        h = ops.tanh(x @ U + h @ V)
        last = ops.stack([h, U[:2]])
    return last


@pytest.mark.parametrize(
    ("f", "rest"), [(keeps_the_last, [normal(2, 3)]), (keeps_the_last_beside_a_constant, [])]
)
def test_a_buffer_for_the_last_step_keeps_its_first_value_when_there_is_none(f, rest):
    module = ry.recognise(f, normal(5, 2, 3), *rest)
    assert [found["return_sequences"] for found in composites(module)] == [False]
    assert not loops(module)
    for steps in (0, 1, 5):
        assert_same(module, f, normal(steps, 2, 3), *rest)
