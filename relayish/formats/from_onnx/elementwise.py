"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from relayish import ops
from relayish.formats.from_onnx.file import HELD, NARROW
from relayish.formats.from_onnx.node import Node, converts
from relayish.formats.importing import Traced
from relayish.formats.importing.narrow import narrowed
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.nn.activations import ACTIVATIONS

_softplus = ACTIVATIONS["softplus"]


def _asinh(x: Any) -> Any:
    size = ops.where(x < 0, -x, x)  # unlike `abs`, it has a slope at 0
    near = ops.log1p(size + size * size / (1 + ops.sqrt(1 + size * size)))
    y = ops.where(size > 1e8, ops.log(size) + math.log(2), near)
    return ops.where(x < 0, -y, y)


_UNARY: dict[str, Callable[[Any], Any]] = {
    "Abs": ops.abs, "BitwiseNot": ops.invert, "Ceil": ops.ceil, "Cos": ops.cos, "Erf": ops.erf,
    "Exp": ops.exp, "Expm1": ops.expm1, "Floor": ops.floor, "IsNaN": ops.isnan, "Log": ops.log,
    "Log1p": ops.log1p, "Neg": ops.negative, "Not": ops.logical_not, "Relu": ops.relu,
    "Round": ops.rint, "Sigmoid": ops.sigmoid, "Sign": ops.sign, "Sin": ops.sin, "Sqrt": ops.sqrt,
    "Tanh": ops.tanh, "Softplus": _softplus, "Softsign": ACTIVATIONS["softsign"], "Asinh": _asinh,
    "Acosh": lambda x: ops.log(x + ops.sqrt(x - 1) * ops.sqrt(x + 1)),
    "Atanh": lambda x: 0.5 * (ops.log1p(x) - ops.log1p(-x)),
    "Cosh": lambda x: 0.5 * (ops.exp(x) + ops.exp(-x)),
    "HardSwish": lambda x: x * ACTIVATIONS["hard_sigmoid"](x),
    "Identity": lambda x: x, "OptionalGetElement": lambda x: x,
    "Mish": lambda x: x * ops.tanh(_softplus(x)),
    "Reciprocal": lambda x: 1 / x,
    "Sinh": lambda x: 0.5 * (ops.expm1(x) - ops.expm1(-x)),
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
}  # fmt: skip
_COMBINING: dict[str, Callable[[Any, Any], Any]] = {
    "Add": ops.add, "And": ops.logical_and, "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor, "Equal": ops.equal,
    "Greater": ops.greater, "GreaterOrEqual": ops.greater_equal, "Less": ops.less,
    "LessOrEqual": ops.less_equal, "Max": ops.maximum, "Mean": ops.add, "Min": ops.minimum,
    "Or": ops.logical_or, "Sub": ops.subtract, "Sum": ops.add,
    "Xor": ops.logical_xor,
    "PRelu": ACTIVATIONS["leaky_relu"],
}  # fmt: skip


@converts(*_UNARY)
def _unary(n: Node, x: Traced) -> Any:
    return _UNARY[n.op](x)


@converts(*_COMBINING)
def _combine(n: Node, *operands: Traced) -> Any:
    result = functools.reduce(_COMBINING[n.op], n.b.broadcast(*operands))
    return result / len(operands) if n.op == "Mean" else result


def truncated_quotient(x: Any, y: Any) -> Any:
    """Integer division as C does it. Between sizes the correction folds away."""
    floor = x // y
    rounded_away = ops.logical_and(ops.not_equal(x < 0, ops.less(y, 0)), x % y != 0)
    return ops.where(rounded_away, floor + 1, floor)


@converts("Div")
def _div(n: Node, x: Traced, y: Traced) -> Any:
    x, y = n.b.broadcast(x, y)
    return truncated_quotient(x, y) if x.element in ty.INTS else x / y


@converts("Mod", fmod=(0, 1))
def _mod(n: Node, x: Traced, y: Traced, *, fmod: int = 0) -> Any:
    x, y = n.b.broadcast(x, y)
    if not fmod:
        return x % y
    size = ops.where(x < 0, -x, x) % ops.abs(y)
    return ops.where(x < 0, -size, size)


@converts("Pow")
def _pow(n: Node, x: Traced, exponent: Traced) -> Any:
    known = exponent.constant
    if known is not None and known.size == 1 and exponent.rank <= x.rank:
        exponent = n.scalar(exponent)
    exact = x.element in ty.FLOATS or (
        exponent.element in ty.INTS and known is not None and (known >= 0).all()
    )
    base, exponent = n.b.broadcast(x, exponent)
    if exact:
        return base ** n.cast(exponent, x.element)
    rounded = n.cast(n.cast(base, dt.FLOAT64) ** n.cast(exponent, dt.FLOAT64), x.element)
    if exponent.element in ty.FLOATS:
        return rounded
    return ops.where(exponent < 0, rounded, base ** n.cast(ops.maximum(exponent, 0), x.element))


@converts("Where")
def _where(n: Node, condition: Traced, x: Traced, y: Traced) -> Any:
    return ops.where(*n.b.broadcast(condition, x, y))


@converts("Cast")
def _cast(n: Node, x: Traced, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return _as_dtype(n, x, HELD[to], NARROW.get(to))


@converts("CastLike")
def _cast_like(
    n: Node, x: Traced, like: Traced, *, saturate: int = 1, round_mode: str = "up"
) -> Any:
    return _as_dtype(n, x, like.element, n.narrow(1))


def _as_dtype(n: Node, x: Traced, held: str, narrow: dt.Element | None) -> Any:
    x = n.cast(x, held)
    return x if narrow in (None, n.narrow(0)) else narrowed(x, str(narrow))


@converts("Clip")
def _clip(n: Node, x: Traced, min: Any = None, max: Any = None) -> Any:
    return ops.clip(x, *(n.scalar(v) if isinstance(v, Traced) else v for v in (min, max)))


@converts("IsInf")
def _is_inf(n: Node, x: Traced, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


@converts("Elu", "ThresholdedRelu")
def _with_unit_alpha(n: Node, x: Traced, *, alpha: float = 1.0) -> Any:
    return ACTIVATIONS["elu" if n.op == "Elu" else "thresholded_relu"](x, alpha)


@converts("Celu")
def _celu(n: Node, x: Traced, *, alpha: float = 1.0) -> Any:
    return ops.where(x > 0, x, alpha * ops.expm1(x / alpha))


@converts("Selu")
def _selu(
    n: Node, x: Traced, *, alpha: float = 1.6732632423543772, gamma: float = 1.05070099
) -> Any:
    return gamma * ACTIVATIONS["elu"](x, alpha)


@converts("LeakyRelu")
def _leaky_relu(n: Node, x: Traced, *, alpha: float = 0.01) -> Any:
    return ACTIVATIONS["leaky_relu"](x, alpha)


@converts("HardSigmoid")
def _hard_sigmoid(n: Node, x: Traced, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return ACTIVATIONS["hard_sigmoid"](x, alpha, beta)


@converts("Swish")
def _swish(n: Node, x: Traced, *, alpha: float = 1.0) -> Any:
    return x * ops.sigmoid(x if alpha == 1 else alpha * x)


@converts("Gelu", approximate=("none", "tanh"))
def _gelu(n: Node, x: Traced, *, approximate: str = "none") -> Any:
    if approximate == "none":
        return ACTIVATIONS["gelu"](x)
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@converts("Shrink")
def _shrink(n: Node, x: Traced, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    real = x if x.element in ty.FLOATS else n.cast(x, dt.FLOAT64)
    shrunk = ops.where(real < -lambd, real + bias, ops.where(real > lambd, real - bias, 0))
    return n.cast(shrunk, x.element)
