"""A frozen dataclass that is quick to define, for the modules that every start imports.

`dataclass(frozen=True)` compiles up to six methods for each class, which was a third of a warm
start. This compiles one. mypy, not the class, forbids assigning to a field.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(field_specifiers=(field,), frozen_default=True)
def immutable(
    *, slots: bool = False, eq: bool = True, repr: bool = True
) -> Callable[[type[T]], type[T]]:
    def made(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` writes one, slowly
        cls = dataclass(cls, slots=slots, eq=False, repr=False)
        methods: dict[str, Any] = {"__repr__": _shown} if repr else {}
        if slots:
            methods |= {"__getstate__": _state, "__setstate__": _restore}
        if eq:
            key = operator.attrgetter("__class__", *(f.name for f in fields(cls) if f.compare))
            methods["__hash__"] = lambda self: hash(key(self))
            methods["__eq__"] = lambda self, other: (
                key(self) == key(other) if type(other) is type(self) else NotImplemented
            )
        for name, method in methods.items():
            if vars(cls).get(name) is None:
                setattr(cls, name, method)
        return cls

    return made


def _shown(self: Any) -> str:
    shown = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if f.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _state(self: Any) -> list[Any]:
    return [getattr(self, name) for name in self.__dataclass_fields__]


def _restore(self: Any, state: list[Any]) -> None:
    for name, value in zip(self.__dataclass_fields__, state, strict=True):
        setattr(self, name, value)
