"""Local clean-up: constants fold, equal operations are shared, known branches and closures are
taken, values that a loop never changes leave it, and dead code goes.

It also gives code one normal shape. Where only one side of a branch goes on, what follows moves
into that side, so a guard and a nested `if` look alike to later passes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.boundary.convert import pack
from relayish.boundary.pairs import holds_complex
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import ONE
from relayish.ir.lists import CONS, NIL
from relayish.ir.prune import prune
from relayish.ops.folding import fold
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer

_DEEPEST_SINK = 12
_MOST_ITEMS = 24  # of a list that counts as known


def simplify(program: ir.Program) -> ir.Program:
    return walk.reachable(walk.map_functions(program, simplify_function))


def simplify_function(function: ir.Function) -> ir.Function:
    function = _Simplifier().function(function)
    return replace(function, body=prune(function.body, traits.is_pure))


class _Simplifier(walk.Renamer):
    def __init__(self) -> None:
        super().__init__()
        self.made: dict[ir.Atom, ir.Expr] = {}
        self.seen: dict[Hashable, tuple[ir.Atom, ...]] = {}
        self.depth = 0

    def block(self, block: ir.Block) -> ir.Block:
        count = len(self.seen)
        self.depth += 1
        out: list[ir.Let] = []
        exit_ = self.splice(block, out)
        self.depth -= 1
        while len(self.seen) > count:
            self.seen.popitem()
        return ir.Block(tuple(out), exit_)

    def expr(self, expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Match):
            return super().expr(expr)
        # Inside an arm, the subject is known to be what the pattern says.
        (subject,), arms = self.atoms(expr.args), []
        for arm in expr.arms:
            pattern, before = self.pattern(arm.pattern), self.made.get(subject)
            if isinstance(pattern, ir.Destructure) and pattern.constructor is not None:
                if all(isinstance(field, ir.Var) for field in pattern.fields):
                    self.made[subject] = ir.Construct(pattern.fields, pattern.constructor)  # type: ignore[arg-type]
            arms.append(ir.Arm(pattern, self.block(arm.body)))
            self.made.pop(subject, None)
            self.made.update({subject: before} if before else {})
        return ir.Match((subject,), tuple(arms))

    def splice(self, block: ir.Block, out: list[ir.Let]) -> ir.Exit:
        for position, let in enumerate(block.lets):
            if not walk.blocks_of(let.expr):
                self.plain(let, out)
            elif isinstance(let.expr, ir.Loop):
                if not self.loop(let, let.expr, out):
                    return ir.Exit(ir.Jump.NONE, (), let.span)
            elif (taken := self.known_branch(let.expr, out)) is not None:
                exit_ = self.splice(taken, out)
                if exit_.jump is not ir.Jump.YIELD:
                    return exit_
                self.alias(let.targets, exit_.args, let, out)
            elif self.depth < _DEEPEST_SINK and (sunk := _sunk(block, position)):
                return self.splice(sunk, out)
            else:
                expr = self.expr(let.expr)
                if all(not b.lets and b.exit.jump is ir.Jump.YIELD for b in walk.blocks_of(expr)):
                    if not let.targets:
                        continue
                out.append(ir.Let((), expr, let.span))
                if not walk.arrivals(out[-1]):
                    return ir.Exit(ir.Jump.NONE, (), let.span)
                out[-1] = ir.Let(tuple(map(self.bind, let.targets)), expr, let.span)
        return self.exit(block.exit)

    def alias(
        self, targets: Sequence[ir.Var], values: Sequence[ir.Atom], at: ir.Let, out: list[ir.Let]
    ) -> None:
        for target, value in zip(targets, values, strict=True):
            if traits.narrows(ir.type_of(value), ir.type_of(target)) or _gains_a_one(value, target):
                out.append(ir.Let((new := self.bind(target),), ir.Copy((value,)), at.span))
                if isinstance(self.made.get(value), ir.Construct) and traits.is_pure(out[-1]):
                    self.made[new] = self.made[value]
            else:
                self.mapping[target] = value

    def known_branch(self, expr: ir.Expr, out: list[ir.Let]) -> ir.Block | None:
        subject = self.atom(expr.args[0])
        if isinstance(expr, ir.If):
            return (
                (expr.then if subject.value else expr.otherwise)
                if isinstance(subject, ir.Const)
                else None
            )
        assert isinstance(expr, ir.Match)
        made = self.made.get(subject)
        if not isinstance(subject, ir.Const) and not isinstance(made, ir.Construct):
            return None
        for arm in expr.arms:
            pattern = arm.pattern
            if isinstance(pattern, ir.Destructure) and isinstance(made, ir.Construct):
                if pattern.constructor is made.constructor:
                    at = ir.Let((), expr, pattern.span)
                    self.alias(walk.pattern_vars(pattern), made.args, at, out)
                    return arm.body
            elif isinstance(pattern, ir.Wildcard) or pattern.value == subject.value:  # type: ignore[union-attr]
                return arm.body
        return None

    def loop(self, let: ir.Let, loop: ir.Loop, out: list[ir.Let]) -> bool:
        """False if control never comes out of it."""
        again = list(walk.exits(loop.body, ir.Jump.CONTINUE))
        moving = [i for i, p in enumerate(loop.params) if any(e.args[i] is not p for e in again)]
        first, body = self.atoms(loop.args), loop.body
        if len(moving) < len(loop.params):
            fixed = [i for i in range(len(first)) if i not in moving]
            self.alias([loop.params[i] for i in fixed], [first[i] for i in fixed], let, out)

            def narrowed(block: ir.Block) -> ir.Block:
                args = tuple(block.exit.args[i] for i in moving)
                return ir.Block(block.lets, replace(block.exit, args=args))

            body = walk.map_exits(body, [ir.Jump.CONTINUE], narrowed)
        params = tuple(self.bind(loop.params[i]) for i in moving)
        expr = ir.Loop(tuple(first[i] for i in moving), params, self.block(body))
        leaving = walk.exits(expr.body, ir.Jump.BREAK, ir.Jump.CONTINUE)
        if not again and [*leaving] == [expr.body.exit]:
            out += expr.body.lets
            self.alias(let.targets, expr.body.exit.args, let, out)
            return True
        ends = any(walk.exits(expr.body, ir.Jump.BREAK))
        out.append(ir.Let(tuple(map(self.bind, let.targets)) if ends else (), expr, let.span))
        return ends

    def plain(self, let: ir.Let, out: list[ir.Let]) -> None:
        expr = self.expr(let.expr)
        made = self.made.get(expr.args[0]) if expr.args else None
        if isinstance(expr, ir.Copy):
            return self.alias(let.targets, expr.args, let, out)
        if isinstance(expr, ir.Unpack) and isinstance(made, ir.Pack):
            return self.alias(let.targets, made.args, let, out)
        if isinstance(expr, ir.Apply) and isinstance(made, ir.Closure):
            expr = ir.Call(made.args + expr.args[1:], made.function)
        if made is not None and traits.is_op(expr, "reshape") and traits.is_op(made, "reshape"):
            if all(size.value is not None for size in ir.tensor_of(made.args[0]).shape):
                if self.constant(made.args[1]) is not None:
                    expr = replace(expr, args=(made.args[0], expr.args[1]))
        if isinstance(expr, ir.Prim) and (value := self.fold(let, expr, out)) is not None:
            return self.alias(let.targets, [value], let, out)
        key = _key(expr, let)
        if key in self.seen:
            return self.alias(let.targets, self.seen[key], let, out)
        targets = tuple(map(self.bind, let.targets))
        out.append(ir.Let(targets, expr, let.span))
        if isinstance(expr, ir.Unpack):
            if made is not None and traits.is_op(made, "shape"):
                for old, size in zip(let.targets, ir.tensor_of(made.args[0]).shape, strict=True):
                    if size.value is not None:
                        self.mapping[old] = integer(size.value)
        else:
            self.made[targets[0]] = expr
        if key is not None:
            self.seen[key] = self.atoms(let.targets)
        return None

    def fold(self, let: ir.Let, expr: ir.Prim, out: list[ir.Let]) -> ir.Atom | None:
        result, first = ir.type_of(let.targets[0]), expr.args[0]
        made = self.made.get(first)
        if expr.op == "astype" and ir.tensor_of(first).dtype == expr.attrs["dtype"]:
            return first
        if expr.op == "getitem" and isinstance(made, ir.Construct) and made.args:
            if ir.stored_of(expr.args[1]) == 0:
                return made.args[0]
        if expr.op == "unstack" and made is not None and traits.is_op(made, "unstack"):
            twice = expr.attrs["reverse"] and made.attrs["reverse"]  # type: ignore[attr-defined]
            if twice and made.args[0].type == result:
                return made.args[0]
        if expr.op == "unstack" and made is not None and traits.is_op(made, "stack"):
            same = ir.type_of(made.args[0]) == result and not expr.attrs["reverse"]
            if same and all(size.value is not None for size in ty.dims_in(result)):
                return made.args[0]
        if expr.op == "stack" and made is not None and traits.is_op(made, "unstack"):
            rows = made.args[0].type == result and not made.attrs["reverse"]  # type: ignore[attr-defined]
            if rows and all(size.value is not None for size in ty.dims_in(ir.type_of(first))):
                return made.args[0]
        if expr.op in ("reshape", "broadcast_to") and self.constant(expr.args[1]) is not None:
            if ir.type_of(first) == result and not any(d.value is None for d in ty.dims_in(result)):
                return first
        items = (
            known_items(first, self.made.get) if expr.op in ("unstack", "stack", "len") else None
        )
        if items and expr.op == "unstack":
            return self.reversed(items, result, let, out) if expr.attrs["reverse"] else first
        if items and expr.op == "len":
            return integer(len(items))
        if items and len(items) == 1 and isinstance((only := items[0]).type, ty.TensorType):
            item, new = ir.tensor_of(only), Emitter(let.span)
            row = new.prim(
                "getitem", [only], ty.tensor((ONE, *item.shape), item.dtype), index=(None,)
            )
            out += new.lets
            return row
        if expr.op == "shape":
            sizes = [size.value for size in ir.tensor_of(first).shape]
            return None if None in sizes else self.emit(tuple(map(np.int64, sizes)), "", let, out)  # type: ignore[arg-type]
        values = [self.constant(arg) for arg in expr.args]
        if any(value is None for value in values) or expr.op == "prepack":
            return None
        tensors = list(ty.parts(result))
        if holds_complex(result) or not all(
            isinstance(t, ty.TupleType | ty.TensorType) for t in tensors
        ):
            return None
        sizes = [size.value for size in ty.dims_in(result)]
        shapes = ([d.value or 0 for d in t.shape] for t in tensors if isinstance(t, ty.TensorType))
        count = sum(map(math.prod, shapes))
        value = None if None in sizes else fold(expr.op, values, expr.attrs, count, result=result)
        parts: Any = value if isinstance(value, tuple) else [value]
        if value is None or [n for part in parts for n in part.shape] != sizes:
            return None
        return self.emit(value, getattr(first, "name", "") or "constant", let, out)

    def reversed(
        self, items: list[ir.Atom], type_: ty.Type, at: ir.Let, out: list[ir.Let]
    ) -> ir.Var:
        whole = (new := Emitter(at.span)).let(ir.Construct((), NIL), type_)
        for item in items:
            whole = new.let(ir.Construct((item, whole), CONS), type_)
        self.made.update((let.targets[0], let.expr) for let in new.lets)
        out += new.lets
        return whole

    def constant(self, atom: ir.Atom) -> Any:
        if not isinstance(atom, ir.Var):
            return ir.stored_of(atom)
        made = self.made.get(atom)
        if isinstance(made, ir.Pack) and not any(isinstance(arg, ir.Var) for arg in made.args):
            return pack(None, [self.constant(arg) for arg in made.args])
        return None

    def emit(self, value: Any, name: str, at: ir.Let, out: list[ir.Let]) -> ir.Atom:
        if not isinstance(value, tuple):
            return ir.constant(value, name, at.span)
        fields = tuple(ir.constant(part, name, at.span) for part in value)
        var = ir.Var("", ty.TupleType(tuple(map(ir.type_of, fields))), at.span)
        self.made[var] = ir.Pack(fields)
        out.append(ir.Let((var,), self.made[var], at.span))
        return var


def known_items(items: ir.Atom, made: Callable[[ir.Atom], ir.Expr | None]) -> list[ir.Atom] | None:
    found: list[ir.Atom] = []
    while isinstance(cell := made(items), ir.Construct):
        if cell.constructor is not CONS or len(found) == _MOST_ITEMS:
            return found if cell.constructor is NIL else None
        found.append(cell.args[0])
        items = cell.args[1]
    return None


def _gains_a_one(value: ir.Atom, target: ir.Var) -> bool:
    """A size that was open must not become a known 1, which would start to broadcast."""
    pairs = zip(ty.dims_in(ir.type_of(value)), ty.dims_in(ir.type_of(target)), strict=False)
    return any(given == 1 and wanted != 1 for given, wanted in pairs)


def _key(expr: ir.Expr, let: ir.Let) -> Hashable:
    if not isinstance(expr, ir.Prim | ir.Unpack) or traits.has_effect(expr):
        return None
    args = tuple(
        (a.value.dtype, a.value.tobytes()) if isinstance(a, ir.Const) else a for a in expr.args
    )
    if isinstance(expr, ir.Unpack):
        return args
    return expr.op, args, repr(expr.attrs) if expr.attrs else ""


def _sunk(block: ir.Block, position: int) -> ir.Block | None:
    """The block from `position` on, with its end moved into the only side that reaches it."""
    let, exit_ = block.lets[position], block.exit
    sides = walk.blocks_of(let.expr)
    leaves = any(b.exit.jump not in (ir.Jump.YIELD, ir.Jump.RAISE) for b in sides)
    if not leaves or len(walk.arrivals(let)) != 1 or exit_.jump is ir.Jump.YIELD:
        return None

    def extended(side: ir.Block) -> ir.Block:
        if side.exit.jump is not ir.Jump.YIELD:
            return side
        pairs = zip(let.targets, side.exit.args, strict=True)
        copies = tuple(ir.Let((target,), ir.Copy((value,)), let.span) for target, value in pairs)
        return ir.Block(side.lets + copies + block.lets[position + 1 :], exit_)

    moved = walk.map_blocks(replace(let, targets=()), extended)
    return ir.Block((moved,), ir.Exit(ir.Jump.NONE, (), let.span))
