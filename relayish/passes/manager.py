"""Runs a list of passes. Compiling, differentiating and the three forms each have their own."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes.notes import Notes

_MOST_ROUNDS = 12


class Pass(NamedTuple):
    name: str
    run: Callable[[ir.Program, Notes], ir.Program] = lambda program, notes: program
    """The default only marks a stage."""


class Group(NamedTuple):
    """Passes that run only `when` they may help. With `repeats`, to a fixed point."""

    passes: Passes
    when: Callable[[ir.Program], bool] = lambda program: True
    repeats: bool = False


Passes: TypeAlias = Sequence[Pass | Group]


class Step(NamedTuple):
    """A program after one pass, which took no time if it was skipped."""

    name: str
    program: ir.Program
    seconds: float


def steps(program: ir.Program, passes: Passes, notes: Notes) -> Iterator[Step]:
    for one in passes:
        if isinstance(one, Pass):
            began = time.perf_counter()
            program = one.run(program, notes)
            yield Step(one.name, program, time.perf_counter() - began)
        elif not one.when(program):
            yield from (Step(name, program, 0.0) for name in names(one.passes))
        else:
            for _ in range(_MOST_ROUNDS):
                before = program
                for step in steps(program, one.passes, notes):
                    program = step.program
                    yield step
                if not one.repeats or not one.when(program) or _size(program) == _size(before):
                    break


def run(program: ir.Program, passes: Passes, notes: Notes | None = None) -> ir.Program:
    for step in steps(program, passes, notes or Notes()):
        program = step.program
    return program


def names(passes: Passes) -> list[str]:
    found = ([one.name] if isinstance(one, Pass) else names(one.passes) for one in passes)
    return [name for some in found for name in some]


def _size(program: ir.Program) -> dict[str, list[tuple[type, int]]]:
    return {
        name: [(type(let.expr), len(let.expr.args)) for let in walk.all_lets(function.body)]
        for name, function in program.functions.items()
    }
