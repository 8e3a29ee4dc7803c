"""Joins a loop's products of one tensor with several weights, as for separate gates, into one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import Dim
from relayish.ir.quantized import joined
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.notes import Notes

Wholes = dict[ir.Atom, tuple[ir.Atom, list[ir.Var]]]
"""For each part of a joined product: that product, and all its parts in order."""


def merge_matmuls(program: ir.Program, notes: Notes) -> ir.Program:
    def block(body: ir.Block, in_loop: bool) -> ir.Block:
        groups: dict[object, list[ir.Let]] = {}
        for let in body.lets if in_loop else ():
            if traits.is_op(let.expr, "matmul", "matmul_add"):
                left, right, *start = let.expr.args
                if isinstance(right, ir.Weight) and right.type.rank == 2:
                    stored = right.quantized and (right.quantized.stored, right.quantized.rounds)
                    key = (left, right.type.shape[0], stored, *map(type, start))
                    groups.setdefault(key, []).append(let)
        firsts = {group[0]: group for group in groups.values() if len(group) > 1}
        out, wholes, done = Emitter(body.exit.span), Wholes(), set[ir.Let]()
        for let in body.lets:
            if let in firsts and _join(out, firsts[let], wholes):
                done.update(firsts[let])
                for member in firsts[let]:
                    notes.add(member.span, f"one of {len(firsts[let])} products joined into one")
            elif let not in done:
                inside = in_loop or isinstance(let.expr, ir.Loop)
                out.lets.append(walk.map_blocks(let, lambda b, flag=inside: block(b, flag)))  # type: ignore[misc]
        return ir.Block(tuple(out.lets), body.exit)

    return walk.map_functions(program, lambda f: replace(f, body=block(f.body, False)))


def _side_by_side(weights: Sequence[ir.Atom]) -> ir.Atom:
    assert isinstance(first := weights[0], ir.Weight)
    return ir.constant(joined([*map(ir.stored_of, weights)], -1), first.name, first.span)


def _join(out: Emitter, group: Sequence[ir.Let], wholes: Wholes) -> bool:
    """False if what they start from cannot be joined as well."""
    lefts, rights, *starts = zip(*(let.expr.args for let in group), strict=True)
    widths = [ir.tensor_of(right).shape[1].value or 0 for right in rights]
    args = [lefts[0], _side_by_side(rights)]
    for start in starts:
        shapes = [ir.tensor_of(one).shape for one in start]
        if [shape[-1].value for shape in shapes] != widths:
            return False
        if isinstance(start[0], ir.Weight) and all(len(shape) == 1 for shape in shapes):
            args.append(_side_by_side(start))
        elif start[0] in wholes and wholes[start[0]][1] == list(start):
            args.append(wholes[start[0]][0])
        else:
            return False
    parts = [let.targets[0] for let in group]
    one, out.span = ir.tensor_of(parts[0]), group[0].span
    type_ = ty.tensor((*one.shape[:-1], Dim.of(sum(widths))), one.dtype)
    whole = out.prim("matmul_add" if starts else "matmul", args, type_)
    index = (*[(False, False, 1)] * (one.rank - 1), (True, True, 1))
    for let, bounds in zip(group, itertools.pairwise([0, *np.cumsum(widths)]), strict=True):
        piece = ir.Prim((whole, *map(integer, bounds)), "getitem", {"index": index})
        out.lets.append(ir.Let(let.targets, piece, let.span))
    wholes.update(dict.fromkeys(parts, (whole, parts)))
    return True
