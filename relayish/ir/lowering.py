"""Flattens expression graphs and Python values into the bindings of a block."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relayish import limits
from relayish.diagnostics import Span, error
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir.arrays import is_array
from relayish.ir.data import Data, fields_of, record_items
from relayish.ir.linker import Definition, Linker, Parameters
from relayish.ir.lists import CONS, NIL, List

Finish = Callable[[list[ir.Atom]], ir.Atom]
_LEAVES = ir.Atom | int | float
_READY = _LEAVES | graph.Known


class Lowering:
    """Emits into `lets`. A shared node is emitted once in each block that cannot already see it."""

    def __init__(self, linker: Linker) -> None:
        self.linker = linker
        self.lets: list[ir.Let] = []
        self.known: dict[int, tuple[Any, ir.Atom]] = {}
        self.depth = 0
        self.shared: type | types.UnionType = graph.Node | Data
        """The classes whose values are emitted once."""

    def bind(self, expr: ir.Expr, span: Span) -> ir.Atom:
        var = ir.Var("", None, span)
        self.lets.append(ir.Let((var,), expr, span))
        return var

    @contextlib.contextmanager
    def nested(self, span: Span) -> Iterator[list[ir.Let]]:
        if self.depth >= (deepest := limits.NESTING.value):
            message = f"branches and loops are nested more than {deepest} deep"
            hint = f"move the inner part into a function. {limits.NESTING.advice}"
            raise error("limit", message, span, hint=hint)
        outer, count = self.lets, len(self.known)
        self.lets = []
        self.depth += 1
        try:
            yield self.lets
        finally:
            self.lets = outer
            self.depth -= 1
            while len(self.known) > count:
                self.known.popitem()

    def require(self, test: ir.Atom, message: str, span: Span) -> None:
        """The running model fails here unless `test` holds."""
        onward = ir.Block((), ir.Exit(ir.Jump.YIELD, (), span))
        failure = ir.Block((), ir.Exit(ir.Jump.RAISE, (), span, message))
        self.lets.append(ir.Let((), ir.If((test,), onward, failure), span))

    def remember(self, value: Any, atom: ir.Atom) -> None:
        self.known[id(value)] = (value, atom)

    def atom(self, value: Any, span: Span, name: str = "constant") -> ir.Atom:
        """Emit whatever `value` needs, on an explicit stack, and give its atom."""
        if isinstance(value, graph.Known):
            return value.atom
        if isinstance(value, _LEAVES):
            return self.leaf(value, span, name)
        if isinstance(value, graph.Node):
            if id(value) not in self.known and all(isinstance(o, _READY) for o in value.operands):
                self.remember(value, value.make(self, value))
            if id(value) in self.known:
                return self.known[id(value)][1]
        results: list[ir.Atom] = []
        entered: set[int] = set()
        stack: list[tuple[Any, str, Finish | None, int]] = [(value, name, None, 0)]
        while stack:
            item, path, finish, start = stack.pop()
            if finish is not None:
                results[start:] = [finish(results[start:])]
                entered.discard(id(item))
                if isinstance(item, self.shared):
                    self.remember(item, results[-1])
            elif id(item) in self.known:
                results.append(self.known[id(item)][1])
            elif id(item) in entered:
                raise error("bad-argument", "this value contains itself", span)
            else:
                inner, finish = self._parts(item, span, path)
                entered.add(id(item))
                stack.append((item, path, finish, len(results)))
                stack.extend(
                    (none(span) if part is None else part, label, None, 0)
                    for label, part in reversed(inner)
                )
        return results[0]

    def _parts(self, value: Any, span: Span, name: str) -> tuple[list[tuple[str, Any]], Finish]:
        """What to emit before `value`, and how to make it from those."""
        if isinstance(value, graph.Node):
            inner = graph.nodes_in(value.operands)
            first = [n for n in inner if isinstance(n, graph.Node) and not isinstance(n, _READY)]
            return [(name, node) for node in first], lambda _: value.make(self, value)
        if isinstance(value, list | List):
            items = [(f"{name[:60]}.{i}", item) for i, item in enumerate(value)]
            return items, lambda atoms: self._list(atoms, span)
        if isinstance(value, Data):
            constructor = value._constructor
            assert constructor is not None
            named = zip(constructor.field_names, fields_of(value), strict=True)
            fields = [(f"{name[:60]}.{key}", item) for key, item in named]
            return fields, lambda atoms: self.bind(ir.Construct(tuple(atoms), constructor), span)
        record = record_items(value)
        if record is not None or isinstance(value, tuple):
            keys = tuple(record) if record else None
            pairs = record.items() if record is not None else enumerate(value)
            fields = [(f"{name[:60]}.{key}", item) for key, item in pairs]
            return fields, lambda atoms: self.bind(ir.Pack(tuple(atoms), keys), span)
        return [], lambda _: self.leaf(value, span, name)

    def _list(self, items: list[ir.Atom], span: Span) -> ir.Atom:
        cell = self.bind(ir.Construct((), NIL), span)
        for item in reversed(items):
            cell = self.bind(ir.Construct((item, cell), CONS), span)
        return cell

    def leaf(self, value: Any, span: Span, name: str) -> ir.Atom:
        if isinstance(value, ir.Atom):
            return value
        if isinstance(value, int | float):
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise error("dtype-mismatch", "this integer does not fit in int64", span)
            plain = float if isinstance(value, float) else bool if isinstance(value, bool) else int
            return ir.Const(plain(value), span)
        if type(value) is complex:
            parts = ir.Const(value.real, span), ir.Const(value.imag, span)
            return self.bind(ir.Prim(parts, "complex"), span)
        if isinstance(value, np.generic) or is_array(value):
            atom = self.linker.weight(value, name, span)
            if atom.type and atom.type.element.kind == "complex":
                return self.bind(ir.Prim((self.linker.pairs_of(atom),), "of_pairs"), span)
            return ir.Const(atom.value, span) if isinstance(atom, ir.Const) else atom
        if isinstance(value, functools.partial) and (inner := as_definition(value.func)):
            return self.call(inner, value.args, value.keywords, span, partial=True)
        if (definition := as_definition(value)) is not None:
            return self.call(definition, (), {}, span, partial=True)
        raise error(
            "unsupported-python",
            f"a model cannot hold {_describe(value)}",
            span,
            hint="decorate it with @ry.function"
            if callable(value)
            else "use Nothing() and Some(x) for a value that may be absent"
            if value is None
            else "values are numbers, arrays, tuples, records, lists, ry.Data and functions",
        )

    def call(
        self,
        definition: Definition,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        span: Span,
        partial: bool = False,
    ) -> ir.Atom:
        """Call `definition`, or with `partial` make it a value, its leading arguments given."""
        parameters = definition.parameters
        given = parameters.bind(args, kwargs, span, partial)
        options = {k: v for k, v in parameters.defaults.items() if k not in given}
        options |= {k: v for k, v in given.items() if parameters.bakes(k, v)}
        passed = [name for name in parameters.names if name not in options]
        captured = [self.atom(value, span) for value in definition.captures()]
        atoms = (*captured, *(self.atom(given[n], span, n) for n in passed if n in given))
        function = definition.link(self.linker, options)
        given_first = sorted(passed, key=lambda name: name not in given)
        if given_first != passed:
            function = self._reordered(function, len(captured), passed, given_first, span)
        return self.bind((ir.Closure if partial else ir.Call)(atoms, function), span)

    def _reordered(
        self, function: str, captures: int, names: list[str], order: list[str], span: Span
    ) -> str:
        """`function`, taking its parameters in another order: a closure gives the leading ones."""
        leading = [ir.Var("", None, span) for _ in range(captures)]
        params, result = {name: ir.Var(name, None, span) for name in order}, ir.Var("", None, span)
        call = ir.Call((*leading, *(params[name] for name in names)), function)
        body = ir.Block((ir.Let((result,), call, span),), ir.Exit(ir.Jump.RETURN, (result,), span))
        return self.linker.function(
            (function, tuple(order), span),
            f"partial_{function}",
            lambda name: ir.Function(name, (*leading, *params.values()), body, span=span),
        )


def none(span: Span) -> graph.Node:
    """None as a value of the model, which is how a field or an item holds it."""
    return graph.Node(lambda lowering, node: lowering.bind(ir.Pack((), ()), span), (), span)


def _describe(value: Any) -> str:
    if value is None:
        return "None"
    if callable(value) and hasattr(value, "__name__"):
        return f"the Python function `{value.__name__}`"
    return f"a Python {type(value).__name__}"


class Macro(Definition):
    """An operator or a constructor, where it is passed as a function."""

    def __init__(self, body: Callable[..., Any], name: str, params: Sequence[str]) -> None:
        self.body, self.name, self.params, self.span = body, name, tuple(params), graph.here()

    @property
    def parameters(self) -> Parameters:
        return Parameters(self.name, self.params, self.span)

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        span = graph.here()

        def build(name: str) -> ir.Function:
            params = tuple(ir.Var(param, None, span) for param in self.params)
            lowering = Lowering(linker)
            with graph.staging(span):
                result = lowering.atom(self.body(*map(graph.wrap, params)), span)
            body = ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), span))
            return ir.Function(name, params, body, span=span, title=self.name)

        return linker.function((self.body, span), self.name.lower(), build)


def as_definition(value: Any) -> Definition | None:
    if isinstance(value, Definition):
        return value
    if isinstance(vars(type(value)).get("__call__"), Definition):
        return as_definition(value.__call__)
    if isinstance(value, type) and issubclass(value, Data) and value._constructor is not None:
        return Macro(value, value.__name__, value._constructor.field_names)
    if hasattr(value, "__code__") and hasattr(value, "operands"):
        return Macro(value, value.__name__, value.operands)
    return None
