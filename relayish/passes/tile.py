"""Takes a product, work on its rows, and a product of the result, a few rows at a time.

Attention is such a chain. What lies between the products then stays in cache, and its memory no
longer grows with the square of the length. A call with few rows runs as it was written.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from relayish import ops
from relayish.ir import control, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops.create import typed
from relayish.ops.record import Family, normal_axes
from relayish.passes import traits
from relayish.passes.emit import Emitter, sizes_of
from relayish.passes.expand import all_expanded
from relayish.passes.notes import Notes
from relayish.passes.simplify import simplify_function

_ROWS = 48
_FEWEST_ROWS, _FEWEST_COLUMNS = 24, 32


@dataclass
class _Chain:
    """`lets` run from the first product to the second. `measures` take their values' shapes."""

    lets: list[ir.Let]
    measures: list[ir.Let] = field(default_factory=list)

    @property
    def inside(self) -> set[ir.Atom]:
        return {let.targets[0] for let in self.lets[:-1]}

    @property
    def type(self) -> ty.TensorType:
        return ir.tensor_of(self.lets[0].targets[0])


def tile(program: ir.Program, notes: Notes) -> ir.Program:
    def change(function: ir.Function) -> ir.Function:
        if not any(map(_may_start, walk.all_lets(function.body))):
            return function
        uses, found = walk.use_counts(function.body), list[ir.Let]()

        def block(body: ir.Block) -> ir.Block:
            instead: dict[ir.Let, Sequence[ir.Let]] = {}
            for at, let in enumerate(body.lets):
                if (
                    let not in instead
                    and _may_start(let)
                    and (chain := _chain(body.lets[at:], uses))
                ):
                    if instead.keys().isdisjoint(chain.lets):
                        instead |= _tiled(chain)
                        notes.add(let.span, "with many rows, it and the next product run in tiles")
            found.extend(instead)
            lets = (instead[x] if x in instead else [walk.map_blocks(x, block)] for x in body.lets)
            return ir.Block(tuple(let for some in lets for let in some), body.exit)

        body = block(function.body)
        return simplify_function(replace(function, body=body)) if found else function

    return walk.map_functions(program, change)


def _may_start(let: ir.Let) -> bool:
    if not traits.is_op(let.expr, "matmul") or not _of_matrices(let):
        return False
    *_, rows, columns = (size.value or math.inf for size in ir.tensor_of(let.targets[0]).shape)
    return rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS


def _of_matrices(product: ir.Let) -> bool:
    """With a weight on its right, a product has better kernels."""
    left, right = map(ir.tensor_of, product.expr.args)
    return (
        isinstance(product.expr.args[1], ir.Var)
        and min(left.rank, right.rank) > 1
        and left.element.is_float
    )


def _chain(lets: Sequence[ir.Let], uses: Mapping[ir.Atom, int]) -> _Chain | None:
    chain, inside = _Chain([lets[0]]), {lets[0].targets[0]}
    whole, unread = chain.type.shape, uses.get(lets[0].targets[0], 0)
    for let in lets[1:]:
        if not (read := sum(arg in inside for arg in let.expr.args)):
            continue
        if not isinstance(expr := let.expr, ir.Prim):
            return None
        unread -= read
        if expr.op == "shape" and ir.tensor_of(expr.args[0]).shape == whole:
            chain.measures.append(let)
            continue
        shape = getattr(let.targets[0].type, "shape", ())
        if len(shape) != len(whole) or shape[:-1] != whole[:-1]:
            return None
        chain.lets.append(let)
        if expr.op == "matmul":
            reduces = any(traits.family(x) is Family.REDUCTION for x in chain.lets)
            fits = reduces and not unread and expr.args[1] not in inside and _of_matrices(let)
            return chain if fits else None
        if traits.family(let) is Family.REDUCTION:
            if normal_axes(expr.attrs.get("axis"), len(whole)) != (len(whole) - 1,):
                return None
        elif expr.op == "stretch":
            if shape != whole or ir.tensor_of(expr.args[0]).shape != whole:
                return None
        elif traits.family(let) is not Family.ELEMENTWISE:
            return None
        inside.add(let.targets[0])
        unread += uses.get(let.targets[0], 0)
    return None


def _tiled(chain: _Chain) -> dict[ir.Let, Sequence[ir.Let]]:
    first, last, inside = chain.lets[0], chain.lets[-1], chain.inside
    before, out, fast = Emitter(first.span), Emitter(last.span), Emitter(last.span)
    left, right = (
        list(zip(sizes_of(before, x), ir.tensor_of(x).shape, strict=True)) for x in first.expr.args
    )
    stacks = (
        [side[axis] for side in (left, right) if len(side) >= -axis]
        for axis in range(-chain.type.rank, -2)
    )
    batch = [next((size for size, dim in both if dim != 1), both[0][0]) for both in stacks]
    sizes = [*batch, left[-2][0], right[-1][0]]
    given = [*dict.fromkeys(a for let in chain.lets for a in let.expr.args if a not in inside)]

    def suits(*nodes: Any) -> Any:
        known = dict(zip((*sizes, *given), nodes, strict=True))
        tests = [known[sizes[-2]] >= _FEWEST_ROWS, known[sizes[-1]] >= _FEWEST_COLUMNS]
        for let in chain.lets:
            if isinstance(let.expr, ir.Prim) and let.expr.op == "stretch":
                tests.append(known[let.expr.args[1]] == known[sizes[let.expr.attrs["axis"]]])
        return functools.reduce(operator.and_, tests)

    def in_tiles(*nodes: Any) -> Any:
        return _in_tiles(
            chain, nodes[: len(sizes)], dict(zip(given, nodes[len(sizes) :], strict=True))
        )

    test, result = out.inferred(suits, [*sizes, *given]), fast.inferred(in_tiles, [*sizes, *given])
    assert test is not None and result is not None
    fast.lets = all_expanded(fast.lets)
    quick = fast.block(ir.Jump.YIELD, fast.let(ir.Copy((result,)), ir.type_of(last.targets[0])))
    plain = ir.Block(tuple(chain.lets), ir.Exit(ir.Jump.YIELD, last.targets, last.span))
    choice = replace(last, expr=ir.If((test,), quick, walk.Renamer().block(plain)))
    return {
        **dict.fromkeys(chain.lets, ()),
        **{let: [replace(let, expr=ir.Pack(tuple(sizes)))] for let in chain.measures},
        first: before.lets,
        last: [*all_expanded(out.lets), choice],
    }


def _in_tiles(chain: _Chain, sizes: Sequence[Any], given: Mapping[ir.Atom, Any]) -> Any:
    (*batch, count, _), first, last = sizes, chain.lets[0], chain.lets[-1]
    width = given[last.expr.args[1]].shape[-1]

    def matrix(atom: ir.Atom, number: Any, has_rows: bool = True) -> Any:
        """One of the stack. The broadcast only checks the sizes that are then cut."""
        x, shape = given[atom], ir.tensor_of(atom).shape
        if len(shape) < 2:
            return x
        cut = [*batch, count if has_rows else x.shape[-2]][1 - len(shape) :]
        x = ops.broadcast_to(
            x, (*(1 if own == 1 else n for own, n in zip(shape, cut, strict=False)), x.shape[-1])
        )
        at = []
        for own, size in zip(shape[-3::-1], batch[::-1], strict=False):
            at.append(0 if own == 1 else number % size)
            number = number // size
        return x[tuple(at[::-1])] if at else x

    def one(number: Any, out: Any) -> Any:
        rights = [prim("prepack", matrix(let.expr.args[1], number, False)) for let in (first, last)]

        def some_rows(start: Any, out: Any, *packed: Any) -> Any:
            stop, made = ops.minimum(start + _ROWS, count), dict[ir.Atom, Any]()

            def part(atom: ir.Atom) -> Any:
                if atom not in made:
                    x, has_rows = (
                        matrix(atom, number),
                        ir.tensor_of(atom).shape[-2:-1] not in ((), (1,)),
                    )
                    made[atom] = x[start:stop] if has_rows else x
                return made[atom]

            for let in chain.lets:
                assert isinstance(expr := let.expr, ir.Prim)
                if let in (first, last):
                    value = part(expr.args[0]) @ packed[let is last]
                elif expr.op == "stretch":
                    value = part(expr.args[0])
                else:
                    attrs = {**expr.attrs, "axis": -1} if "axis" in expr.attrs else expr.attrs
                    value = prim(expr.op, *map(part, expr.args), **attrs)
                made[let.targets[0]] = value
            rows = ops.arange(number * count + start, number * count + stop)
            return stop, ops.scatter(out, rows, value, 0), *packed

        return number + 1, _count_to(count, some_rows, out, *rights)

    total = math.prod(batch)
    zeros = ops.broadcast_to(typed(0, chain.type.dtype), (total * count, width))  # type: ignore[arg-type]
    return ops.reshape(_count_to(total, one, zeros), (*batch, count, width))


def _count_to(end: Any, step: Any, *state: Any) -> Any:
    """The last value of the first state."""
    return control.while_loop(lambda at, *_: at < end, step, typed(0, ty.int64), *state)[1]
