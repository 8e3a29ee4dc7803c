"""The order of the passes. Each stage is a program that the checker and the interpreter accept."""

from __future__ import annotations

from collections.abc import Iterator

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits
from relayish.passes.batch import batch
from relayish.passes.contract import contract
from relayish.passes.defer import defer
from relayish.passes.expand import expand
from relayish.passes.forms.rows import write_rows
from relayish.passes.fuse import fuse
from relayish.passes.hoist import hoist, hoist_lazily
from relayish.passes.inline import inline
from relayish.passes.loops import make_loops
from relayish.passes.notes import Notes
from relayish.passes.overlap import overlap
from relayish.passes.patterns import flatten_patterns
from relayish.passes.peel import peel
from relayish.passes.simplify import simplify
from relayish.passes.specialise import specialise
from relayish.passes.trees import batch_trees
from relayish.passes.turn import turn
from relayish.passes.widen import widen

STAGES = ("source", "core", "loops", "optimised")
_MOST_ROUNDS = 8


def required(program: ir.Program, for_backend: bool = False) -> ir.Program:
    """All that the backend needs. Every other pass only makes its code faster."""
    return flatten_patterns(expand(program, for_backend))


def steps(program: ir.Program, notes: Notes, threads: int = 1) -> Iterator[tuple[str, ir.Program]]:
    """The program after each pass in turn, from core on, under the pass's name or the stage's."""
    yield "core", program
    yield "required", (program := required(program, True))  # derived operators, nested patterns
    yield "simplify", (program := simplify(program))
    for _ in range(_MOST_ROUNDS):
        before = _outline(program)
        if len(before) == 1 and not walk.callees(program.main):
            break
        yield "make_loops", (program := make_loops(program, notes))  # linear recursion
        yield "inline", (program := inline(program))  # calls, and with them closures
        yield "specialise", (program := specialise(program))  # known arguments of the calls left
        yield "simplify", (program := simplify(program))
        if _outline(program) == before:
            break
    yield "loops", program
    yield "write_rows", (program := write_rows(program, notes))  # tensors rebuilt around one row
    if any(
        isinstance(let.expr, ir.Loop) or traits.is_op(let.expr, "matmul") for let in _lets(program)
    ):
        yield "peel", (program := simplify(peel(program, notes)))  # loops of one step
        yield "hoist", (program := hoist(program, notes))  # invariant work
        yield "contract", (program := contract(program, notes))  # additions after products
        yield "simplify", (program := simplify(program))
        yield "hoist", (program := hoist(program, notes))  # sums of biases, now that they meet
        yield "widen", (program := widen(program, notes))  # products of one tensor
        yield "defer", (program := defer(program, notes))  # products that only outputs need
        yield "batch", (program := batch(program, notes))  # per-element products
        yield "batch_trees", (program := batch_trees(program, notes))  # per-node products
        yield "turn", (program := turn(program))  # transposes between elementwise operators
        yield "simplify", (program := simplify(program))
        yield "hoist_lazily", (program := hoist_lazily(program, notes))  # large invariant work
        if threads > 1:
            yield "overlap", (program := overlap(program, notes))  # independent loops
    _note_recursion(program, notes)
    yield "optimised", fuse(program, notes)  # elementwise temporaries


def advance(
    program: ir.Program, stage: str, notes: Notes | None = None, threads: int = 1
) -> ir.Program:
    """Take a core program to a later stage."""
    return next(
        result for name, result in steps(program, notes or Notes(), threads) if name == stage
    )


def _lets(program: ir.Program) -> Iterator[ir.Let]:
    return (let for function in program.functions.values() for let in walk.all_lets(function.body))


def _outline(program: ir.Program) -> dict[str, int]:
    return {name: traits.size(function.body) for name, function in program.functions.items()}


def _note_recursion(program: ir.Program, notes: Notes) -> None:
    for name, group in walk.recursive_groups(program).items():
        for let in walk.all_lets(program.functions[name].body):
            if (
                isinstance(let.expr, ir.Call)
                and let.expr.function in group
                and not let.span.in_library
            ):
                notes.add(let.span, "runs on the heap stack: this recursion is not a simple chain")
