"""What Python does with dicts, with their keys and with None. Types alone decide all of it."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping
from typing import Any

from relayish.diagnostics import suggest
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import prim
from relayish.ir.lists import element_of
from relayish.ops.record import Context, Operand, is_names, is_text, macro
from relayish.ops.sequences import fields_of


def text(value: str) -> Any:
    """A string as a value of the model."""
    return prim("text", value=value)


@macro("text", 0, value=is_text)
def _text(c: Context, value: str) -> Any:
    return dict.fromkeys(ty.of_text(value).names or (), ())


def key_of(c: Context, operand: Operand) -> str:
    if (key := ty.text_of(c.type(operand))) is None:
        hint = "a key is a constant string; for numbers, use a list or a tuple"
        c.fail("type-mismatch", "this needs a string", c.type(operand), hint=hint)
    return key


def named(c: Context, record: Any, operand: int = 0) -> dict[str, Any]:
    """The fields of a record operand. An empty dict is held as an empty tuple."""
    given = c.type(operand)
    if given != ty.UNIT and (not getattr(given, "names", None) or ty.text_of(given) is not None):
        c.fail("type-mismatch", "this needs a dict or a record", given)
    return dict(zip(getattr(given, "names", None) or (), fields_of(record, given), strict=True))


@macro("merge", None)
def _merge(c: Context, *records: Any) -> Any:
    return {k: v for i, record in enumerate(records) for k, v in named(c, record, i).items()}


@macro("entry", 2)
def _entry(c: Context, key: Any, value: Any) -> Any:
    return {key_of(c, 0): value}


def replaced(c: Context, fields: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    for key in sorted(changes.keys() - fields.keys()):
        c.fail("unknown-name", f"this value has no field `{key}`", hint=suggest(key, fields))
    return {**fields, **changes}


@macro("replace", 2)
def _replace(c: Context, record: Any, changes: Any) -> Any:
    return replaced(c, named(c, record), named(c, changes, 1))


@macro("from_pairs")
def _from_pairs(c: Context, given: Any) -> Any:
    """Python's `dict(x)`."""
    whole = c.type(0)
    if not isinstance(whole, ty.TupleType) or whole.names is not None:
        return named(c, given)
    pairs = zip(fields_of(given, whole), map(c.type, whole.fields), strict=True)
    return {key_of(c, (ty.children(type_) or [type_])[0]): pair[1] for pair, type_ in pairs}


@macro("keywords", needed=is_names, optional=is_names)
def _keywords(c: Context, record: Any, needed: Any, optional: Any) -> Any:
    """A record that `**` spreads, checked against the parameters that are left."""
    names = named(c, record).keys()
    for name in sorted(names - {*needed, *optional}):
        c.fail(
            "arity", f"this call cannot take `{name}` here", hint=suggest(name, needed + optional)
        )
    for name in sorted({*needed} - names):
        c.fail("arity", f"this call is missing `{name}`")
    return record


@macro("entries", part=lambda part: part in ("keys", "values", "items"))
def _entries(c: Context, record: Any, part: str) -> Any:
    items = [(text(key), value) for key, value in named(c, record).items()]
    return tuple(item if part == "items" else item[part == "values"] for item in items)


@macro("get", 3)
def _get(c: Context, record: Any, key: Any, default: Any) -> Any:
    fields = named(c, record)
    if "get" in fields and ty.text_of(c.type(1)) is None:
        return fields["get"](*(key, default)[: 1 + (c.type(2) != ty.NONE)])
    return fields.get(key_of(c, 1), default)


@macro("contains", 2)
def _contains(c: Context, container: Any, item: Any) -> Any:
    c.gives(ty.bool_)
    given = c.type(0)
    if isinstance(given, ty.TensorType) or element_of(given):
        whole = prim("stack", container, axis=0) if element_of(given) else container
        return prim("any", whole == item, axis=None, keepdims=False)
    if (whole_text := ty.text_of(given)) is not None:
        return key_of(c, 1) in whole_text
    if isinstance(given, ty.TupleType) and not given.names:
        if ty.text_of(c.type(1)) is not None:
            return key_of(c, 1) in [ty.text_of(c.type(field)) for field in given.fields]
        return bool(given.fields) and prim("contains", prim("stack", container, axis=0), item)
    return key_of(c, 1) in named(c, container)


@macro("text_test", 2, method=lambda method: method in ("startswith", "endswith"))
def _text_test(c: Context, whole: Any, part: Any, method: str) -> Any:
    c.gives(ty.bool_)
    return getattr(key_of(c, 0), method)(key_of(c, 1))


def is_template(template: Any) -> bool:
    """A format string whose fields only take the next value, and are of a sane width."""
    try:
        parts = list(string.Formatter().parse(template))
    except (TypeError, ValueError):
        return False
    return all(
        not field and "{" not in (spec or "") and not re.search(r"\d{5}", spec or "")
        for _, field, spec, _ in parts
    )


@macro("format_text", None, template=is_template)
def _format_text(c: Context, *parts: Any, template: str) -> Any:
    values: list[Any] = []
    for i in range(c.count):
        known = ty.text_of(c.type(i))
        number = c.static(i) if known is None else None
        if known is None and not (isinstance(number, Dim) and number.value is not None):
            hint = "outside `print`, `assert` and `raise`, an f-string can only make a key"
            c.fail("unsupported-python", "this text is not known until the model runs", hint=hint)
        values.append(getattr(number, "value", known))
    try:
        return text(template.format(*values))
    except (ValueError, IndexError) as cause:
        c.fail("bad-attribute", f"this f-string cannot be filled: {cause}")


@macro("is_none")
def _is_none(c: Context, x: Any) -> Any:
    """An argument that is not known is taken to be a value: None there would be an option."""
    c.gives(ty.bool_)
    return (c.type(0) if c.knows_arguments else c.known(0)) == ty.NONE
