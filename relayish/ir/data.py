"""Algebraic data types and records as Python classes, and annotations as types.

A class directly under `Data` is a type, and each class under that is one of its constructors.
Nothing here recurses along a value, so lists and trees may be of any depth.
"""

from __future__ import annotations

import collections.abc
import dataclasses
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from relayish.diagnostics import Error, Origin, Span, caller_span, error, suggest
from relayish.diagnostics.spans import cached_source
from relayish.ir import types as ty
from relayish.ir.dims import Symbol


class Symbolic:
    """Base of the builder's nodes: a constructor applied to one gives another."""

    __slots__ = ()

    def construct(self, constructor: ty.Constructor, fields: Sequence[Any]) -> Any:
        raise NotImplementedError


class Record:
    """Named fields, read as `r.w` or `r["w"]`. Dicts, dataclasses and named tuples enter models
    as records.

    It is a mapping, except that it iterates over its values, as a named tuple does. A field comes
    before a method of its name, such as `items`.
    """

    __slots__ = ("_fields",)
    _fields: dict[str, Any]

    def __init__(self, /, **fields: Any) -> None:
        object.__setattr__(self, "_fields", fields)

    def __class_getitem__(cls, fields: Mapping[str, Any]) -> ty.TupleType:
        if not isinstance(fields, Mapping) or not all(isinstance(key, str) for key in fields):
            raise error("bad-annotation", 'a record\'s type is written Record[{"name": type}]')
        return ty.TupleType(tuple(map(as_type, fields.values())), tuple(fields))

    def __getattr__(self, name: str) -> Any:
        if name != "_fields" and name in self._fields:
            return self._fields[name]
        if name in ("items", "values", "get"):
            return getattr(self._fields, name)
        if name == "_replace":
            return lambda **changes: replaced(self, changes)
        if name == "_asdict":
            return self._fields.copy
        raise AttributeError(name)

    def __contains__(self, key: object) -> bool:
        return key in (self._fields if isinstance(key, str) else self._fields.values())

    def __or__(self, other: Any) -> Any:
        more = record_items(other)
        return NotImplemented if more is None else Record(**self._fields | more)

    def __ror__(self, other: Any) -> Any:
        first = record_items(other)
        return NotImplemented if first is None else Record(**first | self._fields)

    def __getitem__(self, key: str | int) -> Any:
        return self._fields[key] if isinstance(key, str) else tuple(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields.values())

    def __len__(self) -> int:
        return len(self._fields)

    def keys(self) -> Any:
        """With this, `dict(record)` and `**record` work."""
        return self._fields.keys()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and same_value(self, other)

    def __reduce__(self) -> Any:
        return _make_record, (self._fields,)

    def __repr__(self) -> str:
        return f"Record({', '.join(f'{k}={v!r}' for k, v in self._fields.items())})"


def _make_record(fields: dict[str, Any]) -> Record:
    return Record(**fields)


def replaced(value: Any, changes: Mapping[str, Any]) -> Record:
    fields = record_items(value) or {}
    for name in changes.keys() - fields.keys():
        hint = suggest(name, fields)
        raise error("unknown-name", f"this value has no field `{name}`", hint=hint)
    return Record(**{**fields, **changes})


def field_names(cls: Any) -> tuple[str, ...] | None:
    """Of a named tuple, or of a dataclass that is not relayish's own."""
    if issubclass(cls, tuple):
        return getattr(cls, "_fields", None)
    if not hasattr(cls, "__dataclass_fields__") or issubclass(cls, Data):
        return None
    is_ours = cls.__module__.startswith("relayish.")
    return None if is_ours else tuple(field.name for field in dataclasses.fields(cls))


def record_items(value: Any) -> dict[str, Any] | None:
    """The named fields of anything that enters a model as a record."""
    if isinstance(value, Record):
        return value._fields
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return dict(value)
    names = field_names(type(value))
    return None if names is None else {name: getattr(value, name) for name in names}


class Data:
    """Base of algebraic data types.

    A direct subclass names a type, and its own subclasses are the constructors. A direct subclass
    with fields is its own only constructor.
    """

    _data: ClassVar[ty.DataDef]
    _constructor: ClassVar[ty.Constructor | None] = None
    _span: ClassVar[Span]
    _scope: ClassVar[Mapping[str, Any]]
    __match_args__: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, view: bool = False, scope: Mapping[str, Any] | None = None) -> None:
        super().__init_subclass__()
        if view:
            return
        cls._span = caller_span()
        if scope is None:
            frame = sys._getframe(1)
            scope = collections.ChainMap(frame.f_locals, frame.f_globals)
        cls._scope = scope
        names = tuple(_annotations(cls))
        for name in names:
            if name.startswith("__") or name in Data.__annotations__:
                raise error("bad-annotation", f"`{name}` cannot be the name of a field")
        if Data in cls.__bases__:
            variables = getattr(cls, "__parameters__", ())
            cls._data = ty.DataDef(cls.__name__, tuple(ty.TypeVar(v.__name__) for v in variables))
            if not names:
                return
        elif cls._constructor is not None or cls._data.builtin:
            raise error(
                "bad-annotation",
                f"`{cls.__name__}` cannot extend `{cls.__mro__[1].__name__}`",
                hint="a constructor extends a type of your own that has no fields",
            )
        cls.__match_args__ = names  # type: ignore[misc]
        cls._constructor = ty.Constructor(cls.__name__, cls._data, names, cls)
        data = cls._data
        # Running a notebook cell again replaces the constructor that it defined.
        data.constructors[:] = [c for c in data.constructors if c.name != cls.__name__]
        data.constructors.append(cls._constructor)
        data.resolve = lambda: _resolve(data)

    def __class_getitem__(cls, args: Any) -> Any:
        return types.GenericAlias(cls, args if isinstance(args, tuple) else (args,))

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        constructor = cls._constructor
        if constructor is None:
            known = " or ".join(c.name for c in cls._data.constructors) if cls is not Data else ""
            hint = f"build a value with {known}" if known else None
            raise error("arity", f"`{cls.__name__}` is a type, not a constructor", hint=hint)
        names = constructor.field_names
        if kwargs or len(args) != len(names):
            args = tuple(bind_fields(constructor, args, kwargs, None))
        for value in args:
            if isinstance(value, Symbolic):
                return value.construct(constructor, args)
        self = object.__new__(cls)
        self.__dict__.update(zip(names, args, strict=True))
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __eq__(self, other: object) -> bool:
        return same_value(self, other)

    def __reduce__(self) -> Any:
        from relayish.ir.pickling import reduce_value

        return reduce_value(self)

    def __repr__(self) -> str:
        return _show(self, 6)


def make(constructor: ty.Constructor, fields: Sequence[Any]) -> Any:
    """Build a value from fields that are known to fit."""
    assert constructor.cls is not None
    value: Any = object.__new__(constructor.cls)
    value.__dict__.update(zip(constructor.field_names, fields, strict=True))
    return value


def fields_of(value: Data) -> tuple[Any, ...]:
    return tuple([getattr(value, name) for name in value.__match_args__])


def bind_fields(
    constructor: ty.Constructor, args: Sequence[Any], kwargs: Mapping[str, Any], span: Span | None
) -> list[Any]:
    names = constructor.field_names
    rest = names[len(args) :]
    if len(args) > len(names) or set(kwargs) != set(rest):
        stray = next((key for key in kwargs if key not in names), None)
        raise error(
            "arity",
            f"`{constructor.name}` has {len(names)} field{'s' * (len(names) != 1)} "
            f"({', '.join(names)}), but is given {len(args) + len(kwargs)}"
            + (f", one of them `{stray}`" if stray else ""),
            span,
            hint=suggest(stray, names) if stray else None,
        )
    return [*args, *(kwargs[name] for name in rest)]


def declare(name: str, constructors: Mapping[str, Mapping[str, ty.Type]]) -> ty.DataDef:
    """A data type that a pass invents."""
    root: Any = types.new_class(name, (Data,), {"scope": {}})
    for constructor, fields in constructors.items():
        add_constructor(root, constructor, fields)
    data: ty.DataDef = root._data
    return data.complete()


def add_constructor(root: type, name: str, fields: Mapping[str, Any]) -> Any:
    body = {"__annotations__": dict(fields)}
    return types.new_class(name, (root,), {"scope": {}}, lambda space: space.update(body))


def same_value(left: Any, right: Any) -> bool:
    stack = [(left, right)]
    while stack:
        a, b = stack.pop()
        if isinstance(a, list) or isinstance(b, list):
            if not all(isinstance(x, list | Data) and hasattr(x, "__iter__") for x in (a, b)):
                return False
            a, b = tuple(a), tuple(b)
        if isinstance(a, Data) or isinstance(b, Data):
            if getattr(a, "_constructor", None) is not getattr(b, "_constructor", None):
                return False
            stack.extend(zip(fields_of(a), fields_of(b), strict=True))
        elif isinstance(a, tuple | Record) and isinstance(b, tuple | Record):
            if len(a) != len(b) or list(record_items(a) or ()) != list(record_items(b) or ()):
                return False
            stack.extend(zip(a, b, strict=True))
        elif not np.array_equal(a, b):
            return False
    return True


def _show(value: Any, depth: int) -> str:
    if not isinstance(value, Data) or type(value).__repr__ is not Data.__repr__:
        return str(value) if isinstance(value, np.generic) else repr(value)
    inside = ", ".join(_show(f, depth - 1) for f in fields_of(value)) if depth else "..."
    return f"{type(value).__name__}({inside})"


def _annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return dict(cls.__dict__.get("__annotations__", {}))


def _resolve(data: ty.DataDef) -> None:
    """Read the fields of `data`, then give it the named sizes of every type that it reaches."""
    again, data.resolve = data.resolve, None
    try:
        for constructor in data.constructors:
            constructor.field_types = _field_types(constructor)
    except Error:
        data.resolve = again
        raise
    reached, sizes = [data], {}
    for other in reached:
        for constructor in other.constructors:
            for field in constructor.field_types:
                for size in ty.dims_in(field):
                    sizes.update(dict.fromkeys(v for v in size.variables()))
                for part in ty.parts(field):
                    if isinstance(part, ty.DataType) and not part.sizes:
                        reached.extend({part.data} - set(reached))
    data.sizes = tuple(size for size in sizes if isinstance(size, Symbol))


def _field_types(constructor: ty.Constructor) -> tuple[ty.Type, ...]:
    cls: Any = constructor.cls
    data = constructor.data
    variables: dict[str, ty.Type] = {p.name: p for p in data.params}
    for base in cls.__dict__.get("__orig_bases__", ()):
        if getattr(typing.get_origin(base), "_data", None) is data:
            written = (getattr(arg, "__name__", "") for arg in typing.get_args(base))
            variables.update(zip(written, data.params, strict=False))
    root = next(base for base in cls.__mro__ if Data in base.__bases__)
    scope = {**cls._scope, data.name: root} if cls._scope else None
    found = []
    for name, annotation in _annotations(cls).items():
        span = _field_span(cls._span, name)
        origin = Origin(span, f"field `{constructor.name}.{name}`")
        field = as_type(annotation, span, scope, variables, data)
        for part in ty.parts(field):
            open_tensor = isinstance(part, ty.TensorType) and isinstance(part.extent, ty.ShapeVar)
            if open_tensor or (isinstance(part, ty.TypeVar) and part not in data.params):
                raise error(
                    "bad-annotation",
                    f"the type of field `{name}` is not complete",
                    span,
                    hint=f"give its sizes, or declare `class {data.name}(ry.Data, Generic[T])` "
                    "and write T",
                )
        found.append(with_origin(field, origin))
    return tuple(found)


def _field_span(header: Span, name: str) -> Span:
    source = header.source or cached_source(header.file)
    for number in range(header.line, min(header.line + 200, len(source.lines)) + 1):
        text = source.line(number)
        if text.lstrip().startswith((f"{name}:", f"{name} :")):
            start = len(text) - len(text.lstrip()) + 1
            return Span(header.file, number, start, number, len(text.rstrip()) + 1, source)
    return header


def with_origin(type_: ty.Type, origin: Origin) -> ty.Type:
    """The same type, with every size, rank and dtype in it coming from `origin`."""
    type_ = ty.map_children(type_, lambda child: with_origin(child, origin))
    match type_:
        case ty.TensorType(extent, dtype):
            if isinstance(extent, ty.Shape):
                extent = ty.Shape(tuple(d.at(origin) for d in extent.dims), origin)
            if isinstance(dtype, ty.DType):
                dtype = ty.DType(dtype.name, origin)
            return ty.TensorType(extent, dtype)
        case ty.TupleType(fields, names):
            return ty.TupleType(fields, names, origin)
        case ty.DataType(data, args, sizes):
            return ty.DataType(data, args, sizes, origin)
    return type_


def as_type(
    annotation: Any,
    span: Span | None = None,
    scope: Mapping[str, Any] | None = None,
    variables: dict[str, ty.Type] | None = None,
    inside: ty.DataDef | None = None,
) -> ty.Type:
    """The type that a Python annotation means. `variables` keeps one meaning per `TypeVar`."""
    known = {} if variables is None else variables

    def read(item: Any) -> ty.Type:
        if isinstance(item, typing.ForwardRef):
            item = item.__forward_arg__
        if isinstance(item, str):
            if not scope:
                raise error(
                    "bad-annotation", f"{item!r} is not a type", span, hint="remove the quotes"
                )
            return read(_evaluate(item, scope, span))
        if isinstance(item, ty.Type):
            return item
        if isinstance(item, typing.TypeVar):
            return known.setdefault(item.__name__, ty.TypeVar(item.__name__))
        if (dtype := ty.as_dtype(item)) is not None:
            return ty.TensorType(ty.SCALAR, dtype)
        if item is ty.Tensor or item is np.ndarray:
            return ty.TensorType(ty.ShapeVar(), ty.DTypeVar())
        if item is None or item is types.NoneType or item is typing.Never:
            return ty.NEVER if item is typing.Never else ty.NONE
        if isinstance(item, tuple):
            return ty.TupleType(tuple(map(read, item)))
        head, args = typing.get_origin(item) or item, typing.get_args(item)
        if head in (typing.Union, types.UnionType) and args[1:] == (types.NoneType,):
            return read(args[0])
        if head is tuple and item is not tuple and Ellipsis not in args:
            return ty.TupleType(tuple(map(read, args)))
        if head is collections.abc.Callable and args and isinstance(args[0], list):
            return ty.FuncType(tuple(map(read, args[0])), read(args[1]))
        if head in (Any, object, tuple, collections.abc.Callable, Record, dict):
            return ty.TypeVar()
        if isinstance(head, type) and field_names(head) is not None:
            return ty.TypeVar()
        if head is list:
            from relayish.ir.lists import List

            head = List
        if isinstance(head, type) and issubclass(head, Data) and head is not Data:
            return applied(head._data.complete(), args)
        raise error(
            "bad-annotation",
            f"{item!r} is not a type that a model can hold",
            span,
            hint="write Tensor[...], int, float, bool, tuple[...], List[...] or a ry.Data class",
        )

    def applied(data: ty.DataDef, args: tuple[Any, ...]) -> ty.Type:
        count = len(data.params)
        if not args:
            fresh = tuple(ty.TypeVar() for _ in data.params)
            return ty.DataType(data, data.params if data is inside else fresh)
        if len(args) not in (count, count + len(data.sizes)):
            message = f"`{data.name}` takes {count} type arguments, but is given {len(args)}"
            raise error("bad-annotation", message, span)
        sizes = ty.Shape(tuple(map(ty.as_dim, args[count:]))) if len(args) > count else None
        return ty.DataType(data, tuple(map(read, args[:count])), sizes)

    return read(annotation)


def _evaluate(text: str, scope: Mapping[str, Any], span: Span | None) -> Any:
    """A quoted annotation of the user's own class or function, as `typing` would evaluate it."""
    try:
        return eval(text, {}, scope)
    except Error:
        raise
    except Exception as cause:
        hint = suggest(cause.name or "", scope) if isinstance(cause, NameError) else None
        message = f"cannot read the annotation `{text}`: {cause}"
        raise error("bad-annotation", message, span, hint=hint) from None
