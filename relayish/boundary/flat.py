"""A value as a row of tensors, which is how files and built models take and give it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import LIST, element_of


def is_tree(type_: ty.Type) -> bool:
    """Whether the type holds a recursive data type other than the list."""

    def inside(data: ty.DataDef) -> list[ty.DataDef]:
        types = (t for constructor in data.constructors for t in constructor.field_types)
        return [part.data for t in types for part in ty.parts(t) if isinstance(part, ty.DataType)]

    roots = (part.data for part in ty.parts(type_) if isinstance(part, ty.DataType))
    groups = (group for root in roots for group in walk.components(root, inside))
    return any(
        group[0] is not LIST and (len(group) > 1 or group[0] in inside(group[0]))
        for group in groups
    )


def fields(type_: ty.Type) -> Sequence[tuple[str, ty.Type]] | None:
    """The named parts of a tuple, a record, or data with one constructor that is no tree."""
    if isinstance(type_, ty.TupleType):
        names = type_.names or tuple(map(str, range(len(type_.fields))))
        return list(zip(names, type_.fields, strict=True))
    if isinstance(type_, ty.DataType) and len(type_.data.constructors) == 1 and not is_tree(type_):
        return fields_in(type_, type_.data.constructors[0])
    return None


def fields_in(type_: ty.DataType, case: ty.Constructor) -> Sequence[tuple[str, ty.Type]]:
    return list(zip(case.field_names, type_.fields(case), strict=True))


def result_name(name: str, key: str) -> str:
    """That of a field of the result `name`. The whole result is "output"."""
    return f"{name}_{key}" if key.isdigit() else key if name == "output" else f"{name}.{key}"


class Port(NamedTuple):
    """A tensor, a list or a data value. If `stacked`, it is one tensor from each item of a list."""

    name: str
    type: ty.Type
    stacked: bool = False


def ports(name: str, type_: ty.Type, of_result: bool = False) -> Iterator[Port]:
    if (parts := fields(type_)) is not None:
        for key, part in parts:
            own = result_name(name, key) if of_result else f"{name}.{key}"
            yield from ports(own, part, of_result)
    elif (item := element_of(type_)) is not None and stacks(item):
        yield from (port._replace(stacked=True) for port in ports(name, item, of_result))
    elif not isinstance(type_, ty.NeverType):
        yield Port(name, type_)


def stacks(item: ty.Type) -> bool:
    """Whether a list of these is a stack of tensors for each of their ports."""
    found = list(ports("", item))
    return bool(found) and all(isinstance(p.type, ty.TensorType) and not p.stacked for p in found)


def count(type_: ty.Type) -> int:
    return sum(1 for _ in ports("", type_))


def data_types(roots: Sequence[ty.Type]) -> list[ty.DataType]:
    """Those that travel as a case and its fields, in and below these types."""
    found: dict[ty.DataType, None] = {}
    for type_ in (pending := list(roots)):
        for port in ports("", type_):
            if (item := element_of(port.type)) is not None:
                pending.append(item)
            elif isinstance(data := port.type, ty.DataType) and data not in found:
                found[data] = None
                pending += (field for case in data.data.constructors for field in data.fields(case))
    return list(found)
