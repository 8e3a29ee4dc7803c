"""A graph as the bytes of an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import error
from relayish.formats.exporting.graph import Body, Node, Tensor, all_nodes, reads
from relayish.formats.exporting.lowering import Lowered, Port
from relayish.formats.to_onnx import quantized
from relayish.formats.to_onnx.operators import ELEMENT_TYPES
from relayish.ir import dtypes as dt
from relayish.ir import walk
from relayish.ir.dims import Dim

OPSET = 18
_IR_VERSION = 8
_DOMAINS = {quantized.LSTM: "com.microsoft"}
_MOST_BYTES = 2**31 - 2**24  # what protobuf can hold, less room for the nodes


def serialised(onnx: Any, main: Body, lowered: Lowered) -> bytes:
    constants = [x for x in dict.fromkeys(reads(main)) if x.value is not None]
    if sum(x.value.nbytes for x in constants if x.value is not None) > _MOST_BYTES:
        raise error("cannot-export", "an ONNX file cannot hold more than 2 GiB of weights")
    protos = _Protos(onnx, main, lowered)
    graph = protos.graph(main, lowered.name, lowered.inputs, lowered.outputs)
    for x in constants:
        assert x.value is not None
        plain = x.value.view(np.uint16) if x.dtype == dt.BFLOAT16 else x.value
        graph.initializer.append(onnx.numpy_helper.from_array(plain, protos.name(x)))
        graph.initializer[-1].data_type = ELEMENT_TYPES[x.dtype]
    versions = {"": OPSET} | {_DOMAINS[n.op]: 1 for n in all_nodes(main) if n.op in _DOMAINS}
    model = onnx.helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in versions.items()],
        producer_name="relayish",
    )
    return bytes(model.SerializeToString())


class _Protos:
    def __init__(self, onnx: Any, main: Body, lowered: Lowered) -> None:
        self.onnx, self.helper = onnx, onnx.helper
        self.taken = {port.name for port in (*lowered.inputs, *lowered.outputs)}
        self.names = {port.tensor: port.name for port in lowered.inputs}
        self.node_names: set[str] = set()
        self.read = set(reads(main))
        made = {x for node in main.nodes for x in node.outputs}
        for port in lowered.outputs:
            if port.tensor in made:
                self.names.setdefault(port.tensor, port.name)
        for node in all_nodes(main):
            for x in node.outputs:
                x.name = node.op.lower()

    def fresh(self, stem: str) -> str:
        self.taken.add(name := walk.unique(stem, self.taken))
        return name

    def name(self, x: Tensor | None) -> str:
        if x is not None and x not in self.names:
            self.names[x] = self.fresh(x.name or ("carried" if x.value is None else "constant"))
        return "" if x is None else self.names[x]

    def info(self, name: str, x: Tensor, dims: Sequence[Dim] = ()) -> Any:
        labels = [None if size.unknown else str(size) for size in dims]
        labels = labels if len(labels) == x.rank else [None] * x.rank
        shape = [label if n is None else n for n, label in zip(x.shape, labels, strict=True)]
        return self.helper.make_tensor_value_info(name, ELEMENT_TYPES[x.dtype], shape)

    def graph(self, body: Body, name: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> Any:
        nodes = [self.node(node) for node in body.nodes]
        for port in outputs:
            if port.name != (source := self.name(port.tensor)):
                nodes.append(self.helper.make_node("Identity", [source], [port.name]))
        infos = ([self.info(p.name, p.tensor, p.dims) for p in ps] for ps in (inputs, outputs))
        return self.helper.make_graph(nodes, name or "main", *infos)

    def subgraph(self, body: Body, name: str) -> Any:
        """Each output of a body must be a value of its own, made by one of its nodes."""
        inputs = [*body.inputs[:1], Tensor(dt.BOOL, (), name="go"), *body.inputs[1:]]
        made, outputs = {x for node in body.nodes for x in node.outputs}, []
        for x in body.outputs:
            outputs.append(Port(self.name(x) if x in made else self.fresh("result"), x, ()))
            made.discard(x)
        ports = [Port(self.name(x), x, ()) for x in inputs] if body.inputs else []
        return self.graph(body, self.fresh(name), ports, outputs)

    def node(self, node: Node) -> Any:
        attrs = {
            key: self.onnx.numpy_helper.from_array(value)
            if isinstance(value, np.ndarray)
            else value
            for key, value in node.attrs.items()
        }
        if node.bodies and not node.outputs:
            # It holds only checks, but ONNX wants a result.
            node.outputs = [Tensor(dt.BOOL, (), name="checked")]
            for body in node.bodies:
                body.outputs.append(node.inputs[node.op == "Loop"] or body.outputs[0])
        keys = ("body",) if node.op == "Loop" else ("then_branch", "else_branch")
        attrs |= {
            key: self.subgraph(body, key) for key, body in zip(keys, node.bodies, strict=False)
        }
        inputs, outputs = list(map(self.name, node.inputs)), list(map(self.name, node.outputs))
        if "hidden_size" in attrs:
            outputs = [self.name(x) if x in self.read else "" for x in node.outputs]
        for names in (inputs, outputs):
            while names and not names[-1]:
                names.pop()
        self.node_names.add(name := walk.unique(node.check or node.op, self.node_names))
        domain = _DOMAINS.get(node.op)
        return self.helper.make_node(node.op, inputs, outputs, name, domain=domain, **attrs)
