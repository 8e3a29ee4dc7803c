"""Leaves a quantized weight only where the backend reads one: in a product or a lookup.

Any other use gets the weight as float32. A `fake_quantize` stays only before products of integers.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Span
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.prune import prune
from relayish.ir.quantized import Quantized
from relayish.ops.indexing import keyed
from relayish.passes import traits
from relayish.passes.emit import Emitter
from relayish.passes.expand import expanded
from relayish.passes.notes import Notes

FEWEST_COLUMNS = 4  # below this a panel is mostly padding, and dot products win
_DEEPEST = 2**31 // (255 * 255)  # beyond this, a sum could overflow


def legalise(program: ir.Program, notes: Notes) -> ir.Program:
    lets = (let for f in program.functions.values() for let in walk.all_lets(f.body))
    rounds = any(traits.is_op(let.expr, "fake_quantize") for let in lets)
    if not rounds and not any(weight.quantized for weight in walk.weights(program)):
        return program
    return walk.map_functions(program, _Legaliser(notes).function)


def _matrix(expr: ir.Expr, fewest: int = FEWEST_COLUMNS) -> Quantized | None:
    """A product's weight, if a kernel can read it as it is stored."""
    stored = traits.is_op(expr, "matmul", "matmul_add") and ir.quantized_of(expr.args[1])
    if not stored or stored.ndim != 2 or not stored.size or stored.shape[1] < fewest:
        return None
    has_scales = stored.stored.bits == 8 and stored.scale is not None and 0 not in stored.channels
    return stored if has_scales or stored.stored.is_float else None


def _looks_up(expr: ir.Expr) -> bool:
    if not isinstance(expr, ir.Prim) or not expr.args or not ir.quantized_of(expr.args[0]):
        return False
    rank = ir.tensor_of(expr.args[0]).rank
    if expr.op == "getitem":
        first, *rest = keyed(expr.attrs["index"], expr.args[1:], rank)
        return isinstance(first, ir.Var) and all(x == slice(None, None, 1) for x in rest)
    return expr.op == "take" and expr.attrs["axis"] % rank == 0


def _rows_of(table: ir.Weight, stored: Quantized, at: Any) -> Any:
    def read(part: Any) -> Any:
        if isinstance(part, np.ndarray) and len(part) == 1:
            return graph.wrap(ir.constant(part[0], table.name, table.span))
        return ops.take(graph.wrap(ir.constant(part, table.name, table.span)), at, 0)

    rows = read(Quantized(stored.codes))
    rows = rows if stored.zero is None else rows - read(stored.zero)
    return rows if stored.scale is None else ops.astype(rows, ty.float32) * read(stored.scale)


class _Legaliser:
    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.widened: dict[ir.Atom, ir.Atom] = {}
        self.made: dict[ir.Atom, ir.Let] = {}
        self.codes: dict[ir.Atom, ir.Var] = {}
        """For a rounded value, what products of integers read. Its last size is fixed."""

    def function(self, function: ir.Function) -> ir.Function:
        self.made = traits.definitions(function.body)
        for rows, matrix, *_ in (
            x.expr.args for x in self.made.values() if self.on_integers(x.expr)
        ):
            shape = (*ir.tensor_of(rows).shape[:-1], ir.tensor_of(matrix).shape[0])
            self.codes[rows] = ir.Var("", ty.tensor(shape), rows.span)
        return replace(function, body=prune(self.block(function.body), traits.is_pure))

    def on_integers(self, expr: ir.Expr) -> bool:
        if not (stored := _matrix(expr, 1)) or (rows := self.made.get(expr.args[0])) is None:
            return False
        fits = stored.stored.bits == 8 and stored.shape[0] <= _DEEPEST
        return fits and traits.is_op(rows.expr, "fake_quantize")

    def block(self, block: ir.Block) -> ir.Block:
        out = Emitter(block.exit.span)
        for let in block.lets:
            out.span = let.span
            self.let(out, walk.map_blocks(let, self.block))
        args = tuple(self.wide(atom, block.exit.span) for atom in block.exit.args)
        return ir.Block(tuple(out.lets), replace(block.exit, args=args))

    def let(self, out: Emitter, let: ir.Let) -> None:
        expr = let.expr
        kept = 1 if _matrix(expr) or self.on_integers(expr) else 0 if _looks_up(expr) else None
        args = [x if i == kept else self.wide(x, let.span) for i, x in enumerate(expr.args)]
        if kept is not None:
            assert isinstance(weight := expr.args[kept], ir.Weight) and weight.quantized
            how = "multiplied as floats" if kept else "looked up"
            if self.on_integers(expr):
                args[0], how = self.codes[args[0]], "multiplied as integers, by rows in 8 bits"
            self.notes.add(let.span, f"`{weight.name}` is {weight.quantized.stored}, {how}")
            if not kept:
                stored = weight.quantized
                rows = out.inferred(lambda at: _rows_of(weight, stored, at), args[1:])
                assert rows is not None
                return out.copy(let.targets[0], rows)
        elif traits.is_op(expr, "matmul", "matmul_add") and isinstance(expr.args[1], ir.Weight):
            if not expr.args[1].quantized:
                self.notes.add(let.span, f"`{expr.args[1].name}` is not quantized")
        let = replace(let, expr=replace(expr, args=tuple(args)))
        if not traits.is_op(expr, "fake_quantize"):
            return out.lets.append(let)
        if let.targets[0] in self.codes:
            out.lets.append(replace(let, targets=(self.codes[let.targets[0]],)))
        out.lets += expanded(let)

    def wide(self, atom: ir.Atom, span: Span) -> ir.Atom:
        if not isinstance(atom, ir.Weight) or not atom.quantized:
            return atom
        if atom not in self.widened:
            self.widened[atom] = ir.constant(atom.value, atom.name, atom.span)
        stored, wide = atom.quantized.stored, atom.type.element
        self.notes.add(span, f"`{atom.name}` is {stored}, but this use needs a copy in {wide}")
        return self.widened[atom]
