"""Model files. The extension chooses the format, whose module is imported on first use."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from types import ModuleType

from relayish.diagnostics import error, suggest
from relayish.ir.module import Module
from relayish.storage.files import as_path, within_memory

RECURRENCES = ("fused", "loop", "unrolled")
_READERS = {
    ".rly": "rly",
    ".onnx": "from_onnx",
    ".tflite": "from_tflite",
    ".circle": "from_tflite",
    ".keras": "from_keras",
    ".h5": "from_keras",
    ".hdf5": "from_keras",
}
"""Modules of this package that have `load(path) -> Module`."""
_WRITERS = {".rly": "rly", ".onnx": "to_onnx", ".tflite": "to_tflite", ".circle": "to_tflite"}
"""Those that have `save(module, path, recurrence)`."""


def load(path: str | os.PathLike[str], stateful: bool = False) -> Module:
    from relayish.formats import loaded

    reader = _format(file := as_path(path), "read")
    if stateful and not reader.endswith(("tflite", "keras")):
        hint = "a model in this format takes any state as an ordinary input"
        raise error(
            "bad-argument", f"a `{file.suffix}` file keeps nothing between calls", hint=hint
        )
    options = {"stateful": True} if stateful else {}
    with within_memory("read", file):
        return loaded.load(
            file, lambda x: importlib.import_module(reader).load(x, **options), *options
        )


def save(module: Module, path: str | os.PathLike[str], recurrence: str) -> None:
    file = as_path(path)
    if not isinstance(recurrence, str) or recurrence not in RECURRENCES:
        message = f'`recurrence` is "fused", "loop" or "unrolled", not {recurrence!r}'
        raise error("bad-argument", message, hint=suggest(str(recurrence), RECURRENCES))
    with within_memory("write", file):
        writer_for(file).save(module, file, recurrence)


def writer_for(path: Path) -> ModuleType:
    return importlib.import_module(_format(path, "write"))


def _format(path: Path, action: str) -> str:
    extension = path.suffix.lower()
    formats = _READERS if action == "read" else _WRITERS
    if extension in formats:
        return f"{__name__}.{formats[extension]}"
    if extension in _READERS:
        cause = f"relayish reads `{extension}` files, but does not write them"
    elif extension:
        cause = f"`{path.suffix}` is not the extension of a model file"
    else:
        cause = "it has no extension to choose a format by"
    hint = f"the formats are: {', '.join(formats)}"
    raise error("bad-file", f"cannot {action} {path}: {cause}", hint=hint)
