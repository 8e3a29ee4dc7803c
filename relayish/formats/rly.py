"""`.rly`: a safetensors file whose metadata holds a format version and the printed program.

Loading parses that text and runs none of it.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from relayish.diagnostics import Error, error
from relayish.dsl.text import parse
from relayish.formats.files import read_start, replacing, unreadable
from relayish.ir.module import Module
from relayish.ir.printer import Printer

VERSION = 1
_FORMAT = "relayish"
_DTYPES = {"F32", "F64", "I32", "I64", "BOOL"}
_AGAIN = "copy or save it again"


def save(module: Module, path: Path, recurrence: str) -> None:
    if recurrence != "fused":
        module = _in_form(module, recurrence)
    printer = Printer(module._program)
    text = printer.text()
    # Better to fail now, while the model is still at hand, than at the first load.
    parse(text, printer.weights, f"{path} (text)")
    metadata = {
        "format": _FORMAT,
        "version": str(VERSION),
        "text": text,
        "checksum": _checksum(text, printer.weights),
    }
    try:
        data = safetensors.numpy.save(printer.weights, metadata)
    except safetensors.SafetensorError as cause:
        raise error("bad-file", f"cannot write {path}: {cause}") from None
    with replacing(path) as file:
        file.write(data)


def _in_form(module: Module, recurrence: str) -> Module:
    from relayish.recurrence import in_form

    try:
        return in_form(module, recurrence)
    except Error as failure:
        if failure.diagnostics[0].code not in ("bad-argument", "cannot-unroll"):
            raise
        hint = "annotate the inputs' sizes, or save `ry.unroll(model, *example_inputs)`"
        raise Error(*(replace(problem, hint=hint) for problem in failure.diagnostics)) from None


def load(path: Path) -> Module:
    start = read_start(path)
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            names = file.keys()
            if any(file.get_slice(name).get_dtype() not in _DTYPES for name in names):
                raise unreadable(path, "it is damaged: a weight has an unknown dtype", _AGAIN)
            weights = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError, ValueError) as cause:
        raise _diagnose(path, start, cause) from None
    text = metadata.get("text", "")
    if metadata.get("checksum") != _checksum(text, weights):
        raise unreadable(path, "it is damaged: its checksum does not match its contents", _AGAIN)
    try:
        return Module(parse(text, weights, f"{path} (text)"))
    except Error as failure:
        summary = unreadable(path, "the program in it is not valid")
        raise Error(*summary.diagnostics, *failure.diagnostics) from None


def _check_version(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != _FORMAT:
        cause = "it is a safetensors file, but holds no relayish program"
        raise unreadable(path, cause, "pass its tensors as `params` to a function that uses them")
    version = metadata.get("version", "")
    if version.isdecimal() and float(version) > VERSION:
        cause = f"its format version, {version}, is newer than this relayish reads ({VERSION})"
        raise unreadable(path, cause, "upgrade relayish")
    if version != str(VERSION):
        raise unreadable(path, f"it is damaged: {version!r} is not a format version", _AGAIN)


def _checksum(text: str, weights: Mapping[str, np.ndarray]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(weights):
        array = weights[name]
        total = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), total)
        total = zlib.crc32(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data, total)
    return f"crc32:{total:08x}"


def _diagnose(path: Path, start: bytes, cause: Exception) -> Error:
    """Why safetensors refused a file. It starts with the length of a JSON header, in 8 bytes."""
    if len(start) <= 8:
        return unreadable(path, f"it is cut off, or is not a .rly file: {len(start)} bytes", _AGAIN)
    if start[8:9] != b"{":
        return unreadable(path, "it is not a .rly file", "`ry.save` writes one")
    size, length = path.stat().st_size, int.from_bytes(start[:8], "little")
    needed = 8 + length
    if needed <= size:
        try:
            with path.open("rb") as file:
                entries = json.loads(file.read(needed)[8:]).values()
            needed += max((e["data_offsets"][1] for e in entries if "data_offsets" in e), default=0)
        except (ValueError, TypeError, LookupError, RecursionError):
            return unreadable(path, "it is damaged: its header is not valid", _AGAIN)
    if needed > size:
        return unreadable(path, f"it is cut off: it has {size} bytes of at least {needed}", _AGAIN)
    return unreadable(path, f"it is damaged ({cause})", _AGAIN)
