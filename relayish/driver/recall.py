"""Names cache entries by all that they depend on, and keeps Python objects in them."""

from __future__ import annotations

import copyreg
import hashlib
import io
import os
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from relayish import cache
from relayish.diagnostics import Error, Source
from relayish.diagnostics.spans import is_library
from relayish.ir import frozen, pickling  # noqa: F401 (pickling registers its reducers)
from relayish.ir import types as ty
from relayish.ir.dims import DimVar

_WITHOUT_EFFECT = ("RELAYISH_CACHE", "RELAYISH_ASSETS", "RELAYISH_THREADS", "RELAYISH_HISTORY")
_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, KeyError, RecursionError, Error)


def settings() -> list[tuple[str, str]]:
    """The variables of the environment that may change what relayish makes."""
    ours = (name for name in os.environ if name.startswith("RELAYISH_"))
    return [
        (name, os.environ[name]) for name in sorted(ours) if not name.startswith(_WITHOUT_EFFECT)
    ]


class Key(NamedTuple):
    """With no `digest`, nothing is kept or found.

    An entry holds only the places of data types in `data`, so that what is read from it has the
    classes of the process that reads it.
    """

    digest: bytes | None = b""
    data: tuple[ty.DataDef, ...] = ()

    def extended(self, *parts: Any) -> Key:
        """The key of what depends on these too: programs, types, and structures of weights."""
        if self.digest is None:
            return self
        digest, data = hashlib.sha256(self.digest), list(self.data)

        def place(definition: ty.DataDef) -> int:
            if definition not in data:
                data.append(definition)
            return data.index(definition)

        pickler = pickle.Pickler(SimpleNamespace(write=digest.update))
        pickler.dispatch_table = copyreg.dispatch_table | {
            ty.DataDef: _by(place),
            ty.DTypeVar: _by(lambda variable: (sorted(variable.allowed), variable.default)),
            DimVar: _by(lambda variable: (variable.name, variable.rigid)),
            Source: _by(lambda text: (text.name, is_library(text.name) or "\n".join(text.lines))),
            np.ndarray: _by(lambda array: frozen.identity(frozen.freeze(array))),
        }
        try:
            pickler.dump(parts)
            for one in data:
                cases = [
                    (c.name, c.field_names, c.field_types) for c in one.complete().constructors
                ]
                pickler.dump((one.name, one.builtin, one.params, one.sizes, cases))
        except _UNPICKLABLE:
            return Key(None)
        return Key(digest.digest(), tuple(data))

    def keep(self, kind: str, value: Any) -> None:
        places = {id(definition): place for place, definition in enumerate(self.data)}

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: Any) -> int | None:
                return places.get(id(thing))

        if self.digest is not None:
            try:
                Pickler(content := io.BytesIO()).dump(value)
            except _UNPICKLABLE:
                return
            cache.write(cache.name(kind, self.digest), content.getbuffer())

    def find(self, kind: str) -> Any:
        """What was kept, or None."""
        data = self.data

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> ty.DataDef:
                return data[place]

        content = self.digest and cache.read(cache.name(kind, self.digest))
        return Unpickler(io.BytesIO(content)).load() if content else None


def _by(essence: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A reducer for a pickle that is only hashed."""
    return lambda thing: (tuple, (type(thing).__name__, essence(thing)))
