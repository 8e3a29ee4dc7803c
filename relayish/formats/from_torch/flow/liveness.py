"""Which of a function's variables may still be read, at each of its loops and branches."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
Names = frozenset[str]


def own_nodes(nodes: Iterable[ast.AST], stop: tuple[type, ...] = SCOPES) -> Iterator[ast.AST]:
    stack = list(nodes)
    while stack:
        yield (node := stack.pop())
        stack += () if isinstance(node, stop) else ast.iter_child_nodes(node)


def assigned(nodes: Iterable[ast.AST]) -> Names:
    found = set()
    for node in own_nodes(nodes, (*SCOPES, *COMPREHENSIONS)):
        if isinstance(node, ast.Name):
            found.add(node.id if not isinstance(node.ctx, ast.Load) else "")
        elif isinstance(node, ast.alias):
            found.add((node.asname or node.name).partition(".")[0])
        else:
            found.add(getattr(node, "name", None) or getattr(node, "rest", None) or "")
    return frozenset(found - {""})


def read(node: ast.AST) -> Names:
    parts = list(ast.walk(node))
    names = (x for x in parts if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Store))
    updated = (x.target for x in parts if isinstance(x, ast.AugAssign))
    return frozenset(x.id for x in (*names, *updated) if isinstance(x, ast.Name))


class Liveness:
    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.AST, Names] = {}
        self.between: dict[ast.AST, Names] = {}
        """For a loop: what is live from one step to the next."""
        nodes = list(own_nodes(body))
        inner = [read(node) for node in nodes if isinstance(node, SCOPES)]
        outer = [node.names for node in nodes if isinstance(node, ast.Nonlocal)]
        self.always = frozenset[str]().union(*inner, *outer)
        self._loop: tuple[Names, Names] = frozenset(), frozenset()
        self._before(body, self.always)

    def _before(self, body: Sequence[ast.stmt], live: Names) -> Names:
        for node in reversed(body):
            self.after[node] = live = live | self.always
            live = self._statement(node, live)
        return live

    def _statement(self, node: ast.stmt, live: Names) -> Names:
        match node:
            case ast.If(test, body, orelse):
                return read(test) | self._before(body, live) | self._before(orelse, live)
            case ast.For(target, iterable, body):
                outer, head, wider = self._loop, None, live
                while head != wider:
                    self._loop = live, (head := wider)
                    wider = live | read(target) | (self._before(body, head) - assigned([target]))
                self._loop, self.between[node] = outer, wider
                return wider | read(iterable)
            case ast.Break() | ast.Continue():
                return self._loop[isinstance(node, ast.Continue)]
            case ast.Return() | ast.Raise():
                return read(node)
            case ast.With(items, body):
                return self._before(body, live).union(*map(read, items))
            case ast.Try() | ast.Match():
                live |= read(node)
                parts = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
                for inner in (
                    getattr(x, f, ()) for x in parts for f in ("body", "orelse", "finalbody")
                ):
                    live |= self._before(inner, live)
                return live
        return (live - assigned([node])) | read(node)
