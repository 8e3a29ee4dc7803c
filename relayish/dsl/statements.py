"""Reads simple statements into blocks in single-assignment form.

After a mistake, what the statement assigns is poisoned and reading goes on.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from relayish.diagnostics import Error, Source, Span, error
from relayish.dsl import refusals, scopes
from relayish.dsl.calls import Calls
from relayish.dsl.expressions import POISON, Poisoned, is_dynamic
from relayish.dsl.scopes import Key
from relayish.dsl.source import header_span
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.graph import Node
from relayish.ir.linker import Linker

Ending = ir.Exit | None
"""How some statements end. None means that control falls through."""


class Statements(Calls):
    def __init__(self, linker: Linker, source: Source, names: Mapping[str, Any]) -> None:
        super().__init__(linker, source, names)
        self.declared: dict[Key, tuple[ty.Type, Span]] = {}
        self.absent: dict[ir.Atom, Error | None] = {}
        """Stand-ins for values that a branch lacks, with the error to give if one is ever read."""
        self.aliases: list[tuple[str, ir.Atom]] = []
        self.lost_return = False
        self._first_new = 0

    def store(self, value: Any) -> Any:
        """A value, as a variable keeps it."""
        return value

    def poison(self, span: Span) -> ir.Atom:
        return self.bind(ir.Prim((), "poison"), span)

    def statements(self, body: Sequence[ast.stmt]) -> Ending:
        pending = list(body)[::-1]
        while pending:
            node, count = pending.pop(), len(self.lets)
            aliases, self.aliases = self.aliases, []
            try:
                method = getattr(self, "_run_" + type(node).__name__.lower(), None)
                if method is None:
                    raise refusals.syntax(node, header_span(node, self.source))
                ending: Ending | list[ast.stmt] = method(node)
            except (Error, Poisoned) as failure:
                ending = self._recover(node, failure)
            if len(self.lets) > count and aliases:
                self.lets[count] = replace(self.lets[count], aliases=tuple(aliases))
            else:
                self.aliases[:0] = aliases[-50:]
            if isinstance(ending, list):
                pending += ending[::-1]
            elif ending is not None:
                self.aliases = []
                return ending
        self.aliases = []
        return None

    def _recover(self, node: ast.stmt, failure: Exception) -> Ending:
        if isinstance(failure, Error):
            self.linker.report(failure)
        for name in scopes.assigned([node]):
            self.env[self.key(name)] = POISON
        if isinstance(node, ast.Return):
            return ir.Exit(ir.Jump.RETURN, (self.poison(self.span(node)),), self.span(node))
        leaving = ast.Return | ast.Yield | ast.YieldFrom | ast.Raise
        self.lost_return |= any(isinstance(n, leaving) for n in scopes.own_nodes([node]))
        return None

    def checked(self, node: ast.expr) -> Any:
        """Read the head of a compound statement, so that a mistake in it spares the body."""
        try:
            return self.read(node)
        except (Error, Poisoned) as failure:
            if isinstance(failure, Error):
                self.linker.report(failure)
            return graph.wrap(self.poison(self.span(node)))

    def _run_pass(self, node: ast.Pass) -> None:
        return None

    def _run_expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant):
            self.read(node.value)
            hint = "assign it or return it: nothing in a model has a side effect"
            message = "this value is thrown away"
            raise error("unsupported-python", message, self.span(node), hint=hint)

    def _run_return(self, node: ast.Return) -> Ending:
        value = node.value and self.read(node.value)
        if value is None:
            raise error("missing-return", "a model's function must return a value", self.span(node))
        span = self.span(node.value or node)
        return ir.Exit(ir.Jump.RETURN, (self.operand(value, span),), span)

    def _message(self, node: ast.expr | None, default: str) -> str:
        if node is None:
            return default
        if isinstance(node, ast.Constant | ast.Name) and isinstance(text := self.read(node), str):
            return text
        # A model formats no text, so a computed message is given as it is written.
        return ast.unparse(node)

    def _run_raise(self, node: ast.Raise) -> Ending:
        given = node.exc.args[0] if isinstance(node.exc, ast.Call) and node.exc.args else None
        message = self._message(given, ast.unparse(node))
        return ir.Exit(ir.Jump.RAISE, (), self.span(node), message)

    def _run_assert(self, node: ast.Assert) -> Ending:
        test, span = self.read(node.test), self.span(node)
        message = self._message(node.msg, f"assertion failed: {ast.unparse(node.test)}")
        if not is_dynamic(test):
            return None if test else ir.Exit(ir.Jump.RAISE, (), span, message)
        self.require(test, message, span)
        return None

    def _run_functiondef(self, node: ast.FunctionDef) -> None:
        for decorator in node.decorator_list:
            if not hasattr(self.read(decorator), "reads_source"):
                hint = "leave it out: a nested `def` is already part of the model"
                raise refusals.unsupported("this decorator", self.span(decorator), hint)
        self.env[self.key(node.name)] = self.local_function(node)

    def _run_assign(self, node: ast.Assign) -> None:
        value = self._value(node.value)
        for target in node.targets:
            value = self.assign(target, value, self.span(node))

    def _run_augassign(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Name):
            raise refusals.syntax(node.target, self.span(node.target))
        operands = [self._read_name(node.target), self._value(node.value)]
        self.assign(node.target, self.operate(node.op, operands, self.span(node)), self.span(node))

    def _run_annassign(self, node: ast.AnnAssign) -> None:
        if not isinstance(node.target, ast.Name):
            raise refusals.syntax(node.target, self.span(node.target))
        declared = (self.annotation(node.annotation), self.span(node.annotation))
        self.declared[self.key(node.target.id)] = declared
        if node.value is not None:
            self.assign(node.target, self._value(node.value), self.span(node))

    def _value(self, node: ast.expr) -> Any:
        self._first_new = len(self.lets)
        return self.read(node)

    def variable(self, key: Key, span: Span) -> ir.Var:
        """A new binding of a name. It uses up the annotation that the name was last given."""
        type_, type_span = self.declared.pop(key, (None, None))
        return ir.Var(display_name(key[1]), type_, span, type_span)

    def assign(self, target: ast.expr, value: Any, span: Span) -> Any:
        if isinstance(target, ast.Name):
            key = self.key(target.id)
            if key in self.declared or (type(value) is tuple and graph.is_symbolic(value)):
                length = len(value) if isinstance(value, tuple) else None
                length = value.length if isinstance(value, Node) else length
                value = graph.wrap(self.operand(value, span))
                value.length = length
            if isinstance(value, Node):
                value = self._name(key, value, self.span(target), span)
            elif isinstance(value, bool | int | float):
                self.aliases.append((target.id, ir.Const(value)))
            self.env[key] = self.store(value)
            return value
        if not isinstance(target, ast.Tuple | ast.List):
            raise refusals.syntax(target, self.span(target))
        star = next((e for e in target.elts if isinstance(e, ast.Starred)), None)
        if isinstance(value, tuple | list) or star:
            if (items := self.items(value, span)) is None:
                raise refusals.syntax(star or target, self.span(star or target))
            count, targets = len(items), list(target.elts)
            if star and count >= len(targets) - 1:
                rest = slice(start := targets.index(star), start + count - len(targets) + 1)
                items[rest], targets[start] = [items[rest]], star.value
            if len(items) != len(targets):
                raise error(
                    "arity", f"{count} values do not unpack into {len(targets)} names", span
                )
            for inner, item in zip(targets, items, strict=True):
                self.assign_existing(inner, item, span)
            return value
        variables = [
            self.variable(self.key(e.id) if isinstance(e, ast.Name) else (None, ""), self.span(e))
            for e in target.elts
        ]
        self.lets.append(ir.Let(tuple(variables), ir.Unpack((self.operand(value, span),)), span))
        for inner, var in zip(target.elts, variables, strict=True):
            if isinstance(inner, ast.Name):
                self.env[self.key(inner.id)] = graph.wrap(var)
            else:
                self.assign_existing(inner, graph.wrap(var), span)
        return value

    def assign_existing(self, target: ast.expr, value: Any, span: Span) -> None:
        """Other names may hold this value too, so the target does not take over its binding."""
        self._first_new = len(self.lets)
        self.assign(target, value, span)

    def _name(self, key: Key, value: Node, at: Span, span: Span) -> Node:
        atom = self.operand(value, span)
        fresh = len(self.lets) > self._first_new and self.lets[-1].targets == (atom,)
        self._first_new = len(self.lets)
        if fresh:
            self.lets[-1] = replace(self.lets[-1], targets=(self.variable(key, at),))
        elif key in self.declared:
            self.lets.append(ir.Let((self.variable(key, at),), ir.Copy((atom,)), span))
        else:
            self.aliases.append((key[1], atom))
            return value
        self._first_new = len(self.lets)
        named = graph.wrap(self.lets[-1].targets[0])
        named.length = value.length
        return named


def display_name(name: str) -> str:
    """Printed IR calls its temporaries `_1`, `_2`...; they read back as temporaries."""
    return "" if name[:1] == "_" and name[1:].isdigit() else name
