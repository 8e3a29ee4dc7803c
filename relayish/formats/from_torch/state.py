"""Puts back what a run of `forward` changes in Python: attributes, and the containers in them."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_CONTAINERS = (dict, list, set, deque)


def _has_own_state(item: Any) -> bool:
    """Classes, functions, loggers and the like belong to the process, and not to the model."""
    if isinstance(item, torch.nn.Module | SimpleNamespace):
        return True
    if isinstance(item, type | ModuleType | torch.Tensor):
        return False
    package = str(type(item).__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and type(getattr(item, "__dict__", None)) is dict


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _containers(roots: tuple[Any, ...]) -> Iterator[Any]:
    stack, seen = list(roots), {}
    while stack:
        item = stack.pop()
        if type(item) in (str, int, float, bool, type(None)) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, _CONTAINERS):
            yield item
        if isinstance(item, (*_CONTAINERS, tuple)):
            stack += _contents(item)
        if _has_own_state(item):
            stack.append(vars(item))


@contextlib.contextmanager
def restored(*roots: Any) -> Iterator[None]:
    """Each run must start from the same state, such as the same empty cache among the arguments."""
    saved = [(container, _contents(container)) for container in _containers(roots)]
    try:
        yield
    finally:
        for container, before in saved:
            if list(map(id, _contents(container))) == list(map(id, before)):
                continue
            container.clear()
            if isinstance(container, dict):
                half = len(before) // 2
                for key, item in zip(before[:half], before[half:], strict=True):
                    container[key] = item
            elif isinstance(container, set):
                container.update(before)
            else:
                container.extend(before)
