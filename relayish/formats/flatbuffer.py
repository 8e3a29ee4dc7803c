"""The schema of TFLite and Circle files, loaded on use.

Circle's schema is TFLite's with more operators, whose codes are negative, so one set of generated
classes serves both. A file's identifier says which it is.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from relayish.diagnostics import error

IDENTIFIERS = {".tflite": b"TFL3", ".circle": b"CIR0"}
DTYPES = {
    "FLOAT32": "float32", "FLOAT64": "float64", "INT32": "int32", "INT64": "int64", "BOOL": "bool",
}  # fmt: skip
"""The tensor types that relayish computes in."""
CIRCLE_GRU_OPERANDS = ("xs", "w_ih", "b_ih", "w_hh", "b_hh", "h")
"""What ONE's kernel does with each, whatever its names for them say. The gates are z, r, n."""


def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        message = "TFLite and Circle files need the package circle-schema"
        raise error("missing-dependency", message, hint='pip install ".[tflite]"') from None


@functools.cache
def schema(name: str) -> Any:
    """A generated class: an enum (`Padding`), a view of a table (`Model`) or a table (`ModelT`)."""
    return getattr(_load(f"circle_schema.v0_10.circle.{name.removesuffix('T')}"), name)


@functools.cache
def names(enum: str) -> dict[int, str]:
    return {code: name for name, code in vars(schema(enum)).items() if not name.startswith("_")}


def packed(model: Any, extension: str) -> bytes:
    """The bytes of a file that holds this `ModelT`."""
    builder = _load("flatbuffers").Builder(1 << 16)
    builder.Finish(model.Pack(builder), IDENTIFIERS[extension])
    return bytes(builder.Output())
