"""Arithmetic, comparisons, activations and casts. Operands are promoted as torch does it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from relayish import ops
from relayish.formats.from_torch.aliases import DTYPES, HALVES
from relayish.formats.from_torch.rules.call import RULES, Call, Operand, rule
from relayish.formats.from_torch.scalars import Scalar
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.nn.activations import ACTIVATIONS
from relayish.ops.differential import clamp, root
from relayish.ops.quantization import rounded_to


def _trunc(x: Any) -> Any:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = x if beta == 1 else x * beta
    smooth = ACTIVATIONS["softplus"](scaled)
    return ops.where(scaled > threshold, x, smooth if beta == 1 else smooth / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return ACTIVATIONS["gelu"](x)
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _elu(x: Any, alpha: Any = 1.0, scale: Any = 1.0, input_scale: Any = 1.0) -> Any:
    if scale == input_scale == 1:
        return ACTIVATIONS["elu"](x, alpha)
    return scale * ops.where(x > 0, x, alpha * ops.expm1(x * input_scale))


def _logit(x: Any, eps: Any = None) -> Any:
    x = x if eps is None else clamp(x, eps, 1 - eps, strict=False)
    return ops.log(x / (1 - x))


def _erfc(x: Traced) -> Any:
    """`1 - erf(x)` has no digits left in the tail, which Laplace's continued fraction gives."""
    start, depth = (1.5, 8) if x.element == dt.FLOAT32 else (2.0, 24)
    far = ops.clip(x, start, 30.0)
    square = far * far
    fraction = square + (2 * depth + 0.5)
    for k in range(depth, 0, -1):
        fraction = square + (2 * k - 1.5) - k * (k - 0.5) / fraction
    tail = far * ops.exp(-square) / (math.sqrt(math.pi) * fraction)
    return ops.where(x > start, tail, 1 - ops.erf(x))


# Each takes a tensor of the result's dtype, and then constant options under torch's names.
_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in ("cos", "erf", "exp", "expm1", "log", "log1p")},
    **{name: getattr(ops, name) for name in ("relu", "sin", "sqrt", "tanh")},
    "sigmoid expit": ops.sigmoid,
    "neg negative": ops.negative,
    "sign sgn": lambda x: ops.where(ops.isnan(x), 0, ops.sign(x)) if _is_float(x) else ops.sign(x),
    "bitwise_not": ops.invert,
    "logical_not": ops.logical_not,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "square": ops.square,
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "exp2": lambda x: ops.power(2.0, x),
    "erfc": _erfc,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "sinh": lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2,
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "frac": lambda x: x - _trunc(x),
    "logit": _logit,
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    **{name: ACTIVATIONS[name] for name in ("silu", "selu", "relu6")},
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1.0, 1 / alpha),
    "mish": lambda x: x * ops.tanh(ACTIVATIONS["softplus"](x)),
    "log_sigmoid": lambda x: -ACTIVATIONS["softplus"](-x),
    "leaky_relu": lambda x, negative_slope=0.01: ACTIVATIONS["leaky_relu"](x, negative_slope),
    "hardsigmoid": lambda x: ACTIVATIONS["hard_sigmoid"](x),
    "hardswish": lambda x: x * ACTIVATIONS["hard_sigmoid"](x),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: ACTIVATIONS["clip"](x, min_val, max_val),
    "hardshrink": lambda x, lambd=0.5: ops.where(ops.abs(x) <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: x - clamp(x, -lambd, lambd, strict=False),
    "threshold": lambda x, threshold, value: ops.where(x <= threshold, value, x),
}


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda c, x, *args, **kw: function(c.cast(x), *c.fixed(args), **c.fixed(kw))


for _names, _function in _UNARY.items():
    rule(_names)(_unary(_function))


rule("abs absolute")(lambda c, x: ops.abs(x))


def _is_float(x: Traced) -> bool:
    return x.element.is_float


def _rounding(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda c, x: function(x) if _is_float(x) else x


def _test(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda c, x: function(x if _is_float(x) else c.cast(x, dt.FLOAT32))


for _names, _function in {"floor": ops.floor, "ceil": ops.ceil, "trunc fix": _trunc}.items():
    rule(_names)(_rounding(_function))
for _names in ("isnan", "isinf", "isfinite"):
    rule(_names)(_test(getattr(ops, _names)))
rule("isneginf")(_test(lambda x: x == -math.inf))
rule("isposinf")(_test(lambda x: x == math.inf))


@rule("round")
def _round(c: Call, x: Traced, *, decimals: int = 0) -> Any:
    if not _is_float(x):
        return x
    return ops.rint(x * 10.0**decimals) / 10.0**decimals if decimals else ops.rint(x)


@rule("add")
def _add(c: Call, x: Any, other: Any, *, alpha: Any = 1) -> Any:
    x, other = c.promoted(x, other)
    if c.dtype == dt.BOOL:
        return ops.logical_or(x, other)
    return x + scaled(c, other, alpha)


def scaled(c: Call, x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Traced) and factor == 1 else x * c.cast(factor)


@rule("sub subtract")
def _sub(c: Call, x: Any, other: Any, *, alpha: Any = 1) -> Any:
    x, other = c.promoted(x, other)
    return x - scaled(c, other, alpha)


rule("rsub")(lambda c, x, other, *, alpha=1: _sub(c, other, x, alpha=alpha))


@rule("mul multiply")
def _mul(c: Call, x: Any, other: Any) -> Any:
    return (ops.logical_and if c.dtype == dt.BOOL else ops.multiply)(*c.promoted(x, other))


@rule("div divide true_divide")
def _div(c: Call, x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    x, other = c.promoted(x, other)
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x // other
    if _is_float(x):
        return _trunc(x / other)
    return ops.sign(x) * ops.sign(other) * (ops.abs(x) // ops.abs(other))


@rule("pow")
def _pow(c: Call, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Traced) or exponent not in (1, 2, 3, 0.5, -0.5, -1):
        return ops.power(*c.promoted(x, exponent))
    x = c.cast(x)
    root = ops.sqrt(x) if abs(exponent) == 0.5 else x
    return (
        x * x
        if exponent == 2
        else x * x * x
        if exponent == 3
        else 1 / root
        if exponent < 0
        else root
    )


def _logaddexp(x: Any, y: Any) -> Any:
    return ops.maximum(x, y) + ops.log1p(ops.exp(ops.where(x == y, 0, -ops.abs(x - y))))


def _hypot(x: Any, y: Any) -> Any:
    """Scaled first, since a square may overflow or vanish where the result does not."""
    larger = ops.maximum(ops.abs(x), ops.abs(y))
    scale = ops.where(ops.isfinite(larger) & (larger > 0), larger, 1)
    length = scale * root(ops.square(x / scale) + ops.square(y / scale))
    return ops.where(ops.isinf(x) | ops.isinf(y), math.inf, length)


_BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in ("maximum", "minimum", "floor_divide", "remainder")},
    **{
        f"{kind}_{word}": getattr(ops, f"{kind}_{word}")
        for kind in ("logical", "bitwise")
        for word in ("and", "or", "xor")
    },
    "fmod": lambda x, y: ops.where(x < 0, -(-x % ops.abs(y)), x % ops.abs(y)),
    "hypot": _hypot,
    "logaddexp": _logaddexp,
}
_COMPARISONS = {
    "eq": ops.equal, "ne not_equal": ops.not_equal, "lt less": ops.less,
    "le less_equal": ops.less_equal, "gt greater": ops.greater,
    "ge greater_equal": ops.greater_equal,
}  # fmt: skip


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda c, x, other: function(*c.promoted(x, other))


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def compare(c: Call, x: Any, other: Any) -> Any:
        examples = [n.example if isinstance(n, Operand) else n for n in (x, other)]
        common = torch.result_type(*(n.example if isinstance(n, Scalar) else n for n in examples))
        ordered = common == torch.bool and function not in (ops.equal, ops.not_equal)
        return function(*c.promoted(x, other, dtype=dt.INT32 if ordered else DTYPES[common]))

    return compare


for _names, _function in _BINARY.items():
    rule(_names)(_binary(_function))
for _names, _function in _COMPARISONS.items():
    rule(_names)(_comparison(_function))


@rule("clamp clip clamp_min")
def _clamp(c: Call, x: Any, min: Any = None, max: Any = None) -> Any:
    x, *bounds = c.promoted(x, *(bound for bound in (min, max) if bound is not None))
    low, high = None if min is None else bounds[0], None if max is None else bounds[-1]
    return clamp(x, low, high, strict=False) if dt.of(c.dtype).is_float else ops.clip(x, low, high)


rule("clamp_max")(lambda c, x, max: _clamp(c, x, None, max))


@rule("where")
def _where(c: Call, first: Any, input: Any = None, other: Any = None) -> Any:
    if input is None:
        return RULES["nonzero"].function(c, first, as_tuple=True)
    # The function takes the condition first, and the method takes it second.
    condition, x = (input, first) if c.name.is_method else (first, input)
    return ops.where(*c.aligned(condition, c.cast(x), c.cast(other)))


@rule("masked_fill")
def _masked_fill(c: Call, x: Any, mask: Any, value: Any) -> Any:
    return ops.where(*c.aligned(mask, c.cast(value), x))


@rule("nan_to_num")
def _nan_to_num(c: Call, x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not _is_float(x):
        return x
    largest = torch.finfo(c.result.dtype).max
    y = ops.where(x == math.inf, c.cast(largest if posinf is None else posinf), x)
    y = ops.where(x == -math.inf, c.cast(-largest if neginf is None else neginf), y)
    return ops.where(ops.isnan(x), c.cast(0.0 if nan is None else nan), y)


@rule("lerp")
def _lerp(c: Call, x: Any, end: Any, weight: Any) -> Any:
    x, end, weight = c.promoted(x, end, weight)
    gap = end - x
    return ops.where(ops.abs(weight) < 0.5, x + weight * gap, end - (1 - weight) * gap)


@rule("addcmul addcdiv")
def _addc(c: Call, x: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    x, y, z = c.promoted(x, tensor1, tensor2)
    return x + scaled(c, y * z if c.name.base == "addcmul" else y / z, value)


@rule("prelu")
def _prelu(c: Call, x: Traced, weight: Traced) -> Any:
    slope = ops.reshape(weight, (-1, *[1] * (x.rank - 2)) if x.rank > 1 else ())
    return ACTIVATIONS["leaky_relu"](x, slope)


@rule("glu")
def _glu(c: Call, x: Traced, dim: int = -1) -> Any:
    value, gate = ops.split(x, 2, dim)
    return value * ops.sigmoid(gate)


@rule("to type type_as float double int long bool half bfloat16 byte char short")
def _to(c: Call, x: Operand, *target: Any, **named: Any) -> Any:
    """The tracer casts each result to the dtype that torch gave it, as the model holds that."""
    half = HALVES.get(getattr(c.result, "dtype", None))
    if half and c.result.dtype != x.example.dtype:
        return rounded_to(c.cast(x), half)
    return x if isinstance(c.result, torch.Tensor) else ()


rule("clone detach data contiguous cpu cuda alias positive")(lambda c, x, *device: x)


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(c: Call, x: Traced, p: Any, train: bool) -> Any:
    """With `train`, the first never gets here, and the tracer refuses the others' chance."""
    return x
