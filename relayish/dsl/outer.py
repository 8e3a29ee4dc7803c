"""How a function's source reaches Python's values: through `Outside`, if they can change."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from relayish.diagnostics import Source
from relayish.diagnostics.spans import is_library
from relayish.dsl import scopes
from relayish.dsl.source import FunctionNode, Sealed
from relayish.ir.arrays import is_array
from relayish.ir.data import Record
from relayish.ir.outside import Outside

_COPIED = (tuple, list, dict, Record)


class Surroundings:
    def __init__(self, outside: Outside, source: Source, names: Mapping[str, Any]) -> None:
        self.outside, self.names = outside, names
        self.fixed = is_library(source.name) or isinstance(names, Sealed)

    def item(self, owner: Any, key: Any) -> Any:
        if self.fixed or isinstance(owner, _COPIED) or not isinstance(key, str | int):
            return owner[key]
        return self.outside.lookup(owner, ("item", key), lambda: owner[key])

    def attribute(self, owner: Any, name: str) -> Any:
        if self.fixed:
            return getattr(owner, name)
        return self.outside.lookup(owner, name, lambda: getattr(owner, name))

    def named_in(self, function: FunctionNode) -> Iterator[Any]:
        """What each `name.attribute["item"]` in it stands for, as far as constants lead."""
        free = () if self.fixed else scopes.free_names(function)
        body = [node for statement in scopes.body_of(function) for node in ast.walk(statement)]
        steps = {
            node.value: node for node in body if isinstance(node, ast.Attribute | ast.Subscript)
        }
        for node in body:
            if isinstance(node, ast.Name) and node.id in free:
                # Code that is left out may be wrong in any way.
                with contextlib.suppress(Exception):
                    value, step = self.item(self.names, node.id), steps.get(node)
                    while step is not None and not is_array(value):
                        if isinstance(step, ast.Attribute):
                            in_it = isinstance(value, Mapping) and step.attr in value
                            value = (self.item if in_it else self.attribute)(value, step.attr)
                        elif isinstance(step.slice, ast.Constant):
                            value = self.item(value, step.slice.value)
                        else:
                            break
                        step = steps.get(step)
                    yield value
