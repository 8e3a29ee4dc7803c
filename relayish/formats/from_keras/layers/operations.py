"""Bare operations between layers: `keras.ops` in Keras 3, and TensorFlow's functions in Keras 2.

A rule has both libraries' names, in lower case with no underscores, and both's keywords.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_keras.description import flatten
from relayish.formats.from_keras.layers import activations
from relayish.formats.from_keras.narrow import is_narrow
from relayish.formats.from_keras.rules import DTYPES, Call, Masked, narrow_of, rule
from relayish.formats.importing import Traced
from relayish.formats.importing.narrow import narrowed
from relayish.ir import dtypes as dt

_WIDTHS = (dt.BOOL, dt.INT32, dt.INT64, dt.FLOAT32, dt.FLOAT64)
_UNARY: dict[str, Callable[..., Any]] = {
    "abs absolute": ops.abs, "negative": ops.negative, "exp": ops.exp, "expm1": ops.expm1,
    "log": ops.log, "log1p": ops.log1p, "sqrt": ops.sqrt, "square": ops.square, "sin": ops.sin,
    "cos": ops.cos, "erf": ops.erf, "sign": ops.sign, "floor": ops.floor, "ceil": ops.ceil,
    "rsqrt": lambda x: 1 / ops.sqrt(x), "reciprocal": lambda x: 1 / x, "isnan": ops.isnan,
    "logicalnot": ops.logical_not, "identity stopgradient copy": lambda x: x,
}  # fmt: skip
_BINARY: dict[str, Callable[..., Any]] = {
    "add": ops.add, "subtract": ops.subtract, "multiply": ops.multiply, "pow power": ops.power,
    "maximum": ops.maximum, "minimum": ops.minimum, "floordiv floordivide": ops.floor_divide,
    "mod floormod": ops.remainder, "equal eq": ops.equal, "notequal ne": ops.not_equal,
    "less": ops.less, "lessequal": ops.less_equal, "greater": ops.greater,
    "greaterequal": ops.greater_equal, "logicaland": ops.logical_and, "logicalor": ops.logical_or,
    "logicalxor": ops.logical_xor, "squareddifference": lambda x, y: ops.square(x - y),
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": ops.sum, "mean": ops.mean, "max": ops.max, "min": ops.min, "prod": ops.prod,
    "any": ops.any, "all": ops.all, "std": ops.std, "var": ops.var,
}  # fmt: skip
_ACTIVATIONS = (
    "tanh", "sigmoid", "relu", "relu6", "selu", "silu", "swish", "softplus", "softsign",
    "log_sigmoid",
)  # fmt: skip


def operation(names: str) -> Any:
    return rule(*(f"op:{name}" for name in names.split()))


def _promoted(call: Call, *operands: Any, least: str = dt.BOOL) -> list[Any]:
    """At the widest dtype among them. Numbers and lists only decide between whole and not."""
    dtypes = [least, *(x.element for x in operands if isinstance(x, Traced))]
    dtypes += [dt.FLOAT32] * any(isinstance(leaf, float) for leaf in flatten(operands))
    dtype = max(dtypes, key=_WIDTHS.index)

    def converted(x: Any) -> Any:
        if isinstance(x, Traced):
            return x if x.element == dtype else ops.astype(x, dtype)
        return call.b.constant(np.asarray(x, dtype))

    return list(map(converted, operands))


def _axis(axis: Any) -> Any:
    return tuple(axis) if isinstance(axis, list) else axis


def _sizes(call: Call, shape: Any) -> list[Any]:
    sizes = call.b.items(shape) if isinstance(shape, Traced) else flatten(shape)
    return [ops.astype(n, dt.INT64) if isinstance(n, Traced) else n for n in sizes]


def _unary(function: Any, call: Call, x: Any) -> Any:
    return function(ops.stack(x) if isinstance(x, list) else x)


def _binary(function: Any, call: Call, x: Any, y: Any) -> Any:
    return function(*_promoted(call, x, y))


def _reduction(function: Any, call: Call, x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    if function in (ops.any, ops.all):
        x = call.mask(None, x)
    y = function(x, _axis(axis), bool(keepdims))
    return ops.astype(y, dt.INT32) if getattr(x, "element", None) == dt.INT32 else y


def _activation(name: str, call: Call, x: Any) -> Any:
    return activations.activate(call, x, activation=name)


for _names, _function in _UNARY.items():
    operation(_names)(functools.partial(_unary, _function))
for _names, _function in _BINARY.items():
    operation(_names)(functools.partial(_binary, _function))
for _name, _function in _REDUCTIONS.items():
    operation(f"{_name} reduce{_name}")(functools.partial(_reduction, _function))
for _name in _ACTIVATIONS:
    operation(_name.replace("_", ""))(functools.partial(_activation, _name))


@operation("truediv truedivide divide")
def _divide(call: Call, x: Any, y: Any) -> Any:
    return ops.divide(*_promoted(call, x, y, least=dt.FLOAT32))


@operation("softmax logsoftmax")
def _softmax(call: Call, x: Any, axis: Any = None) -> Any:
    function = ops.log_softmax if "log" in call.layer.kind else ops.softmax
    unset = -1 if call.version == 2 else tuple(range(x.rank))
    return function(x, unset if axis is None else _axis(axis))


@operation("matmul")
def _matmul(
    call: Call, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False
) -> Any:
    a, b = _promoted(call, a, b)
    a = ops.swapaxes(a, -1, -2) if transpose_a else a
    return a @ (ops.swapaxes(b, -1, -2) if transpose_b else b)


@operation("clip clipbyvalue")
def _clip(
    call: Call, t: Any, clip_value_min: Any = None, clip_value_max: Any = None, x_min: Any = None,
    x_max: Any = None,
) -> Any:  # fmt: skip
    bounds = (x_min, x_max) if call.version == 3 else (clip_value_min, clip_value_max)
    t, low, high = _promoted(call, t, *bounds)
    return ops.maximum(ops.minimum(t, high), low)


@operation("where")
def _where(call: Call, condition: Any, x: Any, y: Any, by_rows: bool = False) -> Any:
    if x is None or y is None:
        raise call.b.error("unsupported-operator", "relayish lacks `where` of a condition alone")
    condition, (x, y) = call.mask(None, condition), _promoted(call, x, y)
    if by_rows and condition.rank == 1:
        condition = ops.expand_dims(condition, tuple(range(1, call.b.value(x).rank)))
    return ops.where(condition, x, y)


@rule("op:cast", "op:converttotensor", masks="own")
def _cast(call: Call, x: Any, dtype: Any = None) -> Any:
    """A cast that changes nothing gives the very tensor, which still has its mask."""
    x = call.b.value(x)
    if dtype in (None, narrow_of(x) or x.element):
        return x
    y = call.b.value(ops.astype(x, DTYPES[dtype]))
    return Masked(call.b.value(narrowed(y, dtype)), None, dtype) if is_narrow(dtype) else y


@operation("zeroslike oneslike")
def _like(call: Call, x: Any, dtype: Any = None) -> Any:
    filled = (ops.zeros_like if "zeros" in call.layer.kind else ops.ones_like)(x)
    return _cast(call, filled, dtype or narrow_of(x))


@operation("argmax argmin")
def _argmax(call: Call, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    function = ops.argmax if "max" in call.layer.kind else ops.argmin
    if call.version == 2:
        return function(x, axis or 0)
    return ops.astype(function(x, axis, keepdims), dt.INT32)


@operation("getitem")
def _getitem(call: Call, x: Any, slice_spec: Any) -> Any:
    return x[tuple(slice_spec) if isinstance(slice_spec, list) else slice_spec]


@operation("concat concatenate stack")
def _join(call: Call, values: Any, axis: int = 0) -> Any:
    function = ops.stack if "stack" in call.layer.kind else ops.concatenate
    if function is ops.stack and not isinstance(values, list | tuple):
        return ops.moveaxis(values, 0, axis)  # A tensor stands for its rows.
    return function(_promoted(call, *(values if isinstance(values, list) else [values])), axis)


@operation("split")
def _split(
    call: Call, x: Any, num_or_size_splits: Any = None, indices_or_sections: Any = None,
    axis: int = 0,
) -> Any:  # fmt: skip
    cuts = num_or_size_splits or indices_or_sections
    if isinstance(num_or_size_splits, list):
        rest = call.b.sizes(x)[axis] - sum(cuts) - 1
        cuts = np.cumsum([rest if size == -1 else size for size in cuts[:-1]]).tolist()
    return call.b.values(ops.split(x, cuts, axis))


@operation("expanddims")
def _expand_dims(call: Call, x: Any, axis: Any) -> Any:
    return ops.expand_dims(x, _axis(axis))


@operation("squeeze")
def _squeeze(call: Call, x: Any, axis: Any = None) -> Any:
    return ops.squeeze(x, _axis(axis))


@operation("flip reverse")
def _flip(call: Call, x: Any, axis: Any = None) -> Any:
    return ops.flip(x, _axis(axis))


@operation("transpose")
def _transpose(call: Call, x: Any, perm: Any = None, axes: Any = None) -> Any:
    return ops.transpose(x, perm or axes)


@operation("swapaxes")
def _swapaxes(call: Call, x: Any, axis1: int, axis2: int) -> Any:
    return ops.swapaxes(x, axis1, axis2)


@operation("reshape")
def _reshape(call: Call, x: Any, shape: Any = None, newshape: Any = None) -> Any:
    return ops.reshape(x, _sizes(call, newshape if shape is None else shape))


@operation("broadcastto")
def _broadcast_to(call: Call, x: Any, shape: Any) -> Any:
    own = call.b.sizes(x)[::-1] + [None] * len(wanted := _sizes(call, shape))
    return ops.broadcast_to(
        x, [own[i] if n is None else n for i, n in enumerate(wanted[::-1])][::-1]
    )


@operation("shape")
def _shape(call: Call, x: Any, out_type: Any = None) -> Any:
    return call.b.shape(x)
