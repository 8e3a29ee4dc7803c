"""Follows the interpreter line by line, and stops it where the user asks.

It has no input or output of its own: each stop goes to a callback, which says how to go on.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relayish.diagnostics import Error, Span
from relayish.interp.machine import Frame, Machine, Observer
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ir.data import Data, Record, fields_of
from relayish.ir.lists import List
from relayish.ops.record import REGISTRY, Family

Step = ir.Let | ir.Exit


class Resume(enum.Enum):
    STEP = "step"
    NEXT = "next"
    FINISH = "finish"
    CONTINUE = "continue"


@dataclass(eq=False)
class Breakpoint:
    """At the start of each call of `function`, or else at a line of a file."""

    number: int
    function: str = ""
    file: str = ""
    line: int = 0
    condition: str = ""
    hits: int = 0


@dataclass(slots=True, eq=False)
class Activation:
    """One call, as the user sees it. `earlier` counts the open calls of the same function."""

    frame: Frame
    earlier: int
    names: dict[str, Any] = field(default_factory=dict)
    rounds: dict[ir.Let, int] = field(default_factory=dict)
    line: tuple[str, int] | None = None

    @property
    def title(self) -> str:
        return title_of(self.frame.function)

    @property
    def is_backward(self) -> bool:
        return self.title.startswith(ir.BACKWARD)

    @property
    def span(self) -> Span:
        return self.frame.current.span

    def loops(self) -> list[tuple[Span, int]]:
        """The open loops, innermost first, each with the round that it is in, from 0."""
        lets = (block.lets[position] for block, position in reversed(self.frame.blocks))
        return [(let.span, self.rounds[let]) for let in lets if let in self.rounds]


@dataclass(frozen=True)
class Stop:
    """`reason` is "step", "breakpoint", "return", "nan" or "error"."""

    reason: str
    stack: Sequence[Activation]
    breakpoint: Breakpoint | None = None
    operator: str = ""
    operands: Sequence[tuple[str, Any]] = ()
    value: Any = None
    made: np.ndarray | None = None
    """For "nan": which elements of `value` this operator made NaN or infinite."""
    failure: Error | None = None

    @property
    def elementwise(self) -> bool:
        return REGISTRY[self.operator].family is Family.ELEMENTWISE


def title_of(function: ir.Function) -> str:
    return function.title or function.name


class Debugger(Observer):
    """Runs one program. `holds` evaluates a breakpoint's condition in the last frame of `stack`."""

    def __init__(
        self,
        program: ir.Program,
        pause: Callable[[Debugger, Stop], Resume],
        holds: Callable[[Debugger, Breakpoint], bool],
        breakpoints: Sequence[Breakpoint] = (),
        stop_at_start: bool = False,
        watch_nan: bool = False,
    ) -> None:
        self.program, self.pause, self.holds, self.watch_nan = program, pause, holds, watch_nan
        self.stack: list[Activation] = []
        self.found: set[tuple[ir.Let, bool]] = set()
        """The operators that it has stopped at, and whether for a NaN."""
        self._recursive = set(walk.recursive_groups(program))
        self._mode = Resume.STEP if stop_at_start else Resume.CONTINUE
        self.focus = 0
        """The depth of the call that NEXT and FINISH are about. `pause` may move it."""
        self._open: Counter[str] = Counter()
        self._own_code = not program.main.span.in_library
        self.set_breakpoints(breakpoints)

    def set_breakpoints(self, breakpoints: Sequence[Breakpoint]) -> None:
        self._at_entry: dict[str, list[Breakpoint]] = {}
        self._at_line: dict[tuple[str, int], list[Breakpoint]] = {}
        for point in breakpoints:
            if point.function:
                self._at_entry.setdefault(point.function, []).append(point)
            elif line := self._line_with_code(point.file, point.line):
                self._at_line.setdefault((point.file, line), []).append(point)

    def _line_with_code(self, file: str, line: int) -> int | None:
        """`line`, or if that has no work of its own, the next in its function that has."""
        found: list[int] = []
        for function in self.program.functions.values():
            if function.span.file == file and function.span.line <= line:
                blocks = list(walk.all_blocks(function.body))
                steps: list[Step] = [let for block in blocks for let in block.lets]
                steps += [b.exit for b in blocks if b.exit.jump not in _SILENT]
                found += [s.span.line for s in steps if s.span.file == file and s.span.line >= line]
        return min(found, default=None)

    def steps(self, index: int) -> Iterator[tuple[int, str]]:
        """The count, from 0, of each loop and recursion around a frame, innermost first."""
        seen: set[str] = set()
        for position in range(index, -1, -1):
            call = self.stack[position]
            if (name := call.frame.function.name) not in seen:
                seen.add(name)
                for span, count in call.loops():
                    yield count, f"the loop in {call.title} ({span.short_file}:{span.line})"
                if name in self._recursive:
                    yield call.earlier, f"the recursion in {call.title}"

    def run(self, start: Callable[[Machine], Any]) -> Any:
        """Give `start` a machine to run. A failure stops in its frame, and is then raised."""
        machine = Machine(self.program, self)
        try:
            return start(machine)
        except Error as failure:
            if machine.frames:
                self._follow(machine.frames)
                self._stop(Stop("error", self.stack, failure=failure))
            raise

    def _follow(self, frames: list[Frame]) -> bool:
        """Bring `stack` up to date, and say whether a call has just begun."""
        stack = self.stack
        while len(stack) > len(frames):
            self._open[stack.pop().frame.function.name] -= 1
        if len(stack) == len(frames):
            return False
        name = frames[-1].function.name
        stack.append(Activation(frames[-1], self._open[name]))
        self._open[name] += 1
        return True

    def before(self, machine: Machine, step: Step) -> None:
        entered = self._follow(machine.frames)
        call, depth = self.stack[-1], len(self.stack)
        _note_names(call, step)
        points = self._at_entry.get(call.title, []) if entered else []
        # Library code has the place of the user's call, so stepping has nothing to show there.
        visible = not (self._own_code and call.frame.function.span.in_library)
        line = (step.span.file, step.span.line)
        new_line = line != call.line and not _is_implicit(step, call.frame)
        if new_line:
            call.line = line
            points = points + self._at_line.get(line, []) if visible else points
        if isinstance(step, ir.Exit) and step.jump is ir.Jump.CONTINUE:
            call.line = None
        hit = next((p for p in points if not p.condition or self.holds(self, p)), None)
        if hit is not None:
            hit.hits += 1
            self._stop(Stop("breakpoint", self.stack, hit))
        elif new_line and visible and self._wants_line(depth):
            self._stop(Stop("step", self.stack))
        if isinstance(step, ir.Exit) and step.jump is ir.Jump.RETURN:
            self._leave(call, step)

    def _wants_line(self, depth: int) -> bool:
        return self._mode is Resume.STEP or (self._mode is Resume.NEXT and depth <= self.focus)

    def _leave(self, call: Activation, exit_: ir.Exit) -> None:
        """Show the result of the call that the user is in, and have the caller stop next."""
        depth = len(self.stack)
        if self._mode is Resume.CONTINUE or depth > self.focus:
            return
        if self._mode is Resume.FINISH:
            (atom,) = exit_.args
            value = call.frame.env[atom] if isinstance(atom, ir.Var) else atom.value
            self._stop(Stop("return", self.stack, value=value))
        self.focus = min(self.focus, depth - 1)

    def after(self, machine: Machine, let: ir.Let, args: Sequence[Any], result: Any) -> None:
        if not self.watch_nan or not _is_float(result) or np.isfinite(result).all():
            return
        assert isinstance(let.expr, ir.Prim)
        made = _newly_nonfinite(let.expr.op, args, np.asarray(result))
        # A loop may make the same harmless infinity at every step.
        kind = (let, bool(np.isnan(np.asarray(result)[made]).any()))
        if made.any() and kind not in self.found:
            self.found.add(kind)
            names = [getattr(atom, "name", "") for atom in let.expr.args]
            operands = list(zip(names, args, strict=True))
            self._stop(Stop("nan", self.stack, None, let.expr.op, operands, result, made))

    def _stop(self, stop: Stop) -> None:
        self.focus = len(self.stack)
        self._mode = self.pause(self, stop)


_SILENT = (ir.Jump.YIELD, ir.Jump.NONE)


def _is_implicit(step: Step, frame: Frame) -> bool:
    """Whether this only ends a block, so that the user wrote nothing for it."""
    if isinstance(step, ir.Let):
        return False
    if step.jump is ir.Jump.CONTINUE:
        return any(block.lets[position].span == step.span for block, position in frame.blocks)
    return step.jump in _SILENT


def _note_names(call: Activation, step: Step) -> None:
    """Record what the last step bound. The newest value of each name is kept, as Python does."""
    frame = call.frame
    bound: Sequence[ir.Var] = frame.function.params
    if frame.position:
        last = frame.block.lets[frame.position - 1]
        bound = last.targets
        call.rounds.pop(last, None)
    elif frame.blocks:
        block, position = frame.blocks[-1]
        outer, bound = block.lets[position], ()
        if isinstance(outer.expr, ir.Loop):
            bound = outer.expr.params
            if not call.is_backward or not isinstance(tape := frame.env[bound[0]], List):
                call.rounds[outer] = call.rounds.get(outer, -1) + 1
            else:  # It undoes the forward loop's steps, from the last on.
                call.rounds[outer] = max((call.rounds.get(outer) or len(tape)) - 1, 0)
        elif isinstance(outer.expr, ir.Match):
            arm = next(arm for arm in outer.expr.arms if arm.body is frame.block)
            bound = walk.pattern_vars(arm.pattern)
    call.names.update((var.name, frame.env[var]) for var in bound if var.name)
    for name, atom in step.aliases if isinstance(step, ir.Let) else ():
        if not isinstance(atom, ir.Var):
            call.names[name] = atom.value
        elif atom in frame.env:
            call.names[name] = frame.env[atom]


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def float_tensors(value: Any) -> Iterator[np.ndarray]:
    """Every floating-point tensor inside a value."""
    stack, seen = [value], set()
    while stack:
        item = stack.pop()
        if _is_float(item):
            yield np.asarray(item)
        elif isinstance(item, tuple | list | Record | List):
            stack.extend(item)
        elif isinstance(item, Data) and id(item) not in seen:
            seen.add(id(item))
            stack.extend(fields_of(item))


def _newly_nonfinite(op: str, args: Sequence[Any], result: np.ndarray) -> np.ndarray:
    """The elements that are NaN or infinite without an operand having passed that on."""
    elementwise = REGISTRY[op].family is Family.ELEMENTWISE
    nan_in = bad_in = np.zeros((), bool)
    for operand in float_tensors(args):
        nan, bad = np.isnan(operand), ~np.isfinite(operand)
        nan_in = nan_in | (nan if elementwise else nan.any())
        bad_in = bad_in | (bad if elementwise else bad.any())
    return np.asarray((np.isnan(result) & ~nan_in) | (np.isinf(result) & ~bad_in))
