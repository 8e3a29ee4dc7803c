"""What a file keeps between calls, as a last input and a last output, both named `state`.

A file is read once to find its state, and again with that as an input.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from relayish.formats.importing.builder import Builder
from relayish.formats.importing.values import Traced
from relayish.ir import state as stored
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import Record
from relayish.ir.module import Module, program_in
from relayish.ir.spelling import identifier

ADVICE = "to carry that between calls, load it with stateful=True"


class State:
    def __init__(self) -> None:
        self.first: dict[Hashable, tuple[str, np.ndarray]] = {}
        """For each part that has been found: its name, and how it starts."""
        self.values: dict[Hashable, Traced] = {}
        """Once they are inputs: what they hold now."""

    def found(self, key: Hashable, name: str, first: np.ndarray) -> None:
        name = walk.unique(identifier(name), {name for name, _ in self.first.values()})
        self.first.setdefault(key, (name, first))

    def declare(self, b: Builder) -> None:
        names = tuple(name for name, _ in self.first.values())
        types = tuple(ty.tensor(x.shape, x.dtype.name) for _, x in self.first.values())
        whole = b.input("state", ty.TupleType(types, names or None))
        self.values = dict(zip(self.first, b.values(whole), strict=True))

    def finish(self, b: Builder, outputs: Sequence[Any], name: str, names: Sequence[str]) -> Module:
        last = {name: self.values[key] for key, (name, _) in self.first.items()}
        names = [*names, walk.unique("state", set(names))]
        module = b.finish([*outputs, Record(**last) if last else ()], name, names)
        first = dict(self.first.values())
        return Module(stored.with_state(program_in(module), module.inputs[-1], first))
