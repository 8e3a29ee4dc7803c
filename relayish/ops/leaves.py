"""`ry.map_leaves` and `ry.leaves`: the tensors of nested records, dicts, tuples and lists."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relayish.diagnostics import error
from relayish.ir import control, graph
from relayish.ir import types as ty
from relayish.ir.data import record_items
from relayish.ir.graph import prim
from relayish.ir.lists import List, element_of, from_items
from relayish.ir.outside import with_parts
from relayish.ops import sequences
from relayish.ops.record import Context, macro, public

_UNLIKE = "these structures are not built alike"


def _keys(type_: ty.Type) -> Sequence[str | int]:
    return getattr(type_, "names", None) or range(len(ty.children(type_)))


def _at(path: str) -> str:
    return f" at `{path.lstrip('.')}`" if path else ""


def _step(key: str | int) -> str:
    return f".{key}" if isinstance(key, str) else f"[{key}]"


def _mapper(c: Context, leaf: Any, types: Sequence[ty.Type], path: str) -> Callable[..., Any]:
    """The function that maps values of these types. It waits for all of them before it is made."""
    first, *others = types = [c.type(type_) for type_ in types]
    if isinstance(first, ty.TensorType):
        return leaf
    if not isinstance(first, ty.TupleType) and element_of(first) is None:
        message = (
            f"`map_leaves` takes records, tuples and lists of tensors, but not this{_at(path)}"
        )
        c.fail("type-mismatch", message, first, hint="take a data type apart with `match`")
    for other in others:
        if type(other) is not type(first) or set(_keys(other)) != set(_keys(first)):
            c.fail("type-mismatch", _UNLIKE + _at(path), first, other)
    if element_of(first) is not None:
        item = _mapper(c, leaf, [ty.children(type_)[0] for type_ in types], f"{path}[...]")
        return lambda *lists: zipped(item, lists, _UNLIKE + _at(path))
    if not _keys(first):
        return lambda empty, *_: empty
    inner = {
        key: _mapper(
            c, leaf, [ty.children(t)[_keys(t).index(key)] for t in types], path + _step(key)
        )
        for key in _keys(first)
    }

    def mapped(*values: Any) -> Any:
        made = {key: one(*(value[key] for value in values)) for key, one in inner.items()}
        return made if getattr(first, "names", None) else tuple(made.values())

    return mapped


def zipped(item: Callable[..., Any], lists: Sequence[Any], message: str) -> Any:
    """`item` at each position of lists that are of one length."""

    def step(first: Any, made: Any, *rests: Any) -> Sequence[Any]:
        cells = [sequences.head_and_tail(rest, message) for rest in rests]
        made = sequences.cons(item(first, *(head for head, _ in cells)), made)
        return made, *(tail for _, tail in cells)

    made, *rests = control.for_each(lists[0], step, [], *lists[1:])
    for rest in rests:
        made = control.checked(~sequences.has_items(rest), message, made)
    return sequences.reverse(made)


@macro("map_leaves", None)
def _map_leaves(c: Context, function: Any, *structures: Any) -> Any:
    if not structures:
        c.fail("arity", "`map_leaves` takes a function, and at least one structure")
    return _mapper(c, c.function(0), [c.type(i) for i in range(1, c.count)], "")(*structures)


def _leaves(c: Context, value: Any, type_: ty.Type) -> list[Any]:
    if isinstance(given := c.type(type_), ty.TensorType):
        return [value]
    if not isinstance(given, ty.TupleType):
        message = "inside a model `leaves` gives a tuple, so it takes only records and tuples"
        c.fail("type-mismatch", message, given, hint="keep the items in a tuple, not a list")
    return [x for i, field in enumerate(given.fields) for x in _leaves(c, value[i], field)]


macro("leaves")(lambda c, structure: tuple(_leaves(c, structure, c.type(0))))


@macro("scanned")
def _scanned(c: Context, xs: Any) -> Any:
    """What a scan runs over: of a tuple or a record of sequences, the list of their items'."""
    given = c.type(0) if c.knows_arguments else c.known(0)
    if not isinstance(given, ty.TupleType) or not given.fields:
        return xs
    lists = [sequences.rows(prim("scanned", x)) for x in sequences.fields_of(xs, given)]
    names, message = given.names, "the sequences of this scan differ in length"
    return zipped(lambda *x: dict(zip(names, x, strict=True)) if names else x, lists, message)


@public
def scanned(xs: Any) -> Any:
    return prim("scanned", xs)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What a Python container holds, by key or by position. None for a leaf."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list | List):
        return record_items(value) or dict[Any, Any](enumerate(value))
    return {} if value is None else record_items(value)


def _mapped(f: Callable[..., Any], values: Sequence[Any], path: str) -> Any:
    first, (parts, *others) = values[0], map(_parts, values)
    if parts is None:
        return f(*values)
    for other in others:
        if other is None or other.keys() != parts.keys():
            raise error("bad-argument", _UNLIKE + _at(path))
    columns = ((key, [part[key] for part in (parts, *others) if part]) for key in parts)
    made = [_mapped(f, column, path + _step(key)) for key, column in columns]
    if isinstance(first, List):
        return from_items(made)
    if isinstance(first, Mapping) and not isinstance(first, dict):
        first = dict(first)
    return None if first is None else with_parts(first, made)


@public
def map_leaves(f: Any, *structures: Any) -> Any:
    """The first structure, with `f` of the tensors that all of them have at each place.

    Records and dicts are matched by key. None holds no tensor.
    """
    if graph.is_staged(structures):
        return prim("map_leaves", f, *structures)
    if not structures or not callable(f):
        raise error("bad-argument", "`map_leaves` takes a function, and at least one structure")
    return _mapped(f, structures, "")


@public
def leaves(structure: Any) -> Any:
    """The tensors of a structure, in order: a list, or inside a model a tuple."""
    if graph.is_staged([structure]):
        return prim("leaves", structure)
    found: list[Any] = []
    _mapped(found.append, [structure], "")
    return found
