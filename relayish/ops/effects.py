"""Operators for what Python does besides computing: showing a value, and changing one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import Error, Label, Span, error
from relayish.ir import types as ty
from relayish.ir.data import Record
from relayish.ir.graph import prim
from relayish.ir.lists import List
from relayish.ops.record import Context, Family, Fault, define, is_flag, is_int, is_text, macro
from relayish.ops.records import is_template, text

MARKERS = frozenset({"copy", "owned"})
"""They give their first operand. Only `passes.aliases` tells them apart from it."""


def _is_path(path: Any) -> bool:
    return isinstance(path, tuple) and all(s is None or is_text(s) or is_int(s) for s in path)


def _first(x: Any, *others: Any, **attrs: Any) -> Any:
    return x


define("copy", Family.STRUCTURE, lambda c: ty.TypeVar(), _first, expand=_first)
# `owned(new, old)`: Python makes `new` by changing the part of `old` at `path`, where it lies.
define(
    "owned", Family.STRUCTURE, lambda c: ty.TypeVar(), _first,
    arity=2, attrs={"path": _is_path, "name": is_text}, expand=_first,
)  # fmt: skip


def shown_elsewhere(name: str, where: str, span: Span, also: Sequence[Label] = ()) -> Error:
    message = f"in Python this change to `{name}` would also show {where}"
    notes = ["in a model a value never changes under another name"]
    hint = f"if that is not meant, copy one of the two first: {name} = {name}.copy()"
    return error("shared-update", message, span, hint=hint, notes=notes, also=also)


def _as_in_python(value: Any, inside: bool = False) -> Any:
    if isinstance(value, Record):
        key = ty.text_of(ty.TupleType((), tuple(value.keys())))
        return {k: _as_in_python(value[k], True) for k in value.keys()} if key is None else key
    if isinstance(value, tuple | List):
        items = (_as_in_python(item, True) for item in value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    if isinstance(value, np.generic) and (inside or value.dtype.kind != "f"):
        return float(str(value)) if value.dtype.kind == "f" else value.item()
    return value


def show(values: Sequence[Any], template: str, raises: bool) -> tuple[()]:
    """Print the values in a format string, or fail with that as the message."""
    try:
        filled = template.format(*map(_as_in_python, values))
    except (TypeError, ValueError, IndexError) as cause:
        raise Fault("raised", f"this f-string cannot be filled: {cause}") from None
    if raises:
        raise Fault("raised", filled)
    print(filled, end="")
    return ()


def _show_rule(c: Context) -> ty.Type:
    if not isinstance(c.type(0), ty.TupleType):
        c.fail("type-mismatch", "`show` takes a tuple of values", c.type(0))
    return ty.UNIT


define(
    "show", Family.STRUCTURE, _show_rule, show,
    attrs={"template": is_template, "raises": is_flag}, fails=True, effect=True,
)  # fmt: skip


@macro("dtype_name")
def _dtype_name(c: Context, x: Any) -> Any:
    dtype = c.dtype(0)
    (name,) = c.candidates(dtype, wait=isinstance(dtype, ty.DTypeVar))
    return text(name)


def _python_int_rule(c: Context) -> ty.Type:
    c.gives(c.dtype(0, allowed=frozenset({ty.int64.name})))
    return c.tensor(0)


# The same int64, which from here on is converted where it meets a float, as a size is.
define(
    "python_int", Family.STRUCTURE, _python_int_rule, lambda x: x,
    expand=lambda x, types: x, static=lambda c: c.static(0),
)  # fmt: skip


def python_int(x: Any) -> Any:
    return prim("python_int", prim("astype", x, dtype=ty.int64))


@macro("item")
def _item(c: Context, x: Any) -> Any:
    only = prim("reshape", x, ()) if c.tensor(0).rank else x
    return python_int(only) if c.candidates(c.dtype(0)) <= ty.INTS else only


def _limit(dtype: Any, which: str) -> Any:
    return np.array(getattr((np.finfo if dtype.kind == "f" else np.iinfo)(dtype), which), dtype)


def _limit_rule(c: Context) -> ty.Type:
    return ty.tensor((), c.dtype(0, allowed=ty.FLOATS if c.attrs["of_floats"] else ty.INTS))


# `np.finfo(x.dtype).min`.
define(
    "dtype_limit", Family.CREATE, _limit_rule, lambda x, which, of_floats: _limit(x.dtype, which),
    attrs={"which": lambda w: w in ("min", "max", "eps", "tiny"), "of_floats": is_flag},
    expand=lambda x, types, which, of_floats: _limit(types[0].element.numpy, which),
)  # fmt: skip
