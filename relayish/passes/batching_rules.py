"""Rewrites work on one item as the same work on many, stacked along a new leading axis.

Every primitive operator has a batching rule in `RULES`, or its reason for none in `UNBATCHED`.
Whether the work may be done early is not asked here: see `speculation`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import ONE, UNKNOWN
from relayish.ops.complex_numbers import OF_COMPLEX
from relayish.ops.indexing import keyed
from relayish.ops.mapping import ITEM
from relayish.ops.record import REGISTRY, Family, normal_axes
from relayish.ops.view import permutation
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer, sizes_of

_WHOLE = (False, False, 1)


class Batcher:
    """`chunks` maps each value of one item to the stack of them. `invariant` ones are shared."""

    def __init__(self, invariant: Callable[[ir.Atom], bool]) -> None:
        self.invariant = invariant
        self.chunks: dict[ir.Atom, ir.Atom] = {}
        self.never_empty = False
        """Whether a chunk has an item for certain, so that a reshape can still work out a -1."""

    def has_rule(self, let: ir.Let) -> bool:
        expr, varies = let.expr, [not self.invariant(arg) for arg in let.expr.args]
        if isinstance(expr, ir.Prim):
            return expr.op in RULES and RULES[expr.op].applies(Use(self, let, expr, varies))
        if isinstance(expr, ir.Pack) and all(getattr(arg.type, "rank", 0) for arg in expr.args):
            return any(varies)
        plain = isinstance(expr, ir.Unpack | ir.Pack | ir.Copy)
        return (plain and all(varies)) or traits.is_assertion(let)

    def batched(self, out: Emitter, let: ir.Let) -> None:
        """The same binding with a leading axis of items on every value that varies."""
        expr, varies = let.expr, [arg in self.chunks for arg in let.expr.args]
        use = Use(self, let, expr, varies, out)
        if isinstance(expr, ir.Prim):
            expr = RULES[expr.op].rewrite(use)
        elif isinstance(expr, ir.If):
            test = "any" if expr.then.exit.jump is ir.Jump.RAISE else "all"
            holds = out.prim(test, use.args, ty.BOOL, axis=None, keepdims=False)
            expr = replace(expr, args=(holds,))
        else:
            expr = replace(expr, args=tuple(map(use.repeated, range(len(varies)))))
        targets = tuple(ir.Var("", _with_rows(ir.type_of(t)), let.span) for t in let.targets)
        out.lets.append(ir.Let(targets, expr, let.span))
        self.chunks.update(zip(let.targets, targets, strict=True))


class Use:
    """One binding, as a rule sees it. `args` are its operands, stacked where they vary."""

    def __init__(self, by: Batcher, let: ir.Let, expr: Any, varies: list[bool], out: Any = None):
        self.let, self.expr, self.varies, self.out = let, expr, varies, out
        self.args = [by.chunks.get(arg, arg) for arg in expr.args]
        self.never_empty = by.never_empty

    def tensor(self, operand: int | None = None) -> ty.TensorType:
        """The type for one item of an operand, or else of the result."""
        return ir.tensor_of(self.let.targets[0] if operand is None else self.expr.args[operand])

    def same(self, args: Sequence[ir.Atom] = (), **attrs: Any) -> ir.Prim:
        return ir.Prim(tuple(args or self.args), self.expr.op, {**self.expr.attrs, **attrs})

    def repeated(self, i: int) -> ir.Atom:
        """An operand with an axis of items, even if it is the same for all of them."""
        if self.varies[i]:
            return self.args[i]
        count = sizes_of(self.out, self.args[self.varies.index(True)])[0]
        shape = self.out.pack([count, *sizes_of(self.out, self.args[i])])
        return self.out.prim("broadcast_to", [self.args[i], shape], _with_rows(self.tensor(i)))

    def aligned(self, i: int, rank: int | None = None) -> ir.Atom:
        """An operand whose axis of items, if it has one, broadcasts against the result's."""
        missing = (self.tensor().rank if rank is None else rank) - self.tensor(i).rank
        wider = self.varies[i] and missing
        return self.with_axes(i, (_WHOLE, *[None] * missing)) if wider else self.args[i]

    def with_axes(self, i: int, index: tuple[Any, ...]) -> ir.Atom:
        """`index` has None for each new axis, and `_WHOLE` for the operand's own."""
        sizes = iter((type_ := ir.tensor_of(self.args[i])).shape)
        wider = ty.tensor([*(next(sizes) if item else ONE for item in index), *sizes], type_.dtype)
        return self.out.prim("getitem", [self.args[i]], wider, index=index)


def _on_axes(u: Use, args: Sequence[ir.Atom] = ()) -> ir.Prim:
    first = next(t for t in ty.parts(u.expr.args[0].type) if isinstance(t, ty.TensorType))
    shifted = tuple(axis + 1 for axis in normal_axes(u.expr.attrs["axis"], first.rank))
    one = isinstance(u.expr.attrs["axis"], int) or u.expr.op in ("argmax", "argmin")
    return u.same(args, axis=shifted[0] if one else shifted)


def _multiplies(u: Use) -> bool:
    """Whether the items are only more rows for one matrix."""
    left, right = u.tensor(0).rank, u.tensor(1).rank
    return u.varies[:2] == [True, False] and (right == 2 or left >= right > 2)


def _matmul(u: Use) -> ir.Expr:
    """Otherwise a vector is made a matrix, and the items are one more axis of a stack of those."""
    left, right = ranks = u.tensor(0).rank, u.tensor(1).rank
    if _multiplies(u) or (right == 1 and not u.varies[1]):
        return u.same()
    rank, sides = max(*ranks, 2), []
    for i, own in enumerate(([None, _WHOLE], [_WHOLE, None])):
        axes: list[Any] = own if ranks[i] == 1 else [_WHOLE] * ranks[i]
        leading = [_WHOLE, *[None] * (rank - len(axes))] if u.varies[i] else []
        sides.append(u.with_axes(i, (*leading, *axes)))
    sizes = list(u.tensor().shape)
    sizes += [ONE] * (right == 1)
    sizes[-1:-1] = [ONE] * (left == 1)
    whole = u.out.prim("matmul", sides, ty.tensor((UNKNOWN, *sizes), u.tensor().dtype))
    index = (*[_WHOLE] * (rank - 1), *("i" if one == 1 else _WHOLE for one in ranks))
    return ir.Prim((whole, *[integer(0)] * ranks.count(1)), "getitem", {"index": index})


def _matmul_add(u: Use) -> ir.Prim:
    if u.tensor(2).rank == (u.tensor().rank if u.varies[2] else 1):
        return u.same()
    return ir.Prim((u.out.prim("matmul", u.args[:2], _with_rows(u.tensor())), u.aligned(2)), "add")


def _picked_axis(u: Use) -> int | None:
    """The axis, if this reads a tensor at one position along one axis."""
    if len(u.args) != 2 or u.tensor(1).rank:
        return None
    if u.expr.op == "take":
        return normal_axes(u.expr.attrs["axis"], u.tensor(0).rank)[0]
    key = keyed(u.expr.attrs["index"], ["i"], u.tensor(0).rank)
    return key.index("i") if [k for k in key if k != slice(None, None, 1)] == ["i"] else None


def _reads(u: Use) -> bool:
    if not isinstance(u.expr.args[0].type, ty.TensorType):
        return False
    if u.varies[0]:
        return not any(u.varies[1:]) or _picked_axis(u) is not None
    return u.expr.attrs.get("axis") == 0 or _picked_axis(u) == 0


def _read(u: Use) -> ir.Prim:
    if not u.varies[0]:
        return ir.Prim(tuple(u.args), "take", {"axis": 0})
    if not any(u.varies[1:]):
        index = u.expr.attrs.get("index")
        return _on_axes(u) if index is None else u.same(index=(_WHOLE, *index))
    x, axis = u.tensor(0), _picked_axis(u) or 0
    at = u.with_axes(1, (_WHOLE, *[None] * x.rank))
    kept = ty.tensor((UNKNOWN, *x.shape[:axis], ONE, *x.shape[axis + 1 :]), x.dtype)
    picked = u.out.prim("take_along_axis", [u.args[0], at], kept, axis=axis + 1)
    return ir.Prim((picked, integer(0)), "getitem", {"index": (*[_WHOLE] * (axis + 1), "i")})


def _take_along_axis(u: Use) -> ir.Prim:
    return _on_axes(u, [u.args[0], u.args[1] if u.varies[1] else u.with_axes(1, (None,))])


def _scatter(u: Use) -> ir.Prim:
    rank = u.tensor(0).rank - 1 + u.tensor(1).rank
    return _on_axes(u, [u.repeated(0), u.args[1], u.aligned(2, rank)])


def _is_fixed(u: Use) -> bool:
    return all(size.value for size in u.tensor().shape)


def _resized(u: Use) -> ir.Prim:
    reshapes, given = u.expr.op == "reshape", u.args[1]
    count = integer(-1) if reshapes and _is_fixed(u) else sizes_of(u.out, u.args[0])[0]
    if _is_fixed(u):
        sizes: Sequence[ir.Atom] = [integer(size.value or 0) for size in u.tensor().shape]
    else:
        sizes = u.out.unpack(given) if isinstance(given.type, ty.TupleType) else [given]
    return u.same([u.args[0] if reshapes else u.aligned(0), u.out.pack([count, *sizes])])


def _transpose(u: Use) -> ir.Prim:
    return u.same(
        axes=(0, *(a + 1 for a in permutation("transpose", u.tensor().rank, u.expr.attrs)))
    )


def _shape(u: Use) -> ir.Pack:
    (count, *sizes), each = sizes_of(u.out, u.args[0]), _with_rows(ty.INT)
    return ir.Pack(tuple(u.out.prim("broadcast_to", [size, count], each) for size in sizes))


def _with_rows(type_: ty.Type) -> ty.Type:
    if isinstance(type_, ty.TensorType):
        return traits.with_rows(type_)
    return ty.map_children(type_, _with_rows)


class Rule(NamedTuple):
    rewrite: Callable[[Use], ir.Expr]
    applies: Callable[[Use], bool] = lambda u: True


_ELEMENTWISE = Rule(lambda u: u.same([u.aligned(i) for i in range(len(u.args))]))
_POSITION = Rule(_on_axes, lambda u: u.expr.attrs["axis"] is not None or u.tensor(0).rank == 1)
RULES: dict[str, Rule] = {
    **{name: _ELEMENTWISE for name, op in REGISTRY.items() if op.family is Family.ELEMENTWISE},
    **dict.fromkeys(("sum", "prod", "max", "min", "max_or_lowest", "any", "all"), Rule(_on_axes)),
    **dict.fromkeys(("cumsum", "argsort", "split", "sliding_window_view"), Rule(_on_axes)),
    **dict.fromkeys(("argmax", "argmin"), _POSITION),
    **dict.fromkeys(("getitem", "take"), Rule(_read, _reads)),
    "take_along_axis": Rule(_take_along_axis, lambda u: u.varies[0]),
    "scatter": Rule(_scatter, lambda u: not u.varies[1]),
    "matmul": Rule(_matmul),
    "matmul_add": Rule(_matmul_add, _multiplies),
    "reshape": Rule(_resized, lambda u: not u.varies[1] and (u.never_empty or _is_fixed(u))),
    "broadcast_to": Rule(_resized, lambda u: not u.varies[1]),
    "stretch": Rule(_on_axes, lambda u: not u.varies[1]),
    "concatenate": Rule(_on_axes, lambda u: isinstance(u.expr.args[0].type, ty.TupleType)),
    "transpose": Rule(_transpose),
    "solve_matrices": Rule(lambda u: u.same([u.repeated(0), u.repeated(1)])),
    **dict.fromkeys(("cholesky", "log_determinant"), Rule(Use.same)),
    "fourier_passes": Rule(
        lambda u: u.same([u.repeated(0), u.repeated(1), *u.args[2:]]),
        lambda u: not any(u.varies[2:]),
    ),
    "shape": Rule(_shape),
    "stop_gradient": Rule(Use.same),
    "fake_quantize": Rule(Use.same, lambda u: not any(u.varies[1:])),
}
UNBATCHED: dict[str, str] = {
    **dict.fromkeys(("arange", "top_k_indices"), "an operand's value decides the result's size"),
    **dict.fromkeys(("stack", "unstack", "len"), "a list has no axis for the items"),
    **dict.fromkeys(("lookahead", "rows_ahead", "prepack"), "it serves work that is batched"),
    **dict.fromkeys(
        ("field", "value_and_grad", "poison", *OF_COMPLEX), "it is gone before anything is batched"
    ),
    **dict.fromkeys(
        ("custom_vjp", "custom_call"), "it stands for calls, until gradients are taken"
    ),
    ITEM: "it numbers the items of a loop, which is batched as a whole or not at all",
    "fresh_key": "each item draws its own numbers, in its turn",
    "show": "each item shows its own values, in its turn",
    "put_along_axis": "it updates in place, where a batch would need a copy for each item",
}
