"""The first state of a model that carries one between calls, as an attribute of its entry point.

The attribute is the name of the input, and for each tensor in it the keys that lead there, its
dtype, its shape, and its bytes in hexadecimal, which are left out if all are zero.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir.data import Record, record_items

KEY = "state"
Leaf = tuple[tuple[str | int, ...], np.ndarray]


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if (fields := record_items(value)) is None and not isinstance(value, tuple):
        yield path, np.asarray(value)
        return
    for key, part in enumerate(value) if fields is None else fields.items():
        yield from _leaves(part, (*path, key))


def with_state(program: ir.Program, name: str, first: Any) -> ir.Program:
    held = tuple(
        (path, x.dtype.name, x.shape, x.tobytes().hex() if x.any() else "")
        for path, x in _leaves(first, ())
    )
    main = replace(program.main, attrs={**program.main.attrs, KEY: (name, held)})
    return replace(program, functions={**program.functions, program.entry: main})


def leaves_of(main: ir.Function) -> list[Leaf]:
    try:
        return [
            (
                tuple(path),
                np.frombuffer(bytearray.fromhex(text), dtype).reshape(shape)
                if text
                else np.zeros(shape, dtype),
            )
            for path, dtype, shape, text in main.attrs.get(KEY, ("", ()))[1]
        ]
    except (ValueError, TypeError, LookupError, MemoryError) as cause:
        raise error("bad-file", f"this model's first state is not valid: {cause}") from None


def first_state(main: ir.Function) -> Any:
    return _nested(leaves_of(main)) if KEY in main.attrs else None


def _nested(leaves: Sequence[Leaf]) -> Any:
    if leaves and not leaves[0][0]:
        return leaves[0][1]
    groups = itertools.groupby(leaves, lambda leaf: leaf[0][0])
    parts = {key: _nested([(path[1:], x) for path, x in group]) for key, group in groups}
    is_record = parts and all(isinstance(key, str) for key in parts)
    return Record(**{str(k): x for k, x in parts.items()}) if is_record else tuple(parts.values())
