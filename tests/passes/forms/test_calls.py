"""Views around a recurrent call, and results that only repeat a state."""

import pytest

import relayish as ry
from relayish import Tensor, nn, ops
from tests.passes.forms.checks import assert_same, composites, loops, normal

W = {"weight_ih": normal(9, 3), "weight_hh": normal(9, 3, seed=1), "bias_ih": normal(9)}
U, V = normal(3, 3), normal(3, 3, seed=1)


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


def test_a_buffer_for_the_last_step_keeps_its_first_value_when_there_is_none():
    module = ry.recognise(keeps_the_last, normal(5, 2, 3), h := normal(2, 3))
    assert [found["return_sequences"] for found in composites(module)] == [False]
    assert not loops(module)
    for steps in (0, 1, 5):
        assert_same(module, keeps_the_last, normal(steps, 2, 3), h)
