"""Writes ONNX files. docs/export.md describes them."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from relayish.formats import exporting
from relayish.formats.exporting import Report, Request
from relayish.formats.exporting.graph import all_nodes
from relayish.formats.exporting.lowering import lower
from relayish.formats.exporting.quantized import Narrower
from relayish.formats.exporting.tensors import Tensors
from relayish.formats.importing import require
from relayish.formats.to_onnx import layers, quantized, recurrent
from relayish.formats.to_onnx.operators import ONNX
from relayish.formats.to_onnx.protos import serialised
from relayish.ir.module import Module

ONNX.composites.update(layers.RULES | recurrent.RULES)


def save(module: Module, path: Path, recurrence: str) -> None:
    exporting.warn(write(module, path, Request(recurrence)))


def write(module: Module, path: Path, request: Request) -> Report:
    onnx = require("onnx", "onnx", "writing an ONNX file")
    g = Tensors(ONNX)
    lowered = lower(g, module, request, opens="all")
    recurrent.pair_directions(g, g.main)
    Narrower(g, quantized.on_integers, quantized.widen, at_start=True).run(g.main)
    exporting.store(serialised(onnx, g.main, lowered), path)
    lowered.report.operators = Counter(node.op for node in all_nodes(g.main))
    return lowered.report
