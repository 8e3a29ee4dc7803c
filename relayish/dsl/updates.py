"""Reads statements that change a value in Python: `x[k] = v`, `ys.append(y)` and their kin.

Each gives the variable a new value. That is what Python does only if nothing else holds the old
one. For the lists that it keeps itself the reader sees to that. For the rest it leaves the marker
`owned`, which `passes.aliases` checks once types are known.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relayish.diagnostics import Error, Span
from relayish.dsl import refusals, scopes
from relayish.dsl.expressions import is_dynamic, texts
from relayish.dsl.held import Growing, Held, Unusable
from relayish.dsl.scopes import Key
from relayish.dsl.statements import Statements
from relayish.ir import graph
from relayish.ir.graph import Node
from relayish.ops import effects

Change = Callable[[Any], Any]


def holds(value: Any, part: list[Any]) -> int:
    """How often a value that the reader keeps has this very list in it."""
    if type(value) not in (list, tuple):
        return 0
    return 1 if value is part else sum(holds(item, part) for item in value)


def lists_in(value: Any) -> Iterator[list[Any]]:
    if type(value) in (list, tuple):
        yield from [value] * isinstance(value, list)
        for item in value:
            yield from lists_in(item)


class Updates(Statements):
    def assign(self, target: ast.expr, value: Any, span: Span) -> Any:
        if not isinstance(target, ast.Subscript | ast.Attribute):
            return super().assign(target, value, span)
        value, step = self.use(value), self._step(target)
        self.change(target.value, lambda old: self._with(old, target, step, value), span)
        return value

    def _run_augassign(self, node: ast.AugAssign) -> None:
        target, span = node.target, self.span(node)
        if isinstance(target, ast.Name):
            old, more = self.raw(target), self._value(node.value)
            is_list = self.is_list(old) or (isinstance(old, Node) and isinstance(more, list))
            if is_list and isinstance(node.op, ast.Add):
                self.change(
                    target, lambda old: self._plus(old, target.id, self.use(more), span), span
                )
            else:
                self.assign(
                    target, self.operate(node.op, [self.use(old), self.use(more)], span), span
                )
            return
        assert isinstance(target, ast.Subscript | ast.Attribute)
        step, more = self._step(target), self.read(node.value)

        def change(old: Any) -> Any:
            part = self._part(self.use(old), step, span)
            return self._with(old, target, step, self.operate(node.op, [part, more], span))

        self.change(target.value, change, span)

    def _run_expr(self, node: ast.Expr) -> None:
        span = self.span(node)
        match node.value:
            case ast.Call(ast.Attribute(place, "append" | "extend" as name), [argument], []):
                if self._is_variable(place):
                    more, label = self.read(argument), ast.unparse(place)
                    items = [more] if name == "append" else more
                    return self.change(
                        place, lambda old: self._extended(old, label, items, span), span
                    )
            case ast.Call(ast.Attribute(place, "update")) as call if self._is_variable(place):
                args, kwargs = self.arguments(call)
                merged = lambda old: self.emit(span, graph.prim, "merge", old, *args, kwargs)  # noqa: E731
                return self.change(place, merged, span)
            case ast.Call(ast.Attribute(place, "reverse"), [], []) if self._is_variable(place):
                back = slice(None, None, -1)
                return self.change(place, lambda old: self._part(self.use(old), back, span), span)
        return super()._run_expr(node)

    def _read_call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Attribute(place, "pop"), [], []) if self._is_variable(place):
                span, taken = self.span(node), []

                def change(old: Any) -> Any:
                    if isinstance(old, list) and old:
                        taken.append(old[-1])
                        return old[:-1]
                    item, rest = self.emit(span, self.growing(ast.unparse(place), old).popped)
                    taken.append(item)
                    return rest

                self.change(place, change, span)
                return taken[0]
        return super()._read_call(node)

    def _is_variable(self, place: ast.expr) -> bool:
        """Whether a method of this is one of a list's or a dict's, and not of some object."""
        root = scopes.root_of(place)
        value = root and self.raw(root)
        return isinstance(value, Node | Growing | list | tuple | dict)

    def _plus(self, old: Any, name: str, more: Any, span: Span) -> Any:
        if self.is_list(old):
            return self._extended(old, name, more, span)
        return self.operate(ast.Add(), [old, more], span)

    def _extended(self, old: Any, name: str, more: Any, span: Span) -> Any:
        items = self.items(more, span)
        if isinstance(old, list) and items is not None:
            return old + items
        return self.emit(span, self.growing(name, old).extended, more if items is None else items)

    def _step(self, node: ast.Subscript | ast.Attribute) -> Any:
        return node.attr if isinstance(node, ast.Attribute) else self.read(node.slice)

    def _part(self, whole: Any, step: Any, span: Span) -> Any:
        if isinstance(whole, list | tuple) and _is_constant(step):
            return self.item(whole, step, "this list", span)
        return self.emit(span, graph.index, whole, step)

    def _with(self, whole: Any, node: ast.expr, step: Any, value: Any) -> Any:
        whole, span = self.use(whole), self.span(node)
        if isinstance(whole, list | tuple) and isinstance(step, int):
            self._part(whole, step, span)
            items = list(whole)
            items[step] = value
            return type(whole)(items)

        def updated() -> Any:
            if isinstance(node, ast.Attribute):
                return graph.prim("replace", whole, {step: value})
            index, operands = graph.index_of(*texts(step) if isinstance(step, str) else [step])
            return graph.prim("update", whole, *texts(value), *operands, index=index, adds=False)

        return self.emit(span, updated)

    def change(self, place: ast.expr, change: Change, span: Span) -> None:
        """Give the variable at the root of `place` the value that has `change` of that part."""
        if (root := scopes.root_of(place)) is None:
            hint = "give it a name first"
            raise refusals.unsupported("changing a value that no variable holds", span, hint)
        path: list[Any] = []
        while place is not root:
            path.insert(0, place)
            place = place.value  # type: ignore[attr-defined]
        key, value = self.key(root.id), self.raw(root)
        if key[0] is None or key in self.captured:
            raise effects.shown_elsewhere(root.id, "outside this function", span)
        steps = [(node, self._step(node)) for node in path]
        self._first_new = len(self.lets)
        self.assign(root, self._changed(key, value, steps, change, span), span)

    def _changed(
        self, key: Key, whole: Any, steps: Sequence[Any], change: Change, span: Span
    ) -> Any:
        if isinstance(whole, list):
            whole = self.unshared(key, whole, span)
        if isinstance(whole, list | tuple) and (not steps or isinstance(steps[0][1], int)):
            if not steps:
                return change(whole)
            (node, step), *rest = steps
            part = self._changed(key, self._part(whole, step, span), rest, change, span)
            return self._with(whole, node, step, self.use(part))
        if not is_dynamic(whole) and not isinstance(whole, Held | list | tuple):
            raise effects.shown_elsewhere(key[1], "outside this function", span)
        if not isinstance(whole, Growing):
            whole = graph.wrap(self.operand(whole, span), span)

        def inside(value: Any, left: Sequence[Any]) -> Any:
            if not left:
                return change(value)
            (node, step), value = left[0], self.use(value)
            return self._with(
                value, node, step, self.use(inside(self._part(value, step, span), left[1:]))
            )

        made = inside(whole, steps)
        if key[1].startswith("<"):  # what a comprehension builds
            return made
        path = [step if isinstance(step, str | int) else None for _, step in steps]
        old = whole.cells if isinstance(whole, Growing) else whole
        new = made.cells if isinstance(made, Growing) else made
        marked = self.emit(span, graph.prim, "owned", new, old, path=path, name=key[1])
        return (
            Growing(made.name, [marked, *made.parts[1:]]) if isinstance(made, Growing) else marked
        )

    def unshared(self, key: Key, items: list[Any], span: Span) -> Any:
        """A list that the reader keeps is about to change. Other names for it become mistakes."""
        if self.linker.is_introduced(items) or any(holds(given, items) for given in self.given):
            raise effects.shown_elsewhere(key[1], "outside this function", span)
        if holds(self.env[key], items) > 1:
            raise effects.shown_elsewhere(key[1], f"through another item of `{key[1]}`", span)
        for other, value in self.env.items():
            if other != key and holds(value, items):
                failure: Error = effects.shown_elsewhere(key[1], f"through `{other[1]}`", span)
                self.env[other] = Unusable(failure)
        return graph.wrap(self.known[id(items)][1], span) if id(items) in self.known else items

    def before_branching(self, nodes: Sequence[ast.AST], span: Span) -> None:
        """Inside a branch or a loop, a list that changes is the model's and not the reader's."""
        if not self.updated:
            return
        for name, at in scopes.updates(nodes).items():
            if (key := self.key(name)) in self.env and key not in self.captured:
                for items in list(lists_in(self.env[key])):
                    made = self.unshared(key, items, self.span(at))
                    if items is self.env[key] and made is not items:
                        self.env[key] = made
                        self.lists.add(made.atom)
        for name in self.updated.keys() & scopes.handed_on(nodes) - scopes.updates(nodes).keys():
            if isinstance(value := self.env.get(self.key(name)), list):
                with contextlib.suppress(Error):
                    self.operand(value, span)


def _is_constant(step: Any) -> bool:
    parts = (step.start, step.stop, step.step) if isinstance(step, slice) else (step,)
    return all(part is None or isinstance(part, int) for part in parts)
