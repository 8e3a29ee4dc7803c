"""Reads the attributes and arrays of an HDF5 file, in this process or in one of its own.

The HDF5 library can crash or spin on a damaged file, so `apart` runs this module as a script.
It therefore imports nothing of relayish.
"""

from __future__ import annotations

import errno
import io
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

_SKIPPED = ("optimizer", "optimizer_weights")
_WANTED = ("model_config", "keras_version", "backend", "layer_names", "weight_names")
_MOST_GROWTH, _SMALL = 1100, 1 << 20  # deflate's own limit is about 1032
_SECONDS, _BYTES_A_SECOND = 2, 10**7  # of processor time, for each step of the reading


class Contents(NamedTuple):
    """By path from the root. An array that cannot be used is the reason why.

    `inflated` counts the bytes of compressed arrays. Past the limit, they are not read.
    """

    attributes: dict[str, dict[str, Any]]
    arrays: dict[str, np.ndarray | str]
    inflated: int


def _text(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _text(value.tolist())
    if isinstance(value, list):
        return list(map(_text, value))
    return value.decode() if isinstance(value, bytes) else str(value)


def _array(dataset: Any) -> np.ndarray | str:
    if dataset.is_virtual or dataset.external:
        return "lies in another file"
    if dataset.nbytes > _SMALL + _MOST_GROWTH * dataset.id.get_storage_size():
        return "is larger than the data stored for it"
    if dataset.attrs.get("dtype") == "bfloat16":
        bits = np.asarray(dataset[()]).view(np.uint16)
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
    if dataset.dtype.kind not in "fiub" or dataset.shape is None:
        return "does not hold numbers"
    return np.asarray(dataset[()])


def read(source: BinaryIO, limit: int, working: Callable[[int], Any] = int) -> Contents:
    """No link is followed. `working` is told of the bytes that each step will read."""
    import h5py

    attributes, arrays, inflated = {}, {}, 0

    def note(name: str, item: Any) -> None:
        nonlocal inflated
        path = name.replace("\\", "/")  # as some releases wrote it on Windows
        if path.partition("/")[0] in _SKIPPED:
            return
        working(0)
        if isinstance(item, h5py.Dataset):
            inflated += item.nbytes * bool(item.compression)
            working(min(item.nbytes, _MOST_GROWTH * item.id.get_storage_size()))
            arrays[path] = _array(item) if inflated <= limit else "is too large"
        else:
            attributes[path] = {
                k: _text(item.attrs[k]) for k in item.attrs if k.startswith(_WANTED)
            }

    working(0)
    with h5py.File(source, "r") as file:
        note("", file)
        file.visititems(note)
    return Contents(attributes, arrays, inflated)


def apart(path: Path, limit: int) -> Contents:
    paths = os.pathsep.join(filter(None, map(str, sys.path)))
    environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
    with path.open("rb") as file:
        command = [sys.executable, "-P", __file__, str(limit)]
        done = subprocess.run(command, stdin=file, capture_output=True, env=environment)
    if done.returncode == errno.ENOMEM:
        raise MemoryError
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(said if done.returncode == 1 else "the HDF5 library cannot get through it")
    stream = io.BytesIO(done.stdout)
    attributes, reasons, inflated = json.loads(stream.readline())
    arrays = {name: reason or np.load(stream) for name, reason in reasons.items()}
    return Contents(attributes, arrays, inflated)


def _allow(count: int) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, _SECONDS + count / _BYTES_A_SECOND)


def _serve(limit: int) -> None:
    try:
        attributes, arrays, inflated = read(sys.stdin.buffer, limit, _allow)
    except MemoryError:
        raise
    except Exception as cause:
        sys.exit(" ".join(str(cause).split()) or type(cause).__name__)
    reasons = {name: a if isinstance(a, str) else "" for name, a in arrays.items()}
    sys.stdout.buffer.write(json.dumps([attributes, reasons, inflated]).encode() + b"\n")
    for array in arrays.values():
        if not isinstance(array, str):
            _allow(array.nbytes)
            np.save(saved := io.BytesIO(), array)
            sys.stdout.buffer.write(saved.getbuffer())


if __name__ == "__main__":
    try:
        _serve(int(sys.argv[1]))
    except MemoryError:
        sys.exit(errno.ENOMEM)
