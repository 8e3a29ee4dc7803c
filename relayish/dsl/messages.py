"""Reads f-strings and `print` into a format string, and the values that the model fills it with."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from relayish.diagnostics import Span, error
from relayish.dsl import statics
from relayish.ir import graph
from relayish.ir import types as ty
from relayish.ops.elementwise import DTypeOf
from relayish.ops.records import is_template


@dataclass
class Message:
    read: Callable[[ast.expr], Any]
    span: Span
    template: str = ""
    values: list[Any] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of one that has no values."""
        return self.template.format()

    def write(self, text: str) -> None:
        self.template += text.replace("{", "{{").replace("}", "}}")

    def add(self, node: ast.expr) -> Message:
        """What `print` would show of this expression."""
        if not isinstance(node, ast.JoinedStr):
            self._field(self.read(node), "!s")
        for part in getattr(node, "values", ()) if isinstance(node, ast.JoinedStr) else ():
            if not isinstance(part, ast.FormattedValue):
                self.write(part.value)
                continue
            value, spec = self.read(part.value), self.read(part.format_spec or ast.JoinedStr([]))
            if not isinstance(spec, str):
                raise error("bad-attribute", "the format here must be a constant", self.span)
            self._field(
                value, f"!{chr(part.conversion)}:{spec}" if part.conversion > 0 else f":{spec}"
            )
        return self

    def _field(self, value: Any, how: str) -> None:
        if not is_template(pattern := f"{{{how}}}"):
            raise error("bad-attribute", f"a model cannot format a value as `{how}`", self.span)
        if isinstance(value, ty.DType):
            value = value.name
        if statics.is_plain(value):
            self.write(statics.compute(pattern.format, [value], self.span))
            return
        with graph.staging(self.span):
            is_dtype = isinstance(value, DTypeOf)
            self.values.append(graph.prim("dtype_name", value.tensor) if is_dtype else value)
        self.template += pattern
