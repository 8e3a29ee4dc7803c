"""Reads the patterns of a `match`."""

from __future__ import annotations

import ast
import itertools
from typing import Any

from relayish.diagnostics import error
from relayish.dsl import refusals
from relayish.dsl.expressions import Expressions
from relayish.ir import nodes as ir
from relayish.ir.data import bind_fields
from relayish.ir.lists import CONS, NIL

_MOST_ALTERNATIVES = 256


def alternatives(reader: Expressions, node: ast.pattern) -> list[ir.Pattern]:
    """The pattern, once for each way to choose among the `|`s in it."""
    span = reader.span(node)

    def combined(parts: Any) -> list[tuple[ir.Pattern, ...]]:
        choices = [alternatives(reader, p) if p else [ir.Wildcard(span)] for p in parts]
        found = list(itertools.islice(itertools.product(*choices), _MOST_ALTERNATIVES + 1))
        if len(found) > _MOST_ALTERNATIVES:
            raise error("limit", "this pattern has too many alternatives", span)
        return found

    match node:
        case ast.MatchOr():
            return [p for inner in node.patterns for p in alternatives(reader, inner)]
        case ast.MatchAs(pattern=None) | ast.MatchStar():
            return [ir.Var(node.name, None, span) if node.name else ir.Wildcard(span)]
        case ast.MatchAs(pattern=ast.pattern() as inner, name=str(name)):
            return [
                ir.Alias(p, ir.Var(name, None, span), span) for p in alternatives(reader, inner)
            ]
        case ast.MatchValue() | ast.MatchSingleton():
            value = reader.read(node.value) if isinstance(node, ast.MatchValue) else node.value
            if not isinstance(value, int | float):
                hint = "match on numbers, True, False, or constructors such as Nothing()"
                raise refusals.unsupported(f"the pattern `{ast.unparse(node)}`", span, hint)
            constant = reader.operand(value, span)
            assert isinstance(constant, ir.Const)
            return [ir.Const(constant.value, span)]
        case ast.MatchClass():
            constructor = getattr(reader.read(node.cls), "_constructor", None)
            if constructor is None:
                message = f"`{ast.unparse(node.cls)}` is not a constructor of a ry.Data type"
                raise error("type-mismatch", message, span)
            named: dict[str, Any] = dict(zip(node.kwd_attrs, node.kwd_patterns, strict=True))
            if named or not node.patterns:
                named = dict.fromkeys(constructor.field_names[len(node.patterns) :]) | named
            fields = bind_fields(constructor, node.patterns, named, span)
            return [ir.Destructure(constructor, parts, span) for parts in combined(fields)]
        case ast.MatchSequence():
            stars = [isinstance(p, ast.MatchStar) for p in node.patterns]
            if any(stars[:-1]):
                raise refusals.unsupported(
                    "`*` before the end", span, "put it last: [first, *rest]"
                )
            if not any(stars) and not _is_bracketed(reader, node):
                return [ir.Destructure(None, parts, span) for parts in combined(node.patterns)]
            return [_list(parts, any(stars), span) for parts in combined(node.patterns)]
    raise refusals.syntax(node, span)


def _is_bracketed(reader: Expressions, node: ast.MatchSequence) -> bool:
    """`[a, b]` is a list and `(a, b)` a tuple, though Python's tree does not tell them apart."""
    span = reader.span(node)
    if node.patterns and reader.span(node.patterns[0]).column == span.column:
        return False
    return reader.source.line(span.line)[span.column - 1 : span.column] == "["


def _list(parts: tuple[ir.Pattern, ...], open_ended: bool, span: Any) -> ir.Pattern:
    pattern = parts[-1] if open_ended else ir.Destructure(NIL, (), span)
    for item in reversed(parts[:-1] if open_ended else parts):
        pattern = ir.Destructure(CONS, (item, pattern), span)
    return pattern
