"""Checkpoints: any nesting of arrays and plain values, restored bit for bit. Nothing is ever run.

The file's text is a JSON list of `[kind, detail]`, each value after the values that it holds, so
that neither writing nor reading recurses. docs/training.md describes the format.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from relayish.diagnostics import Error, error
from relayish.ir import walk
from relayish.ir.arrays import as_array, is_array
from relayish.ir.data import Data, Record, fields_of, make, record_items
from relayish.ir.lists import List, NoRows, Option, Rows, Tree, from_items
from relayish.nn.trees import BinaryTree
from relayish.storage.container import AGAIN, Container
from relayish.storage.files import as_path, unreadable, within_memory

_FILE = Container(
    "relayish-checkpoint", 1, "a checkpoint", "relayish checkpoint", "nn.save_checkpoint",
    "nn.load_weights reads plain tensors, and ry.load reads a model",
)  # fmt: skip
_LONGEST_NAME = 200
_SEQUENCES = {"tuple": tuple, "list": list, "List": from_items}
_Entry = tuple[str, Any]


def save_checkpoint(path: str | os.PathLike[str], value: Any) -> None:
    """Write weights, an optimiser's state, or all that a run needs to go on, as one value.

    It may nest arrays, numbers, strings and None in dicts, records, tuples, lists and `ry.Data`.
    If saving fails, the file that was at `path` is left whole.
    """
    with within_memory("write", file := as_path(path)):
        _FILE.write(file, *_listed(value))


def _listed(value: Any) -> tuple[str, dict[str, np.ndarray]]:
    entries: list[_Entry] = []
    tensors: dict[str, np.ndarray] = {}
    entered: set[int] = set()
    stack: list[tuple[Any, str, _Entry | None]] = [(value, "", None)]
    while stack:
        value, name, entry = stack.pop()
        if entry is not None:
            entries.append(entry)
            entered.remove(id(value))
        elif id(value) in entered:
            raise _unfit(name, "it contains itself")
        elif (whole := _opened(value, name)) is None:
            entries.append(_leaf(value, name, tensors))
        else:
            entered.add(id(value))
            stack.append((value, name, whole[0]))
            for key, part in reversed(list(whole[1])):
                stack.append((part, f"{name}.{key}"[-_LONGEST_NAME:] if name else str(key), None))
    return json.dumps(entries, separators=(",", ":")), tensors


def _unfit(name: str, cause: str, hint: str | None = None) -> Error:
    what = f"`{name}`" if name else "this value"
    return error("bad-argument", f"a checkpoint cannot hold {what}: {cause}", hint=hint)


def _opened(value: Any, name: str) -> tuple[_Entry, Iterable[tuple[Any, Any]]] | None:
    """The entry of a value that holds others, and those with their keys."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str | int) for key in value):
            raise _unfit(name, "a dict's keys must be strings or integers")
        return ("dict", list(value)), value.items()
    if (fields := record_items(value)) is not None:
        return ("Record", list(fields)), fields.items()
    if isinstance(value, Rows | NoRows) and isinstance(value.items, np.ndarray):
        return None
    if isinstance(value, tuple | list | List):
        kind = "List" if isinstance(value, List) else "list" if isinstance(value, list) else "tuple"
        return (kind, len(value)), enumerate(value)
    if isinstance(value, Data):
        names = value.__match_args__
        detail = [value._data.name, type(value).__name__, list(names)]
        return ("Data", detail), zip(names, fields_of(value), strict=True)
    return None


def _leaf(value: Any, name: str, tensors: dict[str, np.ndarray]) -> _Entry:
    if value is None or isinstance(value, str | int):
        return "plain", value
    if isinstance(value, float) and not isinstance(value, np.generic):
        return "float", value.hex()
    if not is_array(value) and not isinstance(value, np.generic | List):
        is_generator = isinstance(value, np.random.Generator)
        hint = "save its `bit_generator.state`" if is_generator else None
        raise _unfit(name, f"it is a {type(value).__name__}", hint)
    try:
        array = np.asarray(as_array(value), order="C")
    except Error as failure:
        raise _unfit(name, failure.diagnostics[0].message) from None
    key = name.encode(errors="replace").decode() or "value"
    key = walk.unique(key.replace("__metadata__", "metadata"), tensors)
    tensors[key] = array
    kind = (
        "rows"
        if isinstance(value, List)
        else "scalar"
        if isinstance(value, np.generic)
        else "array"
    )
    return kind, key


def load_checkpoint(path: str | os.PathLike[str], types: Any = ()) -> Any:
    """The value that `save_checkpoint` wrote. `types` are your own `ry.Data` classes in it."""
    file = as_path(path)
    classes = list(types) if isinstance(types, tuple | list) else [types]
    if not all(isinstance(c, type) and issubclass(c, Data) and c is not Data for c in classes):
        raise error("bad-argument", "`types` is a ry.Data class, or a list of them")
    with within_memory("read", file):
        return _assembled(file, classes, *_FILE.read(file))


def _assembled(
    file: Path, classes: Sequence[Any], text: str, tensors: Mapping[str, np.ndarray]
) -> Any:
    values: list[Any] = []

    def last(count: int) -> list[Any]:
        if not 0 <= (start := len(values) - count) <= len(values):
            raise ValueError
        parts, values[start:] = values[start:], []
        return parts

    try:
        for kind, detail in json.loads(text):
            if kind in _SEQUENCES:
                values.append(_SEQUENCES[kind](last(detail)))  # type: ignore[operator]
            elif kind in ("dict", "Record"):
                fields = dict(zip(detail, last(len(detail)), strict=True))
                values.append(fields if kind == "dict" else Record(**fields))
            elif kind == "Data":
                values.append(make(_constructor(file, classes, *detail), last(len(detail[2]))))
            else:
                values.append(_restored(kind, detail, tensors))
        (value,) = values
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise unreadable(file, "it is damaged: its list of values is not valid", AGAIN) from None
    return value


def _restored(kind: str, detail: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    match kind:
        case "plain":
            return detail
        case "float":
            return float.fromhex(detail)
        case "array":
            return tensors[detail]
        case "scalar":
            return tensors[detail][()]
        case "rows":
            return from_items(tensors[detail])
    raise ValueError


def _constructor(path: Path, classes: Sequence[Any], data: str, name: str, fields: Any) -> Any:
    for cls in (*classes, Option, Tree, BinaryTree):
        for constructor in cls._data.constructors if cls._data.name == data else ():
            if (constructor.name, list(constructor.field_names)) == (name, fields):
                return constructor
    cause = f"it holds a `{data}`, built as {name}({', '.join(fields)}), and no such class is given"
    raise unreadable(path, cause, f"pass it: load_checkpoint(path, types=[{data}])")
