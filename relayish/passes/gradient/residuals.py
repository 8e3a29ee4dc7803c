"""Makes the forward code keep what the backward code reads.

Backward code is first written as if it could see every forward variable. At the edge of each
branch, loop and function, the variables from inside that it reads become a *residual*: a tuple, or
where control has several ways out a data value that also says which was taken.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from relayish.diagnostics import Span
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.prune import prune
from relayish.ops.record import Family
from relayish.passes import traits
from relayish.passes.code import Code, Invented
from relayish.passes.emit import integer


class _Substitution(walk.Renamer):
    def bind(self, var: ir.Var) -> ir.Var:
        return var


@dataclass
class Way:
    """One way out of a region: what it keeps, and backward code that finds that in `slots`."""

    exit: ir.Exit
    kept: list[ir.Var]
    slots: tuple[ir.Var, ...]
    backward: ir.Block
    constructor: ty.Constructor | None = None


@dataclass
class Residual:
    type: ty.Type
    ways: list[Way]

    def store(self, out: Code, way: Way) -> ir.Var:
        fields = tuple(way.kept)
        made = ir.Construct(fields, way.constructor) if way.constructor else ir.Pack(fields)
        return out.let(made, self.type)

    def restore(self, value: ir.Var, results: Sequence[ty.Type] | None, span: Span) -> ir.Block:
        """The backward code of the way that `value` came. `results` are what all ways yield."""
        if isinstance(self.type, ty.TupleType):
            (way,) = self.ways
            opening = [ir.Let(way.slots, ir.Unpack((value,)), span)] if way.slots else []
            return ir.Block((*opening, *way.backward.lets), way.backward.exit)
        arms = tuple(ir.Arm(ir.Destructure(w.constructor, w.slots), w.backward) for w in self.ways)
        targets = tuple(ir.Var("", type_, span) for type_ in results or ())
        exit_ = ir.Exit(ir.Jump.NONE if results is None else ir.Jump.YIELD, targets, span)
        return ir.Block((ir.Let(targets, ir.Match((value,), arms), span),), exit_)


class Forward:
    """A function's body, and the additions to it that the backward code has asked for so far.

    `depth` is how deeply each variable is nested. The body is at 1, and `shared` leaves are at 0.
    """

    def __init__(self, function: ir.Function, shared: Sequence[ir.Atom]) -> None:
        self.function = function
        self.depth: dict[ir.Atom, int] = dict.fromkeys(function.params, 1)
        self._made = traits.definitions(function.body)
        self._measure(function.body, 1)
        self.depth.update(dict.fromkeys(shared, 0))
        self._sizes: dict[ir.Atom, tuple[list[ir.Let], list[ir.Atom]]] = {}
        self._targets: dict[ir.Let, list[ir.Var]] = defaultdict(list)
        self._params: dict[ir.Let, list[ir.Var]] = defaultdict(list)
        self._passed: dict[ir.Exit, list[tuple[list[ir.Let], ir.Atom]]] = defaultdict(list)
        self._calls: dict[ir.Let, tuple[ir.Expr, ir.Var]] = {}

    def _measure(self, block: ir.Block, depth: int) -> None:
        for let in block.lets:
            self.depth.update(dict.fromkeys(walk.binders(let), depth + 1))
            self.depth.update(dict.fromkeys(let.targets, depth))
            for inner in walk.blocks_of(let.expr):
                self._measure(inner, depth + 1)

    def definition(self, value: ir.Atom) -> ir.Expr | None:
        return self._made[value].expr if value in self._made else None

    def sizes(self, tensor: ir.Atom) -> list[ir.Atom]:
        """Measured where the tensor is bound."""
        known = [size.value for size in ir.tensor_of(tensor).shape]
        if None not in known:
            return [integer(size or 0) for size in known]
        # An operand of the same shape will do, so that no work is done only to be measured.
        let = self._made.get(tensor)
        while let and traits.family(let) is Family.ELEMENTWISE and tensor not in self._sizes:
            shape = ir.tensor_of(tensor).shape
            alike = [arg for arg in let.expr.args if ir.tensor_of(arg).shape == shape]
            tensor, let = (alike[0], self._made.get(alike[0])) if alike else (tensor, None)
        if tensor not in self._sizes:
            out = Code(tensor.span)
            self._sizes[tensor] = (out.lets, out.sizes(tensor))
            for let in out.lets:
                self._made.update(dict.fromkeys(let.targets, let))
                self.depth.update(dict.fromkeys(let.targets, max(self.depth[tensor], 1)))
        return self._sizes[tensor][1]

    def stand_in(self, value: ir.Atom) -> ir.Var:
        """A second name for a value, whose cotangent is summed apart."""
        other = ir.Var("", value.type, value.span)
        if isinstance(value.type, ty.TensorType):
            self._sizes[other] = ([], self.sizes(value))
        return other

    def variable(self, name: str, type_: ty.Type, depth: int, span: Span) -> ir.Var:
        self.depth[var := ir.Var(name, type_, span)] = depth
        return var

    def give(self, exit_: ir.Exit, out: Code, value: ir.Atom) -> None:
        """Have an exit pass one more value, which `out` computes."""
        self._passed[exit_].append((out.lets, value))

    def target(self, let: ir.Let, name: str, type_: ty.Type, depth: int) -> ir.Var:
        self._targets[let].append(var := self.variable(name, type_, depth, let.span))
        return var

    def tape(self, loop: ir.Let, type_: ty.Type, depth: int) -> ir.Var:
        """A new parameter for a loop: a list that starts empty."""
        self._params[loop].append(var := self.variable("tape", type_, depth + 1, loop.span))
        return var

    def recording(self, call: ir.Let, instead: ir.Expr, residual: ty.Type, depth: int) -> ir.Var:
        """Have another call made `instead`, which also returns a residual."""
        if call not in self._calls:
            self._calls[call] = (instead, self.variable("residual", residual, depth, call.span))
        return self._calls[call][1]

    def residual(
        self,
        ways: Sequence[tuple[ir.Exit, ir.Block]],
        depth: int,
        name: str,
        data: Invented | None = None,
    ) -> Residual:
        """What the backward code of each exit needs of the variables deeper than `depth`."""
        closed = [self._closed(exit_, block, depth) for exit_, block in ways]
        if len(closed) == 1 and data is None:
            return Residual(ty.TupleType(tuple(map(ir.type_of, closed[0].kept))), closed)
        data = data or Invented(name)
        for way in closed:
            label = f"{data.type.data.name}{len(data.constructors)}"
            way.constructor = data.add(label, [ir.type_of(var) for var in way.kept])
        return Residual(data.type, closed)

    def _closed(self, exit_: ir.Exit, block: ir.Block, depth: int) -> Way:
        block = replace(block, lets=_without_dead_code(block))
        again, kept = walk.Renamer(), []
        opening: list[ir.Let] = []

        def provide(var: ir.Atom, level: int) -> None:
            if self.depth.get(var, 0) <= depth or var in again.mapping:
                return
            assert isinstance(var, ir.Var)
            if level < _LONGEST_VIEW and self._is_remade(var, depth):
                for arg in self._made[var].expr.args:
                    provide(arg, level + 1)
                opening.extend(again.let(self._made[var]))
            else:
                kept.append(var)
                again.bind(var)

        for var in walk.free_vars(block):
            provide(var, 0)
        block = _Substitution(again.mapping).block(block)
        slots = tuple(slot for slot in again.atoms(kept) if isinstance(slot, ir.Var))
        return Way(exit_, kept, slots, ir.Block((*opening, *block.lets), block.exit))

    def _is_remade(self, var: ir.Atom, depth: int) -> bool:
        """A view costs nothing to make again, and keeping one would copy it."""
        if var in self._made and traits.is_op(self._made[var].expr, "transpose"):
            return True
        return self.is_invariant(var, depth)

    def is_invariant(self, var: ir.Atom, depth: int) -> bool:
        """Whether a value is from no deeper than `depth`, or only a view of such values."""
        return self._is_outer_view(var, depth, _LONGEST_VIEW)

    def _is_outer_view(self, var: ir.Atom, depth: int, steps: int) -> bool:
        if self.depth.get(var, 0) <= depth:
            return True
        if (let := self._made.get(var)) is None or not steps:
            return False
        free = isinstance(let.expr, ir.Pack | ir.Unpack) or traits.is_op(let.expr, "shape")
        free |= traits.family(let) is Family.VIEW
        return free and all(self._is_outer_view(arg, depth, steps - 1) for arg in let.expr.args)

    def rewritten(self) -> ir.Block:
        return self._block(self.function.body, self.function.params)

    def _measured(self, bound: Sequence[ir.Var]) -> list[ir.Let]:
        return [let for var in bound if var in self._sizes for let in self._sizes[var][0]]

    def _block(self, block: ir.Block, bound: Sequence[ir.Var]) -> ir.Block:
        lets = self._measured(bound)
        for let in block.lets:
            lets += [*self._let(let), *self._measured(let.targets)]
        exit_, passed = block.exit, self._passed.get(block.exit, [])
        out, args = Code(exit_.span), (*exit_.args, *(value for _, value in passed))
        if exit_.jump is ir.Jump.RETURN and passed:
            args = (out.pack(args),)
        lets += [*(let for made, _ in passed for let in made), *out.lets]
        return ir.Block(tuple(lets), replace(exit_, args=args))

    def _let(self, let: ir.Let) -> list[ir.Let]:
        expr, out = let.expr, Code(let.span)
        targets = (*let.targets, *self._targets.get(let, ()))
        if let in self._calls:
            instead, residual = self._calls[let]
            targets = (*targets, residual)
            both = ty.TupleType(tuple(map(ir.type_of, targets)))
            expr = ir.Unpack((out.let(instead, both),))
        elif isinstance(expr, ir.If):
            expr = ir.If(expr.args, self._block(expr.then, ()), self._block(expr.otherwise, ()))
        elif isinstance(expr, ir.Match):
            arms = [
                replace(a, body=self._block(a.body, walk.pattern_vars(a.pattern)))
                for a in expr.arms
            ]
            expr = ir.Match(expr.args, tuple(arms))
        elif isinstance(expr, ir.Loop):
            tapes = self._params.get(let, [])
            args = (*expr.args, *(out.nil(ir.type_of(tape)) for tape in tapes))
            expr = ir.Loop(args, (*expr.params, *tapes), self._block(expr.body, expr.params))
        return [*out.lets, ir.Let(targets, expr, let.span)]


_LONGEST_VIEW = 8


def _without_dead_code(block: ir.Block) -> tuple[ir.Let, ...]:
    """Backward code cannot fail where the forward code did not, so all of it may be dropped."""
    leaving = ir.Block(block.lets, replace(block.exit, jump=ir.Jump.RETURN))
    return prune(leaving, lambda let: True).lets
