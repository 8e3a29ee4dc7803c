"""Opens a saved model, whichever of Keras's containers holds it."""

from __future__ import annotations

import contextlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from relayish.diagnostics import Error
from relayish.formats.files import unreadable
from relayish.formats.importing import damaged, identify, require

_MEMBERS = ("metadata.json", "config.json", "model.weights.h5")
_MOST_GROWTH = 1100  # deflate's own limit is about 1032
_SMALL = 1 << 20
# What zipfile, json and h5py raise on bad bytes, and what odd JSON makes its reader raise.
_DAMAGE = (
    OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError,
    RuntimeError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass(frozen=True)
class Saved:
    """`release` is that of the Keras that wrote it. A `legacy` file is a bare HDF5 one."""

    path: Path
    release: tuple[int, int]
    config: str | bytes
    weights: Any
    legacy: bool

    def datasets(self) -> dict[str, Any]:
        """By path, with the separators that Keras wrote on Windows mended. No link is followed."""
        found = {}

        def note(name: str, item: Any) -> None:
            if hasattr(item, "shape"):
                found[name.replace("\\", "/")] = item

        self.weights.visititems(note)
        return found

    def array(self, dataset: Any) -> np.ndarray:
        name = dataset.name
        if dataset.is_virtual or dataset.external:
            raise unreadable(self.path, f"it takes the weight {name} from another file")
        if dataset.nbytes > _SMALL + _MOST_GROWTH * dataset.id.get_storage_size():
            raise ValueError(f"the weight {name} is larger than the data stored for it")
        if dataset.attrs.get("dtype") == "bfloat16":
            bits = np.asarray(dataset[()]).view(np.uint16)
            return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
        if dataset.dtype.kind not in "fiub":
            raise ValueError(f"the weight {name} does not hold numbers")
        return np.asarray(dataset[()])


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Saved]:
    """Whatever goes wrong with the file's contents inside is reported as damage."""
    unzipped = (path / "config.json").is_file()
    start = b"" if unzipped else identify(path, "keras", "hdf5")
    h5py = require("h5py", "keras", "reading a Keras file")
    try:
        # The contents decide, since Keras before 2.12 wrote HDF5 under either extension.
        if unzipped or start.startswith(b"PK"):
            metadata, config, data = _unzipped(path) if unzipped else _zipped(path)
            with h5py.File(io.BytesIO(data), "r") as file:
                release = _release(json.loads(metadata)["keras_version"], path)
                yield Saved(path, release, config, file, legacy=False)
        elif start.startswith(b"\x89HDF"):
            with path.open("rb") as raw, h5py.File(raw, "r") as file:
                yield _legacy(path, file)
        else:
            raise unreadable(path, "it is not a Keras file: neither a zip archive nor HDF5")
    except Error:
        raise
    except RecursionError:
        raise unreadable(path, "its description is nested too deeply") from None
    except MemoryError:
        raise unreadable(path, "its weights do not fit in memory") from None
    except _DAMAGE as cause:
        said = f"{cause} is missing" if isinstance(cause, KeyError) else str(cause)
        raise damaged(path, said[:200] or type(cause).__name__) from None


def _unzipped(path: Path) -> list[bytes]:
    return [(path / name).read_bytes() for name in _MEMBERS]


def _zipped(path: Path) -> list[bytes]:
    if not zipfile.is_zipfile(path):
        raise ValueError("the zip archive's table of contents, at its end, is missing")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if any(name.endswith("data.pkl") for name in names):
            hint = "load it in PyTorch, and pass the module to ry.from_torch"
            raise unreadable(path, "it is a PyTorch checkpoint, not a Keras model", hint)
        if _MEMBERS[2] in names and _MEMBERS[1] not in names:
            raise _weights_only(path)
        if missing := [name for name in _MEMBERS if name not in names]:
            raise unreadable(path, f"it is a zip archive, but has no {' or '.join(missing)}")
        for member in map(archive.getinfo, _MEMBERS):
            if member.file_size > _SMALL + _MOST_GROWTH * member.compress_size:
                raise ValueError(f"{member.filename} is larger than the data stored for it")
        return [archive.read(name) for name in _MEMBERS]


def _legacy(path: Path, file: Any) -> Saved:
    if "model_config" not in file.attrs:
        if "layer_names" in file.attrs or {"vars", "layers"} & set(file):
            raise _weights_only(path)
        raise unreadable(path, "it is an HDF5 file, but holds no Keras model")
    if type(file.get("model_weights", getlink=True)).__name__ != "HardLink":
        raise ValueError("it holds no weights")
    weights = file["model_weights"]
    version = text(file.attrs.get("keras_version") or weights.attrs["keras_version"])
    return Saved(path, _release(version, path), file.attrs["model_config"], weights, legacy=True)


def _weights_only(path: Path) -> Error:
    hint = 'build the model in Keras, load the weights, and call model.save("model.keras")'
    return unreadable(path, "it is a weights-only file, with no description of the layers", hint)


def _release(version: str, path: Path) -> tuple[int, int]:
    major, minor = map(int, version.split(".")[:2])
    if major not in (2, 3):
        raise unreadable(path, f"Keras {version} wrote it, and relayish reads Keras 2 and 3")
    return major, minor
