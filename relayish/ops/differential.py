"""The operators that speak of gradients. `passes.gradient` gives them their meaning."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.ir import control
from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops.elementwise import equal, maximum, minimum, sqrt, where
from relayish.ops.record import (
    REGISTRY,
    Context,
    Family,
    broadcast,
    define,
    is_flag,
    is_int,
    is_ints,
    is_text,
    macro,
    public,
    shaped,
)

GRADIENT, CUSTOM, CUSTOM_CALL = "value_and_grad", "custom_vjp", "custom_call"

define(
    "stop_gradient", Family.STRUCTURE, lambda c: c.type(0), lambda x: x, expand=lambda x, types: x
)


@public
def stop_gradient(x: Any) -> Any:
    """`x`, through which no gradient passes. It may be a tensor or any structure."""
    return prim("stop_gradient", x)


def _chain_rule(c: Context) -> ty.Type:
    c.gives(dtype := c.dtype(0, 1, allowed=ty.FLOATS))
    return shaped(broadcast(c, c.tensor(0).shape, c.tensor(1).shape), dtype)


def _define_chain(name: str, combine: Callable[[Any, Any], Any]) -> None:
    define(
        name, Family.ELEMENTWISE, _chain_rule, lambda g, x: np.where(g == 0, g, combine(g, x))[()],
        arity=2, allowed=ty.FLOATS, lanes=lambda g, x: (g == 0).select(g, combine(g, x)),
        expand=lambda g, x, types: where(g == 0, g, combine(g, x)), native=True,
    )  # fmt: skip


# A cotangent times or over a local slope. Zero stays zero, even against a NaN or an infinity.
_define_chain("chain_multiply", operator.mul)
_define_chain("chain_divide", operator.truediv)


def _define_limit(name: str, plain: Callable[[Any, Any], Any]) -> None:
    same = REGISTRY[plain.__name__]
    define(
        name, Family.ELEMENTWISE, same.rule, lambda x, limit, strict: same.evaluate(x, limit),
        arity=2, attrs={"strict": is_flag}, expand=lambda x, limit, types, strict: plain(x, limit),
    )  # fmt: skip


LIMITS = {"at_least": maximum, "at_most": minimum}
"""Each is the same as its operator, except that a tie does not share the gradient."""
for _name, _plain in LIMITS.items():
    _define_limit(_name, _plain)

MARKS = frozenset({"stop_gradient", *LIMITS})
"""The operators whose expansions have other gradients."""


def clamp(x: Any, low: Any, high: Any, *, strict: bool) -> Any:
    """`clip`. At a limit `x` has all of the gradient, or if `strict`, none."""
    x = x if low is None else prim("at_least", x, low, strict=strict)
    return x if high is None else prim("at_most", x, high, strict=strict)


def root(x: Any, degree: float = 2) -> Any:
    """The last step of a norm, whose slope at 0 is taken as 0, as that of `abs` is."""
    return where(equal(x, 0), 0, sqrt(x) if degree == 2 else x ** (1 / degree))


def _check_loss(c: Context, result: ty.Type) -> None:
    loss = c.type(result)
    is_pair = isinstance(loss, ty.TupleType) and len(loss.fields) == 2 and not loss.names
    if c.attrs["has_aux"]:
        if not is_pair:
            message = "with `has_aux`, the function must return a pair: (loss, anything else)"
            c.fail("no-gradient", message, loss)
        loss = c.type(ty.children(loss)[0])
    if not isinstance(loss, ty.TensorType):
        hint = "for a pair of a loss and something else, pass has_aux=True" if is_pair else None
        message = "a gradient needs a scalar result, but this function's is not a tensor"
        c.fail("no-gradient", message, loss, hint=hint)
    if not c.candidates(dtype := c.dtype(loss)) & ty.FLOATS:
        message = "a gradient needs a float result, and integers and bools have none"
        if c.candidates(dtype) <= ty.COMPLEXES:
            message = "a gradient needs a real result"
        c.fail("no-gradient", message, dtype)
    if (x := c.tensor(loss, ty.FLOATS)).rank:
        sizes = ", ".join(map(str, x.shape))
        message = f"a gradient needs a scalar result, but this function's has shape [{sizes}]"
        c.fail("no-gradient", message, x.extent, hint="reduce it, with ops.sum or ops.mean")


def _gradient_rule(c: Context) -> ty.Type:
    function = c.type(0)
    if not isinstance(function, ty.FuncType) or c.count < 2:
        c.fail("type-mismatch", "a gradient takes a function, and what to apply it to", function)
    _check_loss(c, function.result)
    for operand in range(1, c.count):
        given = c.type(operand)
        if isinstance(given, ty.FuncType):
            c.fail("no-gradient", "there is no gradient with respect to a function")
        if isinstance(given, ty.TensorType) and c.candidates(given.dtype) - ty.COMPLEXES:
            if not c.candidates(dtype := c.dtype(operand)) & ty.FLOATS:
                message = "there is no gradient with respect to an integer or a bool"
                c.fail("no-gradient", message, dtype, hint="check `argnums`, or pass floats")
            c.dtype(operand, allowed=ty.FLOATS)
    return ty.TupleType((function.result, *map(c.type, range(1, c.count))))


# `value_and_grad(f, x, y)` is `(f(x, y), dx, dy)`. It is gone once a program is in core.
define(GRADIENT, Family.STRUCTURE, _gradient_rule, None, arity=None, attrs={"has_aux": is_flag})

# `custom_vjp(value, forward, backward, args)` is `value(args)`. Inference types the three closures.
define(
    CUSTOM, Family.STRUCTURE, lambda c: ty.TypeVar(), None,
    arity=4, attrs={"recomputes": is_flag}, fails=True, effect=True,
)  # fmt: skip
# It stands for one of those three while gradients are taken: see `passes.gradient.custom`.
define(
    CUSTOM_CALL, Family.STRUCTURE, lambda c: c.fail("no-gradient", "this is the compiler's own"),
    None, arity=None, attrs={"rule": is_int, "part": is_text}, fails=True, effect=True,
)  # fmt: skip


@macro("cotangents_of", 2, places=is_ints, count=is_int)
def _cotangents_of(c: Context, args: Any, shares: Any, places: Any, count: int) -> Any:
    """What a user's backward function gave, as a value like `args`: a place of -1 has no share."""
    given, likes = c.type(1), ty.children(c.type(0))
    if not isinstance(given, ty.TupleType) or len(given.fields) != count:
        message = f"the backward function must return a tuple of {count}: one for each argument"
        c.fail("no-gradient", message, given, hint="for one argument, write `return (g,)`")
    if len(places) != len(likes) or max(places, default=-1) >= count:
        c.fail("arity", "these places do not match the arguments")
    return tuple(
        _like(c, args[i], like, shares[at], given.fields[at] if at >= 0 else ty.NONE)
        for i, (like, at) in enumerate(zip(likes, places, strict=True))
    )


def _like(c: Context, x: Any, type_: ty.Type, share: Any, given: ty.Type) -> Any:
    own, other = c.type(type_), c.type(given)
    is_tensor = isinstance(own, ty.TensorType)
    if other == ty.NONE or (is_tensor and c.candidates(c.dtype(own)) <= ty.INTS | ty.BOOLS):
        return prim("all_zeros", x)
    if is_tensor:
        c.dtype(own, other)
        return prim("shaped_as", share, x, what="a cotangent and its argument")
    if not isinstance(own, ty.TupleType) or not own.fields:
        return control.cond(True, lambda: share, lambda: x)  # so that the two have one type
    keys, theirs = (getattr(t, "names", None) or range(len(ty.children(t))) for t in (own, other))
    if type(other) is not ty.TupleType or set(keys) != set(theirs):
        c.fail("no-gradient", "a cotangent is not built like its argument", other, own)
    made = {
        key: _like(c, x[key], field, share[key], other.fields[theirs.index(key)])
        for key, field in zip(keys, own.fields, strict=True)
    }
    return made if own.names else tuple(made.values())
