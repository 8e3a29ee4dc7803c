"""Reads TFLite and Circle files. docs/tflite.md says what is supported."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from relayish.formats.from_tflite import (
    arithmetic,
    control,
    indexing,
    integer_lstm,
    integers,
    layers,
    recurrent,
    shapes,
)
from relayish.formats.from_tflite.graphs import Importer, Node
from relayish.formats.from_tflite.reading import Operator, Tensor, read
from relayish.formats.from_tflite.support import check_support
from relayish.formats.importing import Traced, notice
from relayish.ir import dtypes as dt
from relayish.ir.module import Module

RULES = {
    name: rule
    for family in (arithmetic, control, indexing, layers, recurrent, shapes)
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


def load(path: Path) -> Module:
    file = read(path)
    importer = Importer(file, _convert, check_support(file, RULES))
    builder, entry = importer.builder, file.entry
    given = {t: builder.input(name, t.dtype, t.sizes) for name, t in entry.inputs}
    names, outputs = zip(*entry.outputs, strict=True)
    with builder.at(builder.span):
        given = {t: builder.value(integers.to_held(t, x)) for t, x in given.items()}
        results = importer.run(entry.graph, given, outputs)
        for position, tensor in enumerate(outputs):
            if tensor.dtype in dt.NARROW and dt.of(tensor.dtype).is_int:
                builder.narrow_outputs[position] = tensor.dtype
                steps = integers.as_held(importer, tensor, results[position])
                results[position] = builder.value(integers.to_codes(tensor, steps))
    module = builder.finish(results, names=names)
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
