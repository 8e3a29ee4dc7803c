"""Runs a program on symbolic tensors, which writes its dataflow graph.

Calls and function values are resolved on the way. A block gives the way that it ended as a value,
so `break`, `continue` and `return` need nothing from the target but branches and loops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from relayish.formats.exporting import lists, loops, values
from relayish.formats.exporting.branches import Failure, branch, is_case, variant, without
from relayish.formats.exporting.calls import RECURRENT, Call, title_of
from relayish.formats.exporting.graph import Tensor, next_serial
from relayish.formats.exporting.loops import BREAK, CONTINUE, RETURN, YIELD
from relayish.formats.exporting.operators import operate, spec_of
from relayish.formats.exporting.readers import Readers
from relayish.formats.exporting.report import Outcome
from relayish.formats.exporting.tensors import Tensors
from relayish.formats.exporting.values import Seq, Value, Variant
from relayish.formats.exporting.writer import Declined, sharpest
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL
from relayish.ops.record import Family
from relayish.passes import traits
from relayish.passes.forms.flatten import flatten, is_composite

Ending = Variant | Failure
_TAGS = {
    ir.Jump.YIELD: YIELD, ir.Jump.BREAK: BREAK, ir.Jump.CONTINUE: CONTINUE, ir.Jump.RETURN: RETURN,
}  # fmt: skip


class Walker:
    """With `fuse` false, no recurrent layer is offered to the target."""

    def __init__(self, g: Tensors, program: ir.Program, fuse: bool) -> None:
        self.g, self.program, self.fuse = g, program, fuse
        self.outcomes: dict[ir.Let, Outcome] = {}
        self._env: dict[ir.Atom, Value] = {}
        self._calls: list[ir.Function] = []
        self._forced: dict[ir.Let, int] = {}
        self._readers = Readers()
        self._opened: dict[ir.Function, ir.Program] = {}
        self._closures: list[tuple[str, int]] = []

    def run(self, args: Sequence[Value]) -> Value:
        main = self.program.main
        result = ir.Var("", main.result)
        return self._call(ir.Let((result,), ir.Call((), main.name), main.span), main.name, args)

    def _value(self, atom: ir.Atom) -> Value:
        if atom not in self._env and not isinstance(atom, ir.Var):
            self._env[atom] = self.g.constant(ir.stored_of(atom), name=getattr(atom, "name", ""))
        return self._env[atom]

    def _bind(self, targets: Sequence[ir.Var], given: Sequence[Value]) -> None:
        self._env.update(zip(targets, given, strict=True))

    def _block(self, block: ir.Block) -> Ending:
        """What follows a branch that may have left the block runs under a branch of its own.

        Those branches stand in a row, so that nesting does not grow with the length of the block.
        """
        g, (ending, done, names) = self.g, self._stretch(block, 0)
        while names is not None and isinstance(ending, Variant):
            going, place, before = ending, done, names

            def onward(
                going: Variant = going, place: int = place, before: Sequence[ir.Var] = before
            ) -> Ending:
                nonlocal done, names
                self._bind(before, going.cases[YIELD])
                rest, done, names = self._stretch(block, place)
                return rest

            ending = branch(
                g, is_case(g, going, YIELD), onward, functools.partial(without, g, going, YIELD)
            )
            if isinstance(ending, Variant) and YIELD not in ending.cases:
                break
        return ending

    def _stretch(self, block: ir.Block, start: int) -> tuple[Ending, int, Sequence[ir.Var] | None]:
        """Run to the end, or until control may have left; then the named values are yielded."""
        for position in range(start, len(block.lets)):
            let = block.lets[position]
            self.g.span = let.span
            if not walk.blocks_of(let.expr):
                if isinstance(failure := self._plain(let), Failure):
                    return failure, position, None
                continue
            ending = (
                self._loop(let, let.expr) if isinstance(let.expr, ir.Loop) else self._choose(let)
            )
            if isinstance(ending, Failure) or YIELD not in ending.cases:
                return ending, position, None
            self._bind(let.targets, ending.cases[YIELD])
            if len(ending.cases) > 1:
                later = set(walk.operands(ir.Block(block.lets[position + 1 :], block.exit)))
                names = [v for old in block.lets[: position + 1] for v in old.targets if v in later]
                cases = ending.cases | {YIELD: tuple(map(self._value, names))}
                return replace(ending, cases=cases), position + 1, names
        exit_ = block.exit
        if exit_.jump not in _TAGS:
            return Failure(exit_.message), 0, None
        return variant(self.g, _TAGS[exit_.jump], *map(self._value, exit_.args)), 0, None

    def _plain(self, let: ir.Let) -> Failure | None:
        g, expr, args = self.g, let.expr, list(map(self._value, let.expr.args))
        if isinstance(expr, ir.Unpack):
            self._bind(let.targets, args[0])
            return None
        type_, mark = ir.type_of(let.targets[0]), next_serial()
        match expr:
            case ir.Prim():
                value = operate(g, expr, args, type_)
            case ir.Call():
                value = self._call(let, expr.function, args)
            case ir.Apply():
                value = self._apply(let, args[0], args[1:])
            case ir.Closure():
                key = (expr.function, len(args))
                self._closures += [] if key in self._closures else [key]
                value = variant(g, self._closures.index(key), *args)
            case ir.Construct() if expr.constructor in (NIL, CONS):
                value = replace(args[1], front=(args[0], *args[1].front)) if args else Seq()
            case ir.Construct():
                value = variant(g, expr.constructor.tag, *args)
            case ir.Copy():
                value = self._narrowed(args[0], type_)
            case _:
                value = tuple(args)
        if isinstance(value, Tensor) and value.serial > mark:
            value.shape = sharpest(value.shape, spec_of(type_).shape)
        self._env[let.targets[0]] = value
        return value if isinstance(value, Failure) else None

    def _narrowed(self, value: Value, type_: ty.Type) -> Value:
        """A reshape checks the sizes that the type fixes."""
        if not isinstance(value, Tensor):
            return value
        shape = sharpest(value.shape, spec_of(type_).shape)
        if shape == value.shape:
            return value
        sizes = [self.g.size(value, axis) if n is None else n for axis, n in enumerate(shape)]
        return self.g.reshape(value, sizes)

    def _apply(self, let: ir.Let, closure: Variant, args: Sequence[Value]) -> Value:
        g, tag = self.g, min(closure.cases)
        return branch(
            g,
            is_case(g, closure, tag),
            lambda: self._call(let, self._closures[tag][0], [*closure.cases[tag], *args]),
            lambda: self._apply(let, without(g, closure, tag), args),
        )

    def _call(self, let: ir.Let, name: str, args: Sequence[Value]) -> Value:
        program, function = self.program, self.program.functions[name]
        if function in self._calls:
            title = function.title or function.name
            hint = "loops and recursion along a list can be exported; a .rly file holds any model"
            raise self.g.refuse(f"this recursion of `{title}`, which is not a simple chain", hint)
        if is_composite(function):
            call = Call.of(
                function, args, let, functools.partial(self._readers.is_read, let.targets[0])
            )
            if (value := self._fused(let, call)) is not None:
                return value
            if function not in self._opened:
                alone = ir.Program(program.functions, name)
                self._opened[function] = flatten(alone, lambda f: f.name != name, derived=())
            self.program = self._opened[function]
        callee = self.program.functions[name]
        self._readers.note(callee)
        self._bind(callee.params, args)
        self._calls.append(function)
        ending = self._block(callee.body)
        self._calls.pop()
        self.program, self.g.span = program, let.span
        return ending if isinstance(ending, Failure) else ending.cases[RETURN][0]

    def _fused(self, let: ir.Let, call: Call) -> Value | None:
        g, value, why = self.g, None, ""
        try:
            if call.name not in RECURRENT or self.fuse:
                if call.name not in g.target.composites:
                    raise Declined(f"{g.target.name} has no fused {call.name.upper()}")
                value = g.target.composites[call.name](g, call)
        except Declined as cause:
            why = str(cause)
        if call.name in RECURRENT:
            written = g.target.loop if value is None else call.written
            self.outcomes[let] = Outcome(
                title_of(call.function), let.span, written, why, tuple(call.warnings)
            )
        return value

    def _test(self, expr: ir.Expr, side: int) -> Tensor:
        """Whether a side is taken, given that none before it is. The last is never asked."""
        g, subject = self.g, self._value(expr.args[0])
        if not isinstance(expr, ir.Match):
            test: Tensor = subject
            return test
        pattern = expr.arms[side].pattern
        if isinstance(pattern, ir.Const):
            return g.each("equal", subject, self._value(pattern))
        if not isinstance(pattern, ir.Destructure) or pattern.constructor is None:
            return g.constant(True)
        if isinstance(subject, Seq):
            some = lists.has_items(g, subject)
            return some if pattern.constructor is CONS else g.each("logical_not", some)
        return is_case(g, subject, pattern.constructor.tag)

    def _side(self, expr: ir.Expr, side: int) -> Ending:
        pattern = expr.arms[side].pattern if isinstance(expr, ir.Match) else None
        if isinstance(pattern, ir.Destructure) and pattern.constructor and pattern.fields:
            subject = self._value(expr.args[0])
            if isinstance(subject, Seq):
                fields = lists.head_and_tail(self.g, subject) if subject != Seq() else None
            else:
                fields = subject.cases.get(pattern.constructor.tag)
            if fields is None:
                return Failure("no case of this match fits")
            self._bind(walk.pattern_vars(pattern), fields)
        return self._block(walk.blocks_of(expr)[side])

    def _choose(self, let: ir.Let, side: int = 0) -> Ending:
        if let in self._forced or side == len(walk.blocks_of(let.expr)) - 1:
            return self._side(let.expr, self._forced.get(let, side))
        then = functools.partial(self._side, let.expr, side)
        otherwise = functools.partial(self._choose, let, side + 1)
        ending: Ending = branch(self.g, self._test(let.expr, side), then, otherwise)
        return ending

    def _loop(self, let: ir.Let, loop: ir.Loop) -> Ending:
        g, state = self.g, list(map(self._value, loop.args))
        steps, ending = self._steps(loop), None
        # A list of layers of different sizes fits no tensor, so its passes are written out.
        ragged = any(isinstance(value, Seq) and values.is_ragged(g, value) for value in state)
        while ragged and ending is None:
            if steps.leave is None or (go := steps.test(state)).value is None:
                break
            made = steps.step(state) if go.value else steps.leave(state)
            if isinstance(made, Failure) or CONTINUE not in made.cases:
                ending = made
            elif len(made.cases) > 1:
                raise g.refuse("an early exit from a loop over items that differ in shape")
            else:
                state = list(made.cases[CONTINUE])
        if ending is None:
            ending, repeats = loops.loop(g, state, steps)
            if repeats and not any(f.attrs.get("composite") in RECURRENT for f in self._calls):
                self.outcomes[let] = Outcome.of_loop(let, loop, g.target.loop, self.fuse)
        if isinstance(ending, Failure) or BREAK not in ending.cases:
            return ending
        cases = {YIELD if key == BREAK else key: fields for key, fields in ending.cases.items()}
        if len(cases) == 1:
            return variant(g, YIELD, *cases[YIELD])
        return Variant(g.each("where", is_case(g, ending, BREAK), YIELD, ending.tag), cases)

    def _steps(self, loop: ir.Loop) -> loops.Steps:
        lets = loop.body.lets
        position, staying = _head(loop.body) or (None, 0)

        def running(side: int) -> Callable[[loops.State], Ending]:
            def run(state: loops.State) -> Ending:
                self._bind(loop.params, state)
                self._forced.update({} if position is None else {lets[position]: side})
                return self._block(loop.body)

            return run

        def test(state: loops.State) -> Tensor:
            if position is None:
                return self.g.constant(True)
            self._bind(loop.params, state)
            for let in lets[:position]:
                self._plain(let)
            first = self._test(lets[position].expr, 0)
            return self.g.each("logical_not", first) if staying else first

        return loops.Steps(
            running(staying), test, None if position is None else running(1 - staying)
        )


def _head(body: ir.Block) -> tuple[int, int] | None:
    """The place of a branch that ends the loop before any real work, and its side that goes on."""
    for position, let in enumerate(body.lets):
        if len(sides := walk.blocks_of(let.expr)) == 2:
            stays = [any(walk.exits(side, ir.Jump.YIELD, ir.Jump.CONTINUE)) for side in sides]
            return (position, stays.index(True)) if sum(stays) == 1 else None
        if sides or isinstance(let.expr, ir.Call | ir.Apply):
            break
        if traits.family(let) is Family.CONTRACTION:
            break
    return None
