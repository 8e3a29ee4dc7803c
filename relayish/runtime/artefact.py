"""A compiled model as plain data: all that a process needs to run it. The cache keeps these."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from relayish import cache
from relayish.diagnostics import Span
from relayish.ir import pickling  # noqa: F401 (it registers its reducers)
from relayish.ir import types as ty
from relayish.runtime import weights
from relayish.runtime.image import MachineCode

if TYPE_CHECKING:
    from relayish.typeinfer.guard import Guard


class Site(NamedTuple):
    """A place where native code can fail. The message has room for two numbers."""

    code: str
    message: str
    span: Span
    function: str


class Interface(NamedTuple):
    """Which calls the code is for. `passed` names the parameters that are not written into it."""

    signature: ty.FuncType
    guard: Guard
    passed: tuple[str, ...]


class Artefact(NamedTuple):
    """The code exports `main`, each `task_N`, the support routines and, where there is one, the
    `entry` from Python. It finds `constants` by offset, and the addresses of `weights` in a table
    that runs backwards from just before those."""

    interface: Interface
    explanation: str
    code: MachineCode
    params: tuple[ty.Type, ...]
    result: ty.Type
    registers: int
    workspace_bytes: int
    tasks: int
    sites: tuple[Site, ...]
    constants: bytes
    extents: tuple[tuple[int, int], ...]
    """The offset and size of each of the constants."""
    packed: tuple[weights.Packed, ...]
    weights: tuple[np.ndarray, ...]


def store(entry: str, artefact: Artefact, data: Sequence[ty.DataDef]) -> None:
    """`data` are the model's data types. The entry holds only their places in that list, so that
    results have the classes of the process that reads it."""
    places = {id(definition): place for place, definition in enumerate(data)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            return places.get(id(thing))

    Pickler(content := io.BytesIO()).dump(artefact._replace(weights=()))
    cache.write(entry, content.getbuffer())


def fetch(entry: str, data: Sequence[ty.DataDef]) -> Artefact | None:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> ty.DataDef:
            return data[place]

    if (content := cache.read(entry)) is None:
        return None
    artefact: Artefact = Unpickler(io.BytesIO(content)).load()
    found = weights.fetch(artefact.packed)
    return None if found is None else artefact._replace(weights=found)
