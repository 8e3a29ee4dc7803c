"""Finds, before anything is built, all that a file uses and relayish lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from relayish.formats import flatbuffer
from relayish.formats.from_tflite import integer_lstm
from relayish.formats.from_tflite.graphs import ACTIVATIONS, activation_name
from relayish.formats.from_tflite.reading import HALVES, File, Graph, Operator, Tensor
from relayish.formats.importing import Unsupported, damaged
from relayish.ir import dtypes as dt

_MOVES = {"GATHER", "EMBEDDING_LOOKUP", "RESHAPE", "TRANSPOSE"}
"""Their result is quantized as their weights are, so it is still only weights."""
_APPLY_TANH = ("LSTM", "RNN", "GRU", "FULLY_CONNECTED")
_INTEGERS = (dt.INT8, dt.UINT8, dt.INT16)
_FLEX_HINT = "Flex operators need TensorFlow: load the .keras file, or convert with a fixed batch"


def check_support(file: File, known: Collection[str]) -> set[Tensor]:
    """Gives the quantized activations: the tensors with a scale that are not just weights."""
    missing, coded = Unsupported(file.path), set[Tensor]()
    for graph in file.graphs:
        weights = {tensor for tensor in graph.tensors if tensor.stored is not None}
        ends = [(tensor, f"`{tensor.name}`") for tensor in graph.inputs]
        for operator in graph.operators:
            for what in _lacks(operator, known, file.is_circle):
                missing.add(what, operator.place, _FLEX_HINT if "`Flex" in what else None)
            if operator.kind in _MOVES and not weights.isdisjoint(operator.inputs):
                if any(t in weights and _is_packed(t) for t in operator.inputs if t):
                    weights.update(operator.outputs)
            place = f"{operator.kind} ({operator.place})"
            ends += [(t, place) for t in (*operator.inputs, *operator.outputs) if t]
        ends += [(tensor, f"`{tensor.name}`") for tensor in graph.outputs]
        found: dict[tuple[str, str], None] = {}
        for tensor, place in ends:
            if tensor.fault:
                raise damaged(file.path, f"in `{tensor.name}`, {tensor.fault}")
            if tensor in weights and _is_packed(tensor):
                continue
            if kind := _unusable(tensor):
                found[kind, place] = None
            coded.update([tensor] * tensor.is_quantized)
        for what, place in found:
            missing.add(what, place)
    for operator in _stateful_in_blocks(file.entry.graph):
        missing.add(f"{operator.kind} with a variable, inside a WHILE or an IF", operator.place)
    missing.raise_any()
    return coded


def _is_packed(tensor: Tensor) -> bool:
    return tensor.dtype in HALVES or tensor.is_quantized


def _unusable(tensor: Tensor) -> str | None:
    if tensor.encoding:
        return f"{tensor.encoding} tensors"
    if tensor.is_quantized and tensor.scale is not None and tensor.scale.size > 1:
        return "activations with a scale for each channel"
    usable = tensor.dtype in (*flatbuffer.DTYPES.values(), *_INTEGERS, dt.COMPLEX64, "resource")
    return None if usable else f"{tensor.dtype} tensors"


def _lacks(operator: Operator, known: Collection[str], is_circle: bool) -> Iterator[str]:
    kind, options = operator.kind, operator.options
    if kind not in known:
        yield kind
        return
    name = activation_name(options)
    # LiteRT's other kernels skip a fused TANH, which no writer can have meant.
    if name not in ACTIVATIONS or (
        name == "TANH" and not (is_circle or kind.endswith(_APPLY_TANH))
    ):
        yield f"{kind} with the fused activation {name}"
    if any(t.is_quantized for t in operator.outputs) and kind.endswith(_APPLY_TANH):
        if kind in integer_lstm.KINDS:
            if variant := integer_lstm.lacks(operator.inputs, operator.intermediates):
                yield f"{kind} with {variant}"
        elif name == "TANH" or kind != "FULLY_CONNECTED":
            yield f"{kind} on integers" + " with the fused activation TANH" * (name == "TANH")
    if getattr(options, "weightsFormat", 0):
        yield f"{kind} with shuffled weights"
    # Early hybrid kernels read such bytes as signed, whatever the tensor's type says.
    if kind not in (*_MOVES, "DEQUANTIZE") and any(t.dtype == dt.FLOAT32 for t in operator.outputs):
        if any(t and t.dtype == "uint8" and t.stored is not None for t in operator.inputs):
            yield f"{kind} with uint8 weights"


def _stateful_in_blocks(entry: Graph) -> Iterator[Operator]:
    """State that a pass or a branch leaves behind would have to be carried out of it."""
    work, seen = [(entry, False)], set[tuple[Graph, bool]]()
    while work:
        if (item := work.pop()) in seen:
            continue
        seen.add(item)
        graph, repeats = item
        for operator in graph.operators:
            holds_state = operator.kind != "GRU" and any(t and t.variable for t in operator.inputs)
            if repeats and (holds_state or operator.kind == "ASSIGN_VARIABLE"):
                yield operator
            work += [(g, repeats or operator.kind in ("WHILE", "IF")) for g in operator.calls]
