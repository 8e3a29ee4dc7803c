"""What to write instead of Python that is outside the subset."""

from __future__ import annotations

import ast
from typing import Any

from relayish import ops
from relayish.diagnostics import Error, Span, error
from relayish.ir.graph import Node
from relayish.ops import foreign

_STATE = "pass the value in as an argument, and return the new one"
_OUTSIDE = "move it outside the function"
_SYNTAX: dict[type, tuple[str, str]] = {
    ast.SetComp: ("a set comprehension", "use a list comprehension"),
    ast.Set: ("a set", "use a tuple or a List"),
    ast.Dict: ("this dict", "a key is a string; for numbers, use a list or a tuple"),
    ast.Yield: ("`yield`", "return a List: Cons(item, rest), or prelude.unfold"),
    ast.YieldFrom: ("`yield from`", "return a List, joined with prelude.concat"),
    ast.Await: ("`await`", "call the model from the coroutine"),
    ast.Starred: ("`*` unpacking here", "name each item"),
    ast.Try: ("`try`", "test with `if`, and return Nothing() or Some(x)"),
    ast.TryStar: ("`try`", "test with `if`, and return Nothing() or Some(x)"),
    ast.With: ("`with`", "put it around the call of the model"),
    ast.Global: ("`global`", _STATE),
    ast.Nonlocal: ("`nonlocal`", _STATE),
    ast.Delete: ("`del`", "leave it out: values are freed after their last use"),
    ast.Import: ("`import`", _OUTSIDE),
    ast.ImportFrom: ("`import`", _OUTSIDE),
    ast.ClassDef: ("a class definition", _OUTSIDE),
    ast.AsyncFunctionDef: ("`async def`", "use a plain `def`"),
    ast.AsyncFor: ("`async for`", "use a plain `for`"),
    ast.AsyncWith: ("`async with`", "put it around the call of the model"),
    ast.MatchMapping: ("a mapping pattern", "read the fields by name: record.field"),
}
_CALLS = {
    "print": "it gives no value: write it as a statement of its own",
    "isinstance": "use `match`",
    "sorted": "use ops.sort or ops.argsort",
    "max": "give it one sequence, or several values; to choose by a key, use ops.argmax",
    "min": "give it one sequence, or several values; to choose by a key, use ops.argmin",
    "next": "loop with `for`, and `break`",
    "str": "a model holds no text, but `print` and f-strings in `assert` show its values",
}
_METHODS = {
    "append": "it gives no value: write it as a statement of its own, on a variable",
    "insert": "write ys = ys[:i] + [y] + ys[i:]",
    **{name: foreign.METHODS[name] for name in ("view", "unsqueeze", "float")},
}
_LAYERS = {"gelu", "silu", "softplus", "concat", "diag", "sort", "tile", "roll", "one_hot"}
"""Operators whose names a record's fields may have, for functions that a model calls."""


def unsupported(what: str, span: Span, hint: str) -> Error:
    return error("unsupported-python", f"{what} is not supported in a model", span, hint=hint)


def syntax(node: ast.AST, span: Span) -> Error:
    fallback = (f"`{type(node).__name__}`", "see docs/language.md for the subset")
    what, hint = _SYNTAX.get(type(node), fallback)
    return unsupported(what, span, hint)


def call(function: Any, written: str, span: Span) -> Error:
    name = written.rpartition(".")[2] if written != "this" else getattr(function, "__name__", "")
    module = getattr(function, "__module__", None) or ""
    if module == "builtins" and name in _CALLS:
        hint = _CALLS[name]
    elif name in foreign.FUNCTIONS and callable(function):
        hint = foreign.FUNCTIONS[name]
    elif name in ops.__all__:
        hint = f"write ops.{name}"
    elif not callable(function):
        hint = f"`{written}` is not a function"
    else:
        hint = "compute it outside the model and pass it in, or write it with relayish.ops"
    return error("unsupported-python", f"a model cannot call `{written}`", span, hint=hint)


def method_hint(name: str) -> str | None:
    is_operator = name in ops.__all__ and name not in _LAYERS
    return _METHODS.get(name) or (f"write ops.{name}(x)" if is_operator else None)


def is_foreign(function: Any) -> bool:
    """Whether it is torch's or JAX's."""
    module = None if isinstance(function, Node) else getattr(function, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] in ("torch", "jax", "jaxlib")
