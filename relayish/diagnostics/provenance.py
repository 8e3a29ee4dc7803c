"""Follows a value back through the user's source, to the expression that made it.

A wrong weight is seldom wrong where it is passed. This reads names, dicts, tuples and the results
of plain functions, runs nothing, and stops wherever more than one answer is possible.
"""

from __future__ import annotations

import ast
import bisect
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from relayish.diagnostics.spans import Source, Span

Path = tuple[str | int, ...]
"""The way to a part of a value: names of fields, and positions."""
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_MOST_STEPS = 30


@functools.lru_cache(maxsize=16)
def syntax_tree(source: Source) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse("\n".join(source.lines), source.name)


def span_of(node: ast.AST, source: Source) -> Span:
    place: Any = node
    return source.span(place.lineno, place.col_offset, place.end_lineno, place.end_col_offset)


def around(line: int, source: Source) -> list[ast.AST]:
    """The nodes that touch a line, outermost first."""
    found: list[ast.AST] = [syntax_tree(source)]
    for node in found:
        inner: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.Module):
            start = bisect.bisect_left(node.body, line, key=lambda n: n.end_lineno or 0)
            inner = node.body[start : bisect.bisect_right(node.body, line, key=first_line)]
        found += (n for n in inner if first_line(n) <= line <= getattr(n, "end_lineno", line))
    return found


def first_line(node: ast.AST) -> int:
    decorators = getattr(node, "decorator_list", None)
    return getattr(decorators[0] if decorators else node, "lineno", 0)


class _Names:
    """What each name is given, by scope: an expression or a `def`, and a path into it."""

    def __init__(self, source: Source) -> None:
        self.given: dict[str, dict[ast.AST, list[tuple[ast.AST, Path]]]] = defaultdict(dict)
        stack: list[tuple[ast.AST, ast.AST]] = [(syntax_tree(source), syntax_tree(source))]
        while stack:
            scope, node = stack.pop()
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(scope, target, node.value, ())
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._add(scope, node.id, node, ())
            else:
                if isinstance(name := getattr(node, "name", getattr(node, "arg", None)), str):
                    self._add(scope, name, node, ())
                scope = node if isinstance(node, _SCOPES) else scope
                inner = ast.iter_child_nodes(node)
                stack.extend((scope, n) for n in inner if not isinstance(n, ast.Call))

    def _add(self, scope: ast.AST, name: str, value: ast.AST, path: Path) -> None:
        self.given[name].setdefault(scope, []).append((value, path))

    def _assign(self, scope: ast.AST, target: ast.expr, value: ast.expr, path: Path) -> None:
        if isinstance(target, ast.Name):
            self._add(scope, target.id, value, path)
        elif isinstance(target, ast.Tuple | ast.List):
            for position, inner in enumerate(target.elts):
                self._assign(scope, inner, value, (*path, position))

    def only(self, name: ast.Name) -> tuple[ast.AST, Path] | None:
        scopes = self.given.get(name.id, {})
        line = name.lineno
        visible = [s for s in scopes if first_line(s) <= line <= getattr(s, "end_lineno", line)]
        values = scopes[max(visible, key=first_line)] if visible else []
        return values[0] if len(values) == 1 else None


_names = functools.lru_cache(maxsize=16)(_Names)


def _step(node: ast.expr, path: Path, names: _Names) -> tuple[ast.AST | None, Path]:
    """One step nearer to where the part of `node` at `path` is made."""
    first, rest = path[0] if path else None, path[1:]
    match node:
        case ast.Name() if given := names.only(node):
            # A parameter or a loop's variable is given by something that cannot be followed.
            stored = isinstance(getattr(given[0], "ctx", None), ast.Store)
            return None if stored else given[0], given[1] + path
        case ast.Subscript(value=ast.Name() | ast.Subscript(), slice=ast.Constant(value=key)):
            return (node.value, (key, *path)) if isinstance(key, int | str) else (None, path)
        case ast.Attribute(value=ast.Name()):
            return node.value, (node.attr, *path)
        case ast.Dict() if path:
            keys = [getattr(key, "value", None) for key in node.keys]
            return node.values[keys.index(first)] if first in keys else None, rest
        case ast.Tuple() | ast.List() if isinstance(first, int) and 0 <= first < len(node.elts):
            spread = any(isinstance(item, ast.Starred) for item in node.elts)
            return None if spread else node.elts[first], rest
        case ast.Call() if path:
            called = names.only(node.func) if isinstance(node.func, ast.Name) else None
            if called and isinstance(called[0], ast.FunctionDef):
                results = [n.value for n in ast.walk(called[0]) if isinstance(n, ast.Return)]
                return results[0] if len(results) == 1 else None, path
            return next((k.value for k in node.keywords if k.arg == first), None), rest
    return None, path


def _follow(node: ast.expr, path: Path, source: Source) -> tuple[ast.expr, Path]:
    for _ in range(_MOST_STEPS):
        nearer, rest = _step(node, path, _names(source))
        if not isinstance(nearer, ast.expr):
            break
        node, path = nearer, rest
    return node, path


def made_at(node: ast.expr, path: Path, source: Source) -> Span:
    return span_of(_follow(node, path, source)[0], source)


def _node_at(span: Span) -> ast.expr | None:
    if (source := span.source) is None or span.in_library:
        return None
    try:
        nodes = around(span.line, source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    return next((n for n in nodes if isinstance(n, ast.expr) and span_of(n, source) == span), None)


def _call_at(site: Span) -> tuple[ast.Call, Source] | None:
    call = _node_at(site)
    return (call, site.source) if isinstance(call, ast.Call) and site.source else None


def constants(span: Span) -> list[tuple[str, Span]]:
    """The names in the expression at `span` that are set to a whole number, and where."""
    node, found = _node_at(span), []
    for name in ast.walk(node) if isinstance(node, ast.Name | ast.BinOp) else ():
        if isinstance(name, ast.Name) and span.source:
            value, path = _follow(name, (), span.source)
            if not path and isinstance(value, ast.Constant) and isinstance(value.value, int):
                found.append((name.id, span_of(value, span.source)))
    return found


def weight(site: Span, path: Path) -> list[Span]:
    """Where a part of the `params` of the call at `site` is made."""
    if (found := _call_at(site)) is None:
        return []
    call, source = found
    given = [k.value for k in call.keywords if k.arg == "params"] + call.args[1:2]
    return [made_at(given[0], path, source)] if given else []


def argument(site: Span, names: Sequence[str], path: Path) -> list[Span]:
    """Where a part of an argument is made, then where the call at `site` passes it.

    `names` are all the call's arguments, and `path` starts with one of them.
    """
    if (found := _call_at(site)) is None:
        return []
    call, source = found
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    placed = call.args[1:] if ast.unparse(call.func).endswith("infer") else call.args
    if len(placed) == 1 and isinstance(placed[0], ast.Starred):
        whole = placed[0].value
        position = names.index(str(path[0]))
        return [made_at(whole, (position, *path[1:]), source), span_of(whole, source)]
    left = [name for name in names if name not in given]
    if len(left) == len(placed):
        given.update(zip(left, placed, strict=True))
    if (node := given.get(str(path[0]))) is None:
        return []
    return [made_at(node, path[1:], source), span_of(node, source)]
