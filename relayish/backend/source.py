"""Writes control code as Python for numba.

A function is structured Python where it can be. The functions of a recursive cycle become one
loop over numbered states, with their frames on the heap, so nothing recurses natively.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from relayish import limits
from relayish.backend import control as c
from relayish.backend import words as w
from relayish.backend.kernels import heap
from relayish.backend.words import Term, Word
from relayish.ir.nodes import Jump

_DEEPEST_LOOPS = 16  # Python refuses more than 20
_DEEPEST_INDENT = 80
Joins = dict[Jump, tuple[list[str], int | None]]
"""For each exit: the variables that it sets, and the state that it goes to, if it needs one."""


def printed(word: Word, operand: bool = False) -> str:
    """As Python. An `operand` of an infix operator gets brackets, unless it is one item."""
    if isinstance(word, int):
        return str(word)
    infix = word.op in w.INFIX
    if infix:
        text = f"{printed(word.args[0], True)} {word.op} {printed(word.args[1], True)}"
    elif word.op == "times":
        text = printed(word.args[0])
        for factor in word.args[1:]:
            text = f"times({text}, {printed(factor)})"
    else:
        text = f"{word.op}({', '.join(map(printed, word.args))})" if word.args else word.op
    if word.offset:
        text = f"({text})" if infix and word.op not in ("+", "*") else text
        text += f" + {word.offset}" if word.offset > 0 else f" - {-word.offset}"
    return f"({text})" if operand and (infix or word.offset) else text


@dataclass
class _State:
    lines: list[str] = field(default_factory=list)
    variables: set[str] = field(default_factory=set)


def _depth(block: c.Block, loops_only: bool) -> int:
    inner = (
        _depth(b, loops_only) + (isinstance(s, c.Repeat) or not loops_only)
        for s in block.statements
        for b in c.inner_blocks(s)
    )
    return max(inner, default=0)


class SourcePrinter:
    """`entries` maps each function outside this group to its call."""

    def __init__(
        self, group: Sequence[c.Procedure], recursive: bool, entries: dict[str, Term]
    ) -> None:
        self.group, self.entries = group, entries
        self.deep = any(
            _depth(p.body, True) > _DEEPEST_LOOPS or _depth(p.body, False) > _DEEPEST_INDENT
            for p in group
        )
        self.dispatches = recursive or self.deep
        self.starts = {p.name: number for number, p in enumerate(group)} if self.dispatches else {}
        self.states = [_State() for _ in group]
        self.state, self.indent = self.states[0], 0
        self.shown: object = None

    def function(self, name: str, opening: Sequence[Term] = ()) -> list[str]:
        for number, procedure in enumerate(self.group):
            self.state = self.states[number]
            self.block(procedure.body, {})
        body = [*map(printed, opening), f"constants = load(ws, {heap.CONSTANTS})"]
        if self.dispatches:
            body += [
                *(f"{variable} = 0" for variable in self.crossing()),
                "frame = 0",
                "while True:",
            ]
            body += ["    " + line for line in self.dispatch(0, len(self.states))]
        else:
            body += self.state.lines
        return ["@native", f"def {name}(ws, state):", *("    " + line for line in body)]

    def crossing(self) -> list[str]:
        """The variables that appear in more than one state."""
        homes = Counter(
            name for state in self.states for name in state.variables - c.GIVEN - {"frame"}
        )
        return sorted(name for name, count in homes.items() if count > 1)

    def dispatch(self, low: int, high: int) -> list[str]:
        if high - low == 1:
            return self.states[low].lines
        middle = (low + high) // 2
        first, second = (
            ["    " + line for line in self.dispatch(*r)] for r in ((low, middle), (middle, high))
        )
        return [f"if state < {middle}:", *first, "else:", *second]

    def write(self, *lines: str) -> None:
        self.state.lines += ("    " * self.indent + line for line in lines)

    def text(self, word: Word) -> str:
        self.state.variables |= w.names_in(word)
        return printed(word)

    def set(self, name: str, word: Word) -> None:
        self.state.variables.add(name)
        self.write(f"{name} = {self.text(word)}")

    def new_state(self) -> int:
        self.states.append(_State())
        return len(self.states) - 1

    def resume(self, state: int) -> None:
        self.state, self.indent = self.states[state], 0

    def needs_states(self, statement: c.Statement) -> bool:
        if not self.dispatches or not c.inner_blocks(statement):
            return False
        blocks = [b for inner in c.inner_blocks(statement) for b in c.all_blocks(inner)]
        calls = any(
            isinstance(s, c.Invoke) and s.function in self.starts
            for b in blocks
            for s in b.statements
        )
        returns = isinstance(statement, c.Repeat) and any(
            b.exit.jump is Jump.RETURN for b in blocks
        )
        return (
            calls
            or returns
            or self.deep
            or any(self.needs_states(s) for b in c.inner_blocks(statement) for s in b.statements)
        )

    def block(self, block: c.Block, joins: Joins) -> None:
        for statement in block.statements:
            if isinstance(statement, c.Do):
                self.line(statement)
            elif isinstance(statement, c.Invoke):
                self.invoke(statement)
            elif isinstance(statement, c.Switch):
                self.switch(statement, joins)
            else:
                self.loop(statement, joins)
        exit_ = block.exit
        if exit_.callee in self.starts or exit_.jump is Jump.CONTINUE:
            self.write("poll(ws)")
        if exit_.callee in self.starts:
            self.go(self.starts[exit_.callee])
        elif exit_.jump is Jump.RETURN and self.dispatches:
            self.write("if frame == 0:", "    return 0", "state = load(frame, 3)", "continue")
        elif exit_.jump not in joins:
            self.write("return 0")
        else:
            targets, state = joins[exit_.jump]
            self.assign(targets, exit_)
            if state is not None:
                self.go(state)
            else:
                self.write("pass" if exit_.jump is Jump.YIELD else exit_.jump.value)

    def line(self, line: c.Do) -> None:
        span = line.span
        if line.word is None:
            return
        if span and span.source and self.shown != (span.file, span.line):
            self.shown = (span.file, span.line)
            written = span.source.line(span.line).strip()[:80]
            self.write("# " + ascii(written)[1:-1])
        if line.result:
            self.set(line.result, line.word)
        else:
            self.write(self.text(line.word))

    def go(self, state: int) -> None:
        self.write(f"state = {state}", "continue")

    def assign(self, targets: Sequence[str], exit_: c.Exit) -> None:
        """All at once, as in a swap."""
        moves = {t: x for t, x in zip(targets, exit_.words, strict=True) if x != w.named(t)}
        read = w.names_in(*moves.values())
        for target, word in moves.items():
            self.set(f"{target}_next" if target in read else target, word)
        for target in filter(read.__contains__, moves):
            self.set(target, w.named(f"{target}_next"))

    def invoke(self, call: c.Invoke) -> None:
        if call.function not in self.starts:
            self.write(printed(self.entries[call.function]))
            return
        self.write("poll(ws)")
        back = self.new_state()
        self.state.variables.update(call.saved)
        words = ["frame", str(back), *call.saved]
        block = f"allocate(ws, {8 * (len(words) + 2)}, 0)"
        self.write(f"deeper = enter(ws, {call.site}, {block}, {limits.NATIVE_DEPTH.value})")
        self.write(
            *(f"store(deeper, {slot}, {word})" for slot, word in enumerate(words, 2)),
            "frame = deeper",
        )
        self.go(self.starts[call.function])
        self.resume(back)
        for slot, name in enumerate(call.saved, 4):
            self.set(name, w.apply("load", w.named("frame"), slot))
        self.write("deeper = frame", "frame = leave(ws, deeper)", "release(ws, deeper)")

    def switch(self, switch: c.Switch, joins: Joins) -> None:
        joined = any(arm.exit.jump is Jump.YIELD for arm in switch.arms)
        split = self.needs_states(switch)
        after = self.new_state() if split and joined else None
        here, indent = self.state, self.indent
        for number, arm in enumerate(switch.arms):
            self.state, self.indent = here, indent
            if switch.conditions:
                last = number == len(switch.conditions)
                self.write(
                    "else:"
                    if last
                    else f"{'elif' if number else 'if'} {self.text(switch.conditions[number])}:"
                )
                self.indent += 1
            if self.deep:
                self.go(state := self.new_state())
                self.resume(state)
            self.block(arm, {**joins, Jump.YIELD: (switch.results, after)})
        self.state, self.indent = here, indent
        if after is not None:
            self.resume(after)

    def loop(self, loop: c.Repeat, joins: Joins) -> None:
        self.assign(loop.params, loop.first)
        top, after = (
            (self.new_state(), self.new_state()) if self.needs_states(loop) else (None, None)
        )
        joins = {**joins, Jump.CONTINUE: (loop.params, top), Jump.BREAK: (loop.results, after)}
        if top is None or after is None:
            self.write("while True:")
            self.indent += 1
            self.block(loop.body, joins)
            self.indent -= 1
        else:
            self.go(top)
            self.resume(top)
            self.block(loop.body, joins)
            self.resume(after)
