"""Operators that work on each element alone, with broadcasting."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.immutable import immutable
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import prim
from relayish.ir.types import ALL_DTYPES, BOOLS, FLOATS, INTS, NUMBERS
from relayish.ops import promotion
from relayish.ops.record import (
    Context,
    Family,
    Fault,
    Static,
    broadcast,
    define,
    dtype_attr,
    public,
    shaped,
)


def _result(c: Context, dtype: ty.DType | ty.DTypeVar) -> ty.Type:
    c.gives(dtype)
    return shaped(broadcast(c, *(c.tensor(i).shape for i in range(c.count))), dtype)


def _define(
    name: str,
    allowed: frozenset[str],
    evaluate: Callable[..., Any],
    lanes: Callable[..., Any],
    arity: int,
    test: bool = False,
    sizes: Callable[..., Dim] | None = None,
    **traits: Any,
) -> Callable[..., Any]:
    """Register the operator and give its public function. A `test` gives bool."""

    def rule(c: Context) -> ty.Type:
        promotion.on_containers(c, name)
        dtype = promotion.common_dtype(c, name, range(c.count), allowed)
        return _result(c, ty.bool_ if test else dtype)

    def static(c: Context) -> Static:
        known = [c.static(i) for i in range(c.count)]
        return sizes(*known) if sizes and all(isinstance(k, Dim) for k in known) else None

    define(
        name, Family.ELEMENTWISE, rule, evaluate,
        arity=arity, lanes=lanes, allowed=allowed, static=static if sizes else None, **traits,
    )  # fmt: skip

    def unary(x: Any) -> Any:
        return prim(name, x)

    def binary(x1: Any, x2: Any) -> Any:
        return prim(name, x1, x2)

    function: Callable[..., Any] = unary if arity == 1 else binary
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise, on {', '.join(sorted(allowed))}."
    return public(function)


def _unary(name: str, allowed: frozenset[str], evaluate: Any = None, **more: Any) -> Any:
    lanes = more.pop("lanes", None) or operator.methodcaller(name)
    return _define(name, allowed, evaluate or getattr(np, name), lanes, 1, **more)


def _binary(
    name: str, allowed: frozenset[str], lanes: Any, evaluate: Any = None, **more: Any
) -> Any:
    return _define(name, allowed, evaluate or getattr(np, name), lanes, 2, **more)


def _guarded(function: Any, bad: Any, message: str) -> dict[str, Any]:
    """The traits of an operator that fails where its second operand is a `bad` integer."""

    def evaluate(a: Any, b: Any) -> Any:
        result_size = np.broadcast(a, b).size
        if b.dtype.kind == "i" and result_size and np.any(bad(b)):
            raise Fault("arithmetic", message)
        return function(a, b) if result_size else a + b

    def fails(expr: ir.Prim) -> bool:
        second = expr.args[1]
        if ir.tensor_of(second).element in FLOATS:
            return False
        return isinstance(second, ir.Var) or bool(np.any(bad(second.value)))

    return {"evaluate": evaluate, "fails": fails}


DIVISION_BY_ZERO = "integer division by zero"
NEGATIVE_POWER = "an integer is raised to a negative power"


def _expand_power(x: Any, exponent: Any, types: Any) -> Any:
    """Squares and cubes as products, which run on whole vectors."""
    number = exponent.atom.value if isinstance(exponent.atom, ir.Const) else None
    return x * x if number == 2 else x * x * x if number == 3 else None


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    # Near 1, `1 / (1 + small)` loses the last bit, and a forget gate compounds that at every step.
    low = small / (1 + small)
    return np.where(x < 0, low, 1 - low)[()]


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


add = _binary("add", NUMBERS, operator.add, sizes=operator.add)
subtract = _binary("subtract", NUMBERS, operator.sub, sizes=operator.sub)
multiply = _binary("multiply", NUMBERS, operator.mul, sizes=operator.mul)
divide = _binary("divide", FLOATS, operator.truediv)
floor_divide = _binary(
    "floor_divide", NUMBERS, operator.floordiv, sizes=operator.floordiv,
    **_guarded(np.floor_divide, lambda b: b == 0, DIVISION_BY_ZERO),
)  # fmt: skip
remainder = _binary(
    "remainder", NUMBERS, operator.mod, sizes=operator.mod,
    **_guarded(np.remainder, lambda b: b == 0, DIVISION_BY_ZERO),
)  # fmt: skip
power = _binary(
    "power", NUMBERS, operator.pow, expand=_expand_power,
    **_guarded(np.power, lambda b: b < 0, NEGATIVE_POWER),
)  # fmt: skip
maximum = _binary("maximum", ALL_DTYPES, lambda a, b: a.maximum(b), sizes=Dim.max)
minimum = _binary("minimum", ALL_DTYPES, lambda a, b: a.minimum(b), sizes=Dim.min)

equal = _binary("equal", ALL_DTYPES, operator.eq, test=True)
not_equal = _binary("not_equal", ALL_DTYPES, operator.ne, test=True)
less = _binary("less", NUMBERS, operator.lt, test=True)
less_equal = _binary("less_equal", NUMBERS, operator.le, test=True)
greater = _binary("greater", NUMBERS, operator.gt, test=True)
greater_equal = _binary("greater_equal", NUMBERS, operator.ge, test=True)
isnan = _unary("isnan", FLOATS, test=True, lanes=lambda x: x != x)
isinf = _unary("isinf", FLOATS, test=True, lanes=lambda x: abs(x) == math.inf)
isfinite = _unary("isfinite", FLOATS, test=True, lanes=lambda x: abs(x) < math.inf)

logical_and = _binary("logical_and", BOOLS, operator.and_)
logical_or = _binary("logical_or", BOOLS, operator.or_)
logical_xor = _binary("logical_xor", BOOLS, operator.xor)
logical_not = _unary("logical_not", BOOLS, lanes=operator.invert, sizes=lambda x: 1 - x)
bitwise_and = _binary("bitwise_and", BOOLS | INTS, operator.and_)
bitwise_or = _binary("bitwise_or", BOOLS | INTS, operator.or_)
bitwise_xor = _binary("bitwise_xor", BOOLS | INTS, operator.xor)
invert = _unary("invert", BOOLS | INTS, lanes=operator.invert)


def _left_lanes(a: Any, b: Any) -> Any:
    last = dt.of(a.dtype).bits - 1
    return ((b >= 0) & (b <= last)).select(a << (b & last), 0)


def _right_lanes(a: Any, b: Any) -> Any:
    last = dt.of(a.dtype).bits - 1
    return a >> ((b >= 0) & (b <= last)).select(b, last)


def _expand_shift(is_left: bool, a: Any, b: Any, types: Any) -> Any:
    """The last place is taken apart, since its power of 2 does not fit."""
    last, places = types[0].element.bits - 1, getattr(b.atom, "value", -1)
    if isinstance(b.atom, ir.Const) and 0 <= places < last:
        return a * 2 ** int(places) if is_left else a // 2 ** int(places)
    scale, beyond = 2 ** clip(b, 0, last - 1), (b < 0) | (b > last)
    if is_left:
        return where(beyond, 0, where(b == last, a + a, a) * scale)
    return where(beyond | (b == last), where(a < 0, -1, a - a), a // scale)


left_shift, right_shift = (
    _binary(
        name,
        INTS,
        lanes,
        expand=functools.partial(_expand_shift, lanes is _left_lanes),
        native=True,
    )
    for name, lanes in (("left_shift", _left_lanes), ("right_shift", _right_lanes))
)

negative = _unary("negative", NUMBERS, lanes=operator.neg, sizes=operator.neg)
absolute = _unary("abs", NUMBERS, lanes=operator.abs)
sign = _unary(
    "sign", NUMBERS, lanes=lambda x: (x > 0).select(x.of(1), (x < 0).select(x.of(-1), abs(x)))
)
relu = _unary("relu", NUMBERS, lambda x: np.maximum(x, 0), lanes=lambda x: x.maximum(x.of(0)))
sigmoid = _unary("sigmoid", FLOATS, _sigmoid)
erf = _unary("erf", FLOATS, _erf)
exp, expm1 = _unary("exp", FLOATS), _unary("expm1", FLOATS)
log, log1p = _unary("log", FLOATS), _unary("log1p", FLOATS)
sqrt, tanh = _unary("sqrt", FLOATS), _unary("tanh", FLOATS)
sin, cos = _unary("sin", FLOATS), _unary("cos", FLOATS)
floor, ceil, rint = _unary("floor", FLOATS), _unary("ceil", FLOATS), _unary("rint", FLOATS)


def _saturating(count: Any, step: Any) -> Any:
    total = count + step
    limits = np.iinfo(total.dtype)
    limit = np.where(step < 0, limits.min, limits.max).astype(total.dtype)
    return np.where((total < count) == (step < 0), total, limit)[()]


def _saturating_lanes(count: Any, step: Any) -> Any:
    total, most = count + step, count.of(np.iinfo(count.dtype).max)
    return ((total < count) == (step < 0)).select(total, (step < 0).select(~most, most))


# The next value of a `range`, which must not wrap round to one inside it.
define(
    "advance", Family.ELEMENTWISE, lambda c: _result(c, c.dtype(0, 1, allowed=INTS)), _saturating,
    arity=2, allowed=INTS, lanes=_saturating_lanes, expand=lambda a, b, types: a + b, native=True,
)  # fmt: skip


def _where_rule(c: Context) -> ty.Type:
    c.dtype(0, allowed=BOOLS)
    return _result(c, promotion.common_dtype(c, "where", range(1, 3), ALL_DTYPES))


define(
    "where", Family.ELEMENTWISE, _where_rule, np.where,
    arity=3, lanes=lambda test, a, b: test.select(a, b),
)  # fmt: skip


@public
def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where the condition holds, else `y`. Both are computed."""
    return prim("where", condition, x, y)


def convert(x: Any, dtype: ty.DType) -> Any:
    """NumPy leaves a float that no integer can hold undefined; here it saturates, and NaN is 0."""
    if x.dtype.kind != "f" or dtype.name not in INTS:
        return x.astype(dtype.name)
    limits = np.iinfo(dtype.name)
    high, low = x >= -float(limits.min), x <= float(limits.min)
    inside = np.where(high | low | np.isnan(x), 0, x).astype(dtype.name)
    return np.where(high, limits.max, np.where(low, limits.min, inside)).astype(dtype.name)


def _astype_rule(c: Context) -> ty.Type:
    c.dtype(0)
    return _result(c, c.attrs["dtype"])


define(
    "astype", Family.ELEMENTWISE, _astype_rule, convert,
    attrs={"dtype": lambda d: isinstance(d, ty.DType)},
    lanes=lambda x, dtype: x.astype(dtype.name),
    static=lambda c: c.static(0) if c.attrs["dtype"].name in INTS else None,
)  # fmt: skip


@immutable(eq=False)
class DTypeOf:
    """`x.dtype` inside a model, which inference has yet to find."""

    tensor: Any


@public
def astype(x: Any, dtype: Any) -> Any:
    """Cast; `float` is the float dtype that it meets. A float beyond an integer dtype's range
    saturates, and NaN becomes 0."""
    if isinstance(dtype, DTypeOf):
        return astype_like(x, dtype.tensor)
    return prim("as_float", x) if dtype is float else prim("astype", x, dtype=dtype_attr(dtype))


def _as_float_rule(c: Context) -> ty.Type:
    given = c.dtype(0)
    is_double = dt.FLOAT64 in (getattr(given, "name", None), getattr(given, "default", None))
    return _result(c, c.fresh(ty.FLOATS, dt.FLOAT64 if is_double else None))


# Python's `float`: the dtype that it meets. If it meets none, float64 stays so.
define(
    "as_float", Family.CREATE, _as_float_rule, lambda x, result: x.astype(result.element),
    sees_type=True, expand=lambda x, types, result: astype(x, result.dtype),
)  # fmt: skip


def _astype_like_rule(c: Context) -> ty.Type:
    c.dtype(0)
    c.gives(dtype := c.dtype(1))
    return shaped(c.tensor(0).shape, dtype)


define(
    "astype_like", Family.CREATE, _astype_like_rule,
    lambda x, like: convert(x, ty.DType(like.dtype.name)),
    arity=2, expand=lambda x, like, types: astype(x, types[1].dtype),
)  # fmt: skip


@public
def astype_like(x: Any, like: Any) -> Any:
    """Cast `x` to the dtype of `like`."""
    return prim("astype_like", x, like)


@public
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """Limit `a` to a range. Either bound may be None."""
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = a if low is None else maximum(a, low)
    return a if high is None else minimum(a, high)


@public
def square(x: Any) -> Any:
    """`x * x`."""
    return multiply(x, x)
