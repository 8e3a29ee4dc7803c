"""Leaves a function with only `for` loops, none of which returns or has an `else`.

A branch that may return is given what follows it, so that both its sides end in a return.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Sequence
from typing import Any

from relayish.formats.from_torch.flow.liveness import SCOPES, own_nodes

FLOW = "__flow__"
_LOOPS = (ast.For, ast.While)
_BODIES = ("body", "orelse", "finalbody")


def written(text: str, at: ast.AST, **parts: Any) -> list[ast.stmt]:
    """Statements at the place of `at`, with a node, or statements, for each name in `parts`."""

    class Filling(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            given = parts.get(getattr(node.value, "id", ""))
            return given if isinstance(given, list) else self.generic_visit(node)

    for node in ast.walk(tree := ast.parse(text)):
        ast.copy_location(node, at)
    Filling().visit(tree)
    return tree.body


def only_checks(node: ast.If) -> bool:
    return isinstance(node.body[-1], ast.Raise)


def _returns(nodes: Sequence[ast.AST]) -> bool:
    return any(isinstance(node, ast.Return) for node in own_nodes(nodes))


class NormalForm:
    def __init__(self) -> None:
        self.numbers = itertools.count(1)

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        done, pending = list[ast.stmt](), list(body)
        while pending:
            node = pending.pop(0)
            if isinstance(node, _LOOPS) and (lowered := self._loop(node)):
                pending[:0] = lowered
                continue
            if isinstance(node, ast.If) and not only_checks(node) and _returns([node]):
                for side in (node.body, node.orelse):
                    if not side or not isinstance(side[-1], ast.Return | ast.Raise):
                        side += copy.deepcopy(pending)
                pending = []
            parts = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
            for part, name in itertools.product(() if isinstance(node, SCOPES) else parts, _BODIES):
                if getattr(part, name, None):
                    setattr(part, name, self.block(getattr(part, name)))
            done.append(node)
        return done

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt] | None:
        flag = f"__left{next(self.numbers)}__"
        if node.orelse:
            _replace(node.body, ast.Break, _LOOPS, lambda at: written(f"{flag} = 1\nbreak", at))
            rest, node.orelse = node.orelse, []
            return written(f"{flag} = 0\nLOOP\nif {flag} == 0: REST", node, LOOP=[node], REST=rest)
        if isinstance(node, ast.While):
            text = f"for {flag} in {FLOW}.FOREVER:\n  if {FLOW}.goes_on(TEST): pass\n"
            text += "  else: break\n  BODY"
            return written(text, node.test, TEST=node.test, BODY=node.body)
        if not _returns(node.body):
            return None
        node.body, after = self._without_loops_that_return(node.body), list[ast.stmt]()

        def leave(at: ast.stmt) -> list[ast.stmt]:
            after.extend(written(f"if {flag} == {len(after) + 1}: RETURN", at, RETURN=[at]))
            return written(f"{flag} = {len(after)}\nbreak", at)

        _replace(node.body, ast.Return, (), leave)
        return [*written(f"{flag} = 0", node), node, *after]

    def _without_loops_that_return(self, body: list[ast.stmt]) -> list[ast.stmt]:
        def lowered(loop: Any) -> list[ast.stmt]:
            found = self._loop(loop)
            return self._without_loops_that_return(found) if found else [loop]

        _replace(body, _LOOPS, (), lowered)
        return body


def _replace(body: list[ast.stmt], kind: Any, stop: tuple[type, ...], change: Any) -> None:
    class Replacing(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, kind):
                return change(node)
            return node if isinstance(node, (*SCOPES, *stop)) else self.generic_visit(node)

    body[:] = Replacing().visit(ast.Module(body[:], [])).body
