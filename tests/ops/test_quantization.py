"""The operators that round, and the fixed-point ones: as arrays, as vectors and as expansions."""

import ml_dtypes
import numpy as np
import pytest

import relayish as ry
from relayish import internal
from relayish.ops import fixed_point
from tests.formats.exporting.runtimes import runner, write


def each_way(body, x, tmp_path):
    """The expansion is what an exported file holds."""
    function = ry.Function([given := ry.var("x")], body(given))
    write(function, tmp_path / "m.onnx", x)
    return ry.interpret(function)(x), ry.compile(function)(x), runner(tmp_path / "m.onnx")(x)[0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_to_16_bits(tmp_path, dtype):
    exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = exact[:-1] / 2 + exact[1:] / 2
        x = np.concatenate([exact, ties, np.nextafter(ties, np.float32(0)), ties * 1.0001, [7e4]])
        expected = (x := x.astype(np.float32)).astype(dtype).astype(np.float32)
    for got in each_way(getattr(internal, f"round_to_{np.dtype(dtype).name}"), x, tmp_path):
        np.testing.assert_array_equal(got, expected)


def test_a_row_is_rounded_to_a_grid_that_holds_zero(tmp_path, normal):
    x = normal(6, 300) * np.float32([[1], [1e-30], [1e30], [0], [1], [1]])
    x[:, 0], x[4] = 0, abs(x[4])
    x[5, 1] = np.inf
    first, *others = each_way(internal.fake_quantize, x, tmp_path)
    for row, rounded in zip(x[:5], first, strict=False):
        step = (max(row.max(), 0) - min(row.min(), 0)) / 255
        assert len(set(rounded)) <= 256 and abs(rounded - row).max() <= step
        assert rounded[0] == 0 or row[0] > 0
    np.testing.assert_array_equal(first[5], x[5])
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize(
    ("body", "exact", "unit"),
    [
        (fixed_point.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 2**12),
        *(
            (lambda x, bits=bits: fixed_point.tanh(x, bits), np.tanh, 2 ** (15 - bits))
            for bits in (0, 3, 6)
        ),
    ],
)
def test_fixed_point_activations(tmp_path, body, exact, unit):
    x = np.arange(-(2**15), 2**15, dtype=np.int32)
    first, *others = each_way(body, x, tmp_path)
    np.testing.assert_allclose(first / 2**15, exact(x / unit), atol=6e-4)
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_rescaling(tmp_path):
    factors = np.array([1e-12, 3e-7, 0.004, 0.25, 0.5, 0.7, 1, 11.5])
    x = np.random.default_rng(0).integers(-(2**26), 2**26, (999, 8), np.int32)
    first, *others = each_way(lambda x: fixed_point.rescale(x, factors), x, tmp_path)
    np.testing.assert_allclose(first, x * factors, atol=0.76, rtol=1e-9)
    for other in others:
        np.testing.assert_array_equal(other, first)
