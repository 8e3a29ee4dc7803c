"""Finds the syntax tree of a live Python function, and the names that it can see."""

from __future__ import annotations

import ast
import builtins
import sys
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from relayish.diagnostics import Error, Source, Span, error
from relayish.diagnostics.provenance import around, first_line, span_of, syntax_tree
from relayish.diagnostics.spans import cached_source
from relayish.ir.dims import Dim
from relayish.ir.types import DType

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def source_of(function: FunctionType) -> Source:
    file = function.__code__.co_filename
    source = cached_source(file, function.__globals__)
    if not source.lines and file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return Source.of_text(file, sys.orig_argv[sys.orig_argv.index("-c") + 1])
    return source


def header_span(node: ast.AST, source: Source) -> Span:
    """The first line of a compound statement, without its colon or comment."""
    span = span_of(node, source)
    if span.end_line == span.line:
        return span
    text = source.line(span.line).split("#")[0].rstrip().removesuffix(":")
    return Span(span.file, span.line, span.column, span.line, len(text) + 1, source)


def syntax_error(cause: Exception, source: Source) -> Error:
    line = getattr(cause, "lineno", None) or 1
    column = getattr(cause, "offset", None) or 1
    message = getattr(cause, "msg", None) or "this text is nested too deeply, or is not text"
    return error("syntax", message, Span(source.name, line, column, line, column + 1, source))


def parse(source: Source) -> ast.Module:
    try:
        return syntax_tree(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as cause:
        raise syntax_error(cause, source) from None


def find(code: CodeType, source: Source, defined_at: Span) -> FunctionNode:
    parse(source)
    line = code.co_firstlineno
    candidates = [
        node
        for node in around(line, source)
        if isinstance(node, FunctionNode)
        and (first_line(node), getattr(node, "name", "<lambda>")) == (line, code.co_name)
    ]
    if len(candidates) > 1:
        # Of several lambdas on a line, it is the smallest whose body holds all of its code.
        places = [p for p in code.co_positions() if None not in p and (p[2], p[3]) != (0, 0)]

        def holds(node: Any) -> bool:
            body = node.body
            start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            return all(start <= (p[0], p[2]) and (p[1], p[3]) <= end for p in places)

        candidates = [node for node in candidates if holds(node)]
    if not candidates:
        raise error(
            "no-source",
            f"the source of `{code.co_name}` is not available",
            defined_at,
            hint="define it in a file, a notebook or `relayish repl`, or use ry.ScopeBuilder",
        )
    return candidates[-1]


class Sealed(dict[str, Any]):
    """The names of text that nobody has run. No attribute leads from them to other objects."""

    @staticmethod
    def attributes(owner: Any) -> Collection[str]:
        if isinstance(owner, SimpleNamespace):
            return vars(owner)
        if isinstance(owner, Dim):
            return ("min", "max")
        return ("from_bits",) if isinstance(owner, DType) else ()


class Names(Mapping[str, Any]):
    """A function's closure, globals and builtins as they are now, as Python would look them up.

    `nearby` holds the locals where it was defined, which its quoted annotations may name.
    """

    def __init__(self, function: FunctionType, nearby: Mapping[str, Any]) -> None:
        cells = function.__closure__ or ()
        self._cells = dict(zip(function.__code__.co_freevars, cells, strict=True))
        self._globals = function.__globals__
        self._others = ChainMap(self._globals, dict(nearby), vars(builtins))

    def __getitem__(self, name: str) -> Any:
        if name in self._cells:
            try:
                return self._cells[name].cell_contents
            except ValueError:
                raise KeyError(name) from None
        return self._others[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self._cells, **self._globals})

    def __len__(self) -> int:
        return len({**self._cells, **self._globals})
