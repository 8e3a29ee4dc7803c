"""Writes TFLite and Circle files. docs/export.md describes them."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace
from pathlib import Path

from relayish.formats import exporting, flatbuffer
from relayish.formats.exporting import Report, Request
from relayish.formats.exporting.graph import all_nodes
from relayish.formats.exporting.lowering import lower
from relayish.formats.exporting.quantized import Narrower
from relayish.formats.exporting.tensors import Tensors
from relayish.formats.to_tflite import (
    arithmetic,
    circle,
    control,
    devices,
    layers,
    quantized,
    recurrent,
    sharing,
    structure,
    tables,
)
from relayish.formats.to_tflite.shapes import declare_shapes
from relayish.ir.module import Module, program_in

_TFLITE = replace(
    arithmetic.TFLITE,
    rules=arithmetic.TFLITE.rules | structure.RULES,
    composites=layers.RULES | {"lstm": recurrent.lstm, "rnn": recurrent.rnn},
)
_CIRCLE = replace(
    _TFLITE,
    name="Circle",
    rules=_TFLITE.rules | circle.RULES,
    composites=_TFLITE.composites | circle.COMPOSITES | {"gru": recurrent.gru},
)


def save(module: Module, path: Path, recurrence: str) -> None:
    exporting.warn(write(module, path, Request(recurrence)))


def write(module: Module, path: Path, request: Request) -> Report:
    extension = path.suffix.lower()
    flatbuffer.schema("ModelT")  # A missing package shows before any work is done.
    g = Tensors(_CIRCLE if extension == ".circle" else _TFLITE)
    quantized.refuse_fixed_point(g, program_in(module))
    lowered = lower(g, module, request, opens="none" if extension == ".circle" else "lengths")
    hybrid = functools.partial(quantized.on_integers, lowered.report.notes)
    Narrower(g, hybrid, quantized.widen, at_start=False).run(g.main)
    control.close(g, g.main)
    if extension == ".tflite":
        sharing.copy_shared(g.main)
    lowered.report.limits += devices.limits(g.main, extension)
    if extension == ".circle":
        circle.copy_outputs(g.main)
        lowered.report.notes += lowered.report.limits
    model = tables.model(g.main, lowered, extension)
    declare_shapes(model, extension)
    exporting.store(flatbuffer.packed(model, extension), path)
    lowered.report.operators = Counter(node.op for node in all_nodes(g.main))
    return lowered.report
