"""The dataflow graph that an exporter fills: tensors, the target's nodes, and nested bodies.

Two kinds of node are the same for every target. `If` takes a condition and has two bodies. `Loop`
takes a count (or None), a condition and the state; its body takes the number of the pass and the
state, and gives the next condition, the next state, and rows to stack. A body may read any tensor
made before it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from relayish.ir.quantized import Quantized

Shape: TypeAlias = tuple[int | None, ...]
T = TypeVar("T")
next_serial = itertools.count().__next__


class Spec(NamedTuple):
    """A size that is None is known only as the model runs."""

    dtype: str
    shape: Shape


class Made(NamedTuple):
    """The operation that gave a tensor, whichever of the target's nodes carry it out."""

    op: str
    inputs: tuple[Tensor, ...]
    attrs: dict[str, Any]


@dataclass(eq=False)
class Tensor:
    dtype: str
    shape: Shape
    value: np.ndarray | None = field(default=None, repr=False)
    name: str = ""
    made: Made | None = field(default=None, repr=False)
    serial: int = field(default_factory=next_serial)
    stored: Quantized | None = field(default=None, repr=False)
    """For a constant, its narrow form. `value` is that widened, or in a narrow tensor its codes."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def source(self, *ops: str) -> Made | None:
        return self.made if self.made is not None and self.made.op in ops else None


Size: TypeAlias = int | Tensor


@dataclass(eq=False)
class Node:
    """A node that is a `check` stays although nothing reads it."""

    op: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attrs: dict[str, Any] = field(default_factory=dict)
    bodies: Sequence[Body] = ()
    check: str = ""


@dataclass(eq=False)
class Body:
    inputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    seen: dict[Hashable, Any] = field(default_factory=dict)
    """The results of the operations that it already holds."""


def all_nodes(body: Body) -> Iterator[Node]:
    for node in body.nodes:
        yield node
        for inner in node.bodies:
            yield from all_nodes(inner)


def reads(body: Body) -> Iterator[Tensor]:
    for node in body.nodes:
        yield from filter(None, node.inputs)
        for inner in node.bodies:
            yield from reads(inner)
    yield from body.outputs


def captured(*bodies: Body) -> list[Tensor]:
    """The tensors that the bodies read from outside, apart from constants."""
    found: dict[Tensor | None, None] = {}
    for body in bodies:
        own = {None, *body.inputs, *(x for node in body.nodes for x in node.outputs)}
        read = (x for node in body.nodes for x in (*node.inputs, *captured(*node.bodies)))
        found.update((x, None) for x in (*read, *body.outputs) if x not in own)
    return [x for x in found if x is not None and x.value is None]


def prune(main: Body) -> None:
    """Remove the nodes, and the results of branches and loops, that lead to no output or check."""
    needs: dict[Any, list[Any]] = defaultdict(list)
    work: list[Any] = list(main.outputs)

    def scan(body: Body, owner: Node | None) -> None:
        for node in body.nodes:
            work.extend([node] if node.check else [])
            needs[node] += [owner, *node.inputs[: 2 if node.bodies else None]]
            for k, output in enumerate(node.outputs):
                needs[output] += [node, *(b.outputs[k + (node.op == "Loop")] for b in node.bodies)]
            if node.op == "Loop":
                (step,) = node.bodies
                needs[node].append(step.outputs[0])
                states = zip(step.inputs[1:], node.inputs[2:], node.outputs, strict=False)
                for param, first, last in states:
                    needs[param] += [first, last]
                    needs[last].append(param)
            for inner in node.bodies:
                scan(inner, node)

    def kept(items: Sequence[T], outputs: Sequence[Tensor]) -> list[T]:
        return [item for item, output in zip(items, outputs, strict=False) if output in live]

    def sweep(body: Body) -> None:
        body.nodes = [node for node in body.nodes if node in live]
        for node in body.nodes:
            fixed = int(node.op == "Loop")
            for inner in node.bodies:
                inner.inputs[1:] = kept(inner.inputs[1:], node.outputs)
                inner.outputs[fixed:] = kept(inner.outputs[fixed:], node.outputs)
                sweep(inner)
            if node.bodies:
                node.inputs[2:] = kept(node.inputs[2:], node.outputs)
                node.outputs = kept(node.outputs, node.outputs)

    scan(main, None)
    live: set[Any] = set()
    while work:
        if (item := work.pop()) not in live:
            live.add(item)
            work += needs.get(item, ())
    sweep(main)
