"""Reads TFLite and Circle files. docs/tflite.md says what is supported."""

from __future__ import annotations

from pathlib import Path

from relayish.formats.from_tflite import arithmetic, control, indexing, layers, recurrent, shapes
from relayish.formats.from_tflite.graphs import Importer
from relayish.formats.from_tflite.reading import Tensor, read
from relayish.formats.from_tflite.support import check_support
from relayish.formats.importing import Traced, notice
from relayish.ir.module import Module

RULES = {
    name: rule
    for family in (arithmetic, control, indexing, layers, recurrent, shapes)
    for name, rule in family.RULES.items()
}


def load(path: Path) -> Module:
    file = read(path)
    stored = check_support(file, RULES)
    importer = Importer(file, RULES)
    builder, entry = importer.builder, file.entry
    given = {t: builder.input(name, t.dtype, t.sizes) for name, t in entry.inputs}
    names, outputs = zip(*entry.outputs, strict=True)
    results = importer.run(entry.graph, given, outputs)
    module = builder.finish(results, names=names)
    for name, tensor, result in zip(names, outputs, results, strict=True):
        _compare_shapes(path, name, tensor, result)
    if len(file.signatures) > 1:
        first, *others = (f"`{name}`" for name in file.signatures)
        notice(f"{path} has several signatures: {first} is loaded, and not {', '.join(others)}")
    if stored:
        message = f"{path} has {' and '.join(stored)} weights, which are dequantized to float32"
        if any("int" in kind for kind in stored):
            message += "; LiteRT may also round the activations, so its results can differ"
        notice(message)
    return module


def _compare_shapes(path: Path, name: str, tensor: Tensor, result: Traced) -> None:
    declared, found = tensor.sizes, [size.value for size in result.dims]
    clash = any(None not in pair and pair[0] != pair[1] for pair in zip(declared, found))  # noqa: B905
    # A file cannot tell a scalar from a tensor whose shape it leaves out.
    if declared and (clash or len(declared) != len(found)):
        notice(f"{path} declares the shape {list(declared)} for `{name}`, which is {result.type}")
