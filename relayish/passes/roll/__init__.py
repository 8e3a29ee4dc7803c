"""Rolls steps that were written out, with shared weights, back into a loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.induction import reads
from relayish.passes.notes import Notes
from relayish.passes.roll.first_step import take_first_step
from relayish.passes.roll.numbering import ROW, UNITS, Node, Numbering
from relayish.passes.roll.steps import (
    PRODUCTS,
    Computed,
    Counter,
    Fixed,
    Role,
    Run,
    mapped,
    runs_in,
    shared_work,
)
from relayish.passes.roll.units import numbers, reshaped
from relayish.passes.roll.writing import Writer, restored, row_of
from relayish.passes.simplify import simplify_function
from relayish.passes.views import View


class Policy(NamedTuple):
    fewest_steps: int
    partly: bool
    """Whether to roll the stretches on either side of a step that differs."""


FOR_SPEED, FOR_FORM = Policy(8, partly=True), Policy(3, partly=False)
_FEWEST_WITHOUT_WEIGHTS = 8


def roll(program: ir.Program, notes: Notes, policy: Policy = FOR_SPEED) -> ir.Program:
    """A program in which nothing is found comes back as it is."""
    if traits.prints(program):
        return program
    functions = dict(program.functions)
    for name, function in program.functions.items():
        roller = _Roller(program, policy, notes)
        body = function.body if "composite" in function.attrs else roller.block(function.body)
        if roller.found:
            functions[name] = simplify_function(replace(function, body=body))
    same = all(functions[name] is function for name, function in program.functions.items())
    return program if same else walk.reachable(ir.Program(functions, program.entry))


class _Roller:
    def __init__(self, program: ir.Program, policy: Policy, notes: Notes) -> None:
        self.functions, self.policy, self.notes = program.functions, policy, notes
        self.found = False

    def block(self, block: ir.Block) -> ir.Block:
        block = ir.Block(tuple(walk.map_blocks(let, self.block) for let in block.lets), block.exit)
        if len(block.lets) < 2 * self.policy.fewest_steps:
            return block
        before = block
        while rolled := self._with_a_loop(block, graph := Numbering(block, self.functions)):
            block, self.found = rolled, True
        return block if block is before else _with_whole_sequences(block, graph)

    def _with_a_loop(self, block: ir.Block, graph: Numbering) -> ir.Block | None:
        for group in shared_work(graph):
            if len(group) + 1 < self.policy.fewest_steps:
                continue
            states = [state for _, state in group]
            for run in runs_in(graph, states, 32 if self.policy.partly else 2):
                take_first_step(run)
                if not self.policy.partly and _is_broken(graph, run, [use for use, _ in group]):
                    break
                if self._is_worth_it(run) and (rolled := _rolled(block, graph, run)):
                    text = f"{len(run.steps)} steps that were written out run as one loop"
                    self.notes.add(run.roles[-1].like.span, text)
                    return rolled
        return None

    def _is_worth_it(self, run: Run) -> bool:
        """A few steps of plain arithmetic, as in a series, are no recurrent layer."""
        count, work = len(run.steps), [role for role in run.roles if isinstance(role, Computed)]

        def has(ops: Sequence[str], kind: type[Role]) -> bool:
            return any(isinstance(o, kind) for r in work if r.like.op in ops for o in r.operands)

        if count < self.policy.fewest_steps:
            return False
        return has(PRODUCTS, Fixed) or (has([ROW], Counter) and count >= _FEWEST_WITHOUT_WEIGHTS)


def _is_broken(graph: Numbering, run: Run, uses: Collection[Node]) -> bool:
    """Whether steps with the same weights go on after one that differs."""
    inside = {node for step in run.steps for node in step.values()}
    later = {node for role in run.carrying() if (node := run.steps[-1].get(role))}
    for node in graph.nodes:
        if not later.isdisjoint(node.operands):
            later.add(node)
    return any(use in later and use not in inside for use in uses)


def _rolled(block: ir.Block, graph: Numbering, run: Run) -> ir.Block | None:
    carrying = run.carrying()
    made = [
        r for r in run.roles if r in carrying and isinstance(r, Computed) and r.like.op != UNITS
    ]
    places = {
        step[role]: (role, number)
        for number, step in enumerate(run.steps)
        for role in made
        if role in step
    }
    covered = run.covered.union(*(step.values() for step in run.steps))
    # Two runs from one first state share work, which is no reason to collect it at every step.
    later = [places[graph.of[var]] for var in _without(block, graph, places, covered)[1]]
    read = {role for role, number in later if number}
    places = {node: (role, at) for node, (role, at) in places.items() if at or role in read}
    kept, needed = _without(block, graph, places.keys(), covered)
    uses = [(var, *places[graph.of[var]]) for var in needed]
    last = len(run.steps) - 1
    carried = set(run.following.values())
    collected = {role: None for _, role, at in uses if at != last or role not in carried}
    if not all(isinstance(role.like.type, ty.TensorType) for role in collected):
        return None
    out = Emitter(run.roles[-1].like.span)
    finals, stacks = Writer(run, out).loop(list(collected))
    shared = {atom for let in out.lets for atom in reads(let)}
    kept, again = _without(block, graph, places.keys(), covered, shared)
    if len(again) > len(needed) or not shared.isdisjoint(needed):
        return None
    for var, role, at in uses:
        value = row_of(out, stacks[role], 0, integer(at)) if role in stacks else finals[role]
        out.lets.append(ir.Let((var,), ir.Copy((restored(out, value, ir.type_of(var)),)), out.span))
    # The loop stands where its last step did, so nothing runs before a check that guarded it.
    end = max(i for i, let in enumerate(block.lets) if _is_in(let, graph, places))
    early, late, waiting = list[ir.Let](), list[ir.Let](), set[ir.Atom](needed)
    for let in block.lets[:end]:
        if let in kept and waiting.isdisjoint(reads(let)):
            early.append(let)
        elif let in kept:
            if walk.blocks_of(let.expr) or not shared.isdisjoint(let.targets):
                return None
            late.append(let)
            waiting.update(let.targets)
    rest = [let for let in block.lets[end:] if let in kept]
    return ir.Block((*early, *out.lets, *late, *rest), block.exit)


def _is_in(let: ir.Let, graph: Numbering, nodes: Collection[Node]) -> bool:
    """Whether the binding is the first to make one of the nodes."""
    return any((n := graph.of.get(var)) in nodes and n and n.atom is var for var in let.targets)


def _without(
    block: ir.Block,
    graph: Numbering,
    replaced: Collection[Node],
    covered: Collection[Node],
    read: Collection[ir.Atom] = (),
) -> tuple[set[ir.Let], list[ir.Var]]:
    """The bindings that stay, and the variables of `replaced` nodes that those read."""
    live, kept, needed = {*block.exit.args, *read}, set(), []
    for let in reversed(block.lets):
        nodes = [graph.of.get(target) for target in let.targets]
        if nodes and all(node in replaced for node in nodes):
            needed += [target for target in let.targets if target in live]
            continue
        spare = let in graph.views or traits.is_pure(let)
        if not live.isdisjoint(let.targets) or not (
            spare or (nodes and all(node in covered for node in nodes))
        ):
            kept.add(let)
            live.update(reads(let))
    return kept, needed[::-1]


def _with_whole_sequences(block: ir.Block, graph: Numbering) -> ir.Block:
    """What joins a value of each step reads the loops' results whole, not row by row."""
    lets: list[ir.Let] = []
    covered: set[Node] = set()
    tails = {node.operands[1] for node in graph.nodes if _constructs(node, CONS)}
    for let in block.lets:
        out, expr = Emitter(let.span), let.expr
        if traits.is_op(expr, "concatenate") and (whole := graph.node(expr.args[0])).op == "Pack":
            parts = list(whole.operands)
        elif isinstance(expr, ir.Construct) and graph.of[let.targets[0]] not in tails:
            parts = _items(graph.of[let.targets[0]])
        else:
            parts = []
        alike = len(parts) > 2 and len({part.type for part in parts}) == 1
        if alike and isinstance(parts[0].type, ty.TensorType) and (run := mapped(graph, parts)):
            if joined := _joined(out, let, Writer(run, out).mapped(run.roles[-1])):
                lets += [*out.lets, ir.Let(let.targets, ir.Copy((joined,)), let.span)]
                covered.update(node for step in run.steps for node in step.values())
                continue
        lets.append(let)
    kept, _ = _without(block := ir.Block(tuple(lets), block.exit), graph, (), covered)
    return ir.Block(tuple(let for let in lets if let in kept), block.exit)


def _constructs(node: Node, constructor: ty.Constructor) -> bool:
    return isinstance(node.detail, ir.Construct) and node.detail.constructor is constructor


def _items(node: Node) -> list[Node]:
    items = []
    while _constructs(node, CONS):
        item, node = node.operands
        items.append(item)
    return items if _constructs(node, NIL) else []


def _joined(out: Emitter, let: ir.Let, stack: ir.Atom) -> ir.Atom | None:
    if not isinstance(let.expr, ir.Prim):
        return View.whole(stack).as_list(out)
    count, *part = ir.tensor_of(stack).shape
    shape = ir.tensor_of(let.targets[0]).shape
    axis = let.expr.attrs["axis"] % len(shape)
    if part[axis] == 1:
        stack = reshaped(out, stack, (count, *part[:axis], *part[axis + 1 :]))
        return View.whole(stack).moved(0, axis).as_tensor(out)
    if numbers(shape) is None:
        return None
    return reshaped(out, View.whole(stack).moved(0, axis).as_tensor(out), shape)
