"""What importers tell the user: a wrong file, a missing package, and unsupported parts."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

from relayish.diagnostics import Diagnostic, Error, Label, caller_span, error
from relayish.storage.files import read_start, unreadable

_MOST_PLACES = 10
_KINDS = {
    "onnx": ("an ONNX file", ".onnx"),
    "tflite": ("a TFLite file", ".tflite"),
    "circle": ("a Circle file", ".circle"),
    "keras": ("a zip archive, as .keras files and PyTorch checkpoints are", None),
    "hdf5": ("an HDF5 file", ".h5"),
    "rly": ("a safetensors file, as .rly files are", None),
    "pickle": ("a Python pickle", None),
    "numpy": ("a NumPy array", None),
    "gzip": ("a gzip archive", None),
    "html": ("a web page", None),
}
_MAGIC = (
    (4, b"TFL3", "tflite"),
    (4, b"CIR0", "circle"),
    (0, b"PK\x03\x04", "keras"),
    (0, b"\x89HDF", "hdf5"),
    (0, b"\x93NUMPY", "numpy"),
    (0, b"\x1f\x8b\x08", "gzip"),
    (4, b'\0\0\0\0{"', "rly"),
)


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, which the package's `extra` installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        message = f"{purpose} needs the Python package `{module.partition('.')[0]}`"
        raise error("missing-dependency", message, hint=f'pip install ".[{extra}]"') from None


def damaged(path: Path, cause: str) -> Error:
    return unreadable(path, f"it is cut off or damaged: {cause}", "download or export it again")


def _kind(start: bytes) -> str | None:
    for offset, magic, kind in _MAGIC:
        if start.startswith(magic, offset):
            return kind
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "html"
    if start[:1] == b"\x80" and start[1:2] in b"\2\3\4\5" and start[2:3].strip(b"\0"):
        return "pickle"
    # ONNX has no magic number. Its writers put the IR version first, and then a longer field.
    first, version, tag = start[:3].ljust(3, b"\0")
    return "onnx" if first == 8 and 0 < version < 32 and tag in b"\x12\x1a\x22\x28\x32:B" else None


def identify(path: Path, *accepted: str) -> bytes:
    """The first bytes of a file, unless they show that it is of none of the `accepted` kinds."""
    start = read_start(path)
    kind = _kind(start)
    if kind is None or kind in accepted:
        return start
    what, extension = _KINDS[kind]
    hint = f"rename it to end in {extension}" if extension else None
    if kind == "html":
        hint = "download the raw file, not the page that shows it"
    raise unreadable(path, f"its extension is {path.suffix}, but it is {what}", hint)


class Unsupported:
    """Gathers all that a model uses and relayish lacks, so that one error lists it."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.model = model
        self._places: dict[str, list[str]] = {}
        self._hints: dict[str, None] = {}

    def add(self, what: str, where: str, hint: str | None = None) -> None:
        self._places.setdefault(what, []).append(where)
        if hint:
            self._hints[hint] = None

    def __bool__(self) -> bool:
        return bool(self._places)

    def raise_any(self) -> None:
        if not self._places:
            return
        notes = []
        for what, places in self._places.items():
            more = len(places) - _MOST_PLACES
            listed = ", ".join(places[:_MOST_PLACES])
            notes.append(f"{what}: {listed}" + f", and {more} more" * (more > 0))
        message = f"{self.model} uses what relayish does not support: {', '.join(self._places)}"
        hint = "; ".join(self._hints) or None
        raise Error(
            Diagnostic("unsupported-operator", message, [Label(caller_span())], notes, hint)
        )
