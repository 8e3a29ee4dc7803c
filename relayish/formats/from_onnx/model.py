"""The whole model: its inputs, its graph, and its outputs against what the file declares."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

from relayish.boundary.ports import held_in
from relayish.diagnostics import Error
from relayish.formats.from_onnx import (  # noqa: F401  (each registers its converters)
    chance,
    contributed,
    elementwise,
    functions,
    gathers,
    layers,
    loops,
    narrow,
    quantized,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signals,
    slices,
    structure,
    windows,
)
from relayish.formats.from_onnx.file import HELD, NARROW, File, dtype_name, required, shown
from relayish.formats.from_onnx.graphs import Model, Scope, run
from relayish.formats.from_onnx.lists import turned
from relayish.formats.from_onnx.survey import survey
from relayish.formats.importing import Builder, RanksDiffer, Traced, notice
from relayish.formats.importing.narrow import narrowed
from relayish.ir import types as ty
from relayish.ir.lists import element_of, list_of
from relayish.ir.module import Module
from relayish.ir.spelling import identifier

_OPEN = ("", "?", "None", "-1")
_ITEM_RANKS = (1, 2, 3, 4, 0, 5)


def translate(path: Path) -> Module:
    file = File(path)
    survey(file)
    try:
        module, notices = _translate(file)
    except Error as failure:
        module, notices = _by_declarations(file, failure)
    for message in notices:
        notice(f"{path} {message}")
    return module


def _by_declarations(file: File, failure: Error) -> tuple[Module, list[str]]:
    """Settle ranks that the graph leaves open by those that the outputs declare.

    Sizes may pick between results of different ranks, and a sequence need not give its items'.
    """
    rankless = any(_is_rankless(required(value.type)) for value in file.model.graph.input)
    for rank in _ITEM_RANKS if rankless else (None,) * isinstance(failure, RanksDiffer):
        with contextlib.suppress(Error):
            return _translate(file, rank, declared_ranks=True)
    if isinstance(failure, RanksDiffer):
        # PyTorch writes `squeeze(axis)` of an open size so, and it is meant to squeeze.
        with contextlib.suppress(Error):
            return _translate(file, narrowly=True)
    raise failure


def _translate(
    file: File, item_rank: int | None = None, declared_ranks: bool = False, narrowly: bool = False
) -> tuple[Module, list[str]]:
    model, graph = Model(file, narrowly), file.model.graph
    b, stored = model.b, structure.initializers(graph)
    model.prepared(graph)
    given = [value for value in graph.input if value.name not in stored]
    inputs = {value.name: _input(b, value, item_rank) for value in given}
    with b.at(b.span):
        args = {name: turned(b, value) for name, value in inputs.items()}
        then = functools.partial(_with_declared_ranks, b, graph) if declared_ranks else list
        outputs = [
            turned(b, value) for value in run(Scope(model, file.opset), graph, args, "", then)
        ]
    for value in given:
        if item_rank is None and _is_rankless(required(value.type)):
            if not isinstance(element_of(inputs[value.name].type), ty.TypeVar):
                message = f"the sequence `{shown(value.name)}` must declare the rank of its items"
                raise b.error("rank-mismatch", message)
    notices = [*dict.fromkeys(model.notices)] + [
        f"declares output `{shown(declared.name)}` as {said}, but it is {output.type}"
        for declared, output in zip(graph.output, outputs, strict=True)
        if (said := _contradiction(declared.type, output.type))
    ]
    for position, (declared, output) in enumerate(zip(graph.output, outputs, strict=True)):
        dtype = narrow.declared(declared)
        if dtype and getattr(output.type, "element", None) == held_in(dtype):
            b.narrow_outputs[position] = dtype
            outputs[position] = b.value(narrowed(output, dtype)) if dtype.is_int else output
    names = [_text(value.name) for value in graph.output]
    return b.finish(outputs, identifier(file.path.stem), names), notices


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else shown(name)


def _sizes(tensor: Any) -> list[int | str | None]:
    def size(dim: Any) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return None if dim.dim_param in _OPEN else _text(dim.dim_param)

    return [size(dim) for dim in tensor.shape.dim]


def _is_rankless(type_: Any) -> bool:
    """An empty shape counts too: writers give it to a sequence that starts empty."""
    sizes = type_.sequence_type.elem_type.tensor_type.shape.dim
    return bool(type_.HasField("sequence_type") and not sizes)


def _input(b: Builder, value: Any, item_rank: int | None) -> Traced:
    name, type_ = _text(value.name), required(value.type)
    if type_.HasField("tensor_type"):
        code = type_.tensor_type.elem_type
        return b.input(name, NARROW.get(code) or HELD[code], _sizes(type_.tensor_type))
    if _is_rankless(type_) and item_rank is None:
        return b.input(name, list_of(ty.TypeVar()))
    tensor = type_.sequence_type.elem_type.tensor_type
    # The items of a sequence may differ wherever a size is not a number.
    sizes = [size if isinstance(size, int) else None for size in _sizes(tensor)]
    sizes = sizes or [None] * (item_rank or 0)
    return b.input(name, list_of(ty.Tensor[(*sizes, ty.DType(HELD[tensor.elem_type]))]))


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
    if tensor.elem_type and HELD.get(tensor.elem_type) != found.element:
        return dtype_name(tensor.elem_type)
    sizes = _sizes(tensor)
    wrong = len(sizes) != found.rank or any(
        isinstance(said, int) and not size.unknown and size != said
        for said, size in zip(sizes, found.shape, strict=True)
    )
    return str(sizes) if wrong and tensor.HasField("shape") else None
