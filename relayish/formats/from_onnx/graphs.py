"""Translates a graph node by node, and its `If`s into branches.

An `If` whose branches give different ranks has no type of its own. The nodes after it then move
into both branches, as far as it takes for the ranks to agree.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from relayish.diagnostics import Span
from relayish.formats.from_onnx import narrow, structure
from relayish.formats.from_onnx.file import File, narrow_dtype, shown
from relayish.formats.from_onnx.lists import Listed, emitted
from relayish.formats.from_onnx.node import CONVERTERS, Narrowed, Node, converts
from relayish.formats.from_onnx.survey import schema_of
from relayish.formats.importing import Builder, RanksDiffer, Traced
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir

Then = Callable[[list[Any]], list[Any]]
"""What is still to be done with a graph's outputs."""


class Model:
    """With `narrowly`, an `If` on sizes whose ranks differ is required to take its first branch."""

    def __init__(self, file: File, narrowly: bool = False) -> None:
        self.file, self.b, self.narrowly = file, Builder(file.path), narrowly
        self.notices: list[str] = []
        self.uses: Counter[str] = Counter()
        self.codes: dict[ir.Atom, tuple[Any, ...]] = {}
        """For a value that was quantized here: what it was, its scale and its zero point."""
        self.dynamic: set[ir.Atom] = set()
        """The scales that the model finds as it runs."""
        self._prepared: dict[int, tuple[Any, list[Any], dict[str, Traced]]] = {}
        self.count_uses(file.model.graph)

    def count_uses(self, whole: Any) -> None:
        """Graphs may share a name. A count that is too high only forgoes a shortcut."""
        for _, graph in structure.graphs(whole):
            self.uses.update(name for node in graph.node for name in node.input if name)
            self.uses.update(value.name for value in graph.output)

    def prepared(self, graph: Any) -> tuple[list[Any], dict[str, Traced]]:
        """A graph's nodes in order, and its weights. A subgraph may be traced many times."""
        if id(graph) not in self._prepared:
            weights = {
                name: self.b.stored(self.file.array(tensor), shown(name))
                for name, tensor in structure.initializers(graph).items()
                if self.uses[name]
            }
            self._prepared[id(graph)] = graph, structure.in_order(graph), weights
        return self._prepared[id(graph)][1:]


@dataclass(frozen=True)
class Scope:
    model: Model
    opset: int
    path: str = ""
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    narrow: ChainMap[str, dt.Element | None] = field(default_factory=ChainMap)
    makers: dict[str, Node] = field(default_factory=dict)

    def read(self, name: str) -> Any:
        if name not in self.values:
            message = f"`{shown(name)}` is read here, but nothing before gives it"
            raise self.model.b.error("bad-file", message)
        return self.values[name]

    def child(self, path: str) -> Scope:
        return Scope(self.model, self.opset, path, self.values.new_child(), self.narrow.new_child())


def run(outer: Scope, graph: Any, args: dict[str, Any], path: str, then: Then = list) -> list[Any]:
    nodes, weights = outer.model.prepared(graph)
    scope = outer.child(path)
    scope.values.update(weights | args)
    scope.narrow.update((k, narrow_dtype(x)) for k, x in structure.initializers(graph).items())
    scope.narrow.update((v.name, narrow.declared(v)) for v in graph.input if v.name in args)
    return _run_nodes(scope, nodes, [value.name for value in graph.output], then)


def call(n: Node, attribute: str, args: Sequence[Any] = (), then: Then = list) -> list[Any]:
    """The outputs of one of a node's subgraphs."""
    graph = n.attributes[attribute]
    names = [value.name for value in graph.input]
    if len(names) != len(args):
        stored = structure.initializers(graph)
        names = [name for name in names if name not in stored]
    if len(names) != len(args):
        message = f"`{attribute}` takes {len(names)} inputs, but is given {len(args)}"
        raise n.b.error("arity", message)
    path = structure.inside(n.scope.path, n.proto, attribute)
    values = [arg if isinstance(arg, Listed) else n.b.value(arg) for arg in args]
    return run(n.scope, graph, dict(zip(names, values, strict=True)), path, then)


def _run_nodes(scope: Scope, nodes: list[Any], outputs: list[str], then: Then) -> list[Any]:
    b = scope.model.b
    for position, proto in enumerate(nodes):
        with b.at(_describe(proto, scope.path)) as span:
            n = _node(scope, proto)
            try:
                _bind(scope, n, CONVERTERS[n.op](n, *n.inputs, **n.attributes))
            except RanksDiffer:
                if n.op != "If":
                    raise
                return _fork(n, span, nodes[position + 1 :], outputs, then)
    return then([scope.read(name) for name in outputs])


def _describe(proto: Any, path: str) -> str:
    inputs = ", ".join(map(shown, proto.input))
    where = f" in {path}" if path else ""
    return f"node `{structure.title(proto)}`{where}: {proto.op_type}({inputs})"


def _node(scope: Scope, proto: Any) -> Node:
    b, file = scope.model.b, scope.model.file
    schema, names = schema_of(proto.op_type, scope.opset), list(proto.input)
    while len(names) > (schema.min_input if schema else 0) and not names[-1]:
        names.pop()
    attributes = {attribute.name: file.attribute(attribute) for attribute in proto.attribute}
    if schema is None:
        inputs = [scope.read(name) if name else None for name in names]
        return Node(b, proto, scope.opset, scope, inputs, attributes)
    if not schema.min_input <= len(names) <= schema.max_input:
        raise b.error("arity", f"{proto.op_type} cannot take {len(names)} inputs")
    inputs = [scope.read(name) if name else None for name in names]
    for position, given in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if given is None and formal.option != formal.option.Optional:
            raise b.error("arity", f"the input `{formal.name}` of {proto.op_type} is missing")
        if isinstance(given, Listed) and not any("seq" in kind for kind in formal.types):
            raise b.error("type-mismatch", f"`{formal.name}` must be a tensor, not a sequence")
    for name, formal in schema.attributes.items():
        if formal.required and name not in attributes:
            raise b.error("bad-attribute", f"{proto.op_type} needs the attribute `{name}`")
    return Node(b, proto, scope.opset, scope, inputs, attributes)


def _bind(scope: Scope, n: Node, results: Any) -> None:
    results = results if type(results) in (list, tuple) else [results]
    for position, name in enumerate(n.proto.output):
        if not n.wants(position):
            continue
        if position >= len(results):
            message = f"{n.op} gives {len(results)} outputs here, not {len(n.proto.output)}"
            raise n.b.error("arity", message)
        result, dtype = results[position], None
        if not isinstance(result, Listed):
            if not isinstance(result, Narrowed):
                result = Narrowed(result, narrow.of_output(n, schema_of(n.op, n.opset), position))
            result, dtype = narrow.settled(n, n.b.value(result.value), result.dtype)
            n.b.name(result, shown(name))
        scope.values[name], scope.narrow[name], scope.makers[name] = result, dtype, n


def _branch(n: Node, then: Then) -> list[Any]:
    condition = n.inputs[0]
    if condition.constant is not None and condition.element == dt.BOOL:
        return call(n, "then_branch" if n.scalar(condition).constant else "else_branch", (), then)
    return list(
        n.b.branch(
            condition,
            lambda: emitted(n.b, call(n, "then_branch", (), then)),
            lambda: emitted(n.b, call(n, "else_branch", (), then)),
        )
    )


@converts("If")
def _if(n: Node, condition: Traced, *, then_branch: Any, else_branch: Any) -> list[Any]:
    try:
        return _branch(n, list)
    except RanksDiffer:
        if not (n.scope.model.narrowly and n.b.follows_from_sizes(condition)):
            raise
    name = structure.title(n.proto)
    n.scope.model.notices.append(f"takes only the sizes for which the If `{name}` is true")
    n.b.check(condition, "these sizes pick the branch of another rank, which was left out")
    return call(n, "then_branch")


def _fork(n: Node, span: Span, rest: list[Any], outputs: list[str], then: Then) -> list[Any]:
    def carry_on(results: list[Any]) -> list[Any]:
        scope = n.scope.child(n.scope.path)
        with n.b.at(span):
            _bind(scope, n, results)
            return _run_nodes(scope, rest, outputs, then)

    return _branch(n, carry_on)
