"""Loops, branches, calls and resource variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relayish.formats.from_tflite.graphs import Handle, Node, Rule
from relayish.formats.from_tflite.reading import Graph
from relayish.formats.importing import Value


def _while(node: Node) -> list[Any]:
    """What the body only hands on is not carried, so that what is known of it stays known."""
    importer, first, (test, body) = node.importer, node.operands(), node.operator.calls
    if not len(first) == len(body.inputs) == len(body.outputs):
        counts = f"takes {len(body.inputs)} and gives {len(body.outputs)}"
        raise node.invalid(f"carries {len(first)} values, but its body {counts}")
    moving = [i for i, tensor in enumerate(body.inputs) if body.outputs[i] is not tensor]
    rising = [i for i in moving if _counts_up(body, i) and importer.is_natural(first[i])]

    def merged(carried: Sequence[Value]) -> list[Any]:
        values = dict(enumerate(first)) | dict(zip(moving, carried, strict=True))
        importer.counters.update(values[i].atom for i in rising)
        return list(values.values())

    def condition(*carried: Value) -> Any:
        results = importer.call(test, merged(carried))
        if len(results) != 1:
            raise node.invalid(f"has a condition that gives {len(results)} values")
        return results[0]

    def step(*carried: Value) -> list[Any]:
        results = importer.call(body, merged(carried))
        return [results[i] for i in moving]

    return merged(node.builder.loop([first[i] for i in moving], condition, step))


def _counts_up(body: Graph, position: int) -> bool:
    """Whether a pass only adds a constant to a carried integer, and not a negative one."""
    old, new = body.inputs[position], body.outputs[position]
    for operator in body.operators:
        if operator.outputs == [new] and operator.kind == "ADD" and old in operator.inputs:
            steps = [t.stored for t in operator.inputs if t and t.stored is not None]
            return old.dtype.startswith("int") and any((step >= 0).all() for step in steps)
    return False


def _if(node: Node) -> list[Value]:
    (condition, *args), call = node.operands(), node.importer.call
    then, otherwise = node.operator.calls
    return node.builder.branch(condition, lambda: call(then, args), lambda: call(otherwise, args))


def _call_once(node: Node) -> list[Any]:
    (graph,) = node.operator.calls
    if graph not in node.importer.initialised:
        node.importer.initialised.add(graph)
        node.importer.call(graph, [])
    return []


def _assign_variable(node: Node) -> list[Any]:
    node.importer.variables[node[0]] = node[1]
    return []


def _read_variable(node: Node) -> Value:
    if node[0] not in node.importer.variables:
        raise node.invalid("reads a variable that nothing has set")
    return node.importer.variables[node[0]]


RULES: dict[str, Rule] = {
    "ASSIGN_VARIABLE": _assign_variable,
    "CALL_ONCE": _call_once,
    "IF": _if,
    "READ_VARIABLE": _read_variable,
    "STABLEHLO_COMPOSITE": lambda node: node.importer.call(node.operator.calls[0], node.operands()),
    "VAR_HANDLE": lambda node: Handle(
        node.option("container", b""), node.option("sharedName", b"")
    ),
    "WHILE": _while,
}
