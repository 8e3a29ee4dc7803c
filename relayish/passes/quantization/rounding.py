"""Spells out the rounding that a weight asks of its products, in a core program.

It comes before any other pass, so the interpreter and native code round the same rows. It also
brings each quantized matrix to the right of its product, where the kernels want it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits
from relayish.passes.emit import Emitter
from relayish.passes.expand import expanded
from relayish.passes.quantization.flow import JOINED, Flow, Known, View
from relayish.passes.quantization.products import CONVOLUTIONS, summed, weight_side


def round_operands(program: ir.Program) -> ir.Program:
    if not any(weight.quantized for weight in walk.weights(program)):
        return program
    return _Rounder(program).run()


def _takes_integers(view: View, over: frozenset[int]) -> bool:
    stored = view.weight.quantized
    assert stored is not None
    return stored.stored.bits == 8 and JOINED not in over and over.isdisjoint(stored.channels)


class _Rounder(Flow):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program, lambda x: bool(x.quantized) and x.type.element.is_float)
        self.grids: dict[ir.Let, tuple[ir.Atom, ...]] = {}
        """For a convolution's product, the grid that the convolution's input is on."""
        self.done: set[ir.Let] = set()

    def reads(self, let: ir.Let, expr: ir.Prim, args: Sequence[Known]) -> Sequence[ir.Let] | None:
        side = weight_side(expr, args)
        if side is None or not args[side].certain or let in self.done:
            return None
        views, out = args[side].views, Emitter(let.span)
        if expr.op not in CONVOLUTIONS and ir.tensor_of(expr.args[side]).rank != 2:
            return None
        if not side:
            rank = ir.tensor_of(expr.args[1]).rank
            turned = out.inferred(lambda w, x: (x.mT @ w.T).mT if rank > 1 else x @ w.T, expr.args)
            assert turned is not None
            return None if args[1].views else _ending(out, let, turned)
        if not all(_takes_integers(view, summed(expr.op, side, view)) for view in views):
            return None
        rounds = all(view.weight.quantized.rounds for view in views)  # type: ignore[union-attr]
        if expr.op in CONVOLUTIONS:
            return self._convolution(let, expr, rounds)
        if let not in self.grids and (not rounds or self._rounding(expr.args[0])):
            return None
        rows = self._rounded(out, expr.args[0], self.grids.get(let, ()))
        self.done.add(product := replace(let, expr=replace(expr, args=(rows, *expr.args[1:]))))
        return [*out.lets, product]

    def _rounding(self, atom: ir.Atom) -> ir.Expr | None:
        return made if traits.is_op(made := self.made.get(atom), "fake_quantize") else None

    def _convolution(self, let: ir.Let, expr: ir.Prim, rounds: bool) -> Sequence[ir.Let] | None:
        """Its rows are its windows. Padding is 0, which is on every grid."""
        rounding = self._rounding(expr.args[0])
        grid = rounding.args[1:] if rounding else ()
        if expr.attrs["groups"] > 1 or not (rounds or grid):
            return None
        if rounding and grid:
            let = replace(let, expr=replace(expr, args=(rounding.args[0], *expr.args[1:])))
        lets = expanded(let)
        self.grids.update((x, grid) for x in lets if grid and traits.is_op(x.expr, "matmul"))
        return lets

    def _rounded(self, out: Emitter, x: ir.Atom, grid: tuple[ir.Atom, ...]) -> ir.Atom:
        """The parts of a concatenation each get their own scale, so the product can be split."""
        type_, joined = ir.tensor_of(x), self.made.get(x)
        if isinstance(joined, ir.Prim) and joined.op == "concatenate" and not grid:
            parts = self.made.get(joined.args[0])
            if isinstance(parts, ir.Pack) and joined.attrs["axis"] % type_.rank == type_.rank - 1:
                rounded = out.pack([self._rounded(out, part, ()) for part in parts.args])
                return out.let(replace(joined, args=(rounded,)), type_)
        return out.prim("fake_quantize", [x, *grid], type_)


def _ending(out: Emitter, let: ir.Let, result: ir.Atom) -> list[ir.Let]:
    out.copy(let.targets[0], result)
    return [replace(out.lets[0], aliases=let.aliases), *out.lets[1:]]
