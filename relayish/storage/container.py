"""A safetensors file whose metadata holds a format's name and version, a text and a checksum."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from relayish.diagnostics import Error
from relayish.storage import named_tensors
from relayish.storage.files import read_start, unreadable

_WIDE = {"F32", "F64", "I32", "I64", "BOOL"}
_DTYPES = {1: _WIDE, 2: _WIDE | {"I8", "U8", "I16", "U16", "F16", "BF16"}}
"""Those that each version may hold."""
AGAIN = "copy or save it again"


@dataclass(frozen=True)
class Container:
    """`version` is the newest. The last four fields are for reports: what such a file is called,
    what its text is, the function that writes one, and what to do with another safetensors file."""

    format: str
    version: int
    called: str
    holds: str
    writer: str
    otherwise: str

    def write(self, path: Path, text: str, tensors: dict[str, np.ndarray]) -> None:
        """In the oldest version that holds these tensors."""
        is_wide = all(x.itemsize >= 4 or x.dtype == bool for x in tensors.values())
        metadata = {
            "format": self.format,
            "version": str(1 if is_wide else self.version),
            "text": text,
            "checksum": checksum(text, tensors),
        }
        named_tensors.write(path, tensors, metadata)

    def read(self, path: Path) -> tuple[str, dict[str, np.ndarray]]:
        start = read_start(path)
        try:
            with named_tensors.opened(path) as file:
                version = self._version(path, metadata := file.metadata)
                if not _DTYPES[version].issuperset(file.dtypes.values()):
                    raise unreadable(path, "it is damaged: a weight has an unknown dtype", AGAIN)
                tensors = file.tensors()
        except (*named_tensors.BROKEN, OSError) as cause:
            raise self._diagnose(path, start, cause) from None
        text = metadata.get("text", "")
        if metadata.get("checksum") != checksum(text, tensors):
            raise unreadable(path, "it is damaged: its checksum does not match its contents", AGAIN)
        return text, tensors

    def _version(self, path: Path, metadata: Mapping[str, str]) -> int:
        if metadata.get("format") != self.format:
            cause = f"it is a safetensors file, but holds no {self.holds}"
            raise unreadable(path, cause, self.otherwise)
        version = metadata.get("version", "")
        if version.isdecimal() and float(version) > self.version:
            cause = f"its format version, {version}, is newer than this relayish reads"
            raise unreadable(path, f"{cause} ({self.version})", "upgrade relayish")
        if version not in map(str, _DTYPES):
            raise unreadable(path, f"it is damaged: {version!r} is not a format version", AGAIN)
        return int(version)

    def _diagnose(self, path: Path, start: bytes, cause: Exception) -> Error:
        """Why safetensors refused a file. Its first 8 bytes are the length of a JSON header."""
        if len(start) <= 8:
            short = f"it is cut off, or is not {self.called}: {len(start)} bytes"
            return unreadable(path, short, AGAIN)
        if start[8:9] != b"{":
            return unreadable(path, f"it is not {self.called}", f"`{self.writer}` writes one")
        size, length = path.stat().st_size, int.from_bytes(start[:8], "little")
        needed = 8 + length
        if needed <= size:
            try:
                with path.open("rb") as file:
                    entries = json.loads(file.read(needed)[8:]).values()
                ends = (entry["data_offsets"][1] for entry in entries if "data_offsets" in entry)
                needed += max(ends, default=0)
            except (ValueError, TypeError, LookupError, RecursionError):
                return unreadable(path, "it is damaged: its header is not valid", AGAIN)
        if needed > size:
            short = f"it is cut off: it has {size} bytes of at least {needed}"
            return unreadable(path, short, AGAIN)
        return unreadable(path, f"it is damaged ({cause})", AGAIN)


def checksum(text: str, tensors: Mapping[str, np.ndarray]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        array = tensors[name]
        total = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), total)
        in_order = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        total = zlib.crc32(in_order.reshape(-1).view(np.uint8).data, total)
    return f"crc32:{total:08x}"
