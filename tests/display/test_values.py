import numpy as np
import pytest

from relayish import Cons, Nil, Record, Some
from relayish.display.values import result_text, summary
from relayish.ir.lists import from_items


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.1), "0.1"),
        (np.int32([[1, 2], [3, 4]]), "int32[2, 2] [[1, 2], [3, 4]]"),
        (np.zeros((0, 3)), "float64[0, 3]"),
        (np.arange(10) > 6, "bool[10] 3 true"),
        (np.full(9, np.nan), "float64[9] 9 NaN"),
        (np.float32([-2, 7.5, np.inf] * 3), "float32[9] in [-2, 7.5], 0 NaN, 3 infinite"),
        (from_items(np.ones((50, 3), np.int64)), "List of 50 int64[3] in [1, 1]"),
        (from_items([np.ones(1), np.ones(2)]), "List of 2 [float64[1] [1], float64[2] [1, 1]]"),
        (Nil(), "List of 0 []"),
        ((Some(np.int64(1)), Record(h=np.True_)), "(Some(1), Record(h=True))"),
        (Some(Some(Some(Some(Some(1))))), "Some(Some(Some(Some(...))))"),
    ],
)
def test_summary(value, expected):
    assert summary(value) == expected


def test_long_and_cyclic_values_finish():
    cells, cycle = Nil(), []
    for i in range(20_000):
        cells = Cons(np.int64(i), cells)
    cycle.append(cycle)
    assert result_text(cells) == "List of 20000 int64 in [0, 19999]"
    assert result_text(cycle) == "[[...]]"
