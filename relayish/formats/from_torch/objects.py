"""Objects that hold tensors, such as a cache of keys and values, as records of those tensors.

A class in torch's registry of containers is taken apart as it says, and any other by its
attributes. An argument of another class is an input only if `forward` also returns one.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from relayish.formats.from_torch import state
from relayish.formats.from_torch.nesting import fields_of
from relayish.formats.from_torch.scalars import Scalar


class Opened(dict[str, Any]):
    """The parts of `whole` that the model holds."""

    def __init__(self, whole: Any, parts: dict[str, Any]) -> None:
        super().__init__(parts)
        self.whole = whole

    def closed(self, parts: dict[str, Any]) -> Any:
        own = _parts(self.whole)
        new = {key: parts[key] if key in parts else copy.deepcopy(own[key]) for key in own}
        if node := pytree.SUPPORTED_NODES.get(type(self.whole)):
            return node.unflatten_fn([*new.values()], node.flatten_fn(self.whole)[1])
        vars(made := copy.copy(self.whole)).update(new)
        return made


def is_object(value: Any) -> bool:
    if fields_of(value) is not None or isinstance(value, tuple | list | Scalar) or callable(value):
        return False
    return type(value) in pytree.SUPPORTED_NODES or state.has_own_state(value)


def _parts(value: Any) -> dict[str, Any]:
    if (node := pytree.SUPPORTED_NODES.get(type(value))) is None:
        return dict(vars(value))
    if node.flatten_with_keys_fn is None:
        return {f"item_{i}": part for i, part in enumerate(node.flatten_fn(value)[0])}
    pairs = node.flatten_with_keys_fn(value)[0]
    return {str(next(iter(vars(key).values()))): part for key, part in pairs}


def _children(value: Any, take: Callable[[Any], dict[str, Any]] = _parts) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(state.contents(value)))
    return take(value) if is_object(value) else fields_of(value) or {}


def _within(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    yield value
    seen = set() if seen is None else seen
    if id(value) not in seen:
        seen.add(id(value))
        for child in _children(value, vars).values():
            yield from _within(child, seen)


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(x, torch.Tensor) for x in _within(value))


class _NoEmptyForm(Exception):
    pass


class Opener:
    def __init__(self) -> None:
        self.counters: set[tuple[type, str]] = set()
        """The attributes that are numbers, and that a call changes."""
        self.left_out: set[tuple[type, str]] = set()
        """Those that start empty and then never change. Each call makes them again."""
        self.caches: list[str] = []
        """The arguments that `forward` returns, changed."""

    def opened(self, value: Any, inside: bool = True) -> Any:
        """Unless it is `inside` an object that has been opened, only registered classes open."""
        if is_object(value) and (inside or type(value) in pytree.SUPPORTED_NODES):
            kind = type(value)
            parts = {
                key: self.opened(part)
                for key, part in _parts(value).items()
                if (kind, key) in self.counters
                or (_holds_tensors(part) and (kind, key) not in self.left_out)
            }
            return Opened(value, parts) if parts else value
        if type(value) in (tuple, list):
            return type(value)(self.opened(part, inside) for part in value)
        if type(value) is dict:
            return {key: self.opened(part, inside) for key, part in value.items()}
        return value

    def admit(self, module: Any, bound: inspect.BoundArguments) -> None:
        """Opens the arguments. An empty cache becomes one whose tensors have no steps yet."""
        extra = [table for name, table in bound.arguments.items() if _is_rest(bound, name)]
        for table in (bound.arguments, *extra):
            for name, given in table.items():
                if is_object(given) and (cache := self._cache(module, bound, given)) is not None:
                    self.caches.append(name)
                    table[name] = self.opened(cache)
                elif not _is_rest(bound, name):
                    table[name] = self.opened(given, inside=False)

    def _cache(self, module: Any, bound: inspect.BoundArguments, given: Any) -> Any:
        def after(cache: Any) -> Any:
            args, kwargs = copy.deepcopy(
                (bound.args, bound.kwargs), {id(given): copy.deepcopy(cache)}
            )
            with state.restored(module):
                return next(x for x in _within(module(*args, **kwargs)) if type(x) is type(given))

        try:
            once = after(given)
        except Exception:  # It is not returned, or else the trace will report the failure.
            return None
        try:
            empty = self._emptied(given, once, after(once))
        except Exception:  # The other arguments may not suit a second call.
            self.left_out.clear()
            empty = None
        is_filled = any(isinstance(x, torch.Tensor) and x.dim() for x in _within(given))
        return given if is_filled or (empty is None and _holds_tensors(given)) else empty

    def _emptied(self, start: Any, once: Any, twice: Any) -> Any:
        """What comes before `once` in the way that `twice` comes after it."""
        if isinstance(once, torch.Tensor):
            axes = [i for i, n in enumerate(once.shape) if twice.shape[i] != n]
            if len(axes) != 1:
                raise _NoEmptyForm
            return once.narrow(axes[0], 0, 0).clone()
        before, first, second = (_children(x, vars) for x in (start, once, twice))
        holds = any(isinstance(part, torch.Tensor) for part in first.values())
        new = {}
        for key, part in first.items():
            if type(part) is int and part != second[key]:
                self.counters.add((type(once), key))
                new[key] = 0
            elif not _is_same(part, second[key]):
                new[key] = self._emptied(before.get(key), part, second[key])
            elif not holds and key in before:
                new[key] = before[key]
                if _holds_tensors(part) and not _holds_tensors(before[key]):
                    self.left_out.add((type(once), key))
        if isinstance(once, tuple | list):
            return type(once)((first | new).values())
        (vars(made := copy.copy(once)) if is_object(once) else (made := dict(once))).update(new)
        return made


def _is_rest(bound: inspect.BoundArguments, name: str) -> bool:
    parameter = bound.signature.parameters.get(name)
    return parameter is not None and parameter.kind is parameter.VAR_KEYWORD


def _is_same(a: Any, b: Any) -> bool:
    left, right = ([x for x in _within(one) if isinstance(x, torch.Tensor)] for one in (a, b))
    return len(left) == len(right) and all(map(torch.equal, left, right))
