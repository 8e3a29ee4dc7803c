"""Reads ONNX files. docs/onnx.md says what each part of a model becomes."""

from __future__ import annotations

from pathlib import Path

from relayish.formats.importing import identify, require
from relayish.ir.module import Module


def load(path: Path) -> Module:
    identify(path, "onnx")
    require("onnx", "onnx", f"reading {path}")
    from relayish.formats.from_onnx import model

    return model.translate(path)
