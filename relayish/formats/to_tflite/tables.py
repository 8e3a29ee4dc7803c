"""A graph as the tables of a TFLite or Circle file."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import error
from relayish.formats.exporting.graph import Body, Node, Tensor
from relayish.formats.exporting.lowering import Lowered, Port
from relayish.formats.flatbuffer import schema
from relayish.formats.to_tflite.arithmetic import tensor_type
from relayish.formats.to_tflite.recurrent import VARIABLE
from relayish.formats.to_tflite.versions import version
from relayish.ir import dtypes as dt
from relayish.ir import walk
from relayish.ir.quantized import Quantized

_MOST_BYTES = 2**31 - 2**24  # what a flatbuffer can hold, less room for the operators
_ALIGNMENT = 16
_LAST_SHORT_CODE = 127
_OPTIONS = {
    **dict.fromkeys(["SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX"], "Reducer"),
    **dict.fromkeys(["REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"], "Reducer"),
    **dict.fromkeys(["MAX_POOL_2D", "AVERAGE_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MAXIMUM", "MINIMUM"], "MaximumMinimum"),
    "GRU": "GRU",
    "PADV2": "PadV2",
    "TOPK_V2": "TopKV2",
    "BATCH_MATMUL": "BatchMatMul",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "CAST": "",
    "RESHAPE": "",
}
"""The options tables that are not named after their operator, or that operands make needless."""


def model(main: Body, lowered: Lowered, extension: str) -> Any:
    tables = _Tables(lowered)
    tables.subgraph(main, "main")
    first = tables.subgraphs[0]
    signature = _table(
        "SignatureDef",
        signatureKey="serving_default",
        inputs=_tensor_maps(lowered.inputs, first.inputs),
        outputs=_tensor_maps(lowered.outputs, first.outputs),
    )
    for port, index in zip(lowered.outputs, first.outputs, strict=True):
        first.tensors[index].name = port.name
    codes = [
        _table(
            "OperatorCode",
            builtinCode=(code := getattr(schema("BuiltinOperator"), op)),
            deprecatedBuiltinCode=min(code, _LAST_SHORT_CODE),
            version=number,
        )
        for op, number in tables.versions.items()
    ]
    return _table(
        "Model",
        version=0 if extension == ".circle" else 3,
        description="relayish",
        operatorCodes=codes,
        subgraphs=tables.subgraphs,
        buffers=tables.buffers,
        signatureDefs=[signature],
    )


def _table(kind: str, /, **fields: Any) -> Any:
    table = schema(f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(table, name), f"{kind} has no field {name}"
        setattr(table, name, value)
    return table


def _tensor_maps(ports: Sequence[Port], indices: Sequence[int]) -> list[Any]:
    pairs = zip(ports, indices, strict=True)
    return [_table("TensorMap", name=port.name, tensorIndex=index) for port, index in pairs]


def _quantization(stored: Quantized) -> Any:
    if stored.scale is None:
        return None
    scale, zero = map(np.ravel, np.broadcast_arrays(stored.scale, stored.parts.get("zero", 0)))
    fields = {"zeroPoint": zero.astype(np.int64), "quantizedDimension": min(stored.channels or [0])}
    return _table("QuantizationParameters", scale=scale, **fields)


def _pack_aligned(table: Any, builder: Any) -> Any:
    builder.Prep(_ALIGNMENT, len(table.data))
    return type(table).Pack(table, builder)


class _Tables:
    def __init__(self, lowered: Lowered) -> None:
        self.ports = {port.tensor: port for port in lowered.inputs}
        self.taken = {port.name for port in (*lowered.inputs, *lowered.outputs)}
        self.subgraphs: list[Any] = []
        self.buffers = [_table("Buffer")]
        self.versions: dict[str, int] = {}
        self._buffer_of: dict[Tensor, int] = {}
        self._bytes = 0

    def subgraph(self, body: Body, name: str) -> int:
        position = len(self.subgraphs)
        self.subgraphs.append(graph := _table("SubGraph", name=self._fresh(name), tensors=[]))
        numbers: dict[Tensor | None, int] = {None: -1}

        def indices(tensors: Sequence[Tensor | None], stem: str) -> list[int]:
            for x in tensors:
                if x is not None and x not in numbers:
                    numbers[x] = len(graph.tensors)
                    graph.tensors.append(self._tensor(x, stem, {} if position else self.ports))
            return [numbers[x] for x in tensors]

        graph.inputs, graph.operators = indices(body.inputs, "carried"), []
        for node in body.nodes:
            operator = self._operator(node)
            operator.inputs = indices(node.inputs, "constant")
            operator.outputs = indices(node.outputs, node.check or node.op.lower())
            graph.operators.append(operator)
        graph.outputs = indices(body.outputs, "result")
        return position

    def _fresh(self, stem: str) -> str:
        self.taken.add(name := walk.unique(stem, self.taken))
        return name

    def _tensor(self, x: Tensor, stem: str, ports: Mapping[Tensor, Port]) -> Any:
        port = ports.get(x)
        usual = port.example if port and len(port.example) == x.rank else [1] * x.rank
        return _table(
            "Tensor",
            name=port.name if port else self._fresh(x.name or stem),
            type=tensor_type(x.dtype),
            shape=[other if n is None else n for n, other in zip(x.shape, usual, strict=True)],
            shapeSignature=[-1 if n is None else n for n in x.shape] if None in x.shape else None,
            hasRank=True,
            isVariable=x.made is VARIABLE,
            buffer=self._buffer(x),
            quantization=_quantization(x.stored) if x.stored and x.dtype in dt.NARROW else None,
        )

    def _buffer(self, x: Tensor) -> int:
        if x.value is not None and x.value.size and x not in self._buffer_of:
            self._bytes += x.value.nbytes
            if self._bytes > _MOST_BYTES:
                raise error("cannot-export", "a flatbuffer cannot hold more than 2 GiB of weights")
            self._buffer_of[x] = len(self.buffers)
            table = _table("Buffer", data=np.frombuffer(x.value.tobytes(), np.uint8))
            table.Pack = functools.partial(_pack_aligned, table)
            self.buffers.append(table)
        return self._buffer_of.get(x, 0)

    def _operator(self, node: Node) -> Any:
        self.versions[node.op] = max(self.versions.get(node.op, 1), version(node))
        operator = _table("Operator", opcodeIndex=list(self.versions).index(node.op))
        roles = ("cond", "body") if node.op == "WHILE" else ("then", "else")
        pairs = zip(roles, node.bodies, strict=False)
        fields = node.attrs | {f"{k}SubgraphIndex": self.subgraph(body, k) for k, body in pairs}
        kind = _OPTIONS.get(node.op, node.op.title().replace("_", "")) + "Options"
        if fields or hasattr(schema("BuiltinOptions"), kind):
            operator.builtinOptionsType = getattr(schema("BuiltinOptions"), kind)
            operator.builtinOptions = _table(kind, **fields)
        return operator
