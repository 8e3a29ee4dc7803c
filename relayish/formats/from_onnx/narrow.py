"""Follows which values have 8 or 16 bits in the file. The model holds them in 32.

Integer arithmetic wraps as the narrow dtype would. Floats are rounded only by a `Cast`.
"""

from __future__ import annotations

from typing import Any

from relayish.boundary.ports import held_in
from relayish.formats.from_onnx.file import NARROW
from relayish.formats.from_onnx.node import Node
from relayish.formats.importing import Traced
from relayish.formats.importing.narrow import narrowed
from relayish.ir import dtypes as dt

_MAY_OVERFLOW = {
    "Abs", "Add", "BitwiseNot", "CumSum", "Div", "Einsum", "Mul", "Neg", "Pow", "ReduceProd",
    "ReduceSum", "ScatterElements", "ScatterND", "Shrink", "Sub", "Sum",
}  # fmt: skip


def declared(value: Any) -> dt.Element | None:
    """Of a graph's input or output."""
    return NARROW.get(value.type.tensor_type.elem_type)


def of_output(n: Node, schema: Any, position: int) -> dt.Element | None:
    """By an attribute, a subgraph's declaration, or an input that the schema ties it to."""
    for attribute in n.proto.attribute:
        if attribute.name in ("to", "dtype") or attribute.HasField("t"):
            return NARROW.get(attribute.t.data_type if attribute.HasField("t") else attribute.i)
        if attribute.HasField("g"):
            outputs = attribute.g.output[n.op == "Loop" :]
            return declared(outputs[position]) if position < len(outputs) else None
    if schema is None:
        return None
    kind = schema.outputs[min(position, len(schema.outputs) - 1)].type_str
    formals = (schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(n.inputs)))
    return next(
        filter(None, (n.narrow(i) for i, f in enumerate(formals) if f.type_str == kind)), None
    )


def settled(n: Node, result: Traced, dtype: dt.Element | None) -> tuple[Traced, dt.Element | None]:
    if dtype is None or getattr(result.type, "element", None) != held_in(dtype):
        return result, None
    wraps = dtype.is_int and n.op in _MAY_OVERFLOW
    return n.b.value(narrowed(result, dtype)) if wraps else result, dtype
