"""Brings a function into the form that is differentiated: first-order, with loops, and batched.

Batching comes before differentiation because the gradient of batched code is batched code.
"""

from __future__ import annotations

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits
from relayish.passes.batch import batch
from relayish.passes.contract import contract
from relayish.passes.expand import expand
from relayish.passes.forms.rows import write_rows
from relayish.passes.hoist import hoist, hoist_from_recursion
from relayish.passes.inline import inline
from relayish.passes.loops import make_loops
from relayish.passes.notes import Notes
from relayish.passes.patterns import flatten_patterns
from relayish.passes.simplify import simplify
from relayish.passes.specialise import specialise
from relayish.passes.trees import batch_trees

_MOST_ROUNDS = 8


def primitive(program: ir.Program) -> ir.Program:
    return simplify(flatten_patterns(expand(program, for_backend=True, keep={"stop_gradient"})))


def looped(program: ir.Program, notes: Notes) -> ir.Program:
    outline = None
    for _ in range(_MOST_ROUNDS):
        before, outline = outline, {n: traits.size(f.body) for n, f in program.functions.items()}
        if outline == before or not walk.callees(program.main):
            break
        program = simplify(specialise(inline(make_loops(program, notes)), closures=True))
    return program


def batched(program: ir.Program, notes: Notes) -> ir.Program:
    """No matrix is packed yet: the backward code needs each one in the other layout too."""
    program = write_rows(program, notes)
    program = simplify(contract(hoist(program, notes, pack=False), notes))
    program = batch(hoist(program, notes, pack=False), notes, whole=True)
    program = hoist_from_recursion(batch_trees(program, notes, adding=True), notes)
    return simplify(hoist(inline(simplify(program)), notes, pack=False))
