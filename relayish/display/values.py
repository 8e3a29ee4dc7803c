"""Values in a line or a few: a large tensor shows as shape, dtype, range and NaN count."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relayish.ir.data import Data, Record, fields_of, record_items
from relayish.ir.lists import List

_IN_A_LINE, _IN_FULL, _MOST_ITEMS = 8, 64, 6


def summary(value: Any, depth: int = 3) -> str:
    """One line, however large the value."""
    if isinstance(value, np.ndarray | np.generic):
        return _tensor(np.asarray(value))
    if isinstance(value, List) and (rows := stacked(value)) is not None:
        items = f"{rows.dtype.name}{list(rows.shape[1:]) or ''}"
        return f"List of {len(rows)} {items} {_contents(rows)}".rstrip()
    if not isinstance(value, tuple | list | Record | Data | Mapping):
        return repr(value)
    named = record_items(value) or (value if isinstance(value, Mapping) else None)
    opening, closing = "()"
    if isinstance(value, List | list):
        opening, closing = f"List of {len(value)} [" if isinstance(value, List) else "[", "]"
    elif isinstance(value, Data | Record):
        opening = type(value).__name__ + "("
    elif isinstance(value, Mapping):
        opening, closing = "{}"
    if named is not None:
        parts = [(f"{key}=", item) for key, item in named.items()]
    elif isinstance(value, Data) and not isinstance(value, List):
        parts = [("", item) for item in fields_of(value)]
    else:
        parts = [("", item) for item in value]
    shown = [key + summary(item, depth - 1) for key, item in parts[: _MOST_ITEMS if depth else 0]]
    return opening + ", ".join(shown + ["..."] * (len(parts) > len(shown))) + closing


def result_text(value: Any) -> str:
    """What a prompt shows: Python's own form for a small value, a summary for a large one."""
    total = 0
    for part in _parts(value):
        total += part.size if isinstance(part, np.ndarray) else 1
        if total > _IN_FULL + 1:
            break
    else:
        if isinstance(value, np.generic):
            return str(value)
        return summary(value) if _holds_scalars(value) else repr(value)
    ours = isinstance(value, Data | Record) or any(
        isinstance(part, np.ndarray) for part in _parts(value)
    )
    return summary(value) if ours else repr(value)


def _holds_scalars(value: Any) -> bool:
    """NumPy's `np.float32(1.0)` is noise in a model's tuple of results."""
    plain = type(value) is tuple and 1 < len(value) <= _MOST_ITEMS
    return plain and all(isinstance(item, np.generic) for item in value)


def _parts(value: Any) -> Iterator[Any]:
    stack, seen = [value], {}
    while stack:
        yield (item := stack.pop())
        if isinstance(item, tuple | list | Record | Data | Mapping) and id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, Mapping):
                stack.extend(item.values())
            elif isinstance(item, tuple | list | Record | List):
                stack.extend(item)
            else:
                stack.extend(fields_of(item))


def stacked(items: List[Any]) -> np.ndarray | None:
    """A list of tensors of one shape, as an array."""
    rows = getattr(items, "items", None)
    if not isinstance(rows, np.ndarray):
        shapes = {x.shape if isinstance(x, np.ndarray | np.generic) else None for x in items}
        if len(shapes) != 1 or None in shapes:
            return None
    return np.asarray(items)


def _tensor(array: np.ndarray) -> str:
    if not array.ndim:
        return str(array[()])
    return f"{array.dtype.name}{list(array.shape)} {_contents(array)}".rstrip()


def _contents(array: np.ndarray) -> str:
    if not array.size or array.dtype.kind not in "fiub":
        return ""
    if array.size <= _IN_A_LINE:
        return _nested(array)
    if array.dtype.kind == "b":
        return f"{np.count_nonzero(array)} true"
    finite = array[np.isfinite(array)]
    facts = [f"in [{_number(finite.min())}, {_number(finite.max())}]"] if finite.size else []
    if array.dtype.kind == "f":
        facts.append(f"{np.count_nonzero(np.isnan(array))} NaN")
        if infinite := np.count_nonzero(np.isinf(array)):
            facts.append(f"{infinite} infinite")
    return ", ".join(facts)


def _nested(array: Any) -> str:
    return f"[{', '.join(map(_nested, array))}]" if array.ndim else _number(array)


def _number(value: Any) -> str:
    return f"{value:.5g}" if value.dtype.kind == "f" else str(value)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The parts of a result in order, each with its path: `[0].h`.

    A part is a tensor, a list that stacks, or a constructor (given before its fields).
    """
    stack = [(path, value)]
    while stack:
        path, item = stack.pop()
        inner: list[tuple[str, Any]] = []
        if (named := record_items(item)) is not None:
            inner = [(f"{path}.{key}", part) for key, part in named.items()]
        elif isinstance(item, tuple) or (isinstance(item, List) and item and stacked(item) is None):
            inner = [(f"{path}[{i}]", part) for i, part in enumerate(item)]
        else:
            yield path, item
            if isinstance(item, Data) and not isinstance(item, List):
                pairs = zip(item.__match_args__, fields_of(item), strict=True)
                inner = [(f"{path}.{key}", part) for key, part in pairs]
        stack.extend(reversed(inner))
