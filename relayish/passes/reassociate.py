"""Rearranges sums of matrix products so that each addition is a product's starting value.

Within a loop, the terms that are known earliest come first, so that `batch` can take them all.
Two rewrites prepare for that: a product of a concatenation is split where its parts differ in
variance, and a constant table of rows absorbs the constant matrix that is applied to them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.prune import prune
from relayish.ir.quantized import rearranged
from relayish.ops.folding import fold
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.notes import Notes
from relayish.passes.variance import Variance

Rule = Callable[["_Rewriter", ir.Let, Emitter], ir.Atom | None]
_MOST_TERMS = 16
_TABLE_ALLOWANCE = 1 << 20  # elements by which a folded table may outgrow what it replaces


def reassociate(program: ir.Program, notes: Notes) -> ir.Program:
    def change(function: ir.Function) -> ir.Function:
        body = function.body
        if any(traits.is_op(let.expr, "matmul") for let in walk.all_lets(body)):
            for rule in (_Rewriter.split, _Rewriter.reorder, _Rewriter.fold_table):
                body = _Rewriter(body, rule, notes).result()
        return replace(function, body=body)

    return walk.map_functions(program, change)


class _Rewriter:
    def __init__(self, body: ir.Block, rule: Rule, notes: Notes) -> None:
        self.body, self.rule, self.notes = body, rule, notes
        self.made, self.uses = traits.definitions(body), walk.use_counts(body)
        self.absorbed: set[ir.Let] = set()
        self.variance: Variance | None = None
        self.here: dict[ir.Let, tuple[int, int]] = {}
        """For each binding of the block: the guards, and all that can stop it, up to there."""
        self.replaced: dict[ir.Let, list[ir.Let]] = {}

    def result(self) -> ir.Block:
        rewritten = self.block(self.body, None)
        return prune(rewritten, lambda let: let in self.absorbed or traits.is_pure(let))

    def block(self, block: ir.Block, variance: Variance | None) -> ir.Block:
        """Backwards, so that a sum is seen whole before its parts."""
        lets: list[ir.Let] = []
        here, guards, stops = {}, 0, 0
        for let in block.lets:
            guards, stops = guards + traits.is_guard(let), stops + traits.can_stop(let)
            here[let] = guards, stops
        for let in reversed(block.lets):
            if let in self.replaced:
                lets += self.replaced[let][::-1]
                continue
            inner = Variance(let.expr) if isinstance(let.expr, ir.Loop) else variance
            self.variance, self.here, out = variance, here, Emitter(let.span)
            if isinstance(let.expr, ir.Prim) and let not in self.absorbed:
                if (result := self.rule(self, let, out)) is not None:
                    out.copy(let.targets[0], result)
            lets += out.lets[::-1] or [walk.map_blocks(let, lambda b, v=inner: self.block(b, v))]  # type: ignore[misc]
        return ir.Block(tuple(lets[::-1]), block.exit)

    def late(self, *atoms: ir.Atom) -> bool:
        return self.variance is not None and any(map(self.variance.carried, atoms))

    def only_use(self, atom: ir.Atom, op: str, user: ir.Let) -> ir.Let | None:
        """The binding of `atom`, if it is an `op` that can move down into `user`."""
        let = self.made.get(atom)
        if (
            not let
            or let not in self.here
            or self.uses[atom] != 1
            or not traits.is_op(let.expr, op)
        ):
            return None
        guards, stops = (b - a for a, b in zip(self.here[let], self.here[user], strict=True))
        passes = guards if traits.is_pure(let) else stops - traits.can_stop(user)
        return let if not passes or traits.is_safe(let) else None

    def split(self, let: ir.Let, out: Emitter) -> ir.Atom | None:
        if not traits.is_op(let.expr, "matmul"):
            return None
        joined, matrix = self.made.get(let.expr.args[0]), let.expr.args[1]
        if not joined or not isinstance(joined.expr, ir.Prim) or joined.expr.op != "concatenate":
            return None
        packed, rank = self.made.get(joined.expr.args[0]), ir.tensor_of(joined.targets[0]).rank
        if (
            not packed
            or not isinstance(packed.expr, ir.Pack)
            or joined.expr.attrs["axis"] % rank != rank - 1
        ):
            return None
        parts = packed.expr.args
        widths = [ir.tensor_of(part).shape[-1].value or 0 for part in parts]
        is_weight, (depth, *columns) = isinstance(matrix, ir.Weight), ir.tensor_of(matrix).shape
        is_steady = is_weight or (self.variance and matrix not in self.variance.inside)
        if not is_steady or len(columns) != 1 or 0 in widths or depth != sum(widths):
            return None
        apart = is_weight and any(self._table(x) or self._unrounded(x) is not x for x in parts)
        if len({self.late(part) for part in parts}) == 1 and not apart:
            return None
        result, total = ir.tensor_of(let.targets[0]), None
        for part, rows in zip(parts, _blocks_of_rows(out, matrix, widths), strict=True):
            product = out.prim("matmul", [part, rows], result)
            total = product if total is None else out.prim("add", [total, product], result)
        self.absorbed.add(joined)
        self.notes.add(let.span, "split into one product for each part of the concatenation")
        return total

    def reorder(self, let: ir.Let, out: Emitter) -> ir.Atom | None:
        if not traits.is_op(let.expr, "add"):
            return None
        terms: list[tuple[ir.Atom, ir.Let | None]] = []
        inner: list[ir.Let] = []
        stack = list(let.expr.args)[::-1]
        while stack:
            atom = stack.pop()
            if len(inner) < _MOST_TERMS and (addition := self.only_use(atom, "add", let)):
                inner.append(addition)
                stack += addition.expr.args[::-1]
            else:
                product = self.only_use(atom, "matmul", let)
                terms.append(
                    (
                        atom,
                        product
                        if product and ir.tensor_of(product.expr.args[1]).rank == 2
                        else None,
                    )
                )
        if not any(product for _, product in terms):
            return None
        terms.sort(key=lambda term: (self.late(term[0]), term[1] is not None))
        total: ir.Atom | None = None
        for atom, product in terms:
            if total is None:
                total = atom
            elif product and _can_start(ir.tensor_of(total), ir.tensor_of(atom)):
                result = traits.broadcast_type(ir.tensor_of(atom), ir.tensor_of(total))
                out.span = product.span
                total = out.prim("matmul_add", [*product.expr.args, total], result)
                inner.append(product)
            else:
                out.span = let.span
                total = out.prim(
                    "add",
                    [total, atom],
                    traits.broadcast_type(ir.tensor_of(total), ir.tensor_of(atom)),
                )
        self.absorbed.update(inner)
        return total

    def _unrounded(self, atom: ir.Atom) -> ir.Atom:
        made = self.made[atom].expr if atom in self.made else None
        by_row = made and traits.is_op(made, "fake_quantize") and len(made.args) == 1
        return made.args[0] if made and by_row else atom

    def _table(self, atom: ir.Atom) -> ir.Prim | None:
        """The read, if `atom` is rows of a constant matrix."""
        read = self.made[atom].expr if atom in self.made else None
        if not isinstance(read, ir.Prim) or not isinstance(table := read.args[0], ir.Weight):
            return None
        by_row = (read.op == "take" and read.attrs["axis"] in (0, -2)) or (
            read.op == "getitem" and read.attrs["index"] in (("i",), ("i", (False, False, 1)))
        )
        return read if by_row and table.type.rank == 2 else None

    def fold_table(self, let: ir.Let, out: Emitter) -> ir.Atom | None:
        if not traits.is_op(let.expr, "matmul", "matmul_add"):
            return None
        left, matrix, *start = let.expr.args
        read = self._table(rows := self._unrounded(left))
        if read is None or not isinstance(matrix, ir.Weight) or matrix.type.rank != 2:
            return None
        table, result = read.args[0], ir.tensor_of(let.targets[0])
        assert isinstance(table, ir.Weight)
        (count, width), (depth, columns) = table.stored.shape, matrix.stored.shape
        if width != depth:
            return None
        if count * columns > (count + columns) * depth + _TABLE_ALLOWANCE:
            self.notes.add(let.span, "not folded into its table, which would grow too large")
            return None
        wide = np.float64 if result.element in ty.FLOATS else matrix.stored.dtype
        with np.errstate(all="ignore"):
            values = table.value if rows is left else fold("fake_quantize", [table.value], {})
            folded = values.astype(wide) @ matrix.value.astype(wide)
            if (
                start
                and isinstance(start[0], ir.Weight)
                and start[0].stored.shape == folded.shape[1:]
            ):
                folded += start.pop().value  # type: ignore[union-attr]
            weight = ir.constant(folded.astype(result.element), table.name, table.span)
        self.notes.add(let.span, "folded into the table that its rows come from")
        lookup = Emitter(self.made[rows].span)
        shape = (*ir.tensor_of(rows).shape[:-1], folded.shape[1])
        picked = lookup.prim(
            read.op, [weight, read.args[1]], ty.tensor(shape, result.dtype), **read.attrs
        )
        # The new read fails as the old one does, so it either takes its place or comes after it.
        if self.uses[rows] == self.uses[left] == 1 and self.made[rows] in self.here:
            self.replaced[self.made[rows]] = lookup.lets
        else:
            out.lets += lookup.lets
        return out.prim("add", [start[0], picked], result) if start else picked


def _blocks_of_rows(out: Emitter, matrix: ir.Atom, counts: list[int]) -> list[ir.Atom]:
    stops, type_ = np.cumsum(counts).tolist(), ir.tensor_of(matrix)
    if isinstance(matrix, ir.Weight):
        blocks = rearranged(lambda x: np.split(x, stops[:-1]), matrix.stored)
        return [ir.constant(rows, matrix.name, matrix.span) for rows in blocks]
    return [
        out.prim(
            "getitem", [matrix, integer(stop - count), integer(stop)],
            ty.tensor((count, type_.shape[1]), type_.dtype), index=((True, True, 1),),
        )
        for count, stop in zip(counts, stops, strict=True)
    ]  # fmt: skip


def _can_start(start: ty.TensorType, product: ty.TensorType) -> bool:
    """Whether adding `start` stretches nothing but a row over all the rows."""
    pairs = zip(start.shape[::-1], product.shape[::-1], strict=False)
    return start.rank in (1, product.rank) and all((a == 1) == (b == 1) for a, b in pairs)
