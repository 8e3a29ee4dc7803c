"""Gives a finished graph its quantized weights, which the rules have seen as plain constants."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from relayish.formats.exporting.graph import Body, Node, Tensor
from relayish.formats.exporting.tensors import Tensors
from relayish.ir.quantized import Quantized


def rounds(x: Tensor | None, *channels: int) -> Quantized | None:
    """The weight, if it asks for a product of integers and its scales vary only on these axes."""
    stored = x and x.stored
    return stored if stored and stored.rounds and stored.channels <= {*channels} else None


@dataclass
class Narrower:
    """`on_integers(g, node)` gives a node's results by other nodes, or changes it and gives None.

    `widen(g, weight, name)` makes floats of a weight: `at_start`, or else in each body.
    """

    g: Tensors
    on_integers: Callable[[Tensors, Node], list[Tensor] | None]
    widen: Callable[[Tensors, Quantized, str], Tensor]
    at_start: bool
    _widened: dict[Any, Tensor] = field(default_factory=dict)

    def run(self, body: Body) -> None:
        nodes, body.nodes, body.seen = body.nodes, [], {}
        with self.g.inside(body):
            for node in nodes:
                for inner in node.bodies:
                    self.run(inner)
                if (results := self.on_integers(self.g, node)) is not None:
                    assert results == body.nodes[-1].outputs
                    body.nodes[-1].outputs = node.outputs
                else:
                    node.inputs = [x and self._wide(x, body) for x in node.inputs]
                    body.nodes.append(node)

    def _wide(self, x: Tensor, body: Body) -> Tensor:
        if not (stored := x.stored) or x.dtype != stored.dtype:
            return x
        g, body = self.g, self.g.main if self.at_start else body
        if (x, body) not in self._widened:
            with g.inside(body):
                self._widened[x, body] = self.widen(g, stored, x.name)
        return self._widened[x, body]
