"""What a model reads from Python: names, attributes, items and arrays, each as it first was."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import Error, Span
from relayish.ir import frozen
from relayish.ir.arrays import as_array, is_array
from relayish.ir.data import Data, Record, field_names, fields_of, make, record_items
from relayish.ir.lists import NoRows, Rows, from_items

_PLAIN = (bool, int, float, str)
_NO_OBJECTS = ("relayish.", "builtins", "numpy")


class Outside:
    """Whatever `earlier` has read stays as it was then. The rest is read now, and kept."""

    def __init__(self, earlier: Outside | None = None) -> None:
        self._earlier = earlier or self
        self._found: dict[Hashable, tuple[Any, Callable[[], Any], Any]] = {}
        self._arrays: dict[int, tuple[Any, np.ndarray]] = {}
        self.definitions: dict[Any, None] = {}
        """Those whose source was read."""

    def lookup(self, owner: Any, key: Hashable, read: Callable[[], Any]) -> Any:
        """What `read` gives, in containers of its own. `key` tells it from the owner's others."""
        place = (id(owner), key)
        if place in self._earlier._found:
            return self._earlier._found[place][2]
        if place not in self._found:
            self._found[place] = (owner, read, rebuilt(read(), lambda leaf: leaf))
        return self._found[place][2]

    def array(self, value: Any, span: Span | None = None) -> np.ndarray:
        if id(value) in self._earlier._arrays:
            return self._earlier._arrays[id(value)][1]
        if id(value) not in self._arrays:
            self._arrays[id(value)] = (value, frozen.freeze(as_array(value, span)))
        return self._arrays[id(value)][1]

    def pin(self) -> None:
        """Also reads what the definitions name only in code that their options have left out."""
        pending, seen = list[Any](self.definitions), set[int]()
        for value in pending:
            for leaf in leaves(value):
                if id(leaf) not in seen:
                    seen.add(id(leaf))
                    if is_array(leaf):
                        _if_possible(self.array, leaf)
                    elif hasattr(type(leaf), "_named_values"):
                        pending += leaf._named_values(self)

    def unchanged(self) -> bool:
        """Whether reading again would give the same. What `earlier` holds is not asked."""
        try:
            return all(_alike(read(), kept) for _, read, kept in self._found.values()) and all(
                frozen.same_bits(as_array(source), kept) for source, kept in self._arrays.values()
            )
        except (LookupError, AttributeError, Error):
            return False


def snapshot(value: Any) -> Any:
    """A structure of weights that no later change to the given one reaches."""

    def frozen_copy(array: Any) -> np.ndarray:
        return frozen.freeze(as_array(array))

    def kept(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return snapshot(dict(leaf))
        return _if_possible(frozen_copy, leaf) if is_array(leaf) else leaf

    return rebuilt(value, kept)


def _if_possible(take: Callable[[Any], Any], array: Any) -> Any:
    """An array that no model can hold is reported where it is used."""
    try:
        return take(array)
    except Error:
        return array


def _parts(value: Any) -> Sequence[Any] | None:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, Rows | NoRows):
        return [value.items]
    if isinstance(value, Data):
        return fields_of(value)
    if type(value) is functools.partial:
        return value.func, value.args, value.keywords
    if type(value) in (tuple, list, Record) or _is_named_tuple(value):
        return tuple(value)
    if field_names(type(value)) and not is_fixed(value):
        return list((record_items(value) or {}).values())
    return None


def is_fixed(value: Any) -> bool:
    """Whether a model reads this object's attributes as it is made, and cannot hold the object:
    it has methods for a model to call, or is a dataclass with strings or functions in it."""
    cls = type(value)
    if isinstance(value, type | tuple | Data) or cls.__module__.startswith(_NO_OBJECTS):
        return False
    members = (member for base in cls.__mro__[:-1] for member in vars(base).values())
    if any(hasattr(type(member), "_named_values") for member in members):
        return True
    fields = (getattr(value, name) for name in field_names(cls) or ())
    return any(isinstance(field, str) or callable(field) for field in fields)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def with_parts(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, dict):
        try:
            made = copy.copy(value)
            made.update(zip(value, parts, strict=True))
        except Exception:  # a subclass may refuse in any way
            made = dict(zip(value, parts, strict=True))
        return made
    if isinstance(value, Rows | NoRows):
        return from_items(parts[0], getattr(value, "start", 0))
    if isinstance(value, Data):
        assert value._constructor is not None
        return make(value._constructor, parts)
    if isinstance(value, Record):
        return Record(**dict(zip(value.keys(), parts, strict=True)))
    if isinstance(value, functools.partial):
        return functools.partial(parts[0], *parts[1], **parts[2])
    if not isinstance(value, tuple | list):
        made = copy.copy(value)
        for name, part in zip(field_names(type(value)) or (), parts, strict=True):
            object.__setattr__(made, name, part)
        return made
    return getattr(value, "_make", type(value))(parts)


def rebuilt(root: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` of each leaf, and a copy of each container that can be written to.

    What is shared stays shared. A container that holds itself is left to whoever uses it to refuse.
    """
    made: dict[int, Any] = {}
    stack: list[tuple[Any, Sequence[Any] | None]] = [(root, None)]
    while stack:
        value, parts = stack.pop()
        if parts is not None:
            new = [made[id(part)] for part in parts]
            changed = any(a is not b for a, b in zip(new, parts, strict=True))
            if changed or isinstance(value, list | dict) or dataclasses.is_dataclass(value):
                made[id(value)] = with_parts(value, new)
        elif id(value) not in made:
            if (parts := _parts(value)) is None:
                made[id(value)] = change(value)
            else:
                made[id(value)] = value
                stack += [(value, parts), *((part, None) for part in parts)]
    return made[id(root)]


def leaves(root: Any) -> Iterator[Any]:
    stack, seen = [root], set[int]()
    while stack:
        if (parts := _parts(value := stack.pop())) is None:
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            stack += parts


def _alike(now: Any, kept: Any) -> bool:
    """Whether `rebuilt` would make the same of `now` again. Arrays must be the very same ones."""
    stack: list[tuple[Any, Any]] = [(now, kept)]
    while stack:
        now, kept = stack.pop()
        if now is kept:
            continue
        if type(now) is not type(kept):
            return False
        if (parts := _parts(now)) is None:
            if hasattr(now, "__self__"):  # a method is bound afresh each time that it is read
                if now != kept:
                    return False
            elif not isinstance(now, _PLAIN) or repr(now) != repr(kept):
                return False
        elif len(parts) != len(others := _parts(kept) or ()) or _keys(now) != _keys(kept):
            return False
        else:
            stack += zip(parts, others, strict=True)
    return True


def _keys(value: Any) -> Iterable[Any]:
    return list(value.keys()) if isinstance(value, Mapping | Record) else ()
