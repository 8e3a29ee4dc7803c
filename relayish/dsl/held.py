"""Variables that the reader holds in another form than the value that they stand for.

A list that grows is held last item first, so that adding one takes constant time. A variable that
may be None is held as an `Option`. Each class also says how it crosses a branch or a loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relayish.diagnostics import Error
from relayish.ir import control, graph
from relayish.ir import nodes as ir
from relayish.ir.lists import Option
from relayish.ops import sequences

_NOTHING, _SOME = Option._data.constructors


@dataclass(eq=False)
class Held:
    """`parts` are what the model holds for it."""

    name: str
    parts: Sequence[Any]

    def value(self) -> Any:
        raise NotImplementedError


class Growing(Held):
    """The items, last first; and their number, if the function ever asks for it."""

    @staticmethod
    def of(name: str, value: Any, counted: bool) -> Growing:
        if isinstance(value, Growing):
            cells, *count = value.parts
        elif isinstance(value, list):
            cells, count = value[::-1], [len(value)]
        else:
            cells, count = sequences.reverse(graph.prim("listed", value, what=f"`{name}`")), []
        return Growing(name, [cells, *((count or [graph.prim("len", cells)]) if counted else ())])

    @property
    def cells(self) -> Any:
        return self.parts[0]

    def value(self) -> Any:
        return sequences.reverse(self.cells)

    def length(self) -> Any:
        return self.parts[1] if self.parts[1:] else graph.prim("len", self.cells)

    def _with(self, cells: Any, more: Any) -> Growing:
        return Growing(self.name, [cells, *(count + more for count in self.parts[1:])])

    def extended(self, items: Any) -> Growing:
        if not isinstance(items, tuple | list):
            cells = sequences.onto(sequences.rows(items), self.cells)
            return self._with(cells, graph.prim("len", items))
        cells = self.cells
        for item in items:
            cells = sequences.cons(item, cells)
        return self._with(cells, len(items))

    def popped(self) -> tuple[Any, Growing]:
        item, rest = sequences.head_and_tail(self.cells, f"`{self.name}` has no such item")
        return item, self._with(rest, -1)


class Maybe(Held):
    @staticmethod
    def of(name: str, value: Any) -> Maybe:
        if isinstance(value, Maybe):
            return Maybe(name, value.parts)
        constructor, fields = (_NOTHING, ()) if value is None else (_SOME, (value,))
        return Maybe(name, [graph.simple(lambda args: ir.Construct(args, constructor), *fields)])

    def value(self) -> Any:
        failure = control.Failure(f"`{self.name}` is None here, and so cannot be used")
        return control.match(self.parts[0], {_NOTHING: lambda: failure, _SOME: lambda x: x})

    def is_none(self) -> Any:
        return control.match(self.parts[0], {_NOTHING: lambda: True, _SOME: lambda _: False})


@dataclass(eq=False)
class Unusable:
    """A variable that it is a mistake to read."""

    failure: Error


@dataclass(frozen=True)
class Form:
    """How a variable crosses: as its value, or else as the parts of a `kind`."""

    kind: type[Growing | Maybe] | None = None
    counted: bool = False

    @property
    def width(self) -> int:
        return 1 + self.counted

    def split(self, name: str, value: Any) -> Sequence[Any]:
        if isinstance(value, Held) and type(value) is not self.kind:
            value = value.value()
        if self.kind is Growing:
            return Growing.of(name, value, self.counted).parts
        return Maybe.of(name, value).parts if self.kind else [value]

    def whole(self, name: str, variables: Sequence[ir.Var]) -> Any:
        nodes = list(map(graph.wrap, variables))
        return self.kind(name, nodes) if self.kind else nodes[0]
