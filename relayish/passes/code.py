"""Short ways to write branches, loops and functions, for the passes that add much code."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import Span
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Data, add_constructor
from relayish.ir.lists import CONS, NIL
from relayish.passes.emit import Emitter, integer, sizes_of

_NO_ITEM = "the loop has run past the end of its input"
Case = Callable[..., Sequence[ir.Atom]]
"""Writes one side of a branch, given its own `Code` and any fields, and gives what it yields."""


class Code(Emitter):
    def computed(self, build: Callable[..., Any], *atoms: ir.Atom) -> ir.Atom:
        """Emit what `build` makes of nodes for `atoms`. It may use other wrapped atoms as well."""
        with graph.staging(self.span):
            made = build(*map(graph.wrap, atoms))
        if isinstance(made, graph.Known):
            return made.atom
        seen: dict[int, Any] = {}
        stack = list(graph.nodes_in([made]))
        while stack:
            if id(node := stack.pop()) not in seen:
                seen[id(node)] = node
                stack += graph.nodes_in(getattr(node, "operands", ()))
        used = [node.atom for node in seen.values() if isinstance(node, graph.Known)]
        result = self.inferred(lambda *_: made, used)
        assert result is not None
        return result

    def typed(self, value: ir.Atom, type_: ty.Type) -> ir.Atom:
        return value if value.type == type_ else self.let(ir.Copy((value,)), type_)

    def leaves(self, *values: ir.Atom) -> list[ir.Atom]:
        found: list[ir.Atom] = []
        for value in values:
            if not isinstance(value.type, ty.TupleType):
                found.append(value)
            elif value.type.fields:
                found += self.leaves(*self.unpack(value))
        return found

    def sizes(self, tensor: ir.Atom) -> list[ir.Atom]:
        shape = [size.value for size in ir.tensor_of(tensor).shape]
        found = sizes_of(self, tensor) if None in shape else ()
        return [found[i] if size is None else integer(size) for i, size in enumerate(shape)]

    def zeros(self, type_: ty.TensorType, sizes: Sequence[ir.Atom]) -> ir.Atom:
        zero = ir.Const(np.dtype(type_.element).type(0))
        return self.prim("broadcast_to", [zero, self.pack(sizes)], type_) if sizes else zero

    def nil(self, type_: ty.Type) -> ir.Var:
        return self.let(ir.Construct((), NIL), type_)

    def cons(self, head: ir.Atom, tail: ir.Atom) -> ir.Var:
        return self.let(ir.Construct((head, tail), CONS), ir.type_of(tail))

    def _side(self, case: Case, *fields: ir.Var) -> ir.Block:
        inner = Code(self.span)
        return inner.block(ir.Jump.YIELD, *case(inner, *fields))

    def _joined(self, expr: ir.Expr, results: Sequence[ty.Type]) -> tuple[ir.Var, ...]:
        targets = tuple(ir.Var("", type_, self.span) for type_ in results)
        self.lets.append(ir.Let(targets, expr, self.span))
        return targets

    def branch(
        self, test: ir.Atom, results: Sequence[ty.Type], then: Case, otherwise: Case
    ) -> tuple[ir.Var, ...]:
        return self._joined(ir.If((test,), self._side(then), self._side(otherwise)), results)

    def choose(self, test: ir.Atom, result: ty.Type, then: Case, otherwise: Case) -> ir.Var:
        return self.branch(test, [result], then, otherwise)[0]

    def plus(self, value: ir.Atom, amount: int) -> ir.Var:
        return self.prim("add", [value, integer(amount)], ty.INT)

    def reverse(self, items: ir.Atom) -> ir.Var:
        return self.prim("unstack", [items], ir.type_of(items), axis=0, reverse=True)

    def popped(self, items: ir.Atom, message: str = _NO_ITEM) -> tuple[ir.Var, ...]:
        """The head and the tail."""
        types = (*ty.children(ir.type_of(items)), ir.type_of(items))
        cell = tuple(ir.Var("", type_, self.span) for type_ in types)
        arms = (
            ir.Arm(ir.Destructure(CONS, cell), Code(self.span).block(ir.Jump.YIELD, *cell)),
            ir.Arm(
                ir.Destructure(NIL, ()),
                ir.Block((), ir.Exit(ir.Jump.RAISE, (), self.span, message)),
            ),
        )
        return self._joined(ir.Match((items,), arms), types)

    def counted(
        self,
        count: ir.Atom,
        first: Sequence[ir.Atom],
        params: Sequence[ir.Var],
        step: Code,
        following: Sequence[ir.Atom],
        counter: ir.Var | None = None,
    ) -> tuple[ir.Var, ...]:
        """A loop of `count` steps, each of which is `step`. Gives its last `params`."""
        counter, body = counter or ir.Var("", ty.INT, self.span), Code(self.span)
        again = step.block(ir.Jump.CONTINUE, step.plus(counter, 1), *following)
        test = body.prim("less", [counter, count], ty.BOOL)
        body._joined(ir.If((test,), again, Code(self.span).block(ir.Jump.BREAK, *params)), ())
        loop = ir.Loop((integer(0), *first), (counter, *params), body.block(ir.Jump.NONE))
        return self._joined(loop, [ir.type_of(param) for param in params])

    def repeat(self, count: ir.Atom, first: Sequence[ir.Atom], step: Case) -> tuple[ir.Var, ...]:
        """`for i in range(count): state = step(code, i, *state)`."""
        counter, *params = (ir.Var("", x.type, self.span) for x in (integer(0), *first))
        inner = Code(self.span)
        return self.counted(count, first, params, inner, step(inner, counter, *params), counter)

    def each(self, items: ir.Atom, first: Sequence[ir.Atom], step: Case) -> tuple[ir.Var, ...]:
        """`for item in items: state = step(code, item, *state)`."""
        rest, tail, *params = (ir.Var("", x.type, self.span) for x in (items, items, *first))
        head = ir.Var("", ty.children(ir.type_of(items))[0], self.span)
        inner, body = Code(self.span), Code(self.span)
        following = step(inner, head, *params)
        arms = (
            ir.Arm(ir.Destructure(NIL, ()), Code(self.span).block(ir.Jump.BREAK, *params)),
            ir.Arm(
                ir.Destructure(CONS, (head, tail)), inner.block(ir.Jump.CONTINUE, tail, *following)
            ),
        )
        body._joined(ir.Match((rest,), arms), ())
        loop = ir.Loop((items, *first), (rest, *params), body.block(ir.Jump.NONE))
        return self._joined(loop, [ir.type_of(param) for param in params])

    def onto(self, items: ir.Atom, rest: ir.Atom) -> ir.Var:
        """`items`, last first, and then `rest`."""
        return self.each(items, [rest], lambda step, *cell: [step.cons(*cell)])[0]

    def taken(self, items: ir.Atom, count: ir.Atom) -> tuple[ir.Var, ...]:
        """So many of the items, last first; and the others."""

        def step(inner: Code, _: ir.Var, made: ir.Var, rest: ir.Var) -> list[ir.Atom]:
            head, tail = inner.popped(rest)
            return [inner.cons(head, made), tail]

        return self.repeat(count, [self.nil(ir.type_of(items)), items], step)

    def match(
        self,
        subject: ir.Atom,
        results: Sequence[ty.Type],
        cases: Mapping[ty.Constructor, Case],
        otherwise: Case | None = None,
    ) -> tuple[ir.Var, ...]:
        type_, arms = ir.type_of(subject), []
        assert isinstance(type_, ty.DataType)
        for constructor, case in cases.items():
            fields = tuple(ir.Var("", t, self.span) for t in type_.fields(constructor))
            arms.append(ir.Arm(ir.Destructure(constructor, fields), self._side(case, *fields)))
        if otherwise is not None and len(arms) < len(type_.data.constructors):
            arms.append(ir.Arm(ir.Wildcard(self.span), self._side(otherwise)))
        return self._joined(ir.Match((subject,), tuple(arms)), results)


class Library:
    """The functions that are being added to a program, whose names are `taken`."""

    def __init__(self, taken: set[str]) -> None:
        self.functions: dict[str, ir.Function] = {}
        self._taken = taken
        self._names: dict[Hashable, str] = {}

    def name(self, wish: str) -> str:
        self._taken.add(name := walk.unique(wish, self._taken))
        return name

    def call(
        self,
        out: Code,
        title: str,
        args: Sequence[ir.Atom],
        result: ty.Type,
        body: Callable[..., ir.Atom],
        key: Hashable = None,
    ) -> ir.Atom:
        """Call the function that `body` writes, once for each `key` and signature."""
        params = tuple(ir.Var("", arg.type, out.span) for arg in args)
        key = (title, key, tuple(param.type for param in params), result)
        if key not in self._names:
            self._names[key] = name = self.name(title)
            inner = Code(out.span)
            block = inner.block(ir.Jump.RETURN, body(inner, *params))
            self.functions[name] = ir.Function(name, params, block, result, span=LIBRARY)
        return out.let(ir.Call(tuple(args), self._names[key]), result)


LIBRARY = Span(__file__, 1, 1, 1, 1)


class Invented:
    """A data type whose constructors come later, so that their fields can refer to it."""

    def __init__(self, name: str) -> None:
        root: Any = types.new_class(name, (Data,), {"scope": {}})
        self._root, self.type = root, ty.DataType(root._data)

    def add(self, name: str, fields: Sequence[ty.Type]) -> ty.Constructor:
        name = walk.unique(name, {self.type.data.name, *(c.name for c in self.constructors)})
        add_constructor(self._root, name, {f"x{i}": type_ for i, type_ in enumerate(fields)})
        self.type.data.resolve = None  # there are no annotations to read
        self.constructors[-1].field_types = tuple(fields)
        return self.constructors[-1]

    @property
    def constructors(self) -> list[ty.Constructor]:
        return self.type.data.constructors
