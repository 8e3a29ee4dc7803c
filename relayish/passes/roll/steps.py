"""Finds the steps that repeat.

Two neighbouring steps are generalised to a template, which is only a guess. Each step of the run is
then found by looking up what the template would compute, so the guess is never trusted.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ops.record import REGISTRY, Family
from relayish.passes.roll.numbering import COMMUTATIVE, LEAF, ROW, UNITS, Node, Numbering, ancestors
from relayish.passes.roll.units import squeezed

PRODUCTS = ("matmul", "conv", "Call")
_DEEPEST = 150
_MOST_INTERLEAVED = 8  # independent runs with the same weights
_EXACT = 1 << 10  # whole numbers that every float holds


@dataclass(eq=False)
class Role:
    """What one value is in every step: `first` in the first, and `like` in the second."""

    first: Node
    like: Node


class Fixed(Role):
    pass


class Counter(Role):
    @property
    def stride(self) -> int:
        return int(self.like.number) - int(self.first.number)

    def at(self, step: int) -> int:
        return int(self.first.number) + step * self.stride


class State(Role):
    pass


@dataclass(eq=False)
class Computed(Role):
    operands: Sequence[Role]


@dataclass
class Run:
    """`roles` each follow their operands. `steps` has the nodes that play them, where any does.

    The steps are numbered from `start`. One that is before 0 begins with zeros as its states.
    """

    roles: list[Role]
    following: dict[Role, Role]
    steps: list[dict[Role, Node]] = field(default_factory=list)
    start: int = 0
    covered: set[Node] = field(default_factory=set)
    """Other work that the steps do, and that can go if nothing reads it."""

    def carrying(self) -> set[Role]:
        """The states, and all that depends on them."""
        found = set(self.following)
        for role in self.roles:
            if isinstance(role, Computed) and not found.isdisjoint(role.operands):
                found.add(role)
        return found


def shared_work(graph: Numbering) -> list[list[tuple[Node, Node]]]:
    """Groups of like operations, each with the operand that may be a state, likeliest first.

    Their other operand is a weight, or is made in the same way from the rows of a sequence.
    """
    recipes: dict[Hashable, int] = {}
    recipe_of: list[int] = []
    groups: dict[Hashable, list[tuple[Node, Node]]] = {}
    for node in graph.nodes:
        parts = [recipe_of[operand.order] for operand in node.operands]
        label = node.label if node.number is None else None
        recipe_of.append(recipes.setdefault((label, *parts), len(recipes)))
        for i, operand in enumerate(node.operands[:2] if 1 < len(parts) < 4 else ()):
            others = [n for j, n in enumerate(node.operands) if j != i]
            if operand.shape and any(other.number is None for other in others):
                key = (node.label, *(recipe_of[other.order] for other in others))
                groups.setdefault(key, []).append((node, operand.bare))
    found = [g for g in groups.values() if len({recipe_of[state.order] for _, state in g}) > 2]
    return sorted(found, key=lambda g: (g[0][0].op not in PRODUCTS, g[-1][1].order))


def runs_in(graph: Numbering, states: Sequence[Node], starts: int) -> Iterator[Run]:
    """Those that begin at one of the first `starts` values of a state."""
    for at in range(min(starts, len(states))):
        chain = [states[at]]
        for state in states[at + 1 : at + 2 * _MOST_INTERLEAVED]:
            if len(chain) < 3 and chain[-1] in ancestors([state], chain[-1].order) - {state}:
                chain.append(state)
        if len(chain) == 3 and chain[1].label == chain[2].label:
            if run := _template(chain[1], chain[2], ancestors(chain[1:2])):
                _follow(graph, run)
                if len(run.steps) > 1:
                    yield run


def mapped(graph: Numbering, results: Sequence[Node]) -> Run | None:
    """The run without states whose steps give these results, as its last role."""
    run = _template(results[0], results[1], ())
    if run is None or not isinstance(run.roles[-1], Computed):
        return None
    for number, result in enumerate(results):
        run.steps.append(_step(graph, run, {}, number))
        if run.steps[-1].get(run.roles[-1]) is not result:
            return None
    return run


def _template(first: Node, second: Node, earlier: Collection[Node]) -> Run | None:
    pairs: dict[tuple[Node, Node], Role | None] = {}

    def role(a: Node, b: Node, depth: int, counts: bool = False) -> Role | None:
        if a is b:
            return pairs.setdefault((a, b), Fixed(a, b))
        if a.number is not None and b.number is not None:
            counts = counts and a.type == b.type and _is_whole(a.number) and _is_whole(b.number)
            return (
                (pairs.get((a, b)) or pairs.setdefault((a, b), Counter(a, b))) if counts else None
            )
        if b.op != UNITS:
            a = a.bare
        if (a, b) not in pairs:
            pairs[a, b] = found(a, b, depth + 1) if depth < _DEEPEST else None
        return pairs[a, b]

    def found(a: Node, b: Node, depth: int) -> Role | None:
        if b.op == UNITS:
            inner = role(a.bare, b.bare, depth)
            return inner and Computed(a, b, [inner])
        if b in earlier and b.op != LEAF:
            return State(a, b) if _alike(a, b) else None
        if a.label != b.label:
            return None
        counts = b.op in (ROW, "getitem", "take", "scatter") or is_elementwise(b)
        for order in (a.operands, a.operands[::-1])[: 1 + (b.op in COMMUTATIVE)]:
            operands = [role(x, y, depth, counts) for x, y in zip(order, b.operands, strict=True)]
            if all(operands):
                return Computed(a, b, [operand for operand in operands if operand])
        return None

    if (last := role(first, second, 0)) is None:
        return None
    roles: dict[Role, None] = {}

    def add(one: Role) -> None:
        for operand in one.operands if isinstance(one, Computed) else ():
            if operand not in roles:
                add(operand)
        roles[one] = None

    add(last)
    makers = {r.first: r for kind in (State, Computed) for r in roles if isinstance(r, kind)}
    states = [r for r in roles if isinstance(r, State)]
    following: dict[Role, Role] = {s: makers[s.like] for s in states if s.like in makers}
    fits = len(following) == len(states) and all(
        s.like.type == f.like.type for s, f in following.items()
    )
    return Run(list(roles), following) if fits else None


def _follow(graph: Numbering, run: Run) -> None:
    """Add steps while there are any. The last may lack what nothing reads, if that cannot fail."""
    states = {state: graph.shaped(state.first, state.like.shape) for state in run.following}
    known: set[Node] = set()
    while True:
        step = _step(graph, run, states, len(run.steps))
        missing = [role for role in run.roles if role not in step]
        news = {step[r] for r in run.following.values() if isinstance(r, Computed) and r in step}
        if news <= known or not all(_is_total(role.like) for role in missing):
            return
        run.steps.append(step)
        known |= news
        if missing:
            return
        states = {state: step[role] for state, role in run.following.items()}


def _step(graph: Numbering, run: Run, states: dict[Role, Node], number: int) -> dict[Role, Node]:
    step = dict(states)
    for role in run.roles:
        if isinstance(role, Fixed):
            step[role] = role.like
        elif isinstance(role, Counter):
            if _is_whole(value := np.asarray(role.at(number)).astype(role.like.number.dtype)[()]):
                if value == role.at(number):
                    step[role] = graph.node(ir.Const(value))
        elif isinstance(role, Computed) and all(operand in step for operand in role.operands):
            if node := graph.find(role.like, [step[operand] for operand in role.operands]):
                step[role] = node
    return step


def _alike(a: Node, b: Node) -> bool:
    if isinstance(a.type, ty.TensorType) and isinstance(b.type, ty.TensorType):
        return a.type.dtype == b.type.dtype and squeezed(a.shape) == squeezed(b.shape)
    return a.type == b.type


def _is_whole(number: Any) -> bool:
    if number.dtype.kind == "f":
        return bool(abs(number) <= _EXACT and number == np.rint(number))
    return number.dtype.kind == "i"


def is_elementwise(node: Node) -> bool:
    return node.op in REGISTRY and REGISTRY[node.op].family is Family.ELEMENTWISE


def _is_total(node: Node) -> bool:
    if node.op == "getitem":
        return "i" not in node.detail.attrs["index"]
    if isinstance(node.detail, ir.Prim):
        return node.op == "matmul" or (is_elementwise(node) and is_float(node))
    return node.op in (UNITS, "Pack")


def is_float(node: Node) -> bool:
    return isinstance(node.type, ty.TensorType) and node.type.element in ty.FLOATS
