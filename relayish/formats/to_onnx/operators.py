"""The primitive operations in ONNX, kept to the dtypes that onnxruntime has kernels for."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.formats.exporting import derived
from relayish.formats.exporting.graph import Size, Spec, Tensor
from relayish.formats.exporting.tensors import WHOLE, Cut, Tensors
from relayish.formats.exporting.writer import Target
from relayish.ir import dtypes as dt

ONNX = Target("ONNX", loop="Loop", counter=dt.INT64, stacks=True, rules=dict(derived.RULES))
ELEMENT_TYPES: dict[str, int] = {
    dt.FLOAT32: 1, dt.UINT8: 2, dt.INT8: 3, dt.UINT16: 4, dt.INT16: 5, dt.INT32: 6, dt.INT64: 7,
    dt.BOOL: 9, dt.FLOAT16: 10, dt.FLOAT64: 11, dt.BFLOAT16: 16,
}  # fmt: skip
_FAR = 2**63 - 1
_SAME = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "maximum": "Max", "minimum": "Min", "equal": "Equal", "less": "Less", "greater": "Greater",
    "less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual", "isnan": "IsNaN",
    "isinf": "IsInf", "logical_and": "And", "logical_or": "Or", "logical_xor": "Xor",
    "logical_not": "Not", "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor", "invert": "BitwiseNot", "negative": "Neg", "abs": "Abs",
    "sign": "Sign", "sigmoid": "Sigmoid", "erf": "Erf", "exp": "Exp", "log": "Log", "sqrt": "Sqrt",
    "tanh": "Tanh", "sin": "Sin", "cos": "Cos", "floor": "Floor", "ceil": "Ceil", "rint": "Round",
    "matmul": "MatMul", "arange": "Range", "sizes": "Shape",
}  # fmt: skip
_REDUCTIONS = {"sum": "ReduceSum", "prod": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


def _same(op: str, g: Tensors, out: Spec, *inputs: Tensor) -> Tensor:
    return g.node(op, inputs, out)


def reduction(
    op: str, g: Tensors, out: Spec, x: Tensor, axis: Sequence[int], keepdims: bool
) -> Tensor:
    return g.node(op, [x, g.vector(axis)], out, keepdims=int(keepdims))


def _position(op: str, g: Tensors, out: Spec, x: Tensor, axis: int, keepdims: bool) -> Tensor:
    return g.node(op, [x], out, axis=axis, keepdims=int(keepdims))


for _table, _rule in (
    (_SAME, _same),
    (_REDUCTIONS, reduction),
    ({"argmax": "ArgMax", "argmin": "ArgMin"}, _position),
):
    ONNX.rules.update({name: functools.partial(_rule, op) for name, op in _table.items()})


@ONNX.rule("relu")
def _relu(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    return g.node("Relu", [x], out) if dt.of(x.dtype).is_float else g.each("maximum", x, 0)


@ONNX.rule("remainder")
def _remainder(g: Tensors, out: Spec, a: Tensor, b: Tensor) -> Tensor:
    if dt.of(a.dtype).is_int:
        return g.node("Mod", [a, b], out)
    # C's remainder has the sign of the dividend, and Python's that of the divisor.
    rest = g.node("Mod", [a, b], out, fmod=1)
    opposed = g.each("less", g.each("multiply", rest, g.each("sign", b)), 0)
    return g.each("where", opposed, g.each("add", rest, b), rest)


@ONNX.rule("floor_divide")
def _floor_divide(g: Tensors, out: Spec, a: Tensor, b: Tensor) -> Tensor:
    whole = g.node("Div", [g.each("subtract", a, g.each("remainder", a, b)), b], out)
    return whole if dt.of(a.dtype).is_int else g.each("rint", whole)


@ONNX.rule("where")
def _where(g: Tensors, out: Spec, test: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if out.dtype != dt.BOOL:
        return g.node("Where", [test, a, b], out)
    otherwise = g.each("logical_and", g.each("logical_not", test), b)
    return g.each("logical_or", g.each("logical_and", test, a), otherwise)


@ONNX.rule("any")
def _any(g: Tensors, out: Spec, x: Tensor, axis: Sequence[int], keepdims: bool) -> Tensor:
    return g.each("greater", g.reduce("sum", g.cast(x, dt.INT64), axis, keepdims), 0)


@ONNX.rule("all")
def _all(g: Tensors, out: Spec, x: Tensor, axis: Sequence[int], keepdims: bool) -> Tensor:
    return g.each("logical_not", g.reduce("any", g.each("logical_not", x), axis, keepdims))


@ONNX.rule("astype")
def _astype(g: Tensors, out: Spec, x: Tensor, dtype: str) -> Tensor:
    return g.node("Cast", [x], out, to=ELEMENT_TYPES[dtype])


@ONNX.rule("reshape")
def _reshape(g: Tensors, out: Spec, x: Tensor, sizes: Sequence[Size]) -> Tensor:
    may_be_zero = any(isinstance(size, Tensor) or size == 0 for size in sizes)
    return g.node("Reshape", [x, g.vector(sizes)], out, **({"allowzero": 1} if may_be_zero else {}))


@ONNX.rule("expand_dims")
def _expand_dims(g: Tensors, out: Spec, x: Tensor, axis: Sequence[int]) -> Tensor:
    return g.node("Unsqueeze", [x, g.constant(axis, dt.INT64)], out)


@ONNX.rule("squeeze")
def _squeeze(g: Tensors, out: Spec, x: Tensor, axis: Sequence[int]) -> Tensor:
    return g.node("Squeeze", [x, g.constant(axis, dt.INT64)], out)


@ONNX.rule("transpose")
def _transpose(g: Tensors, out: Spec, x: Tensor, axes: Sequence[int]) -> Tensor:
    return g.node("Transpose", [x], out, perm=list(axes))


@ONNX.rule("broadcast_to")
def _broadcast_to(g: Tensors, out: Spec, x: Tensor, sizes: Sequence[Size]) -> Tensor:
    if x.value is not None and x.value.size == 1:
        return g.node("ConstantOfShape", [g.vector(sizes)], out, value=x.value.reshape(1))
    return g.node("Expand", [x, g.vector(sizes)], out)


@ONNX.rule("concatenate")
def _concatenate(g: Tensors, out: Spec, *parts: Tensor, axis: int) -> Tensor:
    return g.node("Concat", parts, out, axis=axis)


@ONNX.rule("split")
def _split(g: Tensors, out: Spec, x: Tensor, parts: int, axis: int) -> list[Tensor]:
    # With the sizes spelt out, an axis that does not divide evenly fails.
    size = g.counted("floor_divide", g.size(x, axis), parts)
    return g.nodes("Split", [x, g.vector([size] * parts)], [out] * parts, axis=axis)


@ONNX.rule("slice")
def _slice(g: Tensors, out: Spec, x: Tensor, cuts: Sequence[Cut]) -> Tensor:
    rows = [
        (start or 0, _FAR if stop is None else stop, axis, step)
        for axis, (start, stop, step) in enumerate(cuts)
        if cuts[axis] != WHOLE
    ]
    return g.node("Slice", [x, *map(g.vector, zip(*rows, strict=True))], out)


@ONNX.rule("flip")
def _flip(g: Tensors, out: Spec, x: Tensor, axis: int) -> Tensor:
    return g.node("Slice", [x, *(g.vector([n]) for n in (-1, -_FAR, axis, -1))], out)


@ONNX.rule("take")
def _take(g: Tensors, out: Spec, x: Tensor, at: Tensor, axis: int, wraps: bool) -> Tensor:
    return g.node("Gather", [x, at], out, axis=axis)


@ONNX.rule("take_along_axis")
def _take_along_axis(g: Tensors, out: Spec, x: Tensor, at: Tensor, axis: int) -> Tensor:
    return g.node("GatherElements", [x, at], out, axis=axis)


@ONNX.rule("put_along_axis")
def _put_along_axis(g: Tensors, out: Spec, *inputs: Tensor, axis: int, mode: str) -> Tensor:
    attrs: dict[str, Any] = {"reduction": "add"} if mode == "add" else {}
    return g.node("ScatterElements", inputs, out, axis=axis, **attrs)


@ONNX.rule("scatter")
def _scatter(
    g: Tensors, out: Spec, x: Tensor, at: Tensor, new: Tensor, axis: int, mode: str
) -> Tensor:
    at = g.broadcast_to(g.expand(at, *range(1, x.rank - axis)), g.sizes(new))
    return _put_along_axis(g, out, x, at, new, axis=axis, mode=mode)


@ONNX.rule("cumsum")
def _cumsum(g: Tensors, out: Spec, x: Tensor, axis: int) -> Tensor:
    return g.node("CumSum", [x, g.constant(axis, dt.INT64)], out)


@ONNX.rule("fourier_passes")
def _fourier(g: Tensors, out: Spec, re: Tensor, im: Tensor, roots: Tensor, count: Tensor) -> Tensor:
    n, batch = g.size(roots, 1), g.sizes(re)[:-1]

    def column(part: Tensor) -> Tensor:
        widths = [0] * (2 * part.rank - 1) + [g.each("subtract", n, g.size(part, part.rank - 1))]
        whole = g.node("Pad", [part, g.vector(widths)], Spec(out.dtype, (*part.shape[:-1], None)))
        return g.reshape(whole, [-1, n, 1])

    both = Spec(out.dtype, (None, roots.shape[1], 2))
    pairs = g.node("Concat", [column(re), column(im)], both, axis=2)
    bounds = g.vector([0]), g.vector([count]), g.vector([1])
    wanted = g.node(
        "Slice", [g.node("DFT", [pairs], both, axis=1), *bounds], Spec(out.dtype, (None, None, 2))
    )
    parts = g.node("Transpose", [wanted], Spec(out.dtype, (None, 2, None)), perm=[0, 2, 1])
    return g.node("Reshape", [parts, g.vector([*batch, 2, count])], out)


@ONNX.rule("fresh_key")
def _fresh_key(g: Tensors, out: Spec, stream: Tensor) -> Tensor:
    drawn = g.node("RandomUniform", [], Spec(dt.FLOAT64, (1,)), shape=[1], dtype=11, high=2.0**53)
    return g.squeeze(g.cast(drawn, dt.INT64), 0)


@ONNX.rule("top_k_indices")
def _top_k(g: Tensors, out: Spec, x: Tensor, k: Tensor, axis: int, largest: bool) -> Tensor:
    results = [Spec(x.dtype, out.shape), out]
    return g.nodes("TopK", [x, g.vector([k])], results, axis=axis, largest=int(largest))[1]


@ONNX.rule("check")
def _check(g: Tensors, holds: Tensor) -> None:
    at = g.cast(g.each("logical_not", holds), dt.INT64)
    g.node("Gather", [g.constant(np.zeros(1, np.int64)), at], at.spec, axis=0)
