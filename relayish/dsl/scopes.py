"""Python's scoping rules: which function owns each name."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator

from relayish.dsl.source import FunctionNode
from relayish.immutable import immutable

Key = tuple[ast.AST | None, str]
"""A variable: the function that owns it, and its name."""


_CLOSED = FunctionNode | ast.ClassDef | ast.Name | ast.Constant


def own_nodes(nodes: Iterable[ast.AST], values: bool = True) -> Iterator[ast.AST]:
    """Every node in order, without going inside nested functions and classes.

    `values=False` also skips what is assigned, which is most of a long function.
    """
    stack = list(nodes)[::-1]
    while stack:
        node = stack.pop()
        yield node
        if not values and type(node) is ast.Assign:
            stack.extend(node.targets[::-1])
        elif not isinstance(node, _CLOSED):
            stack.extend(list(ast.iter_child_nodes(node))[::-1])


def assigned(nodes: Iterable[ast.AST]) -> list[str]:
    names: dict[str, None] = {}
    for node in own_nodes(nodes, values=False):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names[node.id] = None
        elif isinstance(node, ast.alias):
            names[node.asname or node.name] = None
        elif isinstance(node, _NAMED) and node.name:
            names[node.name] = None
    return list(names)


_NAMED = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar


def parameters(node: FunctionNode) -> list[ast.arg]:
    return [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]


def default_values(node: FunctionNode) -> dict[str, ast.expr]:
    positional = [*node.args.posonlyargs, *node.args.args]
    given = [
        *zip(positional[::-1], node.args.defaults[::-1], strict=False),
        *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
    ]
    return {param.arg: value for param, value in given if value is not None}


def body_of(node: FunctionNode) -> list[ast.stmt]:
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node.body)]
    return node.body


@functools.lru_cache(maxsize=4096)
def local_names(node: FunctionNode) -> frozenset[str]:
    shared = {
        name
        for inner in own_nodes(body_of(node), values=False)
        if isinstance(inner, ast.Global | ast.Nonlocal)
        for name in inner.names
    }
    return frozenset([*(p.arg for p in parameters(node)), *assigned(body_of(node))]) - shared


@functools.lru_cache(maxsize=4096)
def free_names(node: FunctionNode) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for inner in own_nodes(body_of(node)):
        if isinstance(inner, ast.Name):
            names[inner.id] = None
        elif isinstance(inner, FunctionNode):
            names.update(dict.fromkeys(free_names(inner)))
    return tuple(name for name in names if name not in local_names(node))


@immutable()
class Scope:
    node: FunctionNode
    parent: Scope | None = None

    def key(self, name: str) -> Key:
        scope: Scope | None = self
        while scope is not None and name not in local_names(scope.node):
            scope = scope.parent
        return (scope.node if scope else None), name
