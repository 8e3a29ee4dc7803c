"""Reductions fused with the elementwise work around them, against NumPy."""

import numpy as np
import pytest

import relayish as ry
from relayish import ops
from tests.compare import assert_same


def normalised(x, gain, other):
    centred = x - x.mean(axis=-1, keepdims=True)
    spread = (centred * centred).mean(axis=-1, keepdims=True) ** 0.5
    y = centred / (spread + 1) * gain
    lowest = y.min(axis=-1, keepdims=True)
    return y, spread, (y - lowest).sum(axis=-1), other - lowest, y > lowest


@pytest.mark.parametrize("bits", [128, 512])
def test_rows_of_every_length(monkeypatch, bits, normal):
    monkeypatch.setenv("RELAYISH_VECTOR_BITS", str(bits))
    run = ry.compile(ry.function(lambda x: (ops.softmax(x), ops.log_softmax(x))))
    for length in (*range(2, 36), 255, 256, 257, 1000):
        x = 5 * normal(3, length)
        wide = x.astype(np.float64)
        expected = wide - np.log(np.exp(wide).sum(axis=-1, keepdims=True))
        assert_same(run(x), (np.float32(np.exp(expected)), np.float32(expected)))
    assert "a row at a time" in run.explain()


def test_several_results_and_an_operand_with_other_rows(normal):
    run = ry.compile(ry.function(normalised))
    args = normal(2, 3, 21), normal(21), normal(2, 3, 9)
    assert_same(run(*args), normalised(*args))
    assert "a row at a time" in run.explain()


def test_rows_of_several_axes_and_any_strides(normal):
    def model(x, gain):
        y = x.transpose(0, 2, 1)
        z = (y - y.mean(axis=(1, 2), keepdims=True)) * gain
        return z, (y * 2).max(axis=-1) + y[:, :, 0], (x[:, ::-1] + 1).sum()

    args = normal(2, 12, 12), normal(12)
    assert_same(ry.compile(ry.function(model))(*args), model(*args))


def test_special_values_and_sums_that_cancel():
    run = ry.compile(ry.function(lambda x: ((x * 1).max(axis=-1), (x * 1).sum(axis=-1))))
    x = np.zeros((4, 40), np.float32)
    x[0, 39], x[1, 0], x[2], x[3, ::16] = np.nan, np.nan, -np.inf, (1e9, 1, -1e9)
    largest, total = run(x)
    np.testing.assert_array_equal(largest, [np.nan, np.nan, -np.inf, 1e9])
    np.testing.assert_array_equal(total, [np.nan, np.nan, -np.inf, 1])
