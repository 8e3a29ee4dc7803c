"""Reads comprehensions, and the builtins that run over a sequence, as the loops that they are."""

from __future__ import annotations

import ast
import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from relayish.dsl import refusals, scopes
from relayish.dsl.expressions import Given
from relayish.dsl.iteration import Plan, WrittenOut, iteration
from relayish.dsl.loops import Loops
from relayish.dsl.scopes import Scope
from relayish.ir import graph

Step = Callable[[ast.Name, ast.expr], ast.expr]
"""The next value of what is being built, from the one so far and an item."""
_MOST_WRITTEN_OUT = 8
_LAZY = (range, zip, enumerate, reversed)


def _name(name: str, stored: bool = False) -> ast.Name:
    return ast.Name(name, ast.Store() if stored else ast.Load())


def _call(function: Any, *args: ast.expr) -> ast.expr:
    return ast.Call(Given(function), list(args), [])


def _extreme(function: Any) -> Step:
    def step(best: ast.Name, item: ast.expr) -> ast.expr:
        is_first = ast.Compare(best, [ast.Is()], [ast.Constant(None)])
        return ast.IfExp(is_first, item, _call(function, best, item))

    return step


_FOLDS: list[tuple[Any, Any, Step]] = [
    (sum, 0, lambda total, item: ast.BinOp(total, ast.Add(), item)),
    (math.prod, 1, lambda total, item: ast.BinOp(total, ast.Mult(), item)),
    (any, False, lambda found, item: ast.BoolOp(ast.Or(), [found, _call(bool, item)])),
    (all, True, lambda holds, item: ast.BoolOp(ast.And(), [holds, _call(bool, item)])),
    (max, None, _extreme(max)),
    (min, None, _extreme(min)),
]


def _appended(items: ast.Name, item: ast.expr) -> ast.expr:
    return ast.BinOp(items, ast.Add(), ast.List([item], ast.Load()))


class Comprehensions(Loops):
    def _read_listcomp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return self._fold(node, node.generators, node.elt, "list", lambda plan: [], _appended)

    _read_generatorexp = _read_listcomp

    def _read_dictcomp(self, node: ast.DictComp) -> Any:
        def step(made: ast.Name, key: ast.expr) -> ast.expr:
            return ast.Dict([None, key], [made, node.value])

        return self._fold(node, node.generators, node.key, "dict", lambda plan: {}, step)

    def called(self, callee: Any, node: ast.Call) -> Any:
        if any(callee is lazy for lazy in _LAZY):
            return self._read_listcomp(self._over(node))
        if (callee is builtins.map or callee is builtins.filter) and len(node.args) > 1:
            return self._read_listcomp(self._mapped(callee, node))
        first = node.args[0] if node.args and not isinstance(node.args[0], ast.Starred) else None
        if first is None or not any(
            callee is f for f in (list, tuple, dict, *(f for f, *_ in _FOLDS))
        ):
            return super().called(callee, node)
        others = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
        if others and (len(others) > 1 or callee is not sum):
            return super().called(callee, node)
        if not self._is_lazy(first):
            first = ast.copy_location(Given(value := self.read(first)), first)
            is_known = self.items(value, self.span(node)) is not None
            if callee is dict or (callee in (tuple, list, max, min) and is_known):
                return super().called(
                    callee, ast.copy_location(ast.Call(node.func, [first], []), node)
                )
            if callee in (list, tuple) and isinstance(value, graph.Node):
                return self.emit(self.span(node), graph.prim, "as_list", value)
        return self._consumed(callee, node, self._over(first), others)

    def _consumed(
        self, callee: Any, node: ast.Call, over: ast.GeneratorExp, start: Sequence[ast.expr]
    ) -> Any:
        span, parts = self.span(node), (node, over.generators, over.elt, callee.__name__)
        if callee is list:
            return self._fold(*parts, lambda plan: [], _appended)
        if callee is tuple or callee is dict:

            def nothing(plan: Plan | list[Any]) -> Any:
                if isinstance(plan, list):
                    return ()
                walked = [step.first for step in plan.steps if step.more is None]
                return self.emit(span, graph.prim, "no_items", tuple(walked))

            def longer(items: ast.Name, item: ast.expr) -> ast.expr:
                return ast.Tuple([ast.Starred(items, ast.Load()), item], ast.Load())

            made = self._fold(*parts, nothing, longer)
            return made if callee is tuple else self._builtin(dict, [made], span)
        _, first, step = next(fold for fold in _FOLDS if fold[0] is callee)
        first = self.read(start[0]) if start else first
        return self._fold(*parts, lambda plan: first, step)

    def _is_lazy(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            callee = self.read(node.func)
            return any(callee is lazy for lazy in (*_LAZY, builtins.map, builtins.filter))
        return isinstance(node, ast.GeneratorExp)

    def _over(self, node: ast.expr) -> ast.GeneratorExp:
        """Any sequence, as a generator expression."""
        if isinstance(node, ast.GeneratorExp):
            return node
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and len(node.args) > 1:
            if (callee := self.read(node.func)) is builtins.map or callee is builtins.filter:
                return self._mapped(callee, node)
        loop = ast.comprehension(_name("<item>", True), node, [], 0)
        return ast.copy_location(ast.GeneratorExp(_name("<item>"), [loop]), node)

    def _mapped(self, callee: Any, node: ast.Call) -> ast.GeneratorExp:
        function, *sequences = node.args
        names = [f"<item {i}>" for i in range(len(sequences))]
        applied = ast.Call(function, [_name(name) for name in names], [])
        target = ast.Tuple([_name(name, True) for name in names], ast.Store())
        zipped = ast.copy_location(ast.Call(Given(zip), sequences, node.keywords), node)
        is_map = callee is builtins.map
        loop = ast.comprehension(target, zipped, [] if is_map else [applied], 0)
        made = ast.GeneratorExp(applied if is_map else _name(names[0]), [loop])
        return ast.copy_location(made, node)

    def _fold(
        self,
        node: ast.expr,
        generators: Sequence[ast.comprehension],
        item: ast.expr,
        title: str,
        first: Callable[[Plan | list[Any]], Any],
        step: Step,
    ) -> Any:
        """The loops run in a scope of their own, which only the first sequence is outside of."""
        span, name = self.span(node), f"<{title}>"
        body: list[Any] = [ast.Assign([_name(name, True)], step(_name(name), item))]
        for generator in reversed(generators):
            if generator.is_async:
                raise refusals.unsupported("`async for`", span, "use a plain `for`")
            for test in reversed(generator.ifs):
                body = [ast.If(test, body, [])]
            body = [ast.For(generator.target, generator.iter, body, [])]
        plan = iteration(self, body[0].iter, False, body[0], _MOST_WRITTEN_OUT)
        body[0].iter = Given(WrittenOut(plan) if isinstance(plan, list) else plan)
        owner: Any = ast.FunctionDef(name, ast.arguments([], [], None, [], [], None, []), body, [])
        ast.fix_missing_locations(ast.copy_location(owner, node))
        for inner in scopes.own_nodes(body) if self.assigns_in_expressions else ():
            if isinstance(inner, ast.NamedExpr) and self.key(inner.target.id)[0] is not None:
                what = "`:=` in a comprehension, to a variable outside it,"
                raise refusals.unsupported(what, self.span(inner), "write a `for` loop")
        outer, aliases, self.scope = self.scope, self.aliases, Scope(owner, self.scope)
        try:
            self.env[owner, name] = first(plan)
            ending = self.statements(body)
            assert ending is None
            return self.read(ast.copy_location(_name(name), node))
        finally:
            self.scope, self.aliases, self._first_new = outer, aliases, len(self.lets)
