"""Turns a flatbuffer into plain records in which every index has been checked and followed."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from relayish.formats import flatbuffer
from relayish.formats.importing import damaged, identify
from relayish.ir import dtypes as dt
from relayish.ir.quantized import Stored, fault_in_scale, quantized
from relayish.storage.files import unreadable

T = TypeVar("T")
QUANTIZED = ("int4", "uint4", "int8", "uint8", "int16")
HALVES = ("float16", "bfloat16")
_CALLS = {
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "CALL_ONCE": ("initSubgraphIndex",),
    "STABLEHLO_COMPOSITE": ("decompositionSubgraphIndex",),
}
_STORAGE = {dt.BOOL: "u1", "bfloat16": "<u2", "int4": "u1", "uint4": "u1"}
_DEEPEST = 30
_MOST_AXES = 32


class _Damage(Exception):
    pass


@dataclass(eq=False)
class Tensor:
    """`sizes` has None where the file leaves a size of `shape` open."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    sizes: tuple[int | None, ...]
    variable: bool
    stored: np.ndarray | None = None
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None
    encoding: str | None = None
    """How the contents are packed, if in a way that is not read."""
    fault: str | None = None
    """What is wrong with its scale, which matters only if the tensor is used."""

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None and self.dtype in QUANTIZED

    def contents(self) -> Stored:
        """A matrix stays as narrow as it is."""
        assert self.stored is not None
        if self.dtype not in (*QUANTIZED, *HALVES):
            return self.stored.astype(self.dtype)
        codes = self.stored.view(dt.BFLOAT16.numpy) if self.dtype == dt.BFLOAT16 else self.stored
        made = quantized(codes, self.scale, self.zero) if self.is_quantized else quantized(codes)
        return made if made.ndim > 1 and made.size else made.widened()


@dataclass(eq=False)
class Operator:
    """An operand that is left out is None. `calls` are the subgraphs that its options name."""

    kind: str
    place: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Any
    calls: list[Graph]
    intermediates: list[Tensor]


@dataclass(eq=False)
class Graph:
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator] = field(default_factory=list)


@dataclass
class Entry:
    """A subgraph with the names and the order that its signature gives."""

    graph: Graph
    inputs: list[tuple[str, Tensor]]
    outputs: list[tuple[str, Tensor]]


@dataclass
class File:
    """`graphs` are those that the entry reaches."""

    path: Path
    is_circle: bool
    entry: Entry
    graphs: list[Graph]
    signatures: list[str]

    def operators(self) -> Iterator[Operator]:
        return (operator for graph in self.graphs for operator in graph.operators)


def read(path: Path) -> File:
    identifier = identify(path, "tflite", "circle")[4:8]
    if identifier not in flatbuffer.IDENTIFIERS.values():
        raise unreadable(path, "it does not start as a TFLite or a Circle file does")
    root = flatbuffer.schema("ModelT")
    try:
        data = path.read_bytes()
        reader = _Reader(root.InitFromPackedBuf(data, 0), data)
        entry = reader.entry()
    except _Damage as cause:
        raise damaged(path, str(cause)) from None
    except (struct.error, LookupError, TypeError, ValueError, OverflowError):
        raise damaged(path, "one of its tables points outside it") from None
    signatures = [_text(found.signatureKey) for found in reader.model.signatureDefs or ()]
    return File(path, identifier == b"CIR0", entry, list(reader.graphs.values()), signatures)


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _numbers(vector: Any) -> list[int]:
    return [] if vector is None else [int(number) for number in vector]


def _item(items: Sequence[T] | None, index: int, what: str) -> T:
    if not 0 <= index < len(items or ()) or items is None:
        raise _Damage(f"it refers to {what} {index}, but has {len(items or ())}")
    return items[index]


class _Reader:
    def __init__(self, model: Any, data: bytes) -> None:
        self.model, self.data = model, data
        self.graphs: dict[int, Graph] = {}
        self.open: list[int] = []

    def entry(self) -> Entry:
        signature = next(iter(self.model.signatureDefs or ()), None)
        graph = self.graph(signature.subgraphIndex if signature else 0)

        def named(side: str) -> list[tuple[str, Tensor]]:
            if not signature:
                return [(tensor.name, tensor) for tensor in dict.fromkeys(getattr(graph, side))]
            maps = getattr(signature, side) or ()
            return [(_text(m.name), _item(graph.tensors, m.tensorIndex, "tensor")) for m in maps]

        inputs = named("inputs")
        inputs += [(t.name, t) for t in graph.inputs if all(t is not own for _, own in inputs)]
        outputs = named("outputs") if signature else [(t.name, t) for t in graph.outputs]
        if not outputs:
            raise _Damage("it has no outputs")
        # Old converters list constants and states among the inputs.
        inputs = [(name, t) for name, t in inputs if t.stored is None or not t.stored.size]
        return Entry(graph, inputs, outputs)

    def graph(self, index: int) -> Graph:
        if index in self.open:
            raise _Damage(f"subgraph {index} calls itself")
        if len(self.open) > _DEEPEST:
            raise _Damage(f"its subgraphs nest more than {_DEEPEST} deep")
        if index not in self.graphs:
            table = _item(self.model.subgraphs, index, "subgraph")
            tensors = [self.tensor(t, number) for number, t in enumerate(table.tensors or ())]
            sides = (_numbers(side) for side in (table.inputs, table.outputs))
            inputs, outputs = ([_item(tensors, i, "tensor") for i in side] for side in sides)
            self.graphs[index] = graph = Graph(tensors, inputs, outputs)
            self.open.append(index)
            for number, operator in enumerate(table.operators or ()):
                place = f"operator {number}" + f" of subgraph {index}" * (index != self.open[0])
                graph.operators.append(self.operator(operator, place, tensors))
            self.open.pop()
        return self.graphs[index]

    def operator(self, table: Any, place: str, tensors: list[Tensor]) -> Operator:
        kind = _kind(_item(self.model.operatorCodes, table.opcodeIndex, "operator code"))
        options = table.builtinOptions or table.builtinOptions2
        if not all(hasattr(options, name) for name in _CALLS.get(kind, ())):
            raise _Damage(f"{place}, {kind}, names no subgraph")
        return Operator(
            kind,
            place,
            [None if i == -1 else _item(tensors, i, "tensor") for i in _numbers(table.inputs)],
            [_item(tensors, i, "tensor") for i in _numbers(table.outputs)],
            options,
            [self.graph(getattr(options, name)) for name in _CALLS.get(kind, ())],
            [_item(tensors, i, "tensor") for i in _numbers(table.intermediates)],
        )

    def tensor(self, table: Any, number: int) -> Tensor:
        name, shape = _text(table.name) or f"tensor{number}", tuple(_numbers(table.shape))
        signature = _numbers(table.shapeSignature) or shape
        if len(signature) != len(shape) or len(shape) > _MOST_AXES or min(shape, default=0) < -1:
            raise _Damage(f"the shape of `{name}` is not valid")
        sizes = tuple(None if min(a, b) < 0 else a for a, b in zip(shape, signature, strict=True))
        dtype = flatbuffer.names("TensorType").get(table.type, f"type {table.type}").lower()
        tensor = Tensor(name, dtype, shape, sizes, bool(table.isVariable))
        if table.sparsity is not None:
            tensor.encoding = "sparse"
        elif table.compressionType:
            tensor.encoding = "compressed or external"
        elif table.quantization is not None and table.quantization.detailsType:
            tensor.encoding = "block-quantized"
        elif dtype in (*flatbuffer.DTYPES.values(), *QUANTIZED, *HALVES, "complex64"):
            tensor.stored = _stored(tensor, self.buffer(table.buffer))
            _add_scale(tensor, table.quantization)
        return tensor

    def buffer(self, index: int) -> np.ndarray:
        if index == 0 and not self.model.buffers:
            return np.zeros(0, np.uint8)
        table = _item(self.model.buffers, index, "buffer")
        if table.offset <= 1:
            return np.zeros(0, np.uint8) if table.data is None else np.asarray(table.data)
        if table.offset + table.size > len(self.data):
            raise _Damage(f"buffer {index} lies past its end")
        return np.frombuffer(self.data, np.uint8, table.size, table.offset)


def _kind(code: Any) -> str:
    # Files hold the code in an old field, a new one, or both; the other is 0 or a placeholder.
    both = code.builtinCode, code.deprecatedBuiltinCode
    number = min(both) if min(both) < 0 else max(both)
    kind = flatbuffer.names("BuiltinOperator").get(number, f"the builtin operator {number}")
    return f"the custom operator `{_text(code.customCode)}`" if kind == "CUSTOM" else kind


def _stored(tensor: Tensor, raw: np.ndarray) -> np.ndarray | None:
    count, nibbles = math.prod(tensor.shape), tensor.dtype.endswith("int4")
    if not raw.size and count:
        return None
    item = np.dtype(_STORAGE.get(tensor.dtype, tensor.dtype)).newbyteorder("<")
    needed = (count + 1) // 2 if nibbles else count * item.itemsize
    if raw.size != needed:
        raise _Damage(f"`{tensor.name}` needs {needed} bytes, but has {raw.size}")
    values = raw.view(item)
    if nibbles:
        values = np.stack([values & 15, values >> 4], -1).ravel()[:count].astype(np.int8)
        values = values if tensor.dtype == "uint4" else (values ^ 8) - 8
    return values.reshape(tensor.shape)


def _add_scale(tensor: Tensor, table: Any) -> None:
    if table is None or table.scale is None or not len(table.scale):
        return
    scale, zero = np.asarray(table.scale), np.array(_numbers(table.zeroPoint) or [0])
    rank = len(tensor.shape)
    axis = table.quantizedDimension if rank > 1 else 0
    if scale.size > 1 and (not 0 <= axis < rank or tensor.shape[axis] != scale.size):
        raise _Damage(f"the {scale.size} scales of `{tensor.name}` fit none of its axes")
    if zero.size not in (1, scale.size):
        raise _Damage(f"`{tensor.name}` has {scale.size} scales, but {zero.size} zero points")
    if tensor.dtype in QUANTIZED:
        # A converter gives a channel of zeros the scale 0, which is as good as any.
        if tensor.stored is not None and scale.size > 1:
            lines = np.moveaxis(tensor.stored, axis, 0).reshape(scale.size, -1)
            scale = np.where((scale == 0) & (lines == zero[:, None]).all(1), np.float32(1), scale)
        elif tensor.stored is not None and (tensor.stored == zero[0]).all() and scale[0] == 0:
            scale = np.ones(1, np.float32)
        if not dt.holds(dt.of(tensor.dtype.replace("4", "8")), zero):
            raise _Damage(f"a zero point of `{tensor.name}` does not fit in {tensor.dtype}")
        tensor.fault = fault_in_scale(scale)
    along = [-1 if i == axis else 1 for i in range(rank)] if scale.size > 1 else []
    tensor.scale, tensor.zero = scale.reshape(along), zero.reshape(along if zero.size > 1 else [])
