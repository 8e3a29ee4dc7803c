"""Operators that ONNX itself defines as graphs of simpler ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

from relayish.formats.from_onnx import structure
from relayish.formats.from_onnx.file import STANDARD
from relayish.formats.from_onnx.graphs import Scope, run
from relayish.formats.from_onnx.node import CONVERTERS, Node, converts
from relayish.formats.from_onnx.survey import schema_of


def _definition(n: Node, schema: Any) -> Any:
    def newest(versions: list[int]) -> int:
        return max((version for version in versions if version <= n.opset), default=min(versions))

    if schema.has_function:
        text = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    else:
        types = [
            onnx.TypeProto()
            if x is None
            else helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(np.dtype(x.element)), [d.value for d in x.dims]
            )
            for x in n.inputs
        ]
        text = schema.get_context_dependent_function_with_opset_version(
            newest(schema.context_dependent_function_opset_versions),
            n.proto.SerializeToString(),
            [type_.SerializeToString() for type_ in types],
        )
    return onnx.FunctionProto.FromString(text)


def _specialise(graph: Any, attributes: dict[str, Any], absent: set[str]) -> None:
    """Fill in the attributes that the body refers to, and leave out the inputs not given."""
    for _, inner in structure.graphs(graph):
        for node in inner.node:
            node.input[:] = ["" if name in absent else name for name in node.input]
            for attribute in [a for a in node.attribute if a.ref_attr_name]:
                name, source = attribute.name, attributes[attribute.ref_attr_name]
                if source.type:
                    attribute.CopyFrom(source)
                    attribute.name = name
                else:
                    node.attribute.remove(attribute)


@converts(
    "AffineGrid", "Attention", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU",
    "HammingWindow", "HannWindow", "LinearAttention", "LogCumSumExp", "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss", "RotaryEmbedding", "SoftmaxCrossEntropyLoss", "SwiGLU",
)  # fmt: skip
def _by_definition(n: Node, *operands: Any, **attributes: Any) -> Any:
    schema = schema_of(n.op, n.opset)
    function = _definition(n, schema)
    used = {node.op_type for node in function.node}
    if not used or not used <= CONVERTERS.keys():
        raise n.b.error("unsupported-operator", f"this form of {n.op} is not supported")
    wanted = [name for i, name in enumerate(function.output) if n.wants(i)]
    graph = helper.make_graph(
        function.node, n.op, [], [onnx.ValueInfoProto(name=y) for y in wanted]
    )
    args = {name: x for name, x in zip(function.input, operands, strict=False) if x is not None}
    given = {name: formal.default_value for name, formal in schema.attributes.items()}
    _specialise(graph, given | {a.name: a for a in n.proto.attribute}, {*function.input} - {*args})
    n.scope.model.count_uses(graph)
    opset = next((e.version for e in function.opset_import if e.domain in STANDARD), n.opset)
    path = structure.inside(n.scope.path, n.proto, n.op)
    scope = Scope(n.scope.model, opset)
    scope.narrow.update((name, n.narrow(i)) for i, name in enumerate(function.input))
    results = dict(zip(wanted, run(scope, graph, args, path), strict=True))
    return [results.get(name) for name in function.output]
