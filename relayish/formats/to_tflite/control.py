"""Turns branches and loops into IF and WHILE, whose subgraphs read nothing but their inputs."""

from __future__ import annotations

import numpy as np

from relayish.formats.exporting.graph import Body, Node, Spec, Tensor, captured, reads
from relayish.formats.exporting.tensors import Tensors, plain
from relayish.ir import dtypes as dt


def close(g: Tensors, body: Body) -> None:
    nodes, body.nodes = body.nodes, []
    for node in nodes:
        after = _never_empty(g, body, node) if node.op == "Loop" else []
        for inner in node.bodies:
            close(g, inner)
        if node.bodies:
            (_close_branch if node.op == "If" else _close_loop)(g, node)
        body.nodes += [node, *after]
    if body is g.main:
        _own_outputs(body, passes_on=False)


def _never_empty(g: Tensors, body: Body, loop: Node) -> list[Node]:
    """LiteRT's WHILE fails on a state with no elements, so such a state travels with a margin.

    Gives the nodes that take the margins off after the loop.
    """
    (step,), opening, after = loop.bodies, Body(), Body()
    for k, (first, param) in enumerate(zip(loop.inputs[2:], step.inputs[1:], strict=True)):
        if first is None or 0 not in first.shape:
            continue
        widths = [int(not size) for size in param.shape]
        spec = Spec(param.dtype, tuple(n if n is None else n or 1 for n in param.shape))
        sizes = [(n or 0) + width for n, width in zip(first.shape, widths, strict=True)]
        margins = g.constant([(width, 0) for width in widths], dt.INT32)
        with g.inside(body):
            loop.inputs[k + 2] = (
                g.node("PAD", [first, margins], spec)
                if None in first.shape
                else g.constant(np.zeros(sizes, param.dtype))
            )
        with g.inside(step):
            step.outputs[k + 1] = g.node("PAD", [step.outputs[k + 1], margins], spec)
        bounds = [g.constant(row, dt.INT32) for row in (widths, [-1] * param.rank)]
        for place, tensors, at in ((opening, step.inputs, k + 1), (after, loop.outputs, k)):
            place.nodes.append(Node("SLICE", [wide := Tensor(*spec), *bounds], [tensors[at]]))
            tensors[at] = wide
    step.nodes[:0] = opening.nodes
    return after.nodes


def _close_branch(g: Tensors, node: Node) -> None:
    outer = captured(*node.bodies)
    if not node.outputs:
        # It holds only checks, but a subgraph needs a result.
        node.outputs = [Tensor(dt.BOOL, ())]
        for side in node.bodies:
            side.outputs = [g.constant(True)]
    for side in node.bodies:
        side.inputs = list(outer)
        _own_outputs(side, passes_on=False)
    node.op, node.inputs = "IF", [*node.inputs, *outer]


def _close_loop(g: Tensors, node: Node) -> None:
    """The state gains the number of the pass, the condition and what the body reads, as needed."""
    (step,), (count, start, *first) = node.bodies, node.inputs
    (number, *params), (go, *following) = step.inputs, step.outputs
    outer = captured(step)
    outer += [count] if count and count.value is None and count not in outer else []
    test, going = Body(), Tensor(dt.BOOL, ())
    added: list[tuple[Tensor | None, Tensor, Tensor]] = [(x, x, x) for x in outer]
    if count is None or plain(start) is not True or plain(go) is not True:
        added.insert(0, (start, going, go))
        test.outputs = [going]
    if count or number in set(reads(step)):
        with g.inside(step):
            later = g.node("ADD", [number, g.constant(1, dt.INT32)], number.spec)
        added.insert(0, (g.constant(0, dt.INT32), number, later))
    with g.inside(test):
        if count:
            below = g.node("LESS", [number, count], going.spec)
            test.outputs = [
                g.node("LOGICAL_AND", [below, going], going.spec) if test.outputs else below
            ]
    starts, inputs, outputs = zip(*added, strict=True)
    step.inputs, step.outputs = [*params, *inputs], [*following, *outputs]
    test.inputs = step.inputs
    _own_outputs(test, passes_on=False)
    _own_outputs(step, passes_on=True)
    node.op, node.inputs, node.bodies = "WHILE", [*first, *starts], (test, step)
    node.outputs += [Tensor(*x.spec) for x in inputs]


def _own_outputs(body: Body, passes_on: bool) -> None:
    """Copy each output that no node gave it. With `passes_on`, an input may keep its own place."""
    made = {x for node in body.nodes for x in node.outputs}
    for k, x in enumerate(body.outputs):
        if x not in made and not (passes_on and body.inputs[k] is x):
            body.outputs[k] = Tensor(*x.spec)
            body.nodes.append(Node("CAST", [x], [body.outputs[k]]))
        made.discard(x)
