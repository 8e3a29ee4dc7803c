"""What to write instead of Python that is outside the subset."""

from __future__ import annotations

import ast
from typing import Any

from relayish import ops
from relayish.diagnostics import Error, Span, error

_MAP = "use prelude.map(lambda x: ..., xs), or a `for` loop that builds a List with Cons"
_STATE = "pass the value in as an argument, and return the new one"
_LIBRARIES = ("numpy", "torch", "jax", "scipy")
_OUTSIDE = "move it outside the function"
_SYNTAX: dict[type, tuple[str, str]] = {
    ast.ListComp: ("a list comprehension", _MAP),
    ast.GeneratorExp: ("a generator expression", _MAP),
    ast.SetComp: ("a set comprehension", _MAP),
    ast.DictComp: ("a dict comprehension", _MAP),
    ast.Set: ("a set", "use a tuple or a List"),
    ast.Dict: ("this dict", "write each key out as a string, or use ry.Record(name=value)"),
    ast.JoinedStr: ("an f-string", "a model holds no text: format its results outside it"),
    ast.Yield: ("`yield`", "return a List: Cons(item, rest), or prelude.unfold"),
    ast.YieldFrom: ("`yield from`", "return a List, joined with prelude.concat"),
    ast.Await: ("`await`", "call the model from the coroutine"),
    ast.NamedExpr: ("`:=`", "assign on a line of its own"),
    ast.Starred: ("`*` unpacking", "name each item, or match on Cons(head, rest)"),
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
    ast.Subscript: ("assigning to an element", "values never change: x = ops.scatter(x, i, value)"),
    ast.Attribute: ("assigning to a field", "values never change: build a new one"),
}
_CALLS = {
    "print": "return the value, or step through the model in `relayish repl`",
    "sum": "use ops.sum on a tensor, or prelude.sum on a list",
    "map": "import it: from relayish.prelude import map",
    "filter": "import it: from relayish.prelude import filter",
    "zip": "loop over it with `for`, or import it: from relayish.prelude import zip",
    "range": "loop over it with `for`, or use ops.arange or prelude.range",
    "enumerate": "loop over it with `for`",
    "reversed": "loop over it with `for`, or use prelude.reverse or ops.flip",
    "list": "use ops.unstack for a tensor's rows",
    "all": "use ops.all on a tensor, or `and`",
    "any": "use ops.any on a tensor, or `or`",
    "isinstance": "use `match`",
    "dict": "write ry.Record(name=value)",
}
_METHODS = {
    "append": "lists never change: write xs = Cons(x, xs), and prelude.reverse(xs) at the end",
    "item": "leave it out: a scalar is already a tensor",
    "view": "use .reshape(...)",
    "unsqueeze": "use ops.expand_dims",
    "float": "use .astype(ry.float32)",
}


def unsupported(what: str, span: Span, hint: str) -> Error:
    return error("unsupported-python", f"{what} is not supported in a model", span, hint=hint)


def syntax(node: ast.AST, span: Span) -> Error:
    fallback = (f"`{type(node).__name__}`", "see docs/language.md for the subset")
    what, hint = _SYNTAX.get(type(node), fallback)
    return unsupported(what, span, hint)


def call(function: Any, written: str, span: Span) -> Error:
    name = getattr(function, "__name__", "")
    module = getattr(function, "__module__", None) or ""
    if module == "builtins" and name in _CALLS:
        hint = _CALLS[name]
    elif hasattr(function, "__code__") and not module.startswith(_LIBRARIES):
        hint = f"decorate `{name}` with @ry.function, or call it outside the model"
    elif name in ops.__all__:
        hint = f"write ops.{name}"
    elif not callable(function):
        hint = f"`{written}` is not a function"
    else:
        hint = "compute it outside the model and pass it in, or write it with relayish.ops"
    return error("unsupported-python", f"a model cannot call `{written}`", span, hint=hint)


def method_hint(name: str) -> str | None:
    return _METHODS.get(name) or (f"write ops.{name}(x)" if name in ops.__all__ else None)
