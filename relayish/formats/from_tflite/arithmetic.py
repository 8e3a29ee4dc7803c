"""Elementwise operators and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from relayish import ops
from relayish.formats.from_tflite.graphs import Node, Rule
from relayish.formats.from_tflite.integers import cast
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.nn.activations import ACTIVATIONS


def _aligned(node: Node, *operands: Traced) -> list[Traced]:
    """The operands, ready to broadcast. One constant element is a plain number where it can be."""
    rank = max((x.rank for x in operands if x.constant is None), default=-1)
    plain = (
        x.constant.reshape(())
        if x.constant is not None and x.constant.size == 1 and 0 < x.rank <= rank
        else x
        for x in operands
    )
    return node.builder.broadcast(*plain)


def _unary(function: Callable[[Any], Any]) -> Rule:
    return lambda node: function(node[0])


def _binary(function: Callable[[Any, Any], Any]) -> Rule:
    return lambda node: node.activated(function(*_aligned(node, node[0], node[1])))


def _add(node: Node) -> Any:
    importer, (a, b) = node.importer, _aligned(node, node[0], node[1])
    total = node.builder.value(node.activated(a + b))
    if not total.rank and total.element.is_int and node.activation == "linear":
        if importer.is_natural(a) and importer.is_natural(b):
            importer.counters.add(total.atom)
        for one, other in ((a, b), (b, a)):
            if one.constant == 1:
                importer.successors[total.atom] = other.atom
    return total


def _divide(a: Any, b: Any) -> Any:
    if a.element.is_float:
        return a / b
    return ops.abs(a) // ops.abs(b) * ops.sign(a) * ops.sign(b)


def _select(node: Node) -> Any:
    condition, x = node[0], node[1]
    if node.operator.kind == "SELECT" and condition.rank == 1 < x.rank:
        condition = node.builder.value(ops.expand_dims(condition, tuple(range(1, x.rank))))
    return ops.where(*_aligned(node, condition, x, node[2]))


def _gelu(node: Node) -> Any:
    x = node[0]
    if not node.option("approximate"):
        return ACTIVATIONS["gelu"](x)
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _reduction(function: Callable[..., Any]) -> Rule:
    def rule(node: Node) -> Any:
        x = node[0]
        axes = tuple(sorted({node.axis(a, x.rank) for a in node.ints(1, "axes") if x.rank}))
        if not axes:
            return x
        # In int64, a product of sizes is followed as a size.
        wide = node.builder.value(ops.astype(x, dt.INT64)) if x.element == dt.INT32 else x
        result = node.builder.value(function(wide, axes, keepdims=bool(node.option("keepDims"))))
        return result if result.element == x.element else ops.astype(result, x.element)

    return rule


def _mean(x: Traced, axes: tuple[int, ...], keepdims: bool) -> Any:
    if x.element.is_float:
        return ops.mean(x, axes, keepdims)
    return ops.mean(ops.astype(x, dt.FLOAT64), axes, keepdims)


def _position(function: Callable[..., Any]) -> Rule:
    return lambda node: ops.astype(function(node[0], node.ints(1, "axis")[0]), node.dtype)


def _cumsum(node: Node) -> Any:
    x = node[0]
    axis = node.axis(node.ints(1, "axis")[0], x.rank)
    flipped = (lambda t: ops.flip(t, axis)) if node.option("reverse") else (lambda t: t)
    terms = flipped(x)
    if node.option("exclusive"):
        widths = tuple((int(i == axis), 0) for i in range(x.rank))
        terms = ops.pad(terms, widths)[(*[slice(None)] * axis, slice(-1))]
    return ops.astype(flipped(ops.cumsum(terms, axis)), x.element)


def _top_k(node: Node) -> Any:
    values, positions = node.builder.values(ops.top_k(node[0], node.items(1)[0]))
    return values, ops.astype(positions, node.operator.outputs[1].dtype)


_UNARY: dict[str, Callable[[Any], Any]] = {
    "ABS": ops.abs, "CEIL": ops.ceil, "COS": ops.cos, "EXP": ops.exp, "FLOOR": ops.floor,
    "LOG": ops.log, "LOGICAL_NOT": ops.logical_not, "LOGISTIC": ops.sigmoid, "NEG": ops.negative,
    "RELU": ops.relu, "ROUND": ops.rint, "SIGN": ops.sign, "SIN": ops.sin, "SQRT": ops.sqrt,
    "SQUARE": ops.square, "TANH": ops.tanh, "ZEROS_LIKE": ops.zeros_like,
    "ELU": ACTIVATIONS["elu"], "RELU6": ACTIVATIONS["relu6"], "RELU_N1_TO_1": ACTIVATIONS["clip"],
    "RELU_0_TO_1": lambda x: ops.clip(x, 0, 1),
    "HARD_SWISH": lambda x: x * ACTIVATIONS["hard_sigmoid"](x),
    "RSQRT": lambda x: 1 / ops.sqrt(x),
    "DEQUANTIZE": lambda x: x, "QUANTIZE": lambda x: x,  # A rule reads and gives real values.
}  # fmt: skip
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "SUB": ops.subtract, "MUL": ops.multiply, "DIV": _divide, "POW": ops.power,
    "FLOOR_DIV": ops.floor_divide, "FLOOR_MOD": ops.remainder,
    "MAXIMUM": ops.maximum, "MINIMUM": ops.minimum,
    "EQUAL": ops.equal, "NOT_EQUAL": ops.not_equal, "LESS": ops.less, "LESS_EQUAL": ops.less_equal,
    "GREATER": ops.greater, "GREATER_EQUAL": ops.greater_equal,
    "LOGICAL_AND": ops.logical_and, "LOGICAL_OR": ops.logical_or, "BITWISE_XOR": ops.bitwise_xor,
    "SQUARED_DIFFERENCE": lambda a, b: ops.square(a - b),
    "PRELU": lambda x, slope: ops.where(x < 0, x * slope, x),
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "SUM": ops.sum, "MEAN": _mean, "REDUCE_PROD": ops.prod, "REDUCE_MAX": ops.max,
    "REDUCE_MIN": ops.min, "REDUCE_ANY": ops.any, "REDUCE_ALL": ops.all,
}  # fmt: skip
RULES: dict[str, Rule] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
    "ADD": _add,
    "ADD_N": lambda node: functools.reduce(ops.add, node.operands()),
    "ARG_MAX": _position(ops.argmax),
    "ARG_MIN": _position(ops.argmin),
    "CAST": cast,
    "CUMSUM": _cumsum,
    "GELU": _gelu,
    "LEAKY_RELU": lambda node: ACTIVATIONS["leaky_relu"](node[0], node.option("alpha", 0.0)),
    "SELECT": _select,
    "SELECT_V2": _select,
    "TOPK_V2": _top_k,
}
