"""Counter-based random numbers: each is a hash of a key and of its own position.

The hash is Threefry-2x32 with 20 rounds (Salmon and others, 2011). A key is one int64.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from relayish.diagnostics import error
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.graph import here, prim
from relayish.ops import elementwise as each
from relayish.ops import reduction
from relayish.ops.create import arange
from relayish.ops.record import (
    Context,
    Family,
    as_tuple,
    broadcast,
    define,
    dtype_attr,
    integer,
    is_flag,
    macro,
    public,
    shaped,
)
from relayish.ops.sequences import fields_of
from relayish.ops.view import given_shape, moveaxis, reshape

FRESH = "fresh_key"
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_LOW_HALF = 2**32 - 1


def _threefry(key: Any, count: Any) -> Any:
    """On arrays, nodes and native vectors alike."""
    k0, k1, x0, x1 = (v.astype(dt.INT32) for v in (key >> 32, key, count >> 32, count))
    keys = k0, k1, k0 ^ k1 ^ _PARITY
    x0, x1 = x0 + k0, x1 + k1
    for group in range(1, 6):
        for turn in _ROTATIONS[1 - group % 2]:
            x0 = x0 + x1
            x1 = (x1 << turn | x1 >> 32 - turn & 2**turn - 1) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + keys[(group + 1) % 3] + group
    return x0.astype(dt.INT64) << 32 | x1.astype(dt.INT64) & _LOW_HALF


def _evaluate(key: Any, count: Any) -> Any:
    # With an axis, NumPy 1 keeps int32 beside a Python int too.
    return _threefry(key[..., None], count[..., None])[..., 0]


def _rule(c: Context) -> ty.Type:
    c.gives(c.dtype(0, 1, allowed=frozenset({dt.INT64})))
    return shaped(broadcast(c, c.tensor(0).shape, c.tensor(1).shape), ty.int64)


define(
    "threefry", Family.ELEMENTWISE, _rule, _evaluate, arity=2, allowed=frozenset({dt.INT64}),
    lanes=_threefry, expand=lambda key, count, types: _threefry(key, count), native=True,
)  # fmt: skip


_replay: ContextVar[Counter[int] | None] = ContextVar("replay", default=None)


def replayed(stream: int, count: int) -> int:
    """The key that a stream gives for the `count`th time, inside `replaying`."""
    return stream << 32 | count


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """Inside, the interpreter's fresh keys can be foretold."""
    token = _replay.set(Counter())
    try:
        yield
    finally:
        _replay.reset(token)


def _fresh(stream: Any) -> Any:
    if (counts := _replay.get()) is None:
        return np.frombuffer(os.urandom(8), np.int64)[0]
    counts[int(stream)] += 1
    return np.int64(replayed(int(stream), counts[int(stream)]))


def _fresh_rule(c: Context) -> ty.Type:
    integer(c, 0, "a stream")
    return ty.INT


# Another key each time, for an imported model, which is given none.
define(FRESH, Family.STRUCTURE, _fresh_rule, _fresh, fails=True, effect=True)


def _bits(c: Context, key: Any, shape: Any) -> Any:
    """64 for each element."""
    if c.candidates(c.dtype(0)).isdisjoint(ty.INTS) or c.tensor(0).rank:
        hint = "make one with ry.random.key(seed), and take one of those that `split` gives"
        c.fail("type-mismatch", "the first argument must be one key", c.type(0), hint=hint)
    given_shape(c, 1)
    sizes = fields_of(shape, given) if isinstance(given := c.type(1), ty.TupleType) else [shape]
    counts = reshape(arange(math.prod(sizes)), sizes)
    return prim("threefry", each.astype(key, ty.int64), each.astype(counts, ty.int64))


def _fraction(bits: Any, digits: int, dtype: ty.DType) -> Any:
    """From the low bits, in [0, 1)."""
    kept = bits & 2**digits - 1
    return each.astype(each.astype(kept, ty.int32) if digits < 32 else kept, dtype) * 2.0**-digits


macro("random_bits", 2)(_bits)


@macro("random_uniform", 2, double=is_flag)
def _uniform(c: Context, key: Any, shape: Any, double: bool) -> Any:
    bits = _bits(c, key, shape)
    if double:
        return _fraction(bits >> 12, 52, ty.float64)
    return _fraction((bits >> 32 ^ bits) >> 9, 23, ty.float32)


@macro("random_normal", 2, double=is_flag)
def _normal(c: Context, key: Any, shape: Any, double: bool) -> Any:
    """Box and Muller's method, on the two halves of the bits."""
    bits, dtype = _bits(c, key, shape), ty.float64 if double else ty.float32
    digits = 32 if double else 31
    near, turn = _fraction(bits >> 32, digits, dtype), _fraction(bits, 32 if double else 24, dtype)
    radius = each.sqrt(-2 * each.log(near + 2.0 ** -(digits + 1)))
    return radius * each.cos(2 * math.pi * turn)


def _floats(op: str, key: Any, shape: Any, dtype: Any) -> Any:
    is_like = isinstance(dtype, each.DTypeOf)
    if not is_like and getattr(dtype_attr(dtype), "name", dt.FLOAT32) not in ty.FLOATS:
        raise error("bad-attribute", f"the dtype must be a float, not {dtype}", here())
    drawn = prim(op, key, as_tuple(shape), double=ty.as_dtype(dtype) == ty.float64)
    return each.astype(drawn, float if dtype is None else dtype)


@macro("random_key")
def _key(c: Context, seed: Any) -> Any:
    integer(c, 0, "a seed")
    return each.astype(seed, ty.int64)


@public
def key(seed: Any) -> Any:
    """The key for an integer seed. A key always gives the same numbers, so use each once."""
    return prim("random_key", seed)


@public
def split(key: Any, num: Any = 2) -> Any:
    """`num` new keys: `key, sub = split(key)`."""
    return prim("random_bits", key, as_tuple(num))


@public
def uniform(
    key: Any, shape: Any = (), dtype: Any = float, minval: Any = 0.0, maxval: Any = 1.0
) -> Any:
    """Floats from `minval` up to `maxval`."""
    unit = _floats("random_uniform", key, shape, dtype)
    if isinstance(minval, int | float) and isinstance(maxval, int | float):
        return unit if (minval, maxval) == (0, 1) else unit * (maxval - minval) + minval
    return each.add(each.multiply(unit, each.subtract(maxval, minval)), minval)


@public
def normal(key: Any, shape: Any = (), dtype: Any = float) -> Any:
    """Floats with mean 0 and variance 1."""
    return _floats("random_normal", key, shape, dtype)


@public
def gumbel(key: Any, shape: Any = (), dtype: Any = float) -> Any:
    """Floats of the standard Gumbel distribution."""
    above_zero = each.maximum(uniform(key, shape, dtype), float(np.finfo(np.float32).tiny))
    return -each.log(-each.log(above_zero))


@public
def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Any:
    """Bools that are true with probability `p`. By default they have its shape."""
    shape = prim("shape", p) if shape is None else shape
    return each.less(each.astype_like(uniform(key, shape), each.multiply(p, 1.0)), p)


@public
def categorical(key: Any, logits: Any, axis: int = -1, shape: Any = None) -> Any:
    """Positions along `axis`, each with the probability that `softmax(logits)` gives it."""
    scores = logits if axis == -1 else moveaxis(logits, axis, -1)
    sizes = prim("shape", scores)
    if shape is not None:
        sizes = prim(
            "join_tuples", (shape,) if isinstance(shape, int) else as_tuple(shape), sizes[-1:]
        )
    return reduction.argmax(each.add(scores, gumbel(key, sizes, each.DTypeOf(scores))), -1)


@public
def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = int) -> Any:
    """Integers from `minval` up to `maxval`, which is left out."""
    low, high = (prim("whole_numbers", bound) for bound in (minval, maxval))
    bits = each.bitwise_and(prim("random_bits", key, as_tuple(shape)), 2**63 - 1)
    span = each.maximum(each.subtract(high, low), 1)
    return each.astype(each.add(each.remainder(bits, span), low), dtype)
