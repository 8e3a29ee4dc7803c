"""The whole model: its inputs, its graph, and its outputs against what the file declares."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from relayish.diagnostics import Error
from relayish.formats.from_onnx import (  # noqa: F401  (each registers its converters)
    elementwise,
    gathers,
    layers,
    loops,
    recurrent,
    reductions,
    sequences,
    shapes,
    slices,
    structure,
    windows,
)
from relayish.formats.from_onnx.file import DTYPES, File, dtype_name, shown
from relayish.formats.from_onnx.graphs import Model, Scope, run
from relayish.formats.from_onnx.lists import turned
from relayish.formats.from_onnx.survey import survey
from relayish.formats.importing import Builder, RanksDiffer, Value, damaged, notice
from relayish.ir import types as ty
from relayish.ir.lists import list_of
from relayish.ir.module import Module
from relayish.ir.spelling import identifier

_OPEN = ("", "?", "None", "-1")


def translate(path: Path) -> Module:
    file = File(path)
    survey(file)
    try:
        return _translate(file, declared_ranks=False)
    except RanksDiffer as failure:
        # Where sizes pick between outputs of different ranks, the declared rank settles it.
        try:
            return _translate(file, declared_ranks=True)
        except Error:
            raise failure from None


def _translate(file: File, declared_ranks: bool) -> Module:
    model, graph = Model(file), file.model.graph
    b, stored = model.b, structure.initializers(graph)
    try:
        model.prepared(graph)
    except (ValueError, IndexError, MemoryError) as cause:
        raise damaged(file.path, f"a weight is not valid: {cause}") from None
    inputs = {value.name: _input(b, value) for value in graph.input if value.name not in stored}
    with b.at(b.span):
        args = {name: turned(b, value) for name, value in inputs.items()}
        then = functools.partial(_with_declared_ranks, b, graph) if declared_ranks else list
        outputs = [turned(b, value) for value in run(Scope(model), graph, args, "", then)]
    for declared, output in zip(graph.output, outputs, strict=True):
        if said := _contradiction(declared.type, output.type):
            name = shown(declared.name)
            notice(f"{file.path} declares output `{name}` as {said}, but it is {output.type}")
    names = [_text(value.name) for value in graph.output]
    return b.finish(outputs, identifier(file.path.stem), names)


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else shown(name)


def _sizes(tensor: Any) -> list[int | str | None]:
    def size(dim: Any) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return None if dim.dim_param in _OPEN else _text(dim.dim_param)

    return [size(dim) for dim in tensor.shape.dim]


def _input(b: Builder, value: Any) -> Value:
    if value.type.HasField("tensor_type"):
        tensor = value.type.tensor_type
        return b.input(_text(value.name), DTYPES[tensor.elem_type], _sizes(tensor))
    tensor = value.type.sequence_type.elem_type.tensor_type
    item: ty.Type = ty.TypeVar()
    if tensor.shape.dim:
        # The items of a sequence may differ wherever a size is not a number.
        sizes = [size if isinstance(size, int) else None for size in _sizes(tensor)]
        item = ty.Tensor[(*sizes, ty.DType(DTYPES[tensor.elem_type]))]
    return b.input(_text(value.name), list_of(item))


def _with_declared_ranks(b: Builder, graph: Any, outputs: list[Any]) -> list[Any]:
    for declared, output in zip(graph.output, outputs, strict=True):
        tensor = declared.type.tensor_type
        if tensor.HasField("shape") and output.rank != len(tensor.shape.dim):
            message = f"`{shown(declared.name)}` would have rank {output.rank}, not as declared"
            raise b.error("rank-mismatch", message)
    return outputs


def _contradiction(declared: Any, found: ty.Type) -> str | None:
    """What the file declares, if that is not what was inferred."""
    tensor = declared.tensor_type
    if not declared.HasField("tensor_type") or not isinstance(found, ty.TensorType):
        return None
    if tensor.elem_type and DTYPES.get(tensor.elem_type) != found.element:
        return dtype_name(tensor.elem_type)
    sizes = _sizes(tensor)
    wrong = len(sizes) != found.rank or any(
        isinstance(said, int) and not size.unknown and size != said
        for said, size in zip(sizes, found.shape, strict=True)
    )
    return str(sizes) if wrong and tensor.HasField("shape") else None
