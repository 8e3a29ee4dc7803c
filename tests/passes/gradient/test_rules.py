"""Each operator's gradient against finite differences, on sizes and values from Hypothesis."""

import functools
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relayish as ry
from relayish import internal, ops
from relayish.driver.binding import Binding
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.differential import clamp
from relayish.ops.record import REGISTRY, Family
from relayish.passes import manager
from relayish.passes.gradient import prepare
from relayish.passes.gradient.rules import FLAT, RULES
from relayish.passes.monomorphise import monomorphise
from tests.passes.gradient.checks import check_gradient

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))
UNARY = "negative abs relu sigmoid tanh erf exp expm1 sin cos square floor ceil rint sign"
BINARY = "add subtract multiply maximum minimum"

# In a shape, a digit is itself and a letter is drawn. After "i:" it holds positions along `a`.
CASES = {
    "unary": (lambda x: [getattr(ops, name)(x) for name in UNARY.split()], "ab"),
    "positive": (lambda x: [f(x * x + 0.1) for f in (ops.log, ops.log1p, ops.sqrt)], "ab"),
    "binary": (lambda x, y: [getattr(ops, name)(x, y) for name in BINARY.split()], "a1c b1"),
    "division": (lambda x, y, s: [x / (y * y + 1), x % (0.2 + y * y), s / (1 + x * x)], "ab b ."),
    "powers": (lambda x, y: [(x * x + 0.5) ** y, x**2, x**3, x**4, x**0, 2.0**y], "ab b"),
    "choices": (lambda x, y: [ops.where(x > y, x, y * 2), ops.clip(x, -0.5, y * y)], "ab 1b"),
    "factorisations": (
        lambda x, y: [
            ops.linalg.solve(square := x @ x.T + ops.eye(x.shape[0]), y),
            ops.linalg.cholesky(square),
            ops.linalg.det(square),
        ],
        "ab a",
    ),
    "limits": (lambda x, y: [clamp(x, -0.5, y * y, strict=s) for s in (False, True)], "ab 1b"),
    "sums": (
        lambda x: [ops.sum(x), ops.sum(x, (0, 2), True), ops.mean(x, -1), ops.cumsum(x, 1)],
        "abc",
    ),
    "moments": (lambda x: [ops.var(x, 0), ops.std(x, -1, keepdims=True)], "a3"),
    "extrema": (lambda x: [ops.max(x), ops.min(x, 1), ops.max(x, (0, -1), True)], "abc"),
    "prod": (lambda x: [ops.prod(x, 1), ops.prod(x - ops.max(x, 0), 0), ops.prod(x)], "ab"),
    "softmaxes": (
        lambda x: [ops.softmax(x), ops.log_softmax(x, 0), ops.softmax(x, mask=x[0] > 0)],
        "ab",
    ),
    "products": (
        lambda x, y, v: [x @ y, v @ y, x @ v, v @ v, ops.outer(v, v), ops.dense(x, y.T, y[0])],
        "ab bc b",
    ),
    "batches": (
        lambda x, y, v: [x @ y, x @ y[0], x[0, 0] @ y, v @ y, x @ v, x @ x.mT, ops.dot(x, v)],
        "31ab 2bc b",
    ),
    "chains": (
        lambda x, y: [internal.chain_multiply(x, y), internal.chain_divide(x, y * y + 1)],
        "ab b",
    ),
    "matmul_add": (lambda x, y: [internal.matmul_add(x, internal.prepack(y), y[0])], "2ab bc"),
    "views": (
        lambda x: [
            x.reshape(-1), x.T, ops.moveaxis(x, 0, -1), ops.flip(x, 1), ops.expand_dims(x, (0, 2)),
            ops.squeeze(x[:, None], 1), ops.broadcast_to(x[:, :1], (2, x.shape[0], 4, 2)),
        ],
        "ab2",
    ),
    "slices": (
        lambda x: [x[1:], x[::-2, 1:9:3], x[..., None, :-1], x[-99:2, 5:0:-1], x[-1, ::-1]],
        "ab",
    ),
    "indices": (
        lambda x, i, n: [x[i], x[:, 0, i:n], x[n:i:-1, None, -1], x[i, 1:, n], x[:n, ::-1, i]],
        "aba i:. i:.",
    ),
    "splits": (lambda x: [ops.split(x, 3, -1)[1], *ops.split(x, [1, 4], axis=1)], "a6"),
    "joins": (lambda x, y: [ops.concatenate([x, y, x]), ops.stack([x, x * 2], 1)], "ab cb"),
    "lists": (
        lambda x: [
            ops.stack(ops.unstack(x, 1, reverse=True), 2), ops.concatenate(ops.unstack(x), -1),
            ops.unstack(x)[-1], internal.lookahead(ops.unstack(x), path=(), rows=2),
            internal.rows_ahead(x, -1, axis=1, step=-2, rows=4),
        ],
        "abc",
    ),
    "windows": (lambda x: [ops.sliding_window_view(x, n, 1) for n in (1, 3, 8)], "a9b"),
    "pads": (
        lambda x, s: [
            ops.pad(x, (1, 2), constant_values=s), ops.full((2, 2), s),
            *(ops.pad(x, 2, mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
        ],
        "ab .",
    ),
    "gathers": (
        lambda x, at: [x[at], x.T[:, at], ops.take_along_axis(x, at[:, :1], 0), ops.top_k(x, 1)[0]],
        "ab i:c2",
    ),
    "scatters": (
        lambda x, y, at: [
            ops.scatter(x, at, y), ops.scatter(x, at, y[0, 0], mode="add"),
            ops.scatter(x.T, at[0, 0], y[0, 0], 1), ops.scatter(x, at[0], y[0, 0, 0]),
        ],
        "ab c3b i:c3",
    ),
    "puts": (
        lambda x, y, at: [
            ops.put_along_axis(x, at, y, 0), ops.put_along_axis(x, at[:, :1], y[0], 0),
            ops.put_along_axis(x, at, y, 0, "add"),
        ],
        "ab 4b i:4b",
    ),
    "conv": (
        lambda x, w, b: [ops.conv(x, w, b, padding=1), ops.conv(x, w, stride=2, dilation=(1, 2))],
        "ab56 cb32 c",
    ),
    "grouped": (
        lambda x, w: [ops.conv(x, w, groups=2, padding="same"), ops.conv(x, w[:, :1], groups=4)],
        "a45 423",
    ),
    "conv_transpose": (
        lambda x, w: [ops.conv_transpose(x, w, stride=2, padding=1, output_padding=1, groups=2)],
        "a2b3 2c33",
    ),
    "pools": (
        lambda x: [ops.max_pool(x, 3, 2, 1), ops.avg_pool(x, 2, 1, 1, count_include_pad=False)],
        "ab54",
    ),
}  # fmt: skip


@functools.cache
def loss_of(name):
    """Each element of each result has a weight of its own."""
    body, shapes = CASES[name]
    params = [ry.var(f"x{i}") for i in range(len(shapes.split()))]
    total = 0.0
    for n, result in enumerate(body(*params)):
        flat = ops.ravel(result)
        total += ops.sum(flat * ops.cos(ops.astype_like(ops.arange(flat.shape[0]) + n, flat)))
    return ry.Function(params, total)


def arguments(name, sizes, seed):
    random, known, args = np.random.default_rng(seed), dict(zip("abc", sizes, strict=True)), []
    for text in CASES[name][1].split():
        shape = [known.get(c) or int(c) for c in text.removeprefix("i:").strip(".")]
        whole = random.integers(-sizes[0], sizes[0], shape)
        args.append(whole if text.startswith("i:") else random.standard_normal(shape))
    return args


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=20 if THOROUGH else 2)
@given(seed=st.integers(0, 9999), sizes=st.lists(st.integers(1, 4), min_size=3, max_size=3))
def test_against_finite_differences(name, seed, sizes):
    args = arguments(name, sizes, seed)
    check_gradient(loss_of(name), *args, seed=seed, optimised=False)


@pytest.mark.parametrize("name", CASES)
def test_with_sizes_left_to_run_time(name):
    check_gradient(loss_of(name), *arguments(name, (3, 4, 2), 0), native=THOROUGH)


@pytest.mark.parametrize("name", CASES if THOROUGH else ["powers", "prod", "puts", "lists"])
def test_second_derivatives(name):
    args = arguments(name, (3, 4, 2), 0)
    params = [ry.var(f"x{i}") for i in range(len(args))]
    slope = ry.grad(ry.Function(params, ops.sin(loss_of(name)(*params) / 50)))(*params)
    check_gradient(ry.Function(params, ops.sum(ops.sin(slope))), *args, optimised=THOROUGH)


def test_every_primitive_that_can_give_floats_has_a_rule_and_a_case():
    met = {"astype", "fourier_passes"}  # below, and in tests/ops/test_signals.py
    met |= {"fake_quantize", "round_to_float16", "round_to_bfloat16"}  # with ry.quantize's tests
    for name in CASES:
        _, typed = Binding(loss_of(name)).check(arguments(name, (3, 4, 2), 0))
        for function in manager.run(monomorphise(typed), prepare.PRIMITIVE).functions.values():
            met |= {x.expr.op for x in walk.all_lets(function.body) if isinstance(x.expr, ir.Prim)}
    assert not {*RULES, *FLAT} - met
    tests = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "any", "all"}
    tests |= {"isnan", "isinf", "isfinite", "argmax", "argmin", "argsort", "top_k_indices"}
    left = {
        name
        for name, op in REGISTRY.items()
        if not op.expand and op.allowed & ty.FLOATS and op.family is not Family.STRUCTURE
    } - {name for name, op in REGISTRY.items() if op.family is Family.MACRO}
    paired = {"complex", "real_part", "imaginary_part", "as_pairs", "of_pairs"}  # gone by then
    assert left - tests - RULES.keys() - FLAT == {"arange", "floor_divide", *paired}


def test_a_cast_between_floats():
    slope = ry.grad(ry.function(lambda x: ops.sum(x.astype(ry.float64) ** 2)))(np.float32([1, -3]))
    assert slope.dtype == np.float32 and list(slope) == [2, -6]


def test_the_points_where_there_is_no_derivative():
    def slope(f, *x):
        return list(ry.grad(ry.Function([v := ry.var("x")], ops.sum(f(v))))(np.float32(x)))

    assert slope(ops.relu, 0) == slope(ops.abs, 0) == slope(lambda x: x**0, 0) == [0]
    assert slope(lambda x: ops.maximum(x, 1), 1) == [0.5]
    assert slope(ops.max, 2, 1, 2) == [0.5, 0, 0.5]
    assert slope(ops.prod, 0, 3, 2) == [6, 0, 0] and slope(ops.prod, 0, 3, 0) == [0, 0, 0]
    assert slope(lambda x: 0.0**x, 2) == [0]
    assert slope(lambda x: ops.softmax(x, mask=x > 9) * x, 1, 2) == [0, 0]
