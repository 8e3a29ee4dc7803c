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

from relayish import limits
from relayish.diagnostics import Error
from relayish.formats.from_keras import hdf5
from relayish.formats.importing import damaged, identify, require
from relayish.storage.files import unreadable

_MEMBERS = ("metadata.json", "config.json", "model.weights.h5")
# What zipfile, json and h5py raise on bad bytes, and what odd JSON makes its reader raise.
_DAMAGE = (
    OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError,
    RuntimeError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass(frozen=True)
class Saved:
    """`release` is that of the Keras that wrote it. A `legacy` file is a bare HDF5 one."""

    release: tuple[int, int]
    config: str | bytes
    contents: hdf5.Contents
    legacy: bool


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Saved]:
    """Whatever goes wrong with the file's contents inside is reported as damage."""
    unzipped = (path / "config.json").is_file()
    start = b"" if unzipped else identify(path, "keras", "hdf5")
    require("h5py", "keras", "reading a Keras file")
    limit = limits.ARCHIVE.value
    try:
        # The contents decide, since Keras before 2.12 wrote HDF5 under either extension.
        if start.startswith(b"\x89HDF"):
            saved = _legacy(path, hdf5.apart(path, limit))
        elif unzipped:
            metadata, config = ((path / name).read_bytes() for name in _MEMBERS[:2])
            saved = _modern(path, metadata, config, hdf5.apart(path / _MEMBERS[2], limit))
        elif start.startswith(b"PK"):
            # An archive's checksums catch damage before the HDF5 library sees it.
            metadata, config, data = _zipped(path)
            saved = _modern(path, metadata, config, hdf5.read(io.BytesIO(data), limit))
        else:
            raise unreadable(path, "it is not a Keras file: neither a zip archive nor HDF5")
        limits.ARCHIVE.check_bytes(saved.contents.inflated, f"unpacking {path}")
        yield saved
    except Error:
        raise
    except RecursionError:
        raise unreadable(path, "its description is nested too deeply") from None
    except _DAMAGE as cause:
        said = f"{cause} is missing" if isinstance(cause, KeyError) else str(cause)
        raise damaged(path, said[:200] or type(cause).__name__) from None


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
        limits.check_archive(archive, path)
        return [archive.open(name).read(archive.getinfo(name).file_size) for name in _MEMBERS]


def _modern(path: Path, metadata: bytes, config: bytes, contents: hdf5.Contents) -> Saved:
    return Saved(_release(json.loads(metadata)["keras_version"], path), config, contents, False)


def _legacy(path: Path, contents: hdf5.Contents) -> Saved:
    groups, root = contents.attributes, contents.attributes[""]
    if "model_config" not in root:
        if "layer_names" in root or {"vars", "layers"} & groups.keys():
            raise _weights_only(path)
        raise unreadable(path, "it is an HDF5 file, but holds no Keras model")
    if root.get("backend") == "theano" and '"kernel_size"' in root["model_config"]:
        hint = "load it in Keras 2 on TensorFlow, and save it again"
        raise unreadable(path, "Keras on Theano wrote it, which flips convolution kernels", hint)
    version = root.get("keras_version") or groups["model_weights"]["keras_version"]
    return Saved(_release(version, path), root["model_config"], contents, True)


def _weights_only(path: Path) -> Error:
    hint = 'build the model in Keras, load the weights, and call model.save("model.keras")'
    return unreadable(path, "it is a weights-only file, with no description of the layers", hint)


def _release(version: str, path: Path) -> tuple[int, int]:
    major, minor = map(int, version.split(".")[:2])
    if major not in (2, 3):
        raise unreadable(path, f"Keras {version} wrote it, and relayish reads Keras 2 and 3")
    return major, minor
