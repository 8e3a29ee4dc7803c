"""Inputs and results as NumPy files."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from relayish import limits
from relayish.diagnostics import error
from relayish.display.values import leaves
from relayish.ir.data import Data
from relayish.ir.lists import List
from relayish.storage import named_tensors
from relayish.storage.files import read_start, replacing, unreadable, within_memory

_BROKEN = (
    OSError, ValueError, TypeError, EOFError, SyntaxError, TokenError, NotImplementedError,
    zipfile.BadZipFile, zlib.error, *named_tensors.BROKEN,
)  # fmt: skip


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """One array, or several by name. Nothing is unpickled."""
    with within_memory("read", path):
        found = _read(path)
    for name, array in found.items() if isinstance(found, dict) else [("", found)]:
        _check_dtype(path, name, array)
    return found


def _check_dtype(path: Path, name: str, array: np.ndarray | bytes) -> None:
    what = f"`{name}` in it" if name else "it"
    if not isinstance(array, np.ndarray):
        raise unreadable(path, f"{what} is not an array", "np.savez writes a .npz file")
    if array.dtype.kind == "V" and array.dtype.names is None:
        cause = f"{what} holds raw bytes, which is how NumPy saves bfloat16 and 8-bit floats"
        raise unreadable(path, cause, "save `x.astype(np.float32)`")


def _read(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    start = read_start(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return named_tensors.read(path)
        if not start.startswith((b"\x93NUMPY", b"PK")):
            raise unreadable(path, "it is not a NumPy file", "np.save and np.savez write them")
        with path.open("rb") as file:
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return found
            limits.check_archive(found.zip, path)
            return dict(found)
    except _BROKEN as cause:
        if "allow_pickle" in str(cause):
            hint = "save arrays of numbers, each with one shape"
            raise unreadable(path, "it holds Python objects", hint) from None
        raise unreadable(path, f"it is cut off or damaged ({cause})") from None


def named_outputs(result: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    """By their `names`; or else `output`, or for a structure `output.0`, `output.state.h`..."""
    fields = result if isinstance(result, tuple) else (result,)
    if len(set(names)) == len(names) == len(fields) and all(names):
        return dict(zip(names, fields, strict=True))
    parts = leaves(result, "output")
    return {re.sub(r"\[(\d+)\]", r".\1", path): part for path, part in parts}


def check_output_path(path: Path) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise error("bad-file", f"cannot write {path}: results are written as .npy or .npz")


def write_result(outputs: Mapping[str, Any], path: Path) -> None:
    """A list is stacked if it can be, and a constructor is kept as its name."""
    arrays: dict[str, Any] = {
        name: np.asarray(type(p).__name__ if isinstance(p, Data) and not isinstance(p, List) else p)
        for name, p in outputs.items()
    }
    first: Any = next(iter(arrays.values()), None)
    if path.suffix.lower() == ".npy" and (len(arrays) != 1 or first.dtype.kind == "U"):
        message = f"cannot write {path}: the result is not one array"
        raise error("bad-file", message, hint=f"write {path.with_suffix('.npz')}")
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, first)
            return
        # np.savez takes names as keywords, so it has no room for an output that is called `file`.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
