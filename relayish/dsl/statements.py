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
from relayish.dsl.expressions import POISON, Poisoned, is_dynamic
from relayish.dsl.held import Growing, Held, Maybe
from relayish.dsl.messages import Message
from relayish.dsl.methods import Methods
from relayish.dsl.scopes import Key
from relayish.dsl.source import header_span
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.graph import Node
from relayish.ir.linker import Linker

Ending = ir.Exit | None
"""How some statements end. None means that control falls through."""


class Statements(Methods):
    def __init__(self, linker: Linker, source: Source, names: Mapping[str, Any]) -> None:
        super().__init__(linker, source, names)
        self.declared: dict[Key, tuple[ty.Type, Span]] = {}
        self.absent: dict[ir.Atom, Error | None] = {}
        """Stand-ins for values that a branch lacks, with the error to give if one is ever read."""
        self.aliases: list[tuple[str, ir.Atom]] = []
        self.captured: set[Key] = set()
        self.given: list[Any] = []
        """The options, and what is captured: values that others hold too."""
        self.updated: dict[str, ast.AST] = {}
        self.measured: set[str] = set()
        self.scaffolding: set[ir.Var] = set()
        """Made only to pass a variable on, which nothing may read."""
        self.lost_return = False
        self._first_new = 0

    def store(self, value: Any) -> Any:
        """A value, as a variable keeps it."""
        return value

    def growing(self, name: str, value: Any) -> Growing:
        value = value if isinstance(value, Growing) else self.use(value)
        made: Growing = self.emit(self.place, Growing.of, name, value, name in self.measured)
        return made

    def poison(self, span: Span) -> ir.Atom:
        return self.bind(ir.Prim((), "poison"), span)

    def statements(self, body: Sequence[ast.stmt]) -> Ending:
        pending = list(body)[::-1]
        while pending:
            node, count = pending.pop(), len(self.lets)
            aliases, self.aliases, self.place = self.aliases, [], self.span(node)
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
        self.env.update(dict.fromkeys(self.keys([node]), POISON))
        if isinstance(node, ast.Return):
            return ir.Exit(ir.Jump.RETURN, (self.poison(self.span(node)),), self.span(node))
        leaving = ast.Return | ast.Yield | ast.YieldFrom | ast.Raise
        self.lost_return |= any(isinstance(n, leaving) for n in scopes.own_nodes([node]))
        return None

    def keys(self, nodes: Sequence[ast.AST]) -> list[Key]:
        """The variables that these give new values."""
        updated = map(self.key, scopes.updates(nodes) if self.updated else ())
        own = (key for key in updated if key[0] is not None and key not in self.captured)
        return list(dict.fromkeys([*map(self.key, scopes.assigned(nodes)), *own]))

    def checked(self, node: ast.expr, is_test: bool = True) -> Any:
        """Read the head of a compound statement, so that a mistake in it spares the body."""
        try:
            return self.tested(node) if is_test else self.read(node)
        except (Error, Poisoned) as failure:
            if isinstance(failure, Error):
                self.linker.report(failure)
            return graph.wrap(self.poison(self.span(node)))

    def _run_pass(self, node: ast.Pass) -> None:
        return None

    def _run_expr(self, node: ast.Expr) -> None:
        value = node.value
        if isinstance(value, ast.Call) and isinstance(value.func, ast.Name):
            if (callee := self.read(value.func)) is print:
                return self._print(value)
            if getattr(callee, "gives_nothing", False) is True:
                self.read(value)
                return None
        if isinstance(value, ast.Constant):
            return None
        self.read(value)
        if isinstance(value, ast.Call) and getattr(value.func, "attr", "") == "pop":
            return None
        hint = "assign it or return it: an operator gives a new value, and changes none"
        raise error("unsupported-python", "this value is thrown away", self.span(node), hint=hint)

    def _print(self, node: ast.Call) -> None:
        span = self.span(node)
        options = {keyword.arg: self.read(keyword.value) for keyword in node.keywords}
        between, end = options.pop("sep", " "), options.pop("end", "\n")
        if options.keys() - {"flush"} or not isinstance(between, str) or not isinstance(end, str):
            raise refusals.unsupported("this `print`", span, "it takes constant `sep` and `end`")
        message = Message(self.read, span)
        for position, argument in enumerate(node.args):
            message.write(between * bool(position))
            message.add(argument)
        message.write(end)
        self._show(message, raises=False)

    def _show(self, message: Message, raises: bool) -> None:
        attrs = {"template": message.template, "raises": raises}
        self.emit(message.span, graph.prim, "show", tuple(message.values), **attrs)

    def _run_return(self, node: ast.Return) -> Ending:
        value = node.value and self.read(node.value)
        if value is None:
            raise error("missing-return", "a model's function must return a value", self.span(node))
        span = self.span(node.value or node)
        return ir.Exit(ir.Jump.RETURN, (self.operand(value, span),), span)

    def _failure(self, node: ast.expr | None, default: str, span: Span) -> ir.Exit:
        """A file or a built model formats no text, so there the message is as it is written."""
        text = default if node is None else ast.unparse(node)
        if isinstance(node, ast.Constant | ast.Name) and isinstance(given := self.read(node), str):
            text = given
        elif isinstance(node, ast.JoinedStr):
            count = len(self.lets)
            try:
                if (message := Message(self.read, span).add(node)).values:
                    self._show(message, raises=True)
                else:
                    text = message.text
            except Error:  # What only the message uses need not be in the subset.
                del self.lets[count:]
        return ir.Exit(ir.Jump.RAISE, (), span, text)

    def _run_raise(self, node: ast.Raise) -> Ending:
        given = node.exc.args[0] if isinstance(node.exc, ast.Call) and node.exc.args else None
        return self._failure(given, ast.unparse(node), self.span(node))

    def _run_assert(self, node: ast.Assert) -> Ending:
        test, span = self.tested(node.test), self.span(node)
        default = f"assertion failed: {ast.unparse(node.test)}"
        if not is_dynamic(test):
            return None if test else self._failure(node.msg, default, span)
        condition, onward = self.operand(test, span), ir.Block((), ir.Exit(ir.Jump.YIELD, (), span))
        with self.nested(span) as lets:
            failure = self._failure(node.msg, default, span)
        choice = ir.If((condition,), onward, ir.Block(tuple(lets), failure))
        self.lets.append(ir.Let((), choice, span))
        return None

    def _run_functiondef(self, node: ast.FunctionDef) -> None:
        made = self.local_function(node)
        for written in reversed(node.decorator_list):
            decorator, span = self.read(written), self.span(written)
            if not is_dynamic(decorator) and hasattr(decorator, "at_read_time"):
                made = self._call(decorator, [self.use(made)], {}, span)
            elif not hasattr(decorator, "reads_source"):
                hint = "leave it out: a nested `def` is already part of the model"
                raise refusals.unsupported("this decorator", span, hint)
        self.env[self.key(node.name)] = made

    def _run_assign(self, node: ast.Assign) -> None:
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(parts)) if len(names) == len(parts):
                if not any(isinstance(one, ast.Starred) for one in (*names, *parts)):
                    for name, value in zip(names, list(map(self._kept, parts)), strict=True):
                        self.assign_existing(name, value, self.span(node))
                    return
        value = self._value(node.value)
        for target in node.targets:
            value = self.assign(target, value, self.span(node))

    def _read_namedexpr(self, node: ast.NamedExpr) -> Any:
        return self.use(self.assign(node.target, self._value(node.value), self.span(node)))

    def _run_annassign(self, node: ast.AnnAssign) -> None:
        if not isinstance(node.target, ast.Name):
            raise refusals.syntax(node.target, self.span(node.target))
        declared = (self.annotation(node.annotation), self.span(node.annotation))
        self.declared[self.key(node.target.id)] = declared
        if node.value is not None:
            self.assign(node.target, self._value(node.value), self.span(node))

    def _value(self, node: ast.expr) -> Any:
        self._first_new = len(self.lets)
        return self._kept(node)

    def _kept(self, node: ast.expr) -> Any:
        """A value for a variable, which can keep it in a form that an expression cannot."""
        match node:
            case ast.IfExp():
                return self.chosen(node, self._kept)
            case ast.BinOp(ast.Name(name) as left, ast.Add(), right):
                if isinstance(held := self.env.get(self.key(name)), Growing):
                    more, span = self.read(right), self.span(node)
                    if self.is_list(more):
                        return self.emit(span, held.extended, more)
                    return self.operate(node.op, [self.read(left), more], span)
        value = self.raw(node)
        return value if isinstance(value, Maybe) else self.use(value)

    def variable(self, key: Key, span: Span) -> ir.Var:
        """A new binding of a name. It uses up the annotation that the name was last given."""
        type_, type_span = self.declared.pop(key, (None, None))
        return ir.Var(display_name(key[1]), type_, span, type_span)

    def assign(self, target: ast.expr, value: Any, span: Span) -> Any:
        if isinstance(target, ast.Name):
            key = self.key(target.id)
            if value is None or isinstance(value, Held):
                self.declared.pop(key, None)
                self.env[key] = value and type(value)(target.id, value.parts)
                return self.env[key]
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
        value = self.use(value)
        items = self.items(value, span) if star else None
        if star and items is None:
            before, names = (
                target.elts.index(star),
                [star.value if e is star else e for e in target.elts],
            )
            parts = self.emit(
                span, graph.prim, "spread", value, before=before, after=len(names) - before - 1
            )
            self.assign(ast.copy_location(ast.Tuple(names, ast.Store()), target), parts, span)
            return value
        if isinstance(value, tuple | list) or items is not None:
            items = list(value) if items is None else items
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
        self.lists.update([named.atom] * (atom in self.lists))
        return named


def display_name(name: str) -> str:
    """Printed IR calls its temporaries `_1`, `_2`...; they read back as temporaries."""
    return "" if name[:1] == "_" and name[1:].isdigit() else name
