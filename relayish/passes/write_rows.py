"""Turns a tensor that is rebuilt around one new row into a write of that row.

`concatenate([buffer[:t], row[None], buffer[t + 1:]])` copies the whole buffer, so a loop that fills
one this way takes quadratic time. A `scatter` happens in place. The two agree only while `t` is a
position in the buffer; where the loop's count does not prove that, the program tests it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.induction import Integers, Sweep, counted
from relayish.passes.notes import Notes
from relayish.passes.simplify import simplify_function
from relayish.passes.views import WHOLE, Definitions, key_of, rank_of, without_axis

_ENDLESS = 2**31 - 1  # how formats with no open slice spell "to the end"


@dataclass(frozen=True)
class _Write:
    buffer: ir.Atom
    axis: int
    position: ir.Atom
    pieces: tuple[ir.Atom, ...]


def write_rows(program: ir.Program, notes: Notes) -> ir.Program:
    """For a simplified program of primitive operators, with its loops made."""
    return walk.map_functions(program, lambda f: with_row_writes(f, notes) or f)


def with_row_writes(function: ir.Function, notes: Notes | None = None) -> ir.Function | None:
    """None if the function rebuilds no tensor."""
    if not any(traits.is_op(let.expr, "concatenate") for let in walk.all_lets(function.body)):
        return None
    writer = _Rewriter(function, notes or Notes())
    body = writer.block(function.body, None)
    return simplify_function(replace(function, body=body)) if writer.found else None


class _Rewriter:
    def __init__(self, function: ir.Function, notes: Notes) -> None:
        self.made, self.notes, self.found = Definitions(function.body), notes, False
        self.integers = Integers(self.made)

    def block(self, block: ir.Block, loop: ir.Let | None) -> ir.Block:
        lets: list[ir.Let] = []
        for let in block.lets:
            if loop and (write := self._write(let)):
                self.found = True
                self.notes.add(let.span, "writes one row in place, and does not rebuild the tensor")
                lets += self._rewritten(let, write, counted(loop, self.integers))
            elif _is_guarded(let.expr):
                lets.append(let)
            else:
                around = let if isinstance(let.expr, ir.Loop) else loop
                lets.append(walk.map_blocks(let, lambda b, around=around: self.block(b, around)))  # type: ignore[misc]
        return ir.Block(tuple(lets), block.exit)

    def _write(self, let: ir.Let) -> _Write | None:
        if not isinstance(let.expr, ir.Prim) or let.expr.op != "concatenate":
            return None
        pieces = self.made.fields(let.expr.args[0])
        if len(pieces) != 3:
            return None
        axis = let.expr.attrs["axis"] % rank_of(let.targets[0])
        before, after = self._cut(pieces[0], axis), self._cut(pieces[2], axis)
        if not before or not after or (buffer := before[0]) is not after[0]:
            return None
        stop, start = before[1].stop, after[1].start
        if stop is None or start is None:
            return None
        if not self._covers(buffer, axis, slice(before[1].start, after[1].stop, 1)):
            return None
        if self.integers.value(start, {}) - self.integers.value(stop, {}) != 1:
            return None
        # A size of 1 would start to broadcast.
        ones = [size == 1 or i == axis for i, size in enumerate(ir.tensor_of(buffer).shape)]
        if [size == 1 for size in ir.tensor_of(pieces[1]).shape] != ones:
            return None
        return _Write(buffer, axis, stop, pieces)

    def _cut(self, piece: ir.Atom, axis: int) -> tuple[ir.Atom, slice] | None:
        """The tensor and the slice, if this is a run along `axis` and whole along the others."""
        expr = self.made.prim(piece, "getitem")
        if not expr or not isinstance(expr.args[0].type, ty.TensorType):
            return None
        source, key = self.made.origin(expr.args[0]), key_of(expr)
        slices = [item for item in key if isinstance(item, slice) and item.step == 1]
        if len(slices) != len(key):
            return None
        whole = all(i == axis or self._covers(source, i, item) for i, item in enumerate(slices))
        return (source, slices[axis]) if whole else None

    def _covers(self, source: ir.Atom, axis: int, item: slice) -> bool:
        if item.start is not None and self.integers.value(item.start, {}) != 0:
            return False
        if item.stop is None:
            return True
        stop, size = self.integers.value(item.stop, {}), self.integers.size(source, axis)
        return (stop - size).value == 0 or (stop.value or 0) >= (size.value or _ENDLESS)

    def _rewritten(self, let: ir.Let, write: _Write, sweep: Sweep | None) -> list[ir.Let]:
        out = Emitter(let.span)
        if sweep and self._stays_inside(let, write, sweep):
            out.lets.append(replace(let, expr=ir.Copy((self._scatter(write, out),))))
            return out.lets
        buffer, position = write.buffer, write.position
        shape = out.prim("shape", [buffer], ty.TupleType((ty.INT,) * rank_of(buffer)))
        at = out.prim("astype", [position], ty.INT, dtype=ty.INT.dtype)
        low = out.prim("greater_equal", [at, integer(0)], ty.BOOL)
        high = out.prim("less", [at, out.unpack(shape)[write.axis]], ty.BOOL)
        inside = out.prim("logical_and", [low, high], ty.BOOL)
        then = Emitter(let.span)
        written = self._scatter(write, then)
        # The slices move too: a view that was alive at the write would force a copy.
        cuts = [self.made.lets[self.made.origin(piece)] for piece in write.pieces[::2]]
        pieces = (cuts[0].targets[0], write.pieces[1], cuts[1].targets[0])
        packed = replace(self.made.lets[self.made.origin(let.expr.args[0])], expr=ir.Pack(pieces))
        joined = replace(let, expr=replace(let.expr, args=packed.targets))
        onward = ir.Exit(ir.Jump.YIELD, let.targets, let.span)
        otherwise = walk.Renamer().block(ir.Block((*cuts, packed, joined), onward))
        choice = ir.If((inside,), then.block(ir.Jump.YIELD, written), otherwise)
        return [*out.lets, ir.Let(let.targets, choice, let.span)]

    def _scatter(self, write: _Write, out: Emitter) -> ir.Atom:
        middle, axis = write.pieces[1], write.axis
        if (row := without_axis(self.made, middle, axis)) is None:
            type_ = ir.tensor_of(middle)
            type_ = ty.tensor(type_.shape[:axis] + type_.shape[axis + 1 :], type_.dtype)
            index = ((False, False, WHOLE.step),) * axis + ("i",)
            row = out.prim("getitem", [middle, integer(0)], type_, index=index)
        args = [write.buffer, write.position, row]
        return out.prim("scatter", args, ir.type_of(write.buffer), axis=axis, mode="set")

    def _stays_inside(self, let: ir.Let, write: _Write, sweep: Sweep) -> bool:
        """By induction: the buffer starts long enough, and each write keeps its length."""
        buffer = write.buffer
        if let not in sweep.step or not isinstance(buffer, ir.Var) or buffer not in sweep.first:
            return False
        following = self.made.origin(sweep.following[buffer])
        if isinstance(checked := self.made.expr(following), ir.Copy):
            following = self.made.origin(checked.args[0])
        if following is not let.targets[0]:
            return False
        length = self.integers.size(sweep.first[buffer], write.axis)
        spare = length - sweep.count
        fits = spare.value is not None and spare.value >= 0
        return fits and sweep.is_position(self.integers, write.position)


def _is_guarded(expr: ir.Expr) -> bool:
    """Whether this is the test that an earlier run of the pass left."""
    return isinstance(expr, ir.If) and all(
        side.lets and traits.is_op(side.lets[-1].expr, op)
        for side, op in ((expr.then, "scatter"), (expr.otherwise, "concatenate"))
    )
