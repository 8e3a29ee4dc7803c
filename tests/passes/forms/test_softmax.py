import math

import numpy as np
import pytest

import relayish as ry
from relayish import ops
from relayish.transforms.recurrence import decompose, recognise, with_recurrence
from tests.passes.forms.checks import assert_same, composites, core, count, normal

X = normal(3, 3, 3)
X[0, 0], X[1, 1], X[2, 2] = [1000, 1000, -1000], -math.inf, [0, math.nan, 1]
MASK = np.array([[True, False, True], [False] * 3, [True] * 3])


@pytest.mark.parametrize("axis", [-1, -3, (-3, -1)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_each_form_decomposes_and_is_found_again(name, masked, axis):
    function = getattr(ops, name)
    f = ry.function(lambda x, mask: function(x, axis, mask if masked else None))
    plain = decompose(f, X, MASK)
    assert not composites(plain)
    assert [count(plain, op) for op in ("max", "exp", "sum")] == [1, 1, 1]
    assert_same(plain, f, X, MASK)
    again = recognise(plain)
    assert composites(again) == [{"composite": "masked_" * masked + name, "axis": axis}]
    assert [count(again, op) for op in ("max", "exp", "sum", "where")] == [0, 0, 0, 0]
    assert_same(again, f, X, MASK)


@ry.function
def new_axes(x):
    e = ops.exp(x - ops.max(x, 1)[:, None])
    return (1 / ops.expand_dims(ops.sum(e, 1), 1)) * e


@ry.function
def leading(x):
    return ops.exp(x - ops.max(x, 0)) / ops.sum(ops.exp(x - ops.max(x, 0)), 0)


@ry.function
def log_sum_exp(x):
    m = ops.max(x, -1, keepdims=True)
    return x - (ops.log(ops.sum(ops.exp(x - m), -1, keepdims=True)) + m), m


@pytest.mark.parametrize(
    ("f", "name", "axis"),
    [(new_axes, "softmax", -2), (leading, "softmax", -3), (log_sum_exp, "log_softmax", -1)],
)
def test_other_spellings(f, name, axis):
    x = normal(3, 3, 3)
    module = recognise(f, x)
    assert composites(module) == [{"composite": name, "axis": axis}]
    assert_same(module, f, x)


@pytest.mark.parametrize("mistake", ["none", "mean", "max axis", "sum axis", "keepdims", "eps"])
def test_near_misses_are_left_alone(mistake):
    @ry.function
    def f(x):
        shift = ops.max(x, 0 if mistake == "max axis" else -1, keepdims=True)
        if mistake == "mean":
            shift = ops.mean(x, -1, keepdims=True)
        e = ops.exp(x if mistake == "none" else x - shift)
        total = ops.sum(e, 1 if mistake == "sum axis" else -1, keepdims=mistake != "keepdims")
        return e / (total + 1e-3 if mistake == "eps" else total)

    program = core(f, X)
    assert with_recurrence(program, "fused") is program


def test_another_mask_on_the_result_is_not_the_masked_form():
    @ry.function
    def f(x, mask):
        x = ops.where(mask, x, -math.inf)
        e = ops.exp(x - ops.max(x, -1, keepdims=True))
        return ops.where(mask.T, e / ops.sum(e, -1, keepdims=True), 0.0)

    module = recognise(f, X, MASK)
    assert [a["composite"] for a in composites(module)] == ["softmax"]
    assert_same(module, f, X, MASK)
