"""Gradient rules for the operators that take or give a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relayish import ops
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.lists import CONS, NIL
from relayish.ops.view import along
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.gradient.cotangents import Cotangents, has_cotangent, smooth
from relayish.passes.gradient.sums import Sums
from relayish.passes.traits import leaf_types


def handles(let: ir.Let) -> bool:
    types = (let.expr.args[0].type, let.targets[0].type)
    return any(isinstance(type_, ty.DataType) for type_ in types)


def pull_back(sums: Sums, let: ir.Let, given: Sequence[ir.Atom]) -> None:
    """`given` has the cotangent of each smooth leaf of the result."""
    expr, out, cotangents = let.expr, sums.out, sums.cotangents
    assert isinstance(expr, ir.Prim)
    source, g, attrs = expr.args[0], given[0], expr.attrs
    if expr.op == "unstack":
        g = cotangents.padded(out, let.targets[0], g)
        if isinstance(source.type, ty.TensorType):
            # Only the reshape gives an empty list its other sizes.
            g = out.computed(lambda ds: ops.reshape(ops.stack(ds), sums.shape(source)), g)
            g = out.computed(lambda x: x[::-1], g) if attrs["reverse"] else g
        else:
            g = out.prim("unstack", [g], ir.type_of(g), **attrs)
    elif expr.op == "stack" or (expr.op == "lookahead" and not attrs["path"]):
        g = out.computed(ops.unstack, g)
    elif expr.op == "lookahead":
        g = _at_path(cotangents, out, source, out.computed(ops.unstack, g), attrs["path"])
    elif expr.op == "concatenate":
        g = _pieces(cotangents, out, source, g, integer(0), attrs["axis"])
    else:
        assert expr.op == "getitem"
        length = out.prim("len", [source], ty.INT)
        steps = out.computed(lambda i, n: i.astype(ty.int64) % n, expr.args[1], length)
        g = _only_item(cotangents, out, source, steps, cotangents.item(out, given))
    sums.add(source, g)


def _each(
    cotangents: Cotangents,
    out: Code,
    title: str,
    args: Sequence[ir.Atom],
    step: Callable[..., ir.Atom],
    key: object = None,
) -> ir.Atom:
    """A recursion along the list `args[0]`. `step` gets its head, its tail and the other args."""
    result = cotangents.type(ir.type_of(args[0]))

    def body(inner: Code, items: ir.Var, *rest: ir.Var) -> ir.Atom:
        def longer(side: Code, head: ir.Var, tail: ir.Var) -> list[ir.Atom]:
            return [step(side, result, head, tail, *rest)]

        return inner.match(items, [result], {NIL: lambda side: [side.nil(result)], CONS: longer})[0]

    return cotangents.library.call(out, title, args, result, body, key)


def _pieces(
    cotangents: Cotangents, out: Code, items: ir.Atom, whole: ir.Atom, start: ir.Atom, axis: int
) -> ir.Atom:
    def step(side: Code, _: ty.Type, head: ir.Var, tail: ir.Var, g: ir.Var, at: ir.Var) -> ir.Atom:
        stop = side.prim("add", [at, side.sizes(head)[axis]], ty.INT)
        piece = side.computed(lambda x, a, b: x[along(axis, slice(a, b))], g, at, stop)
        piece = side.typed(piece, ir.type_of(head))
        return side.cons(piece, _pieces(cotangents, side, tail, g, stop, axis))

    return _each(cotangents, out, "cut", [items, whole, start], step, axis)


def _only_item(
    cotangents: Cotangents, out: Code, items: ir.Atom, steps: ir.Atom, item: ir.Atom
) -> ir.Atom:
    def step(
        side: Code, type_: ty.Type, head: ir.Var, tail: ir.Var, n: ir.Var, g: ir.Var
    ) -> ir.Var:
        def later(last: Code) -> list[ir.Atom]:
            zeros = [cotangents.zero(last, leaf) for leaf in smooth(last.leaves(head))]
            zero, fewer = cotangents.item(last, zeros), last.prim("add", [n, integer(-1)], ty.INT)
            return [last.cons(zero, _only_item(cotangents, last, tail, fewer, g))]

        here = side.prim("equal", [n, integer(0)], ty.BOOL)
        return side.choose(here, type_, lambda last: [last.cons(g, last.nil(type_))], later)

    return _each(cotangents, out, "only_item", [items, steps, item], step)


def _at_path(
    cotangents: Cotangents, out: Code, items: ir.Atom, rows: ir.Atom, path: tuple[int, ...]
) -> ir.Atom:
    def step(side: Code, type_: ty.Type, head: ir.Var, tail: ir.Var, given: ir.Var) -> ir.Atom:
        part, place = ir.type_of(head), 0
        for position in path:
            place += sum(map(has_cotangent, leaf_types(*ty.children(part)[:position])))
            part = ty.children(part)[position]

        def longer(last: Code, row: ir.Var, rest: ir.Var) -> list[ir.Atom]:
            leaves = enumerate(smooth(last.leaves(head)))
            parts = [row if i == place else cotangents.zero(last, leaf) for i, leaf in leaves]
            item = cotangents.item(last, parts)
            return [last.cons(item, _at_path(cotangents, last, tail, rest, path))]

        return side.match(given, [type_], {NIL: lambda last: [last.nil(type_)], CONS: longer})[0]

    return _each(cotangents, out, "at_path", [items, rows], step, path)
