"""Reads calls of the methods that tensors, dicts, lists and strings have."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from relayish import ops
from relayish.diagnostics import Span, suggest
from relayish.dsl import library, refusals
from relayish.dsl.calls import Calls
from relayish.dsl.expressions import is_dynamic, texts
from relayish.ir import graph
from relayish.ir.data import Record, record_items
from relayish.ir.graph import Node


class Methods(Calls):
    def _read_call(self, node: ast.Call) -> Any:
        if not isinstance(method := node.func, ast.Attribute):
            return self.called(self.read(method), node)
        name, span = method.attr, self.span(node)
        match method.value:
            case ast.Subscript(ast.Attribute(whole, "at"), key) if name in ("set", "add", "get"):
                return self._at(self.read(whole), self.read(key), name, node)
        owner = self.read(method.value)
        if is_dynamic(owner) and (
            body := Node.methods.get(name) or library.TENSOR_METHODS.get(name)
        ):
            if name == "reshape" and any(isinstance(a, ast.Starred) for a in node.args):
                return self.emit(span, ops.reshape, owner, self.joined(node.args, span))
            args, kwargs = self.arguments(node)
            return self._macro(body, name, [owner, *args], kwargs, span)
        if (made := self._of_container(owner, name, node)) is not NotImplemented:
            return made
        if is_dynamic(owner) or isinstance(owner, list):
            # Any other name may be a record's field that holds a function.
            if hint := refusals.method_hint(name) or suggest(name, Node.methods):
                raise refusals.unsupported(f"the method `{name}`", span, hint)
        return self.called(self._attribute(owner, method), node)

    def _at(self, x: Any, key: Any, name: str, node: ast.Call) -> Any:
        """JAX's `x.at[key].set(value)`."""

        def get() -> Any:
            return graph.prim("copy", graph.index(x, key))

        def update(values: Any) -> Any:
            index, operands = graph.index_of(key)
            return graph.prim("update", x, values, *operands, index=index, adds=name == "add")

        return self._macro(
            get if name == "get" else update, name, *self.arguments(node), self.span(node)
        )

    def _of_container(self, owner: Any, name: str, node: ast.Call) -> Any:
        span, count = self.span(node), len(node.args)
        is_known = isinstance(owner, Mapping | Record)
        if name == "copy" and not count and (is_known or isinstance(owner, list)):
            return self.emit(span, graph.prim, "copy", owner) if is_known else list(owner)
        if name in ("startswith", "endswith") and count == 1:
            if isinstance(owner, str | Node):
                return self._starts_or_ends(owner, name, self.read(node.args[0]), span)
        if name == "_replace" and (isinstance(owner, Node) or record_items(owner)):
            return self.emit(span, graph.prim, "replace", owner, self.arguments(node)[1])
        if not (is_known or isinstance(owner, Node)) or node.keywords:
            return NotImplemented
        if name in ("keys", "values", "items") and not count:
            if isinstance(owner, Node):
                return self.emit(span, graph.prim, "entries", owner, part=name)
            items = [(key, self._captured(owner[key], node)) for key in owner.keys()]
            return tuple(item if name == "items" else item[name == "values"] for item in items)
        if name != "get" or count not in (1, 2) or (is_known and name in owner):
            return NotImplemented
        key, default, *_ = *self.arguments(node)[0], None
        if is_known and not is_dynamic(key):
            return self._captured(self.outer.item(owner, key), node) if key in owner else default
        return self.emit(span, lambda: graph.prim("get", owner, *texts(key, default)))

    def _starts_or_ends(self, owner: Any, name: str, part: Any, span: Span) -> Any:
        if isinstance(owner, str) and isinstance(part, str):
            return getattr(owner, name)(part)
        return self.emit(span, lambda: graph.prim("text_test", *texts(owner, part), method=name))
