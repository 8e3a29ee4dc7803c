"""Puts back what a run of `forward` changes in Python: attributes, and the containers in them."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

_CONTAINERS = (dict, list, set, deque)
Saved = list[tuple[Any, list[Any]]]


def has_own_state(item: Any) -> bool:
    """Classes, functions, loggers and the like belong to the process, and not to the model."""
    if isinstance(item, torch.nn.Module | SimpleNamespace):
        return True
    if isinstance(item, type | ModuleType | torch.Tensor):
        return False
    package = str(type(item).__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package == "relayish"
    return not is_foreign and type(getattr(item, "__dict__", None)) is dict


def contents(container: Any) -> list[Any]:
    if isinstance(container, list):
        return list.copy(container)
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def _containers(roots: Sequence[Any], closures: bool) -> Iterator[Any]:
    stack, seen = list(roots), {}
    while stack:
        item = stack.pop()
        if type(item) in (str, int, float, bool, type(None)) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, _CONTAINERS):
            yield item
        if isinstance(item, (*_CONTAINERS, tuple)):
            stack += contents(item)
        if closures and type(item) is FunctionType:
            stack += _closed_over(item)
        elif has_own_state(item):
            stack.append(vars(item))


def saved(roots: Sequence[Any], closures: bool = False) -> Saved:
    return [(container, contents(container)) for container in _containers(roots, closures)]


def restore(containers: Saved) -> None:
    for container, before in containers:
        if list(map(id, contents(container))) == list(map(id, before)):
            continue
        if isinstance(container, list):
            list.__setitem__(container, slice(None), before)
            continue
        container.clear()
        if isinstance(container, dict):
            half = len(before) // 2
            for key, item in zip(before[:half], before[half:], strict=True):
                container[key] = item
        else:
            container.update(before) if isinstance(container, set) else container.extend(before)


@contextlib.contextmanager
def restored(*roots: Any) -> Iterator[None]:
    """Each run must start from the same state, such as the same empty cache among the arguments."""
    containers = saved(roots)
    try:
        yield
    finally:
        restore(containers)
