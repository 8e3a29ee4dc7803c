"""Runs core and loop-form programs on a frame stack of its own. A tail call takes no frame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relayish import limits
from relayish.boundary.convert import pack
from relayish.diagnostics import Error, Span, error
from relayish.interp import allocations, liveness
from relayish.interp.operators import conform, evaluate
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import fields_of, make
from relayish.ops.mapping import ITEM
from relayish.ops.record import Fault


@dataclass(frozen=True, slots=True)
class Closure:
    function: ir.Function
    given: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"<function {self.function.title or self.function.name}>"


@dataclass(slots=True, eq=False)
class Frame:
    """`blocks` holds, for each open block around the current one, where to go on after it."""

    function: ir.Function
    env: dict[ir.Atom, Any]
    block: ir.Block
    position: int = 0
    blocks: list[tuple[ir.Block, int]] = field(default_factory=list)

    @property
    def current(self) -> ir.Let | ir.Exit:
        lets = self.block.lets
        return lets[self.position] if self.position < len(lets) else self.block.exit


class Observer:
    """What a debugger implements. While one is attached, tail calls keep their frames."""

    def before(self, machine: Machine, step: ir.Let | ir.Exit) -> None:
        """`step` is about to run in `machine.frames[-1]`."""

    def after(self, machine: Machine, let: ir.Let, args: Sequence[Any], result: Any) -> None:
        """An operator has run."""


class Machine:
    """After an error, `frames` still holds the stack, with the failing frame last."""

    def __init__(self, program: ir.Program, observer: Observer | None = None) -> None:
        self.program, self.observer = program, observer
        self.frames: list[Frame] = []
        self._checks_sizes, self._tail_calls, self._bytes = _survey(program)
        self._last_uses = _last_uses(program)
        self._deepest, self._most_bytes = limits.INTERPRETED_DEPTH.value, limits.MEMORY.value

    def run(self, args: Sequence[Any]) -> Any:
        self.frames = []
        try:
            with np.errstate(all="ignore"):
                self._enter(self.program.main, args)
                return self._loop()
        except Fault as fault:
            raise self._failure(fault.code, fault.message) from None
        except MemoryError:
            del self.frames[:-50]  # to have room for the report
            raise self._failure("limit", "there is not enough memory for this") from None

    def _failure(self, code: str, message: str) -> Error:
        frames = self.frames
        places: list[tuple[str, Span]] = [
            (f.function.title or f.function.name, f.current.span) for f in frames[-50:]
        ]
        steps = [f"in {places[-1][0]}"]
        steps += dict.fromkeys(
            f"called from {n} ({s.short_file}:{s.line})" for n, s in places[-2::-1]
        )
        notes = [", ".join(steps[:8])] if steps[1:] else []
        notes += [note for frame in frames for note in _items(frame)][:-5:-1]
        return error(code, message, places[-1][1], notes=notes)

    def _enter(self, function: ir.Function, args: Sequence[Any]) -> None:
        if len(self.frames) > self._deepest:
            message = f"calls are nested more than {self._deepest:,} deep"
            raise Fault("limit", f"{message} ({limits.INTERPRETED_DEPTH.advice})")
        self.frames.append(frame := Frame(function, {}, function.body))
        self._bind(frame.env, function.params, args)

    def _bind(
        self, env: dict[ir.Atom, Any], targets: Sequence[ir.Var], values: Sequence[Any]
    ) -> None:
        for target, value in zip(targets, values, strict=True):
            env[target] = value
            if self._checks_sizes:
                conform(value, target.type)

    def _loop(self) -> Any:
        frames, observer = self.frames, self.observer
        while True:
            frame = frames[-1]
            env, step = frame.env, frame.current
            if observer is not None:
                observer.before(self, step)
            atoms = step.expr.args if type(step) is ir.Let else step.args  # type: ignore[union-attr]
            args = [env[a] if type(a) is ir.Var else a.value for a in atoms]  # type: ignore[union-attr]
            if type(step) is ir.Let:
                self._step(frame, step, args)
            elif step.jump is not ir.Jump.RETURN:  # type: ignore[union-attr]
                self._jump(frame, step, args)  # type: ignore[arg-type]
            elif len(frames) == 1:
                conform(args[0], frame.function.result)
                return args[0]
            else:
                frames.pop()
                self._finish(frames[-1], args)

    def _finish(self, frame: Frame, values: Sequence[Any]) -> None:
        self._bind(frame.env, frame.block.lets[frame.position].targets, values)
        if self.observer is None:  # A debugger shows dead values too.
            for var in self._last_uses[frame.block][frame.position]:
                del frame.env[var]
        frame.position += 1

    def _step(self, frame: Frame, let: ir.Let, args: list[Any]) -> None:
        expr = let.expr
        if type(expr) is ir.Prim:
            if (needed := self._bytes.get(let, 0)) is None:
                needed = allocations.bytes_given(let, args)
            if needed > self._most_bytes:
                message = f"there is not enough memory for this: it needs {needed:,} bytes"
                raise Fault("limit", f"{message} ({limits.MEMORY.advice})")
            result = evaluate(let, args)
            if self.observer is not None:
                self.observer.after(self, let, args, result)
            self._finish(frame, (result,))
        elif type(expr) is ir.If:
            _descend(frame, expr.then if args[0] else expr.otherwise)
        elif type(expr) is ir.Match:
            for arm in expr.arms:
                bound: dict[ir.Var, Any] = {}
                if _matches(arm.pattern, args[0], bound):
                    self._bind(frame.env, list(bound), list(bound.values()))
                    return _descend(frame, arm.body)
            raise Fault("missing-case", "no case of this match fits the value")
        elif type(expr) is ir.Loop:
            self._bind(frame.env, expr.params, args)
            _descend(frame, expr.body)
        elif type(expr) is ir.Call or type(expr) is ir.Apply:
            if type(expr) is ir.Call:
                function = self.program.functions[expr.function]
            else:
                function, args = args[0].function, [*args[0].given, *args[1:]]
            self._enter(function, args)
            if let in self._tail_calls and self.observer is None:
                del self.frames[-2]
        else:
            self._finish(frame, _DATA[type(expr)](self, expr, args))
        return None

    def _jump(self, frame: Frame, exit_: ir.Exit, args: list[Any]) -> None:
        if exit_.jump is ir.Jump.RAISE:
            raise Fault("raised", exit_.message)
        assert exit_.jump is not ir.Jump.NONE
        frame.block, frame.position = frame.blocks.pop()
        while (
            exit_.jump is not ir.Jump.YIELD
            and type(frame.block.lets[frame.position].expr) is not ir.Loop
        ):
            frame.block, frame.position = frame.blocks.pop()
        loop = frame.block.lets[frame.position].expr
        if exit_.jump is ir.Jump.CONTINUE and isinstance(loop, ir.Loop):
            self._bind(frame.env, loop.params, args)
            _descend(frame, loop.body)
        else:
            self._finish(frame, args)


_DATA: dict[type, Callable[[Machine, Any, list[Any]], Sequence[Any]]] = {
    ir.Copy: lambda machine, expr, args: args,
    ir.Pack: lambda machine, expr, args: (pack(expr.names, args),),
    ir.Unpack: lambda machine, expr, args: tuple(args[0]),
    ir.Construct: lambda machine, expr, args: (make(expr.constructor, args),),
    ir.Closure: lambda m, expr, args: (Closure(m.program.functions[expr.function], tuple(args)),),
}


def _items(frame: Frame) -> Iterator[str]:
    """Where it is in each loop of `ry.vmap`'s, outermost first."""
    for block, position in (*frame.blocks, (frame.block, frame.position)):
        for let in block.lets[:position]:
            if getattr(let.expr, "op", "") == ITEM and let.targets[0] in frame.env:
                place = f"{let.span.short_file}:{let.span.line}"
                yield f"in item {frame.env[let.targets[0]]} of `vmap` ({place})"


def _descend(frame: Frame, block: ir.Block) -> None:
    frame.blocks.append((frame.block, frame.position))
    frame.block, frame.position = block, 0


def _matches(pattern: ir.Pattern, value: Any, bound: dict[ir.Var, Any]) -> bool:
    if type(pattern) is ir.Var:
        bound[pattern] = value
    elif type(pattern) is ir.Destructure:
        if pattern.constructor is not None:
            if value._constructor is not pattern.constructor:
                return False
            value = fields_of(value)
        for inner, part in zip(pattern.fields, value, strict=True):
            if not _matches(inner, part, bound):
                return False
    elif type(pattern) is ir.Const:
        return bool(value == pattern.value)
    elif type(pattern) is ir.Alias:
        bound[pattern.var] = value
        return _matches(pattern.pattern, value, bound)
    return True


_last_uses = functools.lru_cache(maxsize=8)(liveness.last_uses)


@functools.lru_cache(maxsize=8)
def _survey(program: ir.Program) -> tuple[bool, set[ir.Let], dict[ir.Let, int | None]]:
    """Whether any size is left to run time, the tail calls, and the bytes of each result."""
    types = {id(t): t for f in program.functions.values() for t in walk.annotations(f)}
    open_sizes = any(size.value is None for t in types.values() for size in ty.dims_in(t))
    tail: set[ir.Let] = set()
    for function in program.functions.values():
        stack = [(block, False) for block in walk.all_blocks(function.body)]
        while stack:
            block, yield_returns = stack.pop()
            returns = block.exit.jump is ir.Jump.RETURN or (
                yield_returns and block.exit.jump is ir.Jump.YIELD
            )
            if returns and block.lets and block.lets[-1].targets == block.exit.args:
                tail.add(last := block.lets[-1])
                if not isinstance(last.expr, ir.Loop):
                    stack.extend((inner, True) for inner in walk.blocks_of(last.expr))
    return open_sizes, tail, allocations.fixed_bytes(program)
