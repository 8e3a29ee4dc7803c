"""How the nodes of an ONNX graph hang together: subgraphs, what each node reads, and order."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from relayish.formats.from_onnx.file import shown


def title(node: Any) -> str:
    """A node's name, or else that of its first output."""
    return shown(node.name or next(filter(None, node.output), ""))


def subgraphs(node: Any) -> Iterator[tuple[str, Any]]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g


def inside(path: str, node: Any, attribute: str) -> str:
    """The path of a subgraph, such as `outer/body/inner/then_branch`."""
    return "/".join(filter(None, (path, title(node), shown(attribute))))


def graphs(graph: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A graph and all those in it, each with its path."""
    yield path, graph
    for node in graph.node:
        for name, inner in subgraphs(node):
            yield from graphs(inner, inside(path, node, name))


def initializers(graph: Any) -> dict[str, Any]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {tensor.name: tensor for tensor in graph.initializer} | sparse


def reads(node: Any) -> set[str]:
    """The names that a node takes from around it, those in its subgraphs included."""
    names = set(node.input)
    for _, graph in subgraphs(node):
        used = {value.name for value in graph.output}.union(*map(reads, graph.node))
        own = {name for inner in graph.node for name in inner.output}
        names |= used - own - {value.name for value in graph.input} - initializers(graph).keys()
    return names - {""}


def in_order(graph: Any) -> list[Any]:
    """The nodes, each after those that it reads, and otherwise as the file has them.

    Those on a cycle come last, where their inputs are found missing.
    """
    nodes = list(graph.node)
    makers = {name: i for i, node in enumerate(nodes) for name in node.output}
    waits = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    readers = defaultdict(list)
    for i, earlier in enumerate(waits):
        for maker in earlier:
            readers[maker].append(i)
    ready, order = [i for i, earlier in enumerate(waits) if not earlier], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for i in readers[done]:
            waits[i].discard(done)
            if not waits[i]:
                heapq.heappush(ready, i)
    return [nodes[i] for i in order + [i for i, earlier in enumerate(waits) if earlier]]
