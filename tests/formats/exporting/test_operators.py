"""Every operator, in each runtime, with fixed sizes and with open ones."""

import os
import random

import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, ops
from relayish.ir.types import DType
from relayish.ops.record import REGISTRY, Family
from tests.formats.exporting.runtimes import assert_gives, operators, runner, write
from tests.ops.expansions import traced
from tests.ops.test_registry import CASES, _indexing, _reductions, array

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))


def check(build, path, *args, fixed=(), tolerance=2e-5):
    """In the second file, the sizes on all axes but those in `fixed` are open."""
    function = traced(build, len(args))
    with np.errstate(all="ignore"):
        expected = ry.interpret(function)(*args)
    for opened in (False, True):
        shapes = (
            [n if not opened or n == 1 or k in fixed else None for k, n in enumerate(x.shape)]
            for x in args
        )
        write(
            function,
            path,
            *(Tensor[*s, DType(x.dtype.name)] for s, x in zip(shapes, args, strict=True)),
        )
        assert_gives(runner(path)(*args), expected, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64", "bool"])
def test_elementwise(path, dtype):
    lacking = {"bitwise_and", "bitwise_or"} if path.suffix == ".tflite" and "int" in dtype else ()
    chosen = [
        op
        for op in REGISTRY.values()
        if op.family is Family.ELEMENTWISE and dtype in op.allowed and op.name not in lacking
        if not op.attrs and op.arity < 3 and hasattr(ops, op.name)
    ]  # fmt: skip

    def build(a, b):
        results = [ops.where(ops.equal(a, b), a, b), *(a.astype(t) for t in (float, int, bool))]
        for op in chosen:
            first = (
                ops.abs(a) + 0.25
                if op.name in ("log", "log1p", "sqrt", "power") and dtype == "float32"
                else a
            )
            results.append(
                getattr(ops, op.name)(*(first, ops.abs(b) if op.name == "power" else b)[: op.arity])
            )
        return tuple(results)

    b = array(2, (5,), dtype)
    check(build, path, array(1, (4, 5), dtype), b if dtype == "bool" else b + (b == 0))


def test_derived_functions_keep_their_precision(path):
    x = np.float32([1e-10, -1e-7, 1e-3, 0, 0.5, -0.9, 3, 30])
    write(traced(lambda x: (ops.log1p(x), ops.expm1(x)), 1), path, x)
    np.testing.assert_allclose(runner(path)(x), [np.log1p(x), np.expm1(x)], rtol=3e-6)


def test_products_with_an_empty_side(path, normal):
    write(
        traced(lambda x, w: (x @ w[:, :0], x[:, :0] @ w[:0] + 1), 2),
        path,
        Tensor[2, 3],
        Tensor[3, 4],
    )
    assert_gives(runner(path)(normal(2, 3), normal(3, 4)), (normal(2, 0), np.ones((2, 4), "f")))


def test_tests_for_special_numbers(path):
    x = np.float32([np.nan, np.inf, -np.inf, 0, 3e38])
    check(lambda x: (ops.isnan(x), ops.isinf(x), ops.isfinite(x)), path, x)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64", "bool"])
def test_reductions(path, dtype):
    check(lambda x: _reductions(ops, x), path, array(3, (2, 4, 5), dtype), tolerance=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_shapes(path, name):
    body, shapes = CASES[name]
    sizes = dict(zip("abcABC", [5, 7, 4] * 2, strict=True))
    args = [
        array(k, [sizes.get(c) or int(c) for c in shape], "float32")
        for k, shape in enumerate(shapes.split())
    ]
    check(lambda *xs: body(ops, *xs), path, *args, tolerance=2e-4)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("i, n", [(2, 5), (-4, 30)])
def test_indexing_at_run_time(path, dtype, i, n):
    args = array(0, (6, 3), dtype), np.int64(i), np.int32([5, -1, 0, 2, 0]), np.int64(n)
    check(lambda *xs: _indexing(ops, *xs), path, *args)


def test_scatter_sorting_and_integer_products(path, normal):
    def build(x, at, new):
        whole = x.astype(int)
        return (
            ops.scatter(x, at, new, axis=1),
            ops.scatter(x, at, new, axis=1, mode="add"),
            ops.put_along_axis(x, at[:1, :, None], 2.0, 1, mode="add"),
            *ops.top_k(x, 2, axis=1),
            *ops.top_k(whole, 3, largest=False),
            ops.argsort(whole, 0, descending=True),
            whole @ whole[0].T,
        )

    check(build, path, normal(2, 5, 3) * 3, np.int64([[4, 0], [-1, 2]]), normal(2, 2, 2, 3))


def test_softmax_padding_and_layer_norm(path, normal):
    def build(x, mask):
        padded = (ops.pad(x, ((0, 0), (1, 2), (2, 0)), mode) for mode in ry.ops.padding.MODES)
        return (
            *(f(x, axis) for f in (ops.softmax, ops.log_softmax) for axis in (-1, 1, (0, 2))),
            ops.softmax(x, mask=mask),
            ops.pad(x, 1, constant_values=2.5),
            ry.nn.layer_norm(x, {"weight": normal(5), "bias": normal(5)}),
            *padded,
        )

    check(build, path, normal(2, 3, 5), normal(3, 5) > 0.5, fixed=(2,))


def _windows(seed):
    pick, rank = random.Random(seed).choice, seed % 5 // 2 + 1

    def each(*choices):
        return tuple(pick(choices) for _ in range(rank))

    options = {"stride": each(1, 1, 2, 3), "dilation": each(1, 1, 1, 2)}
    padding = pick([0, 1, "same", "same_lower", each(0, 1, (0, 1), (2, 0))])
    return pick, each, options | {"padding": padding}, each(1, 2, 3), each(7, 8, 9)


@pytest.mark.parametrize("seed", range(200 if THOROUGH else 4))
def test_convolutions_and_pools(path, seed, normal):
    pick, each, options, kernel, sizes = _windows(seed)
    groups, ceil, counted = pick([1, 1, 2, 4]), pick([False, True]), pick([False, True])
    out, extra = groups * pick([1, 2]), each(0, 0, 1)
    w, back, b = normal(out, 4 // groups, *kernel), normal(4, out // groups, *kernel), normal(out)
    pool = options | {
        "padding": pick([0, "same", tuple(k // 2 for k in kernel)]),
        "ceil_mode": ceil,
    }

    def build(x):
        return (
            ops.conv(x, w, b if ceil else None, groups=groups, **options),
            ops.conv_transpose(x, back, b, groups=groups, output_padding=extra, **options),
            ops.max_pool(x, kernel, **pool),
            ops.avg_pool(x, kernel, count_include_pad=counted, **pool),
        )

    check(build, path, normal(2, 4, *sizes), fixed=(1,))


def test_common_layers_become_the_formats_own(path, normal):
    w, b = normal(4, 3, 3, 3), normal(4)

    def build(x):
        x = ops.relu(ops.conv(x, w, b, padding=1))
        return ops.softmax(ops.mean(ops.avg_pool(ops.max_pool(x, 2), 2), (2, 3)))

    write(traced(build, 1), path, normal(2, 3, 8, 8))
    own = {
        ".onnx": ["Conv", "Relu", "MaxPool", "AveragePool", "ReduceMean", "Softmax"],
        ".tflite": [
            "TRANSPOSE",
            "CONV_2D",
            "RELU",
            "MAX_POOL_2D",
            "AVERAGE_POOL_2D",
            "MEAN",
            "SOFTMAX",
        ],
    }
    assert operators(path) == dict.fromkeys(own[path.suffix], 1)
