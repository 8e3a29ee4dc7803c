import math
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

import relayish as ry
from relayish import ops
from relayish.backend import codegen
from relayish.backend.kernels import matrix, strided
from relayish.backend.target import Target
from tests.compare import assert_same

TINY = np.finfo(np.float32).tiny


@ry.function
def activations(x):
    return ops.exp(x), ops.tanh(x), ops.sigmoid(x)


def exact(x):
    x = x.astype(np.float64)
    with np.errstate(over="ignore"):
        return np.exp(x), np.tanh(x), 1 / (1 + np.exp(-x))


def test_the_activations_error_bounds():
    """Every 1,009th float32, of either sign."""
    x = np.arange(0, 0x7F800000, 1009, dtype=np.int32).view(np.float32)
    x = np.concatenate([x, -x])
    for got, wanted, bound in zip(
        ry.compile(activations)(x), exact(x), (2e-7, 4e-7, 4e-7), strict=True
    ):
        finite = wanted <= np.finfo(np.float32).max
        assert np.isinf(got[~finite]).all()
        got, wanted = got[finite], wanted[finite]
        assert (abs(got - wanted) <= np.where(abs(wanted) < TINY, TINY, bound * abs(wanted))).all()


def test_the_other_functions_error_bounds_and_special_values():
    @ry.function
    def others(x):
        return ops.expm1(x), ops.log(x), ops.log1p(x), ops.erf(x), ops.sin(x), ops.cos(x)

    x = np.arange(0, 0x7F800000, 5003, dtype=np.int32).view(np.float32)
    x = np.concatenate([x, np.float32([np.nan, np.inf, 1, *(np.pi / 2 * np.arange(1, 9999))])])
    x, run = np.concatenate([x, -x]), ry.compile(others)
    exact = (np.expm1, np.log, np.log1p, np.vectorize(math.erf), np.sin, np.cos)
    for got, function in zip(run(x), exact, strict=True):
        with np.errstate(all="ignore"):
            wanted = function(x.astype(np.float64))
            wanted = np.where(np.isinf(wanted.astype(np.float32)), wanted * np.inf, wanted)
        np.testing.assert_allclose(got, wanted, rtol=4e-7, atol=TINY)
        assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()
    for scalar in np.float32([0.7, 3e9]):
        assert_same(run(scalar), ry.interpret(others)(scalar))


def test_the_activations_special_values():
    x = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0])
    for got, wanted in zip(ry.compile(activations)(x), exact(x), strict=True):
        np.testing.assert_array_equal(got, wanted)
        np.testing.assert_array_equal(np.signbit(got[1:]), np.signbit(wanted[1:]))


@pytest.mark.parametrize(
    ("bits", "dtype"),
    [(128, "float32"), (256, "float32"), (512, "float32"), (256, "float64"), (256, "int32")],
)
def test_products_at_every_edge_and_vector_width(monkeypatch, bits, dtype):
    """Small whole numbers, so that every order of summing is exact."""

    @ry.function
    def products(a, b, start):
        packed = start
        for _ in range(1):
            packed = a @ b + packed
        return a @ b, packed, ops.dense(a, b.T + 0), ops.maximum(a, 0).sum(axis=1)

    monkeypatch.setenv("RELAYISH_VECTOR_BITS", str(bits))
    run, rng = ry.compile(products), np.random.default_rng(0)
    sizes = [(m, 3, n) for m in range(14) for n in range(67)]
    sizes += [(m, k, 70) for m in (1, 7, 200) for k in (0, 1, 2, 5, 255, 257, 600)]
    for m, k, n in sizes:
        a, b, start = (
            rng.integers(-4, 5, shape).astype(dtype) for shape in [(m, k), (k, n), (m, n)]
        )
        expected = a @ b, a @ b + start, a @ b, np.maximum(a, 0).sum(axis=1)
        for got, wanted in zip(run(a, b, start), expected, strict=True):
            assert got.dtype == wanted.dtype and np.array_equal(got, wanted), (m, k, n)
    assert f"{bits}-bit" in run.explain()


@pytest.mark.parametrize("columns", [1, 3, 4, 65])
def test_packed_weights(columns, normal):
    w, x = normal(37, columns), normal(9, 37)
    run = ry.compile(ry.function(lambda x, w: x @ w), {"w": w})
    np.testing.assert_allclose(run(x), x @ w, atol=1e-5)


def test_a_product_starts_from_a_row_with_any_stride(normal):
    x, w, b = normal(8, 5), normal(5, 3), normal(6)
    strided = ry.function(lambda x, w, b: x @ w + b[::2])
    np.testing.assert_allclose(ry.compile(strided)(x, w, b), x @ w + b[::2], atol=1e-5)
    repeated = ry.function(lambda x, w: x @ w + ops.ones(w.shape[1]))
    np.testing.assert_allclose(ry.compile(repeated)(x, w), x @ w + 1, atol=1e-5)


def test_top_k_with_ties_and_nans():
    run = ry.compile(
        ry.function(lambda x, k: (ops.top_k(x, k, 1)[1], ops.top_k(x, k, 1, False)[1]))
    )
    x = np.random.default_rng(0).integers(0, 9, (2, 40, 3)).astype(np.float32)
    x[x == 8] = np.nan
    ordered = np.nan_to_num(x, nan=99)
    for k in (0, 1, 7, 40):
        for got, keys in zip(run(x, k), (-ordered, ordered), strict=True):
            np.testing.assert_array_equal(got, np.argsort(keys, axis=1, kind="stable")[:, :k])
    for k in (-1, 41):
        with pytest.raises(ry.Error, match=f"cannot take {k} elements"):
            run(x, k)


def test_softmax_of_an_empty_axis(normal):
    run = ry.compile(ry.function(lambda x: ops.softmax(x)))
    assert run(normal(3, 0)).shape == (3, 0)
    np.testing.assert_allclose(run(np.zeros((3, 4), np.float32)), np.full((3, 4), 0.25))


def test_results_that_follow_a_transposed_operand(normal):
    def model(x, b):
        y = x.transpose(0, 3, 1, 2) * 2 + b[:, None, None]
        z = y[:, :, ::-2] - y[:, :, ::2]
        return y, z.reshape(-1), z.sum(axis=1), abs(y.T) @ b[:2]

    x, b = normal(2, 4, 5, 19), normal(19)
    for got, wanted in zip(ry.compile(ry.function(model))(x, b), model(x, b), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_the_kernels_compile_for_neon(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    row = strided.Operand("float32", (1,))
    tanh = strided.Map(target.vectors, (None,), (row, row), (strided.Step("tanh", (0,)),), (1,))
    for made in (matrix.Product("float32", target.vectors), tanh):
        assert re.search(
            r"fmla\s+v\d+\.4s", codegen.object_file(str(made.module(target)), target, True)
        )


@pytest.mark.parametrize("bits", [256, 512])
@pytest.mark.parametrize(("channels", "width"), [(5, 13), (32, 8), (70, 27)])
def test_convolutions_read_their_windows_in_place(monkeypatch, bits, channels, width, normal):
    @ry.function
    def model(x, w, b):
        y = ops.conv(x, w, b, padding=1)
        return y, ops.conv(x, w, stride=2, dilation=(1, 2)), ops.conv(x[:, :, 0], w[:, :, 0])

    monkeypatch.setenv("RELAYISH_VECTOR_BITS", str(bits))
    params = {"w": normal(channels, 3, 3, 2), "b": normal(channels)}
    run = ry.compile(model, params)
    for shape in ((2, 3, 5, width), (3, 3, 4, width + 10)):
        x = normal(*shape)
        assert_same(run(x), ry.interpret(model, params)(x))
    assert "relayish_tiles" in run.source().replace("shared_", "")


def test_reshapes_of_views(normal):
    def model(x):
        y = x.transpose(1, 0, 2)
        return y.reshape(2, 3, 4, 1, 2, 4) + 0, y[:, ::2, ::2].reshape(6, 8), y.reshape(24, 8)

    x = normal(4, 6, 8)
    assert_same(ry.compile(ry.function(model))(x), model(x))


@pytest.mark.parametrize(("bits", "dtype"), [(128, "int64"), (256, "float32"), (512, "float32")])
def test_transposing_copies_at_every_edge(monkeypatch, bits, dtype):
    monkeypatch.setenv("RELAYISH_VECTOR_BITS", str(bits))
    run = ry.compile(ry.function(lambda x: (x.transpose(2, 1, 0), x[0].T)))
    for shape in [(m, 2, n) for m in (7, 2, 16, 17, 35) for n in (9, 2, 15, 16, 33)]:
        x = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
        assert_same(run(x), (x.transpose(2, 1, 0), x[0].T), tolerance=0)
    assert "relayish_transpose" in run.source()


def test_a_transposed_matrix_is_packed(normal):
    @ry.function
    def model(xs, h, w):
        for x in xs:
            h = ops.tanh(h @ w.T + x)
        return h

    run = ry.compile(model)
    for size in (20, 70, 128, 5):
        args = normal(3, 2, size), normal(2, size), normal(size, size) / size
        assert_same(run(*args), ry.interpret(model)(*args))


def test_convolutions_to_few_channels(normal):
    import torch

    def model(library, x, w, b):
        one, two = library
        return one(x[:, :, 0], w[:1, :, 0], b[:1], padding=3), two(x, w, dilation=2, padding=(1, 0))

    w, b = normal(3, 16, 3, 2), normal(3)
    run = ry.compile(ry.Function([x := ry.var("x")], model([ops.conv] * 2, x, w, b)))
    for x in normal(2, 16, 9, 11), normal(1, 16, 3, 40):
        expected = model((torch.conv1d, torch.conv2d), *map(torch.tensor, (x, w, b)))
        assert_same(run(x), tuple(y.numpy() for y in expected), 1e-4)
