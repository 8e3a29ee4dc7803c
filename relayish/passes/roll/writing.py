"""Writes a run of steps as a loop, or, where no step needs another, as work on whole sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.lists import CONS, NIL, element_of, list_of
from relayish.passes.batching_rules import Batcher
from relayish.passes.emit import Emitter, integer
from relayish.passes.roll.numbering import FIELD, ROW, UNITS, Node, sequence_shape
from relayish.passes.roll.steps import Computed, Counter, Fixed, Role, Run
from relayish.passes.roll.units import Shape, numbers, reshaped, squeezed
from relayish.passes.views import View

_WHOLE = (False, False, 1)


def restored(out: Emitter, atom: ir.Atom, type_: ty.Type) -> ir.Atom:
    return reshaped(out, atom, type_.shape) if isinstance(type_, ty.TensorType) else atom


def existing(out: Emitter, node: Node) -> ir.Atom:
    """The node's value, from the code that is there."""
    if node.atom is not None:
        return restored(out, node.atom, node.type)
    return _applied(out, node, [existing(out, operand) for operand in node.operands])


def _applied(out: Emitter, like: Node, args: Sequence[ir.Atom]) -> ir.Atom:
    if like.op == UNITS:
        return restored(out, args[0], like.type)
    if like.op == FIELD:
        return out.unpack(args[0])[like.detail]
    return out.let(replace(like.detail, args=tuple(args)), like.type)


def row_of(out: Emitter, sequence: ir.Atom, axis: int, position: ir.Atom) -> ir.Atom:
    type_ = ir.tensor_of(sequence)
    row = ty.tensor(type_.shape[:axis] + type_.shape[axis + 1 :], type_.dtype)
    return out.prim("getitem", [sequence, position], row, index=(*[_WHOLE] * axis, "i"))


class Writer:
    """One step goes to `body`, and what all steps share goes to `out`."""

    def __init__(self, run: Run, out: Emitter) -> None:
        self.run, self.out, self.body = run, out, Emitter(out.span)
        self.count, self.t = len(run.steps), ir.Var("t", ty.INT, out.span)
        self.states = {state: ir.Var("state", state.like.type, out.span) for state in run.following}
        self.rows: dict[ir.Atom, View] = {}
        self._atoms: dict[tuple[Role, ty.Type], ir.Atom] = {}
        for role in run.roles:
            if isinstance(role, Computed) and role.like.op not in (ROW, UNITS):
                self.atom(role)

    def loop(self, collected: Sequence[Role]) -> tuple[dict[Role, ir.Atom], dict[Role, ir.Atom]]:
        """The last values of the roles that are carried, and the stacks of those `collected`."""
        out, body, span = self.out, self.body, self.out.span
        lists = [ir.Var("outputs", list_of(role.like.type), span) for role in collected]
        first = [integer(0), *map(self._initial, self.states)]
        first += [out.let(ir.Construct((), NIL), ir.type_of(items)) for items in lists]
        following = list(map(self.atom, self.run.following.values()))
        for role, items in zip(collected, lists, strict=True):
            following.append(
                body.let(ir.Construct((self.atom(role), items), CONS), ir.type_of(items))
            )
        later = body.prim("add", [self.t, integer(1)], ty.INT)
        carried, head = (*self.states.values(), *lists), Emitter(span)
        more = head.prim("less", [self.t, integer(self.count)], ty.BOOL)
        going = body.block(ir.Jump.CONTINUE, later, *following)
        test = ir.If((more,), going, Emitter(span).block(ir.Jump.BREAK, *carried))
        head.lets.append(ir.Let((), test, span))
        results = tuple(map(replace, carried))
        loop = ir.Loop(tuple(first), (self.t, *carried), head.block(ir.Jump.NONE))
        out.lets.append(ir.Let(results, loop, span))
        stacks: dict[Role, ir.Atom] = {}
        for role, items in zip(collected, results[len(self.states) :], strict=True):
            ordered = out.prim("unstack", [items], ir.type_of(items), axis=0, reverse=True)
            stacks[role] = out.prim("stack", [ordered], self._stacked(role), axis=0)
        return dict(zip(self.run.following.values(), results, strict=False)), stacks

    def mapped(self, role: Role) -> ir.Atom:
        """The stack of a role's values, in a run without states."""
        result, varying = self.atom(role), set[ir.Atom](self.rows)
        shared, each, counting = list[ir.Let](), list[ir.Let](), {self.t}
        batcher = Batcher(lambda atom: atom not in varying)
        for let in self.body.lets:
            if let.targets[0] in self.rows:
                continue
            if not counting.isdisjoint(let.expr.args):
                counting.update(let.targets)
            elif varying.isdisjoint(let.expr.args):
                shared.append(let)
            elif batcher.has_rule(let):
                each.append(let)
                varying.update(let.targets)
            else:
                counting.update(let.targets)
        if result not in varying:
            return self.loop([role])[1][role]
        self.out.lets += shared
        batcher.chunks = {row: view.as_tensor(self.out) for row, view in self.rows.items()}
        for let in each:
            batcher.batched(self.out, let)
        return self.out.let(ir.Copy((batcher.chunks[result],)), self._stacked(role))

    def atom(self, role: Role, type_: ty.Type | None = None) -> ir.Atom:
        """`type_` may have other axes of size 1."""
        key = role, type_ or role.like.type
        if key not in self._atoms:
            self._atoms[key] = self._written(*key)
        return self._atoms[key]

    def _written(self, role: Role, type_: ty.Type) -> ir.Atom:
        body, like = self.body, role.like
        if isinstance(role, Fixed):
            return restored(self.out, existing(self.out, like.bare), type_)
        if isinstance(role, Computed) and like.op == UNITS:
            return self.atom(role.operands[0], type_)
        if isinstance(role, Computed) and like.op == ROW:
            return self._row(role, type_)
        if type_ != like.type:
            return restored(body, self.atom(role), type_)
        if isinstance(role, Counter):
            value = self._counted(role.at(self.run.start), role.stride)
            dtype = ir.tensor_of(like.atom).dtype  # type: ignore[arg-type]
            return value if type_ == ty.INT else body.prim("astype", [value], type_, dtype=dtype)
        if isinstance(role, Computed):
            args = list(map(self.atom, role.operands))
            body.span = like.span
            return _applied(body, like, args)
        return self.states[role]

    def _counted(self, start: int, stride: int) -> ir.Atom:
        value: ir.Atom = self.t
        if abs(stride) != 1:
            value = self.body.prim("multiply", [value, integer(abs(stride))], ty.INT)
        if start or stride < 0:
            op = "add" if stride > 0 else "subtract"
            value = self.body.prim(op, [integer(start), value], ty.INT)
        return value

    def _row(self, role: Computed, type_: ty.Type) -> ir.Atom:
        assert isinstance(type_, ty.TensorType)
        (source, position), row = role.operands, type_.shape
        given = sequence_shape(source.like)
        length = squeezed(given)[role.like.detail]
        axes = [a for a in range(len(row) + 1) if len(squeezed(row[:a])) == role.like.detail]
        shapes = {(*row[:axis], length, *row[axis:]): axis for axis in axes}
        shape = given if given in shapes else next(iter(shapes))
        axis = shapes[shape]
        if not (isinstance(source, Fixed) and isinstance(position, Counter)):
            whole = _as_tensor(self.body, self.atom(source))
            return row_of(self.body, reshaped(self.body, whole, shape), axis, self.atom(position))
        ends = position.at(self.run.start), position.at(self.run.start + self.count - 1)
        taken = range(min(ends), max(ends) + 1, abs(position.stride))
        sequence = self._sequence(source.like, shape, axis, taken)
        backwards = position.stride < 0
        at = self._counted(self.count - 1, -1) if backwards else self.t
        found, view = row_of(self.body, sequence, axis, at), View.whole(sequence).moved(axis, 0)
        self.rows[found] = view.flip(0) if backwards else view
        return found

    def _sequence(self, node: Node, shape: Shape, axis: int, taken: range) -> ir.Atom:
        """Some rows of a node, in `shape`. A hoisted product stays last, where a layer has it."""
        out = self.out
        cut = (*shape[:axis], Dim.of(len(taken)), *shape[axis + 1 :])
        if numbers(shape) and axis < len(shape) - 1 and _is_projected(node, shape[-1]):
            source, other = _projection(node)
            width = source.shape[-1] if node.op == "matmul" else shape[-1]
            inner = self._sequence(source.bare, (*shape[:-1], width), axis, taken)
            if node.op == "reshape":
                return inner
            weight = existing(out, other)
            weight = reshaped(out, weight, shape[-1:]) if node.op == "add" else weight
            return out.prim(node.op, [inner, weight], ty.tensor(cut, ir.tensor_of(inner).dtype))
        while numbers(shape) and node.op == "reshape":
            node = node.operands[0].bare
        whole = reshaped(out, _as_tensor(out, node.atom or existing(out, node)), shape)
        if cut == shape:
            return whole
        index = (*[_WHOLE] * axis, (True, True, taken.step))
        bounds = [integer(taken.start), integer(taken.stop)]
        type_ = ty.tensor(cut, ir.tensor_of(whole).dtype)
        return out.prim("getitem", [whole, *bounds], type_, index=index)

    def _initial(self, state: Role) -> ir.Atom:
        type_ = state.like.type
        if self.run.start == 0:
            return restored(self.out, existing(self.out, state.first), type_)
        assert isinstance(type_, ty.TensorType)
        return ir.constant(np.zeros(numbers(type_.shape) or (), type_.element), "zeros")

    def _stacked(self, role: Role) -> ty.TensorType:
        assert isinstance(role.like.type, ty.TensorType)
        return ty.tensor((Dim.of(self.count), *role.like.shape), role.like.type.dtype)


def _as_tensor(out: Emitter, sequence: ir.Atom) -> ir.Atom:
    return View.whole(sequence).stacked(out).base if element_of(ir.type_of(sequence)) else sequence


def _projection(node: Node) -> tuple[Node, Node]:
    """The operand that has the rows, and the other."""
    a, b = node.operands
    return (
        (b, a) if node.op == "add" and len(squeezed(a.shape)) < len(squeezed(b.shape)) else (a, b)
    )


def _is_projected(node: Node, width: Dim) -> bool:
    """Whether this is a product with a matrix, but for biases and for reshapes of its rows."""
    while node.op in ("matmul", "add", "reshape") and node.shape[-1:] == (width,):
        source, other = _projection(node)
        if node.op == "matmul":
            return len(other.shape) == 2 and numbers(source.shape) is not None
        is_bias = other.shape[-1:] == squeezed(other.shape) == (width,)
        if node.op == "add" and not (is_bias and squeezed(source.shape) == squeezed(node.shape)):
            return False
        node = source.bare
    return False
