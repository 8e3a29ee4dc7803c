"""Builds IR by calls, for generated models and where there is no source."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relayish.diagnostics import Span, error
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Data, as_type
from relayish.ir.graph import Node
from relayish.ir.linker import Definition, Linker, Parameters
from relayish.ir.lowering import Lowering
from relayish.ir.prune import prune


class Variable(Node):
    """A parameter, or a field that a `case` binds."""

    __slots__ = ("type",)

    def __init__(self, name: str, type_: ty.Type | None) -> None:
        super().__init__(Variable._unbound, name=name)
        self.type = type_

    @staticmethod
    def _unbound(lowering: Lowering, node: Node) -> ir.Atom:
        raise error("unknown-name", f"`{node.name}` is used outside its scope", node.span)

    def declare(self, lowering: Lowering) -> ir.Var:
        bound = ir.Var(self.name, self.type, self.span)
        lowering.remember(self, bound)
        return bound


def var(name: str, type: Any = None, *, shape: Any = None, dtype: Any = None) -> Variable:
    """A variable, with an optional annotation: `var("x", Tensor[3])` or `var("x", shape=(3,))`."""
    if not isinstance(name, str) or not name:
        raise error("bad-argument", f"a variable's name is a non-empty string, not {name!r}")
    if shape is not None or dtype is not None:
        sizes = (...,) if shape is None else shape if isinstance(shape, tuple | list) else (shape,)
        if type is not None or (dtype is not None and ty.as_dtype(dtype) is None):
            raise error("bad-annotation", "give a type, or else a shape and a dtype")
        type = ty.Tensor[(*sizes, dtype or ty.float32)]
    return Variable(name, None if type is None else as_type(type))


@dataclass
class _Scope:
    span: Span
    steps: list[Any] = field(default_factory=list)
    result: Any = None
    ended: bool = False
    choice: _Choice | None = None


@dataclass
class _Choice:
    """The branches on one condition, or the cases on one subject."""

    subject: Any
    span: Span
    is_match: bool
    branches: list[tuple[ty.Constructor | None, tuple[Variable, ...], _Scope]]


class _Body(Node):
    """A finished scope. Its operands are emitted as it is walked, not ahead of it."""

    __slots__ = ("scope",)

    def __init__(self, scope: _Scope) -> None:
        super().__init__(lambda lowering, _: _lower_scope(lowering, scope), (), scope.span)
        self.scope = scope


class ScopeBuilder:
    """Builds a body: `let` names values, `if_scope` and `case` branch, and `ret` ends a scope.

    What follows a branch with no `else_scope` is its other side.
    """

    def __init__(self) -> None:
        self._root = _Scope(graph.here())
        self._scopes = [self._root]

    def let(self, name: str | Variable, value: Any) -> Node:
        """Compute `value` here, under a name. With a `var`, bind that variable to it."""
        if not isinstance(name, str | Variable):
            raise error("bad-argument", "`let` takes a name or a ry.var, then a value")
        variable = name if isinstance(name, Variable) else Variable(name, None)
        self._open().steps.append((variable, value, graph.here()))
        return variable

    def ret(self, value: Any) -> None:
        scope = self._open()
        scope.result, scope.ended, scope.span = value, True, graph.here()

    def if_scope(self, condition: Any) -> contextlib.AbstractContextManager[Any]:
        scope = self._open()
        scope.choice = _Choice(condition, graph.here(), False, [])
        return self._branch(scope.choice, None, ())

    def else_scope(self) -> contextlib.AbstractContextManager[Any]:
        """The other side of an `if_scope`, or the default after some `case`s."""
        choice = self._scopes[-1].choice
        if choice is None or _closed(choice):
            raise error("bad-argument", "`else_scope` must follow an `if_scope` or a `case`")
        return self._branch(choice, None, ())

    def case(self, subject: Any, constructor: type[Data]) -> contextlib.AbstractContextManager[Any]:
        """`with sb.case(xs, Cons) as (x, rest):`. Cases in a row on one subject are one match."""
        known = getattr(constructor, "_constructor", None)
        if not isinstance(known, ty.Constructor):
            raise error("bad-argument", f"{constructor!r} is not a constructor of a data type")
        choice = self._scopes[-1].choice
        if choice is None or not choice.is_match or choice.subject is not subject:
            scope = self._open()
            choice = scope.choice = _Choice(subject, graph.here(), True, [])
        return self._branch(choice, known, tuple(Variable(n, None) for n in known.field_names))

    def get(self) -> Node:
        if len(self._scopes) > 1:
            raise error("bad-argument", "`get` is called inside a branch that is still open")
        return _Body(_check_ended(self._root))

    @contextlib.contextmanager
    def _branch(
        self, choice: _Choice, constructor: ty.Constructor | None, fields: tuple[Variable, ...]
    ) -> Iterator[tuple[Variable, ...]]:
        scope, height = _Scope(graph.here()), len(self._scopes)
        choice.branches.append((constructor, fields, scope))
        self._scopes.append(scope)
        try:
            yield fields
        finally:
            del self._scopes[height:]
        _check_ended(scope)

    def _open(self) -> _Scope:
        """The scope to add to: after an open-ended branch, its other side."""
        scope = self._scopes[-1]
        if scope.ended or (scope.choice is not None and _closed(scope.choice)):
            raise error("bad-argument", "this scope already has its result")
        if scope.choice is not None:
            self._scopes[-1] = _Scope(graph.here())
            scope.choice.branches.append((None, (), self._scopes[-1]))
        return self._scopes[-1]


def _closed(choice: _Choice) -> bool:
    if choice.is_match:
        return choice.branches[-1][0] is None
    return len(choice.branches) == 2


def _check_ended(root: _Scope) -> _Scope:
    scope = root
    while scope.choice is not None and _closed(scope.choice):
        scope = scope.choice.branches[-1][2]
    if not scope.ended and not (scope.choice and scope.choice.is_match):
        span = scope.choice.span if scope.choice else scope.span
        message = "this branch has no other side" if scope.choice else "this scope has no result"
        raise error("missing-return", message, span, hint="end every scope with `ret`")
    return root


def _lower_scope(lowering: Lowering, scope: _Scope) -> ir.Atom:
    for variable, value, span in scope.steps:
        count = len(lowering.lets)
        atom = lowering.atom(value, span, variable.name)
        fresh = len(lowering.lets) > count and lowering.lets[-1].targets == (atom,)
        if fresh and isinstance(value, Node) and not isinstance(value, _Body):
            named = variable.declare(lowering)
            lowering.lets[-1] = replace(lowering.lets[-1], targets=(named,))
            lowering.remember(value, named)
        elif variable.type is not None:
            lowering.lets.append(ir.Let((variable.declare(lowering),), ir.Copy((atom,)), span))
        else:
            lowering.remember(variable, atom)
    choice = scope.choice
    if choice is None:
        return lowering.atom(scope.result, scope.span)
    subject = lowering.atom(choice.subject, choice.span)
    if isinstance(subject, ir.Const) and isinstance(subject.value, bool):
        subject = ir.Const(np.bool_(subject.value), subject.span)
    arms = []
    for constructor, fields, inner in choice.branches:
        with lowering.nested(inner.span) as lets:
            bound = tuple(f.declare(lowering) for f in fields)
            result = _lower_scope(lowering, inner)
        pattern = ir.Destructure(constructor, bound, inner.span) if constructor else None
        block = ir.Block(tuple(lets), ir.Exit(ir.Jump.YIELD, (result,), inner.span))
        arms.append(ir.Arm(pattern or ir.Wildcard(inner.span), block))
    if choice.is_match:
        return lowering.bind(ir.Match((subject,), tuple(arms)), choice.span)
    return lowering.bind(ir.If((subject,), arms[0].body, arms[1].body), choice.span)


def composite(name: str, params: Sequence[Variable], body: Any, **attrs: Any) -> Function:
    """A function that stays one named call, for layers below the DSL reader."""
    function = Function(params, body, name=name)
    function._attrs = {"composite": name, **attrs}
    return function


class Function(Definition):
    """A function of `params` that gives `body`. It is a closure if the body has other variables.

    For recursion, make it with no body, use it, and then call `define`.
    """

    def __init__(
        self,
        params: Sequence[Variable],
        body: Any = None,
        ret_type: Any = None,
        *,
        name: str = "main",
    ) -> None:
        self.name, self.span = name, graph.here()
        self.params = [params] if isinstance(params, Variable) else list(params)
        if not all(isinstance(param, Variable) for param in self.params):
            raise error("bad-argument", "the parameters of a Function must come from ry.var")
        if len(set(self.params)) < len(self.params):
            raise error("bad-argument", "a variable is listed twice in these parameters")
        self.ret_type = None if ret_type is None else as_type(ret_type)
        self.body = body
        self._uses: list[Variable | Function] | None = None
        self._attrs: Mapping[str, Any] = {}

    def define(self, body: Any) -> Function:
        if self.body is not None:
            raise error("bad-argument", f"`{self.name}` already has a body")
        self.body = body
        return self

    @property
    def parameters(self) -> Parameters:
        taken: set[str] = set()
        names = []
        for param in self.params:
            names.append(walk.unique(param.name, taken))
            taken.add(names[-1])
        return Parameters(self.name, tuple(names), self.span)

    def uses(self) -> list[Variable | Function]:
        """The variables and functions in the body, less the variables that it binds."""
        if self._uses is None and self.body is not None:
            self._uses = _mentioned(self.body)
        return self._uses or []

    def captures(self) -> list[Variable]:
        return _free([self])

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        if options:
            name, value = next(iter(options.items()))
            message = f"`{self.name}` cannot take {value!r} for `{name}`"
            raise error("bad-argument", message, graph.here())
        if self.body is None:
            raise error("missing-return", f"`{self.name}` has no body", self.span)
        return linker.function(self, self.name, lambda name: self._build(linker, name))

    def _build(self, linker: Linker, name: str) -> ir.Function:
        lowering = Lowering(linker)
        params = tuple(v.declare(lowering) for v in (*self.captures(), *self.params))
        result = lowering.atom(self.body, self.span)
        span = self.body.span if isinstance(self.body, Node) else self.span
        body = prune(ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), span)))
        return ir.Function(
            name, params, body, self.ret_type, self._attrs, self.span, None, self.name
        )

    def __repr__(self) -> str:
        return f"<Function {self.name}({', '.join(self.parameters.names)})>"


def free_vars(body: Any) -> list[Variable]:
    """The variables that `body` uses and does not bind, in order of first use."""
    return _free(_mentioned(body))


def _mentioned(body: Any) -> list[Variable | Function]:
    found: list[Variable | Function] = []
    seen: set[int] = set()
    stack = list(graph.nodes_in([body]))[::-1]
    while stack:
        item: Any = stack.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        inner: list[Any] = []
        if isinstance(item, Variable | Function):
            found.append(item)
        elif isinstance(item, _Body):
            inner = [item.scope]
        elif isinstance(item, _Scope):
            seen.update(id(variable) for variable, _, _ in item.steps)
            inner = list(graph.nodes_in([*(value for _, value, _ in item.steps), item.result]))
            if item.choice is not None:
                inner += graph.nodes_in([item.choice.subject])
                for _, fields, scope in item.choice.branches:
                    seen.update(map(id, fields))
                    inner.append(scope)
        elif isinstance(item, Node):
            called = (o.definition if isinstance(o, graph.Callee) else o for o in item.operands)
            inner = list(graph.nodes_in(called))
        stack.extend(reversed(inner))
    return found


def _free(uses: list[Variable | Function]) -> list[Variable]:
    """Expand each function among `uses` to its own free variables, to a fixed point."""
    root = Function([])
    root._uses = uses
    free: dict[Function, dict[Variable, None]] = {}
    for group in walk.components(root, lambda f: [u for u in f.uses() if isinstance(u, Function)]):
        size = -1
        while size != (size := sum(len(free.get(f, ())) for f in group)):
            for function in group:
                own = set(function.params)
                inner = (
                    free.get(u, ()) if isinstance(u, Function) else [u] for u in function.uses()
                )
                free[function] = {v: None for some in inner for v in some if v not in own}
    return list(free[root])
