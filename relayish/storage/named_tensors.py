"""Reads and writes safetensors files.

The library's Rust panics or aborts where it cannot allocate, so it is never asked to hold a tensor:
it checks a file, or streams to one, and NumPy allocates.
"""

from __future__ import annotations

import errno
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from relayish.diagnostics import error
from relayish.storage.files import drafting

_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4",
    "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
}  # fmt: skip
BROKEN = (safetensors.SafetensorError, ValueError)
"""What reading raises for a file that is not sound."""


class Reader:
    """The header of an open file. `dtypes` has each tensor's, by safetensors' name for it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        self._start = file.tell()
        self.metadata: Mapping[str, str] = self._entries.pop("__metadata__", None) or {}
        self.dtypes = {name: self._entries[name]["dtype"] for name in sorted(self._entries)}

    def tensors(self) -> dict[str, np.ndarray]:
        for name, dtype in self.dtypes.items():
            if dtype not in _DTYPES:
                message = f"`{name}` in {self._path} has the unsupported dtype {dtype}"
                raise error("bad-file", message, hint="save it as float32, float16 or bfloat16")
        return {name: self._tensor(name) for name in self.dtypes}

    def _tensor(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        self._file.seek(self._start + entry["data_offsets"][0])
        flat = np.fromfile(self._file, _DTYPES[entry["dtype"]], math.prod(entry["shape"]))
        if entry["dtype"] == "BF16":
            import ml_dtypes

            flat = flat.view(ml_dtypes.bfloat16)
        return flat.reshape(entry["shape"])


@contextmanager
def opened(path: Path) -> Iterator[Reader]:
    try:
        with safetensors.safe_open(path, "np"):
            pass  # Opening checks the header, and that the tensors fill the file.
    except OSError as cause:  # Older releases of the library give no `errno`.
        raise (MemoryError if f"os error {errno.ENOMEM})" in str(cause) else cause) from None
    with path.open("rb") as file:
        yield Reader(path, file)


def read(path: Path) -> dict[str, np.ndarray]:
    """bfloat16 comes as float32, since few functions of NumPy take it."""
    with opened(path) as file:
        named = file.tensors().items()
    return {k: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for k, x in named}


def write(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    with drafting(path) as draft:
        try:
            in_order = {name: np.require(x, requirements="C") for name, x in tensors.items()}
            safetensors.numpy.save_file(in_order, draft, metadata)
        except safetensors.SafetensorError as cause:
            raise OSError(str(cause)) from None
