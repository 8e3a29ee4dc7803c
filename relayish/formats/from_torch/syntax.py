"""What a file's source says that Python will do with a value, where tracing cannot see it."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from relayish.diagnostics.spans import Source

Position = tuple[int | None, int | None, int | None, int | None]
"""The first and last line and column, in the order of a code object's."""

_REPORTERS = re.compile(
    r"(.*\.)?(p?print|warn|warn_once|warning|warning_once|debug|info|error|exception|critical)"
    r"|torch\._(assert|check)\w*|(.*\.)?(_?logger|logging|log)\.log|(sys\.std(out|err)|tqdm)\.write"
)
_SCOPES = (ast.FunctionDef, ast.Lambda)


@dataclass
class Uses:
    messages: set[Position] = field(default_factory=set)
    """The expressions whose text is only printed, logged or raised."""
    identified: set[Position] = field(default_factory=set)
    """The expressions whose value meets `is`."""
    only_calls_type: bool = False
    """Whether a function could stand in for the builtin `type`."""


def _position(node: ast.expr) -> Position:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _assignments(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Each variable or attribute that is assigned, as it is spelt, with its value."""
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                values = [node.value] * len(names)
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    values = [*node.value.elts] if len(node.value.elts) == len(names) else values
                for name, value in zip(names, values, strict=True):
                    if value is not None:
                        yield ast.unparse(name), value


def _reported(scope: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(scope):
        match node:
            case ast.Raise(exc=ast.expr() as text) | ast.Assert(msg=ast.expr() as text):
                yield text
            case ast.Expr(ast.Call(func) as call) if _REPORTERS.fullmatch(ast.unparse(func)):
                yield call


def _messages(scope: ast.AST) -> Iterator[ast.AST]:
    """What is reported, and what is assigned to a local that is read nowhere else."""
    inside = {node for text in _reported(scope) for node in ast.walk(text)}
    yield from inside
    if isinstance(scope, _SCOPES):
        names = [n for n in ast.walk(scope) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load]
        local = {n.id for n in names if n in inside} - {n.id for n in names if n not in inside}
        for name, value in _assignments(scope) if local else ():
            if name in local:
                yield from ast.walk(value)


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value in (None, ...)


def _identified(scope: ast.AST) -> set[ast.expr]:
    """The operands of `is`, followed back through the function's own assignments."""
    stack: list[ast.expr] = []
    for node in ast.walk(scope):
        if isinstance(node, ast.Compare):
            for op, *pair in zip(node.ops, [node.left, *node.comparators], node.comparators):  # noqa: B905
                if isinstance(op, ast.Is | ast.IsNot) and not any(map(_is_none, pair)):
                    stack += pair
        elif isinstance(node, ast.Match):
            patterns = [part for case in node.cases for part in ast.walk(case.pattern)]
            if any(isinstance(p, ast.MatchSingleton) and p.value is not None for p in patterns):
                stack.append(node.subject)
    assigned = list(_assignments(scope)) if stack and isinstance(scope, _SCOPES) else []
    found = set()
    while stack:
        if (value := stack.pop()) in found:
            continue
        found.add(value)
        match value:
            case ast.Name() | ast.Attribute():
                spelt = ast.unparse(value)
                stack += [source for name, source in assigned if name == spelt]
            case ast.BoolOp(values=parts) | ast.Tuple(elts=parts):
                stack += parts
            case ast.IfExp():
                stack += [value.body, value.orelse]
            case ast.Subscript() | ast.NamedExpr():
                stack.append(value.value)
    return found


def parsed(source: Source) -> ast.AST:
    try:
        return ast.parse("\n".join(source.lines))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=32)
def uses_in(source: Source) -> Uses:
    uses, called, named = Uses(), set[ast.AST](), set[ast.AST]()
    for node in ast.walk(parsed(source)):
        if isinstance(node, _SCOPES):
            uses.messages.update(_position(n) for n in _messages(node) if isinstance(n, ast.expr))
            uses.identified.update(map(_position, _identified(node)))
        elif isinstance(node, ast.Call) and len(node.args) == 1:
            called.add(node.func)
        elif isinstance(node, ast.Name) and node.id == "type":
            named.add(node)
    uses.only_calls_type = bool(named) and named <= called
    return uses


@functools.lru_cache(maxsize=16)
def tests_in(source: Source) -> frozenset[int]:
    """The lines that test an `assert`, or an `if` that leads straight to a `raise`."""
    lines: set[int] = set()
    for node in ast.walk(parsed(source)):
        raises = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
        if isinstance(node, ast.Assert | ast.If) and (raises or isinstance(node, ast.Assert)):
            lines.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    return frozenset(lines)


@functools.lru_cache(maxsize=16)
def loops_in(source: Source) -> frozenset[int]:
    """The lines that say what a loop goes over."""
    loops = (x for x in ast.walk(parsed(source)) if isinstance(x, ast.For | ast.comprehension))
    return frozenset(n for x in loops for n in range(x.iter.lineno, (x.iter.end_lineno or 0) + 1))
