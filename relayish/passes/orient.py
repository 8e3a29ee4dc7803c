"""Puts the steadier operand of a product on the right, where it is packed and shared by a batch.

So `w @ x` becomes `x @ w.T`, and likewise for a few columns. An operand is steadier if it depends
on fewer of the loops around it.
"""

from __future__ import annotations

from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.passes import traits
from relayish.passes.emit import Emitter
from relayish.passes.notes import Notes
from relayish.passes.simplify import simplify_function

_MANY_COLUMNS = 48  # these nearly fill a tile as they are


def orient(program: ir.Program, notes: Notes) -> ir.Program:
    recursive = walk.recursive_groups(program)

    def change(function: ir.Function) -> ir.Function:
        if not any(map(_may_turn, walk.all_lets(function.body))):
            return function
        turner, fixed = _Turner(notes), walk.unchanged_params(function)
        for i, param in enumerate(function.params):
            turner.depth[param] = 1 + (function.name in recursive and i not in fixed)
        body = turner.block(function.body, 2)
        return simplify_function(replace(function, body=body)) if turner.has_turned else function

    return walk.map_functions(program, change)


def _may_turn(let: ir.Let) -> bool:
    if not traits.is_op(let.expr, "matmul"):
        return False
    left, right = map(ir.tensor_of, let.expr.args)
    if left.rank != 2 or right.rank > 2 or not traits.is_safe(let):
        return False
    columns = 1 if right.rank == 1 else right.shape[1].value or _MANY_COLUMNS
    return columns < min(_MANY_COLUMNS, left.shape[0].value or 0)


class _Turner:
    def __init__(self, notes: Notes) -> None:
        self.notes, self.has_turned = notes, False
        self.depth: dict[ir.Atom, int] = {}
        """That of the innermost loop that a value depends on. A weight has 0."""
        self.source: dict[ir.Atom, ir.Atom] = {}
        """Of each matrix that is another's transpose."""
        self.turned: set[ir.Atom] = set()

    def block(self, block: ir.Block, depth: int) -> ir.Block:
        out = Emitter(block.exit.span)
        for let in block.lets:
            expr, out.span = let.expr, let.span
            depths = [self.depth.get(arg, 0) for arg in expr.args]
            if walk.blocks_of(expr):
                inner = depth + isinstance(expr, ir.Loop)
                self.depth.update(dict.fromkeys(walk.binders(let), inner))
                self.depth.update(dict.fromkeys(let.targets, depth))
                out.lets.append(walk.map_blocks(let, lambda b, d=inner: self.block(b, d)))  # type: ignore[misc]
                continue
            self.depth.update(dict.fromkeys(let.targets, max(depths, default=0)))
            if _may_turn(let) and depths[0] < depths[1]:
                self.notes.add(let.span, "turned round, so that its steadier matrix is packed")
                self._turn(out, let, expr.args[::-1])
            elif self._adds_to_a_product(let):
                self._turn(out, let, expr.args)
            else:
                out.lets.append(let)
                if traits.is_op(expr, "transpose") and expr.attrs["axes"] in (None, (1, 0)):  # type: ignore[attr-defined]
                    self.source[let.targets[0]] = expr.args[0]
        return ir.Block(tuple(out.lets), block.exit)

    def _adds_to_a_product(self, let: ir.Let) -> bool:
        """Sums stay beside their products, where `reassociate` looks for them."""
        if not traits.is_op(let.expr, "add") or self.turned.isdisjoint(let.expr.args):
            return False
        ranks = {ir.tensor_of(arg).rank for arg in let.expr.args}
        return ranks <= {0, 2} and traits.is_safe(let)

    def _turn(self, out: Emitter, let: ir.Let, args: tuple[ir.Atom, ...]) -> None:
        (target,), self.has_turned = let.targets, True
        expr = replace(let.expr, args=tuple(self._transposed(out, arg) for arg in args))
        self.source[target] = made = out.let(expr, _swapped(ir.tensor_of(target)))
        out.copy(target, self._transposed(out, made))
        if ir.tensor_of(target).rank == 2:
            self.turned.add(target)

    def _transposed(self, out: Emitter, x: ir.Atom) -> ir.Atom:
        if (type_ := ir.tensor_of(x)).rank != 2:
            return x
        return self.source.get(x) or out.prim("transpose", [x], _swapped(type_), axes=(1, 0))


def _swapped(type_: ty.TensorType) -> ty.TensorType:
    return ty.tensor(type_.shape[::-1], type_.dtype)
