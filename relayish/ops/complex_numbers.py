"""Complex numbers. Arithmetic on them stands for arithmetic on their parts, so later stages see
them only being made, taken apart and moved, and `passes.pairs` then leaves none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import prim
from relayish.ops import elementwise as each
from relayish.ops.record import (
    REGISTRY,
    Context,
    Family,
    broadcast,
    define,
    derived,
    public,
    shaped,
)
from relayish.ops.special import arctan2

COMPLEX_OF = {dt.FLOAT32: dt.COMPLEX64, dt.FLOAT64: dt.COMPLEX128}
PART_OF = {whole: part for part, whole in COMPLEX_OF.items()}


def is_complex(c: Context, operand: int) -> bool:
    type_ = c.known(operand)
    return isinstance(type_, ty.TensorType) and c.candidates(type_.dtype) <= ty.COMPLEXES


def _complex_rule(c: Context) -> ty.Type:
    c.gives(dtype := c.paired(c.dtype(0, 1, allowed=ty.FLOATS), COMPLEX_OF))
    return shaped(broadcast(c, c.tensor(0).shape, c.tensor(1).shape), dtype)


def _complex(re: Any, im: Any) -> Any:
    made = np.empty(np.broadcast_shapes(re.shape, im.shape), COMPLEX_OF[re.dtype.name])
    made.real, made.imag = re, im
    return made[()]


def _part_rule(c: Context) -> ty.Type:
    c.gives(dtype := c.paired(c.dtype(0, allowed=ty.COMPLEXES), PART_OF))
    return shaped(c.tensor(0).shape, dtype)


def _as_pairs_rule(c: Context) -> ty.Type:
    c.gives(dtype := c.paired(c.dtype(0, allowed=ty.COMPLEXES), PART_OF))
    return shaped((*c.tensor(0).shape, Dim.of(2)), dtype)


def _from_pairs_rule(c: Context) -> ty.Type:
    c.gives(dtype := c.paired(c.dtype(0, allowed=ty.FLOATS), COMPLEX_OF))
    if not (x := c.tensor(0)).rank:
        c.fail("rank-mismatch", "the parts of complex numbers need an axis", x.extent)
    c.same(x.shape[-1], Dim.of(2), "the parts of a complex number and this last size")
    return shaped(x.shape[:-1], dtype)


define("complex", Family.CREATE, _complex_rule, _complex, arity=2)
define("real_part", Family.VIEW, _part_rule, lambda z: z.real)
define("imaginary_part", Family.VIEW, _part_rule, lambda z: z.imag)
define("as_pairs", Family.CREATE, _as_pairs_rule, lambda z: np.stack([z.real, z.imag], -1))
define("of_pairs", Family.CREATE, _from_pairs_rule, lambda x: _complex(x[..., 0], x[..., 1]))
OF_COMPLEX = ("complex", "real_part", "imaginary_part", "as_pairs", "of_pairs")


def joined(re: Any, im: Any) -> Any:
    return prim("complex", re, im)


def parts(c: Context, operand: int, x: Any) -> tuple[Any, Any]:
    """A real number has None as its second."""
    if is_complex(c, operand):
        return prim("real_part", x), prim("imaginary_part", x)
    if (kinds := c.candidates(c.dtype(operand))) & ty.COMPLEXES:
        return real(x), imag(x)
    return (x if kinds <= ty.FLOATS else each.astype(x, float)), None


def _decided(c: Context) -> bool:
    """Whether the operand is complex, once that is known."""
    kinds = c.candidates(dtype := c.dtype(0))
    if kinds & ty.COMPLEXES and kinds - ty.COMPLEXES:
        c.candidates(dtype, wait=True)
    return is_complex(c, 0)


@derived()
def real(c: Context, val: Any) -> Any:
    """The real part."""
    return prim("real_part", val) if _decided(c) else val


@derived()
def imag(c: Context, val: Any) -> Any:
    """The imaginary part."""
    return prim("imaginary_part", val) if _decided(c) else _zeros_like(val)


@derived()
def conj(c: Context, x: Any) -> Any:
    """The complex conjugate."""
    return joined(prim("real_part", x), -prim("imaginary_part", x)) if _decided(c) else x


@public
def angle(z: Any) -> Any:
    """The phase, from -pi to pi."""
    return arctan2(imag(z), real(z))


def _zeros_like(x: Any) -> Any:
    return prim("broadcast_to", each.astype_like(0, x), x.shape)


Parts = tuple[Any, Any]


def _filled(z: Parts) -> Parts:
    return z[0], _zeros_like(z[0]) if z[1] is None else z[1]


def _sum(op: str, a: Parts, b: Parts) -> Any:
    if a[1] is None or b[1] is None:
        im = a[1] if b[1] is None else b[1] if op == "add" else -b[1]
    else:
        im = prim(op, a[1], b[1])
    return joined(prim(op, a[0], b[0]), im)


def times(a: Parts, b: Parts, op: str = "multiply") -> Parts:
    if a[1] is None:
        return prim(op, a[0], b[0]), prim(op, a[0], b[1])
    if b[1] is None:
        return prim(op, a[0], b[0]), prim(op, a[1], b[0])
    re = prim(op, a[0], b[0]) - prim(op, a[1], b[1])
    return re, prim(op, a[0], b[1]) + prim(op, a[1], b[0])


def _unit(z: Parts) -> Any:
    """A size in which the squares of the parts neither overflow nor vanish."""
    size = prim("stop_gradient", each.maximum(abs(z[0]), abs(z[1])))
    return each.where((size > 0) & each.isfinite(size), size, 1)


def _size(z: Parts) -> Any:
    """At 0 its slope is taken as 0."""
    unit = _unit(z)
    square = each.square(z[0] / unit) + each.square(z[1] / unit)
    return unit * each.where(square == 0, 0, each.sqrt(square))


def _over(a: Parts, b: Parts) -> Parts:
    if b[1] is None:
        return a[0] / b[0], a[1] / b[0]
    unit = _unit(b)
    re, im = b[0] / unit, b[1] / unit
    return _over(times(a, (re, -im)), (re * b[0] + im * b[1], None))


def _exp(z: Parts) -> Parts:
    size = each.exp(z[0])
    return size * each.cos(z[1]), size * each.sin(z[1])


def _log(z: Parts) -> Parts:
    z = _filled(z)
    return each.log(_size(z)), arctan2(z[1], z[0])


def _sqrt(z: Parts) -> Parts:
    size, half = each.sqrt(_size(z)), arctan2(z[1], z[0]) / 2
    return size * each.cos(half), size * each.sin(half)


def _power(a: Parts, b: Parts, exponent: Any) -> Any:
    number = getattr(exponent.atom, "value", None)
    if type(number) in (int, float) and number in (1, 2, 3, 4):
        result = a
        for _ in range(int(number) - 1):
            result = times(result, a)
        return joined(*result)
    a, (b_re, b_im) = _filled(a), _filled(b)
    is_zero = (a[0] == 0) & (a[1] == 0)
    re, im = _exp(times(_log((each.where(is_zero, 1, a[0]), a[1])), b))
    return joined(
        each.where(is_zero & ((b_re != 0) | (b_im != 0)), 0, re), each.where(is_zero, 0, im)
    )


def _equal(a: Parts, b: Parts) -> Any:
    return (a[0] == b[0]) & ((0 if a[1] is None else a[1]) == (0 if b[1] is None else b[1]))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: _sum("add", a, b),
    "subtract": lambda a, b: _sum("subtract", a, b),
    "divide": lambda a, b: joined(*_over(a, b)),
    **{
        name: lambda a, b, name=name: joined(*times(a, b, name))
        for name in ("multiply", "matmul", "dot", "dense")
    },
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "abs": _size,
    "exp": lambda z: joined(*_exp(z)),
    "log": lambda z: joined(*_log(z)),
    "sqrt": lambda z: joined(*_sqrt(z)),
    "isnan": lambda z: each.isnan(z[0]) | each.isnan(z[1]),
    "isinf": lambda z: each.isinf(z[0]) | each.isinf(z[1]),
    "isfinite": lambda z: each.isfinite(z[0]) & each.isfinite(z[1]),
}
_LINEAR = ("negative", "sum", "mean", "cumsum")
_MOVES = {"stop_gradient", "pad_with", "take", "scatter", "take_along_axis", "put_along_axis"}
_REFUSED = {"as_float", "truth", "sort", "searchsorted", "nonzero", "cumprod"} | {
    name
    for name, op in REGISTRY.items()
    if op.family in (Family.ELEMENTWISE, Family.REDUCTION, Family.GATHER) and name not in _MOVES
}
CONCERNED = {*_ARITHMETIC, *_REFUSED, "astype_like", "scatter"}


def on_parts(c: Context, name: str) -> None:
    """If one of the `CONCERNED` operators meets a complex number, this says what it stands for."""
    makes = PART_OF.get(c.attrs["dtype"].name) if name == "astype" else None
    if not makes and not any(is_complex(c, i) for i in range(c.count)):
        return

    def split(*args: Any, start: int = 0) -> list[Parts]:
        return [parts(c, i, x) for i, x in enumerate(args) if i >= start]

    def cast(x: Any, convert: Callable[[Any], Any]) -> Any:
        if is_complex(c, 0):
            return joined(*map(convert, parts(c, 0, x)))
        return joined(re := convert(x), each.astype_like(0, re))

    def chosen(*args: Any) -> Any:
        sides = zip(*map(_filled, split(*args, start=1)), strict=True)
        return joined(*(each.where(args[0], *side) for side in sides))

    if makes:
        c.means(lambda x: cast(x, lambda part: each.astype(part, makes)))
    elif name == "astype_like" and is_complex(c, 1):
        c.means(lambda x, like: cast(x, lambda part: each.astype_like(part, real(like))))
    elif name == "scatter":
        if is_complex(c, 0) and not is_complex(c, 2):
            c.means(lambda x, at, y: prim(name, x, at, each.astype_like(y, x), **c.attrs))
    elif name == "where":
        c.means(chosen)
    elif name == "power":
        c.means(lambda a, b: _power(parts(c, 0, a), parts(c, 1, b), b))
    elif name in _LINEAR:
        c.means(lambda z: joined(*(prim(name, part, **c.attrs) for part in parts(c, 0, z))))
    elif name in _ARITHMETIC:
        c.means(lambda *args: _ARITHMETIC[name](*split(*args)))
    else:
        hint = "take ops.real, ops.imag or ops.abs of it first"
        what = "a cast to a real dtype" if name.startswith("as") else f"`{name}`"
        given = next(c.dtype(i) for i in range(c.count) if is_complex(c, i))
        c.fail("dtype-mismatch", f"{what} does not take complex numbers", given, hint=hint)
