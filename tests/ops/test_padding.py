import numpy as np
import pytest

from relayish import ops
from relayish.ops.padding import MODES
from tests.ops.expansions import check, fails_at_run_time, refusal


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("widths", [2, (1, 0), ((0, 0), (3, 2), (9, 11))])
def test_pad_matches_numpy(mode, widths, normal):
    x = normal(3, 1, 4)
    check(lambda x: ops.pad(x, widths, mode), [x], np.pad(x, widths, mode))


@pytest.mark.parametrize("dtype", ["bool", "int32", "float64"])
def test_the_constant_takes_the_dtype(dtype):
    x = np.zeros((0, 2), dtype)
    assert ops.pad(x, 1, constant_values=1).dtype == dtype
    check(lambda x: ops.pad(x, 1, constant_values=1), [x], np.ones((2, 4), dtype))


def test_the_constant_may_be_computed(normal):
    x = normal(3)
    expected = np.pad(x, 2, constant_values=x.max())
    check(lambda x: ops.pad(x, 2, constant_values=x.max()), [x], expected)


def test_mistakes(normal):
    assert "each of 2 axes" in refusal(lambda x: ops.pad(x, (1, 1, 1)), normal(2, 2))
    assert "`pad_width`" in refusal(lambda x: ops.pad(x, -1), normal(2))
    assert "'mean'" in refusal(lambda x: ops.pad(x, 1, "mean"), normal(2))
    assert "empty axis" in refusal(lambda x: ops.pad(x, 1, "edge"), normal(0))


@pytest.mark.parametrize("mode", MODES[1:])
def test_an_axis_found_empty_at_run_time_fails(mode, normal):
    fails_at_run_time(lambda x: ops.pad(x, 1, mode), [normal(3, 2)], [normal(0, 2)])
