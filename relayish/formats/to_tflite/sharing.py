"""Keeps LiteRT from overwriting a tensor that is still needed.

Its views share their operand's memory, and some operators write their result over an operand that
nothing else reads. It counts the readers of that operand and of the memory's first owner, but not
those of a tensor in between. So a view of such a tensor is taken from a copy.
"""

from __future__ import annotations

from collections import defaultdict

from relayish.formats.exporting.graph import Body, Node, Tensor

_VIEWS = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS"}
_IN_PLACE = {"ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE"}


def copy_shared(body: Body) -> None:
    """The bodies within must already read nothing from outside."""
    readers: dict[Tensor | None, list[Node | None]] = defaultdict(list)
    for node in body.nodes:
        for x in node.inputs:
            readers[x].append(node)
        for inner in node.bodies:
            copy_shared(inner)
    for x in body.outputs:
        readers[x].append(None)
    sharing = {node.outputs[0] for node in body.nodes if node.op in _VIEWS | _IN_PLACE}

    def is_overwritten(node: Node) -> bool:
        while node.op in _VIEWS:
            reader, *others = readers[node.outputs[0]] or [None]
            if others or reader is None:
                return False
            node = reader
        return node.op in _IN_PLACE

    nodes = []
    for node in body.nodes:
        steps, x = [node], node.inputs[0] if node.op in _VIEWS else None
        if x in sharing and len(readers[x]) > 1 and is_overwritten(node):
            view, copy = node.outputs[0], Tensor(*x.spec)
            if x.rank:
                node.inputs[0] = copy
                steps.insert(0, Node("CONCATENATION", [x], [copy], {"axis": 0}))
            else:
                node.outputs = [Tensor(*view.spec)]
                steps.append(Node("CONCATENATION", [*node.outputs], [view], {"axis": 0}))
        nodes += steps
    body.nodes = nodes
