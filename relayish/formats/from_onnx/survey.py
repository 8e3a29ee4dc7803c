"""Finds all that a model uses and relayish lacks, before any of it is translated."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx

from relayish.formats.from_onnx import structure
from relayish.formats.from_onnx.file import (
    HELD,
    NEWEST_OPSET,
    OLDEST_OPSET,
    STANDARD,
    WIDER,
    File,
    dtype_name,
    required,
    shown,
)
from relayish.formats.from_onnx.node import CHOICES, CONTRIBUTED, CONVERTERS
from relayish.formats.importing import Unsupported

_DTYPES = f"the dtypes that load are {', '.join(sorted(map(dtype_name, HELD)))}"
_ONNXRUNTIME = "com.microsoft"
_WIDEN = {"Cast", "DequantizeLinear"}
_ALSO_ONNXRUNTIMES = ("QuantizeLinear", "DequantizeLinear")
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
    lacking = Unsupported(file.path)
    graphs = list(structure.graphs(file.model.graph))
    readers = defaultdict(set)
    for _, graph in graphs:
        for node in graph.node:
            for name in node.input:
                readers[name].add(node.op_type)
        for value in graph.output:
            readers[value.name].add("output")

    def check_dtype(code: int, name: str, where: str) -> None:
        if code not in HELD and not (code in WIDER and readers[name] <= _WIDEN):
            lacking.add(f"the dtype {dtype_name(code)}", where, _DTYPES)

    for path, graph in graphs:
        suffix = f" in {path}" if path else ""
        for node in graph.node:
            where = f"node `{structure.title(node)}`{suffix}"
            for what in _lacking(file, node):
                lacking.add(what, where, _OPSETS if " at opset " in what else None)
            for attribute in node.attribute if node.domain in STANDARD else ():
                if attribute.HasField("t"):
                    stored = node.op_type == "Constant" and node.output
                    check_dtype(attribute.t.data_type, node.output[0] if stored else "", where)
                elif attribute.name in _DTYPE_ATTRIBUTES and attribute.i not in HELD:
                    lacking.add(f"the dtype {dtype_name(attribute.i)}", where, _DTYPES)
    for path, graph in graphs:
        for name, tensor in structure.initializers(graph).items():
            if readers[name]:
                where = f"weight `{shown(name)}`" + f" in {path}" * bool(path)
                check_dtype(getattr(tensor, "values", tensor).data_type, name, where)
    stored = structure.initializers(file.model.graph)
    for value in file.model.graph.input:
        if value.name not in stored and (found := _lacking_in_input(value.type)):
            lacking.add(found[0], f"input `{shown(value.name)}`", found[1])
    lacking.raise_any()


def _lacking(file: File, node: Any) -> Iterator[str]:
    operator = shown(node.op_type)
    is_theirs = operator in (*CONTRIBUTED, *_ALSO_ONNXRUNTIMES) and node.domain == _ONNXRUNTIME
    if node.domain not in STANDARD and not is_theirs:
        yield f"{shown(node.domain)}.{operator}"
        return
    if operator not in CONVERTERS or (operator in CONTRIBUTED and not is_theirs):
        yield operator
        return
    schema = schema_of(operator, file.opset)
    # In an older file an operator is read only if it means what it does in the oldest opset.
    oldest = schema_of(operator, max(file.opset, OLDEST_OPSET))
    known = schema and oldest.since_version <= schema.since_version <= NEWEST_OPSET
    if not known and not is_theirs:
        yield f"{operator} at opset {file.opset}"
        return
    for attribute in node.attribute:
        name = shown(attribute.name)
        if not (is_theirs or name in schema.attributes) or not _takes(operator, name):
            yield f"the attribute `{name}` of {operator}"
        elif not is_theirs and attribute.type != int(schema.attributes[name].type):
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
    if inner.tensor_type.elem_type not in HELD:
        return f"the dtype {dtype_name(inner.tensor_type.elem_type)}", _DTYPES
    if not is_sequence and not inner.tensor_type.HasField("shape"):
        return "an input of unknown rank", "declare its shape; each size may be left open"
    return None
