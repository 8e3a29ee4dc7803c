"""A compiled model as plain data: all that a process needs to run it. The cache keeps these."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relayish.diagnostics import Span
from relayish.ir import types as ty
from relayish.runtime import weights
from relayish.runtime.image import MachineCode

if TYPE_CHECKING:
    from relayish.typeinfer.guard import Guard


class Site(NamedTuple):
    """A place where native code can fail. The message has room for two numbers, or else
    for the fields of a tuple that it `shows`: as a failure if it `raises`, and else printed."""

    code: str
    message: str
    span: Span
    function: str
    shows: ty.Type | None = None
    raises: bool = True


class Interface(NamedTuple):
    """Which calls the code is for. `passed` names the parameters that are not written into it,
    and `dtypes` has the narrow one in which each of those comes, if any."""

    signature: ty.FuncType
    guard: Guard
    passed: tuple[str, ...]
    dtypes: tuple[str | None, ...] = ()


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
    reorders: bool = False
    """Whether a failure may not be the one that comes first as written, or lacks its item."""
