"""Python's scoping rules: which function owns each name."""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Iterable, Iterator

from relayish.dsl.source import FunctionNode
from relayish.immutable import immutable

Key = tuple[ast.AST | None, str]
"""A variable: the function that owns it, and its name."""


_CLOSED = FunctionNode | ast.ClassDef | ast.Name | ast.Constant


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node in order, without going inside nested functions and classes."""
    stack = list(nodes)[::-1]
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, _CLOSED):
            stack.extend(list(ast.iter_child_nodes(node))[::-1])


def root_of(place: ast.expr) -> ast.Name | None:
    """The `x` of `x[i].a[j]`."""
    while isinstance(place, ast.Subscript | ast.Attribute):
        place = place.value
    return place if isinstance(place, ast.Name) else None


def _changes(node: ast.AST) -> ast.Name | None:
    """The name whose value this would change where it lies. `+=` does so only to a list."""
    match node:
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return root_of(node)
        case ast.Expr(ast.Call(ast.Attribute(place, "append" | "extend" | "update" | "reverse"))):
            return root_of(place)
        case ast.Call(ast.Attribute(place, "pop"), []):
            return root_of(place)
        case ast.AugAssign(ast.Name() as name, ast.Add()):
            return name
    return None


def updates(nodes: Iterable[ast.AST]) -> dict[str, ast.AST]:
    """The names whose values may be changed where they lie, each with the first such place."""
    found: dict[str, ast.AST] = {}
    for node in own_nodes(nodes):
        if isinstance(node, _CHANGING) and (name := _changes(node)):
            found.setdefault(name.id, node)
    return found


def handed_on(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that are read whole, and so may come to be held elsewhere."""
    every = list(own_nodes(nodes))
    looked_at = {n.value for n in every if isinstance(n, ast.Subscript | ast.Attribute)}
    looked_at |= {n.iter for n in every if isinstance(n, ast.For | ast.comprehension)}
    return {n.id for n in every if isinstance(n, ast.Name) and n not in looked_at}


def measured(nodes: Iterable[ast.AST]) -> set[str]:
    """The `x` of each `len(x)`."""
    calls = (n for n in own_nodes(nodes) if isinstance(n, ast.Call) and len(n.args) == 1)
    return {getattr(n.args[0], "id", "") for n in calls if getattr(n.func, "id", "") == "len"}


def growth(nodes: Iterable[ast.AST]) -> dict[str, bool]:
    """The names of what may be lists that get items at their end. With each, whether it must be
    one: it is treated as only a list can be, and is given no other value."""
    certain: dict[str, bool] = {}
    assignments: Counter[str] = Counter()
    for node in own_nodes(nodes):
        match node:
            case ast.Name(name, ast.Store()):
                assignments[name] += 1
            case ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "pop")):
                certain[name] = True
            case ast.AugAssign(ast.Name(name) as old, ast.Add(), more) | ast.Assign(
                [ast.Name(name)], ast.BinOp(ast.Name() as old, ast.Add(), more)
            ) if name == old.id:
                assignments[name] -= 1
                certain[name] = certain.get(name) or isinstance(more, ast.List | ast.ListComp)
    return {name: is_list and not assignments[name] for name, is_list in certain.items()}


def given_none(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that are assigned a None as it is written."""

    def names(target: ast.expr, value: ast.expr) -> list[str]:
        if isinstance(value, ast.IfExp):
            return names(target, value.body) + names(target, value.orelse)
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            return [n for pair in zip(target.elts, value.elts, strict=False) for n in names(*pair)]
        is_none = isinstance(value, ast.Constant) and value.value is None
        return [target.id] if is_none and isinstance(target, ast.Name) else []

    found = (n for n in own_nodes(nodes) if isinstance(n, ast.Assign))
    return {name for n in found for target in n.targets for name in names(target, n.value)}


def assigned(nodes: Iterable[ast.AST]) -> list[str]:
    """What a comprehension assigns is its own."""
    names: dict[str, None] = {}
    inner: set[ast.AST] = set()
    for node in own_nodes(nodes):
        if isinstance(node, _COMPREHENSIONS):
            inner.update(own_nodes([node]))
        elif isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store) and node not in inner:
                names[node.id] = None
        elif isinstance(node, ast.alias):
            names[node.asname or node.name] = None
        elif isinstance(node, _NAMED) and node.name:
            names[node.name] = None
    return list(names)


_COMPREHENSIONS = ast.ListComp | ast.GeneratorExp | ast.DictComp | ast.SetComp
_CHANGING = ast.Subscript | ast.Attribute | ast.Expr | ast.Call | ast.AugAssign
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
        for inner in own_nodes(body_of(node))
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
