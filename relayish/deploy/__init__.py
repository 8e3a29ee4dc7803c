"""`ry.build`: a model as a C library, a WebAssembly module or a wheel. docs/deploy.md has each."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from relayish import limits
from relayish.deploy import archive, header, linkers, targets, web, wheel
from relayish.deploy.built import Built, built
from relayish.diagnostics import error
from relayish.driver import progress
from relayish.storage.files import as_path, replacing

Files = Mapping[str, bytes]
"""By name. The first is the one that was asked for."""


def _static(model: Built, path: Path) -> Files:
    return {path.name: archive.of(model), f"{path.stem}.h": header.of(model)}


def _shared(model: Built, path: Path) -> Files:
    return {path.name: linkers.linked(model, path.name), f"{path.stem}.h": header.of(model)}


def _wasm(model: Built, path: Path) -> Files:
    return {
        path.name: linkers.linked(model, path.name),
        f"{path.stem}.mjs": web.of(model, path.name),
    }


_KINDS: dict[str, Callable[[Built, Path], Files]] = {
    ".a": _static, ".so": _shared, ".wasm": _wasm, ".whl": lambda model, path: wheel.of(model),
}  # fmt: skip


def kind_of(path: Path) -> str:
    if (kind := path.suffix.lower()) not in _KINDS:
        message = f"cannot build {path}: its extension must be one of {', '.join(_KINDS)}"
        raise error("bad-argument", message, hint="`ry.save` writes model files")
    return kind


def _name(path: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")
    if not name[:1].isalpha():
        message = f"the functions are named after the file, and `{path.stem}` cannot begin a C name"
        raise error("bad-argument", message, hint="begin it with a letter from a to z")
    return path.stem if re.fullmatch(r"[A-Za-z]\w*", path.stem, re.ASCII) else name


@limits.reporting_memory("to build this model")
def build(
    m: Any,
    path: str | os.PathLike[str],
    *args: Any,
    target: str | None = None,
    cpu: str | None = None,
) -> Path:
    """Native code for use without relayish, by extension: `.a` and `.so`, each with a `.h`;
    `.wasm`, with a `.mjs`; or `.whl`. Gives the path, which for a wheel has its proper file name.

    `args` are example values or types. `target` is by default this kind of machine, and `cpu` the
    instructions that nearly all of its kind have. If building fails, the old files are left whole.
    """
    path = as_path(path)
    kind, name = kind_of(path), _name(path)
    chosen = targets.target_for(target, cpu, kind)
    if not path.parent.is_dir():
        raise error("bad-file", f"cannot write {path}: its folder does not exist")
    if kind == ".whl":
        wheel.check(name, chosen)
    if kind != ".a":
        linkers.command(chosen)  # A missing one shows before any work is done.
    with progress.compiling(name) as report:
        files = _KINDS[kind](built(m, args, name, chosen, report), path)
    with contextlib.ExitStack() as drafts:
        for file, data in files.items():
            opened = drafts.enter_context(replacing(path.with_name(file)))
            opened.write(data)
            opened.flush()
    return path.with_name(next(iter(files)))
