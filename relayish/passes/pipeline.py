"""The order of the passes. Each stage is a program that the checker and the interpreter accept."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits
from relayish.passes.append import append
from relayish.passes.batch import batch
from relayish.passes.copy_rows import copy_rows
from relayish.passes.defer import defer
from relayish.passes.expand import expand
from relayish.passes.flatten_state import flatten_state
from relayish.passes.fuse import fuse
from relayish.passes.hoist import hoist, hoist_from_recursion, hoist_lazily
from relayish.passes.inline import inline
from relayish.passes.loops import make_loops
from relayish.passes.manager import Group, Pass, Passes, steps
from relayish.passes.merge_matmuls import merge_matmuls
from relayish.passes.notes import Notes
from relayish.passes.orient import orient
from relayish.passes.overlap import overlap
from relayish.passes.pairs import pairs
from relayish.passes.patterns import flatten_patterns
from relayish.passes.peel import peel
from relayish.passes.quantization.legalise import legalise
from relayish.passes.reassociate import reassociate
from relayish.passes.roll import roll
from relayish.passes.seek import seek
from relayish.passes.simplify import simplify
from relayish.passes.sink_transposes import sink_transposes
from relayish.passes.specialise import specialise
from relayish.passes.tile import tile
from relayish.passes.trees import batch_trees
from relayish.passes.vectorise import vectorise
from relayish.passes.write_rows import write_rows

STAGES = ("source", "core", "loops", "optimised")
SIMPLIFY = Pass("simplify", lambda program, notes: simplify(program))
INLINE = Pass("inline", lambda program, notes: inline(program))
HOIST = Pass("hoist", hoist)
RESPELLING: Passes = [
    Pass("peel", peel),  # loops over layers, and of one step
    Pass("flatten_state", flatten_state),  # tuples and fixed lists as a loop's state
    Pass("orient", orient),  # products with their matrix on the left
]
"""These bring the ways of writing one model to the one that the other passes look for."""


def required(for_backend: bool = False, keep: Collection[str] = ()) -> Passes:
    """With `pairs` and `legalise`, all that the backend needs. The others make its code faster."""
    return [
        Pass("expand", lambda program, notes: expand(program, for_backend, keep)),
        Pass("flatten_patterns", lambda program, notes: flatten_patterns(program)),
    ]


def looping(closures: bool = False) -> Group:
    """Each may give the others more to do. With `closures`, every known one is specialised on."""
    passes = [
        Pass("make_loops", make_loops),  # linear recursion
        INLINE,  # calls, and with them closures
        Pass("specialise", lambda program, notes: specialise(program, closures)),
        SIMPLIFY,
    ]
    return Group(passes, lambda program: bool(walk.callees(program.main)), repeats=True)


def batching_items(whole: bool = False) -> Passes:
    """No matrix is packed yet, since a packed one cannot be passed to a function."""
    return [
        Pass("hoist", partial(hoist, pack=False)),
        Pass("vectorise", partial(vectorise, whole=whole)),  # loops over trees and sequences
        Group([INLINE, Pass("hoist_from_recursion", hoist_from_recursion)], _has_batched_calls),
    ]


def _has_batched_calls(program: ir.Program) -> bool:
    return any("batched" in function.attrs for function in program.functions.values())


def compiling(threads: int = 1) -> Passes:
    """From core to the loop form. Each comment says what its pass removes or moves."""
    of_products: Passes = [
        *RESPELLING,
        *batching_items(),
        HOIST,  # invariant work
        Pass("reassociate", reassociate),  # additions after products
        SIMPLIFY,
        HOIST,  # sums of biases, now that they meet
        Pass("merge_matmuls", merge_matmuls),  # products of one tensor
        Pass("defer", defer),  # products that only outputs need
        Pass("batch", batch),  # per-element products
        Pass("batch_trees", batch_trees),  # per-node products
        Pass("sink_transposes", lambda program, notes: sink_transposes(program)),
        SIMPLIFY,
        Pass("hoist_lazily", hoist_lazily),  # large invariant work
        Pass("tile", tile),  # what attention holds between its products
        Group([Pass("overlap", overlap)], lambda program: threads > 1),  # independent loops
    ]
    return [
        Pass("core"),
        *required(for_backend=True),  # derived operators, nested patterns
        Pass("pairs", lambda program, notes: pairs(program)),  # complex numbers
        SIMPLIFY,
        looping(),
        Pass("roll", roll),  # steps that were written out
        Pass("loops"),
        Pass("write_rows", write_rows),  # tensors rebuilt around one row
        Group(of_products, lambda p: _has_loops_or_products(p) and not traits.prints(p)),
        Pass("append", append),  # copies of what grows
        Pass("seek", seek),  # walks from a list's start
        Pass("legalise", legalise),  # quantized weights and rounding that no kernel takes
        Pass("fuse", fuse),  # elementwise temporaries
        Pass("copy_rows", lambda program, notes: copy_rows(program)),  # views across an update
        Pass("optimised", _note_recursion),
    ]


def advance(
    program: ir.Program, after: str, notes: Notes | None = None, threads: int = 1
) -> ir.Program:
    """Take a core program to a later stage, or to the last run of a pass."""
    for step in steps(program, compiling(threads), notes or Notes()):
        if step.name == after:
            program = step.program
            if after in STAGES:
                break
    return program


def _has_loops_or_products(program: ir.Program) -> bool:
    lets = (let for function in program.functions.values() for let in walk.all_lets(function.body))
    return any(isinstance(let.expr, ir.Loop) or traits.is_op(let.expr, "matmul") for let in lets)


def _note_recursion(program: ir.Program, notes: Notes) -> ir.Program:
    for name, group in walk.recursive_groups(program).items():
        function = program.functions[name]
        for let in () if "batched" in function.attrs else walk.all_lets(function.body):
            if (
                isinstance(let.expr, ir.Call)
                and let.expr.function in group
                and not let.span.in_library
            ):
                notes.add(let.span, "runs on the heap stack: this recursion is not a simple chain")
    return program
