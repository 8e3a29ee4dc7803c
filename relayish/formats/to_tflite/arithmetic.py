"""Elementwise operators, products and reductions, in the dtypes that LiteRT has kernels for."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from relayish.formats.exporting import derived
from relayish.formats.exporting.graph import Spec, Tensor
from relayish.formats.exporting.tensors import Tensors, plain
from relayish.formats.exporting.writer import Target
from relayish.formats.flatbuffer import schema
from relayish.ir import dtypes as dt

TFLITE = Target(
    "TFLite",
    loop="WHILE",
    counter=dt.INT32,
    stacks=False,
    rules=dict(derived.RULES),
    lacks=dt.FLOAT64,
)
_SAME = {
    "subtract": "SUB", "multiply": "MUL", "divide": "DIV", "remainder": "FLOOR_MOD",
    "maximum": "MAXIMUM", "minimum": "MINIMUM", "equal": "EQUAL", "not_equal": "NOT_EQUAL",
    "less": "LESS", "less_equal": "LESS_EQUAL", "greater": "GREATER",
    "greater_equal": "GREATER_EQUAL", "logical_and": "LOGICAL_AND", "logical_or": "LOGICAL_OR",
    "logical_xor": "NOT_EQUAL", "logical_not": "LOGICAL_NOT", "negative": "NEG",
    "sigmoid": "LOGISTIC", "exp": "EXP", "log": "LOG", "sqrt": "SQRT", "tanh": "TANH", "sin": "SIN",
    "cos": "COS", "floor": "FLOOR", "ceil": "CEIL", "rint": "ROUND", "where": "SELECT_V2",
    "arange": "RANGE",
}  # fmt: skip
_NARROW = {"floor_divide": "FLOOR_DIV", "power": "POW", "bitwise_xor": "BITWISE_XOR"}
_REDUCTIONS = {
    "sum": "SUM", "prod": "REDUCE_PROD", "max": "REDUCE_MAX", "min": "REDUCE_MIN",
    "any": "REDUCE_ANY", "all": "REDUCE_ALL",
}  # fmt: skip
_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun's formula 7.1.26, highest power first. Its error is under 1.5e-7."""


def tensor_type(dtype: str) -> int:
    return int(getattr(schema("TensorType"), dtype.upper()))


def _same(op: str, g: Tensors, out: Spec, *inputs: Tensor) -> Tensor:
    return g.node(op, inputs, out)


def _narrow(op: str, g: Tensors, out: Spec, *inputs: Tensor) -> Tensor:
    """An operator with no int64 kernel. A number that int32 cannot hold fails a check."""
    if out.dtype != dt.INT64:
        return g.node(op, inputs, out)
    narrow = [g.cast(x, dt.INT32) for x in inputs]
    result = g.cast(g.node(op, narrow, Spec(dt.INT32, out.shape)), dt.INT64)
    tests = [
        g.each("equal", g.cast(n, dt.INT64), x)
        for n, x in zip(narrow, inputs, strict=True)
        if g.cast(n, dt.INT64) is not x
    ]
    if op == "POW":
        size = g.each("abs", g.each("power", *(g.cast(x, dt.FLOAT32) for x in inputs)))
        tests.append(g.each("less", size, 2.0**31))
    for test in tests:
        g.check(g.reduce("all", test, range(test.rank)), f"{op} works only within int32")
    return result


def reduction(
    op: str, g: Tensors, out: Spec, x: Tensor, axis: Sequence[int], keepdims: bool
) -> Tensor:
    return g.node(op, [x, g.vector(axis)], out, keepDims=keepdims)


def _position(op: str, g: Tensors, out: Spec, x: Tensor, axis: int, keepdims: bool) -> Tensor:
    if x.dtype == dt.INT64:
        best = g.reduce("max" if op == "ARG_MAX" else "min", x, [axis], keepdims=True)
        op, x = "ARG_MAX", g.cast(g.each("equal", x, best), dt.INT32)
    return g.node(op, [x, g.constant(axis, dt.INT32)], out, outputType=tensor_type(dt.INT64))


for _table, _rule in (
    (_SAME, _same),
    (_NARROW, _narrow),
    (_REDUCTIONS, reduction),
    ({"argmax": "ARG_MAX", "argmin": "ARG_MIN"}, _position),
):
    TFLITE.rules.update({name: functools.partial(_rule, op) for name, op in _table.items()})


@TFLITE.rule("add")
def _add(g: Tensors, out: Spec, a: Tensor, b: Tensor) -> Tensor:
    for product, bias in ((a, b), (b, a)):
        made = product.source("matmul")
        if made and _is_dense(made.inputs[1]) and bias.value is not None:
            if out == product.spec and bias.shape[-1:] == (bias.value.size,) == out.shape[-1:]:
                return _fully_connected(g, out, *made.inputs, bias=g.reshape(bias, [-1]))
    return g.node("ADD", [a, b], out)


def _is_dense(matrix: Tensor) -> bool:
    return (
        matrix.rank == 2
        and matrix.dtype == dt.FLOAT32
        and matrix.value is not None
        and 0 not in matrix.shape
    )


def _fully_connected(g: Tensors, out: Spec, *factors: Tensor, bias: Tensor | None = None) -> Tensor:
    x, matrix = factors
    inputs = [x, g.transpose(matrix, (1, 0)), bias]
    return g.node("FULLY_CONNECTED", inputs, out, keepNumDims=x.rank != 2)


@TFLITE.rule("matmul")
def _matmul(g: Tensors, out: Spec, a: Tensor, b: Tensor) -> Tensor:
    if _is_dense(b):
        return _fully_connected(g, out, a, b)
    if b.rank == 1:
        return g.squeeze(product := g.matmul(a, g.expand(b, 1)), product.rank - 1)
    if a.rank == 1:
        return g.squeeze(product := g.matmul(g.expand(a, 0), b), product.rank - 2)
    if out.dtype == dt.FLOAT32:
        return g.node("BATCH_MATMUL", [a, b], out)
    terms = g.each("multiply", g.expand(a, a.rank), g.expand(b, b.rank - 2))
    return g.reduce("sum", terms, [terms.rank - 2])


@TFLITE.rule("relu")
def _relu(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    return g.node("RELU", [x], out) if x.dtype == dt.FLOAT32 else g.each("maximum", x, 0)


@TFLITE.rule("abs")
def _abs(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    if x.dtype == dt.FLOAT32:
        return g.node("ABS", [x], out)
    return g.each("maximum", x, g.each("negative", x))


@TFLITE.rule("sign")
def _sign(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    if x.dtype == dt.FLOAT32:
        return g.node("SIGN", [x], out)
    return g.each("minimum", g.each("maximum", x, -1), 1)


@TFLITE.rule("invert")
def _invert(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    return g.each("subtract", -1, x)


@TFLITE.rule("bitwise_and")
def _bitwise_and(g: Tensors, out: Spec, x: Tensor, mask: Tensor) -> Tensor:
    if mask.value is None or mask.rank or plain(mask) < 0 or plain(mask) & (plain(mask) + 1):
        raise g.refuse("the operator `bitwise_and`, except with a mask of low bits")
    return g.each("remainder", x, plain(mask) + 1)


@TFLITE.rule("erf")
def _erf(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    size = g.each("abs", x)
    t = g.each("divide", 1, g.each("add", g.each("multiply", size, 0.3275911), 1))
    series = g.each("multiply", t, _ERF[0])
    for coefficient in _ERF[1:]:
        series = g.each("multiply", g.each("add", series, coefficient), t)
    fall = g.each("exp", g.each("negative", g.each("multiply", size, size)))
    value = g.each("subtract", 1, g.each("multiply", series, fall))
    return g.each("where", g.each("less", x, 0), g.each("negative", value), value)


@TFLITE.rule("astype")
def _astype(g: Tensors, out: Spec, x: Tensor, dtype: str) -> Tensor:
    return g.node("CAST", [x], out)


@TFLITE.rule("cumsum")
def _cumsum(g: Tensors, out: Spec, x: Tensor, axis: int) -> Tensor:
    return g.node("CUMSUM", [x, g.constant(axis, dt.INT32)], out)


@TFLITE.rule("top_k_indices")
def _top_k(g: Tensors, out: Spec, x: Tensor, k: Tensor, axis: int, largest: bool) -> Tensor:
    if not largest:
        x = g.each("negative" if x.dtype == dt.FLOAT32 else "invert", x)
    x = g.move(x, axis, -1)
    shape = (*x.shape[:-1], out.shape[axis])
    _, at = g.nodes("TOPK_V2", [x, k], [Spec(x.dtype, shape), Spec(dt.INT32, shape)])
    return g.cast(g.move(at, -1, axis), dt.INT64)


@TFLITE.rule("check")
def _check(g: Tensors, holds: Tensor) -> None:
    at = g.cast(g.each("logical_not", holds), dt.INT32)
    g.node("GATHER", [g.constant(np.zeros(1, np.int32)), at], at.spec, axis=0)
