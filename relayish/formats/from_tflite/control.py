"""Loops, branches, calls and resource variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_tflite.graphs import Handle, Node, Rule, activation_name
from relayish.formats.from_tflite.reading import Graph
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt


def _while(node: Node) -> list[Any]:
    """What the body only hands on is not carried, so that what is known of it stays known.

    Counters are carried as int64, and equal ones only once, which is how the passes know a loop
    over a sequence.
    """
    importer, builder, first = node.importer, node.builder, node.operands()
    test, body = node.operator.calls
    if not len(first) == len(body.inputs) == len(body.outputs):
        counts = f"takes {len(body.inputs)} and gives {len(body.outputs)}"
        raise node.invalid(f"carries {len(first)} values, but its body {counts}")
    moving: list[int] = []
    counters: dict[tuple[int, int], list[int]] = {}
    for i, tensor in enumerate(body.inputs):
        if (stride := _stride(body, i)) and (start := first[i].constant) is not None and start >= 0:
            counters.setdefault((int(start), stride), []).append(i)
        elif body.outputs[i] is not tensor:
            moving.append(i)

    def merged(carried: Sequence[Traced]) -> list[Any]:
        values = dict(enumerate(first)) | dict(zip(moving, carried[len(counters) :], strict=True))
        for count, positions in zip(carried, counters.values(), strict=False):
            narrow = builder.value(ops.astype(count, first[positions[0]].element))
            values.update(dict.fromkeys(positions, narrow))
            importer.counters.add(narrow.atom)
            importer.wide[narrow.atom] = count
        return list(values.values())

    def condition(*carried: Traced) -> Any:
        results = importer.call(test, merged(carried))
        if len(results) != 1:
            raise node.invalid(f"has a condition that gives {len(results)} values")
        return results[0]

    def step(*carried: Traced) -> list[Any]:
        results = importer.call(body, merged(carried))
        counts = [count + stride for count, (_, stride) in zip(carried, counters, strict=False)]
        return counts + [results[i] for i in moving]

    starts = [np.int64(start) for start, _ in counters]
    return merged(builder.loop(starts + [first[i] for i in moving], condition, step))


def _stride(body: Graph, position: int) -> int:
    """The positive constant that each pass adds to a carried integer, or else 0."""
    old, new = body.inputs[position], body.outputs[position]
    writers = [operator for operator in body.operators if {old, new} & {*operator.outputs}]
    if len(writers) != 1 or old.shape or old.dtype not in (dt.INT32, dt.INT64):
        return 0
    (add,) = writers
    if add.kind != "ADD" or add.outputs != [new] or activation_name(add.options) != "NONE":
        return 0
    for base, amount in (add.inputs, add.inputs[::-1]) if len(add.inputs) == 2 else ():
        if base is old and amount and amount.stored is not None and not amount.shape:
            return max(int(amount.stored), 0)
    return 0


def _if(node: Node) -> list[Traced]:
    (condition, *args), call = node.operands(), node.importer.call
    then, otherwise = node.operator.calls
    return node.builder.branch(condition, lambda: call(then, args), lambda: call(otherwise, args))


def _call_once(node: Node) -> list[Any]:
    (graph,) = node.operator.calls
    if graph not in node.importer.initialised:
        node.importer.initialised.add(graph)
        node.importer.call(graph, [])
        node.importer.first = dict(node.importer.variables)
        held = node.importer.state.values
        node.importer.variables |= {key: x for key, x in held.items() if isinstance(key, Handle)}
    return []


def _assign_variable(node: Node) -> list[Any]:
    handle, state = node[0], node.importer.state
    node.importer.variables[handle] = node[1]
    if (first := node.importer.first.get(handle)) is not None and first.constant is not None:
        state.found(handle, (handle.name or b"variable").decode(errors="replace"), first.constant)
        if handle in state.values:
            state.values[handle] = node[1]
    return []


def _read_variable(node: Node) -> Traced:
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
