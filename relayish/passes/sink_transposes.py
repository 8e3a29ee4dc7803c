"""Moves a transpose out from between two elementwise operators, so that they can be fused.

It goes behind the second one, where it often meets its own inverse and cancels. Work on a
transposed matrix alone is done on the matrix, whose rows are dense.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import ONE
from relayish.ir.prune import prune
from relayish.ops.record import Family
from relayish.ops.view import permutation
from relayish.passes import traits
from relayish.passes.emit import Emitter

Turned = tuple[ir.Atom, tuple[int, ...]]


def sink_transposes(program: ir.Program) -> ir.Program:
    def change(function: ir.Function) -> ir.Function:
        if not any(traits.is_op(let.expr, "transpose") for let in walk.all_lets(function.body)):
            return function
        return replace(function, body=prune(_block(function.body), traits.is_pure))

    return walk.map_functions(program, change)


def _block(block: ir.Block) -> ir.Block:
    out = Emitter(block.exit.span)
    turned: dict[ir.Atom, Turned] = {}
    computed: set[ir.Atom] = set()

    def transposed(x: ir.Atom, order: Sequence[int]) -> ir.Atom:
        type_ = ir.tensor_of(x)
        if not type_.rank:
            return x
        if missing := len(order) - type_.rank:
            type_ = ty.tensor((*[ONE] * missing, *type_.shape), type_.dtype)
            x = out.prim("getitem", [x], type_, index=(None,) * missing)
        source, first = turned.get(x, (x, range(len(order))))
        both = tuple(first[axis] for axis in order)
        if both == tuple(range(len(order))):
            return source
        result = ty.tensor([type_.shape[axis] for axis in order], type_.dtype)
        made = out.prim("transpose", [source], result, axes=both)
        turned[made] = source, both
        return made

    def bind(target: ir.Var, value: ir.Atom) -> None:
        out.lets.append(ir.Let((target,), ir.Copy((value,)), out.span))
        turned[target] = turned.get(value, (value, tuple(range(ir.tensor_of(value).rank))))

    for let in block.lets:
        expr, out.span = let.expr, let.span
        if isinstance(expr, ir.Prim) and expr.op == "transpose":
            order = permutation("transpose", ir.tensor_of(expr.args[0]).rank, expr.attrs)
            bind(let.targets[0], transposed(expr.args[0], order))
            continue
        if traits.is_op(expr, "sum") and (found := _other_axis(let, turned, computed)):
            total = out.let(
                found,
                ty.tensor(
                    ir.tensor_of(let.targets[0]).shape[::-1], ir.tensor_of(let.targets[0]).dtype
                ),
            )
            bind(let.targets[0], transposed(total, range(ir.tensor_of(total).rank)[::-1]))
            continue
        if traits.family(let) is not Family.ELEMENTWISE:
            out.lets.append(walk.map_blocks(let, _block))
            continue
        result = ir.tensor_of(let.targets[0])
        known = [turned[arg] for arg in expr.args if arg in turned]
        is_all = len(known) == sum(ir.tensor_of(arg).rank > 0 for arg in expr.args)
        is_all &= {order for _, order in known} == {(1, 0)}
        orders = [o for x, o in known if (is_all or x in computed) and len(o) == result.rank]
        if not orders:
            out.lets.append(let)
            computed.add(let.targets[0])
            continue
        back = np.argsort(orders[0]).tolist()
        args = tuple(transposed(arg, back) for arg in expr.args)
        type_ = ty.tensor([result.shape[axis] for axis in back], result.dtype)
        computed.add(inner := out.let(replace(expr, args=args), type_, let.targets[0].name))
        bind(let.targets[0], transposed(inner, orders[0]))
    return ir.Block(tuple(out.lets), block.exit)


def _other_axis(
    let: ir.Let, turned: dict[ir.Atom, Turned], computed: set[ir.Atom]
) -> ir.Prim | None:
    """A reduction along one axis of a transposed result, as one of that result."""
    assert isinstance(expr := let.expr, ir.Prim)
    source, order = turned.get(expr.args[0], (expr.args[0], ()))
    axes = np.ravel(expr.attrs["axis"]).tolist()
    if order != (1, 0) or source not in computed or len(axes) != 1 or axes == [None]:
        return None
    return ir.Prim((source,), expr.op, {**expr.attrs, "axis": 1 - axes[0] % 2})
