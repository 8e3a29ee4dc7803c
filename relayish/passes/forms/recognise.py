"""Turns dataflow that computes a composite back into a call of it.

A cell leaves its loop in three parts: the inputs of all its steps, the call, and whatever else the
loop did, which now reads the cell's outputs as a sequence. A loop that is left with nothing but
copying a sequence goes. Whatever cannot be proved equal stays as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN
from relayish.ir.lists import CONS, NIL, element_of, list_of
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.forms.calls import Layers, fold_calls
from relayish.passes.forms.cells import Cell, cells_in
from relayish.passes.forms.flatten import flatten, is_composite
from relayish.passes.forms.softmax import fuse_softmax
from relayish.passes.forms.staging import staged
from relayish.passes.forms.terms import Terms
from relayish.passes.forms.weights import weights_of
from relayish.passes.induction import Integers, Sweep, reads, sweep_of
from relayish.passes.notes import Notes
from relayish.passes.roll import FOR_FORM, roll
from relayish.passes.simplify import simplify_function
from relayish.passes.views import Definitions, View, rank_of, tidied
from relayish.passes.write_rows import with_row_writes


def rolled(program: ir.Program) -> ir.Program:
    """With loops for the steps that are written out. If there are none it comes back as it is."""
    flat = flatten(program, lambda composite: True)
    return program if (looped := roll(flat, Notes(), FOR_FORM)) is flat else looped


def recognise(program: ir.Program, layers: Layers) -> ir.Program:
    """A core program in which nothing is found comes back as it is."""
    flat = flatten(program, lambda composite: True)
    functions, found, names = dict(flat.functions), False, [flat.entry]
    for name in names:
        function = functions[name]
        if is_composite(function):
            continue
        names += [callee for callee in walk.callees(function) if callee not in names]
        function = simplify_function(tidied(function))
        function = (written := with_row_writes(function)) or function
        function = (changed := fuse_softmax(function, functions)) or function
        fuser = _Fuser(function, functions, layers)
        body = fuser.block(function.body)
        if fuser.found:
            function = tidied(simplify_function(replace(function, body=body)))
        function = (folded := fold_calls(function, functions, layers)) or function
        if written or changed or fuser.found or folded:
            functions[name], found = simplify_function(function), True
    return walk.reachable(ir.Program(functions, flat.entry)) if found else program


class _Fuser:
    def __init__(
        self, function: ir.Function, functions: dict[str, ir.Function], layers: Layers
    ) -> None:
        self.functions, self.layers, self.found = functions, layers, False
        self.made = Definitions(function.body)
        self.integers = Integers(self.made)

    def block(self, block: ir.Block) -> ir.Block:
        lets: list[ir.Let] = []
        pending, exit_ = list(reversed(block.lets)), block.exit
        while pending:
            let = pending.pop()
            sweep = sweep_of(let, self.integers)
            ways = (self._without_last, self._without_cell, self._without_copies)
            if sweep and (instead := next(filter(None, (way(sweep) for way in ways)), None)):
                self.made.add(instead.lets)
                if instead.exit.jump is ir.Jump.RETURN:
                    pending, exit_ = [], instead.exit
                pending += reversed(instead.lets)
            elif self._keeps_shape(let.expr):
                lets.append(replace(let, expr=ir.Copy(let.expr.args[:1])))
                self.made.add(lets[-1:])
            else:
                lets.append(walk.map_blocks(let, self.block))
        return ir.Block(tuple(lets), exit_)

    def _keeps_shape(self, expr: ir.Expr) -> bool:
        """Whether this is a reshape that only restates sizes, as one after a loop often does."""
        if not traits.is_op(expr, "reshape"):
            return False
        source, shape = expr.args
        wanted = [self.integers.value(size, {}) for size in self.made.fields(shape)]
        given = [self.integers.size(source, axis) for axis in range(rank_of(source))]
        return bool(wanted) and wanted == given and UNKNOWN not in given

    def _without_last(self, sweep: Sweep) -> ir.Block | None:
        """A result that each pass overwrites with a view of a state is made once, at the end."""
        kept = [let for let in sweep.step if not traits.is_pure(let)] + sweep.head
        wanted = [*sweep.following.values(), *sweep.test.expr.args]
        read = sweep.needs([*wanted, *(atom for let in kept for atom in reads(let))], carried=False)
        states: dict[ir.Atom, ir.Atom] = {
            new: p for p, new in sweep.following.items() if p in read and new in sweep.inside
        }
        for param in _Rest(sweep).results:
            chain = sweep.needs([sweep.following[param]], states, carried=False).difference(states)
            lets = [let for let in sweep.step if not chain.isdisjoint(let.targets)]
            if param in read or sweep.following[param] not in sweep.inside:
                continue
            if (chain & sweep.inside).difference(*(let.targets for let in lets)):
                continue
            if not all(map(_only_reshapes, lets)):
                continue
            last = ir.Block(tuple(lets), ir.Exit(ir.Jump.YIELD, (sweep.following[param],)))
            last, end = walk.Renamer(states).block(last), Emitter(sweep.let.span)
            starts = [sweep.first[p] for p in (param, *walk.free_vars(last)) if p in sweep.first]
            # With no pass at all, zeros in any shape stand for the zeros that it started as.
            starts += [a for a in chain - sweep.inside if _dtype(a) == _dtype(param)]
            fixed = all(size.value is not None for size in ty.dims_in(ir.type_of(param)))
            if (sweep.count.value or 0) > 0 or (fixed and all(map(self._is_zero, starts))):
                end.lets += last.lets
                value = end.let(ir.Copy(last.exit.args), ir.type_of(param))
            else:
                unchanged = Emitter(end.span).block(ir.Jump.YIELD, sweep.first[param])
                value = end.let(ir.If((_ran(sweep, end),), last, unchanged), ir.type_of(param))
            leaving = walk.Renamer({param: value}).block(sweep.leaving)
            leaving = ir.Block((*end.lets, *leaving.lets), leaving.exit)
            test = walk.map_blocks(sweep.test, lambda b: leaving if b is sweep.leaving else b)  # noqa: B023
            out = Emitter(end.span)
            out.lets += sweep.hoisted
            return _Rest(replace(sweep, leaving=leaving, test=test)).finish({}, out)
        return None

    def _without_cell(self, sweep: Sweep) -> ir.Block | None:
        for cell in cells_in(Terms(sweep, self.made)):
            states = list(cell.states.values())
            new = sweep.following[cell.states["h"]]
            computed = [source for source in cell.inputs if not isinstance(source, View)]
            if cell.kind not in self.layers or not _fits(cell):
                continue
            if not any(let.targets == (new,) for let in sweep.step):
                continue
            if sweep.needs(computed) & (sweep.first.keys() - sweep.cursors):
                continue
            rest = _Rest(sweep, states, sweep.needs(states), given=[new])
            if not rest.live.isdisjoint(states):
                continue  # Something else reads the cell's insides.
            out = Emitter(sweep.let.span)
            out.lets += sweep.hoisted
            if call := self._call(sweep, cell, new in rest.live, out):
                self.found, (outputs, finals) = True, call
                if new in rest.live:
                    sizes = (self.integers.size(finals[0], i) for i in range(rank_of(new)))
                    for axis, size in zip(outputs.axes, (sweep.count, *sizes), strict=True):
                        self.integers.sizes[outputs.base, axis] = size
                    rest.read(new, outputs.as_tensor(out), out)
                return rest.finish(dict(zip(states, finals, strict=True)), out)
        return None

    def _call(
        self, sweep: Sweep, cell: Cell, sequences: bool, out: Emitter
    ) -> tuple[View, Sequence[ir.Atom]] | None:
        """The outputs in the order of the passes, and the final states."""
        views = [s if isinstance(s, View) else _collected(sweep, s, out) for s in cell.inputs]
        order, axis = views[0].stacked(out), 0
        listed = order.base is not views[0].base
        if len(views) == 1:
            # The input as it lies, where the composite has a layout and a direction for that.
            if order.axes[0] == len(order.axes) - 2:
                axis = order.axes[0]
            backwards = order.backwards
            xs = [(order.flip(0) if backwards else order).moved(0, axis).as_tensor(out)]
        else:
            backwards, xs = False, [view.as_tensor(out) for view in (order, *views[1:])]

        def build() -> Any:
            # An empty list has no batch size to give zeros.
            states = {
                name: None if not listed and self._is_zero(first) else graph.wrap(first)
                for name, param in cell.states.items()
                for first in [sweep.first[param]]
            }
            parts = tuple(map(graph.wrap, xs))
            inputs = graph.prim("concatenate", parts, axis=-1) if parts[1:] else parts[0]
            layout = {"return_sequences": sequences, "time_major": not axis, "reverse": backwards}
            given = weights_of(cell) | states | layout | cell.options
            return graph.call(self.layers[cell.kind], [inputs], given)

        if (result := staged(build, out, self.functions)) is None:
            return None
        ys, state = out.unpack(result)
        outputs = View.whole(ys).moved(axis if sequences else 0, 0)
        finals = out.unpack(state) if len(cell.states) > 1 else (state,)
        return outputs.flip(0) if backwards else outputs, finals

    def _is_zero(self, atom: ir.Atom) -> bool:
        atom = self.made.origin(atom)
        if spread := self.made.prim(atom, "broadcast_to"):
            atom = spread.args[0]
        return not isinstance(atom, ir.Var) and not np.any(atom.value)

    def _without_copies(self, sweep: Sweep) -> ir.Block | None:
        """Replace each result that is only a sequence's rows, consed up or written to a buffer."""
        out, finals = Emitter(sweep.let.span), dict[ir.Var, ir.Atom]()
        out.lets += sweep.hoisted
        for param in _Rest(sweep).results:
            first, step = sweep.first[param], self.made.expr(sweep.following[param])
            if param in sweep.cursors and element_of(ir.type_of(param)):
                finals[param] = out.let(ir.Construct((), NIL), ir.type_of(param))
            elif isinstance(step, ir.Construct) and step.constructor is CONS:
                empty = getattr(self.made.expr(first), "constructor", None) is NIL
                if empty and step.args[1] is param and step.args[0] in sweep.rows:
                    finals[param] = sweep.rows[step.args[0]].flip(0).as_list(out)
            elif isinstance(step, ir.Prim) and step.op == "scatter" and step.args[0] is param:
                if (view := self._written(sweep, step, first, out)) is not None:
                    finals[param] = view.as_tensor(out)
        unread = [
            new
            for param, new in sweep.following.items()
            if (step := self.made.prim(new, "scatter")) and step.args[0] is param
            if self._written(sweep, step, sweep.first[param], Emitter(out.span))
        ]
        rest = _Rest(sweep, finals, [*unread, *(sweep.following[param] for param in finals)])
        return rest.finish(finals, out) if finals or not rest.stays else None

    def _written(self, sweep: Sweep, step: ir.Prim, first: ir.Atom, out: Emitter) -> View | None:
        """A buffer once every one of its rows is overwritten with a sequence's."""
        buffer, position, row = step.args
        shape = ir.tensor_of(buffer).shape
        axis = step.attrs["axis"] % len(shape)
        if step.attrs["mode"] != "set" or row not in sweep.rows:
            return None
        if ir.tensor_of(row).shape != shape[:axis] + shape[axis + 1 :]:
            return None
        # A write keeps the buffer's length, which the position may be clamped to.
        length = self.integers.sizes[buffer, axis] = self.integers.size(first, axis)
        direction = sweep.direction(self.integers, position, length)
        if not direction:
            return None
        view = sweep.rows[row].stacked(out)
        return (view if direction > 0 else view.flip(0)).moved(0, axis)


def _dtype(atom: ir.Atom) -> object:
    return getattr(ir.type_of(atom), "dtype", None)


def _only_reshapes(let: ir.Let) -> bool:
    shaping = traits.is_op(let.expr, "reshape", "getitem", "transpose")
    return traits.is_pure(let) and (shaping or isinstance(let.expr, ir.Pack | ir.Copy))


def _ran(sweep: Sweep, out: Emitter) -> ir.Atom:
    """Whether the loop made any pass."""
    view = next(iter(sweep.rows.values()))
    if isinstance(view.base.type, ty.TensorType):
        shape = out.prim("shape", [view.base], ty.TupleType((ty.INT,) * rank_of(view.base)))
        count = out.unpack(shape)[view.axes[0]]
    else:
        count = out.prim("len", [view.base], ty.INT)
    return out.prim("greater", [count, integer(0)], ty.BOOL)


def _fits(cell: Cell) -> bool:
    """Whether each input has the state's batch axes, so that nothing relies on broadcasting."""
    batch = ir.tensor_of(cell.states["h"]).shape[:-1]
    for source in cell.inputs:
        type_ = ir.type_of(source.base if isinstance(source, View) else source)
        item = element_of(type_) or type_
        assert isinstance(item, ty.TensorType)
        sizes = item.shape
        if isinstance(source, View) and item is type_:
            sizes = tuple(sizes[axis] for axis in source.axes[1:])
        if [size == 1 for size in sizes[:-1]] != [size == 1 for size in batch]:
            return False
    return True


def _loop(
    sweep: Sweep,
    lets: Collection[ir.Let],
    carried: Mapping[ir.Var, tuple[ir.Atom, ir.Atom]],
    results: Sequence[ir.Var],
    opening: Sequence[ir.Let] = (),
    closing: Sequence[ir.Let] = (),
) -> ir.Loop:
    """The sweep's loop with only these bindings. `carried` has first and following values."""
    span = sweep.let.span
    first, following = zip(*carried.values(), strict=True)
    step = (*opening, *(let for let in sweep.step if let in lets), *closing)
    going = ir.Block(step, ir.Exit(ir.Jump.CONTINUE, following, span))
    leaving = ir.Block((), ir.Exit(ir.Jump.BREAK, tuple(results), span))
    test = walk.map_blocks(sweep.test, lambda side: leaving if side is sweep.leaving else going)
    body = (*(let for let in sweep.head if let in lets), test)
    return ir.Loop(first, tuple(carried), ir.Block(body, ir.Exit(ir.Jump.NONE, (), span)))


def _collected(sweep: Sweep, value: ir.Atom, out: Emitter) -> View:
    """A loop of its own that lists a value of each pass."""
    live = sweep.needs([value, *sweep.test.expr.args])
    lets = {let for let in (*sweep.head, *sweep.step) if not live.isdisjoint(let.targets)}
    type_, push = list_of(ir.type_of(value)), Emitter(out.span)
    items = ir.Var("inputs", type_, out.span)
    carried = {p: (sweep.first[p], sweep.following[p]) for p in sweep.first if p in live}
    longer = push.let(ir.Construct((value, items), CONS), type_)
    carried[items] = out.let(ir.Construct((), NIL), type_), longer
    loop = walk.Renamer().expr(_loop(sweep, lets, carried, [items], closing=push.lets))
    last_first = View.whole(out.let(loop, type_, "inputs"))
    return View.whole(last_first.flip(0).as_list(out))


class _Rest:
    """What is left of a sweep once the final values of the `solved` parameters are known.

    The bindings of `covered` are done elsewhere, so they stay only if they are read. Those of
    `given` are to come from `read`.
    """

    def __init__(
        self,
        sweep: Sweep,
        solved: Collection[ir.Var] = (),
        covered: Collection[ir.Atom] = (),
        given: Collection[ir.Atom] = (),
    ) -> None:
        self.sweep, self.given = sweep, given
        self.after = sweep.needs(walk.operands(sweep.leaving), carried=False)
        self.results = [p for p in sweep.first if p in self.after and p not in solved]
        excused = {*covered, *sweep.rows}
        self.checks = [
            let
            for let in (*sweep.head, *sweep.step)
            if not traits.is_pure(let) and excused.isdisjoint(let.targets)
        ]
        wanted = [*self.results, *(atom for let in self.checks for atom in reads(let))]
        self.stays = bool(self.results or self.checks)
        self.live = sweep.needs([*wanted, *sweep.test.expr.args], given) if self.stays else set()
        self.carried = {
            p: (sweep.first[p], sweep.following[p]) for p in sweep.first if p in self.live
        }
        self.opening: list[ir.Let] = []

    def read(self, value: ir.Atom, rows: ir.Atom, out: Emitter) -> None:
        assert isinstance(value, ir.Var)
        step, position = Emitter(out.span), ir.Var("t", ty.INT, out.span)
        step.lets.append(
            ir.Let((value,), ir.Prim((rows, position), "getitem", {"index": ("i",)}), out.span)
        )
        self.carried[position] = integer(0), step.prim("add", [position, integer(1)], ty.INT)
        self.opening += step.lets

    def finish(self, finals: Mapping[ir.Var, ir.Atom], out: Emitter) -> ir.Block:
        sweep, span = self.sweep, out.span
        targets = tuple(map(replace, self.results))
        if self.stays:
            kept = self.live.difference(self.given)
            lets = {let for let in (*sweep.head, *sweep.step) if not kept.isdisjoint(let.targets)}
            loop = _loop(sweep, {*lets, *self.checks}, self.carried, self.results, self.opening)
            out.lets.append(ir.Let(targets, loop, span))
        values = {**finals, **dict(zip(self.results, targets, strict=True))}
        copies = [ir.Let((param,), ir.Copy((value,)), span) for param, value in values.items()]
        head = [let for let in sweep.head if not self.after.isdisjoint(let.targets)]
        end = ir.Block((*copies, *head, *sweep.leaving.lets), sweep.leaving.exit)
        end = walk.Renamer().block(end)
        out.lets += end.lets
        if end.exit.jump is ir.Jump.RETURN:
            return ir.Block(tuple(out.lets), end.exit)
        for target, value in zip(sweep.let.targets, end.exit.args, strict=True):
            out.lets.append(ir.Let((target,), ir.Copy((value,)), span))
        return out.block(ir.Jump.YIELD)
