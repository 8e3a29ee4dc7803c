"""Reads named tensors into one nested record. Nothing in a file is ever run."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relayish import limits
from relayish.diagnostics import Error, error, suggest
from relayish.ir.arrays import as_array, is_array
from relayish.ir.data import Record
from relayish.storage import named_tensors
from relayish.storage.files import as_path, within_memory

_DEEPEST = 50


def load_weights(source: Any, prefix: str = "") -> Record:
    """A record of arrays from a state dict, a torch module, or a `.npz` or safetensors file.

    Dots in names nest: "encoder.fc.weight" is `w.encoder.fc.weight`, and levels numbered from 0
    with no gap are tuples. `prefix` picks one part, such as "encoder". Half floats become float32.
    """
    if isinstance(source, str | os.PathLike):
        with within_memory("read", path := as_path(source)):
            return load_weights(_read(path), prefix)
    if not isinstance(source, Record) and hasattr(source, "state_dict"):
        source = source.state_dict()
    if not isinstance(source, Mapping | Record):
        message = f"weights come from a state dict or a file, not a {type(source).__name__}"
        raise error("bad-argument", message)
    tensors = _flattened(source)
    if start := prefix.rstrip("."):
        parts = {name.rpartition(".")[0] for name in tensors}
        tensors = {n[len(start) + 1 :]: t for n, t in tensors.items() if n.startswith(start + ".")}
        if not tensors:
            message = f"no weight's name starts with `{start}.`"
            raise error("unknown-name", message, hint=suggest(start, parts))
    return Record(**_level(tensors, start and start + "."))


def _flattened(source: Any) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    pending = [(str(key), source[key]) for key in source.keys()]
    for name, value in pending:
        if name.count(".") > _DEEPEST:
            raise error("limit", f"the weight `{name[:60]}...` is nested too deeply")
        if isinstance(value, Mapping | Record):
            pending += [(f"{name}.{key}", item) for key, item in dict(value).items()]
        elif isinstance(value, tuple):
            pending += [(f"{name}.{i}", item) for i, item in enumerate(value)]
        elif not (is_array(value) or isinstance(value, np.generic | int | float)):
            raise error("bad-argument", f"`{name}` is a {type(value).__name__}, not a tensor")
        elif name in found:
            raise error("bad-argument", f"two weights are named `{name}`")
        else:
            try:
                found[name] = np.array(as_array(value))
            except Error as failure:
                cause = failure.diagnostics[0]
                raise error(cause.code, f"`{name}`: {cause.message}", hint=cause.hint) from None
    return found


def _level(tensors: Mapping[str, np.ndarray], path: str) -> dict[str, Any]:
    groups: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        head, dot, rest = name.partition(".")
        groups.setdefault(head, {})[dot + rest] = tensor
    level: dict[str, Any] = {}
    for head, group in groups.items():
        if "" not in group:
            inner = _level({name[1:]: t for name, t in group.items()}, f"{path}{head}.")
            numbers = [str(i) for i in range(len(inner))]
            numbered = inner.keys() == set(numbers)
            level[head] = tuple(inner[n] for n in numbers) if numbered else Record(**inner)
        elif len(group) == 1:
            level[head] = group[""]
        else:
            raise error("bad-argument", f"`{path}{head}` is both a tensor and a group of tensors")
    return level


def _read(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise error("bad-file", f"{path} is a Git LFS pointer", hint="run `git lfs pull`")
        if start.startswith(b"PK") and start[8:9] != b"{":
            return _read_npz(path)
        if start[8:9] == b"{":
            return named_tensors.read(path)
    except OSError as cause:
        raise error("bad-file", f"cannot read {path}: {cause.strerror or cause}") from None
    except (
        ValueError, EOFError, NotImplementedError,
        zipfile.BadZipFile, zlib.error, *named_tensors.BROKEN,
    ) as cause:  # fmt: skip
        raise error("bad-file", f"{path} does not hold readable weights: {cause}") from None
    raise _other_format(path)


def _other_format(path: Path) -> Error:
    hint = "for a PyTorch checkpoint, pass torch.load(path, weights_only=True)"
    return error("bad-file", f"{path} is not a .npz or a safetensors file", hint=hint)


def _read_npz(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if not all(name.endswith(".npy") for name in archive.zip.namelist()):
            raise _other_format(path)
        limits.check_archive(archive.zip, path)
        return dict(archive)
