"""Gives each tensor of open size the shape that it has for the inputs' declared shapes.

LiteRT works those out for itself, but tflite-micro takes the file's word.
"""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from relayish.diagnostics import Error
from relayish.formats import flatbuffer, from_tflite


def declare_shapes(model: Any, extension: str) -> None:
    opened = [x for graph in model.subgraphs for x in graph.tensors if x.shapeSignature]
    found: dict[str, list[int | None]] = {}
    # The model need not accept those shapes: a size with no example is declared as 1.
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Error):
        if opened:
            (path := Path(folder, f"model{extension}")).write_bytes(
                flatbuffer.packed(model, extension)
            )
            found = from_tflite.shapes_in(path)
    for tensor in opened:
        if len(sizes := found.get(tensor.name, ())) == len(tensor.shape):
            tensor.shape = [new or old for new, old in zip(sizes, tensor.shape, strict=True)]
