"""Reads TFLite and Circle files. docs/tflite.md says what is supported."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from relayish import ops
from relayish.formats.from_tflite import (
    arithmetic,
    control,
    indexing,
    integer_lstm,
    integers,
    layers,
    recurrent,
    shapes,
    signals,
)
from relayish.formats.from_tflite.graphs import Handle, Importer, Node
from relayish.formats.from_tflite.reading import File, Operator, Tensor, read
from relayish.formats.from_tflite.support import check_support
from relayish.formats.importing import Traced, notice
from relayish.formats.importing.state import ADVICE, State
from relayish.ir import dtypes as dt
from relayish.ir.module import Module

RULES = {
    name: rule
    for family in (arithmetic, control, indexing, layers, recurrent, shapes, signals)
    for name, rule in family.RULES.items()
}


def _convert(node: Node) -> Any:
    operator, rule = node.operator, RULES[node.operator.kind]
    tensors = [*operator.inputs, *operator.outputs]
    if node.importer.coded.isdisjoint(tensors) and operator.kind != "ASSIGN_VARIABLE":
        return rule(node)
    if operator.kind in integer_lstm.KINDS:
        return integer_lstm.lstm(node)
    return integers.convert(node, rule)


def _results(importer: Importer, file: File, stateful: bool) -> list[Traced]:
    builder, entry, state = importer.builder, file.entry, importer.state
    given = {t: builder.input(name, t.dtype, t.sizes) for name, t in entry.inputs}
    outputs = [tensor for _, tensor in entry.outputs]
    with builder.at(builder.span):
        if stateful:
            state.declare(builder)
        given = {t: builder.value(integers.to_held(t, x)) for t, x in given.items()}
        given |= {key: x for key, x in state.values.items() if isinstance(key, Tensor)}
        results = importer.run(entry.graph, given, outputs)
        for tensor in (tensor for tensor in given if tensor.variable):
            state.found(tensor, tensor.name, importer.first_value(tensor))
            if stateful:
                state.values[tensor] = builder.value(ops.reshape(given[tensor], tensor.shape))
        for position, tensor in enumerate(outputs):
            if tensor.dtype in dt.NARROW and dt.of(tensor.dtype).is_int:
                builder.narrow_outputs[position] = tensor.dtype
                steps = integers.as_held(importer, tensor, results[position])
                results[position] = builder.value(integers.to_codes(tensor, steps))
    return results


def load(path: Path, stateful: bool = False) -> Module:
    file, state = read(path), State()
    coded, (names, outputs) = check_support(file, RULES), zip(*file.entry.outputs, strict=True)
    results = _results(importer := Importer(file, _convert, coded, state), file, False)
    if stateful:
        results = _results(importer := Importer(file, _convert, coded, state), file, True)
        module = state.finish(importer.builder, results, "main", names)
    else:
        module = importer.builder.finish(results, names=names)
        if kept := [name for key, (name, _) in state.first.items() if isinstance(key, Handle)]:
            listed = ", ".join(f"`{name}`" for name in kept)
            notice(
                f"{path} writes variables ({listed}), and here each call starts afresh; {ADVICE}"
            )
    for name, tensor, result in zip(names, outputs, results, strict=True):
        _compare_shapes(path, name, tensor, result)
    if len(file.signatures) > 1:
        first, *others = (f"`{name}`" for name in file.signatures)
        notice(f"{path} has several signatures: {first} is loaded, and not {', '.join(others)}")
    if any(map(_is_hybrid, file.operators())):
        notice(
            f"{path} has integer weights and float activations. LiteRT may round those too, so its "
            "results can differ; `ry.quantize` rounds them here"
        )
    return module


def shapes_in(path: Path) -> dict[str, list[int | None]]:
    """Of the tensors that operators give, by name, for inputs of the declared shapes."""
    file, found = read(path), dict[str, list[int | None]]()

    def convert(node: Node) -> Any:
        results = _convert(node)
        results = results if isinstance(results, list | tuple) else [results]
        results = [x if isinstance(x, Handle) else node.builder.value(x) for x in results]
        for tensor, x in zip(node.operator.outputs, results, strict=False):
            found[tensor.name] = [size.value for size in getattr(x, "dims", ())]
        return results

    importer = Importer(file, convert, check_support(file, RULES), State())
    given = {t: importer.builder.input(name, t.dtype, t.shape) for name, t in file.entry.inputs}
    with importer.builder.at(importer.builder.span):
        importer.run(file.entry.graph, given, [])
    return found


def _is_hybrid(operator: Operator) -> bool:
    takes_weights = any(t and t.is_quantized and t.stored is not None for t in operator.inputs)
    multiplies = operator.kind.endswith(("LSTM", "RNN", "GRU", "CONNECTED", "MATMUL", "2D", "CONV"))
    return takes_weights and multiplies and not any(t.is_quantized for t in operator.outputs)


def _compare_shapes(path: Path, name: str, tensor: Tensor, result: Traced) -> None:
    declared, found = tensor.sizes, [size.value for size in result.dims]
    clash = any(None not in pair and pair[0] != pair[1] for pair in zip(declared, found))  # noqa: B905
    # A file cannot tell a scalar from a tensor whose shape it leaves out.
    if declared and (clash or len(declared) != len(found)):
        notice(f"{path} declares the shape {list(declared)} for `{name}`, which is {result.type}")
