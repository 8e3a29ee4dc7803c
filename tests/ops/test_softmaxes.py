import numpy as np
import pytest
import scipy.special
import torch

import relayish as ry
from relayish import ops
from relayish.ir import nodes as ir
from relayish.ir.linker import link
from tests.ops.expansions import assert_close, check, refusal, traced

INF, NAN = np.inf, np.nan
ROWS = [
    ([-INF, -INF, -INF], [NAN, NAN, NAN]),
    ([0, -INF, 0], [0.5, 0, 0.5]),
    ([INF, 0, 1], [NAN, NAN, NAN]),
    ([NAN, 0, 1], [NAN, NAN, NAN]),
    ([0, 1, NAN], [NAN, NAN, NAN]),
    ([1000, 1000, -1000], [0.5, 0.5, 0]),
    ([3e38, -3e38, 0], [1, 0, 0]),
    ([-3.4e38] * 3, [1 / 3] * 3),
]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, 1, -1, (1, 2), None])
def test_any_axis(name, axis, normal):
    x = 5 * normal(2, 3, 4)
    check(lambda x: getattr(ops, name)(x, axis), [x], getattr(scipy.special, name)(x, axis))


def test_special_values():
    x, expected = np.array(ROWS, np.float32).transpose(1, 0, 2)
    check(ops.softmax, [x], expected)
    check(ops.log_softmax, [x], torch.log_softmax(torch.from_numpy(x), -1))


@pytest.mark.parametrize("shape", [(2, 0), (0, 3)])
def test_empty(shape, normal):
    x = normal(*shape)
    check(lambda x: (ops.softmax(x), ops.log_softmax(x), ops.softmax(x, mask=x > 0)), [x], (x,) * 3)


def test_masked_elements_are_left_out_whatever_they_hold():
    x = np.array([[1, NAN, 2], [INF, 0, 1], [5, 6, 7]], np.float32)
    mask = np.array([[1, 0, 1], [0, 1, 1], [0, 0, 0]], bool)
    low, high = scipy.special.softmax([0, 1])
    expected = np.array([[low, 0, high], [0, low, high], [0, 0, 0]])
    check(lambda x, mask: ops.softmax(x, mask=mask), [x, mask], expected)
    with np.errstate(divide="ignore"):
        check(lambda x, mask: ops.log_softmax(x, mask=mask), [x, mask], np.log(expected))


def test_a_mask_broadcasts_and_float64_stays(normal):
    x = normal(3, 2).astype(np.float64)
    result = ops.softmax(x, 0, np.array([[True], [False], [True]]))
    assert_close(result[::2], scipy.special.softmax(x[::2], 0), 1e-14)


def test_it_is_one_named_call_that_holds_five_operators():
    program, _ = link(traced(lambda x: ops.softmax(ops.softmax(x, 1), 1), 1), {})
    assert [type(let.expr) for let in program.main.body.lets] == [ir.Call, ir.Call]
    (inner,) = (f for f in program.functions.values() if f.attrs)
    assert inner.attrs == {"composite": "softmax", "axis": 1}
    names = [let.expr.op for let in inner.body.lets]
    assert names == ["max_or_lowest", "subtract", "exp", "sum", "divide"]


def test_each_mistake_is_shown_at_its_own_call(normal):
    ops.softmax(normal(2, 2, 2), 2)

    @ry.function
    def model(x):
        return ops.softmax(x, axis=2)

    with pytest.raises(ry.Error, match="no axis 2") as caught:
        model(normal(3))
    line = caught.value.diagnostics[0].labels[0].span.line
    assert line == model.__wrapped__.__code__.co_firstlineno + 2
    assert "softmax needs floats" in refusal(lambda x: ops.softmax(x.astype(int)), normal(3))
    assert "`axis` of `softmax`" in refusal(lambda x: ops.softmax(x, 0.5), normal(3))
    assert "bool" in refusal(lambda x: ops.softmax(x, mask=x), normal(3))


def test_only_the_maximum_is_a_safe_shift():
    """The example in docs/softmax.md."""
    x = np.array([100, 100, -200], np.float32)
    with np.errstate(all="ignore"):
        for shift in (0, x.mean()):
            assert np.isnan(np.exp(x - shift) / np.exp(x - shift).sum()).tolist() == [1, 1, 0]
    assert ops.softmax(x).tolist() == [0.5, 0.5, 0]
