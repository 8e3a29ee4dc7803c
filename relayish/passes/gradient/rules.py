"""The gradient of each primitive operator on tensors. Derived operators are expanded first.

A rule gives one operand's share of the result's cotangent. Shares that are mostly zero, or that are
best summed all at once, are described and not computed: see `Outer` and `Rows`.

A cotangent meets a forward value only through `unread`, so that zero stays zero. For the same
reason a rule never turns a NaN that was read into a zero.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from relayish import ops
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.graph import prim, wrap
from relayish.ops.create import typed
from relayish.ops.indexing import keyed
from relayish.ops.padding import pad_axis
from relayish.ops.record import normal_axes
from relayish.ops.sequences import first_position
from relayish.ops.view import along, permutation
from relayish.passes.gradient import unread
from relayish.passes.gradient.unread import over, times

_MOST_SHIFTS = 7
FLAT = frozenset({"stop_gradient", "floor", "ceil", "rint", "sign", "max_or_lowest"})
"""No gradient passes through these. The last is softmax's shift, which cancels from its result."""


@dataclass
class Outer:
    """`left.T @ right`: a sum of outer products, one for each row.

    The side that is the `cotangent`, 0 or 1, says which rows of the other were read. It is None
    if the other is finite.
    """

    left: Any
    right: Any
    cotangent: int | None

    @property
    def transposed(self) -> Outer:
        return Outer(self.right, self.left, None if self.cotangent is None else 1 - self.cotangent)

    def product(self) -> Any:
        sides = [self.left, self.right]
        if (i := self.cotangent) is not None:
            sides[1 - i] = unread.spared(sides[1 - i], unread.reach(sides[i], 1))
        return sides[0].T @ sides[1]


@dataclass
class Rows:
    """`values` added into zeros, where `take` would read them."""

    positions: Any
    values: Any
    axis: int


@dataclass
class Pull:
    """One use of an operator. The operands are the leaves of its arguments."""

    g: Any
    """The result's cotangent; for a tuple, a list of them."""
    operands: Sequence[ir.Atom]
    target: ir.Var
    attrs: ir.Attrs
    shape: Callable[[ir.Atom], list[Any]]
    """Sizes that the forward code measures, so that it need not keep the tensor."""
    is_shared: Callable[[ir.Atom], bool]
    """Whether many steps add to this value's cotangent."""
    is_invariant: Callable[[ir.Atom], bool]
    """Whether many steps read this value, or what it is a view of."""

    @property
    def x(self) -> list[Any]:
        return [wrap(operand) for operand in self.operands]

    @property
    def y(self) -> Any:
        return wrap(self.target)

    def type(self, operand: int) -> ty.TensorType:
        return ir.tensor_of(self.operands[operand])

    def sizes(self, operand: int) -> list[Any]:
        return self.shape(self.operands[operand])

    @property
    def axis(self) -> int:
        axis: int = self.attrs["axis"]
        return axis % self.type(0).rank

    def zeros(self, sizes: Sequence[Any]) -> Any:
        return ops.broadcast_to(typed(0, self.type(0).dtype), tuple(sizes))  # type: ignore[arg-type]


Rule = Callable[[Pull, int], Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _unbroadcast(g: Any, stretched: Sequence[Any], given: Sequence[Any]) -> Any:
    """Sum over what broadcasting added. Only a size known to be 1 stretches, so types decide."""
    extra = len(stretched) - len(given)
    ones = [i for i, size in enumerate(given, extra) if size == 1 and stretched[i] != 1]
    if not ones and not extra:
        return g
    total = ops.sum(g, (*range(extra), *ones))
    return ops.expand_dims(total, tuple(i - extra for i in ones)) if ones else total


def _extremum(g: Any, loses: Any, ties: Any) -> Any:
    return ops.where(ties, g * 0.5, ops.where(loses, 0, g))


def _power_base(g: Any, a: Any, b: Any) -> Any:
    if isinstance(b.atom, ir.Const) and b.atom.value != 0:
        return times(g * b, a ** wrap(ir.Const(b.atom.value - 1)))
    return times(g, b * a ** ops.where(b == 0, 0, b - 1))


def _chain_divisor(g: Any, y: Any, a: Any, b: Any) -> Any:
    return -times(over(g, _divisor(a, b)), y)


def _divisor(a: Any, b: Any) -> Any:
    """`b`, or infinity where `a` is zero and a quotient by `b` would not be finite."""
    return ops.where((a == 0) & ((b == 0) | ops.isnan(b)), math.inf, b)


# For each operand, its share as a function of the cotangent, the result and the operands. Where the
# result will do, a rule reads that: the next operator mostly needs it kept anyway.
_ELEMENTWISE: dict[str, Sequence[Callable[..., Any] | None]] = {
    "add": [lambda g, y, a, b: g] * 2,
    "subtract": [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    "multiply": [lambda g, y, a, b: times(g, b), lambda g, y, a, b: times(g, a)],
    "multiply_add": [
        lambda g, y, a, b, c: times(g, b),
        lambda g, y, a, b, c: times(g, a),
        lambda g, y, a, b, c: g,
    ],
    "divide": [lambda g, y, a, b: over(g, b), lambda g, y, a, b: -times(over(g, b), y)],
    "chain_multiply": [
        lambda g, y, a, b: times(g, unread.spared(b, a)),
        lambda g, y, a, b: times(g, a),
    ],
    "chain_divide": [lambda g, y, a, b: over(g, _divisor(a, b)), _chain_divisor],
    "remainder": [lambda g, y, a, b: g, lambda g, y, a, b: -times(g, a // b)],
    "power": [
        lambda g, y, a, b: _power_base(g, a, b),
        lambda g, y, a, b: times(g, y * ops.log(ops.where(a == 0, 1, a))),
    ],
    "minimum": [
        lambda g, y, a, b: _extremum(g, a > b, a == b),
        lambda g, y, a, b: _extremum(g, a < b, a == b),
    ],
    "maximum": [
        lambda g, y, a, b: _extremum(g, a < b, a == b),
        lambda g, y, a, b: _extremum(g, a > b, a == b),
    ],
    "where": [
        None,
        lambda g, y, test, a, b: ops.where(test, g, 0),
        lambda g, y, test, a, b: ops.where(test, 0, g),
    ],
    "astype": [lambda g, y, x: ops.astype(g, x.atom.type.dtype)],
    "negative": [lambda g, y, x: -g],
    **dict.fromkeys(("round_to_float16", "round_to_bfloat16"), [lambda g, y, x: g]),
    "abs": [lambda g, y, x: times(g, ops.sign(x))],
    "relu": [lambda g, y, x: ops.where(y <= 0, 0, g)],
    "sigmoid": [lambda g, y, x: times(g, y * (1 - y))],
    "tanh": [lambda g, y, x: times(g, 1 - y * y)],
    "erf": [lambda g, y, x: times(g, 2 / math.sqrt(math.pi) * ops.exp(-x * x))],
    "exp": [lambda g, y, x: times(g, y)],
    "expm1": [lambda g, y, x: times(g, ops.exp(x))],
    "log": [lambda g, y, x: over(g, x)],
    "log1p": [lambda g, y, x: over(g, 1 + x)],
    "sqrt": [lambda g, y, x: over(g, 2 * y)],
    "sin": [lambda g, y, x: times(g, ops.cos(x))],
    "cos": [lambda g, y, x: -times(g, ops.sin(x))],
}


def _elementwise(shares: Sequence[Any], p: Pull, i: int) -> Any:
    return _unbroadcast(shares[i](p.g, p.y, *p.x), ir.tensor_of(p.target).shape, p.type(i).shape)


RULES |= {name: functools.partial(_elementwise, shares) for name, shares in _ELEMENTWISE.items()}


def _limit(is_floor: bool, p: Pull, i: int) -> Any:
    high, low = p.x[::-1] if is_floor else p.x
    is_held = low <= high if p.attrs["strict"] else low < high
    share = ops.where(is_held, p.g, 0) if i else ops.where(is_held, 0, p.g)
    return _unbroadcast(share, ir.tensor_of(p.target).shape, p.type(i).shape)


RULES["at_least"], RULES["at_most"] = (
    functools.partial(_limit, is_floor) for is_floor in (True, False)
)


def _product(sizes: Sequence[Any]) -> Any:
    return functools.reduce(operator.mul, sizes) if sizes else 1


def _as_rows(x: Any, rank: int) -> Any:
    if rank <= 2:
        return x if rank == 2 else x[None]
    return ops.reshape(x, (_product([x.shape[i] for i in range(rank - 1)]), x.shape[-1]))


def _factors(p: Pull, other: int, g: Any, x: Any, rank: int) -> tuple[Any, Any]:
    """The cotangent and the other operand as matrices, without the NaNs of what was never read:
    a row of the left operand, or a column of the right. `rank` is the cotangent's."""
    if unread.is_finite(p.x[other]):
        return g, x
    axis = -1 - other
    if p.is_invariant(p.operands[other]):
        x, factor = unread.cleaned(x, axis)
        return times(g, ops.expand_dims(factor, axis)), x
    batch = p.type(other).shape[:-2]
    stretched = (*ir.tensor_of(p.target).shape[: rank - 2], 1, 1)
    return g, unread.spared(x, _unbroadcast(unread.reach(g, axis), stretched, (*batch, 1, 1)))


def _by_matrix(p: Pull, g: Any, matrix: Any, other: int, rank: int) -> Any:
    """`g @ matrix`, where `matrix` is made of the `other` operand. `rank` is the cotangent's."""
    if unread.is_finite(p.x[other]):
        return g @ matrix
    if p.is_invariant(p.operands[other]):
        matrix, factor = unread.cleaned(matrix, 1)
        return times(g, factor) @ matrix
    reach = ops.sum(ops.abs(g), tuple(range(rank - 1))) if rank > 1 else g
    return g @ unread.spared(matrix, reach[:, None])


@rule("matmul", "matmul_add")
def _matmul(p: Pull, i: int) -> Any:
    (a, b, *_), g, result = p.x, p.g, ir.tensor_of(p.target).shape
    left, right = p.type(0).rank, p.type(1).rank
    if i == 2:
        return _unbroadcast(g, result, p.type(2).shape)
    cotangent = None if unread.is_finite(p.x[1 - i]) else i
    if i == 0 and left == 2 and right <= 2 and p.is_shared(p.operands[0]):
        return Outer(_as_rows(g.T, right), _as_rows(b.T, right), cotangent)
    if right == 2 and i == 0:
        return _by_matrix(p, g, b.T, 1, left)
    if right == 2 and left == 2 and p.is_invariant(p.operands[0]):
        g, a = _factors(p, 0, g, a, 2)
        return Outer(a, g, None)
    if right == 2:
        return Outer(_as_rows(a, left), _as_rows(g, left), cotangent)
    if right == 1 and i == 0:
        return times(g[..., None], b)
    if right == 1:
        return _by_matrix(p, ops.reshape(g, -1), _as_rows(a, left), 0, 1)
    a, g = (a[None], g[..., None, :]) if left == 1 else (a, g)
    batch = result[: -1 if left == 1 else -2]
    g, x = _factors(p, 1 - i, g, a if i else b, len(batch) + 2)
    share = g @ x.mT if i == 0 else x.mT @ g
    share = _unbroadcast(share, (*batch, 1, 1), (*p.type(i).shape[:-2], 1, 1))
    return share[0] if i == 0 and left == 1 else share


def _kept(p: Pull, value: Any) -> tuple[Any, tuple[int, ...]]:
    """A value shaped like a reduction's result, with the reduced axes put back; and those axes."""
    axes = normal_axes(p.attrs["axis"], p.type(0).rank)
    return value if p.attrs["keepdims"] or not axes else ops.expand_dims(value, axes), axes


@rule("sum")
def _sum(p: Pull, i: int) -> Any:
    g, axes = _kept(p, p.g)
    return ops.broadcast_to(g, p.sizes(0)) if axes else g


@rule("max", "min")
def _max(p: Pull, i: int) -> Any:
    g, axes = _kept(p, p.g)
    ties = ops.astype(p.x[0] == _kept(p, p.y)[0], p.type(0).dtype)
    return ties * over(g, ops.sum(ties, axes, keepdims=True))


@rule("prod")
def _prod(p: Pull, i: int) -> Any:
    """The product of the others, with no division by zero. It is right to second order. In
    float32 the whole product may overflow where that of the others does not."""
    x, (g, axes) = ops.astype(p.x[0], ty.float64), _kept(p, p.g)
    is_zero = x == 0
    safe, zeros = ops.where(is_zero, 1, x), ops.where(is_zero, x, 0)
    count = ops.sum(is_zero, axes, keepdims=True) - ops.astype(is_zero, ty.int64)
    other_zero = ops.where(count == 1, ops.sum(zeros, axes, keepdims=True) - zeros, 0)
    others = ops.prod(safe, axes, keepdims=True) / safe
    return times(g, ops.astype(others * ops.where(count == 0, 1, other_zero), p.type(0).dtype))


@rule("cumsum")
def _cumsum(p: Pull, i: int) -> Any:
    return ops.flip(ops.cumsum(ops.flip(p.g, p.axis), p.axis), p.axis)


@rule("solve_matrices")
def _solve(p: Pull, i: int) -> Any:
    share = ops.linalg.solve(p.x[0].mT, p.g)
    return share if i else -(share @ p.y.mT)


@rule("cholesky")
def _cholesky(p: Pull, i: int) -> Any:
    inner = p.y.mT @ p.g
    inner = ops.tril(inner) + ops.tril(inner, -1).mT
    return 0.5 * ops.linalg.solve(p.y.mT, ops.linalg.solve(p.y.mT, inner).mT)


@rule("log_determinant")
def _log_determinant(p: Pull, i: int) -> Any:
    g = ops.astype(p.g[..., 1, None, None], p.type(0).dtype)
    return times(g, ops.linalg.inv(p.x[0]).mT)


@rule("fourier_passes")
def _fourier(p: Pull, i: int) -> Any:
    """The adjoint is the inverse without its scale: the transform with its parts exchanged."""
    if i == 2:
        return p.zeros(p.sizes(2))
    both = prim("fourier_passes", p.g[..., 1, :], p.g[..., 0, :], p.x[2], p.sizes(2)[1])
    return both[..., 1 - i, : p.sizes(i)[-1]]


RULES["prepack"] = lambda p, i: p.g
RULES["fake_quantize"] = lambda p, i: p.g if i == 0 else ops.zeros_like(p.x[i])  # straight through
RULES["reshape"] = lambda p, i: ops.reshape(p.g, p.sizes(0))
RULES["split"] = lambda p, i: ops.concatenate(p.g, p.axis)
RULES["take"] = lambda p, i: Rows(p.x[1], p.g, p.axis)
RULES["broadcast_to"] = functools.partial(_elementwise, [lambda g, *_: g])


@rule("transpose")
def _transpose(p: Pull, i: int) -> Any:
    order = permutation("transpose", p.type(0).rank, p.attrs)
    return ops.transpose(p.g, [order.index(axis) for axis in range(len(order))])


@rule("concatenate")
def _concatenate(p: Pull, i: int) -> Any:
    start = sum(p.sizes(before)[p.axis] for before in range(i))
    return p.g[along(p.axis, slice(start, start + p.sizes(i)[p.axis]))]


@rule("sliding_window_view")
def _windows(p: Pull, i: int) -> Any:
    width, zero = p.attrs["window_shape"], p.zeros(())
    if width <= _MOST_SHIFTS and not p.is_shared(p.operands[0]):
        # Shifted copies keep the layout, so a convolution's are summed along its channels.
        shape = [p.g.shape[axis] for axis in range(p.type(0).rank)]
        taps = (
            pad_axis(p.g[..., t], [*shape], p.axis, t, width - 1 - t, zero) for t in range(width)
        )
        return functools.reduce(operator.add, taps)
    positions = ops.arange(p.g.shape[p.axis])[:, None] + ops.arange(width)
    return Rows(positions, ops.moveaxis(p.g, -1, p.axis + 1), p.axis)


@rule("rows_ahead")
def _rows_ahead(p: Pull, i: int) -> Any:
    start = ops.astype(p.x[1], ty.int64) % p.sizes(0)[p.axis]
    positions = start + ops.arange(p.g.shape[0]) * p.attrs["step"]
    return Rows(positions, ops.moveaxis(p.g, 0, p.axis), p.axis)


def _slice_positions(key: slice, size: Any, count: Any) -> Any:
    return first_position(key, size) + ops.arange(count) * key.step


@rule("getitem")
def _getitem(p: Pull, i: int) -> Any:
    """Undoes the key one axis at a time. An axis that moves with a loop is left to the last."""
    key, g = keyed(p.attrs["index"], p.x[1:], p.type(0).rank), p.g
    shown = [item for item in key if item is None or isinstance(item, slice)]
    if any(item is None for item in shown):
        g = g[tuple(slice(None) if item else 0 for item in shown)]
    key = [item for item in key if item is not None]
    missing = {axis for axis, item in enumerate(key) if not isinstance(item, slice)}
    cut = []
    for axis, item in enumerate(key):
        if axis in missing or item.start is not None or item.stop is not None or item.step**2 > 1:
            cut.append(axis)
        elif item.step < 0:
            g = ops.flip(g, axis - sum(other < axis for other in missing))
    cut.sort(key=lambda axis: isinstance(getattr(_start(key[axis]), "atom", None), ir.Var))
    for axis in cut:
        place, size = axis - sum(other < axis for other in missing), p.sizes(0)[axis]
        at = key[axis] if axis in missing else _slice_positions(key[axis], size, g.shape[place])
        if axis == cut[-1]:
            return Rows(at, g, axis)
        sizes = [g.shape[n] for n in range(len(key) - len(missing))]
        sizes[place : place + (axis not in missing)] = [size]
        g = ops.scatter(p.zeros(sizes), at, g, place, "add")
        missing.discard(axis)
    return g


def _start(item: Any) -> Any:
    return item.start if isinstance(item, slice) else item


@rule("take_along_axis")
def _take_along_axis(p: Pull, i: int) -> Any:
    return ops.put_along_axis(p.zeros(p.sizes(0)), p.x[1], p.g, p.axis, "add")


def _is_last(positions: Any, size: Any, axis: int) -> Any:
    """Where no later position along the axis is the same: the writes that stay."""
    positions = ops.astype(positions, ty.int64)
    positions = ops.where(positions < 0, positions + size, positions)
    order = ops.argsort(positions, axis)
    ranked = ops.take_along_axis(positions, order, axis)
    end = ranked[along(axis, slice(-1, None))] + 1
    last = ranked != ops.concatenate([ranked[along(axis, slice(1, None))], end], axis)
    return ops.put_along_axis(last, order, last, axis)


@rule("scatter")
def _scatter(p: Pull, i: int) -> Any:
    at, axis, shape, replaces = p.x[1], p.axis, p.type(0).shape, p.attrs["mode"] == "set"
    if i == 0:
        return ops.scatter(p.g, at, 0, axis) if replaces else p.g
    if not p.type(1).rank:
        # A copy: a view would keep the other share from being written in place.
        share = ops.take(p.g, at[None], axis)[along(axis, 0)]
    else:
        share = ops.take(p.g, at, axis)
        if replaces:
            stays = _is_last(ops.ravel(at), p.g.shape[axis], 0).reshape(at.shape)
            share = ops.where(stays[..., *[None] * len(shape[axis + 1 :])], share, 0)
    picked = (*shape[:axis], *p.type(1).shape, *shape[axis + 1 :])
    return _unbroadcast(share, picked, p.type(2).shape)


@rule("put_along_axis")
def _put_along_axis(p: Pull, i: int) -> Any:
    at, axis, shape, replaces = p.x[1], p.axis, p.type(0).shape, p.attrs["mode"] == "set"
    if i == 0:
        return ops.put_along_axis(p.g, at, 0, axis) if replaces else p.g
    share = ops.take_along_axis(p.g, at, axis)
    if replaces:
        share = ops.where(_is_last(at, p.g.shape[axis], axis), share, 0)
    picked = (*shape[:axis], p.type(1).shape[axis], *shape[axis + 1 :])
    return _unbroadcast(share, picked, p.type(2).shape)
