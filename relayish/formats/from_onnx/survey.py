"""Finds all that a model uses and relayish lacks, before any of it is translated."""

from __future__ import annotations

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx

from relayish.formats.from_onnx import structure
from relayish.formats.from_onnx.file import (
    DTYPES,
    NEWEST_OPSET,
    OLDEST_OPSET,
    STANDARD,
    WIDER,
    File,
    dtype_name,
    required,
    shown,
)
from relayish.formats.from_onnx.node import CHOICES, CONVERTERS
from relayish.formats.importing import Unsupported

_QUANTIZED = re.compile("Quantize|Dequantize|^QLinear|^Q(Gemm|Attention)|Integer|NBits")
_FIVE = "the dtypes are float32, float64, int32, int64 and bool"
_OPSETS = (
    f"opsets {OLDEST_OPSET} to {NEWEST_OPSET} are read; onnx.version_converter changes a file's"
)
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


@functools.cache
def schema_of(operator: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(operator, min(opset, 2**31 - 1))
    except onnx.defs.SchemaError:
        return None


@functools.cache
def _takes(operator: str, attribute: str) -> bool:
    parameters = inspect.signature(CONVERTERS[operator]).parameters
    return attribute in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def survey(file: File) -> None:
    """Raise one error for all of it."""
    lacking, quantized = Unsupported(file.path), False
    graphs = list(structure.graphs(file.model.graph))
    readers = defaultdict(set)
    for _, graph in graphs:
        for node in graph.node:
            for name in node.input:
                readers[name].add(node.op_type)
        for value in graph.output:
            readers[value.name].add("output")

    def check_dtype(code: int, name: str, where: str) -> None:
        if code not in DTYPES and not (code in WIDER and readers[name] <= {"Cast"}):
            lacking.add(f"the dtype {dtype_name(code)}", where, _FIVE)

    for path, graph in graphs:
        suffix = f" in {path}" if path else ""
        for node in graph.node:
            where = f"node `{structure.title(node)}`{suffix}"
            if _QUANTIZED.search(shown(node.op_type)):
                quantized = True
                hint = "use the float model that this one was quantized from"
                lacking.add(f"integer-quantized {shown(node.op_type)}", where, hint)
                continue
            for what in _lacking(file, node):
                lacking.add(what, where, _OPSETS if " at opset " in what else None)
            for attribute in node.attribute if node.domain in STANDARD else ():
                if attribute.HasField("t"):
                    stored = node.op_type == "Constant" and node.output
                    check_dtype(attribute.t.data_type, node.output[0] if stored else "", where)
                elif attribute.name in _DTYPE_ATTRIBUTES and attribute.i not in DTYPES:
                    lacking.add(f"the dtype {dtype_name(attribute.i)}", where, _FIVE)
    for path, graph in graphs:
        for name, tensor in structure.initializers(graph).items():
            if readers[name] and not quantized:
                where = f"weight `{shown(name)}`" + f" in {path}" * bool(path)
                check_dtype(getattr(tensor, "values", tensor).data_type, name, where)
    stored = structure.initializers(file.model.graph)
    for value in file.model.graph.input:
        if value.name not in stored and (found := _lacking_in_input(value.type)):
            lacking.add(found[0], f"input `{shown(value.name)}`", found[1])
    lacking.raise_any()


def _lacking(file: File, node: Any) -> Iterator[str]:
    operator = shown(node.op_type)
    if node.domain not in STANDARD:
        yield f"{shown(node.domain)}.{operator}"
        return
    if operator not in CONVERTERS:
        yield operator
        return
    schema = schema_of(operator, file.opset)
    # In an older file an operator is read only if it means what it does in the oldest opset.
    oldest = schema_of(operator, max(file.opset, OLDEST_OPSET))
    if schema is None or not oldest.since_version <= schema.since_version <= NEWEST_OPSET:
        yield f"{operator} at opset {file.opset}"
        return
    for attribute in node.attribute:
        name = shown(attribute.name)
        if name not in schema.attributes or not _takes(operator, name):
            yield f"the attribute `{name}` of {operator}"
        elif attribute.type != int(schema.attributes[name].type):
            kind = onnx.AttributeProto.AttributeType.Name(attribute.type).lower()
            yield f"`{name}` of {operator} given as {kind}"
        elif choices := CHOICES.get((operator, name)):
            value = file.attribute(attribute)
            for item in value if isinstance(value, list) else [value]:
                if (item.lower() if name == "activations" else item) not in choices:
                    yield f"{operator} with {name}={item!r}"


def _lacking_in_input(type_: Any) -> tuple[str, str | None] | None:
    type_ = required(type_)
    is_sequence = type_.HasField("sequence_type")
    inner = type_.sequence_type.elem_type if is_sequence else type_
    if not inner.HasField("tensor_type"):
        kind = (inner.WhichOneof("value") or "undeclared").removesuffix("_type")
        return f"an input of {kind} type", None
    if inner.tensor_type.elem_type not in DTYPES:
        return f"the dtype {dtype_name(inner.tensor_type.elem_type)}", _FIVE
    if not is_sequence and not inner.tensor_type.HasField("shape"):
        return "an input of unknown rank", "declare its shape; each size may be left open"
    return None
